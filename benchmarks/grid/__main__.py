"""Runs every program of every family on this machine's GPU, and compares tokens with solo runs.

    python -m benchmarks.grid                 # a few layers at real widths, up to 256 streams
    python -m benchmarks.grid --only qwen3_5
    python -m benchmarks.grid --whole t-search-nvfp4 --streams 128   # all layers, by the engine

Weights are random. It exits with 1 if a program fails, never runs, or changes a token or a logprob.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.grid.cases import CASES, MODES
from benchmarks.grid.checks import check_case, check_whole, compile_part

_SPAWN = multiprocessing.get_context("spawn")
_CASES_AT_ONCE = 3  # Their memory fits 80 GB.


def _compile(names: list[str], modes: list[str | None], streams: int) -> None:
    """In processes, since lowering holds Python's lock."""
    began, cores = time.perf_counter(), os.cpu_count() or 1
    parts = -(-4 * cores // (len(names) * len(modes)))
    with ProcessPoolExecutor(cores, _SPAWN) as pool:
        jobs = [
            pool.submit(compile_part, name, mode, streams, part, parts)
            for name, mode, part in itertools.product(names, modes, range(parts))
        ]
    print(f"compiled in {time.perf_counter() - began:.0f} s", flush=True)
    for error in {f"{job.exception()!r:.600}" for job in jobs if job.exception()}:
        print(f"while compiling: {error}", flush=True)


def _run(check: Callable[[str], str], name: str) -> bool:
    """In a process of its own, since a GPU's fault can leave the process unable to go on."""
    began = time.perf_counter()
    with ProcessPoolExecutor(1, _SPAWN) as process:
        result = process.submit(check, name)
    error = result.exception()
    outcome = f"FAILED  {error!r:.600}" if error else f"exact   {result.result()}"
    print(f"{name:24} {time.perf_counter() - began:4.0f} s  {outcome}", flush=True)
    return error is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--whole", nargs="+", metavar="MODEL")
    parser.add_argument("--streams", type=int, default=256)
    args = parser.parse_args()
    if args.streams < 4:
        parser.error("--streams must be at least 4")
    if not args.whole and args.modes[0] == "pinned":
        parser.error("the first of --modes gives the solo runs, so it must have plain steps")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    if names := args.whole:
        _compile(names, [None], args.streams)
        del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
        check = functools.partial(check_whole, streams=args.streams)
    else:
        _compile(names := args.only, args.modes, args.streams)
        check = functools.partial(check_case, streams=args.streams, modes=args.modes)
    with ThreadPoolExecutor(1 if args.whole else _CASES_AT_ONCE) as threads:
        passed = list(threads.map(functools.partial(_run, check), names))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
