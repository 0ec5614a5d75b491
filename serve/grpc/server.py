"""Runs the Inference service, with health and reflection, from binding a port to a clean stop."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxinfer.errors import OptionError
from jaxinfer.service import Service
from serve.grpc.servicer import SERVICE_NAME, inference_handler

MAX_REQUEST_BYTES = 16 * 2**20
STOP_GRACE_SECONDS = 5.0
_HEALTH_POLL_SECONDS = 0.2
_UNWIND_SECONDS = 2.0

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server silently takes half of the connections.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # By default, a client that pings while its call is queued or prefilling is disconnected.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds clients that vanished without closing their connection, so that their work stops.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def check_address(host: str, port: int) -> None:
    """Raises now, with the reason, if the server could not listen once its model has loaded."""
    try:
        missing: list[OSError] = []
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        for family, *_, address in addresses:
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                # "localhost" may name ::1 on a machine that has no IPv6.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                missing.append(error)
        if len(missing) == len(addresses):
            raise missing[0]
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OptionError(f"cannot listen on {_join(host, port)}: {reason}") from None


@contextlib.asynccontextmanager
async def serving(
    service: Service, host: str, port: int, *, grace: float = STOP_GRACE_SECONDS
) -> AsyncIterator[str]:
    """Serves for the length of the block, and yields the address. Port 0 picks a free port.

    On exit new calls are refused, and those in progress get `grace` seconds to finish. The service
    stays open.
    """
    check_address(host, port)
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    status = health.aio.HealthServicer()
    server.add_generic_rpc_handlers([inference_handler(service)])
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        port = server.add_insecure_port(_join(host, port))
    except RuntimeError:
        raise OptionError(f"cannot listen on {_join(host, port)}") from None

    await status.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    earlier = asyncio.all_tasks()
    await server.start()
    watcher = asyncio.create_task(_report_failure(service, status))
    try:
        yield _join(host, port)
    finally:
        watcher.cancel()
        await status.enter_graceful_shutdown()
        await server.stop(grace)
        # `stop` returns before the calls that it cancelled have unwound. If the loop closed now, it
        # would cancel gRPC's own tasks for them, and gRPC would log a traceback for each.
        if unwinding := asyncio.all_tasks() - earlier - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)


async def _report_failure(service: Service, status: health.aio.HealthServicer) -> None:
    while service.healthy:
        await asyncio.sleep(_HEALTH_POLL_SECONDS)
    await status.enter_graceful_shutdown()


def _join(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
