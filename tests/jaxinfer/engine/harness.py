"""Drives a scheduler step by step, auditing it after each."""

import random
from dataclasses import replace

from jaxinfer.engine.jobs import Event, Job
from jaxinfer.engine.prompt import Prompt
from jaxinfer.engine.runner import Sampling, Token
from jaxinfer.engine.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner


def prompt(length: int, seed: int = 0) -> list[int]:
    """Prompts of one seed are prefixes of each other."""
    rng = random.Random(seed)
    return [rng.randrange(1000) for _ in range(length)]


def job_of(ids, *args, **fields) -> Job:
    return Job(Prompt(tuple(ids)), *args, **fields)


def job(length: int, max_tokens: int, seed: int = 0, salt: bytes = b"", **fields) -> Job:
    ids = tuple(fields.pop("prompt", prompt(length, seed)))
    return replace(Job(Prompt(ids, salt), Sampling(), max_tokens), **fields)


class Reply:
    """A sink that keeps its events."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def __call__(self, event: Event) -> None:
        self.events.append(event)

    @property
    def tokens(self) -> list[Token]:
        return [token for event in self.events for token in event.tokens]

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def ended(self) -> bool:
        return any(event.terminal for event in self.events)

    @property
    def end(self) -> Event:
        """The one terminal event, which must be the last."""
        assert [event.terminal for event in self.events] == [False] * len(self.events[1:]) + [True]
        return self.events[-1]


class Harness:
    def __init__(self, runner: FakeRunner | None = None, **options) -> None:
        self.runner = runner or FakeRunner()
        if getattr(self.runner, "costs", None):  # A proxy has none.
            options["clock"] = self.runner.clock
        self.scheduler = Scheduler(self.runner, **options)
        self._streams = {}

    def submit(self, job: Job, reply: Reply | None = None) -> Reply:
        reply = reply or Reply()
        self._streams[reply] = self.scheduler.prepare(job, reply)
        self.scheduler.add(self._streams[reply])
        return reply

    def submit_all(self, jobs: list[Job]) -> list[Reply]:
        """As one request."""
        streams = {(reply := Reply()): self.scheduler.prepare(job, reply) for job in jobs}
        self._streams |= streams
        self.scheduler.add(*streams.values())
        return list(streams)

    def cancel(self, reply: Reply) -> None:
        self.scheduler.cancel(self._streams[reply])
        self.scheduler.audit()

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.scheduler.step()
            self.scheduler.audit()

    def until(self, condition, limit: int = 20_000) -> None:
        for _ in range(limit):
            if condition():
                return
            self.step()
        raise AssertionError(f"still waiting after {limit} steps: {self.scheduler.stats()}")

    def finish(self) -> None:
        self.until(lambda: not self.scheduler.busy)
        assert self["pages_in_use"] == self["swap_bytes"] == 0

    def run(self, job: Job) -> Reply:
        reply = self.submit(job)
        self.finish()
        return reply

    def launches(self) -> list[int | str]:
        """The row count of each prefill and "D" for each decode, in order."""
        return [
            "D" if method == "decode" else len(argument)
            for method, argument in self.runner.calls
            if method in ("prefill", "decode")
        ]

    def __getitem__(self, stat: str) -> int:
        return self.scheduler.stats()[stat]


def solo(job: Job, context: int = 2048, state_bytes: int = 0, **more) -> Reply:
    """The job alone on a fresh device, with no cache."""
    runner = FakeRunner(slots=1, context=context, state_bytes=state_bytes, **more)
    return Harness(runner, prefix_cache=False).run(job)
