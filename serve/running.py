"""A server's life: both ports on one loop, a drain at a signal, and an exit that cannot hang."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import OptionError
from jaxinfer.service import Service
from serve.access import Access
from serve.addresses import check_address, is_loopback
from serve.origins import ANY

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05
_FLUSH_SECONDS = 3.0  # After the drain, for each port to send what it holds.
_CLOSE_SECONDS = 10.0


@dataclass(frozen=True)
class Listening:
    host: str
    grpc_port: int | None  # None is off, and 0 picks a free one.
    http_port: int | None
    access: Access
    names: Sequence[str]
    drain_seconds: float

    def check(self) -> None:
        """Raises what would stop the server once its model has loaded."""
        ports = [port for port in (self.grpc_port, self.http_port) if port is not None]
        if not ports:
            raise OptionError("--no-grpc and --no-http leave nothing to serve")
        if self.grpc_port and self.grpc_port == self.http_port:
            raise OptionError(f"--grpc-port and --http-port are both {self.grpc_port}")
        if not all(self.names):
            raise OptionError("--served-model-name must not be empty")
        self.access.check()
        for port in ports:
            check_address(self.host, port)
        if not self.access.api_keys and not is_loopback(self.host):
            logger.warning("Anyone who can reach %s may use the model; set --api-key", self.host)
        if not self.access.api_keys and ANY in self.access.origins.allowed_origins:
            logger.warning("Any web page may use the model; list origins, or set --api-key")


async def serve_until_stopped(
    service: Service, where: Listening, announce: Callable[[str], None]
) -> None:
    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        doors = _doors(service, where, stop.is_set)
        addresses = {name: await stack.enter_async_context(door) for name, door in doors.items()}
        for name, address in addresses.items():
            announce(f"{name} listening on {address}")
        await stop.wait()
        # A second signal ends the process without waiting for requests in progress.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        await _drain(service, where.drain_seconds)


def close_or_exit(service: Service) -> None:
    """A thread that waits for a dead device cannot be stopped, nor can Python exit around it."""
    closing = threading.Thread(target=service.close, daemon=True)
    closing.start()
    closing.join(_CLOSE_SECONDS)
    if closing.is_alive():
        logger.error("The device has not answered for %g s; exiting without it", _CLOSE_SECONDS)
        os._exit(1)


def _doors(
    service: Service, where: Listening, draining: Callable[[], bool]
) -> dict[str, contextlib.AbstractAsyncContextManager[str]]:
    """Imported here, so that the other commands, and each port, run without the rest."""
    doors: dict[str, contextlib.AbstractAsyncContextManager[str]] = {}
    shared: dict[str, Any] = {
        "access": where.access,
        "names": where.names,
        "grace": _FLUSH_SECONDS,
        "draining": draining,
    }
    if where.grpc_port is not None:
        from serve.grpc.server import serving as serving_grpc

        doors["gRPC"] = serving_grpc(service, where.host, where.grpc_port, **shared)
    if where.http_port is not None:
        from serve.http.server import serving as serving_http
        from serve.metrics import Metrics

        metrics = Metrics(service, *where.names[:1])
        doors["HTTP"] = serving_http(
            service, where.host, where.http_port, metrics=metrics, **shared
        )
    return doors


async def _drain(service: Service, seconds: float) -> None:
    """The ports stay open meanwhile, so that health checks are answered."""
    try:
        async with asyncio.timeout(seconds):
            idle_looks = 0
            while idle_looks < 2:  # A request is briefly unseen between its preparation and start.
                await asyncio.sleep(_POLL_SECONDS)
                idle_looks = 0 if service.busy else idle_looks + 1
    except TimeoutError:
        if service.busy:
            logger.warning("Ending the requests that outlasted a drain of %g s", seconds)
        service.abandon("the server stopped before this request finished")
