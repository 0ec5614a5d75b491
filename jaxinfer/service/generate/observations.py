"""Latencies and totals of the requests that a service has met, whichever way they came in."""

import copy
import threading
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, get_args

from jaxinfer.outputs import FinishReason

Ending = Literal[FinishReason, "abort", "error"]
Refusal = Literal["queue_full", "workers_busy", "invalid"]

_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.5, 2.5, 4, 5, 7.5)
)
_TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))


class Histogram:
    """Not locked, so that a value costs well under a microsecond: one thread at a time adds."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # Up to and at each bound, and then past them all.
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def snapshot(self) -> "Histogram":
        twin = copy.copy(self)
        twin.counts = self.counts.copy()
        return twin


class Observations:
    """Each choice counts as one request. Times are in seconds, from its entering the queue."""

    def __init__(self) -> None:
        # Only the engine's thread adds to these two.
        self.first_token = Histogram(_SECONDS)
        self.between_tokens = Histogram(_SECONDS)  # Tokens that arrive together count once.

        self.per_token = Histogram(_SECONDS)  # A choice's mean, after its first token.
        self.end_to_end = Histogram(_SECONDS)
        self.prompt_tokens = Histogram(_TOKENS)
        self.reply_tokens = Histogram(_TOKENS)
        self.endings: dict[str, int] = dict.fromkeys(get_args(Ending), 0)
        self.refusals: dict[str, int] = dict.fromkeys(get_args(Refusal), 0)
        # Reentrant, because the garbage collector may close a dropped stream at any point.
        self._lock = threading.RLock()

    def refused(self, reason: Refusal) -> None:
        with self._lock:
            self.refusals[reason] += 1

    def ended(self, ending: Ending) -> None:
        with self._lock:
            self.endings[ending] += 1

    def finished(self, prompt: int, reply: int, seconds: float, per_token: float | None) -> None:
        """For a choice that reached its end."""
        with self._lock:
            self.prompt_tokens.add(prompt)
            self.reply_tokens.add(reply)
            self.end_to_end.add(seconds)
            if per_token is not None:
                self.per_token.add(per_token)
