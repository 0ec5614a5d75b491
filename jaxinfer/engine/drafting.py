"""Decides how many tokens each round drafts, and counts how many are accepted.

The decision affects only speed, never the output.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.acceptance import Acceptance
from jaxinfer.engine.runner import MAX_DRAFTS, Costs, DraftLimits
from jaxinfer.engine.stream import Stream

logger = logging.getLogger("jaxinfer")

_MARGIN = 0.03  # What drafting must be expected to gain, since both of its inputs are estimates.
_TRIALS = 0.02  # The share of plain decoding's time that may be lost on finding out if it would.
_HOPELESS, _RARE_TRIALS = 16, 0.005  # After so many first drafts fail in a row, that share.
_WARN_AFTER, _WARN_BELOW = 50, 0.05  # Rounds, and the share that accept anything.


class Choice(NamedTuple):
    k: int
    trial: bool = False  # It is expected to lose, and made only to keep the estimates fresh.


class Drafting:
    def __init__(self, limits: DraftLimits, costs: Costs | None) -> None:
        """`costs` may be None while k is pinned."""
        self.pinned = limits.pinned
        self._limits, self._costs = limits, costs
        self._overall = Acceptance(memory=50)
        self._credit = 0.0  # Seconds that trials may lose.
        self._trial_is_open = False
        self._failures = 0
        self._usual_reply = 128.0  # A running mean of lengths.
        self._rounds = 0
        self._drafted, self._accepted = [0] * MAX_DRAFTS, [0] * MAX_DRAFTS
        self._warned = False

    def choose(self, streams: Sequence[Stream], unread_rows: int) -> Choice:
        """`unread_rows` is the catching up that a round of these streams would need first."""
        if self.pinned is not None:
            return Choice(self.pinned)
        costs = self._step_costs(len(streams))
        if not (lengths := [k for k in costs if k and costs[k] < (k + 1) * costs[0]]):
            return Choice(0)
        backlog = self._catch_up_cost(unread_rows)
        horizon = sum(map(self._tokens_to_come, streams)) / len(streams) if backlog else 1
        prior = self._overall.rates(0.7)[0]
        # A forced reply is its own draft, so all of it is accepted.
        rates = [(1.0, 1.0) if s.job.forced else s.acceptance.rates(prior) for s in streams]

        def seconds_a_token(k: int) -> float:
            runs = (first * sum(later**i for i in range(k)) for first, later in rates)
            return costs[k] / (1 + sum(runs) / len(streams)) + backlog / horizon

        best = min(lengths, key=seconds_a_token)
        if seconds_a_token(best) < (1 - _MARGIN) * costs[0]:
            return Choice(best)
        cheapest = min(lengths, key=costs.__getitem__)
        affordable = self._trial_is_open or self._credit >= costs[cheapest] - costs[0] + backlog
        return Choice(cheapest, trial=True) if affordable else Choice(0)

    def launched(self, choice: Choice, streams: int, steps: int, blind: bool) -> None:
        """A trial is charged as if it failed, and `judged` pays back what it gains.

        A `blind` round only learns masked streams' drafts, so its trial takes one more.
        """
        self._trial_is_open = choice.trial and blind and not self._trial_is_open
        if self.pinned is not None:
            return
        costs = self._step_costs(streams)
        if choice.k:
            self._credit = min(self._credit, costs[0])  # Good times do not pay for a long bad one.
            self._credit -= choice.trial * (costs[choice.k] - costs[0])
        share = _TRIALS if self._failures < _HOPELESS else _RARE_TRIALS
        self._credit += share * steps * costs[0]

    def caught_up(self, choice: Choice, rows: int) -> None:
        if choice.trial:
            self._credit -= self._catch_up_cost(rows)

    def judged(self, stream: Stream, streams: int, k: int, offered: int, accepted: int) -> None:
        """One stream's part of a round of `streams`."""
        stream.acceptance.record(k, accepted)
        self._overall.record(k, accepted)
        if self.pinned is None:
            self._credit += accepted * self._step_costs(streams)[0] / streams
        self._failures = 0 if accepted else self._failures + bool(offered)
        self._rounds += 1
        for position in range(offered):
            self._drafted[position] += 1
            self._accepted[position] += position < accepted
        self._warn_if_useless()

    def ended(self, stream: Stream) -> None:
        if stream.made:
            self._usual_reply += (stream.made - self._usual_reply) / 3

    def stats(self) -> dict[str, int]:
        stats = {"rounds": self._rounds}
        for name, counts in (("drafted", self._drafted), ("accepted", self._accepted)):
            stats[name] = sum(counts)
            stats |= {f"{name}_{i + 1}": counts[i] for i in range(self._limits.most)}
        return stats

    def _tokens_to_come(self, stream: Stream) -> float:
        """Those that will repay a catch-up. A reply past the usual length may well double."""
        likely = max(self._usual_reply - stream.made, stream.made)
        return min(likely, stream.max_tokens - stream.made)

    def _step_costs(self, streams: int) -> dict[int, float]:
        assert self._costs is not None
        return self._costs.steps[min(size for size in self._costs.steps if size >= streams)]

    def _catch_up_cost(self, rows: int) -> float:
        assert self._costs is not None
        return rows * self._costs.catch_up_row

    def _warn_if_useless(self) -> None:
        drafted, accepted = self._drafted[0], self._accepted[0]
        if self._warned or drafted < _WARN_AFTER or accepted >= _WARN_BELOW * drafted:
            return
        self._warned = True
        logger.warning(
            "Only %d of the %s drafter's %d first guesses were accepted; %s. Output is unaffected.",
            *(accepted, self._limits.name, drafted, self._limits.suspect),
        )
