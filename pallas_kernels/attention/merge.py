"""The kernel that weighs a token's splits by their masses. A warp takes part of one head."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import round_up
from pallas_kernels.attention.flash import Job, gated
from pallas_kernels.kv_formats import registers
from pallas_kernels.kv_formats.codecs import ROTATED
from pallas_kernels.mosaic import Ref

_AT_ONCE = 16  # Splits that the merge holds in registers. It reads more only if they have pages.


class _Sums(NamedTuple):
    peak: jax.Array  # The other two are in units of 2 ** peak.
    mass: jax.Array
    values: jax.Array


def merge(
    job: Job,
    parts: jax.Array,
    log_masses: jax.Array,
    starts: jax.Array,
    gates: jax.Array | None,
    sinks: jax.Array | None,
    heads: int,
) -> jax.Array:
    """From parts [B, J, splits, R, D]. For a large batch, a block takes up to four heads."""
    (batch, kv_heads, count, rows, size), width = parts.shape, job.width
    group, piece, copies = heads // kv_heads, min(size, ROTATED), job.splits.copies(rows)
    together = math.gcd(group, 4) if job.splits.shares and width == 1 else 1
    layout = _layout(together)

    def body(
        parts_ref: Ref,
        log_masses_ref: Ref,
        starts_ref: Ref,
        gates_ref: Ref | None,
        sinks_ref: Ref | None,
        out_ref: Ref,
    ) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head") * together
        sequence, offset = lax.div(token, width), lax.rem(token, width)
        kv_head, row = lax.div(head, group), lax.rem(head, group) * width + offset
        own, column = pl.ds(head, together), lax.axis_index("piece") * piece
        mosaic.wait_for_earlier_kernels(job.target, brief=True)
        last = job.splits.last(starts_ref[sequence] + (width - 1 if job.mask.whole_run else offset))

        def gather(first: Any) -> _Sums:
            # A split with no page wrote nothing, so the last real one is read again with no weight.
            logs, values = [], []
            for split in (jnp.minimum(first + i, last) for i in range(min(count, _AT_ONCE))):
                place, copy = (sequence, kv_head, split), lax.rem(split, copies)
                masses = log_masses_ref.at[*place, pl.ds(copy * rows + row, together)]
                part = parts_ref.at[*place, pl.ds(row, together), pl.ds(column, piece)]
                logs.append(_load(masses, layout.reduce(1)))
                values.append(_load(part, layout))
            return _weighted(logs, values, last - first)

        sums = gather(0)
        if count > _AT_ONCE:
            turns = lax.div(last, _AT_ONCE) + 1
            sums = lax.fori_loop(1, turns, lambda i, so: _joined(so, gather(i * _AT_ONCE)), sums)
        mass = sums.mass
        if sinks_ref is not None:
            sink = _load(sinks_ref.at[own], layout.reduce(1))
            mass += jnp.exp2(sink * math.log2(math.e) - sums.peak)
        out = job.pages.restore(_times(sums.values, 1 / mass), layout)
        if gates_ref is not None:
            out = gated(out, gates_ref.at[:, token, own, pl.ds(size + column, piece)], layout)
        destination = out_ref.at[token, own, pl.ds(column, piece)]
        registers.store(destination, out.astype(out_ref.dtype), layout, job.target)

    padded = round_up(batch * width, job.target.row_multiple)
    out_type = jax.ShapeDtypeStruct((padded, heads, size), jnp.bfloat16)
    grid = {"token": batch * width, "head": heads // together, "piece": size // piece}
    run = mosaic.kernel(body, "attention_merge", job.target, grid, out_type=out_type)
    by_head = None if gates is None else gates.reshape(*gates.shape[:2], -1, 2 * size)
    return run(parts, log_masses, starts, by_head, sinks).reshape(padded, -1)


def _layout(rows: int) -> Any:
    warps = (plgpu.Replicated(4 // rows),) * (rows < 4) + (-3,) * (rows > 1)
    tiling = plgpu.Tiling(((rows, 64), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(-2,), vector_dim=-1)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _times(x: jax.Array, per_row: jax.Array) -> jax.Array:
    return x * lax.broadcast_in_dim(per_row, x.shape, [0])


def _weighted(logs: list[jax.Array], values: list[jax.Array], last: jax.Array) -> _Sums:
    peak = functools.reduce(jnp.maximum, logs)
    real = (jnp.broadcast_to(i <= last, peak.shape) for i in range(len(logs)))
    weights = [jnp.where(next(real), jnp.exp2(log - peak), 0.0) for log in logs]
    terms = map(_times, (x.astype(jnp.float32) for x in values), weights)
    return _Sums(peak, functools.reduce(jnp.add, weights), functools.reduce(jnp.add, terms))


def _joined(a: _Sums, b: _Sums) -> _Sums:
    peak = jnp.maximum(a.peak, b.peak)
    x, y = jnp.exp2(a.peak - peak), jnp.exp2(b.peak - peak)
    return _Sums(peak, a.mass * x + b.mass * y, _times(a.values, x) + _times(b.values, y))
