"""The choices that the engine holds: bounded, timed, and failed together if it stops answering."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from jaxinfer.engine.dispatch import AnyEngine
from jaxinfer.engine.engine import Handle
from jaxinfer.engine.fair_queue import Caller
from jaxinfer.engine.jobs import Event, Sink
from jaxinfer.errors import EngineError, QueueFullError, RequestError
from jaxinfer.service.callers import has_room
from jaxinfer.service.generate.observations import Ending, Observations
from jaxinfer.service.generate.replies import PromptScores, Reply

News = tuple[Reply, Event]


class Traffic:
    """Shared by all readers. Only entering takes the lock, so any thread may leave at any time."""

    def __init__(self, slots: int) -> None:
        self.observations = Observations()
        self.failure: str | None = None
        self.places: set[Ticket] = set()  # Those that run or wait, and are still wanted.
        self.unanswered: set[Ticket] = set()  # Those whose last event the engine has yet to send.
        self.readers: set[Running] = set()
        self._slots = slots
        self._lock = threading.Lock()

    def enter(self, tickets: Sequence["Ticket"], max_queue: int | None) -> None:
        """Gives a place to all of them or, by raising, to none."""
        with self._lock:
            if self.failure is not None:
                raise EngineError(self.failure)
            if max_queue is not None and tickets:
                self._check_room(tickets[0].caller, len(tickets), max_queue)
            self.places.update(tickets)

    def fail(self, reason: str) -> None:
        """Ends every choice, present and future, without the engine's help."""
        with self._lock:
            self.failure = reason
        for ticket in self.places.copy():
            ticket.post(Event(error=EngineError(reason)))

    def _check_room(self, caller: Caller, choices: int, max_queue: int) -> None:
        room = self._slots + max_queue
        if choices > room:
            self.observations.refused("invalid")
            raise RequestError(f"n is {choices}, but this server holds {room} choices at most")
        if len(self.places) + choices <= room:
            return
        # Everyone may share one address, as on loopback or behind a proxy. So that one large
        # request cannot shut them out, it counts against much smaller ones as another caller's.
        stranger = replace(caller, address="a large request")
        held = (
            (
                stranger
                if place.caller == caller and place.choices > 2 * choices
                else place.caller,
                1,
            )
            for place in self.places.copy()
        )
        if not has_room(caller, choices, held, room):
            self.observations.refused("queue_full")
            raise QueueFullError(f"the queue of {max_queue} is full; try again later")


class Ticket:
    """One choice's stay. Its times are taken on the engine's thread, so no reader affects them."""

    def __init__(self, traffic: Traffic, post: Sink, caller: Caller, choices: int) -> None:
        self.post = post
        self.caller = caller
        self.choices = choices  # How many its request has.
        self._traffic = traffic
        self._began = self._first = self._latest = time.perf_counter()
        self._tokens = 0

    def leave(self, ending: Ending, handle: Handle | None) -> None:
        """Gives the place back at once, though the engine may take a step or two to notice."""
        self._traffic.places.discard(self)
        if handle is not None and self in self._traffic.unanswered:
            handle.cancel()
        self._traffic.observations.ended(ending)

    def observe(self, prompt_tokens: int) -> None:
        tokens, latest = self._tokens, self._latest
        per_token = (latest - self._first) / (tokens - 1) if tokens > 1 else None
        self._traffic.observations.finished(prompt_tokens, tokens, latest - self._began, per_token)

    def sink(self, event: Event) -> None:
        now, traffic = time.perf_counter(), self._traffic
        if event.tokens and self._tokens:
            traffic.observations.between_tokens.add(now - self._latest)
        elif event.tokens:
            traffic.observations.first_token.add(now - self._began)
            self._first = now
        self._latest = now
        self._tokens += len(event.tokens)
        if event.terminal:  # However long the reader takes to get this far.
            traffic.places.discard(self)
            traffic.unanswered.discard(self)
        self.post(event)


class Running:
    """The unfinished replies of one reader. It is true while there are any."""

    def __init__(self, engine: AnyEngine, traffic: Traffic, post: Callable[[News], None]) -> None:
        self._engine = engine
        self._traffic = traffic
        self._post = post
        self._tickets: dict[Reply, Ticket] = {}
        self._handles: dict[Reply, Handle] = {}
        self._early: dict[PromptScores, list[News]] = {}  # Held until the prompt has been scored.

    def __bool__(self) -> bool:
        return bool(self._tickets)

    def submit(self, replies: Sequence[Reply], max_queue: int | None) -> None:
        tickets = {
            r: Ticket(self._traffic, partial(_post, self._post, r), r.job.caller, len(replies))
            for r in replies
        }
        self._traffic.enter(list(tickets.values()), max_queue)
        self._tickets = tickets
        self._traffic.readers.add(self)
        jobs = [(reply.job, ticket.sink) for reply, ticket in tickets.items()]
        try:
            self._traffic.unanswered.update(tickets.values())
            self._handles = dict(zip(tickets, self._engine.submit_all(jobs), strict=True))
        except BaseException as error:
            self._traffic.unanswered.difference_update(tickets.values())
            self.close("error" if isinstance(error, Exception) else "abort")
            raise

    def apply(self, news: News) -> list[Reply]:
        """Returns the replies that changed.

        A choice's first delta has its prompt's scores, which come with the first choice's first
        event. So any events of the other choices wait for that one.
        """
        reply, event = news
        due = [news]
        if scores := reply.prompt_scores:
            if event.prompt_logprobs is not None:
                scores.tokens = event.prompt_logprobs
                due += self._early.pop(scores, ())
            elif scores.tokens is None and reply.index and event.error is None:
                self._early.setdefault(scores, []).append(news)
                return []
        return list(dict.fromkeys(reply for reply, event in due if self._add(reply, event)))

    def _add(self, reply: Reply, event: Event) -> bool:
        """False if the engine had run past the reply's stop string."""
        if reply not in self._tickets:
            return False
        try:
            reply.add(event)
        except Exception:
            self.close("error")
            raise
        if reply.finish_reason is not None:
            ticket = self._tickets[reply]
            ticket.observe(len(reply.job.prompt))
            ticket.leave(reply.finish_reason, self._handles[reply])
            # Last, so that `close` finds it after an interrupt.
            del self._tickets[reply], self._handles[reply]
        return True

    def close(self, ending: Ending = "abort") -> None:
        while self._tickets:
            reply, ticket = self._tickets.popitem()
            ticket.leave(ending, self._handles.pop(reply, None))
        self._early.clear()
        self._traffic.readers.discard(self)


def _post(post: Callable[[News], None], reply: Reply, event: Event) -> None:
    post((reply, event))
