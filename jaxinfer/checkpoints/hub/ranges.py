"""Reads the headers of files on the hub without downloading the files.

What is read is kept beside the repository's snapshots, by commit, so it serves offline too.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from jaxinfer.files import refuse_pointer, write_atomically

# From a start and a count to the file's size, and that many of its bytes or all that remain.
RangeReader = Callable[[int, int], tuple[int, bytes]]

# Most safetensors headers fit the first request. GGUF's hold a vocabulary, so requests then grow.
_FIRST_BYTES, _MOST_BYTES = 1 << 16, 1 << 22
_RETRIES = 2


@contextmanager
def open_remote(path: Path, cache: Path, read: RangeReader) -> Iterator[io.BufferedReader]:
    """`path` is where the file would lie. The pieces that are read are kept under `cache`."""
    remote: io.BufferedReader = io.BufferedReader(_HubFile(cache, read))
    with remote:
        refuse_pointer(remote, path)
        yield remote


class _HubFile(io.RawIOBase):
    def __init__(self, cache: Path, read: RangeReader) -> None:
        self._cache, self._read_range = cache, read
        self._position = self._start = 0
        self._size, self._piece = self._load(0, _FIRST_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._piece)
        if not self._start <= self._position < end:
            count = min(end, _MOST_BYTES) if self._position == end else _FIRST_BYTES
            self._start, (_, self._piece) = self._position, self._load(self._position, count)
        at = self._position - self._start
        data = self._piece[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, start: int, count: int) -> tuple[int, bytes]:
        kept = self._cache / f"{start}+{count}"
        with suppress(OSError):
            data = kept.read_bytes()
            size = int.from_bytes(data[:8], "little")
            if len(data) - 8 == min(count, size - start) > 0:
                return size, data[8:]
        size, piece = self._read_range(start, count)
        with suppress(OSError):  # A read-only cache costs only another request.
            write_atomically(kept, size.to_bytes(8, "little") + piece)
        return size, piece


def read_range(url: str, start: int, count: int) -> tuple[int, bytes]:
    """If a mirror ignores the range, refuses it or sends another, the file is read up to it."""
    try:
        return _get(url, start, count, _range(start, count))
    except (errors.HfHubHTTPError, ValueError):
        return _get(url, start, count, {})


def read_range_alone(url: str, start: int, count: int) -> bytes | None:
    """For bytes that lie among weights. None if the server will not send them without those."""
    with suppress(errors.HfHubHTTPError, ValueError), _stream(url, _range(start, count)) as reply:
        if reply.status_code == 206 and _extent(reply)[0] == start:
            data = bytearray()
            for chunk in reply.iter_bytes():  # To its end, so that the connection serves again.
                if len(data := data + chunk) > count:
                    break
            return bytes(data[:count]) if len(data) >= count else None
    return None


def _range(start: int, count: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{start + count - 1}"}


def _stream(url: str, headers: dict[str, str]) -> AbstractContextManager[Any]:
    return http_stream_backoff(
        "GET",
        url,
        headers=build_hf_headers() | {"Accept-Encoding": "identity"} | headers,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        max_retries=_RETRIES,
    )


def _get(url: str, start: int, count: int, headers: dict[str, str]) -> tuple[int, bytes]:
    with _stream(url, headers) as response:
        hf_raise_for_status(response)
        position, size = _extent(response)
        if size is None:
            size = get_hf_file_metadata(url).size
        if position > start or (size is None and response.status_code == 206):
            raise ValueError("the server sent a range that cannot be used")
        end, piece = start + count, bytearray()
        for chunk in response.iter_bytes():
            piece += chunk[max(0, start - position) : max(0, end - position)]
            position += len(chunk)
            if position > end and size is not None:
                break  # Leaving this block hangs up on the rest of the file.
    size = position if size is None else size
    if len(piece) != min(end, size) - start:
        raise ValueError(f"the server did not send bytes {start:,} to {min(end, size):,}")
    return size, bytes(piece)


def _extent(response: Any) -> tuple[int, int | None]:
    """The place in the file of the reply's first byte, and the file's size if the reply says."""
    headers = response.headers
    if response.status_code == 206:
        span, _, size = headers.get("Content-Range", "").partition("/")
        first = span.removeprefix("bytes ").partition("-")[0]
    else:
        compressed = headers.get("Content-Encoding", "identity") != "identity"
        first, size = "0", "" if compressed else headers.get("Content-Length", "")
    return int(first), int(size) if size.isdigit() else None
