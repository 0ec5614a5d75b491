"""For each weight layout: its buffers, how a tile is fetched, and how it becomes bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import arith
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import PER_ROW, WGMMA, Ref, swizzled
from pallas_kernels.weights import BITS, GROUP, TILE_N, Dense, Packed, Weight

_BF16_128 = 0x4300  # With this exponent, the seven mantissa bits count whole numbers.


class DenseDecoder:
    bits = 16

    def buffers(self, stages: int, depth: int) -> list[Any]:
        return [swizzled((stages, TILE_N, depth), jnp.bfloat16)]

    def sources(self, refs: list[Ref], panel: jax.Array, step: jax.Array, depth: int) -> list[Ref]:
        """The part of each of the weight's arrays that fills one stage of each buffer."""
        return [refs[0].at[pl.ds(panel * TILE_N, TILE_N), pl.ds(step * depth, depth)]]

    def operand(self, stage: list[Ref]) -> Ref:
        """[64, depth], as the tensor core's left operand."""
        return stage[0]


class PackedDecoder:
    def __init__(self, format: str, backend: Backend) -> None:
        self.bits = BITS[format]
        self._strip = GROUP * 16 // self.bits
        self._field = _field if backend is Backend.INTERPRET else _paired_field

    def buffers(self, stages: int, depth: int) -> list[Any]:
        return [
            swizzled((stages, depth // self._strip, TILE_N, GROUP), jnp.uint16, swizzle=64),
            plgpu.SMEM((stages, depth // GROUP, TILE_N), jnp.float16),
        ]

    def sources(self, refs: list[Ref], panel: jax.Array, step: jax.Array, depth: int) -> list[Ref]:
        counts = (depth // self._strip, depth // GROUP)
        return [ref.at[panel, pl.ds(step * n, n)] for ref, n in zip(refs, counts, strict=True)]

    def operand(self, stage: list[Ref]) -> jax.Array:
        strips, scales = stage
        groups: list[jax.Array] = []
        for strip in range(strips.shape[0]):
            words = plgpu.load(strips.at[strip], layout=WGMMA)
            for shift in range(0, 16, self.bits):
                scale = plgpu.load(scales.at[len(groups)], layout=PER_ROW)
                scale = scale.astype(jnp.float32).astype(jnp.bfloat16)
                codes = self._codes(words, shift)
                groups.append(codes * lax.broadcast_in_dim(scale, codes.shape, [0]))
        return jnp.concatenate(groups, axis=1)

    def _codes(self, words: jax.Array, shift: int) -> jax.Array:
        if self.bits == 4:
            return self._field(words, shift, 0x0F) - 136
        # The sign bit lands in the exponent, so the second term is 128 or 256.
        return self._field(words, shift, 0x7F) - self._field(words, shift, 0x80)


Decoder = DenseDecoder | PackedDecoder


def decoder_for(weight: Weight, backend: Backend) -> Decoder:
    if isinstance(weight, Packed):
        return PackedDecoder(weight.format, backend)
    if isinstance(weight, Dense):
        return DenseDecoder()
    raise TypeError(f"the kernel cannot read a {type(weight).__name__} weight")


def _field(words: jax.Array, shift: int, mask: int) -> jax.Array:
    """128 + a bit field of each word, as bfloat16, with no conversion instruction."""
    return lax.bitcast_convert_type(((words >> shift) & mask) | _BF16_128, jnp.bfloat16)


def _paired_field(words: jax.Array, shift: int, mask: int) -> jax.Array:
    """`_field` on both words of a register at once: the GPU has no 16-bit vector shift."""
    result = plgpu.ShapeDtypeStruct(words.shape, jnp.bfloat16, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def extract(_: Any, fragments: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        pair = ir.VectorType.get((2,), ir.BF16Type.get())
        registers = np.empty_like(fragments.registers)
        for index, register in np.ndenumerate(fragments.registers):
            bits = arith.shrui(mgpu.utils.bitcast(register, i32), mgpu.c(shift, i32))
            bits = mgpu.utils.llvm.inline_asm(
                i32,
                [bits],
                f"lop3.b32 $0, $1, {mask * 0x10001}, {_BF16_128 * 0x10001}, 0xEA;",  # a & b | c
                "=r,r",
            )
            registers[index] = mgpu.utils.bitcast(bits, pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments.layout, _is_signed=None)

    return extract(words)
