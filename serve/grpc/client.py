"""Clients of a jaxinfer server, blocking and asyncio. Neither imports JAX.

    with Client("127.0.0.1:50051") as client:
        for delta in client.generate("Once upon a time", SamplingParams(max_tokens=32)):
            print(delta.text, end="")

A request that the server refuses raises `RequestError`, as it would in process. Every other failed
call raises `ServerError`. Timeouts are in seconds and cover the whole call.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import grpc

from jaxinfer.checks import show
from jaxinfer.errors import JaxinferError, RequestError
from jaxinfer.outputs import Delta
from jaxinfer.params import SamplingParams
from serve.grpc import convert
from serve.grpc import inference_pb2 as pb
from serve.grpc.convert import Messages
from serve.grpc.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "ServerError"]

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A long prompt's logprobs pass the default 4 MiB.
    # Notices a server that has vanished, however long a call waits in its queue.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class ServerError(JaxinferError):
    """A call failed, and not through a fault in the request. `code` is its `grpc.StatusCode`."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A connection that any number of threads may share."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        params: SamplingParams | None = None,
        *,
        token_ids: Sequence[int] | None = None,
        messages: Messages | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Generator[Delta, None, None]:
        """Streams the reply to one of `prompt` (text or ids), `token_ids` and `messages`.

        The call starts with the iteration. Closing the generator cancels it.
        """
        request = _generate_request(prompt, params, token_ids, messages, request_id)
        call = self._stub.Generate(request, timeout=timeout)
        try:
            with _call_errors(self._address):
                yield from map(convert.delta_from_proto, call)
        finally:
            call.cancel()

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The ids that `generate` would feed the model for `prompt` or `messages`."""
        request = _tokenize_request(prompt, messages)
        with _call_errors(self._address):
            return list(self._stub.Tokenize(request, timeout=timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = _detokenize_request(token_ids)
        with _call_errors(self._address):
            return self._stub.Detokenize(request, timeout=timeout).text

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with _call_errors(self._address):
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout)

    def close(self) -> None:
        """Cancels every call in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        params: SamplingParams | None = None,
        *,
        token_ids: Sequence[int] | None = None,
        messages: Messages | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """As `Client.generate`. Cancelling the task that reads it also cancels the call."""
        request = _generate_request(prompt, params, token_ids, messages, request_id)
        call = self._stub.Generate(request, timeout=timeout)
        try:
            with _call_errors(self._address):
                async for response in call:
                    yield convert.delta_from_proto(response)
        finally:
            call.cancel()

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        request = _tokenize_request(prompt, messages)
        with _call_errors(self._address):
            return list((await self._stub.Tokenize(request, timeout=timeout)).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = _detokenize_request(token_ids)
        with _call_errors(self._address):
            return (await self._stub.Detokenize(request, timeout=timeout)).text

    async def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with _call_errors(self._address):
            return await self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _generate_request(
    prompt: str | Sequence[int] | None,
    params: SamplingParams | None,
    token_ids: Sequence[int] | None,
    messages: Messages | None,
    request_id: str | None,
) -> pb.GenerateRequest:
    if params is not None and not isinstance(params, SamplingParams):
        raise RequestError(f"params must be a SamplingParams, not {show(params)}")
    if prompt is not None and not isinstance(prompt, str):
        if token_ids is not None:
            raise RequestError("a request needs exactly one of prompt, token_ids and messages")
        prompt, token_ids = None, _prompt_ids(prompt)
    return convert.encode(
        pb.GenerateRequest,
        prompt=prompt,
        token_ids=token_ids,
        messages=convert.messages_to_proto(messages),
        sampling=convert.params_to_proto(params or SamplingParams()),
        request_id=request_id,
    )


def _prompt_ids(prompt: Any) -> Sequence[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, Sequence) and not isinstance(ids, bytes | bytearray):
        if all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids):
            return ids
        if isinstance(ids[0], Mapping):
            raise RequestError("a prompt is text or token ids; give a conversation as messages=")
    raise RequestError(f"a prompt must be text or a list of token ids, not {show(prompt)}")


def _tokenize_request(prompt: str | None, messages: Messages | None) -> pb.TokenizeRequest:
    if prompt is not None and not isinstance(prompt, str):
        raise RequestError(f"prompt must be a string, not {show(prompt)}")
    turns = convert.messages_to_proto(messages)
    return convert.encode(pb.TokenizeRequest, prompt=prompt, messages=turns)


def _detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    return convert.encode(pb.DetokenizeRequest, token_ids=token_ids)


@contextlib.contextmanager
def _call_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            raise RequestError(details) from None
        raise ServerError(f"the call to {address} failed ({code.name}): {details}", code) from None
