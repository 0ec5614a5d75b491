"""A tensor in a file: what its header says, and how to read it."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxinfer.checkpoints import buffers
from jaxinfer.checkpoints.windows import Arrays, array_types, length, scaled, stacked
from jaxinfer.errors import CheckpointError
from jaxinfer.files import Opener, open_file
from jaxinfer.layers.formats import block_of

FLOATS = ("bfloat16", "float16", "float32", "float64")

_COMPARE_ELEMENTS = 1 << 22
_THREAD_BYTES, _MOST_THREADS = 64 << 20, 8  # For one read.
_PIECE_VALUES = 1 << 19
_WORTH_SKIPPING = 4096  # Bytes a row. A smaller gap saves no page, and costs a system call.


@dataclass(frozen=True)
class StoredTensor:
    """Plain values. Subclasses hold codes, and decode them."""

    shape: tuple[int, ...]  # Of the values, however they are packed.
    dtype: np.dtype  # What `read` returns.
    nbytes: int  # In the file, with its scales.
    path: Path
    offset: int
    name: str  # As the file spells it.

    @property
    def quantised_as(self) -> str | None:
        """The stored type, for people to read. None for plain values."""
        return None

    @property
    def packed_as(self) -> str | None:
        """The encoding that holds a quantised tensor's codes unchanged, if there is one."""
        return None

    @property
    def encoding(self) -> str:
        return self.packed_as or ("float32" if self.dtype == np.float64 else self.dtype.name)

    @property
    def parts(self) -> tuple["StoredTensor", ...]:
        """The plain tensors that determine the values."""
        return (self,)

    def read(self) -> np.ndarray:
        return self._read_elements(0, math.prod(self.shape)).reshape(self.shape)

    def read_encoded(self) -> Arrays:
        if self.packed_as:
            return self.packed_in(*self.whole)
        return (self.read().astype(self.encoding, copy=False),)

    def read_window(self, rows: slice, columns: slice) -> Arrays:
        """`read_encoded`, for a window that splits no block of the encoding. Reads little else."""
        self._check_window(rows, columns)
        if (rows, columns) == self.whole:
            return self.read_encoded()
        if not length(rows):
            return stacked((), array_types(self.encoding, (0, length(columns))))
        if not length(columns):  # The rows still have their gains.
            first = slice(0, min(block_of(self.encoding)[1], self.shape[1]))
            return tuple(
                a[:, :0].copy() if a.ndim > 1 else a for a in self.read_window(rows, first)
            )
        if self.packed_as:
            return self.packed_in(rows, columns)
        return (self.values_in(rows, columns).astype(self.encoding, copy=False),)

    @property
    def whole(self) -> tuple[slice, slice]:
        """The window that covers it. All axes but the last count as rows."""
        return slice(0, math.prod(self.shape[:-1])), slice(0, self.shape[-1])

    def packed_in(self, rows: slice, columns: slice) -> Arrays:
        """A window of the arrays of `packed_as`. A subclass that has a packed form defines it."""
        raise NotImplementedError

    def values_in(self, rows: slice, columns: slice) -> np.ndarray:
        """A window of a matrix's values, at any edges."""
        if type(self) is not StoredTensor:  # A subclass may give the bytes another meaning.
            values = self.read()
            # A view would keep the rest alive.
            return values if (rows, columns) == self.whole else values[rows, columns].copy()
        width = self.shape[1] * self.dtype.itemsize
        start, run = self.offset + rows.start * width, scaled(columns, self.dtype.itemsize)
        return _read_columns(self.path, start, length(rows), width, run).view(self.dtype)

    def gathered(self, pieces: Iterable[np.ndarray], rows: slice, columns: slice) -> np.ndarray:
        """A window's values, from runs of its rows."""
        kind = (length(rows), length(columns)), self.dtype
        return stacked(((piece,) for piece in pieces), [kind])[0]

    def read_finite(self, *window: slice) -> np.ndarray:
        """A scale's values, or those in a window of it, in float32."""
        with np.errstate(over="ignore"):
            values = self.values_in(*window) if window else self.read()
            values = values.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise self.fault("holds a scale that is not finite")
        return values

    def fault(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: tensor {self.name!r} {what}")

    def shaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """Itself, checked before a view hides the shape that the file gives it."""
        if self.shape != shape:
            raise self.fault(f"has shape {list(self.shape)}, but the config implies {list(shape)}")
        return self

    def is_like(self, other: "StoredTensor") -> bool:
        """Whether the headers leave it possible that the two are copies of one tensor."""
        return (type(self), self.quantised_as, [part.shape for part in self.parts]) == (
            type(other),
            other.quantised_as,
            [part.shape for part in other.parts],
        )

    def equals(self, other: "StoredTensor") -> bool:
        """Compares what is stored, a few megabytes at a time."""
        return self.is_like(other) and all(map(StoredTensor._same_values, self.parts, other.parts))

    def _check_window(self, rows: slice, columns: slice) -> None:
        what = f"{self.name!r}, {self.encoding} {list(self.shape)},"
        if len(self.shape) != 2:
            raise ValueError(f"{what} is not a matrix")
        steps = block_of(self.encoding)
        axes = zip(("rows", "columns"), (rows, columns), self.shape, steps, strict=True)
        for axis, run, size, step in axes:
            edges = run.start, run.stop
            if None in edges or run.step not in (None, 1) or not 0 <= run.start <= run.stop <= size:
                raise ValueError(f"{what} has no run of {axis} {run}")
            if any(edge % step and edge != size for edge in edges):
                raise ValueError(f"{what} is cut at multiples of {step} {axis}, not at {run}")

    def _same_values(self, other: "StoredTensor") -> bool:
        size = math.prod(self.shape)
        for start in range(0, size, _COMPARE_ELEMENTS):
            count = min(_COMPARE_ELEMENTS, size - start)
            ours, theirs = self._read_elements(start, count), other._read_elements(start, count)
            if ours.dtype != theirs.dtype:
                ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
            if not np.array_equal(ours.view(np.uint8), theirs.view(np.uint8)):
                return False
        return True

    def _read_elements(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        return read_bytes(self.path, self.offset + start * size, count * size).view(self.dtype)


class CompositeTensor(StoredTensor):
    """Its values come from several `parts`. A subclass defines `values_in` and `packed_in`."""

    def read(self) -> np.ndarray:
        return self.values_in(*self.whole).reshape(self.shape)


def row_pieces(rows: slice, width: int, head: int = 1) -> Iterator[slice]:
    """Runs of rows that are small enough to decode in the processor's cache.

    They meet at multiples of `head`, so that no attention head is read twice.
    """
    step = head * max(1, _PIECE_VALUES // (head * width))
    for start in range(rows.start - rows.start % head, rows.stop, step):
        yield slice(max(start, rows.start), min(start + step, rows.stop))


def read_bytes(path: Path, offset: int, count: int, opener: Opener = open_file) -> np.ndarray:
    """The kernel copies straight into the result. A mapping would crash if the file shrank."""
    raw = buffers.empty((count,), np.uint8)

    def fill(start: int, size: int = _THREAD_BYTES) -> None:
        piece = raw[start : start + size]
        with opener(path) as file:  # Opened for each read, so threads share no position.
            file.seek(offset + start)
            if file.readinto(piece.data) != len(piece):
                raise _truncated(path)

    if count < 2 * _THREAD_BYTES:
        fill(0, count)
    else:  # Few such tensors fit in memory at once, so other tensors do not keep the cores busy.
        with ThreadPoolExecutor(_MOST_THREADS, "jaxinfer-read") as threads:
            list(threads.map(fill, range(0, count, _THREAD_BYTES)))
    return raw


def _read_columns(path: Path, start: int, rows: int, width: int, run: slice) -> np.ndarray:
    """The same `run` of bytes from each of some rows, which are `width` bytes long."""
    if length(run) == width:
        return read_bytes(path, start, rows * width).reshape(rows, width)
    raw = np.empty((rows, length(run)), np.uint8)
    with open_file(path) as file:

        def fill(target: np.ndarray, offset: int) -> np.ndarray:
            if os.preadv(file.fileno(), [target.data], offset) != target.nbytes:
                raise _truncated(path)
            return target

        if width - length(run) >= _WORTH_SKIPPING:
            for index, row in enumerate(raw):
                fill(row, start + index * width + run.start)
        else:
            for piece in row_pieces(slice(0, rows), width):
                whole = np.empty((length(piece), width), np.uint8)
                raw[piece] = fill(whole, start + piece.start * width)[:, run]
    return raw


def _truncated(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was truncated while it was being loaded")
