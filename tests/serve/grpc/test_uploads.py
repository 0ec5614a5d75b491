"""Requests take turns to be read, and none is dropped for being merely slow."""

import asyncio
import time

from jaxinfer.service import Caller
from serve import slow_clients
from serve.grpc import uploads
from serve.grpc.uploads import MAX_READING, Upload, Uploads

FOR_EVER = 3600


class Port:
    def __init__(self):
        self.uploads, self.dropped, self.reading, self.most = Uploads(), [], 0, 0

    def send(self, key, connection, seconds=0):
        """A request that takes this long to arrive, once it is being read."""

        def drop():
            self.dropped.append(connection)
            task.cancel()

        async def read():
            async with self.uploads.turn(Upload(Caller(key), drop, connection=connection)):
                self.reading += 1
                self.most = max(self.most, self.reading)
                try:
                    await asyncio.sleep(seconds)
                finally:
                    self.reading -= 1

        task = asyncio.create_task(read())
        return task


def test_many_clients_on_slow_links_are_all_read():
    async def run(port):
        await asyncio.wait([port.send(None, str(n), 0.7) for n in range(2 * MAX_READING + 1)])

    asyncio.run(run(port := Port()))
    assert (port.dropped, port.most) == ([], 2 * MAX_READING)


def test_a_newcomer_gets_past_stalled_uploads_without_dropping_any():
    async def run(port):
        stalled = [port.send("a", "first", FOR_EVER) for _ in range(40)]
        await port.send("a", "second")
        stalled += [port.send("a", str(n), FOR_EVER) for n in range(40)]
        await port.send("b", "third")
        assert not port.dropped
        await asyncio.wait([port.send(str(n), f"of {n}", 0.01) for n in range(40)])

    asyncio.run(run(port := Port()))
    assert port.most == 3 * MAX_READING


def test_when_nothing_finishes_the_connection_with_the_most_turns_loses_one(monkeypatch):
    monkeypatch.setattr(uploads, "STALLED_SECONDS", 2 * slow_clients.CHECK_SECONDS)

    async def run(port):
        names = ["0", *["stalled"] * 20, *map(str, range(1, 20))]
        stalled = [port.send(None, name, FOR_EVER) for name in names]
        await asyncio.sleep(0)
        await asyncio.wait_for(port.send(None, "newcomer"), 30)
        assert port.dropped == ["stalled"] and stalled[1].cancelled()

    asyncio.run(run(Port()))


def test_time_in_which_the_server_was_busy_is_not_held_against_a_client(monkeypatch):
    monkeypatch.setattr(uploads, "STALLED_SECONDS", 10 * slow_clients.CHECK_SECONDS)

    async def run(port):
        tasks = [port.send(None, str(n), 0.1) for n in range(2 * MAX_READING + 1)]
        await asyncio.sleep(0)
        time.sleep(1.2 * uploads.STALLED_SECONDS)
        await asyncio.wait(tasks)

    asyncio.run(run(port := Port()))
    assert not port.dropped
