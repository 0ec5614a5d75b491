"""Streams and their lifetimes, on the real engine and a fake device."""

import asyncio
import contextlib
import itertools
import threading
import time

import pytest

from jaxinfer import EngineError, SamplingParams
from jaxinfer.options import Options
from jaxinfer.service import Service
from jaxinfer.service.generate.inboxes import Inboxes
from jaxinfer.text.tokenizers.tokenizer import Tokenizer
from tests.support.fake_runner import FakeRunner
from tests.support.sentencepiece import build_sentencepiece


def prepare(service, prompt=(1, 2, 3), **params):
    return service.prepare(token_ids=prompt, params=SamplingParams(**params))


def wait_for(service, **expected):
    deadline = time.monotonic() + 20
    while not expected.items() <= service.stats().items():
        assert time.monotonic() < deadline, service.stats()
        time.sleep(0.005)


def tokens_of(deltas, index=0):
    return [token for delta in deltas if delta.index == index for token in delta.token_ids]


async def collect(service, request):
    return [delta async for delta in service.astream(request)]


def test_seeded_choices_differ_and_repeat_alone_and_under_load():
    service = Service(FakeRunner(slots=3))
    request = prepare(service, n=4, seed=1, max_tokens=12)
    alone = [done.token_ids for done in service.complete([request])]
    assert len(set(map(tuple, alone))) == 4

    async def crowd():
        others = [prepare(service, [i], max_tokens=30) for i in range(8)]
        again = prepare(service, n=4, seed=1, max_tokens=12)
        return await asyncio.gather(*(collect(service, r) for r in [*others, again]))

    for _ in range(2):  # Each run has an event loop of its own.
        deltas = asyncio.run(crowd())[-1]
        assert [tokens_of(deltas, index) for index in range(4)] == alone
        assert sorted(delta.index for delta in deltas if delta.usage) == [0, 1, 2, 3]


def test_request_ids():
    service = Service(FakeRunner(context=8))
    named = service.prepare(token_ids=[1], request_id="mine")
    assert {delta.request_id for delta in service.stream(named)} == {"mine"}
    assert len({service.prepare(token_ids=[1], request_id=i).id for i in (None, None, "", "")}) == 4


@pytest.mark.parametrize(
    ("options", "cached"), [({}, 128), ({"prefix_cache": False}, 0), ({"prefix_cache_bytes": 0}, 0)]
)
def test_cache_options_reach_the_engine_and_show_in_usage(options, cached):
    service = Service(FakeRunner(), options=Options(**options))
    request = prepare(service, range(150), max_tokens=2)
    usages = [service.complete([request])[0].usage.cached_tokens for _ in range(2)]
    assert (usages, service.stats()["cached_tokens"]) == ([0, cached], cached)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_a_stream_cancels_running_and_queued_choices(how):
    service = Service(FakeRunner(slots=2, step_delay=0.01))
    stream = service.stream(prepare(service, n=3))
    next(stream)
    if how == "close":
        stream.close()
    else:
        del stream
    wait_for(service, cancelled=3, running=0, waiting=0, pages_in_use=0)


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_leaving_an_async_stream_cancels_every_choice(how):
    service = Service(FakeRunner(slots=2, step_delay=0.01))

    async def leave():
        request = prepare(service, n=3)
        if how == "close":
            async with contextlib.aclosing(service.astream(request)) as stream:
                await anext(stream)
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(collect(service, request), 0.05)
        wait_for(service, cancelled=3, running=0, waiting=0, pages_in_use=0)

    asyncio.run(leave())


def test_a_stop_string_cancels_its_own_choice_only():
    backend = build_sentencepiece()
    a, b = backend.token_to_id("a"), backend.token_to_id("b")
    runner = FakeRunner(
        vocab_size=backend.get_vocab_size(),
        step_delay=0.01,
        script=lambda _, sampling: [a] * (30 if sampling.choice else 2) + [b],
    )
    service = Service(runner, Tokenizer(backend, {}))
    done = service.complete([prepare(service, n=2, stop="b")])
    assert [choice.text for choice in done] == ["aa", "a" * 30]
    wait_for(service, cancelled=2, running=0)


def test_a_slow_reader_holds_up_nobody_and_catches_up_in_large_deltas():
    service = Service(FakeRunner())
    request = prepare(service, max_tokens=300)

    async def read_late():
        stream = service.astream(request)
        first = await anext(stream)
        wait_for(service, generated_tokens=300, running=0)  # This blocks the whole event loop.
        return [first] + [delta async for delta in stream]

    deltas = asyncio.run(read_late())
    assert tokens_of(deltas) == service.complete([request])[0].token_ids
    assert 5 <= len(deltas) <= 8


def test_many_events_wake_the_loop_once():
    class Loop(list):
        call_soon_threadsafe = list.append

    loop, queues = Loop(), [asyncio.Queue() for _ in range(3)]
    inboxes = Inboxes(loop)
    for step in range(2):
        for queue in queues:
            inboxes.put(queue, step)
        assert len(loop) == 1
        loop.pop()()
        assert [queue.get_nowait() for queue in queues] == [step] * 3


def test_a_crowd_waits_for_the_next_delivery_unless_the_update_is_urgent():
    async def scenario():
        inboxes, queues = Inboxes(asyncio.get_running_loop()), [asyncio.Queue() for _ in range(32)]
        sizes = []
        for urgent in (False, False, True, False):
            for queue in queues:
                inboxes.put(queue, None, urgent)
            await asyncio.sleep(0)
            sizes.append(queues[-1].qsize())
        await asyncio.sleep(0.1)
        return [*sizes, queues[-1].qsize()]

    assert asyncio.run(scenario()) == [1, 1, 3, 3, 4]


def test_a_device_failure_reaches_the_reader_after_the_tokens_before_it():
    runner, steps = FakeRunner(), itertools.count()

    def fail(method, _):
        if method == "decode" and next(steps) == 10:
            raise RuntimeError("device lost")

    runner.on_call = fail
    service, deltas = Service(runner), []
    assert service.healthy

    async def read():
        async for delta in service.astream(prepare(service)):
            deltas.append(delta)
            wait_for(service, running=0)

    with pytest.raises(EngineError, match="device lost"):
        asyncio.run(read())
    assert len(tokens_of(deltas)) == service.stats()["generated_tokens"] > 0
    assert not service.healthy


def test_close_ends_streams_and_closes_the_runner_once():
    runner, closed = FakeRunner(step_delay=0.01), []
    runner.close = lambda: closed.append(True)
    service = Service(runner)
    stream = service.stream(prepare(service))
    next(stream)
    service.close()
    service.close()
    assert (closed, service.healthy) == ([True], False)
    for call in (lambda: list(stream), lambda: service.logits([1])):
        with pytest.raises(EngineError, match="closed"):
            call()


def test_a_forgotten_service_closes_once_its_last_stream_is_gone():
    runner, closed = FakeRunner(), threading.Event()
    runner.close = closed.set
    service = Service(runner)
    stream = service.stream(prepare(service, max_tokens=3))
    del service
    assert not closed.is_set()
    assert len(tokens_of(stream)) == 3
    assert closed.is_set()
