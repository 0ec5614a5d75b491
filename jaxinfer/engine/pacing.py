"""Sizes prefills. Those between decode steps follow how long the last few took.

Large prefills use the device best, but every running stream waits for each. The size affects only
speed, never the output.
"""

import statistics
from collections import deque
from collections.abc import Iterable

from jaxinfer.engine.runner import PAGE_SIZE, Limits, PrefillRow

LONGEST_WAIT = 0.13  # Seconds between a stream's tokens that a larger prefill may cause.
_REMEMBERED = 5
_MOST_PADDING = 8  # Rows.


def without_much_padding(wanted: int, allowance: int) -> int:
    """A prefill is padded to a power of two. Rather than pad many rows, it takes half of that."""
    padded = 1 << (wanted - 1).bit_length()
    return padded // 2 if wanted < allowance and padded - wanted > _MOST_PADDING else allowance


class Pacing:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._row_seconds: deque[float] = deque(maxlen=_REMEMBERED)  # Of a row at position 0.
        self._step_seconds: deque[float] = deque([0.0], maxlen=_REMEMBERED)

    def rows(self, position: int) -> int:
        """For a prefill whose furthest prompt is at `position`."""
        rows = self._limits.prefill_rows_beside_decode
        if not self._row_seconds:
            return rows
        spare = LONGEST_WAIT - statistics.median_high(self._step_seconds)
        affordable = spare / statistics.median_high(self._row_seconds)
        while 2 * rows <= self._limits.prefill_rows:
            if self._work(range(position, position + 2 * rows * PAGE_SIZE, PAGE_SIZE)) > affordable:
                break
            rows *= 2
        return rows

    def prefilled(self, rows: list[PrefillRow], seconds: float) -> None:
        """A smaller prefill's time is mostly that of reading the weights, and says little."""
        if self._limits.attention_parity and len(rows) >= self._limits.prefill_rows_beside_decode:
            self._row_seconds.append(seconds / self._work(row.start for row in rows))

    def decoded(self, seconds: float) -> None:
        self._step_seconds.append(seconds)

    def _work(self, starts: Iterable[int]) -> float:
        return sum(1 + start / self._limits.attention_parity for start in starts)
