"""The first Ctrl-C unwinds the command as usual, and a second ends the process.

A compile cannot be interrupted, and Python runs no signal handler while its main thread is inside
one. So a thread counts the signals, which reach it through the wake-up descriptor.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator

_STATUS = 128 + signal.SIGINT
_QUIET_SECONDS = 0.5  # An exit quicker than this needs no explanation.
_CLEAR_LINE, _SHOW_CURSOR = "\r\x1b[K", "\x1b[?25h"


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Goes round the whole of a process's work. After it, one Ctrl-C ends the process."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # A background job.
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    interrupted = threading.Event()
    threading.Thread(target=_watch, args=(reader, interrupted), daemon=True).start()
    signal.set_wakeup_fd(writer)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    except (KeyboardInterrupt, Exception) as error:
        # An extension module that is interrupted as it loads raises some other error.
        if isinstance(error, KeyboardInterrupt) or interrupted.is_set():
            raise SystemExit(_STATUS) from None
        raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For a block that catches KeyboardInterrupt and lets the command go on."""
    previous = signal.set_wakeup_fd(-1)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)


def _watch(signals: int, interrupted: threading.Event) -> None:
    _next_interrupt(signals)
    interrupted.set()
    threading.Timer(_QUIET_SECONDS, _explain).start()  # A daemon, as this thread is.
    _next_interrupt(signals)
    _write("", on_terminal=_SHOW_CURSOR)  # A progress bar hides it.
    os._exit(_STATUS)  # Safe for the compile cache, whose writes are atomic.


def _next_interrupt(signals: int) -> None:
    while os.read(signals, 1)[0] != signal.SIGINT:
        pass


def _explain() -> None:
    compiling = any(
        frame.f_globals.get("__package__") == "compile_cache"
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    )
    work = "a compile" if compiling else "work in progress"
    _write(f"Waiting for {work} to finish; Ctrl-C again exits at once.\n", on_terminal=_CLEAR_LINE)


def _write(text: str, on_terminal: str) -> None:
    """Goes round `sys.stderr`, whose lock a daemon thread must not hold as Python exits."""
    with contextlib.suppress(OSError):
        os.write(2, ((on_terminal if os.isatty(2) else "") + text).encode())
