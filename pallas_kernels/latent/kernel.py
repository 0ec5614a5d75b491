"""The steps of latent attention in Mosaic GPU. Most are other ops' kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.attention import kernel as attention
from pallas_kernels.attention.pages import Fp8LatentPages, LatentPages
from pallas_kernels.attention.splits import Splits
from pallas_kernels.kv_formats import encoders, registers
from pallas_kernels.kv_formats.codecs import Fp8
from pallas_kernels.matmul.kernel import grouped_matmul, sliced_matmul
from pallas_kernels.matmul.tiles import grouped_rows
from pallas_kernels.mosaic import Ref
from pallas_kernels.pool import PAGE_SIZE, Pool, storable
from pallas_kernels.rope.kernel import across_rows
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN, Experts

_ROW = encoders.row_layout(1)


def latent_store(
    ranks: jax.Array,
    norms: jax.Array,
    rotation: jax.Array,
    pool: Pool,
    places: jax.Array,
    scales: jax.Array | None,
    rank: int,
    eps: float,
    target: Target,
) -> tuple[jax.Array, Pool]:
    """Two blocks a token: one for its query, and one for its row of the pool."""
    rows, query_rank = ranks.shape[1], len(norms) - rank
    pool_refs = jax.tree.map(mosaic.new_ref, pool)

    def body(inputs: list[Ref], query_ref: Ref) -> None:
        ranks_ref, norms_ref, rotation_ref, places_ref, scales_ref = inputs
        row, part = lax.axis_index("row"), lax.axis_index("part")
        mosaic.wait_for_earlier_kernels(target)

        @pl.when(part == 0)
        def _() -> None:
            query = _query(ranks_ref, norms_ref.at[:query_rank], row, eps)
            query_ref[row] = query.astype(query_ref.dtype)

        @pl.when((part == 1) & (row < places.size))
        def _() -> None:
            place = places_ref[row]
            entry = _entry(ranks_ref, norms_ref, rotation_ref, pl.ds(row, 1), rank, eps, target)
            (pool_ref,) = jax.tree.leaves(pool_refs)
            destination = pool_ref.at[
                lax.div(place, PAGE_SIZE), pl.ds(lax.rem(place, PAGE_SIZE), 1)
            ]
            if isinstance(pool, tuple):
                entry = entry if scales_ref is None else entry / scales_ref[0]
                encoders.store(Fp8(), entry, [destination], None, target)
            else:
                registers.store(destination, entry.astype(destination.dtype), _ROW, target)

    out_type = jax.ShapeDtypeStruct((rows, query_rank), jnp.bfloat16)
    run = mosaic.kernel(body, "latent_store", target, {"row": rows, "part": 2}, out_type=out_type)
    queries = run([ranks, norms, rotation, places.reshape(-1), scales])
    return queries, jax.tree.map(mosaic.freeze, pool_refs)


def _query(ranks_ref: Ref, norm_ref: Ref, row: jax.Array, eps: float) -> jax.Array:
    (size,) = norm_ref.shape
    vector = next(width for width in (4, 2, 1) if size % (128 * width) == 0)
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=vector)
    x = _total(ranks_ref, row, pl.ds(0, size), layout)
    factor = lax.rsqrt((x * x).sum() * (1 / size) + eps)
    return x * factor * plgpu.load(norm_ref, layout=layout, optimized=False)


def _entry(
    ranks_ref: Ref,
    norms_ref: Ref,
    rotation_ref: Ref,
    row: Any,
    rank: int,
    eps: float,
    target: Target,
) -> jax.Array:
    """float32 [1, C + T]: a token's normalised latent, and its rotated key."""
    (end,), rotary = norms_ref.shape, rotation_ref.shape[1] // 2
    latent = _total(ranks_ref, row, pl.ds(end - rank, rank), _ROW)
    key = _rotated(_total(ranks_ref, row, pl.ds(end, rotary), _ROW), rotation_ref, row, target)
    factor = lax.rsqrt((latent * latent).sum(axis=1) * (1 / rank) + eps)
    latent *= lax.broadcast_in_dim(factor, latent.shape, [0])
    latent *= across_rows(norms_ref.at[pl.ds(end - rank, rank)], 1)
    return jnp.concatenate([storable(latent), key], axis=1)


def _rotated(x: jax.Array, rotation_ref: Ref, row: Any, target: Target) -> jax.Array:
    both = plgpu.load(rotation_ref.at[row], layout=_ROW, optimized=False)
    cos, sin = registers.columns(both, x.shape[1])
    return x * cos + registers.partner(x, 1, _ROW, target) * sin


def _total(ranks_ref: Ref, row: Any, columns: Any, layout: Any) -> jax.Array:
    parts = (ranks_ref.at[split, row, columns] for split in range(ranks_ref.shape[0]))
    return functools.reduce(jnp.add, (plgpu.load(p, layout=layout, optimized=False) for p in parts))


def head_products(x: jax.Array, weights: Experts, target: Target) -> jax.Array:
    """x [H, M, K], each head times its own matrix -> float32 [H, M, N]"""
    heads, tokens, inputs = x.shape
    rows = grouped_rows(tokens, target)
    x = pad_to(x, round_up(tokens, rows), inputs)
    owners = jnp.arange(heads).repeat(x.shape[1] // rows)
    out = grouped_matmul(x.reshape(-1, inputs), (weights,), owners, rows, False, target)[0]
    return out.reshape(*x.shape[:2], out.shape[1])[:, :tokens, : weights.shape[0]]


def decoded_queries(
    partials: jax.Array, gains: jax.Array, rotation: jax.Array, keys: Experts, target: Target
) -> jax.Array:
    """Scaled queries [M or more, H, C + T], in two kernels that overlap their neighbours.

    A block of the first takes one head of a token. It rotates the head's last values into their
    place, and leaves the others for the second, which takes them into the latent's space.
    """
    (rank, plain), rotary, count = keys.shape, rotation.shape[1] // 2, partials.shape[1]
    tile, padded = grouped_rows(count, target), round_up(plain, ALIGN)

    def body(partials_ref: Ref, gains_ref: Ref, rotation_ref: Ref, *outs: Ref) -> None:
        row, head = pl.ds(lax.axis_index("row"), 1), lax.axis_index("head")
        mosaic.wait_for_earlier_kernels(target, brief=True)
        whole = _total(partials_ref, row, pl.ds(head * (plain + rotary), plain + rotary), _ROW)
        x, gain = whole[:, :plain], gains_ref[lax.axis_index("row")]
        if padded > plain:
            zeros = plgpu.layout_cast(jnp.zeros((1, padded - plain), x.dtype), _ROW)
            x = jnp.concatenate([x, zeros], axis=1)
        rotated = _rotated(whole[:, plain:], rotation_ref, row, target)
        starts = head * padded, head * (rank + rotary) + rank
        for out, start, values in zip(outs, starts, (x, rotated), strict=True):
            place = out.at[row, pl.ds(start, values.shape[1])]
            registers.store(place, (values * gain).astype(out.dtype), _ROW, target)

    shapes = ((round_up(count, tile), keys.count * size) for size in (padded, rank + rotary))
    out_type = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    grid = {"row": count, "head": keys.count}
    run = mosaic.kernel(body, "latent_queries", target, grid, out_type=out_type)
    x, queries = run(partials, gains, rotation)
    return sliced_matmul(x, keys, tile, target, queries).reshape(len(x), keys.count, -1)


def value_products(x: jax.Array, weights: Experts, target: Target) -> jax.Array:
    """`head_products` on heads that lie side by side: [M, H * C] -> [M, H * V]"""
    return sliced_matmul(x, weights, grouped_rows(len(x), target), target)[: len(x)]


def attend(
    queries: jax.Array,
    pool: Pool,
    table: jax.Array,
    starts: jax.Array,
    scales: jax.Array | None,
    heads: int,
    width: int,
    rank: int,
    target: Target,
    prefill: bool,
    splits: Splits | None = None,
) -> jax.Array:
    """Scaled queries [B or more, 1, R, C + T] -> [M, H * C]"""
    packed = isinstance(pool, tuple)
    pages = Fp8LatentPages(pool, rank, target) if packed else LatentPages(pool, rank)
    arrays = (queries, pages, table, starts, scales, None)
    return attention.attend(*arrays, heads, width, 1.0, target, prefill, splits)
