"""A change of weights, which the engine's thread makes between two jobs."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Rewrite:
    """Not a `Future`, whose lock an interrupt of the waiting thread can leave held."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self.ended = False
        self.wake: SimpleQueue[None] = SimpleQueue()  # Gets an item once it has ended.
        self._work = work
        self._claim = threading.Lock()  # Taken for good, to begin or to withdraw.

    @property
    def claimed(self) -> bool:
        return self._claim.locked()

    def withdraw(self) -> bool:
        """True if this keeps it from ever beginning."""
        return self._claim.acquire(blocking=False)

    def run(self) -> bool:
        """False if it was withdrawn. Otherwise `end` must follow."""
        if not self._claim.acquire(blocking=False):
            return False
        try:
            self._work()
        except Exception as error:
            self.error = error
        return True

    def end(self) -> None:
        self.ended = True
        self.wake.put(None)
