"""Plans prefill steps: how many rows they have, and whose those are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.counters import Counters
from jaxinfer.engine.encoding import Encoder
from jaxinfer.engine.memory import Memory
from jaxinfer.engine.pacing import Pacing, without_much_padding
from jaxinfer.engine.pages import pages_for
from jaxinfer.engine.runner import PAGE_SIZE, Pending, PrefillRow, Runner, Token
from jaxinfer.engine.stream import Phase, Stream

# When a burst meets an idle engine, its first decode waits for up to this many more full-size
# prefills, or rows. Once anything streams, the rest of the burst has to enter by the paced ones.
RAMP_PREFILLS, RAMP_ROWS = 4, 64


class ScoredRow(NamedTuple):
    stream: Stream
    scores: Pending[list[Token]] | None
    rows: Pending[np.ndarray] | None  # Logits, hidden states, or the sum of those.


class Prefill(NamedTuple):
    done: Pending[None]
    scored_rows: list[ScoredRow]
    timed_rows: list[PrefillRow]  # Empty if the launch did other work too.


class Prefilling:
    def __init__(
        self, runner: Runner, memory: Memory, encoder: Encoder, counters: Counters
    ) -> None:
        self._runner, self._memory = runner, memory
        self._encoder, self._counters = encoder, counters
        self._recurrent = runner.limits.state_bytes > 0
        self.pacing = Pacing(runner.limits)
        self.has_turn = False  # Prefills and decode steps alternate.
        self._ramp_prefills = 0
        self._shortest_next = False

    def decoded(self) -> None:
        self.has_turn, self._ramp_prefills = True, 0

    def allow(self, prefilling: Sequence[Stream], running: Sequence[Stream]) -> int:
        """The most rows for the next launch, or 0 if a decode step is due."""
        full = self._runner.limits.prefill_rows
        decoding = [s for s in running if s.phase is Phase.DECODING]
        if not decoding:
            return full
        if (
            self._ramp_prefills < min(RAMP_PREFILLS, RAMP_ROWS // full)
            and not any(s.sent or s.unread for s in decoding)
            and any(s.rows_left <= full for s in prefilling)
        ):
            self._ramp_prefills += 1
            return full
        if not self.has_turn:
            return 0
        return self.pacing.rows(PAGE_SIZE * max(len(s.pages) for s in prefilling))

    def launch(self, streams: list[Stream], allowance: int) -> Prefill | None:
        allowance = without_much_padding(sum(s.rows_left for s in streams), allowance)
        plan, encoded = self._plan_rows(streams, allowance)
        if (done := self._memory.prefill(plan) if plan else encoded) is None:
            return None
        scored_rows = [
            self._score(stream, index, row)
            for index, (stream, row) in enumerate(plan)
            if stream.scoring and row.start >= stream.scored
        ]
        self.has_turn = False
        self._counters.prefill_steps += 1
        self._counters.prefilled_tokens += sum(len(row.tokens) for _, row in plan)
        # A tower's or a score's time would pass for the prefill's, or hide it.
        timed = [] if encoded or scored_rows else [row for _, row in plan]
        return Prefill(done, scored_rows, timed)

    def _plan_rows(
        self, streams: list[Stream], allowance: int
    ) -> tuple[list[tuple[Stream, PrefillRow]], Pending[None] | None]:
        """Rows go by turns to the oldest prompt and to the one nearest its end.

        So neither a short prompt nor a long one starves, and equal ones finish in order. A stream
        that waits for another's snapshot gives its turns to that one.

        It also launches the tower for segments that those rows lack, and returns the last launch.
        A segment takes as much of the allowance as the rows that it fills.
        """
        plan: list[tuple[Stream, PrefillRow]] = []
        encoded = None
        while streams and len(plan) < allowance:
            turn = min(streams, key=lambda s: s.rows_left) if self._shortest_next else streams[0]
            stream = turn
            while stream.leader and stream.is_led:
                stream = stream.leader
            if stream.leader:  # It can take its snapshot only after this launch.
                streams.remove(turn)
                continue
            if plan and (stream.job.hidden or plan[0][1].taps):  # Residuals take a launch alone.
                break
            if not self._recurrent:  # An earlier row of this plan may have published the page.
                self._counters.cached_tokens += self._memory.take_cached(stream)
            if stream.rows_left:
                if not self._memory.pool.available:
                    break
                if one := self._encoder.missing(stream):
                    if launch := self._encoder.encode(stream, one):
                        encoded, allowance = launch, allowance - pages_for(one.segment.tokens)
                        self._counters.encoded_tokens += one.segment.tokens
                    else:
                        streams.remove(turn)
                    continue
                plan.append((stream, self._encoder.spliced(stream, self._memory.add_row(stream))))
                self._shortest_next = not self._shortest_next
            if not stream.rows_left and stream in streams:
                streams.remove(stream)
        if self._recurrent:
            plan.sort(key=lambda planned: planned[1].slot)
        return plan, encoded

    def _score(self, stream: Stream, index: int, row: PrefillRow) -> ScoredRow:
        top = stream.job.prompt_logprobs
        targets = stream.prompt.ids[row.start + 1 : row.start + 1 + len(row.tokens)]
        scores = self._runner.score(index, targets, top) if top is not None and targets else None
        if stream.pooler:
            weights = stream.pooler.weights(row.start)
            return ScoredRow(stream, scores, self._runner.pool(index, weights))
        if stream.job.hidden is not None:
            return ScoredRow(stream, scores, self._runner.hidden(index))
        return ScoredRow(stream, scores, self._runner.logits(index) if stream.job.logits else None)
