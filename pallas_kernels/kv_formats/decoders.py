"""Each codec inside the attention kernel: a page in shared memory becomes a bfloat16 tile."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.kv_formats import codecs, registers
from pallas_kernels.kv_formats.registers import columns
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref
from pallas_kernels.target import Target


class Decoder(abc.ABC):
    def __init__(self, target: Target) -> None:
        self._target = target

    @abc.abstractmethod
    def tile(self, parts: list[Ref], written: jax.Array | None) -> jax.Array:
        """[PAGE_SIZE, D]. Whatever their bytes, rows from `written` on must come out finite."""

    def gain(self, parts: list[Ref]) -> jax.Array | float:
        """For keys: what the tile's scores [64, PAGE_SIZE] must still be multiplied by."""
        return 1.0

    def restore(self, x: jax.Array, layout: Any) -> jax.Array:
        """For values: `Codec.restore`."""
        return x

    def _bytes(self, convert: Any, words: Ref) -> jax.Array:
        loaded = plgpu.load(words, layout=WGMMA)
        return jnp.concatenate([convert(loaded, byte, self._target) for byte in (0, 1)], axis=1)


class Fp8(Decoder):
    def tile(self, parts: list[Ref], written: jax.Array | None) -> jax.Array:
        return self._bytes(registers.e4m3, parts[0])


class BlockFloat(Decoder):
    def tile(self, parts: list[Ref], written: jax.Array | None) -> jax.Array:
        blocks = columns(self._bytes(registers.sixty_fourths, parts[0]), codecs.BLOCK)
        for index, block in enumerate(blocks):
            bits = (_scales(parts[1].at[index], written) << 7).astype(jnp.uint16)
            blocks[index] *= _spread(lax.bitcast_convert_type(bits, jnp.bfloat16), block.shape)
        return jnp.concatenate(blocks, axis=1)


class Int8(Decoder):
    def tile(self, parts: list[Ref], written: jax.Array | None) -> jax.Array:
        return self._bytes(registers.sixty_fourths, parts[0])

    def gain(self, parts: list[Ref]) -> jax.Array:
        bits = plgpu.load(parts[1].at[0], layout=WGMMA.reduce(0), optimized=False)
        gains = lax.broadcast_in_dim(codecs.half_values(bits) * 64, (64, len(bits)), [1])
        return plgpu.layout_cast(gains, WGMMA)


class Rotated3(Decoder):
    def tile(self, parts: list[Ref], written: jax.Array | None) -> jax.Array:
        packed = plgpu.load(parts[0], layout=WGMMA, optimized=False).astype(jnp.uint16)
        strips = []
        for index, block in enumerate(columns(packed, packed.shape[1] // parts[1].shape[0])):
            rms = codecs.half_values(_scales(parts[1].at[index], written).astype(jnp.uint16))
            shape = (len(block), codecs.RUN // 8)
            levels = [_spread((rms * x).astype(jnp.bfloat16), shape) for x in codecs.LEVELS]
            for run in columns(block, 3 * shape[1]):
                *numbers, signs = columns(run, shape[1])
                strips += [
                    registers.signed_level(numbers[i // 4], signs, levels, i, self._target)
                    for i in range(8)
                ]
        return jnp.concatenate(strips, axis=1)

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
