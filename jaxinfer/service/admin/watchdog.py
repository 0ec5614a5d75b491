"""Notices an engine that has work and does none, as when its device never answers."""

import logging
import threading
from collections.abc import Sized

from jaxinfer.engine.dispatch import AnyEngine, Dispatcher
from jaxinfer.service.generate.admission import Admission

logger = logging.getLogger("jaxinfer")

# Only the engine's thread moves these, and it is the one that waits for the device.
_SIGNS_OF_LIFE = ("steps", "prefill_steps", "jobs", "cancelled")
_LOOKS = 20


class _Pulse:
    def __init__(self, engine: AnyEngine, work: Sized) -> None:
        self._engine, self._work = engine, work
        self._before: list[int] = []
        self._quiet_looks = 0

    def look(self) -> int:
        """For how many looks it has had work, and done none."""
        stats = self._engine.stats()
        now = [stats[name] for name in _SIGNS_OF_LIFE]
        self._quiet_looks = self._quiet_looks + 1 if self._work and now == self._before else 0
        self._before = now
        return self._quiet_looks


def watch(engine: AnyEngine, admission: Admission, seconds: float, closed: threading.Event) -> None:
    """Returns once `closed` is set, or it has failed every request."""
    # Each replica by itself, or the others' steps would hide one that is stuck.
    watched = (
        [_Pulse(replica.engine, replica.unfinished) for replica in engine.replicas]
        if isinstance(engine, Dispatcher)
        else [_Pulse(engine, admission.unanswered)]
    )
    # Looks are counted, not the clock read, so a process that was suspended is not taken for dead.
    while not closed.wait(seconds / _LOOKS):
        if max(pulse.look() for pulse in watched) > _LOOKS:
            logger.error("The engine failed: the device has not answered for %g s", seconds)
            admission.fail(f"the engine failed: the device has not answered for {seconds:g} s")
            return
