"""Tells whether the host launches a lone stream's steps as fast as the device runs them.

Where it does not, a launch takes several steps.
"""

import statistics
from collections import deque

_REMEMBERED = 5
_MOST_BUSY = 0.8  # Of a step's time. The rest absorbs the host's unevenness.


class HostPace:
    def __init__(self) -> None:
        # For each launch, the host's work over the time of one step.
        self._loads: deque[float] = deque(maxlen=_REMEMBERED)
        self._arrived = 0.0

    @property
    def keeps_up(self) -> bool:
        return len(self._loads) > 2 and statistics.median(self._loads) < _MOST_BUSY

    def read(self, asked: float, arrived: float, steps: int) -> None:
        """From the last arrival until `asked`, the host was at work."""
        if arrived > self._arrived:
            self._loads.append(steps * (asked - self._arrived) / (arrived - self._arrived))
        self._arrived = arrived
