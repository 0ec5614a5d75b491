"""Times a cold `jaxinfer compile`, then `generate` and `serve` from their start to a first token.

    python -m benchmarks.start_up                  a 27B Q4_K_M file of random weights
    python -m benchmarks.start_up MODEL [options]

That file takes 17 GB in the temporary folder, and has an MTP head and a synthetic tokenizer of the
real size. The compile cache is a new folder. The first start is not counted: it brings files to the
page cache. Linux only.
"""

import contextlib
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from benchmarks import random_gguf
from jaxinfer import SamplingParams
from serve.grpc.client import Client

_JAXINFER = (sys.executable, "-m", "serve.cli")
_STARTS = 3
_PROMPT = "Why is the sky blue?"


@contextlib.contextmanager
def running(*arguments: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """The command and its stdout. It must end well."""
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([*_JAXINFER, *arguments], stdout=subprocess.PIPE, stderr=log) as run:
            assert run.stdout is not None
            yield run, run.stdout
            run.stdout.read()
        if run.returncode:
            log.seek(0)
            raise SystemExit(f"jaxinfer {arguments[0]} failed:\n{log.read()[-2000:]}")


def seconds_to_output(*arguments: str) -> float:
    """Until the command's first byte on stdout."""
    began = time.perf_counter()
    with running(*arguments) as (_, out):
        out.read(1)
        return time.perf_counter() - began


def seconds_to_stages(*arguments: str) -> tuple[float, float]:
    """Until `generate` has said what it plans, and until its weights are in."""
    began, command = time.perf_counter(), [*_JAXINFER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        assert run.stderr is not None
        lines = [(line, time.perf_counter() - began) for line in run.stderr]
    planned = next(seconds for line, seconds in lines if b"KV pool" in line)
    return planned, next(seconds for line, seconds in lines if line.startswith(b"weights"))


def time_compile(*model: str) -> tuple[float, int]:
    """Its seconds, and the most bytes that its processes held together."""
    began, peak = time.perf_counter(), 0
    with running("compile", *model) as (run, _):
        while run.poll() is None:
            peak = max(peak, held_bytes(run.pid))
            time.sleep(0.5)
        return time.perf_counter() - began, peak


def held_bytes(process: int) -> int:
    """With its descendants'. A page that several map counts once."""
    folder = Path("/proc", str(process))
    try:
        own = re.findall(r"(?m)^Pss: *(\d+) kB", (folder / "smaps_rollup").read_text())
        children = " ".join(file.read_text() for file in folder.glob("task/*/children")).split()
    except OSError:  # It has just ended.
        return 0
    return sum(int(size) << 10 for size in own) + sum(held_bytes(int(one)) for one in children)


def seconds_to_serve(*model: str) -> float:
    """Until a gRPC client has a token. Both ports open first."""
    began = time.perf_counter()
    with running("serve", *model, "--grpc-port=0", "--http-port=0") as (server, out):
        try:
            if line := next((line for line in out if line.startswith(b"gRPC")), None):
                with Client(line.split()[-1].decode()) as client:
                    list(client.generate(_PROMPT, SamplingParams(max_tokens=1)))
            return time.perf_counter() - began
        finally:
            server.terminate()


def main(arguments: Sequence[str]) -> None:
    if arguments and arguments[0].startswith("-"):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        if not arguments:
            file = Path(folder, "model.gguf")
            shape = dataclasses.replace(random_gguf.MODELS["qwen35-27b"], mtp=True)
            random_gguf.write(file, shape, "Q4_K_M", tokenizer=True)
            arguments = [str(file)]
        model = [*arguments, "--cache-dir", str(Path(folder, "cache"))]
        seconds, peak = time_compile(*model)
        print(f"cold compile: {seconds:.1f} s, {peak / 2**30:.1f} GiB of host memory", flush=True)
        generate = ["generate", *model, "--prompt", _PROMPT, "--max-tokens", "1"]
        first, *times = (seconds_to_output(*generate) for _ in range(1 + _STARTS))
        warm = ", ".join(f"{spent:.1f}" for spent in times)
        print(f"generate: {warm} s, after a first start of {first:.1f} s", flush=True)
        print("planned at {:.1f} s, weights in at {:.1f} s".format(*seconds_to_stages(*generate)))
        print(f"serve: {', '.join(f'{seconds_to_serve(*model):.1f}' for _ in range(_STARTS))} s")


if __name__ == "__main__":
    main(sys.argv[1:])
