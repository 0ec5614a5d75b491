"""Finds NaN and infinity in weights on the host, at about the speed of reading them."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jaxinfer.checkpoints.tensors import StoredTensor
from jaxinfer.checkpoints.views import Joined
from pallas_kernels.formats.encodings import ENCODINGS

_PIECE = 1 << 18  # Values. The second look at a piece finds it in the processor's cache.


def check_finite(tensor: StoredTensor, encoding: str, arrays: Sequence[np.ndarray]) -> None:
    """`arrays` hold all or part of `tensor`, in `encoding`.

    Integer codes are always finite, so of a quantised matrix only the scales are looked at. FP8
    codes and NVFP4's block scales are checked as their files are read.
    """
    floats = [array for array in arrays if array.dtype != np.uint8]
    if described := ENCODINGS.get(encoding):
        for part, array in zip(described.parts, arrays, strict=False):
            if part.scales:
                blocks = np.ascontiguousarray(array).reshape(-1, part.size)
                # As one item for each block, since NumPy is slow over many short rows.
                scales = blocks[:, slice(*part.scales)].view(f"V{part.scales[1] - part.scales[0]}")
                floats.append(scales.ravel().view(part.scale_dtype))
    if all(map(_is_finite, floats)):
        return
    for expert in tensor.members if isinstance(tensor, Joined) else ():  # To name the one at fault.
        check_finite(expert, expert.encoding, expert.read_encoded())
    raise tensor.fault("holds a NaN or an infinity")


def _is_finite(values: np.ndarray) -> bool:
    """`np.isfinite` takes 16-bit floats one at a time, so this compares their bits as integers."""
    size, format = values.dtype.itemsize, ml_dtypes.finfo(values.dtype)
    exponent = ((1 << format.nexp) - 1) << format.nmant  # All ones in a NaN or an infinity.
    bits = values.view(f"u{size}")
    bits = bits.ravel() if bits.flags.c_contiguous else bits
    rows = max(1, _PIECE // math.prod(bits.shape[1:]))
    return all(
        (bits[start : start + rows] & exponent).max() < exponent
        for start in range(0, len(bits), rows)
    )
