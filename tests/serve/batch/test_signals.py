"""Jobs that are interrupted or killed."""

import itertools
import os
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
STUCK_LINE = """
import os, signal, time
from serve.batch.translation import Translator
Translator.prepare = lambda *_: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(600))
"""


@pytest.fixture
def completes(batch, files, tmp_path):
    """Writes an input. Call the result to check that a job on it, once stopped, can finish."""
    write_lines(files.input, mixed_lines(60, max_tokens=4))

    def check():
        assert 0 < files.output.read_bytes().count(b"\n") < 60
        assert batch().status == 0
        assert batch("--job-seed", job_seed(files.output), output=tmp_path / "calm").status == 0
        assert results(files.output) == results(tmp_path / "calm")

    return check


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_job_between_records(batch, files, completes, number):
    steps = itertools.count()

    def interrupt(method, _):
        if method == "decode" and next(steps) == 15:
            os.kill(os.getpid(), number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run = batch(slots=1, step_delay=0.01, on_call=interrupt)
    finally:
        signal.signal(signal.SIGINT, before)
    assert run.status == 128 + number
    assert f"stopped with {len(read_records(files.output))} of 60 done" in run.err
    completes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGKILL, -9),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.thorough),
        pytest.param(signal.SIGTERM, 143, marks=pytest.mark.thorough),
    ],
)
def test_a_process_holds_its_output_until_it_ends(batch, model, files, completes, number, status):
    arguments = ["batch", model, "-i", files.input, "-o", files.output]
    command = [sys.executable, "-c", SLOW_FAKE, *arguments]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_lines(files.output, 3, [process])
            second = batch()
            assert second.runner is None and "another job is writing" in second.err
            process.send_signal(number)
            err = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == status and "Traceback" not in err
    completes()


def test_sigterm_does_not_wait_for_a_line_that_is_being_prepared(model, files):
    write_lines(files.input, ["a"])
    arguments = ["batch", model, "-i", files.input, "-o", files.output]
    command = [sys.executable, "-c", STUCK_LINE + SLOW_FAKE, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 143 and "stopped with 0 of 1 done" in done.stderr


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.thorough
def test_a_real_model_killed_and_resumed_gives_the_tokens_of_an_undisturbed_run(model, tmp_path):
    kill_and_resume(model, tmp_path, ["--max-batch", "4"], kills=2)
