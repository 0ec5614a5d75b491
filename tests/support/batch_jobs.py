"""Batch jobs as processes, killed and resumed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SYSTEM = {"role": "system", "content": "Answer in few words, and never repeat the question. " * 2}


def mixed_lines(count, max_tokens=24):
    """Every form of line, greedy, seeded and unseeded, many with a page of prompt in common."""
    settings = [{"temperature": 1}, {"temperature": 0}, {"temperature": 0.8, "seed": 7}]
    for index in range(count):
        body = {"max_tokens": 1 + max_tokens * (1 + index % 4) // 4, "ignore_eos": True}
        body |= {**settings[index % 3], "return_token_ids": True}
        if index % 2:
            url = "/v1/chat/completions"
            body["messages"] = [SYSTEM, {"role": "user", "content": f"question {index}"}]
            body |= {"logprobs": True, "top_logprobs": 2}
        else:
            url, body = "/v1/completions", body | {"prompt": f"story {index}", "logprobs": 2}
        enveloped = {"custom_id": f"r{index}", "method": "POST", "url": url, "body": body}
        yield enveloped if index % 5 else body


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def results(path):
    """What must not depend on how a job went, in the input's order."""
    records = sorted(read_records(path), key=lambda record: int(record["id"].rpartition("_")[2]))
    return [
        (
            record["custom_id"],
            record["error"] and record["error"]["code"],
            record["response"] and record["response"]["body"].get("choices"),
        )
        for record in records
    ]


def job_seed(output):
    return json.loads(Path(f"{output}.job.json").read_text())["seed"]


def wait_for_lines(path, count, processes, seconds=600):
    deadline = time.monotonic() + seconds
    while not (path.exists() and path.read_bytes().count(b"\n") >= count):
        assert all(process.poll() is None for process in processes), "the job ended too soon"
        assert time.monotonic() < deadline, f"{path} never had {count} lines"
        time.sleep(0.002)


def kill_and_resume(model, folder, flags=(), env=None, *, ranks=None, lines=120, kills=1):
    """Checks that a job that is killed and resumed gives what an undisturbed one does.

    `flags` go on each command line, and `env` into each environment. For several processes,
    `ranks()` gives each one's own variables. It is called for every run, so it can pick a new port.
    """
    source = write_lines(folder / "in.jsonl", mixed_lines(lines))
    killed, calm, log = folder / "killed.jsonl", folder / "calm.jsonl", folder / "log"

    def start(output, *more):
        arguments = ["batch", model, "-i", source, "-o", output, *flags, *more]
        environments = [os.environ | (env or {}) | own for own in (ranks() if ranks else [{}])]
        return _processes([sys.executable, "-m", "serve.cli", *arguments], environments, log)

    def finish(output, *more):
        with start(output, *more) as processes:
            assert not any(process.wait(600) for process in processes)

    whole = b""
    for _ in range(kills):
        with start(killed) as processes:
            wait_for_lines(killed, whole.count(b"\n") + 5, processes)
        assert processes[0].returncode == -signal.SIGKILL
        data = killed.read_bytes()
        assert data.startswith(whole) and data.count(b"\n") < lines
        torn = data[:-40]  # As a kill amid a write leaves it.
        killed.write_bytes(torn)
        whole = torn[: torn.rindex(b"\n") + 1]
    finish(killed)
    finish(calm, "--job-seed", job_seed(killed))
    assert killed.read_bytes().startswith(whole)
    found = results(killed)
    assert len(found) == len({custom_id for custom_id, _, _ in found}) == lines
    assert all(error is None and choices[0]["token_ids"] for _, error, choices in found)
    assert found == results(calm)


@contextlib.contextmanager
def _processes(command, environments, log):
    """Kills them at the end of the block. What they said is printed, for a failure to show."""
    processes = []
    try:
        with log.open("w") as stderr:
            for env in environments:
                processes.append(
                    subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, stderr=stderr)
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        print(log.read_text())
