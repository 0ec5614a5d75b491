"""Carries events from the engine's thread to an event loop."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any


class Handoff:
    """Shared by all streams of one loop, so that a step wakes the loop once, not once a stream.

    Each waking is a system call, at which the engine's thread also gives up the GIL.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._items: deque[tuple[asyncio.Queue[Any], object]] = deque()
        self._scheduled = False

    def put(self, queue: asyncio.Queue[Any], item: object) -> None:
        """Adds to an unbounded queue of the loop's, from another thread. Never blocks."""
        self._items.append((queue, item))
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # The loop is closed, so nobody is listening.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._scheduled = False  # Cleared first: a later item is either seen below or wakes anew.
        while self._items:
            queue, item = self._items.popleft()
            queue.put_nowait(item)
