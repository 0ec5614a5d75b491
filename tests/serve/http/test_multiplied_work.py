"""Settings that multiply each other get a quick refusal, or cost what one of them does."""

import asyncio
import contextlib
import threading
import tracemalloc
from collections import Counter

import pytest

from jaxinfer import LLM, RequestError, SamplingParams, params
from jaxinfer.errors import QueueFullError
from jaxinfer.service import Service
from jaxinfer.service.generate import inboxes
from jaxinfer.service.prepare import constraints
from jaxinfer.startup.replicas import Replicas
from tests.jaxinfer.engine.harness import prompt
from tests.serve.harness import choices, seeded
from tests.serve.http.support import body_for, fake_service, refusal
from tests.support.fake_runner import FakeRunner

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MIB = 2**20


@contextlib.contextmanager
def memory_cap(size):
    """Counts Python's allocations on every thread, so the server's too."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.fixture
def service():
    with contextlib.closing(fake_service()) as service:
        yield service


async def read(stream):
    return [delta async for delta in stream]


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (COMPLETIONS, {"prompt": prompt(2000), "prompt_logprobs": 20, "n": 128}, "prompt logprobs"),
        (COMPLETIONS, {"prompt": [prompt(2000)] * 30, "echo": True, "logprobs": 20}, "logprobs"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "a " * 900}], "prompt_logprobs": 20, "n": 99},
            "prompt logprobs",
        ),
    ],
)
def test_too_many_prompt_logprobs_are_refused_before_any_is_made(shared, route, fields, named):
    before = shared.service.stats()["jobs"]
    with memory_cap(32 * MIB):
        assert named in refusal(shared, route, body_for(route, **fields))
    assert shared.service.stats()["jobs"] == before
    assert shared.ask(route, body_for(route)).status == 200


@pytest.mark.parametrize("field", ["echo", "return_token_ids"])
def test_a_prompt_is_not_repeated_without_limit(start, field):
    server = start(context=2**16, slots=1)
    ids = [max(range(1000), key=lambda token: len(server.service.token_bytes(token)))] * 60_000
    body = body_for(COMPLETIONS, prompt=[ids] * 2, n=128, **{field: True})
    assert refusal(server, COMPLETIONS, body).startswith(f"{field} would repeat")


def test_one_choice_may_have_all_its_logprobs(service, monkeypatch):
    for limit in ("MAX_PROMPT_LOGPROBS", "MAX_REPLY_LOGPROBS"):
        monkeypatch.setattr(inboxes, limit, 5)
    request = service.prepare(token_ids=prompt(9), params=seeded(9, logprobs=2, prompt_logprobs=2))
    (choice,) = choices(asyncio.run(read(service.astream(request, whole=True))))
    assert len(choice["logprobs"]) == len(choice["prompt_logprobs"]) == 9


def test_a_prompt_is_scored_and_stored_once_for_all_its_choices(service):
    request = service.prepare(token_ids=prompt(321), params=seeded(1, prompt_logprobs=20, n=64))
    with memory_cap(8 * MIB):  # One set of scores takes 0.9 MiB.
        done = service.complete([request])
    assert len(service.runner.arguments("score")) == 5
    assert all(one.prompt_logprobs == done[0].prompt_logprobs for one in done)


@pytest.mark.parametrize("runner", [{}, {"state_bytes": 8, "snapshots": 4}])
def test_sharing_the_scores_changes_no_choices_tokens(runner):
    def tokens(**settings):
        with contextlib.closing(fake_service(**runner)) as service:
            request = service.prepare(token_ids=prompt(200), params=seeded(5, n=3, **settings))
            return [done.token_ids for done in service.complete([request])]

    assert tokens(prompt_logprobs=1) == tokens()


def test_a_choice_that_outruns_the_first_waits_for_the_scores():
    runners = [FakeRunner(row_delay=0.05), FakeRunner()]
    for runner in runners:
        runner.plan, runner.weights_ready_at, runner.close = None, 0, lambda: None
    with contextlib.closing(Service(Replicas(runners, runners, {}))) as service:
        request = service.prepare(token_ids=prompt(60), params=seeded(3, prompt_logprobs=1, n=2))
        deltas = list(service.stream(request))
        assert all(runner.calls for runner in runners)
        streamed = choices(deltas)
        assert len(streamed[1]["token_ids"]) == 3
        assert next(delta for delta in deltas if delta.index).prompt_logprobs
        assert streamed[0]["prompt_logprobs"] == streamed[1]["prompt_logprobs"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_prompts_scores(shared, stream):
    def scores(prompts, n):
        fields = {"echo": True, "logprobs": 1, "prompt_logprobs": 1, "stream": stream}
        reply = shared.ask(COMPLETIONS, body_for(COMPLETIONS, 0, prompt=prompts, n=n, **fields))
        found = [one for body in reply.events or [reply.json] for one in body["choices"]]
        found.sort(key=lambda choice: choice["index"])
        return [(choice["prompt_logprobs"], choice["logprobs"]) for choice in found]

    prompts = [prompt(70, seed=1), prompt(9, seed=2)]
    first, second = (scores([one], 1) for one in prompts)
    assert scores(prompts, 3) == 3 * first + 3 * second


@pytest.mark.parametrize("route", ["http", "python"])
def test_many_prompts_pay_for_their_schema_and_bias_once(shared, monkeypatch, route):
    def counted(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    def cost(count):
        calls.clear()
        schema, prompts = {"type": "string"}, ["a"] * count
        if route == "http":
            fields = {"prompt": prompts, "guided_json": schema, "logit_bias": {"5": 1}}
            assert shared.ask(COMPLETIONS, body_for(COMPLETIONS, 1, **fields)).status == 200
        else:
            llm = LLM.__new__(LLM)
            llm._service = shared.service
            llm.generate(
                prompts, SamplingParams(json_schema=schema, logit_bias={5: 1}, max_tokens=1)
            )
        return dict(calls)

    calls = Counter()
    for name in ("json_schema", "logit_bias"):
        monkeypatch.setitem(params._CHECKS, name, counted(name, params._CHECKS[name]))
    monkeypatch.setattr(constraints, "grammar_for", counted("grammar", constraints.grammar_for))
    with_a_new_schema = cost(1)
    assert with_a_new_schema == cost(20) == cost(1) and len(calls) == 3


def test_a_whole_reply_is_ended_at_its_limit(shared, monkeypatch):
    monkeypatch.setattr(inboxes, "MAX_REPLY_LOGPROBS", 4000)
    body = body_for(COMPLETIONS, 100, n=2, logprobs=20, ignore_eos=True)
    assert "over 4000 logprobs; stream it" in refusal(shared, COMPLETIONS, body)


def test_what_a_stream_has_sent_no_longer_counts(service, monkeypatch):
    async def scenario():
        steps, count = threading.Semaphore(4), 0  # The engine can get no further ahead than this.
        service.runner.on_call = lambda method, _: method != "decode" or steps.acquire(timeout=30)
        request = service.prepare(prompt="a", params=seeded(100, n=2, logprobs=20))
        async for delta in service.astream(request):
            count += len(delta.token_ids)
            if delta.index:
                steps.release(len(delta.token_ids))
        return count

    monkeypatch.setattr(inboxes, "MAX_REPLY_LOGPROBS", 1000)
    assert asyncio.run(scenario()) == 200


@pytest.mark.parametrize(
    ("limit", "value", "logprobs", "error"),
    [
        ("MAX_REPLY_LOGPROBS", 20_000, 20, RequestError),
        ("MAX_HELD_BYTES", MIB, None, QueueFullError),
    ],
)
def test_a_reader_that_never_reads_is_ended_alone(
    service, monkeypatch, limit, value, logprobs, error
):
    async def scenario():
        greedy = service.prepare(prompt="a", params=seeded(2000, n=128, logprobs=logprobs))
        unread = service.astream(greedy)
        await anext(unread)
        monkeypatch.setattr(inboxes, limit, value)
        async with asyncio.timeout(60):
            while service.stats()["running"] or service.stats()["waiting"]:
                other = service.prepare(prompt="b", params=seeded(3))
                assert len(choices(await read(service.astream(other)))[0]["token_ids"]) == 3
        assert service._inboxes.size == 0 and not service.busy
        with pytest.raises(error, match="read the stream faster"):
            await read(unread)

    with memory_cap(32 * MIB):
        asyncio.run(scenario())
    assert service.observations.endings["error"] == 128
