"""Matrices as files hold them, and the fields in them. docs/quantisation.md lists the arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formats.layouts import Fields

FLOATS = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Part:
    """An array [N / rows, size * ceil(K / columns)]."""

    columns: int
    size: int
    dtype: str = "uint8"
    rows: int = 1
    scales: tuple[int, int] | None = None  # The range of a block's bytes that holds floats,
    scale_dtype: str = "float16"  # and their type.


@dataclass(frozen=True)
class Encoding:
    layout: str
    parts: tuple[Part, ...]
    fields: Callable[..., Fields]  # From the parts, each as [rows, blocks, size].
    gain: bool = False  # Whether a float32 [N] follows the parts. It multiplies each output.
    # Whether `fields` only moves bits and takes exclusive ors, as `moves.py` needs. It must then
    # work on NumPy's arrays too.
    affine: bool = False

    def fields_of(self, parts: Sequence[jax.Array]) -> Fields:
        """Each is [rows, its values in a row]."""
        pairs = zip(parts, self.parts, strict=True)
        fields = self.fields(*(array.reshape(len(array), -1, part.size) for array, part in pairs))
        return {name: x.reshape(len(x), -1) for name, x in fields.items()}


def encoded_types(encoding: str, shape: tuple[int, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays that hold a matrix [N, K]."""
    if encoding in FLOATS:
        return (jax.ShapeDtypeStruct(shape, encoding),)
    (n, k), described = shape, ENCODINGS[encoding]
    if any(n % part.rows for part in described.parts):
        raise ValueError(f"{encoding} needs a multiple of 8 outputs, not {n}")
    parts = [
        jax.ShapeDtypeStruct((n // part.rows, part.size * -(-k // part.columns)), part.dtype)
        for part in described.parts
    ]
    return (*parts, jax.ShapeDtypeStruct((n,), jnp.float32)) if described.gain else tuple(parts)


def _bits(data: jax.Array, width: int, run: int) -> jax.Array:
    """Splits bytes into values. Each `run` of bytes gives all its lowest values, then the next."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = data.__array_namespace__().arange(0, 8, width, dtype=data.dtype)[:, None]
    return ((runs >> shifts) & ((1 << width) - 1)).reshape(*data.shape[:-1], -1)


def _short(blocks: jax.Array, at: int) -> jax.Array:
    return blocks[..., at].astype(jnp.uint16) | blocks[..., at + 1].astype(jnp.uint16) << 8


def _q4_q5(bits: int, has_min: bool, blocks: jax.Array) -> Fields:
    codes = _bits(blocks[..., -16:], 4, 16)
    if bits == 5:
        codes |= _bits(blocks[..., -20:-16], 1, 1) << 4
    return {"codes": codes, "d": _short(blocks, 0)} | (
        {"min": _short(blocks, 2)} if has_min else {}
    )


def _q8_0(blocks: jax.Array) -> Fields:
    return {"codes": blocks[..., 2:] ^ 128, "d": _short(blocks, 0)}


def _q8_z(blocks: jax.Array) -> Fields:
    return {"codes": blocks[..., 3:], "d": _short(blocks, 0), "zeros": blocks[..., 2]}


def _q2_k(blocks: jax.Array) -> Fields:
    codes, scales = _bits(blocks[..., 16:80], 2, 32), _bits(blocks[..., :16], 4, 1)
    return {"codes": codes, "scales": scales, "d": _short(blocks, 80), "dmin": _short(blocks, 82)}


def _q3_k(blocks: jax.Array) -> Fields:
    codes = _bits(blocks[..., 32:96], 2, 32) | _bits(blocks[..., :32], 1, 32) << 2
    scales = _bits(blocks[..., 96:104], 4, 8) | _bits(blocks[..., 104:108], 2, 4) << 4
    return {"codes": codes, "scales": scales, "d": _short(blocks, 108)}


def _q4_k_q5_k(bits: int, blocks: jax.Array) -> Fields:
    codes = _bits(blocks[..., -128:], 4, 32)
    if bits == 5:
        codes |= _bits(blocks[..., 16:48], 1, 32) << 4
    head = blocks[..., 4:12]  # The first four scales and minima, under the others' top bits.
    tail = _bits(blocks[..., 12:16], 4, 4) | head >> 6 << 4
    steps = blocks.__array_namespace__().stack([head & 63, tail], axis=-2)
    scales = steps.reshape(*blocks.shape[:-1], 2, 2, 4).swapaxes(-1, -2)
    return {"codes": codes, "scales": scales, "d": _short(blocks, 0), "dmin": _short(blocks, 2)}


def _q6_k(blocks: jax.Array) -> Fields:
    codes = _bits(blocks[..., :128], 4, 64) | _bits(blocks[..., 128:192], 2, 32) << 4
    return {"codes": codes, "scales": blocks[..., 192:208] ^ 128, "d": _short(blocks, 208)}


def _even_signs(seven: jax.Array) -> jax.Array:
    """Eight signs from each seven. The last makes the number of negatives even."""
    return _bits(seven | seven.__array_namespace__().bitwise_count(seven) << 7, 1, 1)


def _signs_and_scale(groups: jax.Array) -> Fields:
    """Four bytes for each 32 values: four times seven signs, and a scale above them."""
    word = _short(groups, 0).astype(jnp.uint32) | _short(groups, 2).astype(jnp.uint32) << 16
    shifts = groups.__array_namespace__().arange(0, 28, 7, dtype=jnp.uint32)
    seven = (word[..., None] >> shifts & 127).astype(jnp.uint8)
    return {"signs": _even_signs(seven), "scales": word >> 28}


def _iq2_xxs(blocks: jax.Array) -> Fields:
    groups = blocks[..., 2:].reshape(*blocks.shape[:-1], 8, 8)
    return {"entries": groups[..., :4], **_signs_and_scale(groups[..., 4:]), "d": _short(blocks, 0)}


def _iq2_xs(blocks: jax.Array) -> Fields:
    low, high = blocks[..., 2:66:2], blocks[..., 3:66:2]
    return {
        "entries": low,
        "high": high & 1,
        "signs": _even_signs(high >> 1),
        "scales": _bits(blocks[..., 66:], 4, 1),
        "d": _short(blocks, 0),
    }


def _iq2_s(blocks: jax.Array) -> Fields:
    return {
        "entries": blocks[..., 2:34],
        "high": _bits(blocks[..., 66:74], 2, 1),
        "signs": _bits(blocks[..., 34:66], 1, 1),
        "scales": _bits(blocks[..., 74:], 4, 1),
        "d": _short(blocks, 0),
    }


def _iq3_xxs(blocks: jax.Array) -> Fields:
    groups = blocks[..., 66:].reshape(*blocks.shape[:-1], 8, 4)
    return {"entries": blocks[..., 2:66], **_signs_and_scale(groups), "d": _short(blocks, 0)}


def _iq3_s(blocks: jax.Array) -> Fields:
    return {
        "entries": blocks[..., 2:66] | _bits(blocks[..., 66:74], 1, 1).astype(jnp.uint16) << 8,
        "signs": _bits(blocks[..., 74:106], 1, 1),
        "scales": _bits(blocks[..., 106:], 4, 1),
        "d": _short(blocks, 0),
    }


def _iq4_xs(blocks: jax.Array) -> Fields:
    scales = _bits(blocks[..., 4:8], 4, 1) | _bits(blocks[..., 2:4], 2, 1) << 4
    return {"codes": _bits(blocks[..., 8:], 4, 16), "scales": scales, "d": _short(blocks, 0)}


def _fp8(codes: jax.Array) -> Fields:
    codes = codes.astype(jnp.uint16)
    return {"codes": codes >> 7 << 15 | (codes & 127) << 4}


def _fp8_block(codes: jax.Array, scales: jax.Array) -> Fields:
    bits = jnp.repeat(lax.bitcast_convert_type(scales, jnp.uint32) + 0x8000, 8, axis=0)
    return {**_fp8(codes), "scales": bits >> 16, "residues": bits & 0xFFFF}


def _e2m1_codes(codes: jax.Array) -> jax.Array:
    codes = codes.astype(jnp.uint16)
    return codes >> 3 << 15 | (codes & 7) << 6


def _e2m1(codes: jax.Array, scales: jax.Array) -> Fields:
    """A negative scale's sign moves to its codes."""
    return {"codes": _e2m1_codes(codes ^ scales >> 7 << 3), "scales": scales & 127}


def _nvfp4(codes: jax.Array, scales: jax.Array) -> Fields:
    return _e2m1(_bits(codes, 4, 1), scales)


def _nvfp4_ggml(blocks: jax.Array) -> Fields:
    codes = _bits(blocks[..., 4:], 4, 8).reshape(*blocks.shape[:-1], 4, 16)
    scales = blocks[..., :4, None]  # Unsigned, and ggml reads E4M3's NaN as zero.
    return _e2m1(codes, jnp.where(scales == 127, 0, scales & 127))


def _mxfp4(blocks: jax.Array) -> Fields:
    return {"codes": _e2m1_codes(_bits(blocks[..., 1:], 4, 16)), "exponents": blocks[..., 0]}


def _block_float(bits: int, codes: jax.Array, exponents: jax.Array) -> Fields:
    codes, zero = _bits(codes, bits, 1), 1 << bits - 1
    sizes = codes & (zero - 1)
    return {"codes": jnp.where(codes & zero, zero - sizes, zero + sizes), "exponents": exponents}


def _ggml(
    layout: str, columns: int, size: int, scales: tuple[int, int], fields: Callable[..., Fields]
) -> Encoding:
    return Encoding(layout, (Part(columns, size, scales=scales),), fields, affine=True)


_E8M0 = "float8_e8m0fnu"
_MXFP4 = Part(32, 17, scales=(0, 1), scale_dtype=_E8M0)
_EXPONENTS = Part(16, 1, scales=(0, 1), scale_dtype=_E8M0)


ENCODINGS: dict[str, Encoding] = {
    "q4_0": _ggml("q4_0", 32, 18, (0, 2), functools.partial(_q4_q5, 4, False)),
    "q4_1": _ggml("q4_1", 32, 20, (0, 4), functools.partial(_q4_q5, 4, True)),
    "q5_0": _ggml("q5_0", 32, 22, (0, 2), functools.partial(_q4_q5, 5, False)),
    "q5_1": _ggml("q5_1", 32, 24, (0, 4), functools.partial(_q4_q5, 5, True)),
    "q8_0": _ggml("q8_0", 32, 34, (0, 2), _q8_0),
    "q8_z": Encoding("q8_z", (Part(32, 35, scales=(0, 2)),), _q8_z, affine=True),
    "q2_k": _ggml("q2_k", 256, 84, (80, 84), _q2_k),
    "q3_k": _ggml("q3_k", 256, 110, (108, 110), _q3_k),
    "q4_k": _ggml("q4_k", 256, 144, (0, 4), functools.partial(_q4_k_q5_k, 4)),
    "q5_k": _ggml("q5_k", 256, 176, (0, 4), functools.partial(_q4_k_q5_k, 5)),
    "q6_k": _ggml("q6_k", 256, 210, (208, 210), _q6_k),
    "iq2_xxs": _ggml("iq2_xxs", 256, 66, (0, 2), _iq2_xxs),
    "iq2_xs": _ggml("iq2_xs", 256, 74, (0, 2), _iq2_xs),
    "iq2_s": _ggml("iq2_s", 256, 82, (0, 2), _iq2_s),
    "iq3_xxs": _ggml("iq3_xxs", 256, 98, (0, 2), _iq3_xxs),
    "iq3_s": _ggml("iq3_s", 256, 110, (0, 2), _iq3_s),
    "iq4_nl": _ggml("iq4_nl", 32, 18, (0, 2), functools.partial(_q4_q5, 4, False)),
    "iq4_xs": _ggml("iq4_xs", 256, 136, (0, 2), _iq4_xs),
    "mxfp4": Encoding("mxfp4", (_MXFP4,), _mxfp4, affine=True),
    "fp8": Encoding("fp8", (Part(1, 1),), _fp8, gain=True, affine=True),
    "fp8_block": Encoding("fp8_block", (Part(1, 1), Part(32, 1, "float32", rows=8)), _fp8_block),
    "nvfp4": Encoding("nvfp4", (Part(16, 8), Part(16, 1)), _nvfp4, gain=True, affine=True),
    "nvfp4_ggml": Encoding("nvfp4", (Part(64, 36),), _nvfp4_ggml, gain=True),
    "bfp8": Encoding("bfp8", (Part(16, 16), _EXPONENTS), functools.partial(_block_float, 8)),
    "bfp4": Encoding("bfp4", (Part(16, 8), _EXPONENTS), functools.partial(_block_float, 4)),
}
