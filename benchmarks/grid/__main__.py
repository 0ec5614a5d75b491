"""Runs every program of every family on this machine's GPU, and compares tokens with solo runs.

    python -m benchmarks.grid                 # a few layers at real widths, up to 256 streams
    python -m benchmarks.grid --only qwen3_5
    python -m benchmarks.grid --whole t-search-nvfp4 --streams 128   # all layers, by the engine

Weights are random. It exits with 1 if a program fails, never runs, or changes a token or a logprob.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.grid.cases import CASES, MODES, plan_case
from benchmarks.grid.checks import check_case, check_whole, whole_options
from compile_cache import CompileCache
from jaxinfer.service import plan_model

_SPAWN = multiprocessing.get_context("spawn")
_CASES_AT_ONCE = 3


def _compile(name: str, mode: str | None, streams: int, part: int, parts: int) -> None:
    if mode is None:
        plan = plan_model(name, whole_options(streams), random_weights=True).plan
    else:
        plan = plan_case(name, mode, streams)
    CompileCache().fill(plan.programs()[part::parts], 2)


def _run(check: Callable[[str, int], str], streams: int, name: str) -> bool:
    """In a process of its own, since a GPU's fault can leave the process unable to go on."""
    began = time.perf_counter()
    with ProcessPoolExecutor(1, _SPAWN) as process:
        result = process.submit(check, name, streams)
    error = result.exception()
    outcome = f"FAILED  {error!r:.600}" if error else f"exact   {result.result()}"
    print(f"{name:24} {time.perf_counter() - began:4.0f} s  {outcome}", flush=True)
    return error is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--whole", nargs="+", metavar="MODEL")
    parser.add_argument("--streams", type=int, default=256)
    args = parser.parse_args()
    names, modes = (args.whole, [None]) if args.whole else (args.only, MODES)

    began, cores = time.perf_counter(), os.cpu_count() or 1
    parts = -(-cores // (len(names) * len(modes)))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    with ProcessPoolExecutor(cores, _SPAWN) as pool:  # Lowering holds Python's lock.
        for name in reversed(names):  # A program that fails here fails again in its check.
            for mode in modes:
                for part in range(parts):
                    pool.submit(_compile, name, mode, args.streams, part, parts)
    print(f"compiled in {time.perf_counter() - began:.0f} s", flush=True)

    if args.whole:
        del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    run = functools.partial(_run, check_whole if args.whole else check_case, args.streams)
    with ThreadPoolExecutor(1 if args.whole else _CASES_AT_ONCE) as threads:
        sys.exit(not all(list(threads.map(run, names))))


if __name__ == "__main__":
    main()
