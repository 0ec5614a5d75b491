"""Each codec inside the attention kernel: a page in shared memory becomes a bfloat16 tile."""

import abc
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.kv_formats import codecs, registers
from pallas_kernels.kv_formats.registers import columns
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref
from pallas_kernels.target import Target

_WORDS = 64  # Of a row, that are decoded at once. More would not fit beside attention's sums.

Pieces = Iterator[tuple[int, jax.Array]]  # Some columns of a tile, after the first one's index.


class Decoder(abc.ABC):
    def __init__(self, target: Target) -> None:
        self._target = target

    def fill(self, tile: Ref, parts: list[Ref], written: jax.Array | None) -> None:
        for first, piece in self.pieces(parts, written):
            tile[:, first : first + piece.shape[1]] = piece

    @abc.abstractmethod
    def pieces(self, parts: list[Ref], written: jax.Array | None) -> Pieces:
        """Of [PAGE_SIZE, D]. Whatever their bytes, rows from `written` on must come out finite."""

    def gain(self, parts: list[Ref]) -> jax.Array | float:
        """For keys: what the tile's scores [64, PAGE_SIZE] must still be multiplied by."""
        return 1.0

    def restore(self, x: jax.Array, layout: Any) -> jax.Array:
        """For values: `Codec.restore`."""
        return x

    def _bytes(self, convert: Any, words: Ref) -> Pieces:
        """The words' low bytes are the first half of a row."""
        half = words.shape[1]
        size = half if half % _WORDS else _WORDS
        for first in range(0, half, size):
            loaded = plgpu.load(words.at[:, first : first + size], layout=WGMMA)
            low, high = (convert(loaded, byte, self._target) for byte in (0, 1))
            if size == half:
                yield 0, jnp.concatenate([low, high], axis=1)
            else:
                yield from ((first, low), (half + first, high))


class Fp8(Decoder):
    def pieces(self, parts: list[Ref], written: jax.Array | None) -> Pieces:
        return self._bytes(registers.e4m3, parts[0])


class BlockFloat(Decoder):
    def pieces(self, parts: list[Ref], written: jax.Array | None) -> Pieces:
        for first, piece in self._bytes(registers.sixty_fourths, parts[0]):
            blocks = []
            for index, block in enumerate(columns(piece, codecs.BLOCK), first // codecs.BLOCK):
                bits = (_scales(parts[1].at[index], written) << 7).astype(jnp.uint16)
                scales = lax.bitcast_convert_type(bits, jnp.bfloat16)
                blocks.append(block * _spread(scales, block.shape))
            yield first, jnp.concatenate(blocks, axis=1)


class Int8(Decoder):
    def pieces(self, parts: list[Ref], written: jax.Array | None) -> Pieces:
        return self._bytes(registers.sixty_fourths, parts[0])

    def gain(self, parts: list[Ref]) -> jax.Array:
        bits = plgpu.load(parts[1].at[0], layout=WGMMA.reduce(0), optimized=False)
        gains = lax.broadcast_in_dim(codecs.half_values(bits) * 64, (64, len(bits)), [1])
        return plgpu.layout_cast(gains, WGMMA)


class Rotated3(Decoder):
    def pieces(self, parts: list[Ref], written: jax.Array | None) -> Pieces:
        size = 3 * codecs.RUN // 8  # A run's bytes.
        runs = parts[0].shape[1] // size
        for run in range(runs):
            index = run * parts[1].shape[0] // runs
            rms = codecs.half_values(_scales(parts[1].at[index], written).astype(jnp.uint16))
            own = parts[0].at[:, run * size : (run + 1) * size]
            packed = plgpu.load(own, layout=WGMMA, optimized=False).astype(jnp.uint16)
            *numbers, signs = columns(packed, size // 3)
            levels = [_spread((rms * x).astype(jnp.bfloat16), signs.shape) for x in codecs.LEVELS]
            strips = [
                registers.signed_level(numbers[i // 4], signs, levels, i, self._target)
                for i in range(8)
            ]
            yield run * codecs.RUN, jnp.concatenate(strips, axis=1)

    def restore(self, x: jax.Array, layout: Any) -> jax.Array:
        return registers.hadamard(x, layout, self._target)


DECODERS: dict[type[codecs.Codec], type[Decoder]] = {
    codecs.Fp8: Fp8,
    codecs.BlockFloat: BlockFloat,
    codecs.Int8: Int8,
    codecs.Rotated3: Rotated3,
}


def _scales(ref: Ref, written: jax.Array | None) -> jax.Array:
    """int32 [PAGE_SIZE]: each row's scale bits, and zero from row `written` on."""
    bits = plgpu.load(ref, layout=PER_ROW, optimized=False).astype(jnp.int32)
    if written is None:
        return bits
    rows = plgpu.broadcasted_iota(jnp.int32, bits.shape, 0, layout=PER_ROW)
    return jnp.where(rows < written, bits, 0)


def _spread(per_row: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, shape, [0]), WGMMA)
