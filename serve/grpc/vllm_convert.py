"""Between jaxinfer's types and the Generate messages of vLLM's gRPC protocol."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from jaxinfer.errors import RequestError
from jaxinfer.outputs import Delta, Logprob
from jaxinfer.params import SamplingParams
from jaxinfer.service import Caller, Request, Service
from serve.grpc.parsing import parse, refuse_unknown_fields

# Any other field that is set is refused, so one that a newer protocol adds is too.
_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
# These have no presence, so zero is a value. For the rest, zero or absence means unset.
_ALWAYS_SET = (
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "min_tokens",
    "skip_special_tokens",
    "ignore_eos",
    "include_stop_str_in_output",
)
_SAME_NAMES = {
    *_ALWAYS_SET,
    *("temperature", "top_p", "repetition_penalty", "seed", "logit_bias", "n"),
    *("max_tokens", "stop", "stop_token_ids", "logprobs", "prompt_logprobs"),
    *("json_schema", "regex", "grammar"),
}
# No text is sent, and a constraint on token ids always starts at the first token.
_WITHOUT_EFFECT = {"spaces_between_special_tokens", "grammar_from_first_token"}


def prepare(service: Service, caller: Caller, data: bytes) -> tuple[Request, bool]:
    """The request, and whether it is to be streamed."""
    message = parse(pb.GenerateRequest, data)
    refuse_unknown_fields(message.sampling_params, message.tokenized)
    for field, value in message.ListFields():
        if field.name not in _REQUEST_FIELDS and (field.name, value) != ("data_parallel_rank", 0):
            raise RequestError(f"{field.name} is not supported")
    if message.WhichOneof("input") is None:
        raise RequestError("a request needs tokenized or text")
    request = service.prepare(
        prompt=message.text if message.HasField("text") else None,
        token_ids=list(message.tokenized.input_ids) if message.HasField("tokenized") else None,
        params=_params(message.sampling_params),
        request_id=message.request_id or None,
        caller=caller,
        defer_grammar=True,
    )
    return request, message.stream


def _params(message: Any) -> SamplingParams:
    values: dict[str, Any] = {"n": 1, "echo": False}
    values |= {name: getattr(message, name) for name in _ALWAYS_SET}
    for field, value in message.ListFields():
        if field.name in _SAME_NAMES:
            # The shortest decimal, so that a float32 0.7 is the 0.7 of the other APIs.
            values[field.name] = float(str(np.float32(value))) if type(value) is float else value
        elif field.name == "json_object":
            values["json_schema"] = {"type": "object"} if value else None
        elif field.name == "choice":
            values["grammar"] = _one_of(value.choices)
        elif field.name not in _WITHOUT_EFFECT:
            raise RequestError(f"{field.name} is not supported")
    return SamplingParams(**values)


def _one_of(choices: Sequence[str]) -> str:
    if not choices:
        raise RequestError("choice needs at least one string")
    return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)


class Choice:
    """One choice's responses. A stream's `complete` leaves out what its chunks have carried."""

    def __init__(self, request: Request, index: int, stream: bool) -> None:
        self._complete_sent = False
        self._stream = stream
        self._common = {"index": index, "prompt_tokens": len(request.prompt_token_ids)}
        self._complete = pb.GenerateComplete(finish_reason="abort", **self._common)

    def add(self, delta: Delta) -> list[Any]:
        responses, complete = [], self._complete
        complete.completion_tokens += len(delta.token_ids)
        complete.cached_tokens = delta.usage.cached_tokens if delta.usage else 0
        if self._stream:
            chunk = pb.GenerateStreamChunk(
                token_ids=delta.token_ids,
                completion_tokens=len(delta.token_ids),
                cached_tokens=complete.cached_tokens,
                **self._common,
            )
            _add_logprobs(chunk, delta)
            responses.append(pb.GenerateResponse(chunk=chunk))
        else:
            complete.output_ids.extend(delta.token_ids)
            _add_logprobs(complete, delta)
        if isinstance(delta.stopped_by, str):
            complete.matched_stop_str = delta.stopped_by
        elif delta.stopped_by is not None:
            complete.matched_token_id = delta.stopped_by
        if delta.finish_reason:
            complete.finish_reason = delta.finish_reason
            responses += self.end() if self._stream else []
        return responses

    def end(self) -> list[Any]:
        """Its `complete`, unless that has been sent. One that has not finished was aborted."""
        sent, self._complete_sent = self._complete_sent, True
        return [] if sent else [pb.GenerateResponse(complete=self._complete)]


def _add_logprobs(message: Any, delta: Delta) -> None:
    for entry in delta.logprobs or ():
        message.output_logprobs.token_logprobs.append(entry.logprob)
    for entry in delta.prompt_logprobs or ():
        message.input_logprobs.token_logprobs.add(value=entry.logprob)
    _add_alternatives(message.output_logprobs, delta.logprobs)
    _add_alternatives(message.input_logprobs, delta.prompt_logprobs)


def _add_alternatives(message: Any, entries: Sequence[Logprob] | None) -> None:
    if not entries:
        return
    message.token_ids.extend(entry.token_id for entry in entries)
    if any(entry.top for entry in entries):
        for entry in entries:
            message.top_logprobs.add(
                token_ids=[token for token, _ in entry.top],
                values=[value for _, value in entry.top],
            )
