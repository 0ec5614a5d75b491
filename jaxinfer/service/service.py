"""A loaded model that takes requests and gives back text."""

import asyncio
import atexit
import logging
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.jobs import Event
from jaxinfer.engine.runner import Runner
from jaxinfer.errors import OptionError, QueueFullError, RequestError
from jaxinfer.options import Options
from jaxinfer.outputs import Completion, Delta
from jaxinfer.params import SamplingParams, with_defaults
from jaxinfer.service import planning, watchdog
from jaxinfer.service.handoff import Handoff
from jaxinfer.service.replies import Reply
from jaxinfer.service.requests import Request, RequestBuilder, check_ids, check_settings
from jaxinfer.service.traffic import News, Running, Traffic
from jaxinfer.service.workers import Workers
from jaxinfer.text.template import Messages
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools import Tools

logger = logging.getLogger("jaxinfer")

# The most events that `astream` merges for a reader that has fallen behind. It bounds a message's
# size, and how long one stream keeps the event loop.
_MERGED_EVENTS = 64

T = TypeVar("T")


class Service:
    """Owns a runner, and closes it at `close`, when collected, or at exit. Thread-safe.

    Queues between the engine and readers are unbounded, so a slow reader delays nobody. A queue
    holds at most what its request may generate.

    With `max_queue`, a stream raises `QueueFullError` at its first `next` unless its choices fit
    among the `max_batch` that run and that many more.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None = None,
        *,
        name: str = "model",
        eos_token_ids: Collection[int] = (),
        defaults: SamplingParams | None = None,
        options: Options | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` fills the fields that a request leaves unset, and `info` adds to `info()`."""
        self.name = name
        self.options = options or Options()
        self.runner: Any = runner  # A `DeviceRunner`, when made by `open`.
        self.max_queue: int | None = None
        self._traffic = Traffic(runner.limits.slots)
        self.observations = self._traffic.observations
        self._workers = Workers()
        self._closed = threading.Event()
        self._tokenizer = tokenizer
        self._info = dict(info or {})
        self.defaults = defaults or SamplingParams()
        self._builder = RequestBuilder(runner.limits, tokenizer, eos_token_ids, self.defaults)
        self._handoff: Handoff | None = None
        self._engine = Engine(
            runner,
            prefix_cache=self.options.prefix_cache,
            prefix_cache_bytes=self.options.prefix_cache_bytes,
        )
        self._finalizer = weakref.finalize(
            self, _shut_down, self._engine, runner, self._workers, self._closed
        )
        # Hooks run newest first, so this one stops the engine before JAX's own drops the device.
        atexit.register(self._finalizer)

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        options: Mapping[str, object],
        *,
        random_weights: bool = False,
        progress: bool = True,
        sweep: bool = False,
        defaults: SamplingParams | None = None,
        check: Callable[[planning.ModelPlan], None] = lambda _: None,  # Just before weights load.
    ) -> "Service":
        """Loads a hub id, path or recipe. `options` holds only those that the user set.

        With `sweep`, it drafts only as `pin` says. `defaults` go over the recipe's.
        """
        planned = planning.plan_model(model, options, random_weights=random_weights, sweep=sweep)
        defaults = _over(defaults or SamplingParams(), planned)
        planned = planning.fetch_weights(planned)
        check(planned)
        for line in planning.start_up_lines(planned):
            logger.info("%s", line)
            if progress:
                print(line, file=sys.stderr, flush=True)
        return cls(
            planning.load(planned, progress),
            planned.tokenizer,
            name=planned.name,
            eos_token_ids=planned.eos_token_ids,
            defaults=defaults,
            options=planned.options,
            info=planned.plan.info(),
        )

    def prepare(
        self,
        *,
        prompt: str | None = None,
        token_ids: Sequence[int] | None = None,
        messages: Messages | None = None,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        tools: Tools | None = None,
        continue_final_message: bool = False,
    ) -> Request:
        """Tokenises and checks a request, or raises `RequestError`. Nothing runs yet."""
        try:
            return self._builder.build(
                prompt, token_ids, messages, params, request_id, tools, continue_final_message
            )
        except RequestError:
            self.observations.refused("invalid")
            raise

    async def off_loop(self, fn: Callable[..., T], *args: Any) -> T:
        """Runs work that grows with a request on a worker thread, or raises `QueueFullError`.

        Pass the request's text or bytes among `args`: large ones have threads of their own.
        If `fn` prepares a request with a new constraint, all that it does before that runs twice.
        """
        try:
            return await self._workers.run(fn, *args)
        except QueueFullError:
            self.observations.refused("workers_busy")
            raise

    def stream(self, request: Request) -> Generator[Delta, None, None]:
        """Starts at the first `next`. Closing or dropping the iterator cancels every choice."""
        with closing(self._run(self._replies(request), self.max_queue)) as changed:
            for reply in changed:
                yield reply.take_delta()

    async def astream(self, *requests: Request) -> AsyncGenerator[Delta, None]:
        """As `stream`, except that a reader that falls behind gets fewer, larger deltas.

        Several requests are admitted all or none, and their choices are numbered through them.
        """
        replies = [reply for request in requests for reply in self._replies(request)]
        indices = {reply: index for index, reply in enumerate(replies)}
        # A delta does not say whether its text came before a call or after it.
        most = 1 if any(request.reply.calls for request in requests) else _MERGED_EVENTS
        inbox: asyncio.Queue[News] = asyncio.Queue()
        loop, handoff = asyncio.get_running_loop(), self._handoff
        if handoff is None or handoff.loop is not loop:
            self._handoff = handoff = Handoff(loop)
        with closing(Running(self._engine, self._traffic, partial(handoff.put, inbox))) as running:
            running.submit(replies, self.max_queue)
            while running:
                news = await _next_news(inbox, most)
                # What came before a failure is sent before the failure is raised.
                failure = news.pop() if news[-1][1].error is not None else None
                scored = {reply for reply, event in news if event.prompt_logprobs}
                for reply in dict.fromkeys(filter(None, map(running.apply, news))):
                    take = reply.take_delta
                    delta = await asyncio.to_thread(take) if reply in scored else take()
                    yield delta if len(requests) == 1 else replace(delta, index=indices[reply])
                if failure is not None:
                    running.apply(failure)

    def complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Runs requests together, and returns their choices in order. Any exception cancels all."""
        replies = [reply for request in requests for reply in self._replies(request)]
        with closing(self._run(replies, max_queue=None)) as changed:
            for _ in changed:
                pass
        return [reply.completion() for reply in replies]

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32 [tokens, model's vocabulary]. Row i predicts the token after token i."""
        inbox: SimpleQueue[Event] = SimpleQueue()
        handle = self._engine.submit(self._builder.logits_job(token_ids), inbox.put)
        try:
            event = inbox.get()
        finally:
            handle.cancel()
        if event.error is not None:
            raise event.error
        assert event.logits is not None
        return event.logits

    def tokenize(
        self,
        source: str | Messages,
        params: SamplingParams | None = None,
        tools: Tools | None = None,
    ) -> list[int]:
        """The ids that `prepare` makes of this text or conversation."""
        if isinstance(source, str):
            if tools is not None:
                raise RequestError("tools need messages, not a prompt")
            return self._builder.encode_text(source)
        return self._builder.encode_messages(source, params, tools)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The ids' text, special tokens included."""
        tokenizer = self._builder.tokenizer_for("detokenising")
        return tokenizer.decode(check_ids("token_ids", ids, self.runner.limits.vocab_size))

    def token_bytes(self, token_id: int) -> bytes:
        """What one id spells, which may be part of a character, or nothing."""
        return self._builder.tokenizer_for("spelling a token").token_bytes(token_id)

    def serialised_tokenizer(self) -> tuple[str, dict[str, str | None]]:
        """A tokenizer.json and a tokenizer_config.json, for a router that tokenises by itself."""
        return self._builder.tokenizer_for("sending the tokenizer").serialised()

    def watch(self, seconds: float) -> None:
        """From now on, an engine that has work and takes no step for this long has failed.

        Compiling takes no step either, so call it once every program is loaded.
        """
        arguments = (self._engine, self._traffic, seconds, self._closed)
        name = "jaxinfer-watchdog"
        threading.Thread(target=watchdog.watch, args=arguments, name=name, daemon=True).start()

    def pin(self, k: int) -> None:
        """For a service opened with `sweep`: from the next request on, steps draft k tokens."""
        self._engine.pin(k)

    def info(self) -> dict[str, Any]:
        """What does not change while the service runs, as JSON values."""
        limits = self.runner.limits
        return self._info | {
            "model": self.name,
            "vocab_size": limits.vocab_size,
            "max_context": limits.context,
            "max_batch": limits.slots,
            "eos_token_ids": sorted(self._builder.eos_token_ids),
            "has_tokenizer": self._tokenizer is not None,
            "has_chat_template": bool(self._tokenizer and self._tokenizer.has_chat_template),
        }

    def stats(self) -> dict[str, int]:
        """Totals since the start, and present levels. Never waits for the device."""
        device = self.runner.stats() if hasattr(self.runner, "stats") else {}
        zeros = dict.fromkeys(("compiles", "cache_hits", "drafted", "accepted"), 0)
        return zeros | self._engine.stats() | device

    @property
    def healthy(self) -> bool:
        return self._finalizer.alive and not (self._engine.failed or self._traffic.failure)

    @property
    def busy(self) -> bool:
        """Whether any stream is still being read, or any call of `off_loop` is unfinished."""
        return bool(self._traffic.readers) or self._workers.busy

    def abandon(self, reason: str) -> None:
        """Ends every request, present and future, with an `EngineError`. Waits for nothing."""
        self._traffic.fail(reason)

    def close(self) -> None:
        """Ends requests in progress with an `EngineError` and frees the device. Idempotent."""
        self._finalizer()
        atexit.unregister(self._finalizer)

    def _replies(self, request: Request) -> list[Reply]:
        return [Reply(request, index, self._tokenizer) for index in range(len(request.jobs))]

    def _run(self, replies: Sequence[Reply], max_queue: int | None) -> Generator[Reply, None, None]:
        """Yields a reply each time that it changes, until all have finished."""
        inbox: SimpleQueue[News] = SimpleQueue()
        with closing(Running(self._engine, self._traffic, inbox.put)) as running:
            running.submit(replies, max_queue)
            while running:
                if reply := running.apply(inbox.get()):
                    yield reply


async def _next_news(inbox: asyncio.Queue[News], most: int) -> list[News]:
    """Waits for one event, and takes those behind it too. Only the last can be a failure."""
    news = [await inbox.get()]
    while not inbox.empty() and len(news) < most and news[-1][1].error is None:
        news.append(inbox.get_nowait())
    return news


def _over(defaults: SamplingParams, planned: planning.ModelPlan) -> SamplingParams:
    try:
        check_settings(defaults, planned.plan.limits.vocab_size)
        return with_defaults(defaults, planned.defaults)
    except RequestError as error:
        raise OptionError(f"defaults: {error}") from None


def _shut_down(engine: Engine, runner: Runner, workers: Workers, closed: threading.Event) -> None:
    closed.set()
    workers.close()
    engine.close()
    if hasattr(runner, "close"):
        runner.close()
