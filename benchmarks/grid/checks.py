"""What the worker processes run. A check gives a line for the table, or raises `Mismatch`."""

import contextlib
from collections.abc import Sequence
from unittest import mock

from benchmarks.grid.cases import MODES, plan_case
from benchmarks.grid.programs import Driver
from compile_cache import CompileCache
from jaxinfer import SamplingParams
from jaxinfer.runtime import load_runner
from jaxinfer.runtime.executables import Executables
from jaxinfer.service import Request, Service, plan_model


class Mismatch(Exception):
    pass


def compile_part(name: str, mode: str | None, streams: int, part: int, parts: int) -> None:
    """With no mode, `name` is a whole model."""
    if mode is None:
        plan = plan_model(name, _whole_options(streams), random_weights=True).plan
    else:
        plan = plan_case(name, mode, streams)
    CompileCache().fill(plan.programs()[part::parts], 1)


def check_case(name: str, streams: int, modes: Sequence[str] = MODES) -> str:
    """Every mode's tokens and logprobs must be those of the first mode's solo runs."""
    solo, scores, pictures, programs, accepted, wrong = None, None, None, 0, 0, []
    for mode in modes:
        plan = plan_case(name, mode, streams)
        spy = mock.patch.object(
            Executables, "__getitem__", autospec=True, side_effect=Executables.__getitem__
        )
        with (
            spy as fetched,
            contextlib.closing(load_runner(plan, None, CompileCache(), False)) as runner,
        ):
            driver = Driver(runner)
            solo = solo or driver.solo()
            for label, chosen, replies in driver.runs():
                if replies != [solo[stream] for stream in chosen]:
                    wrong.append(f"{mode}: {label}")
            scored = driver.scores()
            scores = scores or scored[0]
            if any(one != scores for one in scored):
                wrong.append(f"{mode}: scoring")
            first, *others = driver.pooled()
            if any(one != first for one in others):
                wrong.append(f"{mode}: pooling")
            seen = driver.pictures()
            if seen != (pictures := pictures or seen):
                wrong.append(f"{mode}: pictures")
        unused = plan.catalog.serving.keys() - {call.args[1] for call in fetched.call_args_list}
        wrong += [f"{mode}: {program} never ran" for program in sorted(unused)]
        programs, accepted = programs + len(plan.catalog.serving), accepted + driver.accepted
    if not all(token.finite for reply in (*solo, *pictures) for token in reply):
        wrong.append("logits are not finite")
    if wrong:
        raise Mismatch("; ".join(wrong))
    return f"{programs} programs, {plan.info()['kernels']}, {accepted} drafts accepted"


def _whole_options(streams: int) -> dict[str, object]:
    return {"max_batch": streams, "max_context": 1024}


def check_whole(model: str, streams: int) -> str:
    """All layers, through the engine. The streams end in turn, so the batch takes every size."""
    service = Service.open(model, _whole_options(streams), random_weights=True, progress=False)
    with contextlib.closing(service):
        requests = [_request(service, i, streams, "together") for i in range(streams)]
        runner = service.runner
        with mock.patch.object(runner, "_set_rows", wraps=runner._set_rows) as steps:
            together = service.complete(requests)
        most = max(len(call.args[0]) for call in steps.call_args_list)
        alone = [
            service.complete([_request(service, i, streams, "alone")])[0] for i in range(streams)
        ]
        info, rounds = service.info(), service.stats().get("rounds", 0)
    if wrong := [i for i in range(streams) if together[i].logprobs != alone[i].logprobs]:
        raise Mismatch(f"streams {wrong} differ from their solo runs")
    if most < streams:
        raise Mismatch(f"no step had more than {most} streams")
    tokens = sum(len(out.token_ids) for out in together)
    return f"{tokens} tokens, {most} streams a step, {info['kernels']}, {rounds} rounds"


def _request(service: Service, index: int, streams: int, salt: str) -> Request:
    """Eight prompts start between two steps, so an early reply must be longer to meet the last."""
    length = 12 + (streams - index) // 8 + index % 4
    params = SamplingParams(
        seed=index, max_tokens=length, ignore_eos=True, logprobs=5, cache_salt=salt
    )
    prompt = [(7 * index + 13 * j) % 256 for j in range(10 + index % 60)]
    return service.prepare(token_ids=prompt, params=params)
