"""Ends a server's process after a signal, whatever its other threads are doing.

A thread cannot be stopped, and Python waits for each before it exits. A thread that is inside C
code may also keep the GIL, and then no Python runs, not even a signal handler. For that case the
kernel keeps the deadline: SIGALRM ends a process that has no handler for it.
"""

import asyncio
import ctypes
import logging
import os
import signal
import threading

from jaxinfer.service import Service

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 10.0
_THREADS_SECONDS = 2.0
_LAST_SECONDS = 20.0  # Beyond the drain: for both ports to close, and then the two waits above.


class StopSignal:
    """Catches the first SIGINT or SIGTERM. Create it on the main thread's event loop."""

    def __init__(self, drain_seconds: float) -> None:
        self.received = False
        self._drain_seconds = drain_seconds
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._receive)
        # C's `alarm` needs no GIL. As the handler it is passed SIGTERM's number, 15, so it gives
        # Python 15 seconds to notice the alarm in `wait`.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc.alarm)

    async def wait(self) -> None:
        while not (self.received or 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= signal.SIGTERM):
            await asyncio.sleep(_POLL_SECONDS)
        self._receive()

    def _receive(self) -> None:
        self.received = True
        # A second signal ends the process without waiting for requests in progress.
        for number in (*_STOP_SIGNALS, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(self._drain_seconds + _LAST_SECONDS, 1e8))


def close_or_exit(service: Service) -> None:
    """Closing waits for the engine's thread, which may be waiting for a dead device."""
    closing = threading.Thread(target=service.close, daemon=True)
    closing.start()
    closing.join(_CLOSE_SECONDS)
    if closing.is_alive():
        logger.error("The device has not answered for %g s; exiting without it", _CLOSE_SECONDS)
        os._exit(1)


def exit_soon(status: int) -> None:
    """Exits if Python is still waiting for a thread, whose request has ended."""
    timer = threading.Timer(_THREADS_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()
