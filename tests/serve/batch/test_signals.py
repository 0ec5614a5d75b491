"""Jobs as processes."""

import signal
import subprocess
import sys

import pytest

from tests.support.batch_jobs import (
    ROOT,
    job_seed,
    kill_and_resume,
    mixed_lines,
    read_records,
    results,
    wait_for_lines,
    write_lines,
)

# Tests that run as a background job would pass on an ignored SIGINT.
SLOW_FAKE = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from serve.cli.main import main
from tests.serve.batch.support import fake_loading
fake_loading(setattr, [], slots=1, step_delay=0.02)
main()
"""


@pytest.mark.slow
def test_signals_stop_a_job_that_holds_its_output_until_then(batch, model, files, tmp_path):
    write_lines(files.input, mixed_lines(150, max_tokens=4))
    arguments = ["batch", model, "-i", files.input, "-o", files.output]
    done = 0
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        command = [sys.executable, "-c", SLOW_FAKE, *arguments]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for_lines(files.output, done + 3, [process])
                second = batch()
                assert second.runner is None and "another job is writing" in second.err
                process.send_signal(number)
                err = process.communicate(timeout=30)[1]
            finally:
                process.kill()
        assert process.returncode == status and "Traceback" not in err
        if number != signal.SIGKILL:
            done = len(read_records(files.output))
            assert done < 100 and f"stopped with {done} of 150 done" in err
    assert batch().status == 0
    assert batch("--job-seed", job_seed(files.output), output=tmp_path / "calm").status == 0
    assert results(files.output) == results(tmp_path / "calm")


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_a_real_model_killed_and_resumed_gives_the_tokens_of_an_undisturbed_run(model, tmp_path):
    kill_and_resume(model, tmp_path, ["--max-batch", "4"], kills=2)
