"""Clients of a jaxinfer server, blocking and asyncio. Neither imports JAX.

    with Client("127.0.0.1:50051") as client:
        for delta in client.generate("Once upon a time", SamplingParams(max_tokens=32)):
            print(delta.text, end="")

An address is HOST:PORT, or grpcs://HOST:PORT for TLS. `ca_cert` is a PEM file to trust in place of
gRPC's roots, and also turns TLS on. `api_key` defaults to the variable JAXINFER_API_KEY.

A request that the server refuses raises `RequestError`, as it would in process. Every other failed
call raises `ServerError`. Timeouts are in seconds and cover the whole call.
"""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Self

import grpc

from jaxinfer.errors import JaxinferError, RequestError
from jaxinfer.outputs import Delta
from jaxinfer.params import SamplingParams
from jaxinfer.text.chat.tools import Tools
from serve.grpc import client_requests, convert
from serve.grpc import inference_pb2 as pb
from serve.grpc.channels import StrPath, key_metadata, open_channel
from serve.grpc.conversations import Messages
from serve.grpc.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "ServerError", "Tools"]


class ServerError(JaxinferError):
    """A call failed, and not through a fault in the request. `code` is its `grpc.StatusCode`."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A connection that any number of threads may share."""

    def __init__(
        self, address: str, *, api_key: str | None = None, ca_cert: StrPath | None = None
    ) -> None:
        self._address = address
        self._key = key_metadata(api_key)
        self._channel = open_channel(grpc, address, ca_cert)
        self._stub = InferenceStub(self._channel)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        params: SamplingParams | None = None,
        *,
        token_ids: Sequence[int] | None = None,
        messages: Messages | None = None,
        tools: Tools | None = None,
        continue_final_message: bool = False,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Generator[Delta, None, None]:
        """Streams the reply to one of `prompt` (text or ids), `token_ids` and `messages`.

        The call starts with the iteration. Closing the generator cancels it.
        """
        request = client_requests.generate_request(
            prompt, token_ids, request_id, continue_final_message
        )
        client_requests.add_conversation(request, messages, params, tools)
        call = self._stub.Generate(request, timeout=timeout, metadata=self._key)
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
        params: SamplingParams | None = None,
        tools: Tools | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The ids that `generate` would feed the model for `prompt` or `messages`."""
        request = client_requests.tokenize_request(prompt)
        client_requests.add_conversation(request, messages, params, tools)
        with _call_errors(self._address):
            return list(self._stub.Tokenize(request, timeout=timeout, metadata=self._key).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = client_requests.detokenize_request(token_ids)
        with _call_errors(self._address):
            return self._stub.Detokenize(request, timeout=timeout, metadata=self._key).text

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with _call_errors(self._address):
            return self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), timeout=timeout, metadata=self._key
            )

    def close(self) -> None:
        """Cancels every call in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self, address: str, *, api_key: str | None = None, ca_cert: StrPath | None = None
    ) -> None:
        self._address = address
        self._key = key_metadata(api_key)
        self._channel = open_channel(grpc.aio, address, ca_cert)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        params: SamplingParams | None = None,
        *,
        token_ids: Sequence[int] | None = None,
        messages: Messages | None = None,
        tools: Tools | None = None,
        continue_final_message: bool = False,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """As `Client.generate`. Cancelling the task that reads it also cancels the call."""
        request = client_requests.generate_request(
            prompt, token_ids, request_id, continue_final_message
        )
        client_requests.add_conversation(request, messages, params, tools)
        call = self._stub.Generate(request, timeout=timeout, metadata=self._key)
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
        params: SamplingParams | None = None,
        tools: Tools | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        request = client_requests.tokenize_request(prompt)
        client_requests.add_conversation(request, messages, params, tools)
        with _call_errors(self._address):
            return list(
                (await self._stub.Tokenize(request, timeout=timeout, metadata=self._key)).token_ids
            )

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        request = client_requests.detokenize_request(token_ids)
        with _call_errors(self._address):
            return (await self._stub.Detokenize(request, timeout=timeout, metadata=self._key)).text

    async def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with _call_errors(self._address):
            return await self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), timeout=timeout, metadata=self._key
            )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@contextlib.contextmanager
def _call_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details()
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            raise RequestError(details) from None
        raise ServerError(f"the call to {address} failed ({code.name}): {details}", code) from None
