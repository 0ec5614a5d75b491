"""Arithmetic on windows: a run of a matrix's rows, and a run of its columns."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from jaxinfer.checkpoints import buffers
from jaxinfer.layers.formats import FORMATS, block_of
from jaxinfer.models.parsing.settings import Refused

Arrays = tuple[np.ndarray, ...]  # A matrix in some encoding.
ArrayType = tuple[tuple[int, ...], np.dtype]

FLOAT_ENCODINGS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


def array_types(encoding: str, shape: tuple[int, ...]) -> list[ArrayType]:
    if encoding in FLOAT_ENCODINGS:
        return [(shape, np.dtype(FLOAT_ENCODINGS[encoding]))]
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


def array_windows(encoding: str, rows: slice, columns: slice) -> list[tuple[slice, ...]]:
    """In each array, a window lies between the sizes of the matrices that end at its corners."""
    starts = array_types(encoding, (rows.start, columns.start))
    stops = array_types(encoding, (rows.stop, columns.stop))
    return [tuple(map(slice, a, b)) for (a, _), (b, _) in zip(starts, stops, strict=True)]


def stacked(pieces: Iterable[Arrays], types: Iterable[ArrayType]) -> Arrays:
    """Joins pieces along their rows, and holds only one beside the result."""
    whole = unfilled = tuple(buffers.empty(*kind) for kind in types)
    for arrays in pieces:
        for target, array in zip(unfilled, arrays, strict=True):
            target[: len(array)] = array
        unfilled = tuple(t[len(array) :] for t, array in zip(unfilled, arrays, strict=True))
    return whole


def length(run: slice) -> int:
    return int(run.stop - run.start)


def shifted(run: slice, by: int) -> slice:
    return slice(run.start + by, run.stop + by)


def scaled(run: slice, by: int) -> slice:
    return slice(run.start * by, run.stop * by)


def covering(run: slice, block: int) -> slice:
    """The numbers of the blocks that a run touches."""
    return slice(run.start // block, -(-run.stop // block))
