"""Tensors that follow from their names, so that a fixture need not hold them."""

import math
import zlib

import numpy as np


def synthetic(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """float32 multiples of 1/64 between -1 and 1."""
    steps = np.arange(math.prod(shape)) ** 2 * 7 + zlib.crc32(name.encode())
    return ((steps % 127 - 63) / 64).astype(np.float32).reshape(shape)
