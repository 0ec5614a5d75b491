"""Process 0's calls of a replica's `Runner`, made again by the processes that hold its devices."""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from jaxinfer.engine.runner import Limits, Pending, Runner
from jaxinfer.errors import EngineError
from jaxinfer.hosts.group import Group

_ANSWERED = {"prefill", "catch_up", "decode", "burst", "speculate", "peek_drafts"}
_ANSWERED |= {"encode", "score", "logits", "hidden", "pool"}
_UNANSWERED = {"set_pages", "load_snapshot", "start", "offset_positions", "constrain", "force"}
_SAVES, _RESTORES = {"save_pages", "save_state"}, {"restore_pages", "restore_state"}
_FORGET = "forget"
METHODS = frozenset(_ANSWERED | _UNANSWERED | _SAVES | _RESTORES)


@dataclass(frozen=True)
class _Saved:
    """Each process keeps its own part of a swap, under `handle`, for as long as this lives."""

    handle: int
    own: object


class _Answer:
    """Answers arrive in the order of their calls, so reading one takes in all before it."""

    def __init__(self, unread: deque["_Answer"], inbox: SimpleQueue[Any]) -> None:
        self._unread, self._inbox = unread, inbox
        self._value: list[Any] = []
        unread.append(self)

    def result(self) -> Any:
        while not self._value:
            self._unread.popleft()._value.append(self._inbox.get())
        return self._value[0]


class Proxy:
    """A `Runner` on process 0. Without a `local` one, the first of `peers` sends the results."""

    def __init__(
        self, group: Group, replica: int, peers: Sequence[int], limits: Limits, local: Any
    ) -> None:
        self.limits = limits
        self._links = [group.links[peer] for peer in peers]
        self._topic = "calls", replica
        self._answers = group.inbox(("answers", replica))
        self._unread: deque[_Answer] = deque()
        self._handles = itertools.count()
        self._local = local

    def __getattr__(self, name: str) -> Any:
        if name in _SAVES:
            return functools.partial(self._save, name)
        if name in _RESTORES:
            return functools.partial(self._restore, name)
        if name in METHODS:
            return functools.partial(self._call, name)
        return getattr(self._local, name)

    def _call(self, name: str, *args: object) -> Any:
        self._send(name, args)
        if self._local is not None:
            return getattr(self._local, name)(*args)
        return _Answer(self._unread, self._answers) if name in _ANSWERED else None

    def _save(self, name: str, what: object) -> _Saved:
        self._send(name, (what,), handle := next(self._handles))
        saved = _Saved(handle, None if self._local is None else getattr(self._local, name)(what))
        for link in self._links:
            weakref.finalize(saved, link.send_soon, self._topic, (_FORGET, (), handle))
        return saved

    def _restore(self, name: str, where: object, saved: _Saved) -> None:
        self._send(name, (where,), saved.handle)
        if self._local is not None:
            getattr(self._local, name)(where, saved.own)

    def _send(self, name: str, args: tuple[object, ...], handle: int | None = None) -> None:
        """Comes before the local call, which may wait for the others in a collective."""
        for link in self._links:
            link.send(self._topic, (name, args, handle))


class Replay:
    """One thread launches and another reads, so the device has its next step while results go."""

    def __init__(self, group: Group, replica: int, runner: Runner, answers: bool) -> None:
        self.saved: dict[int, object] = {}
        self._group, self._replica, self._runner, self._answers = group, replica, runner, answers
        self._launched: SimpleQueue[Pending[Any]] = SimpleQueue()
        for work in (self._launch, self._read):
            name = "jaxinfer-replay"
            threading.Thread(target=self._repeat, args=[work], name=name, daemon=True).start()

    def _repeat(self, work: Callable[[], None]) -> None:
        try:
            while True:
                work()
        except BaseException as error:
            self._group.fail(error)

    def _launch(self) -> None:
        name, args, handle = self._group.inbox(("calls", self._replica)).get()
        if name == _FORGET:
            del self.saved[handle]
            return
        if name not in METHODS:
            raise EngineError(f"process 0 asked for {name!r}, which is not a runner's call")
        method = getattr(self._runner, name)
        result = method(*args, self.saved[handle]) if name in _RESTORES else method(*args)
        if name in _SAVES:
            self.saved[handle] = result
        elif name in _ANSWERED:
            self._launched.put(result)

    def _read(self) -> None:
        """Even a result that nobody wants is read, since that is where a device's error shows."""
        result = self._launched.get().result()
        if self._answers:
            self._group.links[0].send(("answers", self._replica), result)
