"""Reads each step of a burst as the GPU ends it, so that a lone stream's tokens arrive singly."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxinfer.steps.state import BURST, MAILBOX_STEPS, RECORD_SIZE
from pallas_kernels.mailbox import pinned

T = TypeVar("T")

_POLL_SECONDS = 1e-4


class Mailbox:
    """A ring in pinned memory for each of this process's ranks, to which `steps/bursts.py` posts.

    It must outlive those launches. All ranks post the same, so only the first ring is read.
    """

    def __init__(self, shape: tuple[int, ...], ranks: Mapping[int, jax.Device]) -> None:
        zeros = np.zeros((MAILBOX_STEPS, *shape, 2), np.int32)
        self._memories = {rank: pinned(zeros, device) for rank, device in ranks.items()}
        words = np.ctypeslib.as_ctypes_type(np.int64) * (zeros.size // 2)
        address = self._memories[min(ranks)].unsafe_buffer_pointer()
        self._ring = np.ctypeslib.as_array(words.from_address(address))
        self._next = 1  # Memory that nothing has written holds 0.

    @property
    def entries(self) -> dict[int, list[int]]:
        """By rank, for the "mailbox" table. The device then counts the steps itself."""

        def row(address: int) -> list[int]:
            words = [address & 0xFFFFFFFF, address >> 32, self._next & 0xFFFFFFFF]
            return np.array(words, np.uint32).view(np.int32).tolist()

        return {rank: row(one.unsafe_buffer_pointer()) for rank, one in self._memories.items()}

    def expect(self) -> range:
        """The serial numbers of the next burst's steps."""
        self._next += BURST
        return range(self._next - BURST, self._next)

    def read(self, serial: int, width: int) -> np.ndarray | None:
        """That step's records, if all of them are there."""
        place = self._ring.reshape(MAILBOX_STEPS, -1)[serial % MAILBOX_STEPS]
        values, serials = place[: width * RECORD_SIZE].copy().view(np.uint32).reshape(-1, 2).T
        if (serials != serial & 0xFFFFFFFF).any():
            return None
        return values.astype(np.int32).reshape(width, RECORD_SIZE)


class Launched(NamedTuple):
    records: Any  # Of all the steps: an array on its way to the host.
    seconds: float  # That the launch took.


@dataclass(frozen=True)
class PostedBurst(Generic[T]):
    """`convert` takes the records of any number of steps, which have `width` each."""

    launch: Future[Launched]
    mailbox: Mailbox
    serials: range
    width: int
    convert: Callable[[np.ndarray], T]

    def launch_seconds(self) -> float:
        return self.launch.result().seconds

    def result(self) -> T:
        return self.convert(self._records())

    def steps(self) -> Iterator[T]:
        for index, serial in enumerate(self.serials):
            while (records := self.mailbox.read(serial, self.width)) is None:
                if self._has_ended():  # If it failed, this raises.
                    records = self._records()[index * self.width :][: self.width]
                    break
                time.sleep(_POLL_SECONDS)
            yield self.convert(records)

    def _has_ended(self) -> bool:
        return self.launch.done() and self.launch.result().records.is_ready()

    def _records(self) -> np.ndarray:
        return np.asarray(self.launch.result().records)[: len(self.serials) * self.width]
