"""Host memory for tensors that are being read.

The system takes about as long to supply new pages as to copy a cached file into them. So while a
model loads, a tensor's memory goes to the next one of its size.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # On a CPU, JAX takes such an array as it is, and copies any other.
_LEAST_REUSED = 1 << 20  # Bytes. `malloc` itself reuses smaller blocks.

# For each load in progress, unused memory by size. There is no lock, because the garbage collector
# may return a buffer on any thread, at any point.
_loads: dict[object, dict[int, list[np.ndarray]]] = {}


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """For all threads."""
    _loads[load := object()] = {}
    try:
        yield
    finally:
        del _loads[load]


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Its memory is reused only after the array and all its views are gone."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    load, spare = next(iter(_loads.copy().items()), (None, {}))
    if load is None or size < _LEAST_REUSED:
        return _new(size).view(dtype).reshape(shape)
    try:
        memory = spare[size].pop()
    except LookupError:
        spare.clear()  # Loading has moved on to other sizes.
        memory = _new(size)
    array = np.frombuffer(memory.data, np.uint8)  # Views of it keep it alive, and not `memory`.
    weakref.finalize(array, _keep, load, memory)
    return array.view(dtype).reshape(shape)


def _new(size: int) -> np.ndarray:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def _keep(load: object, memory: np.ndarray) -> None:
    _loads.get(load, {}).setdefault(len(memory), []).append(memory)
