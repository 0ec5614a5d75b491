"""Random matrices in any encoding, made from random bits, with no quantiser and no float copy."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.encodings import ENCODINGS, FLOATS, encoded_types

# The values of a ggml block's float16 scales, for a deviation of 1.
_GGML_SCALES: dict[str, tuple[float, ...]] = {
    "q4_0": (1 / 4.64,),
    "q4_1": (1 / 4.61, -7.5 / 4.61),
    "q5_0": (1 / 9.25,),
    "q5_1": (1 / 9.23, -15.5 / 9.23),
    "q8_0": (1 / 73.9,),
    "q8_z": (1 / 104.5,),
    "q2_k": (1 / 13.9, 1.5 / 13.9),
    "q3_k": (1 / 43.4,),
    "q4_k": (1 / 258, 7.5 / 258),
    "q5_k": (1 / 527, 15.5 / 527),
    "q6_k": (1 / 1366,),
    "iq2_xxs": (1 / 53,),
    "iq2_xs": (1 / 57,),
    "iq2_s": (1 / 56,),
    "iq3_xxs": (1 / 140,),
    "iq3_s": (1 / 140,),
    "iq4_nl": (1 / 67.5,),
    "iq4_xs": (1 / 1247,),
}
_E4M3_RMS, _NVFP4_RMS, _MXFP4_RMS = 0.595, 4.3, 4.63  # Of the codes and block scales made below.


def random_encoded(key: jax.Array, encoding: str, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """A valid matrix [N, K] with a mean of zero and a deviation near K ** -0.5."""
    deviation, types = shape[1] ** -0.5, encoded_types(encoding, shape)
    if encoding in FLOATS:
        return ((jax.random.normal(key, shape) * deviation).astype(encoding),)
    keys = jax.random.split(key, len(types))
    # Bytes, and for a float32 array, factors between 0.75 and 1.25.
    first, *rest = (
        jax.random.bits(k, t.shape, t.dtype)
        if t.dtype == jnp.uint8
        else jax.random.uniform(k, t.shape, minval=0.75, maxval=1.25)
        for k, t in zip(keys, types, strict=True)
    )
    part = ENCODINGS[encoding].parts[0]
    size = part.size
    blocks, place = first.reshape(len(first), -1, size), np.arange(size)
    if encoding == "mxfp4":
        exponents = (blocks & 1) + (127 + round(math.log2(deviation / _MXFP4_RMS)))
        return (jnp.where(place == 0, exponents, blocks).reshape(first.shape),)
    if part.scales:
        (start, end), scales = part.scales, _GGML_SCALES[encoding]
        fixed = np.zeros(size, np.uint8)
        fixed[start:end] = np.multiply(scales, deviation).astype("f2").view("u1")
        # A block's scales share a random sign and random low bits, so that blocks differ.
        noise = jnp.where(
            place % 2, blocks[..., start + 1, None] & 128, blocks[..., start, None] & 31
        )
        inside = (place >= start) & (place < end)
        return (jnp.where(inside, fixed ^ noise, blocks).reshape(first.shape),)
    if encoding in ("fp8", "fp8_block"):
        return first & 0xBF, rest[0] * (deviation / _E4M3_RMS)
    if encoding == "nvfp4":
        return first, rest[0] & 7 | 0x38, rest[1] * (deviation / _NVFP4_RMS)
    if encoding == "nvfp4_ggml":
        blocks = jnp.where(place < 4, blocks & 7 | 0x38, blocks)
        return blocks.reshape(first.shape), rest[0] * (deviation / _NVFP4_RMS)
    return first, (rest[0] & 1) + (127 + round(math.log2(deviation / 1.75)))
