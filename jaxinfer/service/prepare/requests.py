"""Checks a request against the model, and fills in its defaults."""

import functools
import hashlib
import json
import secrets
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxinfer import checks
from jaxinfer.checks import show
from jaxinfer.engine.fair_queue import Caller
from jaxinfer.engine.jobs import Job
from jaxinfer.engine.prompt import Media, Prompt
from jaxinfer.engine.runner import PAGE_SIZE, Limits, Sampling
from jaxinfer.engine.validation import check_ids, check_settings
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.media.processors import Processor
from jaxinfer.params import SamplingParams, constraints_of, with_defaults
from jaxinfer.service.prepare.constraints import Constrained, Constraints
from jaxinfer.service.prepare.conversations import Conversation, read_conversation, unused_settings
from jaxinfer.service.prepare.ignored import IgnoredLog
from jaxinfer.service.prepare.media import MediaReader, OpenedMessages
from jaxinfer.service.prepare.media_checks import Check
from jaxinfer.service.prepare.reply_constraint import ConstraintFactory
from jaxinfer.service.prepare.snapshot_positions import SnapshotPositions, snapshot_positions
from jaxinfer.text.chat.format import CALL, CALL_MARKERS, RETURN
from jaxinfer.text.chat.messages import Messages
from jaxinfer.text.chat.reply_format import ReplyFormat
from jaxinfer.text.chat.tools import Tools
from jaxinfer.text.tokenizers.tokenizer import Tokenizer

MAX_REQUEST_ID_LENGTH = 256  # It is repeated in every delta.
_READING = SamplingParams(max_tokens=0)

TextOrIds = str | Sequence[int]


@dataclass(frozen=True)
class Request:
    """A request that the engine will accept. Running it again gives the same choices."""

    id: str
    jobs: tuple[Job, ...]  # One for each choice. Only the first scores the prompt.
    stops: tuple[str, ...]
    echo: str  # What goes before each choice's text.
    reply: ReplyFormat = field(default_factory=ReplyFormat)
    stop_token_ids: frozenset[int] = frozenset()  # Those that were asked for, without end tokens.
    skip_special: bool = True
    include_stop: bool = False
    constraint_factory: ConstraintFactory | None = None  # The `constraint` of each of its jobs.
    tool_names: Mapping[str, str] = field(default_factory=dict)  # As in `Conversation`.
    checks: Sequence[Check] = ()
    file_bytes: int = 0  # Of its pictures and clips.
    deterministic: bool = False  # Greedy or seeded: sending it again gives the same choices.

    @property
    def prompt_token_ids(self) -> tuple[int, ...]:
        return self.jobs[0].prompt.ids


class RequestBuilder:
    """Makes requests for one model. Any thread may use it."""

    def __init__(
        self,
        limits: Limits,
        tokenizer: Tokenizer | None,
        eos_token_ids: Collection[int],
        defaults: SamplingParams,
        vision: Processor | str | None = None,
    ) -> None:
        self.media = MediaReader(vision)
        self._limits = limits
        self._tokenizer = tokenizer
        self._defaults = defaults
        self.ignored = IgnoredLog()
        ends = {*eos_token_ids, None if tokenizer is None else tokenizer.eos_token_id}
        if tokenizer is not None:  # Many of gpt-oss's checkpoints name only the first.
            ends.update(tokenizer.marker_ids((RETURN, CALL)).values())
        # Checkpoints use -1, or an id in the padding, to say that they have no end token.
        self.eos_token_ids = frozenset(
            token for token in ends if token is not None and 0 <= token < limits.vocab_size
        )
        self._constraints = (
            None
            if tokenizer is None
            else Constraints(tokenizer, limits.vocab_size, self.eos_token_ids)
        )

    def build(
        self,
        prompt: str | None,
        token_ids: Sequence[int] | None,
        messages: Messages | None,
        params: SamplingParams | None,
        request_id: str | None,
        tools: Tools | None,
        continue_final_message: bool,
        caller: Caller,
    ) -> Request:
        given, params = self._settings(params, tools)
        if sum(form is not None for form in (prompt, token_ids, messages)) != 1:
            raise RequestError("a request needs exactly one of prompt, token_ids and messages")
        if messages is not None:
            return self._chat(
                messages, given, params, request_id, tools, continue_final_message, caller
            )
        _refuse_chat_settings(given, tools, continue_final_message)
        ids = self._prompt_ids(prompt, token_ids, None, params)
        self._max_tokens(len(ids), replace(params, min_tokens=None))  # Before making a grammar.
        settings = self._constrain(given, params, None, None, caller)
        return self._request(prompt, ids, settings, SnapshotPositions(), request_id, caller)

    def _chat(
        self,
        messages: Messages,
        given: SamplingParams,
        params: SamplingParams,
        request_id: str | None,
        tools: Tools | None,
        continues: bool,
        caller: Caller,
    ) -> Request:
        salt = prefix_salt(caller, params.cache_salt)
        opened = self.media.open(messages, salt)
        chat = self._conversation(opened, given, tools, continues, self._limits.context)
        ids = self._prompt_ids(None, None, chat, params)
        self._max_tokens(len(ids), replace(params, min_tokens=None))  # Before making a grammar.
        settings = self._constrain(given, params, chat.tools, chat, caller)
        positions = SnapshotPositions()
        if self._limits.snapshots and len(ids) > PAGE_SIZE:
            positions = snapshot_positions(
                self.tokenizer_for("messages"), opened.messages, len(ids), chat.options
            )
        media = self.media.placed(opened, chat.places)
        request = self._request(None, ids, settings, positions, request_id, caller, media)
        checks = self.media.checks(opened)
        return replace(request, tool_names=chat.tool_names, checks=checks, file_bytes=opened.nbytes)

    def for_prompts(
        self, params: SamplingParams | None, request_id: str | None, caller: Caller
    ) -> Callable[[TextOrIds], Request]:
        """Builds requests that share their settings, where a schema or a bias can be large."""

        @functools.cache
        def settings() -> Constrained:
            given, filled = self._settings(params, None)
            _refuse_chat_settings(given, None, False)
            return self._constrain(given, filled, None, None, caller)

        def build(prompt: TextOrIds) -> Request:
            text, token_ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
            ids = self._prompt_ids(text, token_ids, None, settings().params)
            return self._request(text, ids, settings(), SnapshotPositions(), request_id, caller)

        return build

    def _settings(
        self, params: SamplingParams | None, tools: Tools | None
    ) -> tuple[SamplingParams, SamplingParams]:
        """As they were given, and with the defaults filled in."""
        given = _checked(params, tools)
        params = with_defaults(given, self._defaults)
        check_settings(params, self._limits.vocab_size)
        if count := len(params.forced_token_ids or ()):
            if given.max_tokens is not None and given.max_tokens < count:
                raise RequestError(
                    f"forced_token_ids has {count} ids, more than max_tokens ({given.max_tokens})"
                )
            params = replace(params, min_tokens=None, max_tokens=count)
        for name in ["stop"] * bool(params.stop) + constraints_of(params):
            self.tokenizer_for(name)
        return given, params

    def _request(
        self,
        prompt: str | None,
        ids: tuple[int, ...],
        settings: Constrained,
        positions: SnapshotPositions,
        request_id: str | None,
        caller: Caller,
        media: tuple[Media, ...] = (),
    ) -> Request:
        params, reply, constraint = settings
        constraint = None if params.forced_token_ids else constraint
        salted = Prompt(ids, prefix_salt(caller, params.cache_salt), media)
        job = replace(
            self._job(salted, params), constraint=constraint, caller=caller, **positions._asdict()
        )
        others = (
            replace(job, sampling=replace(job.sampling, choice=choice), prompt_logprobs=None)
            for choice in range(1, params.n or 1)
        )
        return Request(
            checked_request_id(request_id),
            (job, *others),
            stops=tuple(params.stop or ()),
            echo=self._echo(prompt, ids) if params.echo else "",
            reply=reply,
            stop_token_ids=frozenset(params.stop_token_ids or ()),
            skip_special=params.skip_special_tokens is not False,
            include_stop=bool(params.include_stop_str_in_output),
            constraint_factory=constraint,
            deterministic=params.temperature == 0 or params.seed is not None,
        )

    def ids_of(self, prompt: TextOrIds, bare: bool = False) -> tuple[int, ...]:
        """For a prompt that is only read. `bare` text gets no start token."""
        if not isinstance(prompt, str):
            return self._prompt_ids(None, prompt, None, _READING)
        ids = self._prompt_ids(prompt, None, None, _READING)
        return tuple(self.tokenizer_for("text").encode_bare(prompt)) if bare else ids

    def reading_job(self, token_ids: Sequence[int], **wanted: Any) -> Job:
        """Samples nothing, so no default applies to it. `wanted` are fields of `Job`."""
        ids = self._prompt_ids(None, token_ids, None, _READING)
        self._max_tokens(len(ids), _READING)
        return Job(Prompt(ids, prefix_salt(Caller(), None)), Sampling(), max_tokens=0, **wanted)

    def forced_job(self, context: tuple[int, ...], reply: tuple[int, ...]) -> Job:
        """Scores `reply` in decode steps. Both are checked ids, and no default applies."""
        self._max_tokens(len(context) + len(reply), _READING)
        prompt = Prompt(context, prefix_salt(Caller(), None))
        return Job(prompt, Sampling(logprobs=1), len(reply), forced=reply)

    def tokenizer_for(self, use: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"{use} needs a tokenizer, and this model has no tokenizer.json; use token ids"
            )
        return self._tokenizer

    def encode_text(self, text: object, context: int | None = None) -> list[int]:
        tokenizer = self.tokenizer_for("a text prompt")
        checked = checks.named("prompt", checks.text, text)
        tokenizer.refuse_huge(checked, context)
        return tokenizer.encode(checked)

    def encode_messages(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        tools: Tools | None = None,
        continue_final: bool = False,
    ) -> list[int]:
        """Decodes no picture, and only the first frame of a clip."""
        given = _checked(params, tools)
        return self._conversation(self.media.open(messages, b""), given, tools, continue_final).ids

    def _conversation(
        self,
        opened: OpenedMessages,
        given: SamplingParams,
        tools: Tools | None,
        continue_final: bool = False,
        context: int | None = None,
    ) -> Conversation:
        tokenizer = self.tokenizer_for("messages")
        settings = (given, self._defaults, tools, continue_final, context)
        conversation = read_conversation(tokenizer, opened.messages, *settings, opened.attachments)
        self.ignored.add(unused_settings(tokenizer.chat_format, given))
        return conversation

    def _constrain(
        self,
        given: SamplingParams,
        params: SamplingParams,
        tools: Tools | None,
        chat: Conversation | None,
        caller: Caller,
    ) -> Constrained:
        reply = chat.reply if chat else ReplyFormat()
        if self._tokenizer is None or self._constraints is None:
            return Constrained(params, reply)
        if tools and tools.choice == "none" and (form := self._tokenizer.chat_format.calls):
            # A bias costs no speed, as a mask at every step would.
            opening = self._tokenizer.marker_ids(CALL_MARKERS[form][:1]).values()
            banned = dict.fromkeys(check_ids("tools", list(opening), self._limits.vocab_size), -100)
            params = replace(params, logit_bias={**(params.logit_bias or {}), **banned})
        salt = prefix_salt(caller, params.cache_salt)
        return self._constraints.apply(given, params, tools, reply, salt)

    def _job(self, prompt: Prompt, params: SamplingParams) -> Job:
        scored = params.prompt_logprobs
        if scored is None and params.echo:
            scored = params.logprobs
        max_tokens = self._max_tokens(len(prompt), params)
        sampling, forced = self._sampling(params), tuple(params.forced_token_ids or ())
        if forced:  # A stop string counts only at its last token.
            sampling = replace(sampling, min_tokens=len(forced) - 1)
        return Job(prompt, sampling, max_tokens, scored, forced=forced)

    def _prompt_ids(
        self,
        prompt: str | None,
        token_ids: Sequence[int] | None,
        chat: Conversation | None,
        params: SamplingParams,
    ) -> tuple[int, ...]:
        name = "token_ids" if token_ids is not None else "the tokenised prompt"
        if prompt is not None:
            token_ids = self.encode_text(prompt, self._limits.context)
        elif chat is not None:
            token_ids = chat.ids
        if isinstance(token_ids, list | tuple) and len(token_ids) > self._limits.context:
            self._max_tokens(len(token_ids), params)  # Refuses it before each id is looked at.
        # A tokenizer, too, can hold ids that its model has no embedding for.
        ids = check_ids(name, token_ids, self._limits.vocab_size)
        if not ids or prompt == "":
            raise RequestError("the prompt is empty")
        return ids

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        context = self._limits.context
        room = context - prompt_length
        if room < 0 and params.max_tokens == 0:
            raise ContextLengthError(
                f"the prompt has {prompt_length} tokens, more than the context of {context}",
                context,
                prompt_length,
            )
        if room < 1 and params.max_tokens != 0:
            raise ContextLengthError(
                f"the prompt has {prompt_length} tokens, "
                f"which leaves no room for a reply in a context of {context}",
                context,
                prompt_length,
            )
        forced, least = len(params.forced_token_ids or ()), params.min_tokens or 0
        if max(forced, least) > room:
            asked = (
                f"forced_token_ids has {forced} ids" if forced else f"min_tokens is {show(least)}"
            )
            raise RequestError(
                f"{asked}, but a prompt of {prompt_length} tokens "
                f"leaves room for {room} in a context of {context}"
            )
        return room if params.max_tokens is None else min(params.max_tokens, room)

    def _sampling(self, params: SamplingParams) -> Sampling:
        vocab_size = self._limits.vocab_size
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self.eos_token_ids
        if params.min_tokens and len(stop_ids) == vocab_size:
            raise RequestError(
                "stop_token_ids and the end tokens cover the whole vocabulary, "
                "so min_tokens leaves nothing to sample"
            )
        top_k = params.top_k or 0
        return Sampling(
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=top_k if top_k < vocab_size else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens or 0,
            stop_token_ids=stop_ids,
            logprobs=params.logprobs,
        )

    def _echo(self, prompt: str | None, ids: Sequence[int]) -> str:
        detokenizer = self.tokenizer_for("echo").detokenizer(skip_special=False)
        # Not flushed: a character that the prompt leaves unfinished belongs to the reply.
        return "".join(map(detokenizer.push, ids)) if prompt is None else prompt


def _checked(params: object, tools: object) -> SamplingParams:
    if tools is not None and not isinstance(tools, Tools):
        raise RequestError(f"tools must be a Tools, not {show(tools)}")
    if params is not None and not isinstance(params, SamplingParams):
        raise RequestError(f"params must be a SamplingParams, not {show(params)}")
    return params or SamplingParams()


def _refuse_chat_settings(given: SamplingParams, tools: Tools | None, continues: bool) -> None:
    used = {
        "tools": tools is not None,
        "continue_final_message": continues,
        "chat_template_kwargs": given.chat_template_kwargs,
        "thinking_budget": given.thinking_budget is not None,
    }
    for name, is_used in used.items():
        if is_used:
            raise RequestError(f"{name} needs messages, and cannot be used with a plain prompt")


def check_layers(layers: Any, depth: int) -> tuple[int, ...]:
    """As indices from 0. Negative ones count from the end."""
    listed = np.asarray(layers).tolist() if hasattr(layers, "__array__") else layers
    if not isinstance(listed, Sequence) or not listed:
        raise RequestError(f"layers must be a list of one or more indices, not {show(layers)}")
    return tuple(
        checks.named("each of layers", checks.integer, layer, -depth, depth - 1) % depth
        for layer in listed
    )


def checked_request_id(given: object) -> str:
    if given is None:
        return uuid.uuid4().hex
    text = checks.named("request_id", checks.short_text, given, MAX_REQUEST_ID_LENGTH)
    return text or uuid.uuid4().hex


def prefix_salt(caller: Caller, cache_salt: str | None) -> bytes:
    """JSON keeps the two parts distinct, so no `cache_salt` can imitate another key's salt."""
    return hashlib.sha256(json.dumps([caller.key, cache_salt]).encode()).digest()
