"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.outputs import Delta
from jaxinfer.params import SamplingParams
from jaxinfer.service import Request, Service
from serve.http import settings
from serve.http.chunks import Chunks, Delivery
from serve.http.door import Answer, Door
from serve.http.fields import Fields
from serve.http.logprobs import Speller, width
from serve.http.tokens import bare_ids

MAX_CHOICES = 1024  # The number of prompts, times n.


def translate(door: Door, body: Fields) -> Answer:
    model, delivery, speller = door.model(body), Delivery(body), Speller(door.service, body)
    params = SamplingParams(
        **settings.sampling(body),
        **settings.constraint(body, body.child("response_format")),
        **{name: body.get(name) for name in ("max_tokens", "n", "echo", "logprobs")},
        prompt_logprobs=body.get("prompt_logprobs"),
    )
    prompts = _prompts(body, params.n or 1, _most_choices(door.service))
    body.choice("best_of", *dict.fromkeys((1, params.n or 1)))
    body.choice("suffix", "")
    adds_start = body.get("add_special_tokens", bool, True)
    body.finish()
    if not adds_start:
        context = door.service.info()["max_context"]
        prompts = [bare_ids(door.service, p, context) if isinstance(p, str) else p for p in prompts]
    requests = [_prepare(door, prompt, params, delivery.request_id) for prompt in prompts]
    head = {"id": f"cmpl-{requests[0].id}", "object": "text_completion", "model": model}
    return Chunks(requests, delivery, head, _Choices(requests, params, delivery, speller).write)


def _most_choices(service: Service) -> int:
    """More than the queue can ever hold is a bad request, since trying again would not help."""
    if service.max_queue is None:
        return MAX_CHOICES
    return min(MAX_CHOICES, service.slots + service.max_queue)


def _prompts(body: Fields, n: int, most: int) -> list[Any]:
    prompt = body.need("prompt", (str, list))
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if several and len(prompts) * n > most:
        problem = f"holds {len(prompts)} prompts, and n is {n}; the limit is {most} choices"
        body.refuse("prompt", problem)
    if not all(isinstance(each, str | list) for each in prompts):
        body.refuse("prompt", "must be a string, an array of token ids, or an array of either")
    return prompts


def _prepare(
    door: Door, prompt: str | list[int], params: SamplingParams, request_id: str | None
) -> Request:
    source: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "token_ids": prompt}
    return door.service.prepare(**source, params=params, request_id=request_id, caller=door.caller)


class _Choices:
    def __init__(
        self,
        requests: Sequence[Request],
        params: SamplingParams,
        delivery: Delivery,
        speller: Speller,
    ) -> None:
        self._requests = [request for request in requests for _ in request.jobs]
        self._params = params
        self._token_ids = delivery.token_ids
        self._speller = speller
        self._offsets: dict[int, int] = {}  # Of each begun choice's next token, in its text.

    def write(self, delta: Delta) -> dict[str, Any] | None:
        choice: dict[str, Any] = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        plain = len(choice)
        if delta.index not in self._offsets:
            choice |= self._begin(delta)
        if delta.logprobs is not None:
            choice["logprobs"] = self._logprobs(delta)
        if self._token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.finish_reason:
            choice["stop_reason"] = delta.stopped_by
        return choice if delta.text or choice["logprobs"] or len(choice) > plain else None

    def _begin(self, delta: Delta) -> dict[str, Any]:
        request = self._requests[delta.index]
        self._offsets[delta.index] = len(request.echo)
        fields: dict[str, Any] = {}
        if self._token_ids:
            fields["prompt_token_ids"] = list(request.prompt_token_ids)
        if self._params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._speller.prompt(delta.prompt_logprobs or ())
        return fields

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        entries, offsets = list(delta.logprobs or ()), []
        if self._params.echo and delta.prompt_logprobs:
            request = self._requests[delta.index]
            entries = delta.prompt_logprobs + entries
            offsets = self._speller.offsets_within(request.echo, request.prompt_token_ids)
        for token in delta.token_ids:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += width(self._speller.spelling(token))
        return self._speller.completion(entries, offsets)
