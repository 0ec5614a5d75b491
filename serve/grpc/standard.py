"""gRPC's standard health and reflection services, under the same limits as every other call."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from jaxinfer.checks import show
from jaxinfer.errors import RequestError
from serve.grpc.calls import Call, Method, Refusal
from serve.grpc.parsing import parse

HEALTH_NAME = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
REFLECTION_NAME = reflection.SERVICE_NAME

_MAX_REQUEST_BYTES = 4096  # These requests hold a name or two, and are parsed on the event loop.
_Response = health_pb2.HealthCheckResponse


class Health:
    """grpc_health's servicer writes to a watcher under a lock, so one that does not read would
    keep the status from ever changing.
    """

    def __init__(self, services: Iterable[str]) -> None:
        self.stopped = asyncio.Event()
        self._names = {"", *services}

    async def check(self, call: Call) -> Any:
        name = _parse_small(health_pb2.HealthCheckRequest, await call.request()).service
        if name not in self._names:
            raise Refusal(grpc.StatusCode.NOT_FOUND, f"there is no service {show(name)}")
        return _Response(status="NOT_SERVING" if self.stopped.is_set() else "SERVING")

    async def watch(self, call: Call) -> None:
        name = _parse_small(health_pb2.HealthCheckRequest, await call.request()).service
        if name not in self._names:
            await call.send(_Response(status="SERVICE_UNKNOWN"))
        else:
            if not self.stopped.is_set():
                await call.send(_Response(status="SERVING"))
                await call.idle_until(self.stopped)
            await call.send(_Response(status="NOT_SERVING"))
        await call.idle_until(asyncio.Event())  # The protocol leaves it to the client to hang up.


def reflection_methods(services: Sequence[str]) -> dict[str, Method]:
    servicer = reflection.aio.ReflectionServicer(services)

    async def requests(call: Call) -> AsyncIterator[Any]:
        while (data := await call.receive()) is not None:
            yield _parse_small(reflection_pb2.ServerReflectionRequest, data)

    async def answer(call: Call) -> None:
        async for response in servicer.ServerReflectionInfo(requests(call), None):
            await call.send(response)

    return {"ServerReflectionInfo": answer}


def _parse_small(kind: Any, data: bytes) -> Any:
    if len(data) > _MAX_REQUEST_BYTES:
        raise RequestError(f"the request has {len(data)} bytes; the limit is {_MAX_REQUEST_BYTES}")
    return parse(kind, data)
