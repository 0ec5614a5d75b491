"""What the calls of every service share: the key check, reads, writes and status codes.

Work that grows with a request (parsing, checking, tokenising) runs in a thread, so that it holds up
no other stream. Handlers take raw bytes, since gRPC's own parsing runs on the event loop and
answers a malformed message with UNKNOWN and a traceback.
"""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import Message
from grpc.aio import ServicerContext

from jaxinfer.errors import EngineError, RequestError, forget
from jaxinfer.media import limits
from jaxinfer.outputs import Delta
from jaxinfer.service import Caller, Request, Service
from serve import slow_clients
from serve.access import Access
from serve.access_log import AccessRecord
from serve.api.errors import as_api_error
from serve.grpc.parsing import MAX_REQUEST_BYTES, chunk_data
from serve.grpc.peers import address_of, disconnect
from serve.grpc.uploads import Upload, Uploads
from serve.slow_clients import Backlog, Wait, Waits, unread_replies

T = TypeVar("T")
# Returns a unary call's response. A streaming method sends its own, and returns None. A hang-up or
# a deadline cancels it. As a generator, one suspended at a yield would keep generating.
Method = Callable[["Call"], Awaitable[Message | None]]

_HEALTH_CHECKS = (  # They need no key, and are logged only if they fail.
    "grpc.health.v1.Health/Check",
    "grpc.health.v1.Health/Watch",
    "vllm.grpc.engine.VllmEngine/HealthCheck",
)
# Details travel percent-encoded in metadata, and clients drop metadata over 8 KiB.
_MAX_DETAILS_LENGTH = 500
# For each HTTP status that the library's errors are given.
_CODES = {
    500: grpc.StatusCode.INTERNAL,
    400: grpc.StatusCode.INVALID_ARGUMENT,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


@dataclass(frozen=True)
class Frontend:
    """A service as one gRPC port presents it, with the limits that the port's calls share."""

    service: Service
    name: str  # What the model is served as.
    draining: Callable[[], bool]
    access: Access
    port: int
    uploads: Uploads = field(default_factory=Uploads)
    unread: Waits = field(default_factory=unread_replies)
    undelivered: Waits = field(default_factory=lambda: Waits(slow_clients.MAX_UNREAD_BYTES))
    idle: Waits = field(default_factory=Waits)
    # The requests of which some chunks have arrived.
    chunks: Waits = field(default_factory=slow_clients.unfinished_uploads)

    @property
    def ready(self) -> bool:
        return self.service.healthy and not self.draining()

    def refuse_if_draining(self) -> None:
        if self.draining():
            raise EngineError("the server is stopping")


class Refusal(Exception):
    """Ends a call with this status. gRPC still holds `unsent` bytes of the call's last message."""

    def __init__(self, code: grpc.StatusCode, details: str, unsent: int = 0) -> None:
        super().__init__(details)
        self.code = code
        self.unsent = unsent


class _CallEnded(Exception):
    """A write may learn of the call's end before the cancellation arrives."""


class Call:
    """One call's messages, in and out. If the client is too slow with either, it is dropped."""

    def __init__(
        self, frontend: Frontend, context: ServicerContext, caller: Caller, record: AccessRecord
    ) -> None:
        self.caller = caller
        self._record = record
        self.backlog = Backlog()
        self._frontend = frontend
        self._context = context
        self._request_bytes = 0
        self._timeout = asyncio.timeout(None)  # Dropping the call makes it expire.
        self._dropped: Refusal | None = None
        self._headers_sent = False

    async def run(self, method: Method) -> None:
        try:
            async with self._timeout:
                if (response := await method(self)) is not None:
                    await self.send(response)
            self._record.status = grpc.StatusCode.OK.name
        except _CallEnded:
            pass
        except TimeoutError as error:
            raise self._dropped or error from None

    async def receive(self) -> bytes | None:
        """The next message, or None if the client has sent its last."""
        drop = partial(self._drop, "the request arrived too slowly")
        peer = self._context.peer()
        async with self._frontend.uploads.turn(Upload(self.caller, drop, connection=peer)):
            # gRPC fills in a read's result even after its cancellation, so the read must live on.
            reading = asyncio.ensure_future(self._context.read())
            reading.add_done_callback(lambda read: read.cancelled() or read.exception())  # No log.
            data = await asyncio.shield(reading)
        return None if data is grpc.aio.EOF else data

    async def request(self) -> bytes:
        if (data := await self.receive()) is None:
            raise RequestError("the call has no request")
        self._request_bytes = min(len(data), MAX_REQUEST_BYTES)  # The service counts any files.
        return data

    async def chunked_request(self) -> bytes:
        """One that arrives as a stream of `Chunk`."""
        most = MAX_REQUEST_BYTES + limits.MAX_TOTAL_BYTES
        data, began = io.BytesIO(), time.monotonic()
        drop = partial(self._drop, "the request arrived too slowly")
        wait = self._frontend.chunks.add(Wait(self.caller, drop, data.tell))
        try:
            while (message := await self.receive()) is not None:
                data.write(chunk_data(message))
                if data.tell() > most:
                    details = f"the request is larger than the limit of {most} bytes"
                    raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
                if time.monotonic() - began > slow_clients.upload_seconds(data.tell()):
                    drop()
        finally:
            self._frontend.chunks.discard(wait)
        self._request_bytes = min(data.tell(), MAX_REQUEST_BYTES)
        return data.getvalue()

    async def off_loop(self, fn: Callable[[bytes], T]) -> T:
        """Reads the request, and passes it to `fn` on a worker thread."""
        return await self._frontend.service.off_loop(fn, await self.request(), caller=self.caller)

    def deltas(
        self, *requests: Request, whole: bool = False
    ) -> contextlib.aclosing[AsyncGenerator[Delta, None]]:
        self._record.id = requests[0].id
        self.backlog.add_requests(requests)
        held = self.backlog.size + self._request_bytes
        stream = self._frontend.service.astream(
            *requests,
            whole=whole,
            inbox=self.backlog.inbox,
            held_bytes=held,
            totals=self._record.totals,
        )
        return contextlib.aclosing(stream)

    async def send(self, response: Message) -> None:
        data = response.SerializeToString()
        drop = partial(self._drop, "the reply was read too slowly", len(data))
        # The message is held as an object, as bytes, and by gRPC.
        size = 3 * len(data)
        wait = self._frontend.unread.add(Wait(self.caller, drop, lambda: self.backlog.size + size))
        try:
            if not self._headers_sent:  # If they went with a dropped write, no status could follow.
                self._headers_sent = True
                await self._context.send_initial_metadata(())
            await self._context.write(data)
        except grpc.aio.BaseError:
            raise _CallEnded from None
        finally:
            self._frontend.unread.discard(wait)

    async def idle_until(self, event: asyncio.Event) -> None:
        drop = partial(self._drop, "too many calls are open and idle")
        wait = self._frontend.idle.add(Wait(self.caller, drop))
        try:
            await event.wait()
        finally:
            self._frontend.idle.discard(wait)

    def _drop(self, reason: str, unsent: int = 0) -> None:
        if self._dropped is None:
            self._dropped = Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, reason, unsent)
            with contextlib.suppress(RuntimeError):  # The call has already ended.
                self._timeout.reschedule(asyncio.get_running_loop().time())


def service_handler(
    frontend: Frontend, name: str, methods: Mapping[str, Method]
) -> grpc.GenericRpcHandler:
    """On the wire every method is a stream both ways. So declared, each reads when it chooses."""
    handlers = {
        short: grpc.stream_stream_rpc_method_handler(
            partial(_handle, frontend, method, f"{name}/{short}")
        )
        for short, method in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


async def _handle(
    frontend: Frontend, method: Method, name: str, _: object, context: ServicerContext
) -> None:
    metadata, is_probe = dict(context.invocation_metadata() or ()), name in _HEALTH_CHECKS
    address, given_id = address_of(context.peer())[0], metadata.get("x-request-id")
    record = AccessRecord(f"/{name}", address, client_request_id=given_id, status="CANCELLED")
    try:
        caller = Caller(_admit(frontend.access, metadata, needs_key=not is_probe), address)
        return await Call(frontend, context, caller, record).run(method)
    except Exception as error:
        code, details, unsent = _status(error)
        record.status = code.name
        forget(error)
    finally:
        if not (is_probe and record.status in ("OK", "CANCELLED")):
            record.log()
    wait = None
    if unsent:  # The status waits behind that message, until the client reads or disconnects.
        hang_up = partial(disconnect, context.peer(), frontend.port)
        wait = frontend.undelivered.add(Wait(caller, hang_up, lambda: unsent))
    try:
        with contextlib.suppress(grpc.aio.InternalError):  # The client has left.
            await context.abort(code, details[:_MAX_DETAILS_LENGTH])
    finally:
        frontend.undelivered.discard(wait)


def _admit(access: Access, metadata: Mapping[str, str], needs_key: bool) -> str | None:
    """The call's API key."""
    # A browser can reach a port that speaks TLS.
    if refusal := access.origins.origin_refusal(metadata.get("origin"), None, False):
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, refusal)
    key = access.identify(metadata)
    if needs_key and access.api_keys and key is None:
        details = "send this server's API key as `authorization: Bearer KEY`"
        raise Refusal(grpc.StatusCode.UNAUTHENTICATED, details)
    return key


def _status(error: Exception) -> tuple[grpc.StatusCode, str, int]:
    if isinstance(error, Refusal):
        return error.code, str(error), error.unsent
    failure = as_api_error(error)
    return _CODES[failure.status], str(failure), 0
