"""Bounds the memory of requests that have not fully arrived.

gRPC does not say how much of a message it holds, so each that is being read may be of the largest
size. Only a few are read at once. Flow control holds each of the others to 64 KiB.

Nor can a slow upload be told from one that has stopped. So some turns are reserved for newcomers,
who then need not take one from anybody, and an upload is dropped only when none is finishing.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from serve import slow_clients
from serve.slow_clients import Wait, Waits

# Turns that anyone may take. As many again are for connections that have none, and as many again
# for callers that have none.
MAX_READING = 8
STALLED_SECONDS = 5.0


@dataclass(eq=False, kw_only=True)
class Upload(Wait):
    connection: str
    turn: asyncio.Event = field(default_factory=asyncio.Event)


class Uploads:
    def __init__(self) -> None:
        self._waits = Waits(max_seconds=slow_clients.UPLOAD_SECONDS)
        self._queued: set[Upload] = set()
        self._reading: list[Upload] = []  # Oldest first.
        self._stalled = 0.0  # For how long some have waited while no turn has ended.
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def turn(self, upload: Upload) -> AsyncIterator[None]:
        """Waits until the message may be read. The upload may be dropped before or in the block."""
        self._waits.add(upload)
        self._queued.add(upload)
        try:
            self._give_turn([upload])
            self._check_soon()
            await upload.turn.wait()
            yield
        finally:
            self._waits.discard(upload)
            self._queued.discard(upload)
            if upload in self._reading:
                self._reading.remove(upload)
                self._stalled = 0.0
                self._give_turn(self._queued)

    def _give_turn(self, among: Iterable[Upload], always: bool = False) -> None:
        """To whoever has the fewest, if there is room."""
        callers, connections = self._turns()

        def has_room(upload: Upload) -> bool:
            shares = 1 + (upload.connection not in connections) + (upload.caller not in callers)
            return always or len(self._reading) < shares * MAX_READING

        # The newest first, so that stalled uploads cannot keep it waiting by their number.
        first = min(
            filter(has_room, among),
            key=lambda u: (callers[u.caller], connections[u.connection], -u.since),
            default=None,
        )
        if first is not None:
            self._queued.remove(first)
            self._reading.append(first)
            first.turn.set()

    def _turns(self) -> tuple[Counter[object], Counter[object]]:
        """How many each caller has, and each connection."""
        reading = self._reading
        return Counter(u.caller for u in reading), Counter(u.connection for u in reading)

    def _check_soon(self) -> None:
        if not self._queued:
            self._stalled = 0.0
        elif self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(slow_clients.CHECK_SECONDS, self._check)

    def _check(self) -> None:
        """Adds up checks instead of reading a clock, so a busy server does not blame a client."""
        self._timer = None
        self._stalled += slow_clients.CHECK_SECONDS
        if self._queued and self._stalled > STALLED_SECONDS:
            callers, connections = self._turns()
            slow = max(self._reading, key=lambda u: (callers[u.caller], connections[u.connection]))
            slow.drop()
            self._reading.remove(slow)
            self._stalled = 0.0
            self._give_turn(self._queued, always=True)
        self._check_soon()
