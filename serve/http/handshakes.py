"""Runs TLS handshakes where they can be counted.

A listener that does its own shows no connection until its handshake is over, and each unfinished
one holds a socket and a buffer of 256 KiB.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import Any

from jaxinfer.service import Caller
from serve.slow_clients import Wait, Waits


class Handshakes:
    """A protocol factory. Each connection passes to a new `protocol()` once it is secure."""

    def __init__(
        self, context: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol], seconds: float
    ) -> None:
        self._context = context
        self._protocol = protocol
        self._seconds = seconds
        self._waits = Waits()
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(self) -> asyncio.Protocol:
        return _Pending(self._begin)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _begin(self, pending: "_Pending", plain: asyncio.Transport) -> None:
        plain.pause_reading()  # Until TLS takes over.
        self._tasks.add(task := asyncio.create_task(self._secure(pending, plain)))
        task.add_done_callback(self._tasks.discard)

    async def _secure(self, pending: "_Pending", plain: asyncio.Transport) -> None:
        address, *_ = plain.get_extra_info("peername") or (None,)
        wait, secure = self._waits.add(Wait(Caller(address=address), plain.abort)), None
        try:
            with contextlib.suppress(OSError):  # The client left, was late, or spoke no TLS.
                secure = await asyncio.get_running_loop().start_tls(
                    plain,
                    pending,
                    self._context,
                    server_side=True,
                    ssl_handshake_timeout=self._seconds,
                )
        finally:
            self._waits.discard(wait)
        if secure is not None and not plain.is_closing():
            secure.set_protocol(protocol := self._protocol())
            protocol.connection_made(secure)
            if pending.early:
                protocol.data_received(pending.early)


class _Pending(asyncio.Protocol):
    """Keeps the bytes that arrive with the end of the handshake."""

    def __init__(self, begin: Callable[["_Pending", Any], None]) -> None:
        self._begin = begin
        self.early = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._begin(self, transport)

    def data_received(self, data: bytes) -> None:
        self.early += data
