"""The log-probability of a text, alone or after a context."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.outputs import Completion, Score
from jaxinfer.service.prepare.requests import Request, RequestBuilder, TextOrIds
from jaxinfer.text.tokenizers.tokenizer import Tokenizer


class Scoring(NamedTuple):
    request: Request
    first: int  # The first token that counts.


def prepare_scoring(builder: RequestBuilder, text: TextOrIds, context: TextOrIds | None) -> Scoring:
    if context is None:
        ids, first = builder.ids_of(text), 1
        if len(ids) == 1:
            raise RequestError("nothing predicts a text's only token; give a context")
    elif isinstance(text, str) and isinstance(context, str):
        # Tokenised as one, since a token may span the seam. It then counts as the continuation's.
        builder.ids_of(text)
        before, ids = builder.ids_of(context), builder.ids_of(context + text)
        first = min(_shared(before, ids), len(ids) - 1)
        if not first:
            raise RequestError("the context and the text begin with one token; pass token ids")
    else:
        before = builder.ids_of(context)
        ids, first = before + builder.ids_of(text, bare=True), len(before)
    job = builder.reading_job(ids, prompt_logprobs=1)
    return Scoring(Request("score", (job,), stops=(), echo=""), first)


def read_score(scoring: Scoring, done: Completion, tokenizer: Tokenizer | None) -> Score:
    assert done.prompt_logprobs is not None
    scored = done.prompt_logprobs[scoring.first :]
    ids, logprobs = [one.token_id for one in scored], [one.logprob or 0.0 for one in scored]
    tokens = [""] * len(ids)
    if tokenizer is not None:
        decoder = tokenizer.detokenizer(done.prompt_token_ids[: scoring.first], skip_special=False)
        tokens = [decoder.push(token) for token in ids]
        tokens[-1] += decoder.flush()
    return Score(ids, tokens, logprobs, all(one.top[0][0] == one.token_id for one in scored))


def _shared(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))
