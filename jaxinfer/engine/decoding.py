"""Plans decode steps: which streams run, how many tokens they draft, and which pages they need.

A step is launched before the previous one's results are read, so pages are allocated as if the
previous step had accepted every draft.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxinfer.engine.catch_up import CatchUp
from jaxinfer.engine.constraint_manager import ConstraintManager
from jaxinfer.engine.drafting import Choice, Drafting, Launching
from jaxinfer.engine.host_pace import HostPace
from jaxinfer.engine.memory import Memory
from jaxinfer.engine.pages import pages_for
from jaxinfer.engine.runner import (
    CATCH_UP_ROWS,
    FORCED_WINDOW,
    Pending,
    PrefillRow,
    Round,
    Runner,
    Stepwise,
    Token,
)
from jaxinfer.engine.step_costs import Estimate
from jaxinfer.engine.stream import Phase, Stream


class Step(NamedTuple):
    streams: list[Stream]
    growth: dict[Stream, int]  # The pages that they lack.
    choice: Choice
    steps: int  # In the one launch.


class Decode(NamedTuple):
    step: Step
    tokens: Pending[list[list[Token]]]
    estimate: Estimate | None  # The one that learns from its time.


class Rounds(NamedTuple):
    step: Step
    rounds: Pending[list[list[Round]]]
    blind: list[Stream]  # Those that could accept no draft.
    masked: list[Stream]
    next_drafts: Pending[list[list[int]]] | None  # Those of `masked`.
    estimate: Estimate | None


class DraftPrefill(NamedTuple):
    done: Pending[None]
    rows: int


class Decoding:
    def __init__(self, runner: Runner, memory: Memory) -> None:
        self._runner, self._memory, self._limits = runner, memory, runner.limits
        drafting = runner.limits.drafting
        self.drafting = Drafting(drafting) if drafting else None
        self.constraints = ConstraintManager(runner, memory)
        self._draft_model = CatchUp(drafting, memory)
        self._reach = drafting.reach if drafting else 0
        self._overshoot = max(drafting.most, drafting.reach) if drafting else 0
        self._caught_up_last = False
        self._pace = HostPace()

    def pages_to_reach(self, stream: Stream, reply_tokens: int) -> int:
        """With room for the drafts past them, and under a constraint for the next round's too."""
        beyond = (
            2 * self._overshoot + 1
            if self._overshoot and stream.job.constraint
            else self._overshoot
        )
        return self._pages(stream, reply_tokens + beyond)

    def ended(self, stream: Stream) -> None:
        self.constraints.forget(stream)
        if self.drafting:
            self.drafting.ended(stream)

    def choose(self, running: Sequence[Stream], alone: bool) -> Choice:
        if not (self.drafting and (streams := self._able(running))):
            return Choice(0)
        launching = self._launching(streams, self._steps(streams, 0, alone))
        return self.drafting.choose(streams, self._draft_model.rows_left(streams), launching)

    def catch_up(self, running: Sequence[Stream], choice: Choice) -> DraftPrefill | None:
        """Streams that a draft model lacks sit out, and take turns with the others' rounds."""
        streams, rows = self._able(running) if choice.k else [], list[PrefillRow]()
        lagging = list(filter(self._draft_model.lags, streams))
        if self._caught_up_last and len(lagging) < len(streams) and not choice.trial:
            return None
        most = min(self._limits.prefill_rows, CATCH_UP_ROWS)
        for stream in lagging:
            if not stream.unread:
                rows += self._draft_model.rows(stream, most - len(rows))
        if not (rows and self.drafting):
            return None
        self.drafting.caught_up(choice, len(rows))
        self._caught_up_last = True
        return DraftPrefill(self._runner.catch_up(rows), len(rows))

    def plan(self, running: Sequence[Stream], choice: Choice, alone: bool) -> Step:
        k, growth = choice.k, {}
        streams = [s for s in self._able(running) if not (k and self._draft_model.lags(s))]
        count = self._steps(streams, k, alone)
        ahead = count * (k + 1) + (max(self._reach - k, 0) if k else 0)
        for stream in streams:
            peeks = k and self.constraints.is_masked(stream)
            tokens = stream.made + stream.unread + (k + 2 + self._overshoot if peeks else ahead)
            if (lacking := self._pages(stream, tokens) - len(stream.pages)) > 0:
                growth[stream] = lacking
        return Step(streams, growth, choice, count)

    def launch(self, step: Step) -> Decode | Rounds:
        for stream, count in step.growth.items():
            self._memory.grow(stream, count)
            self._memory.map_pages(stream)
        for stream in step.streams:
            if stream.forced_until < len(stream.job.forced):
                self._force(stream, step.steps * (step.choice.k + 1))
        launch = self._speculate(step) if step.choice.k else self._decode(step)
        for stream in step.streams:
            stream.unread += step.steps * (step.choice.k + 1)
            self.constraints.launched(stream)
        self._caught_up_last = False
        return launch

    def read(self, launch: Decode | Rounds) -> Iterator[tuple[Stream, list[Token]]]:
        """Waits for a launch, and gives the new tokens of each stream that has not ended.

        It waits for a burst's next step only once the caller has dealt with the last.
        """
        step = launch.step
        for steps, gained in self._arriving(launch):
            if isinstance(launch, Rounds):
                pairs = zip(step.streams, gained, strict=True)
                gained = [self._judge(*pair, launch) for pair in pairs]
                following = launch.next_drafts.result() if launch.next_drafts else []
                for stream, drafts in zip(launch.masked, following, strict=True):
                    self.constraints.set_drafts(stream, drafts)
            for stream, tokens in zip(step.streams, gained, strict=True):
                stream.unread -= steps * (step.choice.k + 1)
                if stream.phase is not Phase.ENDED:
                    yield stream, tokens

    def _arriving(self, launch: Decode | Rounds) -> Iterator[tuple[int, list[Any]]]:
        """Each part of its result, after the number of steps that made it."""
        step, asked = launch.step, time.perf_counter()
        pending: Pending[Any] = launch.tokens if isinstance(launch, Decode) else launch.rounds
        # Nobody watches a forced reply come.
        if step.steps > 1 and not step.streams[0].job.forced and isinstance(pending, Stepwise):
            for part in pending.steps():
                began = time.perf_counter()
                yield 1, part
                asked += (time.perf_counter() - began) / step.steps  # What one token costs.
            self._pace.read(asked + pending.launch_seconds(), time.perf_counter(), step.steps)
            return
        whole = pending.result()
        if len(step.streams) == 1:
            self._pace.read(asked, time.perf_counter(), step.steps)
        yield step.steps, whole

    def _force(self, stream: Stream, count: int) -> None:
        """Refills the slot's forced tokens, if a launch of `count` more could run out of them."""
        first, end = stream.forced_until, stream.made + FORCED_WINDOW
        if stream.made + stream.unread + count > first:
            self._runner.force(self._memory.slots[stream], first, stream.job.forced[first:end])
            stream.forced_until = end

    def _decode(self, step: Step) -> Decode:
        self._draft_model.fall_behind(step.streams)
        slots = self._slots(step.streams)
        tokens = self._runner.burst(*slots) if step.steps > 1 else self._runner.decode(slots)
        return Decode(step, tokens, self._account(step, blind=False))

    def _speculate(self, step: Step) -> Rounds:
        rounds = self._runner.speculate(self._slots(step.streams), step.choice.k, step.steps)
        masked = list(filter(self.constraints.is_masked, step.streams))
        drafts = self._runner.peek_drafts(self._slots(masked)) if masked else None
        blind = list(filter(self.constraints.is_blind, masked))
        estimate = self._account(step, blind == step.streams)
        return Rounds(step, rounds, blind, masked, drafts, estimate)

    def _account(self, step: Step, blind: bool) -> Estimate | None:
        if self.drafting is None:
            return None
        launching = self._launching(step.streams, step.steps)
        return self.drafting.launched(step.choice, step.streams, launching, blind)

    def _judge(self, stream: Stream, rounds: list[Round], launch: Rounds) -> list[Token]:
        """Drafts past the reply's length are not counted, since they may lie past the context."""
        assert self.drafting is not None
        step, gained = launch.step, list[Token]()
        tests_drafter = not (stream.job.forced or stream in launch.blind)
        for tokens, offered in rounds:
            room = stream.max_tokens - stream.made - len(gained) - 1
            k, offered, accepted = (min(n, room) for n in (step.choice.k, offered, len(tokens) - 1))
            if k and tokens and stream.phase is not Phase.ENDED and tests_drafter:
                self.drafting.judged(stream, len(step.streams), k, offered, accepted)
            gained += tokens
        return gained

    def _able(self, running: Sequence[Stream]) -> list[Stream]:
        """The streams that wait for no mask, and that unread steps cannot have finished."""
        return [
            stream
            for stream in running
            if stream.phase is Phase.DECODING and stream.made + stream.unread < stream.max_tokens
            if not self.constraints.blocks(stream)
        ]

    def _steps(self, streams: Sequence[Stream], k: int, alone: bool) -> int:
        """In one launch."""
        bursts = alone and streams and self._may_burst(streams[0], k + 1)
        return self._limits.burst if bursts else 1

    def _launching(self, streams: Sequence[Stream], steps: int) -> Launching:
        is_single = len(streams) == 1 and steps < self._limits.burst
        return Launching(steps, is_single and not self._pace.keeps_up)

    def _may_burst(self, stream: Stream, width: int) -> bool:
        """Whether a stream that has the engine to itself takes several steps in this launch.

        It never passes its length, so it needs no page that single steps would not.
        """
        if self._pace.keeps_up and not stream.job.forced:
            return False
        last = stream.max_tokens - self._limits.burst * width
        return 0 < stream.made + stream.unread <= last and not self.constraints.is_masked(stream)

    def _pages(self, stream: Stream, reply_tokens: int) -> int:
        return pages_for(min(len(stream.prompt) + reply_tokens - 1, self._limits.context))

    def _slots(self, streams: Sequence[Stream]) -> list[int]:
        return [self._memory.slots[stream] for stream in streams]
