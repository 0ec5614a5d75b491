"""Carries events from the engine's thread to an event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from jaxinfer.service.generate.admission import News
from jaxinfer.service.generate.inboxes import Inbox, Inboxes

# A message to a client costs the loop 0.1 to 0.2 ms under the GIL, which the engine needs too.
# So the more streams a delivery serves, the longer the next one waits, and merges their tokens.
_PAUSE_A_STREAM, _SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0008, 0.005, 0.05


class Handoff:
    """Shared by all streams of one loop, so that a step wakes the loop once, not once a stream.

    Each waking is a system call, at which the engine's thread also gives up the GIL.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.inboxes = Inboxes()
        self._items: deque[tuple[Inbox, News]] = deque()
        self._scheduled = False
        self._pause: asyncio.TimerHandle | None = None

    def put(self, queue: Inbox, item: News, urgent: bool = False) -> None:
        """Adds to an inbox of the loop's, from another thread. Never blocks."""
        self._items.append((queue, item))
        if not self._scheduled and (urgent or self._pause is None):
            self._scheduled = True
            with suppress(RuntimeError):  # The loop is closed, so nobody is listening.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        # Cleared first: a later item is either seen below or wakes anew.
        self._scheduled, self._pause, served = False, None, set()
        while self._items:
            queue, item = self._items.popleft()
            queue.put_nowait(item)
            served.add(queue)
        if (seconds := len(served) * _PAUSE_A_STREAM) >= _SHORTEST_PAUSE:
            self._pause = self.loop.call_later(min(seconds, _LONGEST_PAUSE), self._deliver)
