"""Turns the engine's events into what a caller sees. All of this runs in the caller's thread."""

import math
from collections.abc import Iterable, Sequence

from jaxinfer.engine.jobs import Event
from jaxinfer.engine.runner import Token
from jaxinfer.errors import EngineError
from jaxinfer.outputs import Completion, Delta, FinishReason, Logprob, Usage
from jaxinfer.service.requests import Request
from jaxinfer.text.stops import StopFilter
from jaxinfer.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI's API uses this in its place.


class Reply:
    """One choice in progress.

    Tokens are taken one at a time and those after a stop string are dropped, so the result does
    not depend on how they were grouped into events, or on how far the engine ran ahead.
    """

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.index = index
        self.job = request.jobs[index]
        self.finish_reason: FinishReason | None = None
        self._detokenizer = tokenizer and tokenizer.detokenizer(self.job.prompt, skip_special=True)
        self._stops = StopFilter(request.stops)
        self._count = 0
        self._cached_tokens = 0
        # Gained since the last delta:
        self._text = [request.echo]
        self._tokens: list[Token] = []
        self._prompt_scores: Sequence[Token] | None = None

    def add(self, event: Event) -> None:
        """Raises the event's error. Must not be called once `finish_reason` is set."""
        if event.error is not None:
            raise event.error
        if event.finish_reason == "cancelled":
            raise EngineError("the engine cancelled this request")
        self._cached_tokens = event.cached_tokens
        if event.prompt_logprobs is not None:
            self._prompt_scores = event.prompt_logprobs
        for token in event.tokens:
            self._add_token(token)
            if self._stops.stopped:
                self.finish_reason = "stop"
                return
        if event.finish_reason is not None:
            unfinished = self._detokenizer.flush() if self._detokenizer else ""
            self._text += [self._stops.flush(), unfinished]
            self.finish_reason = event.finish_reason

    def _add_token(self, token: Token) -> None:
        self._tokens.append(token)
        self._count += 1
        sampling = self.job.sampling
        if self._detokenizer and token.id not in sampling.stop_token_ids:
            piece = self._detokenizer.push(token.id)
            self._text.append(self._stops.push(piece, armed=self._count > sampling.min_tokens))

    def take_delta(self) -> Delta:
        """All that was added since the last call."""
        text, tokens, scores = "".join(self._text), self._tokens, self._prompt_scores
        self._text, self._tokens, self._prompt_scores = [], [], None
        return Delta(
            request_id=self.request.id,
            index=self.index,
            text=text,
            token_ids=[token.id for token in tokens],
            logprobs=None if self.job.sampling.logprobs is None else _logprobs(tokens),
            prompt_logprobs=None if scores is None else _logprobs(scores),
            finish_reason=self.finish_reason,
            usage=None if self.finish_reason is None else self._usage(),
        )

    def completion(self) -> Completion:
        """The whole of a finished choice, from which no delta was taken."""
        assert self.finish_reason is not None
        whole = self.take_delta()
        return Completion(
            text=whole.text,
            token_ids=whole.token_ids,
            logprobs=whole.logprobs,
            finish_reason=self.finish_reason,
            index=self.index,
            prompt_token_ids=list(self.job.prompt),
            prompt_logprobs=whole.prompt_logprobs,
            usage=self._usage(),
        )

    def _usage(self) -> Usage:
        return Usage(len(self.job.prompt), self._count, self._cached_tokens)


def _logprobs(tokens: Iterable[Token]) -> list[Logprob]:
    return [
        Logprob(
            token.id,
            None if token.logprob is None else _finite(token.logprob),
            tuple((other, _finite(logprob)) for other, logprob in token.top),
        )
        for token in tokens
    ]


def _finite(logprob: float) -> float:
    return max(float(logprob), LOWEST_LOGPROB) if math.isfinite(logprob) else LOWEST_LOGPROB
