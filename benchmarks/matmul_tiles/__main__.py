"""Tunes the matmul kernel for this GPU, and writes `pallas_kernels/matmul/tiles.json`.

    python -m benchmarks.matmul_tiles                    the models of the speed table
    python -m benchmarks.matmul_tiles MODEL... --prefill

Other cards and other shapes keep their entries. A shape whose rule is as fast has none.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.matmul_tiles.products import products_of
from benchmarks.matmul_tiles.search import tune
from benchmarks.table.rows import OTHER_ROWS, ROWS
from pallas_kernels.matmul import tiles


def record(path: Path, card: str, name: str, entry: dict[str, Any]) -> None:
    table = json.loads(path.read_text()) if path.exists() else {}
    entries = table.get(card, {}) | {name: entry}
    table[card] = {name: entry for name, entry in sorted(entries.items()) if entry}
    text = json.dumps(table, indent=2)
    # A line for each shape.
    path.write_text(re.sub(r"\n {6,}|\n {4}(?=})", " ", text) + "\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = dict.fromkeys(row.model.name for row in ROWS + OTHER_ROWS)
    parser.add_argument("models", nargs="*", default=[*usual])
    parser.add_argument("--prefill", action="store_true", help="also tune long prefills")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--out", type=Path, default=tiles.TABLE)
    args = parser.parse_args(arguments)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    spawn, failed = multiprocessing.get_context("spawn"), []
    with spawn.Manager() as manager, ProcessPoolExecutor(args.jobs, spawn) as pool:
        turn, found = manager.Lock(), functools.partial(products_of, prefill=args.prefill)
        jobs = {}
        for products in pool.map(found, args.models):
            for product, residual in products:
                if product not in jobs.values():
                    jobs[pool.submit(tune, product, residual, turn)] = product
        for job in as_completed(jobs):
            name = jobs[job].name
            if error := job.exception():
                failed.append(name)
                print(f"{name} failed: {error}", flush=True)
                continue
            result = job.result()
            record(args.out, result.card, name, result.entry)
            for bucket, (rule, best, chosen) in result.times.items():
                line = f"{rule:.1f} -> {best:.1f} us {dataclasses.astuple(chosen)}"
                print(f"{name}, {bucket}: {line}", flush=True)
    if failed:
        raise SystemExit(f"{len(failed)} shapes were not tuned")


if __name__ == "__main__":
    main()
