"""When a client leaves or runs out of time, its work stops and every page and slot returns."""

import asyncio
import contextlib

import grpc
import pytest

from serve.grpc.client import AsyncClient, Client, ServerError
from tests.serve.harness import choices, seeded, wait_until

STEP = 0.02
ENDLESS = 2000  # Tokens, which would take 40 s.


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    """A client's leaving is no fault of the server's."""
    yield
    # With a client's loop and the server's in one process, gRPC's poller may log a harmless race.
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert not [message for message in logged if "PollerCompletionQueue" not in message]


def assert_all_returned(server):
    def idle():
        stats = server.service.stats()
        return stats["running"] == stats["waiting"] == stats["pages_in_use"] == 0

    wait_until(idle)
    runner = server.service.runner
    assert len(runner.arguments("decode")) < ENDLESS / 4
    choices(server.client.generate("after", seeded(10, n=runner.limits.slots)))
    assert runner.limits.slots in map(len, runner.arguments("decode")[-10:])


@pytest.mark.parametrize("n", [1, 2])
def test_hang_up_mid_stream(start, n):
    server = start(slots=2, step_delay=STEP)
    with contextlib.closing(server.client.generate("hi", seeded(ENDLESS, n=n))) as deltas:
        next(delta for delta in deltas if delta.index == n - 1)
        assert server.service.stats()["running"] == n
    assert_all_returned(server)


def test_hang_up_while_queued(start):
    server = start(slots=1, step_delay=STEP)

    async def leave_the_queue():
        async with AsyncClient(server.address) as client:
            queued = asyncio.ensure_future(anext(client.generate("queued", seeded(ENDLESS, n=2))))
            await asyncio.to_thread(wait_until, lambda: server.service.stats()["waiting"] == 2)
            queued.cancel()
            await asyncio.to_thread(wait_until, lambda: server.service.stats()["waiting"] == 0)

    with contextlib.closing(server.client.generate("first", seeded(ENDLESS))) as first:
        next(first)
        asyncio.run(leave_the_queue())
        assert server.service.stats()["running"] == 1
    assert len(server.service.runner.arguments("start")) == 1
    assert_all_returned(server)


def test_closing_the_connection(start):
    server = start(slots=2, step_delay=STEP)
    with Client(server.address) as client:
        deltas = client.generate("hi", seeded(ENDLESS, n=2))
        next(deltas)
    assert_all_returned(server)


def test_hang_up_while_the_server_waits_to_write(start):
    server = start(slots=2, step_delay=STEP)
    # Each choice's first response is larger than a flow-control window.
    params = seeded(1000, n=48, prompt_logprobs=20)
    with contextlib.closing(server.client.generate(token_ids=[7] * 1000, params=params)) as deltas:
        next(deltas)
    assert_all_returned(server)


def test_deadline_mid_stream(start):
    server = start(slots=2, step_delay=STEP)
    received = []
    with pytest.raises(ServerError) as caught:
        received.extend(server.client.generate("hi", seeded(ENDLESS), timeout=1.5))
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert received
    assert_all_returned(server)


def test_deadline_while_queued_leaves_the_running_call_whole(start):
    server = start(slots=1)
    expected = choices(server.client.generate("first", seeded(40)))

    async def both(hold):
        async with AsyncClient(server.address) as client:

            async def read():
                return choices([delta async for delta in client.generate("first", seeded(40))])

            first = asyncio.ensure_future(read())
            assert await asyncio.to_thread(hold.reached.wait, 10)
            with pytest.raises(ServerError, match="DEADLINE_EXCEEDED"):
                await anext(client.generate("queued", seeded(ENDLESS), timeout=0.3))
            # The server hears of the deadline later than the client does.
            await asyncio.to_thread(wait_until, lambda: len(server.service._admission.readers) == 1)
            hold.release.set()
            return await first

    with server.held() as hold:
        assert asyncio.run(both(hold)) == expected
    assert_all_returned(server)
