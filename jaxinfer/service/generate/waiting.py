"""How a caller waits for the engine. Bars are drawn on its thread, so they land in its cell."""

import logging
import threading
from queue import Empty, SimpleQueue
from typing import TypeVar

from jaxinfer.engine.dispatch import AnyEngine
from jaxinfer.engine.weight_update import WeightUpdate
from jaxinfer.progress import pulsing_bar

logger = logging.getLogger("jaxinfer")

_POLL_SECONDS = 0.2

T = TypeVar("T")


class Waiter:
    def __init__(self, runner: object, shown: bool) -> None:
        self._runner, self._shown = runner, shown
        self._drawing = threading.Lock()  # Many threads may wait for one program.

    def get(self, inbox: SimpleQueue[T], quietly: bool = False) -> T:
        """The next item, under a bar for as long as the engine waits for the compiler."""
        if quietly or not self._shown:
            return inbox.get()
        while True:
            try:
                return inbox.get(timeout=_POLL_SECONDS)
            except Empty:
                pass
            if (name := self._compiling()) and not self._drawing.locked():
                with self._drawing, pulsing_bar(f"compiling {name}", self._shown):
                    while self._compiling() == name:
                        try:
                            return inbox.get(timeout=_POLL_SECONDS)
                        except Empty:
                            pass

    def see_through(self, engine: AnyEngine, update: WeightUpdate) -> None:
        """An interrupt withdraws it if it has not begun, and is otherwise held until it ends."""
        try:
            with pulsing_bar("updating the weights", self._shown):
                engine.update_weights(update)
                update.wake.get()
        except KeyboardInterrupt as interrupt:
            if update.withdraw():
                interrupt.add_note("The weights are unchanged.")
                raise
            _outlast(update)
            if update.error is None:
                interrupt.add_note("The update had begun, so it was completed.")
                raise
        if update.error is not None:
            raise update.error

    def _compiling(self) -> str | None:
        return getattr(self._runner, "compiling", None)


def _outlast(update: WeightUpdate) -> None:
    while not update.ended:
        try:
            logger.warning("Some weights are already replaced, so the update will finish first.")
            update.wake.get()
        except KeyboardInterrupt:
            pass
