"""Bounds the memory of requests that have not fully arrived.

gRPC does not say how much of a message it holds, so each that is being read may be of the largest
size. Only a few are read at once. Flow control holds each of the others to 64 KiB.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from serve import slow_clients
from serve.slow_clients import Wait, Waits

MAX_READING = 16
# How long an upload keeps its turn when another needs one. A connection that already has a turn is
# probably just slow, and waits longer.
TURN_SECONDS, SLOW_TURN_SECONDS = 0.5, 5.0


@dataclass(eq=False, kw_only=True)
class Upload(Wait):
    connection: str
    turn: asyncio.Event = field(default_factory=asyncio.Event)


class Uploads:
    def __init__(self) -> None:
        self._waits = Waits(max_seconds=slow_clients.UPLOAD_SECONDS)
        self._queued: set[Upload] = set()
        self._reading: dict[Upload, float] = {}  # When each one's turn began.
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def turn(self, upload: Upload) -> AsyncIterator[None]:
        """Waits until the message may be read. The upload may be dropped before or in the block."""
        self._waits.add(upload)
        self._queued.add(upload)
        try:
            self._give_turns()
            await upload.turn.wait()
            yield
        finally:
            self._waits.discard(upload)
            self._queued.discard(upload)
            self._reading.pop(upload, None)
            self._give_turns()

    def _give_turns(self, take_from_slow: bool = False) -> None:
        """Turns go to whoever has the fewest, and are taken from whoever has the most."""
        while self._queued and (take_from_slow or len(self._reading) < MAX_READING):
            callers = Counter(upload.caller for upload in self._reading)
            links = Counter(upload.connection for upload in self._reading)
            # The newest first, so that stalled uploads cannot keep it waiting by their number.
            first = min(
                self._queued, key=lambda u: (callers[u.caller], links[u.connection], -u.since)
            )
            if len(self._reading) >= MAX_READING:
                slow = max(self._reading, key=lambda u: (callers[u.caller], links[u.connection]))
                allowed = SLOW_TURN_SECONDS if links[first.connection] else TURN_SECONDS
                if time.monotonic() - self._reading[slow] < allowed:
                    break
                del self._reading[slow]
                slow.drop()
            self._queued.remove(first)
            self._reading[first] = time.monotonic()
            first.turn.set()
        if self._queued and self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(slow_clients.CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._timer = None
        self._give_turns(take_from_slow=True)
