"""Steps that Pallas cannot express, as inline assembly. The interpreter runs a twin of each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.lib.mlir import ir
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.kv_formats import codecs
from pallas_kernels.mosaic import WGMMA
from pallas_kernels.target import Target

# Selectors that extend each word's low or high byte to 16 bits by copying its sign.
_SIGN_EXTEND = (0xA280, 0xB391)


def e4m3(words: jax.Array, byte: int, target: Target) -> jax.Array:
    """One byte of each word, from E4M3 to bfloat16."""
    if target.interpret:
        return codecs.e4m3_values(_byte(words, byte)).astype(jnp.bfloat16)
    return _assemble(
        words,
        f"prmt.b32 a, $1, 0, {_SIGN_EXTEND[byte]}",
        "shl.b32 a, a, 4",
        "and.b32 a, a, 0x87F087F0",  # The value times 2**-120, subnormals included.
        "mov.b32 b, 0x7B807B80",
        "mul.rn.bf16x2 $0, a, b",
    )


def sixty_fourths(words: jax.Array, byte: int, target: Target) -> jax.Array:
    """One byte of each word, from a sign and a magnitude m to the bfloat16 of m / 64."""
    if target.interpret:
        return (codecs.integer_values(_byte(words, byte)) / 64).astype(jnp.bfloat16)
    return _assemble(
        words,
        f"prmt.b32 a, $1, 0, {_SIGN_EXTEND[byte]}",
        "and.b32 a, a, 0x807F807F",  # A subnormal: m times 2**-133.
        "mov.b32 b, 0x7F007F00",
        "mul.rn.bf16x2 $0, a, b",
    )


def signed_level(
    numbers: jax.Array, signs: jax.Array, levels: list[jax.Array], strip: int, target: Target
) -> jax.Array:
    """A strip of `Rotated3`, from its bytes as uint16. The four levels are constant along rows."""
    shift = 2 * (strip % 4)
    if target.interpret:
        x = lax.select_n(numbers.astype(jnp.int32) >> shift & 3, *levels)
        return jnp.where(signs >> strip & 1, -x, x)
    return _assemble(
        [numbers, signs, *levels],
        "prmt.b32 a, $1, 0, 0x4420",
        f"shr.u32 a, a, {shift}",
        "and.b32 a, a, 0x0303",
        "mad.lo.u32 a, a, 0x22, 0x1010",  # Number n selects bytes 2 n and 2 n + 1 of b and c.
        "prmt.b32 b, $3, $4, 0x5410",
        "prmt.b32 c, $5, $6, 0x5410",
        "prmt.b32 a, b, c, a",
        f"shl.b32 b, $2, {15 - strip}",
        "lop3.b32 $0, b, 0x80008000, a, 0xEA",  # b & mask | a
    )


def hadamard(x: jax.Array, layout: Any, target: Target) -> jax.Array:
    """`Rotated3`'s rotation of float32 rows. In `layout`, a row must lie in adjacent lanes."""
    size, axis = min(x.shape[-1], codecs.ROTATED), x.ndim - 1
    tile = layout.to_mgpu().base_tile_shape[-1]
    column = plgpu.broadcasted_iota(jnp.int32, x.shape, axis, layout=layout)
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        if distance < tile:
            other = partner(x, distance, layout, target)
            x = jnp.where(column & distance == 0, x + other, other - x)
        else:
            pairs = [columns(pair, distance) for pair in columns(x, 2 * distance)]
            x = jnp.concatenate([y for a, b in pairs for y in (a + b, a - b)], axis)
    return x * size**-0.5


def columns(x: jax.Array, width: int) -> list[jax.Array]:
    """Cuts the last axis, at no cost if `width` is a multiple of the layout's tile."""
    return [x[..., i : i + width] for i in range(0, x.shape[-1], width)]


def store(ref: Any, x: jax.Array, layout: Any, target: Target) -> None:
    """A store to global memory that need not fill whole sectors, as jax 0.12's own must."""
    if target.interpret:
        ref[...] = x
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, destination: Any, fragments: Any) -> None:
        fragments.store_untiled(destination, optimized=False)

    write(ref, x)


def _byte(words: jax.Array, byte: int) -> jax.Array:
    return words.astype(jnp.int32) >> 8 * byte & 0xFF


def partner(x: jax.Array, distance: int, layout: Any, target: Target) -> jax.Array:
    """Column c takes the value of column c ^ distance, which is in the same tile."""
    if target.interpret:
        return jnp.flip(x.reshape(-1, 2, distance), axis=1).reshape(x.shape)
    length = layout.to_mgpu().vector_length

    def exchange(register: Any) -> Any:
        if distance >= length:
            return mgpu.utils.shfl_bfly(register, distance // length)
        sources = (index ^ distance for index in range(length))
        parts = [mgpu.utils.vector_slice(register, slice(i, i + 1)) for i in sources]
        return mgpu.utils.vector_concat(parts)

    return _map_registers(exchange, [x], x.dtype, layout)


def _assemble(arrays: jax.Array | list[jax.Array], *lines: str) -> jax.Array:
    """PTX over pairs of 16-bit elements. $1 onwards are the arrays, and $0 is two bfloat16."""
    arrays = jax.tree.leaves(arrays)
    text = "{\n.reg .b32 a, b, c;\n" + "".join(f"{line};\n" for line in lines) + "}"

    def compute(*registers: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        operands = [mgpu.utils.bitcast(register, i32) for register in registers]
        bits = mgpu.utils.llvm.inline_asm(i32, operands, text, "=r" + ",r" * len(operands))
        return mgpu.utils.bitcast(bits, ir.VectorType.get((2,), ir.BF16Type.get()))

    return _map_registers(compute, arrays, jnp.bfloat16, WGMMA)


def _map_registers(
    compute: Callable[..., Any], arrays: list[jax.Array], dtype: Any, layout: Any
) -> jax.Array:
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)
    def apply(_: Any, *fragments: Any) -> Any:
        registers = np.empty_like(fragments[0].registers)
        for index in np.ndindex(registers.shape):
            registers[index] = compute(*(f.registers[index] for f in fragments))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=fragments[0].layout, _is_signed=None
        )

    return apply(*arrays)
