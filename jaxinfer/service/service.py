"""A loaded model that takes requests and gives back text."""

import asyncio
import os
import threading
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from jaxinfer.engine.dispatch import AnyEngine
from jaxinfer.engine.fair_queue import Caller
from jaxinfer.engine.jobs import Event, Job
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.validation import check_ids
from jaxinfer.errors import EngineError, QueueFullError, RequestError
from jaxinfer.hosts import Group
from jaxinfer.media.processors import Processor
from jaxinfer.models.embedder import Embedder
from jaxinfer.options import Options
from jaxinfer.outputs import Completion, Delta, Score
from jaxinfer.params import EmbeddingParams, SamplingParams
from jaxinfer.progress import Wait, Waiter
from jaxinfer.service.admin import lifetime, opening, watchdog
from jaxinfer.service.admin.updates import Updater, WeightSource
from jaxinfer.service.generate.admission import Admission, Reader, Update
from jaxinfer.service.generate.held_files import HeldFiles
from jaxinfer.service.generate.inboxes import Inbox, Inboxes, check_prompt_logprobs
from jaxinfer.service.generate.observations import Totals
from jaxinfer.service.generate.replies import EmbeddingReply, Reply, replies_to
from jaxinfer.service.prepare.conversations import unused_settings
from jaxinfer.service.prepare.embeddings import MAX_INPUTS, NO_POOLING, EmbeddingBuilder
from jaxinfer.service.prepare.requests import (
    Request,
    RequestBuilder,
    TextOrIds,
    check_layers,
)
from jaxinfer.service.prepare.scoring import prepare_scoring, read_score
from jaxinfer.service.prepare.workers import Workers, size_of
from jaxinfer.startup import planning
from jaxinfer.startup.replicas import Replicas, runners_of
from jaxinfer.text.chat.template import Messages
from jaxinfer.text.chat.tools import Tools
from jaxinfer.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.runtime.functional import Functional

# The most events that `astream` merges for a reader that has fallen behind. It bounds a message's
# size, and how long one stream keeps the event loop.
_MERGED_EVENTS = 64

T = TypeVar("T")


class Service:
    """Owns a runner, and closes it at `close`, when collected, or at exit. Thread-safe.

    The engine never waits for a reader, so a slow one delays nobody. `Inbox` bounds what piles up
    for the readers of `astream`.

    With `max_queue`, a stream raises `QueueFullError` at its first `next` unless its choices fit
    among the `slots` that run and that many more. `has_room` says how callers share those.
    """

    def __init__(
        self,
        runner: Runner | Replicas,
        tokenizer: Tokenizer | None = None,
        *,
        name: str = "model",
        eos_token_ids: Collection[int] = (),
        defaults: SamplingParams | None = None,
        options: Options | None = None,
        info: Mapping[str, Any] | None = None,
        planned: planning.ModelPlan | None = None,
        progress: bool = False,
        vision: Processor | str | None = None,
        embedder: Embedder | None = None,
        hidden_size: int = 0,  # Needed with an `embedder`.
    ) -> None:
        """`defaults` fills the fields that a request leaves unset, and `info` adds to `info()`.

        `vision` prepares pictures and clips, or says why a model with a tower takes none.
        """
        self.name = name
        self.options = options or Options()
        self.runner: Any = runner  # A `DeviceRunner` or `Replicas`, when made by `open`.
        self.slots = runner.limits.slots * len(runners_of(runner))  # `max_batch`, of all replicas.
        self.max_queue: int | None = None
        self._admission = Admission(self.slots)
        self.observations = self._admission.observations
        self._workers = Workers(isinstance(vision, Processor))
        self._files = HeldFiles(partial(self.observations.refused, "queue_full"))
        self._closed = threading.Event()
        self._tokenizer = tokenizer
        self._info = dict(info or {})
        self.defaults = defaults or SamplingParams()
        self._builder = RequestBuilder(
            runner.limits, tokenizer, eos_token_ids, self.defaults, vision
        )
        self._embeddings = (
            EmbeddingBuilder(embedder, hidden_size, runner.limits, self._builder)
            if embedder
            else None
        )
        self._has_output_head = planned is None or planned.has_output_head
        self.ignored = self._builder.ignored
        self.media_kinds = self._builder.media.kinds  # "image" and "video", if it takes them.
        self._inboxes: Inboxes | None = None
        self._engine = opening.start_engine(runners_of(runner), self.options, tokenizer)
        self._lifetime = lifetime.Lifetime(
            name, partial(_shut_down, self._engine, runner, self._workers, self._closed)
        )
        self._waiter = Waiter(runner, progress)
        self.updater = Updater(planned, runner)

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
        group: Group | None = None,  # Of which this is process 0.
    ) -> "Service":
        """Loads a hub id, path or recipe. `options` holds only those that the user set.

        With `sweep`, it drafts only as `pin` says. `defaults` go over the recipe's.
        """
        planned = planning.plan_model(
            model, options, random_weights=random_weights, sweep=sweep, group=group, to_load=True
        )
        return opening.load(cls, planned, defaults or SamplingParams(), check, progress)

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
        caller: Caller | None = None,
        defer_grammar: bool = False,
    ) -> Request:
        """Tokenises and checks a request, or raises `RequestError`. Nothing runs yet.

        A new grammar can take seconds to compile. `defer_grammar` leaves that to `astream`, which
        has threads set aside for it, and which then raises the error if there is one. It leaves the
        decoding of new pictures and clips to `prepare_off_loop` in the same way.
        """
        settings = (params, request_id, tools, continue_final_message, caller or Caller())
        self._check_head()
        with self._counting_refusals():
            while True:  # As in `prepare_off_loop`.
                request = self._builder.build(prompt, token_ids, messages, *settings)
                if defer_grammar:
                    return request
                usable = [check.run() for check in request.checks]
                if all(usable):
                    return _compiled(request)

    def preparer(
        self,
        params: SamplingParams | None,
        request_id: str | None = None,
        caller: Caller | None = None,
        *,
        defer_grammar: bool = False,
    ) -> Callable[[TextOrIds], Request]:
        """`prepare` for many texts or lists of ids. Their settings are checked and copied once."""
        self._check_head()
        build = self._builder.for_prompts(params, request_id, caller or Caller())
        return self._counting_refusals()(build if defer_grammar else lambda p: _compiled(build(p)))

    def prepare_embeddings(
        self,
        inputs: Sequence[TextOrIds],
        params: EmbeddingParams,
        request_id: str | None = None,
        caller: Caller | None = None,
        *,
        bounded: bool = True,  # By the limits of one request to a server.
    ) -> list[Request]:
        """A request for each input. `astream` gives an `EmbeddingDelta` for each."""
        room = MAX_INPUTS if self.max_queue is None else self.slots + self.max_queue
        most = min(room, MAX_INPUTS) if bounded else None
        with self._counting_refusals():
            if self._embeddings is None:
                raise RequestError(NO_POOLING)
            return self._embeddings.build(inputs, params, request_id, caller or Caller(), most)

    async def off_loop(self, fn: Callable[..., T], *args: Any, caller: Caller | None = None) -> T:
        """Runs work that grows with a request on a worker thread, or raises `QueueFullError`.

        Pass the request's text or bytes among `args`: large ones have threads of their own.
        Callers take turns at the threads.
        """
        with self._counting_busy_workers():
            return await self._workers.run(caller or Caller(), fn, *args)

    async def prepare_off_loop(
        self,
        fn: Callable[..., T],
        *args: Any,
        caller: Caller | None = None,
        requests_of: Callable[[T], Sequence[Request]],
    ) -> T:
        """`off_loop` for an `fn` that prepares requests, with `defer_grammar`.

        Their new pictures and clips are then decoded, on threads set aside for that. If one in a
        tool's result proves damaged, `fn` runs again, and the prompt gets a note in its place.
        """
        caller = caller or Caller()
        while True:
            prepared = await self.off_loop(fn, *args, caller=caller)
            requests = requests_of(prepared)
            if not (checks := [check for request in requests for check in request.checks]):
                return prepared
            holding = self._files.holding(requests, size_of(args))
            with self._counting_refusals(), holding, self._counting_busy_workers():
                if all(await self._workers.check(caller, checks)):
                    return prepared

    def stream(self, request: Request) -> Generator[Delta, None, None]:
        """Starts at the first `next`. Closing or dropping the iterator cancels every choice."""
        wait = self._waiter.wait()
        with closing(self._run(self._replies(request), self.max_queue, wait)) as changed:
            for reply in changed:
                wait.close()  # A bar would erase the line that the reader is printing.
                yield reply.take_delta()

    async def astream(
        self,
        *requests: Request,
        whole: bool = False,
        inbox: Inbox | None = None,
        held_bytes: int = 0,
        on_admitted: Callable[[], None] = lambda: None,  # The queue has taken the requests.
        totals: Totals | None = None,  # Gains each choice's counts and times as it ends.
    ) -> AsyncGenerator[Delta, None]:
        """As `stream`, except that a reader that falls behind gets fewer, larger deltas.

        Several requests are admitted all or none, and their choices are numbered through them.
        Set `whole` if the deltas are kept until the end, so that they count as memory in use.
        Unread events wait in `inbox`, which a server gives so that it can measure them.
        `held_bytes` is the memory that the requests take while they wait for a deferred grammar.
        """
        with (
            self._counting_refusals(),
            self._files.holding(requests),
            self._counting_busy_workers(),
        ):
            check_prompt_logprobs(requests)
            for request in requests:
                if (factory := request.constraint_factory) and not factory.compiled:
                    await self._workers.compile(request.jobs[0].caller, held_bytes, factory.compile)
        replies = self._replies(*requests)
        indices = {reply: index for index, reply in enumerate(replies)}
        # A delta does not say whether its text came before a call or after it.
        most = 1 if any(request.reply.calls for request in requests) else _MERGED_EVENTS
        loop, inboxes = asyncio.get_running_loop(), self._inboxes
        if inboxes is None or inboxes.loop is not loop:
            self._inboxes = inboxes = Inboxes(loop)

        inbox = inbox or Inbox()

        def post(update: Update) -> None:
            inboxes.put(inbox, update, urgent=update.event.terminal or not update.reply.begun)

        reader = Reader(self._engine, self._admission, post, totals)
        inbox.open(inboxes, len(replies), whole, partial(reader.close, "error"))
        with closing(inbox), closing(reader), self._files.holding(requests):
            reader.submit(replies, self.max_queue)
            on_admitted()
            while reader or inbox.error:
                updates = await inbox.take(most)
                # What came before a failure is sent before the failure is raised.
                failure = updates.pop() if updates[-1].event.error is not None else None
                for reply in dict.fromkeys(chain.from_iterable(map(reader.apply, updates))):
                    take = reply.take_delta
                    delta = await asyncio.to_thread(take) if reply.prompt_scores else take()
                    yield delta if len(requests) == 1 else replace(delta, index=indices[reply])
                if failure is not None:
                    reader.apply(failure)

    def complete(self, requests: Sequence[Request], progress: bool = True) -> list[Completion]:
        """Runs requests together, and returns their choices in order. Any exception cancels all."""
        return [reply.completion() for reply in self._finished(requests, progress)]

    def embed(self, requests: Sequence[Request], progress: bool = True) -> np.ndarray:
        """float32 [requests, dimensions], for what `prepare_embeddings` made."""
        replies = cast(list[EmbeddingReply], self._finished(requests, progress))
        return np.stack([reply.embedding for reply in replies])

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """float32 [tokens, model's vocabulary]. Row i predicts the token after token i."""
        self._check_head()
        logits = self._read(self._builder.reading_job(token_ids, logits=True)).logits
        assert logits is not None
        return logits

    def hidden_states(self, prompt: TextOrIds, layers: Sequence[int] | None) -> np.ndarray:
        """float32 [tokens, hidden] after the final norm, or [layers, tokens, hidden]."""
        taps = () if layers is None else check_layers(layers, self.updater.planned.config.layers)
        rows = self._read(self._builder.reading_job(self._builder.ids_of(prompt), hidden=taps))
        assert rows.hidden is not None
        return rows.hidden.swapaxes(0, 1) if taps else rows.hidden

    def prepare_scoring(self, text: TextOrIds, context: TextOrIds | None) -> Request:
        self._check_head()
        return prepare_scoring(self._builder, text, context)

    def score(self, requests: Sequence[Request], progress: bool = True) -> list[Score]:
        """Runs what `prepare_scoring` made."""
        return [read_score(done, self._tokenizer) for done in self.complete(requests, progress)]

    def functional(self) -> "Functional":
        """It keeps this service from being collected."""
        from jaxinfer.runtime.functional import Functional

        self._check_head()
        return Functional(self.runner.plan.catalog, self._weights)

    def update_weights(self, source: WeightSource, revision: str | None = None) -> None:
        self._check_open()
        self.updater.update(source, revision, self._engine, self._waiter.shown)

    def tokenize(
        self,
        source: str | Messages,
        params: SamplingParams | None = None,
        tools: Tools | None = None,
        *,
        context: int | None = None,  # A text that is far beyond it is refused early.
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids that `prepare` makes of this text or conversation."""
        if isinstance(source, str):
            if tools is not None:
                raise RequestError("tools need messages, not a prompt")
            if continue_final_message:
                raise RequestError("continue_final_message needs messages, not a prompt")
            return self._builder.encode_text(source, context)
        return self._builder.encode_messages(source, params, tools, continue_final_message)

    def unused_settings(self, params: SamplingParams) -> list[str]:
        """Names those of a conversation's settings that have no effect on this model."""
        return unused_settings(self._builder.tokenizer_for("messages").chat_format, params)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The ids' text, special tokens included."""
        tokenizer = self._builder.tokenizer_for("detokenising")
        return tokenizer.decode(check_ids("token_ids", ids, self.runner.limits.vocab_size))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of one id, which may be part of a character, or nothing."""
        return self._builder.tokenizer_for("spelling a token").token_bytes(token_id)

    def serialised_tokenizer(self) -> tuple[str, dict[str, str | None]]:
        """A tokenizer.json and a tokenizer_config.json, for a router that tokenises by itself."""
        return self._builder.tokenizer_for("sending the tokenizer").serialised()

    def watch(self, seconds: float) -> None:
        """From now on, an engine that has work and takes no step for this long has failed.

        Compiling takes no step either, so call it once every program is loaded.
        """
        arguments = (self._engine, self._admission, seconds, self._closed)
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
            "takes_images": "image" in self.media_kinds,
            "takes_video": "video" in self.media_kinds,
            "embedding_size": self._embeddings.size if self._embeddings else 0,
            "has_tokenizer": self._tokenizer is not None,
            "has_chat_template": bool(self._tokenizer and self._tokenizer.has_chat_template),
        }

    def stats(self) -> dict[str, int]:
        """Totals since the start, and present levels. Never waits for the device."""
        device = self.runner.stats() if hasattr(self.runner, "stats") else {}
        zeros = dict.fromkeys(("compiles", "cache_hits", "drafted", "accepted"), 0)
        return zeros | self._engine.stats() | device

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    @property
    def healthy(self) -> bool:
        return self._engine.healthy and not (self.closed or self._admission.failure)

    @property
    def busy(self) -> bool:
        """Whether any stream is still being read, or any call of `off_loop` is awaited."""
        return bool(self._admission.readers) or self._workers.busy

    def abandon(self, reason: str) -> None:
        """Ends every request, present and future, with an `EngineError`. Waits for nothing."""
        self._admission.fail(reason)

    def close(self) -> None:
        """Ends requests in progress with an `EngineError` and frees the device. Idempotent."""
        self._lifetime.end()

    def _check_open(self) -> None:
        if self.closed:
            raise EngineError("the engine is closed")

    def _check_head(self) -> None:
        if not self._has_output_head:
            self.observations.refused("invalid")
            raise RequestError("this model has no output head, so it gives only embeddings")

    def _weights(self) -> tuple[Any, ...]:
        self._check_open()
        return self.updater.weights()

    def _read(self, job: Job) -> Event:
        inbox: SimpleQueue[Event] = SimpleQueue()
        handle = self._engine.submit(job, inbox.put)
        try:
            with closing(self._waiter.wait()) as wait:
                event = wait.get(inbox)
        finally:
            handle.cancel()
        if event.error is not None:
            raise event.error
        return event

    @contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            self.observations.refused("invalid")
            raise

    @contextmanager
    def _counting_busy_workers(self) -> Iterator[None]:
        try:
            yield
        except QueueFullError:
            self.observations.refused("workers_busy")
            raise

    def _replies(self, *requests: Request) -> list[Reply]:
        return [reply for request in requests for reply in replies_to(request, self._tokenizer)]

    def _finished(self, requests: Sequence[Request], progress: bool) -> list[Reply]:
        replies = self._replies(*requests)
        wait = self._waiter.wait(len(replies), progress)
        with closing(self._run(replies, None, wait)) as changed:
            for reply in changed:
                wait.finished += reply.finish_reason is not None
        return replies

    def _run(
        self, replies: Sequence[Reply], max_queue: int | None, wait: Wait
    ) -> Generator[Reply, None, None]:
        """Yields a reply each time that it changes, until all have finished."""
        inbox: SimpleQueue[Update] = SimpleQueue()
        with closing(wait), closing(Reader(self._engine, self._admission, inbox.put)) as reader:
            reader.submit(replies, max_queue)
            while reader:
                update = wait.get(inbox)
                wait.tokens += len(update.event.tokens)
                yield from reader.apply(update)


def _compiled(request: Request) -> Request:
    if request.constraint_factory is not None:
        request.constraint_factory.compile()
    return request


def _shut_down(
    engine: AnyEngine, runner: object, workers: Workers, closed: threading.Event
) -> None:
    closed.set()
    workers.close()
    engine.close()
    if hasattr(runner, "close"):
        runner.close()
