"""Learns what plain steps, rounds and catch-ups cost, from the launches that serve requests.

An estimate that is too low corrects itself: the engine chooses that step, and so times it again.
One that is too high does not. So estimates lean low, start optimistic, and expire when unused.
"""

import bisect
import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from jaxinfer.engine.stream import Stream

_REMEMBERED = 7
_ENOUGH = 3  # Samples for a first estimate. A program's first call is slow, and may wait for it.
# In plain steps. The cheapest rounds seen on an H100 cost 1.32 at k = 3, and 1.35 at k = 7.
_HOPED_ROUND, _HOPED_DRAFT, _HOPED_CATCH_UP_ROW = 1.1, 0.03, 0.03
# In launches, and longer at each expiry. Timing a round again takes two, and a catch-up one.
_LIFETIMES, _CATCH_UP_LIFETIMES = (64, 256, 512), (512, 4096)
_SHORT_CONTEXT = 64  # Pages, of all the streams together. Each doubling from here is timed apart.
_WAITED = 0.2  # The share of a launch's time. Less may be only the work of reading its result.
_MOST_DOUBTED = 8


@dataclass
class _Tally:
    """Estimates age by timed launches, so an idle engine forgets nothing."""

    launches: int = 0


class Estimate:
    """The seconds of one kind of step, or of a catch-up's row."""

    def __init__(self, tally: _Tally, lifetimes: Sequence[int] = _LIFETIMES) -> None:
        self.seconds = 0.0
        self.count = 0
        self._tally, self._lifetimes = tally, lifetimes
        self._samples: deque[float] = deque(maxlen=_REMEMBERED)
        self._expiries = 0  # Since it was last in regular use.
        self._expires_at = 0

    @property
    def known(self) -> bool:
        return self.count >= _ENOUGH

    @property
    def overdue(self) -> int:
        """How many launches ago it expired, if that is positive."""
        return self._tally.launches - self._expires_at

    def add(self, seconds: float) -> None:
        if self.count and self.overdue > 0:
            self._samples.clear()
            self._expiries = min(self._expiries + 1, len(self._lifetimes) - 1)
        self._samples.append(seconds)
        if len(self._samples) == _REMEMBERED:
            self._expiries = 0
        # Below the median, since other work on the machine only adds time.
        self.seconds = sorted(self._samples)[(len(self._samples) - 1) // 3]
        self.count += 1
        self._tally.launches += 1
        self._expires_at = self._tally.launches + self._lifetimes[self._expiries]


class CostTable:
    """The estimates for one batch size and one class of context length."""

    def __init__(self, lengths: Sequence[int]) -> None:
        tally = _Tally()
        self.plain = Estimate(tally)
        self.rounds = {k: Estimate(tally) for k in sorted(lengths)}

    def hoped(self, grace: float) -> dict[int, float]:
        """The rounds that may be chosen, with their costs in plain steps.

        One that is unknown, or expired over `grace` launches ago, is hoped to cost little more
        than a shorter one. A k is offered only once all the shorter ones are known.
        """
        costs, base = {}, _HOPED_ROUND
        for k, one in self.rounds.items():
            if one.known and one.overdue <= grace:
                costs[k] = one.seconds / self.plain.seconds
                base = min(costs[k], k + 1) - _HOPED_DRAFT * k
            else:
                costs[k] = base + _HOPED_DRAFT * k
            if not one.known:
                break
        return costs

    def feared(self, k: int) -> float:
        """A round's cost in plain steps by its last samples, however old, or else the worst."""
        one = self.rounds[k]
        return min(one.seconds / self.plain.seconds, k + 1) if one.count else k + 1


class StepCosts:
    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        """`shapes` are as in `DraftLimits`."""
        self._sizes = sizes = sorted({size for size, _ in shapes})
        self._lengths = {size: [k for n, k in shapes if n == size and k] for size in sizes}
        self._tables: dict[tuple[int, bool, int], CostTable] = {}
        self._tally = _Tally()
        self._catch_up_row = Estimate(self._tally, _CATCH_UP_LIFETIMES)
        self._catch_ups_called: set[bool] = set()  # One program takes a row, and another several.
        self._previous: Estimate | None = None
        self._previous_was_awaited = True
        self._doubted = 0  # Samples in a row.

    def table(self, streams: Sequence[Stream], host_bound: bool) -> CostTable | None:
        """None if a batch of this size has no rounds.

        Steps that are `host_bound` take the host's time, which says nothing of the device's.
        """
        size = self._sizes[bisect.bisect_left(self._sizes, len(streams))]
        if not (lengths := self._lengths[size]):
            return None
        doublings = (sum([len(s.pages) for s in streams]) // _SHORT_CONTEXT).bit_length()
        if (table := self._tables.get((size, host_bound, doublings))) is None:
            # A first guess, so that a reply which grows into a new class need not start over.
            shorter = self._tables.get((size, host_bound, doublings - 1))
            table = copy.deepcopy(shorter) if shorter else CostTable(lengths)
            self._tables[size, host_bound, doublings] = table
        return table

    def catch_up(self, rows: int, table: CostTable) -> float:
        """In the table's plain steps. It is optimistic if it is unknown or has expired."""
        if not self._catch_up_row.count or self._catch_up_row.overdue > 0:
            return rows * _HOPED_CATCH_UP_ROW
        return rows * self._catch_up_row.seconds / table.plain.seconds

    def caught_up(self, rows: int, seconds: float) -> None:
        """Catch-ups are rare and long, so one sample suffices, unless it is a first call."""
        if (several := rows > 1) in self._catch_ups_called:
            self._catch_up_row.add(seconds / rows)
        self._catch_ups_called.add(several)

    def arrived(
        self,
        estimate: Estimate | None,
        steps: int,
        seconds: float,
        waited: float,
        following: Sequence[Estimate | None],
    ) -> None:
        """Takes every launch in order. One with no `estimate` only marks where the next begins.

        `seconds` have passed since the previous result, or since the launch if that came later.
        The host `waited` for some of them, and has already made the `following` launches.

        If the host did not wait, it cannot tell when the result was ready: the time may belong to
        the next launch. That does no harm between launches of one kind, so only there does such a
        sample count, unless there have been no better ones for a while.
        """
        awaited = waited >= _WAITED * seconds or not following
        if estimate and seconds > 0:
            clear_start = self._previous_was_awaited or self._previous is estimate
            clear_end = awaited or following[0] is estimate
            self._doubted = 0 if clear_start and clear_end else self._doubted + 1
            if not 0 < self._doubted <= _MOST_DOUBTED:
                estimate.add(seconds / steps)
            self._tally.launches += 1
        self._previous, self._previous_was_awaited = estimate, awaited
