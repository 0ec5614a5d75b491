"""Runs the gRPC services, with health and reflection, from binding a port to a clean stop."""

import asyncio
import contextlib
import importlib.util
from collections.abc import AsyncIterator, Callable, Sequence

import grpc

from jaxinfer.errors import OptionError
from jaxinfer.service import Service
from serve.access import Access
from serve.addresses import check_address, join
from serve.grpc.calls import Frontend, service_handler
from serve.grpc.servicer import SERVICE_NAME, inference_methods
from serve.grpc.standard import HEALTH_NAME, REFLECTION_NAME, Health, reflection_methods

# With its pictures and clips. gRPC may hold this much for each of the messages that are being read.
MAX_MESSAGE_BYTES = 64 * 2**20
STOP_GRACE_SECONDS = 5.0
_HEALTH_POLL_SECONDS = 0.1
_UNWIND_SECONDS = 2.0

_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise a second server silently takes half of the connections.
    # Probing widens every stream's window, so that a request could arrive before its turn.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server_handshake_timeout_ms", 30_000),
    # By default, a client that pings while its call is queued or prefilling is disconnected.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds clients that vanished without closing their connection, so that their work stops.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@contextlib.asynccontextmanager
async def serving(
    service: Service,
    host: str,
    port: int,
    *,
    access: Access | None = None,
    names: Sequence[str] = (),
    grace: float = STOP_GRACE_SECONDS,
    draining: Callable[[], bool] = lambda: False,
) -> AsyncIterator[str]:
    """Serves for the length of the block, and yields the address. Port 0 picks a free port.

    The model is served under the first of `names`. Once `draining()`, health is red and Generate
    is refused. On exit all new calls are refused, and those in progress get `grace` seconds to
    finish. The service stays open.
    """
    check_address(host, port)
    access = access or Access()
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    port = _listen(server, host, port, access)
    frontend = Frontend(service, names[0] if names else service.name, draining, access, port)
    health = _add_services(server, frontend)
    earlier = asyncio.all_tasks()
    await server.start()
    watcher = asyncio.create_task(_report_failure(frontend, health))
    try:
        yield join(host, port)
    finally:
        watcher.cancel()
        health.stopped.set()
        await server.stop(grace)
        # `stop` returns before the calls that it cancelled have unwound. If the loop closed now, it
        # would cancel gRPC's own tasks for them, and gRPC would log a traceback for each.
        if unwinding := asyncio.all_tasks() - earlier - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)


def _add_services(server: grpc.aio.Server, frontend: Frontend) -> Health:
    services = {SERVICE_NAME: inference_methods(frontend)}
    if importlib.util.find_spec("smg_grpc_proto"):
        from serve.grpc import vllm_servicer

        services[vllm_servicer.SERVICE_NAME] = vllm_servicer.vllm_methods(frontend)
    health = Health(services)
    services[HEALTH_NAME] = {"Check": health.check, "Watch": health.watch}
    services[REFLECTION_NAME] = reflection_methods([*services, REFLECTION_NAME])
    server.add_generic_rpc_handlers([service_handler(frontend, *each) for each in services.items()])
    return health


def _listen(server: grpc.aio.Server, host: str, port: int, access: Access) -> int:
    address = join(host, port)
    try:
        if access.tls_cert is None or access.tls_key is None:
            return server.add_insecure_port(address)
        pair = (access.tls_key.read_bytes(), access.tls_cert.read_bytes())
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise OptionError(f"cannot listen on {address}") from None


async def _report_failure(frontend: Frontend, health: Health) -> None:
    while frontend.ready:
        await asyncio.sleep(_HEALTH_POLL_SECONDS)
    health.stopped.set()
