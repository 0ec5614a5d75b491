"""Weight matrices as `matmul` reads them. Each is a pytree, and stands for a matrix [N, K]."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.arrays import pad_to, round_up, rounded
from pallas_kernels.backend import Backend

GROUP = 32  # Inputs that share one scale.
TILE_N = 64  # Outputs in one tensor-core instruction.
ALIGN = 128  # The kernels see N and K padded with zeros to a multiple of this.
RUN = 16  # Inputs that the CPU adds in one pass. LLVM does not vectorise a longer one.
BITS = {"q8_0": 8, "q4_0": 4}

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    values: jax.Array  # [N, K], padded only for the kernels
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        return self.values[: self.shape[0], : self.shape[1]].astype(dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        return self.values.at[ids].get(mode="clip")[:, : self.shape[1]].astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed:
    """bfloat16 for a CPU, inputs first. As integers, since XLA copies bfloat16 to slice it."""

    bits: jax.Array  # uint16 [K, N], with K padded to a multiple of RUN
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        return self.bits[: self.shape[1]].view(jnp.bfloat16).T.astype(dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        return widen(self.bits.at[:, ids].get(mode="clip")[: self.shape[1]].T)


def widen(bits: jax.Array) -> jax.Array:
    """The float32 values of bfloat16 bits."""
    return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """ggml's Q8_0 or Q4_0 numbers, in the order that the kernel wants them.

    A strip of 32 words holds 16 / bits consecutive groups of one output, the first in the lowest
    bits. One shift and mask therefore yields a whole group already in the tensor core's register
    layout. The strips of 64 outputs lie together, so a block of the kernel reads one run of
    memory. Q8_0 codes are two's complement, and Q4_0 codes are offset by 8.
    """

    words: jax.Array  # uint16 [N / 64, strips, 64, 32]
    scales: jax.Array  # float16 [N / 64, K / 32, 64]
    format: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        """Exact in float32. In bfloat16 the scale is rounded and then the product."""
        words = self.words.transpose(0, 2, 1, 3).reshape(-1, self.words.shape[1], GROUP)
        scales = self.scales.transpose(0, 2, 1).reshape(len(words), -1)
        return self._decode(words, scales, dtype)[: self.shape[0]]

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        tile, row = ids // TILE_N, ids % TILE_N
        return self._decode(self.words[tile, :, row], self.scales[tile, :, row], jnp.float32)

    def _decode(self, words: jax.Array, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
        bits = BITS[self.format]
        shifts = jnp.arange(0, 16, bits)[:, None]
        fields = (words[:, :, None].astype(jnp.int32) >> shifts) & ((1 << bits) - 1)
        codes = fields - 8 if self.format == "q4_0" else (fields ^ 128) - 128
        values = codes.reshape(*scales.shape, GROUP).astype(dtype) * scales[..., None].astype(dtype)
        return values.reshape(len(words), -1)[:, : self.shape[1]]


Weight = Dense | Transposed | Packed


def leading_axes(weight: Weight, outputs: T, inputs: T) -> tuple[T, T]:
    """Orders two labels as the first two axes of each of the weight's arrays are ordered."""
    return (inputs, outputs) if isinstance(weight, Transposed) else (outputs, inputs)


def pack(values: jax.Array, format: str, backend: Backend) -> Weight:
    """Turns a matrix [N, K] into a weight. `format` is a key of BITS or a float dtype's name."""
    n, k = values.shape
    if format == "bfloat16" and backend is Backend.PORTABLE and jax.default_backend() == "cpu":
        values = pad_to(values.astype(format), n, round_up(k, RUN))
        return Transposed(values.view(jnp.uint16).T, (n, k))
    if format not in BITS and backend is Backend.PORTABLE:
        return Dense(values.astype(format), (n, k))
    values = pad_to(values, round_up(n, ALIGN), round_up(k, ALIGN))
    if format not in BITS:
        return Dense(values.astype(format), (n, k))

    groups = values.astype(jnp.float32).reshape(len(values), -1, GROUP)
    fields, scales = _quantize_q4_0(groups) if format == "q4_0" else _quantize_q8_0(groups)
    bits = BITS[format]
    fields = fields.reshape(len(values) // TILE_N, TILE_N, -1, 16 // bits, GROUP)
    words = (fields << jnp.arange(0, 16, bits)[:, None]).sum(axis=3).astype(jnp.uint16)
    scales = scales.astype(jnp.float16).reshape(len(words), TILE_N, -1)
    return Packed(words.transpose(0, 2, 1, 3), scales.transpose(0, 2, 1), format, (n, k))


def _quantize_q8_0(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    peak = jnp.abs(groups).max(axis=-1, keepdims=True)
    # XLA's quotient can be an ulp off, which sends ties to the other code. Its remainder is exact
    # when written this way, and mends it.
    rough = rounded(peak / 127)
    scales = rough + (peak - 128 * rough + rough) / 127
    codes = lax.round(_scaled(groups, scales), lax.RoundingMethod.AWAY_FROM_ZERO)
    return codes.astype(jnp.int32) & 0xFF, scales


def _quantize_q4_0(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The value of largest magnitude takes the code -8, whatever its sign.
    peak = jnp.take_along_axis(groups, jnp.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)
    scales = peak / -8
    return jnp.minimum((_scaled(groups, scales) + 8.5).astype(jnp.int32), 15), scales


def _scaled(groups: jax.Array, scales: jax.Array) -> jax.Array:
    """groups / scales, rounded twice as ggml does it, and zero where the scale is zero."""
    inverse = jnp.where(scales == 0, 0, _reciprocal(scales))
    return rounded(groups * inverse)


def _reciprocal(x: jax.Array) -> jax.Array:
    """Correctly rounded, which a GPU's division is not."""
    bits = lax.bitcast_convert_type(1 / lax.optimization_barrier(x), jnp.int32)
    divisor, rough = (b & 0x7FFFFF | 0x800000 for b in (x.view(jnp.int32), bits))
    # The significands' product is nearly a power of two, so its low word is the exact error.
    excess = jnp.round(divisor * rough / divisor).astype(jnp.int32)
    return lax.bitcast_convert_type(bits - excess, jnp.float32)
