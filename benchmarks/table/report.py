"""Writes results as Markdown and JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.table.rows import CARD, MOST_COST, Row

Results = Mapping[Row, dict[str, Any]]
_PROFILE_ROWS = 14


def markdown(results: Results) -> Iterator[str]:
    yield "| Work | jaxinfer | llama.cpp | Times | vLLM | transformers | Target | Limit |"
    yield "|---" + "|--:" * 7 + "|"
    for row, result in results.items():
        value, theirs = result["value"], result.get("llama_cpp")
        cells = (
            _number(value) + (" ms" if row.unit == "ms" else ""),
            _number(theirs) + ("" if not theirs or result["llama_cpp_ran"] else "†"),
            f"{value / theirs:.2f}" if theirs else "",
            _number(row.vllm) + "†" if row.vllm and result["device"] == CARD else "",
            _number(result.get("transformers")),
            _target(row, result),
            _number(result.get("limit")),
        )
        yield f"| {row.model.title}, {row.work} | {' | '.join(cells)} |"
    yield from (f"\n{note}" for note in _notes(results))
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


def _target(row: Row, result: dict[str, Any]) -> str:
    if row.target is None or result["device"] != CARD:
        return ""
    if row.kind == "stall":
        return f"at most {_number(row.target)}" + " MISSED" * (result["value"] > row.target)
    return _number(row.target) + " MISSED" * (result["value"] < row.target)


def _notes(results: Results) -> Iterator[str]:
    recorded = (row.vllm and one["device"] == CARD for row, one in results.items())
    if any(recorded) or any(not one.get("llama_cpp_ran", True) for one in results.values()):
        yield "† Recorded earlier on an H100, and not run now."
    for build in {one.get("llama_cpp_build") for one in results.values()} - {None}:
        yield f"llama.cpp: {build}. Its speed depends on how it was built."
    values = {row.key: result["value"] for row, result in results.items()}
    costs = {("moe-top-p", "moe-greedy"): "Against greedy, top-p costs"} | {
        (row.key, row.key.removesuffix("-defaults")): f"Default options cost {row.model.title}"
        for row in results
        if row.model.defaults
    }
    for (key, base), opening in costs.items():
        if values.keys() >= {key, base}:
            cost = 1 - values[key] / values[base]
            verdict = "under" if cost < MOST_COST else "MISSED"
            yield f"{opening} {cost:.1%} ({verdict} {MOST_COST:.0%})."
    for exact, verdict in ((True, "The same"), (False, "NOT the same")):
        if titles := [r.model.title for r, one in results.items() if one.get("exact") is exact]:
            yield f"{verdict} tokens and logprobs in a batch as alone: {', '.join(titles)}."


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{round(value, 1):g}"


def save(results: Results, folder: Path, seconds: float) -> None:
    rows = [
        {"key": r.key, "model": r.model.title, "work": r.work, "unit": r.unit, "target": r.target}
        | result
        for r, result in results.items()
    ]
    (folder / "table.json").write_text(json.dumps({"seconds": seconds, "rows": rows}, indent=1))
    (folder / "table.md").write_text("\n".join(markdown(results)) + "\n")
