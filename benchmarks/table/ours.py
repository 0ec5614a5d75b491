"""Measures rows through the whole engine. Each model is loaded once."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from benchmarks.table.rows import CARD, Model, Row
from jaxinfer import SamplingParams
from jaxinfer.service import Service, plan_model
from serve.cli.measure import Workload, rates

_BANDWIDTH = 3.0e12  # Bytes a second that a copy moves on an H100.
_REPEATS, _ENOUGH_SECONDS = 3, 5.0
_LEARNING = 2  # Replies in which a drafter is tried, and its programs are first called.
_RERUN = 4  # Streams of a batch that run again alone.


def by_model(rows: Sequence[Row]) -> dict[Model, list[Row]]:
    return {
        model: [r for r in rows if r.model == model]
        for model in dict.fromkeys(r.model for r in rows)
    }


def compile_all(rows: Sequence[Row]) -> None:
    """In processes, since lowering holds Python's lock."""
    models, cores = by_model(rows), os.cpu_count() or 1
    parts = max(1, min(4, cores // len(models)))
    jobs = [(own, part, parts) for own in models.values() for part in range(parts)]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(cores, len(jobs)), spawn) as pool:
        list(pool.map(_compile, *zip(*jobs, strict=True)))


def measure_all(rows: Sequence[Row], profile: bool) -> Iterator[tuple[Row, dict[str, Any]]]:
    for model, own in by_model(rows).items():
        random = not os.path.exists(model.name)
        service = Service.open(model.name, _options(own), random_weights=random, progress=False)
        with contextlib.closing(service):
            service.runner.wait_for_programs()
            gc.freeze()  # As the server does.
            info = {key: service.info()[key] for key in ("device", "kernels", "versions")}
            info |= {"random_weights": random, "options": _options(own)}
            results = {row: info | _measure(service, row) for row in own}
            if profile and (row := own[0]).kind == "decode":  # Last, as it may slow what follows.
                from benchmarks.table.profile import step_profile

                results[row]["profile"] = step_profile(service, _workload(service, row), _BANDWIDTH)
        yield from results.items()


def _options(rows: Sequence[Row]) -> dict[str, object]:
    if rows[0].model.defaults:
        return {}
    return {
        "max_batch": max(row.streams for row in rows),
        "max_context": max(row.prompt + row.output for row in rows),
        "spec": "off",
        "vision": False,
        "prefix_cache": False,
    }


def _compile(rows: Sequence[Row], part: int, parts: int) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    name = rows[0].model.name
    planned = plan_model(name, _options(rows), random_weights=not os.path.exists(name))
    planned.cache.fill(planned.plan.programs()[part::parts], 3)


def _workload(service: Service, row: Row) -> Workload:
    settings: dict[str, Any] = {"top_p": 1.0, "top_k": 0, **dict(row.sampling)}
    return Workload(service, SamplingParams(**settings), 0)


def _measure(service: Service, row: Row) -> dict[str, Any]:
    workload, info, values = _workload(service, row), service.info(), []
    workload.run(row.streams, min(row.prompt, 4096), min(row.output, 8))
    for _ in range(_LEARNING if row.model.defaults else 0):
        workload.run(row.streams, row.prompt, row.output)
    began = time.perf_counter()
    while len(values) < _REPEATS and time.perf_counter() - began < _ENOUGH_SECONDS:
        if row.kind == "stall":
            values.append(_longest_wait(service, workload, row))
        else:
            run = rates(workload.run(row.streams, row.prompt, row.output), 0, 0)
            by_kind = {"prefill": run.prefill_tok_s, "load": run.total_tok_s}
            values.append(by_kind.get(row.kind, run.decode_tok_s))
    result = {"value": (max if row.kind == "stall" else statistics.median)(values), "runs": values}
    if row.kind == "decode" and row.streams == 1 and info["device"] == CARD:
        read = info["step_weight_bytes"] + info["kv_bytes_per_token"] * row.prompt
        result["limit"] = _BANDWIDTH / read
    if row.kind in ("decode", "load") and row.streams > 1:
        result["exact"] = _same_as_alone(service, row)
    return result


def _same_as_alone(service: Service, row: Row) -> bool:
    """Tokens and logprobs. The streams end in turn, so the batch passes through every size."""
    requests = [
        service.prepare(
            token_ids=[(7 * i + 13 * j) % 256 for j in range(row.prompt - i)],
            params=SamplingParams(
                **dict(row.sampling), seed=i, max_tokens=16 + i, ignore_eos=True, logprobs=5
            ),
        )
        for i in range(row.streams)
    ]
    some = slice(None, None, -max(1, row.streams // _RERUN))
    together = service.complete(requests)[some]
    alone = [service.complete([request])[0] for request in requests[some]]
    return [out.logprobs for out in together] == [out.logprobs for out in alone]


def _longest_wait(service: Service, workload: Workload, row: Row) -> float:
    """Between two tokens of a running stream, in milliseconds, while another prompt is read."""
    params = SamplingParams(max_tokens=row.prompt, ignore_eos=True)
    request = service.prepare(token_ids=[1], params=params)
    with contextlib.closing(service.stream(request)) as stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        other = thread.submit(workload.run, 1, row.prompt, 1)
        arrivals = [time.perf_counter()]
        while not other.done():
            next(stream)
            arrivals.append(time.perf_counter())
        other.result()
    return 1e3 * max(b - a for a, b in itertools.pairwise(arrivals))
