"""The speed table, as Markdown on stdout and as JSON and Markdown files.

    python -m benchmarks.table --out results
    python -m benchmarks.table --only 8b 27b-many --profile
    python -m benchmarks.table --model FILE.gguf --llama-cpp llama.cpp/build/bin --transformers

Without --model, weights are random and made on the device. Nothing drafts.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.table import baseline, ours, peer
from benchmarks.table.rows import OTHER_ROWS, ROWS, Row, rows_for

Results = Mapping[Row, dict[str, Any]]
_PROFILE_ROWS = 14


def markdown(results: Results) -> Iterator[str]:
    yield "| Work | jaxinfer | llama.cpp | Times | transformers | Target | Limit |"
    yield "|---" + "|--:" * 6 + "|"
    for row, result in results.items():
        value, theirs = result["value"], result.get("llama_cpp")
        cells = (
            _number(value) + (" ms" if row.unit == "ms" else ""),
            _number(theirs) + ("" if not theirs or result["llama_cpp_ran"] else "†"),
            f"{value / theirs:.2f}" if theirs else "",
            _number(result.get("transformers")),
            _number(row.target),
            _number(result.get("limit")),
        )
        yield f"| {row.model.title}, {row.work} | {' | '.join(cells)} |"
    if any("llama_cpp" in one and not one["llama_cpp_ran"] for one in results.values()):
        yield "\n† Recorded earlier on an H100, and not run now."
    for exact, verdict in ((True, "The same"), (False, "NOT the same")):
        if titles := [r.model.title for r, one in results.items() if one.get("exact") is exact]:
            yield f"\n{verdict} tokens and logprobs in a batch as alone: {', '.join(titles)}."
    for row, result in results.items():
        if kernels := result.get("profile"):
            yield f"\n| {row.model.title} | Calls | µs a call | Its bytes' µs | µs a step |"
            yield "|---|--:|--:|--:|--:|"
            for kernel in kernels[:_PROFILE_ROWS]:
                name, *numbers = (
                    kernel[key]
                    for key in ("kernel", "calls", "us_a_call", "least_us_a_call", "us_a_step")
                )
                yield f"| {name} | {' | '.join(map(_number, numbers))} |"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{round(value, 1):g}"


def _save(results: Results, folder: Path | None, seconds: float) -> None:
    if folder:
        rows = [
            {
                "key": r.key,
                "model": r.model.title,
                "work": r.work,
                "unit": r.unit,
                "target": r.target,
            }
            | result
            for r, result in results.items()
        ]
        (folder / "table.json").write_text(json.dumps({"seconds": seconds, "rows": rows}, indent=1))
        (folder / "table.md").write_text("\n".join(markdown(results)) + "\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="ROW")
    parser.add_argument("--model", metavar="FILE", help="measure this GGUF file instead")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="the folder of its binaries")
    parser.add_argument("--transformers", action="store_true", help="also run that, compiled")
    parser.add_argument("--profile", action="store_true", help="also time each kernel of a step")
    parser.add_argument("--out", type=Path, metavar="DIR")
    args = parser.parse_args(arguments)
    if args.model and not Path(args.model).is_file():
        parser.error(f"there is no file {args.model}")
    if args.llama_cpp and not (args.llama_cpp / "llama-bench").is_file():
        parser.error(f"{args.llama_cpp} has no llama-bench")
    known = {row.key: row for row in (rows_for(args.model) if args.model else ROWS + OTHER_ROWS)}
    for key in set(args.only or ()) - known.keys():
        parser.error(f"there is no row {key}; choose from {', '.join(known)}")
    rows = [r for r in known.values() if (r.key in args.only if args.only else r not in OTHER_ROWS)]
    if args.transformers and not any(map(baseline.can_run, rows)):
        parser.error("--transformers runs none of these rows: only 8b-bf16, and those of --model")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)

    began = time.perf_counter()
    # First, since JAX keeps its share of a GPU until the process ends.
    theirs = dict(peer.measure_all(rows, args.llama_cpp)) if args.llama_cpp else {}
    compiled = dict(baseline.measure_all(rows)) if args.transformers else {}
    ours.compile_all(rows)
    results: dict[Row, dict[str, Any]] = {}
    for row, result in ours.measure_all(rows, args.profile):
        if figure := theirs.get(row) or ("H100" in result["device"] and row.peer):
            result |= {"llama_cpp": figure, "llama_cpp_ran": row in theirs}
        result |= compiled.get(row, {})
        results = {r: results.get(r, result) for r in rows if r in results or r == row}
        seconds = time.perf_counter() - began
        print(f"{seconds:4.0f} s  {row.key}: {result['value']:.1f} {row.unit}", file=sys.stderr)
        _save(results, args.out, seconds)
    print("\n".join(markdown(results)))


if __name__ == "__main__":
    main()
