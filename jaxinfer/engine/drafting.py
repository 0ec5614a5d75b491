"""Decides how many tokens each round drafts, and counts how many are accepted.

The decision affects only speed, never the output. Costs here are in plain steps of the same batch.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.acceptance import Acceptance
from jaxinfer.engine.runner import CATCH_UP_ROWS, MAX_DRAFTS, DraftLimits
from jaxinfer.engine.step_costs import CostTable, Estimate, StepCosts
from jaxinfer.engine.stream import Stream

logger = logging.getLogger("jaxinfer")

_MARGIN = 0.03  # What drafting must be expected to gain, since both of its inputs are estimates.
_TRIALS = 0.02  # The share of plain decoding's time that may be lost on finding out if it would.
_HOPELESS, _RARE_TRIALS = 8, 0.005  # After so many first drafts fail in a row, that share.
_EVIDENCE = 8  # Rounds to judge before trusting the drafter with one burst after another.
_WARN_AFTER, _WARN_BELOW = 50, 0.05  # Rounds, and the share that accept anything.


class Choice(NamedTuple):
    k: int
    trial: bool = False  # It is expected to lose, and made only to keep the estimates fresh.
    tentative: bool = False  # It rests on little evidence, so the next result may change it.


class Launching(NamedTuple):
    steps: int  # In one launch.
    host_bound: bool  # Whether it is a lone stream's single step, for which the host is too slow.


class Drafting:
    def __init__(self, limits: DraftLimits) -> None:
        self.pinned = limits.pinned
        self.costs = StepCosts(limits.shapes)
        self._limits = limits
        self._overall = Acceptance(memory=50)
        self._credit = 0.0  # What trials may lose.
        self._trial_is_open = False
        self._table: CostTable | None = None  # That of the last choice.
        self._awaits_evidence = False
        self._failures = 0
        self._usual_reply = 128.0  # A running mean of lengths.
        self._rounds = 0
        self._drafted, self._accepted = [0] * MAX_DRAFTS, [0] * MAX_DRAFTS
        self._warned = False

    def choose(self, streams: Sequence[Stream], unread_rows: int, launching: Launching) -> Choice:
        """`unread_rows` is the catching up that a round of these streams would need first."""
        if self.pinned is not None:
            return Choice(self.pinned)
        # A forced reply takes single steps too seldom to learn their costs.
        host_bound = launching.host_bound and not streams[0].job.forced
        table = self._table = self.costs.table(streams, host_bound)
        if table is None or not table.plain.known or self._awaits_evidence:
            return Choice(0)
        grace = self._switch_cost(table, streams, unread_rows) / _RARE_TRIALS
        if table.plain.overdue > grace and not all(stream.job.forced for stream in streams):
            return Choice(0)
        if not (costs := {k: cost for k, cost in table.hoped(grace).items() if cost < k + 1}):
            return Choice(0)
        backlog = self.costs.catch_up(unread_rows, table)
        horizon = sum(map(self._tokens_to_come, streams)) / len(streams) if backlog else 1
        prior = self._overall.rates(0.7)[0]
        # A forced reply is its own draft, so all of it is accepted.
        rates = [(1.0, 1.0) if s.job.forced else s.acceptance.rates(prior) for s in streams]

        def cost_a_token(k: int) -> float:
            runs = (first * sum(later**i for i in range(k)) for first, later in rates)
            return costs[k] / (1 + sum(runs) / len(streams)) + backlog / horizon

        least, best = min((cost_a_token(k), k) for k in costs)
        if least < 1 - _MARGIN:
            sure = self._rounds >= _EVIDENCE or bool(streams[0].job.forced)
            return Choice(best, tentative=not (sure and table.rounds[best].known))
        shortest = min(costs)
        loss = launching.steps * (table.feared(shortest) - 1) + backlog
        affordable = self._trial_is_open or self._credit >= loss
        return Choice(shortest, trial=True) if affordable else Choice(0)

    def launched(
        self, choice: Choice, streams: Sequence[Stream], launching: Launching, blind: bool
    ) -> Estimate | None:
        """Returns the estimate that the launch's time belongs to, if any does.

        A trial is charged as if it failed, and `judged` pays back what it gains.
        A `blind` round only learns masked streams' drafts, so its trial takes one more.
        """
        self._trial_is_open = choice.trial and blind and not self._trial_is_open
        if self.pinned is not None:
            return None
        table, steps = self.costs.table(streams, launching.host_bound), launching.steps
        # Its result comes only after the next launch. A draft model would fall behind in that.
        pauses = not (self._limits.catches_up or streams[0].job.forced)
        self._awaits_evidence = choice.tentative and steps > 1 and pauses
        if choice.k:
            # Good times do not pay for a long bad one, and a guess puts off the next trial.
            self._credit = min(self._credit, -1 if choice.tentative else steps)
        if choice.trial and table and table.plain.known:
            self._credit -= steps * (table.feared(choice.k) - 1)
        self._credit += steps * (_TRIALS if self._failures < _HOPELESS else _RARE_TRIALS)
        if table is None:
            return None
        return table.rounds[choice.k] if choice.k else table.plain

    def caught_up(self, choice: Choice, rows: int) -> None:
        if choice.trial and self._table:
            self._credit -= self.costs.catch_up(rows, self._table)

    def judged(self, stream: Stream, streams: int, k: int, offered: int, accepted: int) -> None:
        """One stream's part of a round of `streams`."""
        stream.acceptance.record(k, accepted)
        self._overall.record(k, accepted)
        self._credit += accepted / streams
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

    def _switch_cost(self, table: CostTable, streams: Sequence[Stream], unread_rows: int) -> float:
        """What a draft model adds to timing a step again, since it falls behind in plain steps.

        It must catch up, and after each launch of that comes a round which some streams sit out.
        """
        if not self._limits.catches_up:
            return 0
        rows = sum(len(s.pages) for s in streams) if self._limits.rereads else len(streams)
        rows = max(rows, unread_rows)
        return self.costs.catch_up(rows, table) + rows / CATCH_UP_ROWS

    def _warn_if_useless(self) -> None:
        drafted, accepted = self._drafted[0], self._accepted[0]
        if self._warned or drafted < _WARN_AFTER or accepted >= _WARN_BELOW * drafted:
            return
        self._warned = True
        logger.warning(
            "Only %d of the %s drafter's %d first guesses were accepted; %s. Output is unaffected.",
            *(accepted, self._limits.name, drafted, self._limits.suspect),
        )
