"""Decides what the device does next.

Each `step` launches one prefill or one decode, and then reads the previous launch's results. So the
device has work while the host is busy, tokens are not delayed by later launches, and at most two
launches are in flight when a cancellation arrives.

A `FairQueue` orders admission. The oldest running stream is never preempted, and any one stream
fits in the pool, so it always finishes.
"""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from itertools import takewhile

import numpy as np

from jaxinfer.engine.counters import Counters
from jaxinfer.engine.decoding import Decode, Decoding, DraftPrefill, Rounds
from jaxinfer.engine.encoding import Encoder
from jaxinfer.engine.fair_queue import FairQueue
from jaxinfer.engine.jobs import FinishReason, Job, Sink
from jaxinfer.engine.memory import Memory
from jaxinfer.engine.prefilling import Prefill, Prefilling
from jaxinfer.engine.probe import Probe
from jaxinfer.engine.runner import PAGE_SIZE, Runner, Sampling, Token
from jaxinfer.engine.step_costs import Estimate
from jaxinfer.engine.stream import Phase, ReplayError, Stream
from jaxinfer.errors import EngineError, InternalError, JaxinferError

logger = logging.getLogger(__name__)

DEFAULT_SWAP_BYTES = 4 * 2**30
# A large request lets others pass after this many of its choices. Fewer would part the choices of
# ordinary requests, which share a prompt's pages only while they run together.
CHOICES_A_TURN = 16
# Slots usually come free sooner than this many steps, and waiting for one is cheaper than a swap.
PATIENCE_STEPS = 64

Launch = Decode | Rounds | Prefill | DraftPrefill


def _estimate(launch: Launch) -> Estimate | None:
    return launch.estimate if isinstance(launch, (Decode, Rounds)) else None


class Scheduler:
    """Only one thread may use it, except that any thread may call `prepare` and `stats`."""

    def __init__(
        self,
        runner: Runner,
        *,
        prefix_cache: bool = True,
        prefix_cache_bytes: int | None = None,
        swap_bytes: int = DEFAULT_SWAP_BYTES,
        start_ids: Sequence[int] = (),
        clock: Callable[[], float] = time.perf_counter,  # Times the launches.
    ) -> None:
        self._runner, self._clock = runner, clock
        self._limits = runner.limits
        self._recurrent = runner.limits.state_bytes > 0
        self._use_cache = prefix_cache and (runner.limits.snapshots > 0 or not self._recurrent)
        self._memory = Memory(runner, prefix_cache_bytes, swap_bytes)
        self._pool = self._memory.pool
        self._decoding = Decoding(runner, self._memory)
        self._constraints = self._decoding.constraints
        self._encoder = Encoder(runner, shared=prefix_cache)
        self._counters = Counters()
        self._prefilling = Prefilling(runner, self._memory, self._encoder, self._counters)
        self.probe = Probe(runner.limits, start_ids)
        self._running: list[Stream] = []  # In order of admission.
        self._waiting = FairQueue[Stream](turn=min(runner.limits.slots, CHOICES_A_TURN))
        # Jobs that are not yet in `_waiting`, each with the number of its request's first job.
        self._arrived: OrderedDict[Stream, int] = OrderedDict()
        self._stalled_since = 0  # The count of steps when the queue last moved, or was empty.
        # Each launch, and when it was made.
        self._unread: deque[tuple[Launch, float]] = deque()
        self._read_at = 0.0
        self.last_admitted: int | None = None  # While set, jobs with higher numbers wait.
        self._unusable: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._arrived or self._unread)

    @property
    def jobs(self) -> int:
        """How many were ever added, which is the latest one's number."""
        return self._counters.jobs

    @property
    def drained(self) -> bool:
        """Whether the device is idle, and stays so until `last_admitted` changes or a job comes."""
        return not (self._running or self._unread or self._waiting or self._arrival_is_due)

    def weights_changed(self, unusable: str | None) -> None:
        """While drained. With a reason, every job fails until the next call."""
        self._pool.clear_cache()
        self._encoder.clear()
        self._unusable = unusable
        self.probe.broken = False

    def prepare(self, job: Job, sink: Sink) -> Stream:
        """Raises RequestError for a job that the device cannot run."""
        return Stream(job, sink, self._limits, self._use_cache)

    def add(self, *streams: Stream) -> None:
        """Queues the jobs of one request."""
        request = self._counters.jobs + 1
        for stream in streams:
            self._counters.jobs += 1
            stream.number = self._counters.jobs
            self._counters.prompt_tokens += len(stream.prompt)
            self._arrived[stream] = request

    def cancel(self, stream: Stream) -> None:
        if stream.number and stream.phase is not Phase.ENDED:
            self._counters.cancelled += 1
            self._end(stream, finish_reason="cancelled")

    def pin(self, k: int) -> None:
        assert self._decoding.drafting is not None
        self._decoding.drafting.pinned = k

    def step(self) -> None:
        """If this raises, the device's state is unknown and only `abort` may follow."""
        self._admit()
        prefilling = self._advance_prompts()
        launched = self._launch_prefill(prefilling) or self._launch_decode()
        if not (launched or self._unread):  # Every stream is waiting for a mask, or for pixels.
            self._prefilling.has_turn = True
            self._constraints.rest()
            self._counters.pixel_waits += self._encoder.pixels.rest()
        while len(self._unread) > (1 if launched else 0):
            self._read()
        if not self._running and self._pool.in_use:
            raise AssertionError(f"{self._pool.in_use} pages are held by no stream")

    def abort(self, message: str) -> None:
        """Ends every job with an EngineError, without touching the runner."""
        self._unread.clear()
        self._constraints.close()
        self._encoder.pixels.close()
        for stream in [*self._running, *self._waiting, *self._arrived]:
            try:
                self._end(stream, error=EngineError(message))
            except Exception:
                logger.exception("Could not free a job's pages")

    def stats(self) -> dict[str, int]:
        levels = {"running": len(self._running), "waiting": len(self._waiting) + len(self._arrived)}
        drafts = self._decoding.drafting.stats() if self._decoding.drafting else {}
        return asdict(self._counters) | levels | self._memory.stats() | drafts

    def audit(self) -> None:
        """Raises AssertionError if a page, slot, snapshot or swap space is unaccounted for."""
        self._memory.audit(self._running, [*self._waiting, *self._arrived])
        self._encoder.audit()

    # Admission and preemption

    @property
    def _arrival_is_due(self) -> bool:
        last = self.last_admitted
        return bool(self._arrived) and (last is None or next(iter(self._arrived)).number <= last)

    def _admit(self) -> None:
        while self._arrival_is_due:
            stream, request = self._arrived.popitem(last=False)
            self._waiting.add(stream, stream.job.caller, request)
            if self._unusable:
                self._end(stream, error=EngineError(self._unusable))
        steps = self._counters.steps + self._counters.prefill_steps
        while self._waiting:
            if self._memory.has_free_slot and self._fits(stream := self._waiting.peek()):
                self._take_slot(stream)
                self._stalled_since = steps
            elif steps - self._stalled_since < PATIENCE_STEPS:
                return
            elif not self._make_way_for(self._waiting.peek()):
                break
        self._stalled_since = steps

    def _take_slot(self, stream: Stream) -> None:
        stream.started = stream.started or time.perf_counter()
        self._waiting.start(stream)
        self._running.append(stream)
        stream.phase = Phase.PREFILLING
        self._memory.assign_slot(stream)
        if self._memory.is_swapped(stream):
            self._memory.swap_in(stream)
            if stream.max_tokens and stream.rows_left <= 0:
                self._start(stream)
                return
        self._catch_up(stream)

    def _make_way_for(self, stream: Stream) -> bool:
        """One move towards a slot, at the cost of whoever has more than a fair share, if anyone.

        Streams in prefill are spared, since others may be waiting for their snapshots.
        """
        rivals = set(self._waiting.rivals(stream))
        victims = [s for s in self._running[1:] if s in rivals and s.phase is Phase.DECODING]
        if victims:
            self._read_or_preempt(victims[-1])
        return bool(victims)

    def _catch_up(self, stream: Stream) -> None:
        """Takes what the cache has. Recurrent state may also be worth waiting for."""
        self._counters.cached_tokens += self._memory.take_cached(stream)
        if self._recurrent:
            stream.follow(self._running[: self._running.index(stream)])

    def _fits(self, stream: Stream) -> bool:
        """Whether it and all running streams could gain a page of new tokens each.

        Nothing is reserved, but this keeps a victim out until there is room for it to make
        progress. The others go on growing while a replay catches up, so that is counted too.
        """
        horizon = PAGE_SIZE + len(stream.sent) - stream.made
        wanted = self._pages_after(stream, PAGE_SIZE) - self._memory.shareable(stream)
        for other in self._running:
            wanted += max(0, self._pages_after(other, horizon) - len(other.pages))
        return wanted <= self._pool.available

    def _pages_after(self, stream: Stream, new_tokens: int) -> int:
        if not stream.max_tokens:
            return stream.prefill_pages
        tokens = min(len(stream.sent) + new_tokens, stream.max_tokens)
        return self._decoding.pages_to_reach(stream, tokens)

    def _relieve_pool(self) -> None:
        """One move towards a free page."""
        self._read_or_preempt(self._running[-1])

    def _read_or_preempt(self, victim: Stream) -> None:
        """Reading comes first, because it may end a stream."""
        if self._unread:
            self._read()
            return
        self._counters.preemptions += 1
        if self._memory.swap_out(victim):
            self._counters.swaps += 1
        elif victim.phase is Phase.DECODING:
            self._counters.replays += 1
            victim.made = 0
        self._constraints.forget(victim)
        self._memory.release(victim)
        victim.phase = Phase.WAITING
        self._running.remove(victim)
        self._waiting.put_back(victim)

    # Prefill

    def _advance_prompts(self) -> list[Stream]:
        """Starts the streams whose prompts are in, and returns those with rows left."""
        prefilling = []
        for stream in [s for s in self._running if s.phase is Phase.PREFILLING]:
            if not self._recurrent or (stream.leader and not stream.is_led):
                self._catch_up(stream)
            if stream.rows_left:
                prefilling.append(stream)
            elif stream.max_tokens:
                self._start(stream)
            elif not stream.awaits_scores:
                self._end(stream, finish_reason="length")
        for stream, error in self._encoder.poll(prefilling).items():
            self._end(stream, error=error)
            prefilling.remove(stream)
        return prefilling

    def _start(self, stream: Stream) -> None:
        self._memory.map_pages(stream)
        slot, sampling = self._memory.slots[stream], stream.job.sampling
        if stream.job.forced:  # Filters and penalties would only slow the step down.
            sampling, stream.forced_until = Sampling(logprobs=sampling.logprobs), stream.made
        self._runner.start(slot, sampling, stream.prompt.ids, stream.sent[: stream.made])
        self._encoder.start(stream, slot)
        self._constraints.start(stream)
        stream.phase = Phase.DECODING

    def _launch_prefill(self, prefilling: list[Stream]) -> bool:
        if not prefilling or not (allowance := self._prefilling.allow(prefilling, self._running)):
            return False
        # The newest stream waits for a page, since preempting it would only undo its own work.
        while not self._pool.available and self._running[-1] is not prefilling[0]:
            self._relieve_pool()
        streams = [s for s in prefilling if s.phase is Phase.PREFILLING]
        if launch := self._prefilling.launch(streams, allowance):
            self._unread.append((launch, self._clock()))
        return launch is not None

    # Decode

    @property
    def _has_one_job(self) -> bool:
        return len(self._running) == 1 and not (self._waiting or self._arrived)

    def _launch_decode(self) -> bool:
        for stream, error in self._constraints.poll():
            self._end(stream, error=error)
        choice = self._decoding.choose(self._running, self._has_one_job)
        began = self._clock()  # Before the call, since some devices do the work within it.
        if catch_up := self._decoding.catch_up(self._running, choice):
            self._unread.append((catch_up, began))
            return True
        while True:
            step = self._decoding.plan(self._running, choice, self._has_one_job)
            if sum(step.growth.values()) <= self._pool.available:
                break
            self._relieve_pool()
            choice = self._decoding.choose(self._running, self._has_one_job)
        if not step.streams:
            return False
        self._unread.append((self._decoding.launch(step), began))
        self._prefilling.decoded()
        self._counters.steps += step.steps
        return True

    # Results

    def _time(self, launch: Launch, launched: float, asked: float) -> float:
        """Records and returns about how long the device spent on a launch that has just ended."""
        began, self._read_at = max(launched, self._read_at), self._clock()
        seconds, drafting = self._read_at - began, self._decoding.drafting
        if drafting and drafting.pinned is None:
            if isinstance(launch, DraftPrefill):
                drafting.costs.caught_up(launch.rows, seconds)
            steps = launch.step.steps if isinstance(launch, (Decode, Rounds)) else 1
            following = [_estimate(other) for other, _ in self._unread]
            waited = self._read_at - asked
            drafting.costs.arrived(_estimate(launch), steps, seconds, waited, following)
        return seconds

    def _read(self) -> None:
        """Waits for the oldest launch. What it made for streams that have ended is dropped."""
        (launch, launched), asked = self._unread.popleft(), self._clock()
        if isinstance(launch, DraftPrefill):
            launch.done.result()
            self._time(launch, launched, asked)
            return
        if isinstance(launch, Prefill):
            launch.done.result()
            self._read_prefill(launch)  # Its scores take the device's time too.
            seconds = self._time(launch, launched, asked)
            self._prefilling.pacing.prefilled(launch.timed_rows, seconds)
            return
        gains = self._decoding.read(launch)
        if launch.step.steps > 1:  # A burst's tokens go out as they come.
            self._take(gains)
        rest = list(gains)
        self._prefilling.pacing.decoded(self._time(launch, launched, asked) / launch.step.steps)
        self._take(rest)

    def _take(self, gains: Iterable[tuple[Stream, list[Token]]]) -> None:
        for stream, tokens in gains:
            self._deliver(stream, [*takewhile(lambda token: token.finite, tokens)])
            if stream.phase is not Phase.ENDED and not self._end_if_not_finite(stream, tokens):
                self._constraints.advanced(stream)

    def _read_prefill(self, launch: Prefill) -> None:
        for stream, scores, rows in launch.scored_rows:
            if stream.phase is Phase.ENDED:
                continue
            scored = scores.result() if scores else []
            if self._end_if_not_finite(stream, scored):
                continue
            values = rows.result() if rows else None
            if stream.pooler and values is not None and not np.isfinite(values).all():
                self._end_as_not_finite(stream, "hidden states")
                continue
            stream.add_scores(scored, values)
            if not stream.max_tokens and not stream.awaits_scores:
                self._end(stream, finish_reason="length")

    def _end_if_not_finite(self, stream: Stream, tokens: list[Token]) -> bool:
        if all(token.finite for token in tokens):
            return False
        self._end_as_not_finite(stream, "logits")
        return True

    def _end_as_not_finite(self, stream: Stream, what: str) -> None:
        message = f"the model's {what} for this input are not finite; its weights may be damaged"
        logger.error("A request failed: %s", message)
        # Before the job ends, so that the failure of a probe's last job begins no other probe.
        self.add(*(self.prepare(job, self.probe.record) for job in self.probe.begin()))
        self._end(stream, error=InternalError(message))

    def _deliver(self, stream: Stream, tokens: list[Token]) -> None:
        try:
            new, finish_reason = stream.accept(tokens)
        except ReplayError as error:
            self._end(stream, error=EngineError(str(error)))
            return
        self._counters.generated_tokens += len(new)
        if finish_reason:
            self._end(stream, new, finish_reason)
        elif new:
            try:
                stream.sink(stream.event(new))
            except Exception as error:
                logger.warning("Ending a job whose sink raised %r", error)
                self._end(stream, error=EngineError(f"could not deliver tokens: {error!r}"))

    def _end(
        self,
        stream: Stream,
        tokens: tuple[Token, ...] = (),
        finish_reason: FinishReason | None = None,
        error: JaxinferError | None = None,
    ) -> None:
        """Frees first, so that whoever hears of the end finds it in `stats`."""
        if self._arrived.pop(stream, None) is None:
            self._waiting.remove(stream)
        if stream.phase is not Phase.WAITING:
            self._running.remove(stream)
        stream.phase = Phase.ENDED
        try:
            self._decoding.ended(stream)
            self._memory.drop_swap(stream)
            self._memory.release(stream)
            if not self._running:  # No step may follow to drop its pixels.
                self._encoder.pixels.keep({})
        finally:
            try:
                stream.sink(stream.event(tokens, finish_reason, error))
            except Exception as sink_error:
                logger.warning("A job's sink raised %r at its last event", sink_error)
