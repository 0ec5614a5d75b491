"""What the calls of both protocols share: parsing, threads and status codes.

Work that grows with a request (parsing, checking, tokenising) runs in a thread, so that it holds up
no other stream. Handlers take raw bytes, since gRPC's own parsing runs on the event loop and
answers a malformed message with UNKNOWN and a traceback.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext

from jaxinfer.errors import EngineError, InternalError, QueueFullError, RequestError
from jaxinfer.service import Service
from serve import faults

M = TypeVar("M", bound=Message)
Send = Callable[[Message], Awaitable[None]]

# Details travel percent-encoded in metadata, and clients drop metadata over 8 KiB.
_MAX_DETAILS_LENGTH = 500
_CODES = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineError: grpc.StatusCode.UNAVAILABLE,
    InternalError: grpc.StatusCode.INTERNAL,
}


@dataclass(frozen=True)
class Door:
    service: Service
    name: str  # What the model is served as.
    draining: Callable[[], bool]

    @property
    def ready(self) -> bool:
        return self.service.healthy and not self.draining()

    def refuse_if_draining(self) -> None:
        if self.draining():
            raise EngineError("the server is stopping")


class _CallEnded(Exception):
    """A write may learn of the call's end before the cancellation arrives."""


def unary(answer: Callable[[bytes], Awaitable[Message]]) -> grpc.RpcMethodHandler:
    async def handle(data: bytes, context: ServicerContext) -> bytes:
        async with _status_codes(context):
            return (await answer(data)).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def streaming(answer: Callable[[bytes, Send], Awaitable[None]]) -> grpc.RpcMethodHandler:
    """A hang-up or a deadline cancels `answer`.

    Were it a generator, one suspended at a yield would go on generating until it was collected.
    """

    async def handle(data: bytes, context: ServicerContext) -> None:
        async def send(response: Message) -> None:
            try:
                await context.write(response.SerializeToString())
            except grpc.aio.BaseError:
                raise _CallEnded from None

        async with _status_codes(context):
            with contextlib.suppress(_CallEnded):
                await answer(data, send)

    return grpc.unary_stream_rpc_method_handler(handle)


def refusing(code: grpc.StatusCode, details: str) -> grpc.RpcMethodHandler:
    """Fits any method, and reads no request."""

    async def refuse(_: object, context: ServicerContext) -> None:
        await context.abort(code, details)

    return grpc.stream_stream_rpc_method_handler(refuse)


def parse(kind: type[M], data: bytes) -> M:
    try:
        request = kind.FromString(data)
    except DecodeError as error:
        raise RequestError(f"the request is malformed: {error}") from None
    refuse_unknown_fields(request)
    return request


def refuse_unknown_fields(*messages: Message) -> None:
    """A newer client's setting must not be dropped in silence."""
    for message in messages:
        if unknown := UnknownFieldSet(message):
            number, name = unknown[0].field_number, message.DESCRIPTOR.name
            raise RequestError(f"this server does not know field {number} of {name}")


@contextlib.asynccontextmanager
async def _status_codes(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        await context.abort(code, str(error)[:_MAX_DETAILS_LENGTH])
    except Exception as error:
        await context.abort(grpc.StatusCode.INTERNAL, faults.report(error))
