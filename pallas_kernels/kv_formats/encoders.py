"""Each codec inside the rope kernel: one head of a few adjacent tokens goes from registers to pool.

The rows arrive in `row_layout`. Stores skip shared memory, since most are too small for a copy.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.kv_formats import codecs, registers
from pallas_kernels.kv_formats.registers import columns
from pallas_kernels.mosaic import Ref
from pallas_kernels.target import Target

_Encoded = tuple[jax.Array, Any, list[jax.Array]]  # Codes [T, n], their layout, and scales [T].


def row_layout(tokens: int, lanes: int = 32) -> Any:
    """A warp a token, so that nothing is summed across warps. Spare warps and lanes repeat."""
    warps = (-3,) if tokens > 1 else (plgpu.Replicated(4),)
    spare = (plgpu.Replicated(32 // lanes),) if lanes < 32 else ()
    tiling = plgpu.Tiling(((min(tokens, 4), lanes), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(*spare, -2), vector_dim=-1)


def store(codec: codecs.Codec, x: jax.Array, parts: list[Ref], spare: Ref, target: Target) -> None:
    """Writes float32 x [T, D] as codes [T, n] and any scales [m, T]. `spare` is int32 like x."""
    codes, layout, scales = _ENCODERS[type(codec)](codec.saturate(x), spare, target)
    registers.store(parts[0], codes.astype(parts[0].dtype), layout, target)
    per_row = row_layout(len(x)).reduce(1)
    for index, scale in enumerate(scales):
        registers.store(parts[1].at[index], scale.astype(parts[1].dtype), per_row, target)


def _fp8(x: jax.Array, spare: Ref, target: Target) -> _Encoded:
    return codecs.paired(codecs.e4m3_codes(x)), row_layout(len(x)), []


def _block_float(x: jax.Array, spare: Ref, target: Target) -> _Encoded:
    layout, largest, shared = row_layout(len(x)), [], []
    first = plgpu.broadcasted_iota(jnp.int32, (len(x), 32), 1, layout=layout) < codecs.BLOCK
    for fields in columns(codecs.exponent_fields(x), 32):  # A warp spans two blocks.
        both = [jnp.where(first, fields, 0).max(axis=1), jnp.where(first, 0, fields).max(axis=1)]
        largest += both
        shared.append(jnp.where(first, _spread(both[0], fields), _spread(both[1], fields)))
    return codecs.paired(codecs.block_codes(x, jnp.concatenate(shared, axis=1))), layout, largest


def _int8(x: jax.Array, spare: Ref, target: Target) -> _Encoded:
    scale = codecs.half_bits(jnp.abs(x).max(axis=1) * (1 / 127))
    codes = codecs.scaled_codes(x, _spread(codecs.half_values(scale), x))
    return codecs.paired(codes), row_layout(len(x)), [scale]


def _rotated3(x: jax.Array, spare: Ref, target: Target) -> _Encoded:
    size, codes, scales = min(x.shape[1], codecs.ROTATED), [], []
    for y in columns(registers.hadamard(x, row_layout(len(x)), target), size):
        scales.append(codecs.half_bits(jnp.sqrt((y * y).sum(axis=1) * (1 / size))))
        codes.append(codecs.level_codes(y, _spread(codecs.half_values(scales[-1]), y)))
    # A byte gathers codes from several lanes, so they are dealt out again, a strip at a time.
    spare[...] = jnp.concatenate(codes, axis=1)
    plgpu.commit_smem()
    width = codecs.RUN // 8
    layout = row_layout(len(x), width)
    runs = columns(plgpu.load(spare, layout=layout, optimized=False), codecs.RUN)
    strips = [strip for run in runs for strip in codecs.packed_strips(columns(run, width))]
    return jnp.concatenate(strips, axis=1), layout, scales


def _spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, [0]), row_layout(len(like)))


_ENCODERS: dict[type[codecs.Codec], Callable[[jax.Array, Ref, Target], _Encoded]] = {
    codecs.Fp8: _fp8,
    codecs.BlockFloat: _block_float,
    codecs.Int8: _int8,
    codecs.Rotated3: _rotated3,
}
