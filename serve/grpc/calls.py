"""What the calls of every service share: the key check, parsing and status codes.

Work that grows with a request (parsing, checking, tokenising) runs in a thread, so that it holds up
no other stream. Handlers take raw bytes, since gRPC's own parsing runs on the event loop and
answers a malformed message with UNKNOWN and a traceback.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc.aio import ServicerContext

from jaxinfer.errors import EngineError, InternalError, QueueFullError, RequestError
from jaxinfer.service import Caller, Service
from serve import faults
from serve.access import Access

M = TypeVar("M", bound=Message)
T = TypeVar("T")
# Returns a unary call's response. A streaming method sends its own, and returns None. A hang-up or
# a deadline cancels it. As a generator, one suspended at a yield would keep generating.
Method = Callable[["Call"], Awaitable[Message | None]]

_NEED_NO_KEY = (
    "grpc.health.v1.Health/Check",
    "grpc.health.v1.Health/Watch",
    "vllm.grpc.engine.VllmEngine/HealthCheck",
)
# Details travel percent-encoded in metadata, and clients drop metadata over 8 KiB.
_MAX_DETAILS_LENGTH = 500
_CODES = {
    InternalError: grpc.StatusCode.INTERNAL,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineError: grpc.StatusCode.UNAVAILABLE,
}


@dataclass(frozen=True)
class Door:
    service: Service
    name: str  # What the model is served as.
    draining: Callable[[], bool]
    access: Access

    @property
    def ready(self) -> bool:
        return self.service.healthy and not self.draining()

    def refuse_if_draining(self) -> None:
        if self.draining():
            raise EngineError("the server is stopping")


class Refusal(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class _CallEnded(Exception):
    """A write may learn of the call's end before the cancellation arrives."""


class Call:
    """One call's messages, in and out."""

    def __init__(self, door: Door, context: ServicerContext, caller: Caller) -> None:
        self.caller = caller
        self._door = door
        self._context = context

    async def receive(self) -> bytes | None:
        """The next message, or None if the client has sent its last."""
        data = await self._context.read()
        return None if data is grpc.aio.EOF else data

    async def request(self) -> bytes:
        if (data := await self.receive()) is None:
            raise RequestError("the call has no request")
        return data

    async def off_loop(self, fn: Callable[[bytes], T]) -> T:
        """Reads the request, and passes it to `fn` on a worker thread."""
        return await self._door.service.off_loop(fn, await self.request(), caller=self.caller)

    async def send(self, response: Message) -> None:
        try:
            await self._context.write(response.SerializeToString())
        except grpc.aio.BaseError:
            raise _CallEnded from None

    async def idle_until(self, event: asyncio.Event) -> None:
        await event.wait()


def service_handler(door: Door, name: str, methods: Mapping[str, Method]) -> grpc.GenericRpcHandler:
    """On the wire every method is a stream both ways. So declared, each reads when it chooses."""
    handlers = {
        short: grpc.stream_stream_rpc_method_handler(
            partial(_handle, door, method, f"{name}/{short}" not in _NEED_NO_KEY)
        )
        for short, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


async def _handle(
    door: Door, method: Method, needs_key: bool, _: object, context: ServicerContext
) -> None:
    try:
        call = Call(door, context, _admit(door.access, context, needs_key))
        with contextlib.suppress(_CallEnded):
            if (response := await method(call)) is not None:
                await call.send(response)
        return
    except Exception as error:
        code, details = _status(error)
    await context.abort(code, details[:_MAX_DETAILS_LENGTH])


def _admit(access: Access, context: ServicerContext, needs_key: bool) -> Caller:
    metadata = dict(context.invocation_metadata() or ())
    # A browser can reach a port that speaks TLS.
    if refusal := access.origins.origin_refusal(metadata.get("origin"), None, False):
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, refusal)
    key = access.identify(metadata)
    if needs_key and access.api_keys and key is None:
        details = "send this server's API key as `authorization: Bearer KEY`"
        raise Refusal(grpc.StatusCode.UNAUTHENTICATED, details)
    return Caller(key, _peer(context)[0])


def _peer(context: ServicerContext) -> tuple[str, int]:
    """gRPC writes it as ipv4:127.0.0.1:4000 or ipv6:%5B::1%5D:4000."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port or 0)


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, Refusal):
        return error.code, str(error)
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return code, str(error)
    return grpc.StatusCode.INTERNAL, faults.report(error)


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
