"""Some rows and columns of a matrix's encoding."""

import numpy as np

from jaxinfer.checkpoints.converted_tensors import array_types, column_step
from jaxinfer.checkpoints.tensors import StoredTensor

Arrays = tuple[np.ndarray, ...]
Cut = tuple[slice, ...]  # Of one array: its rows, and its columns if it has any.


def read_window(tensor: StoredTensor, rows: slice, columns: slice) -> Arrays:
    _check(tensor, rows, columns)
    cuts = _cuts(tensor.encoding, rows, columns)
    return tuple(_owned(a, cut) for a, cut in zip(tensor.read_encoded(), cuts, strict=True))


def _check(tensor: StoredTensor, rows: slice, columns: slice) -> None:
    what = f"{tensor.name!r}, {tensor.encoding} {list(tensor.shape)},"
    if len(tensor.shape) != 2:
        raise ValueError(f"{what} is not a matrix")
    steps = 8 if tensor.encoding == "fp8_block" else 1, column_step(tensor.encoding)
    axes = zip(("rows", "columns"), (rows, columns), tensor.shape, steps, strict=True)
    for axis, run, size, step in axes:
        edges = run.start, run.stop
        if None in edges or run.step not in (None, 1) or not 0 <= run.start < run.stop <= size:
            raise ValueError(f"{what} has no run of {axis} {run}")
        if any(edge % step and edge != size for edge in edges):
            raise ValueError(f"{what} is cut at multiples of {step} {axis}, not at {run}")


def _cuts(encoding: str, rows: slice, columns: slice) -> list[Cut]:
    """In each array, a window lies between the sizes of the matrices that end at its corners."""
    starts = array_types(encoding, (rows.start, columns.start))
    stops = array_types(encoding, (rows.stop, columns.stop))
    return [tuple(map(slice, a, b)) for (a, _), (b, _) in zip(starts, stops, strict=True)]


def _owned(array: np.ndarray, cut: Cut) -> np.ndarray:
    """A view would keep the rest alive."""
    part = array[cut]
    return array if part.shape == array.shape else part.copy()
