"""A tensor in a file: what its header says, and how to read it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxinfer.checkpoints.files import Opener, open_file
from jaxinfer.errors import CheckpointError

FLOATS = ("bfloat16", "float16", "float32", "float64")

_COMPARE_ELEMENTS = 1 << 22
_PIECE_VALUES = 1 << 19


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # Of the values, however they are packed.
    dtype: np.dtype  # What `read` returns.
    nbytes: int  # In the file, with its scales.


@dataclass(frozen=True)
class StoredTensor(TensorInfo):
    """Plain values. Subclasses hold codes, and decode them."""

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

    def read_encoded(self) -> tuple[np.ndarray, ...]:
        return (self.read().astype(self.encoding, copy=False),)

    def read_rows(self, rows: slice) -> np.ndarray:
        """Of a plain matrix."""
        width = self.shape[-1]
        return self._read_elements(rows.start * width, (rows.stop - rows.start) * width).reshape(
            -1, width
        )

    def read_finite(self) -> np.ndarray:
        """A scale's values, in float32."""
        with np.errstate(over="ignore"):
            values = self.read().astype(np.float32, copy=False)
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


def row_pieces(rows: int, width: int, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows that are small enough to decode in the processor's cache."""
    step = multiple * max(1, _PIECE_VALUES // (multiple * width))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def read_bytes(path: Path, offset: int, count: int, opener: Opener = open_file) -> np.ndarray:
    """The kernel copies straight into the result. A mapping would crash if the file shrank."""
    raw = np.empty(count, np.uint8)
    with opener(path) as file:  # Opened for each read, so threads share no position.
        file.seek(offset)
        if file.readinto(raw.data) != count:
            raise truncated(path)
    return raw


def truncated(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was truncated while it was being loaded")
