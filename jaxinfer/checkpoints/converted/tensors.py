"""The arrays of a converted checkpoint.

Orbax writes each as one uncompressed Zarr chunk, which is a file of its bytes in row order. So
they are read directly, and any run of rows without the others.
"""

import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxinfer.checkpoints.files import open_file, size_of
from jaxinfer.checkpoints.tensors import StoredTensor, read_bytes
from jaxinfer.errors import CheckpointError
from jaxinfer.layers.formats import FORMATS, block_of
from jaxinfer.models.parsing.settings import Refused

SPAN = 1 << 22  # Bytes under one checksum.

_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}

ArrayType = tuple[tuple[int, ...], np.dtype]


def array_types(encoding: str, shape: tuple[int, ...]) -> list[ArrayType]:
    if encoding in _FLOATS:
        return [(shape, np.dtype(_FLOATS[encoding]))]
    if encoding not in FORMATS:
        raise Refused(f"has the encoding {encoding!r}, which needs a newer jaxinfer")
    if len(shape) != 2 or shape[0] % block_of(encoding)[0]:
        raise Refused(f"has shape {list(shape)}, which {encoding} cannot hold")
    (n, k), format = shape, FORMATS[encoding]
    types: list[ArrayType] = [
        ((n // array.rows, -(-k // array.columns) * array.size), np.dtype(array.dtype))
        for array in format.arrays
    ]
    return [*types, ((n,), np.dtype(np.float32))] if format.row_scale else types


def checksums(array: np.ndarray) -> list[int]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return [zlib.crc32(data[start : start + SPAN]) for start in range(0, len(data), SPAN)]


@dataclass(frozen=True)
class _Array:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    checksums: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_size(self) -> None:
        with open_file(self.path) as file:
            size = size_of(file)
        if size != self.nbytes:
            fault = "truncated" if size < self.nbytes else "damaged"
            raise CheckpointError(
                f"{self.path} is {fault}: it has {size:,} bytes and should have {self.nbytes:,}"
            )

    def read(self, start: int, stop: int) -> np.ndarray:
        """These rows, cut from the whole spans that hold them."""
        width = self.nbytes // self.shape[0]
        first, last = start * width // SPAN, -(-stop * width // SPAN)
        offset = first * SPAN
        wanted = self._spans(first, last)[start * width - offset : stop * width - offset]
        return wanted.view(self.dtype).reshape(stop - start, *self.shape[1:])

    def read_window(self, rows: slice, columns: slice = slice(None)) -> np.ndarray:
        """Reads each span once, and keeps only the window."""
        width, size = self.nbytes // self.shape[0], self.dtype.itemsize
        left, right, _ = columns.indices(width // size)
        window = np.empty((rows.stop - rows.start, (right - left) * size), np.uint8)
        start, stop = rows.start * width, rows.stop * width
        done, rest = 0, np.empty(0, np.uint8)  # A row that the last span left unfinished.
        for span in range(start // SPAN, -(-stop // SPAN)):
            raw = self._spans(span, span + 1)[max(start - span * SPAN, 0) : stop - span * SPAN]
            raw = np.concatenate([rest, raw]) if rest.size else raw
            count = raw.size // width
            whole, rest = raw[: count * width].reshape(count, width), raw[count * width :]
            window[done : done + count] = whole[:, left * size : right * size]
            done += count
        values = window.view(self.dtype)
        return values if len(self.shape) > 1 else values[:, 0]

    def _spans(self, first: int, last: int) -> np.ndarray:
        raw = read_bytes(self.path, first * SPAN, min(last * SPAN, self.nbytes) - first * SPAN)
        if tuple(checksums(raw)) != self.checksums[first:last]:
            raise CheckpointError(f"{self.path} is damaged: it does not match its checksum")
        return raw


@dataclass(frozen=True)
class ConvertedTensor(StoredTensor):
    stored_as: str
    arrays: tuple[_Array, ...]

    @property
    def packed_as(self) -> str | None:
        return None if self.stored_as in _FLOATS else self.stored_as

    @property
    def quantised_as(self) -> str | None:
        return self.packed_as

    def read(self) -> np.ndarray:
        return self.read_rows(slice(None))

    def read_rows(self, rows: slice) -> np.ndarray:
        if self.packed_as:
            raise self.fault(f"is packed as {self.packed_as}, which only the device decodes")
        return self.read_encoded(rows)[0]

    def read_encoded(self, rows: slice = slice(None)) -> tuple[np.ndarray, ...]:
        """The encoding of a run of rows. For fp8_block, its ends are multiples of 8."""
        start, stop, step = rows.indices(self.shape[0])
        heights = [self.shape[0] // array.shape[0] for array in self.arrays]
        if step != 1 or start > stop or any(start % h or stop % h for h in heights):
            raise ValueError(f"{self.stored_as} cannot be cut at {rows}")
        parts = zip(self.arrays, heights, strict=True)
        return tuple(array.read(start // height, stop // height) for array, height in parts)


def parse_tensor(folder: Path, name: str, entry: object) -> ConvertedTensor:
    """From an entry of the manifest's `tensors`. Checks each file's size, and reads no values."""
    match entry:
        case {
            "encoding": str(encoding),
            "shape": [_, *_] as sizes,
            "crc32": list(sums),
            **rest,
        } if (
            re.fullmatch(r"\w[\w.]{,199}", name, re.ASCII)
            and len(sizes) <= 8
            and all(type(size) is int and size > 0 for size in sizes)
            and all(isinstance(each, list) for each in sums)
        ):
            shape = tuple(sizes)
        case _:
            raise Refused("is described wrongly")
    if rest:
        raise Refused(f"has the key {next(iter(rest))!r}, which needs a newer jaxinfer")
    types = array_types(encoding, shape)
    if len(sums) != len(types):
        raise Refused(f"has checksums for {len(sums)} arrays, but {encoding} has {len(types)}")
    arrays = tuple(
        _Array(folder / f"{name}.{i}" / ".".join("0" * len(size)), size, dtype, tuple(sums[i]))
        for i, (size, dtype) in enumerate(types)
    )
    for array in arrays:
        array.check_size()
    dtype, nbytes = np.dtype(_FLOATS.get(encoding, np.float32)), sum(a.nbytes for a in arrays)
    return ConvertedTensor(shape, dtype, nbytes, arrays[0].path, 0, name, encoding, arrays)
