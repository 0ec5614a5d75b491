"""`jaxinfer serve`."""

import asyncio
import contextlib
import signal
from typing import Annotated

import typer

from jaxinfer.service import Service
from serve.cli.options import Model, model_options

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@model_options
def serve(
    model: Model,
    options: dict[str, object],
    host: Annotated[
        str, typer.Option(help="Address to listen on. There is no TLS or authentication.")
    ] = "127.0.0.1",
    grpc_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port for gRPC; 0 picks a free one.")
    ] = 50051,
) -> None:
    """Serve a model over gRPC until SIGINT or SIGTERM."""
    # Imported here, so that the other commands run without gRPC's health and reflection packages.
    from serve.grpc.server import check_address

    check_address(host, grpc_port)
    with contextlib.closing(Service.open(model, options)) as service:
        service.runner.wait_for_programs()
        asyncio.run(_serve_until_stopped(service, host, grpc_port))


async def _serve_until_stopped(service: Service, host: str, port: int) -> None:
    from serve.grpc.server import serving

    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(service, host, port) as address:
        typer.echo(f"gRPC listening on {address}")
        await stop.wait()
        # A second signal ends the process without waiting for calls in progress.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
