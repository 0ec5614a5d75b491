"""Weight matrices as `matmul` reads them. Each is a pytree, and stands for a matrix [N, K]."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.formats import lanes, plain
from pallas_kernels.formats.layouts import LAYOUTS, Fields

ALIGN = 128  # The kernels see N and K padded with zeros to a multiple of this.
RUN = 16  # Inputs that the CPU adds in one pass. LLVM does not vectorise a longer one.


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
    """A quantised matrix, in the order that the kernel wants. `formats/layouts.py` gives it."""

    words: jax.Array  # uint32 [N / 64, spans, words a span]
    gain: jax.Array | None  # float32 [N], which multiplies each output
    format: str = dataclasses.field(metadata={"static": True})  # A key of LAYOUTS.
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        values = _values(self, LAYOUTS[self.format].unpack(self.words), self.gain)
        return values[: self.shape[0]].astype(dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        gain = None if self.gain is None else self.gain.at[ids].get(mode="clip")
        return _values(self, LAYOUTS[self.format].unpack_rows(self.words, ids), gain)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedRows:
    """A quantised matrix for an accelerator without kernels, as `formats/plain.py` stores it."""

    fields: dict[str, jax.Array]
    gain: jax.Array | None
    format: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        values = _values(self, plain.unpack(LAYOUTS[self.format], self.fields), self.gain)
        return values[: self.shape[0]].astype(dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        gain = None if self.gain is None else self.gain.at[ids].get(mode="clip")
        return _values(self, plain.take_rows(LAYOUTS[self.format], self.fields, ids), gain)


def _values(weight: Packed | PackedRows, fields: Fields, gain: jax.Array | None) -> jax.Array:
    values = LAYOUTS[weight.format].values(fields)[:, : weight.shape[1]]
    return values if gain is None else values * gain[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lanes:
    """A bfloat16 or quantised matrix for the native library, as `formats/lanes.py` stores it."""

    words: jax.Array  # uint32 [N / 16, spans, 16 * words a span]
    gain: jax.Array | None
    format: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        return self._values(None, self.gain)[: self.shape[0]].astype(dtype)

    def rows(self, ids: jax.Array) -> jax.Array:
        """float32 [len(ids), K]"""
        return self._values(ids, None if self.gain is None else self.gain.at[ids].get(mode="clip"))

    def _values(self, ids: jax.Array | None, gain: jax.Array | None) -> jax.Array:
        values = lanes.values(self.format, self.words, ids)[:, : self.shape[1]]
        return values if gain is None else values * gain[:, None]


Matrix = Dense | Transposed | Packed | PackedRows | Lanes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """Matrices of different formats with their outputs side by side. One kernel reads them all."""

    parts: tuple[Matrix, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        return jnp.concatenate([part.dequantize(dtype) for part in self.parts])


Weight = Matrix | Stacked


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """E matrices of one shape and format, as one whose arrays all have a leading axis E."""

    matrices: Matrix

    @property
    def count(self) -> int:
        return int(jax.tree.leaves(self.matrices)[0].shape[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrices.shape

    def __getitem__(self, index: jax.Array | int) -> Matrix:
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), self.matrices)


def stack(weights: Sequence[Weight]) -> Weight:
    return weights[0] if len(weights) == 1 else Stacked(sum(map(parts_of, weights), ()))


def parts_of(weight: Weight) -> tuple[Matrix, ...]:
    return weight.parts if isinstance(weight, Stacked) else (weight,)
