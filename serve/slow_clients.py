"""Bounds what a port holds for clients that are slow to send or to read.

A limit that refused newcomers would let one client lock out the rest. So a newcomer always gets
in, and the caller who holds the most loses something that it has held for long.
"""

import asyncio
import math
import resource
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jaxinfer.service import Caller, Request
from jaxinfer.service.generate.inboxes import Inbox

MAX_WAITS = 2048  # Of each kind.
MAX_UPLOAD_BYTES = 2**30
MAX_UNREAD_BYTES = 256 * 2**20
UPLOAD_SECONDS = 60.0
UNREAD_SECONDS = 300.0
CHECK_SECONDS = 0.05

# Roughly what Python's objects take for each.
_PROMPT_ID_BYTES, _CHOICE_BYTES = 40, 4096


@dataclass(eq=False)
class Wait:
    """One time that the server waits for a client."""

    caller: Caller
    drop: Callable[[], None]  # Gives up on the client, and frees what is held for it.
    size: Callable[[], int] = lambda: 0  # The bytes that are held now.
    since: float = field(default_factory=time.monotonic)


class Waits:
    """The waits of one kind, on one event loop. Those that pass a limit are dropped.

    The largest wait does not count towards `max_bytes`, so that a reply of any size can be sent.
    """

    def __init__(self, max_bytes: float = math.inf, max_seconds: float = math.inf) -> None:
        # Each may hold a socket, and the kinds together must leave some for other clients.
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_count = min(MAX_WAITS, open_files // 5) if open_files > 0 else MAX_WAITS
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._by_caller: dict[Caller, dict[Wait, None]] = {}  # Oldest first.
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, wait: Wait) -> Wait:
        if self._count >= self._max_count:
            most = max(self._by_caller.values(), key=len)
            self._drop(next(iter(most)))
        self._by_caller.setdefault(wait.caller, {})[wait] = None
        self._count += 1
        self._check_soon()
        return wait

    def discard(self, wait: Wait | None) -> None:
        if wait is not None and wait in (waits := self._by_caller.get(wait.caller, {})):
            del waits[wait]
            self._count -= 1
            if not waits:
                del self._by_caller[wait.caller]

    def _drop(self, wait: Wait) -> None:
        self.discard(wait)
        wait.drop()

    def _check_soon(self) -> None:
        limited = min(self._max_bytes, self._max_seconds) < math.inf
        if limited and self._count and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check)

    def _check(self) -> None:
        """Runs on a timer, since an unread reply grows without a call to this class."""
        self._timer, now = None, time.monotonic()
        for wait in [wait for waits in self._by_caller.values() for wait in waits]:
            if now - wait.since > self._max_seconds:
                self._drop(wait)
        sizes = {wait: wait.size() for waits in self._by_caller.values() for wait in waits}
        held = {caller: sum(map(sizes.__getitem__, w)) for caller, w in self._by_caller.items()}
        while sum(held.values()) - max(sizes.values(), default=0) > self._max_bytes:
            caller = max(held, key=held.__getitem__)
            wait = max(self._by_caller[caller], key=lambda w: sizes[w] * (now - w.since))
            held[caller] -= sizes.pop(wait)
            self._drop(wait)
        self._check_soon()


def unfinished_uploads() -> Waits:
    return Waits(MAX_UPLOAD_BYTES)


def upload_seconds(received: int) -> float:
    """How long an upload may take, given its bytes so far. Only pictures and clips earn more."""
    return UPLOAD_SECONDS + max(received / 2**20 - 16, 0)


def unread_replies() -> Waits:
    return Waits(MAX_UNREAD_BYTES, UNREAD_SECONDS)


class Backlog:
    """`size` estimates the bytes held for one reply: its unread events, and `other_bytes`."""

    def __init__(self) -> None:
        self.inbox = Inbox()  # For `Service.astream`.
        self.other_bytes = 0

    @property
    def size(self) -> int:
        return self.inbox.size + self.other_bytes

    def add_requests(self, requests: Sequence[Request]) -> None:
        self.other_bytes += sum(
            _PROMPT_ID_BYTES * len(request.prompt_token_ids) + _CHOICE_BYTES * len(request.jobs)
            for request in requests
        )
