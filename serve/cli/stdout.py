"""Ends a command without a traceback when its results cannot be written."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Unwritable(Exception):
    """Sets a failure of standard output, which is its cause, apart from any other OSError."""


class _Checked:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            raise _Unwritable(error.strerror) from error

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            raise _Unwritable(error.strerror) from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Exits with 1: silently if the reader has gone, as `head` does, and otherwise with a line."""
    stream = sys.stdout
    if stream is None:
        raise SystemExit("error: standard output is closed")
    sys.stdout = wrapper = _Checked(stream)
    try:
        try:
            yield
        finally:
            wrapper.flush()
    except _Unwritable as error:
        # Python flushes again as it exits, so what is still buffered needs somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error.__cause__, BrokenPipeError):
            raise SystemExit(1) from None
        raise SystemExit(f"error: cannot write to standard output: {error}") from None
    finally:
        sys.stdout = stream
