"""The Mosaic GPU head norms, rotation and cache write: a block for one head of a few tokens."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.kv_formats import KV_FORMATS, encoders, registers
from pallas_kernels.kv_formats.encoders import row_layout
from pallas_kernels.mosaic import Ref
from pallas_kernels.pool import PAGE_SIZE, Pool, head_dim_of, kv_heads_of, query_rows, storable
from pallas_kernels.target import Target

_PREFILL_TILE = 32
_PACKED_PREFILL_TILE = 16  # Encoding needs more registers and code a token.


@dataclass(frozen=True)
class _Shape:
    batch: int
    width: int
    heads: int
    kv_heads: int
    size: int
    gated: bool

    @classmethod
    def of(cls, qkv: jax.Array, pool: Pool, places: jax.Array, gated: bool) -> "_Shape":
        (batch, width), kv_heads, size = places.shape, kv_heads_of(pool), head_dim_of(pool)
        heads = (qkv.shape[-1] // size - 2 * kv_heads) // (1 + gated)
        return cls(batch, width, heads, kv_heads, size, gated)

    def column(self, head: jax.Array) -> jax.Array:
        """Where a head starts in `qkv`, counting queries, then keys, then values."""
        return (head + jnp.minimum(head, self.heads) if self.gated else head) * self.size

    @property
    def queries(self) -> tuple[int, int, int, int]:
        rows = query_rows(self.heads // self.kv_heads, self.width)
        return self.batch, self.kv_heads, rows, self.size

    @property
    def flat_queries(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((math.prod(self.queries[:3]), self.size), jnp.bfloat16)

    def query_row(self, token: jax.Array, head: jax.Array) -> jax.Array:
        group, width = self.heads // self.kv_heads, self.width
        block = lax.div(token, width) * self.kv_heads + lax.div(head, group)
        return block * self.queries[2] + lax.rem(head, group) * width + lax.rem(token, width)


def rope_store(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array | None,
    pool: jax.Array,
    places: jax.Array,
    eps: float,
    target: Target,
    prefill: bool,
    gated: bool,
) -> tuple[jax.Array, jax.Array]:
    shape = _Shape.of(qkv, pool, places, gated)
    heads, kv_heads, size = shape.heads, shape.kv_heads, shape.size
    tile = _PREFILL_TILE if prefill else 4  # Tokens a block.
    run = tile if prefill else 1  # Tokens that lie together in the pool, and so move in one copy.
    tokens = round_up(places.size, tile)
    pool_ref = mosaic.new_ref(pool.reshape(-1, size))

    def body(
        qkv_ref: Ref, norms_ref: Ref, rotation_ref: Ref, places_ref: Ref, q_ref: Ref, smem: Ref
    ) -> None:
        first, head = lax.axis_index("tile") * tile, lax.axis_index("head")
        mosaic.wait_for_earlier_kernels(target)
        x, angles = _load(shape, qkv_ref, rotation_ref, pl.ds(first, tile), head)
        turn = functools.partial(_turn, x, angles, norms_ref, head, heads, eps)
        pl.when(head >= heads + kv_heads)(lambda: _write(smem, list(map(storable, x))))
        pl.when(head < heads + kv_heads)(lambda: _write(smem, turn()))
        plgpu.commit_smem()

        def store_query(token: jax.Array, source: Ref) -> None:
            plgpu.copy_smem_to_gmem(source, q_ref.at[pl.ds(shape.query_row(token, head), run)])

        def store_entry(token: jax.Array, source: Ref) -> None:
            place, index = places_ref[token], head - heads
            block = lax.div(place, PAGE_SIZE) * kv_heads + lax.rem(index, kv_heads)
            row = (block * 2 + lax.div(index, kv_heads)) * PAGE_SIZE + lax.rem(place, PAGE_SIZE)
            plgpu.copy_smem_to_gmem(source, pool_ref.at[pl.ds(row, run)])

        for offset in range(0, tile, run):
            token, source = first + offset, smem.at[pl.ds(offset, run)]
            real = token < places.size
            pl.when(real & (head < heads))(functools.partial(store_query, token, source))
            pl.when(real & (head >= heads))(functools.partial(store_entry, token, source))
        plgpu.wait_smem_to_gmem(0)

    rows = max(tokens, qkv.shape[1])
    qkv, rotation = jax.tree.map(lambda x: pad_to(x, rows, x.shape[-1]), (qkv, rotation))
    queries = mosaic.kernel(
        body,
        "rope_store",
        target,
        {"tile": tokens // tile, "head": heads + 2 * kv_heads},
        out_type=shape.flat_queries,
        scratch_types=[plgpu.SMEM((tile, size), pool.dtype)],
    )(qkv, norms, rotation, places.reshape(-1))
    return queries.reshape(shape.queries), mosaic.freeze(pool_ref).reshape(pool.shape)


def rope_store_packed(
    qkv: jax.Array,
    norms: jax.Array | None,
    rotation: jax.Array | None,
    pool: Pool,
    places: jax.Array,
    scales: jax.Array | None,
    eps: float,
    target: Target,
    prefill: bool,
    kv_dtype: str,
    gated: bool,
) -> tuple[jax.Array, Pool]:
    """Results go straight from registers, so a block takes only tokens that lie together."""
    shape = _Shape.of(qkv, pool, places, gated)
    heads, kv_heads, tile = shape.heads, shape.kv_heads, _PACKED_PREFILL_TILE if prefill else 1
    pool_refs = jax.tree.map(mosaic.new_ref, pool)

    def body(inputs: list[Ref], q_ref: Ref, spare: Ref) -> None:
        qkv_ref, norms_ref, rotation_ref, places_ref, scales_ref = inputs
        first, head = lax.axis_index("tile") * tile, lax.axis_index("head")
        mosaic.wait_for_earlier_kernels(target)
        place = places_ref[first]
        x, angles = _load(shape, qkv_ref, rotation_ref, pl.ds(first, tile), head)

        def store(side: int, pieces: list[jax.Array]) -> None:
            block = (lax.div(place, PAGE_SIZE), head - (heads + side * kv_heads))
            tokens, (codes, *rest) = pl.ds(lax.rem(place, PAGE_SIZE), tile), pool_refs[side]
            parts = [codes.at[*block, tokens], *(ref.at[*block, :, tokens] for ref in rest)]
            entry = jnp.concatenate(pieces, axis=1)
            entry = entry if scales_ref is None else entry / scales_ref[side]
            encoders.store(KV_FORMATS[kv_dtype][side], entry, parts, spare, target)

        def store_query(pieces: list[jax.Array]) -> None:
            destination = q_ref.at[pl.ds(shape.query_row(first, head), tile)]
            query = jnp.concatenate(pieces, axis=1).astype(q_ref.dtype)
            registers.store(destination, query, row_layout(tile), target)

        @pl.when(head < heads + kv_heads)
        def _() -> None:
            turned = _turn(x, angles, norms_ref, head, heads, eps)
            pl.when(head < heads)(lambda: store_query(turned))
            pl.when(head >= heads)(lambda: store(0, turned))

        pl.when(head >= heads + kv_heads)(lambda: store(1, x))

    queries = mosaic.kernel(
        body,
        "rope_store",
        target,
        {"tile": places.size // tile, "head": heads + 2 * kv_heads},
        out_type=shape.flat_queries,
        scratch_types=[plgpu.SMEM((tile, shape.size), jnp.int32)],
    )([qkv, norms, rotation, places.reshape(-1), scales])
    return queries.reshape(shape.queries), jax.tree.map(mosaic.freeze, pool_refs)


def _load(
    shape: _Shape, qkv_ref: Ref, rotation_ref: Ref | None, tokens: Any, head: jax.Array
) -> tuple[list[jax.Array], list[jax.Array]]:
    """One head of these tokens, in pieces, and any cosines and sines.

    The pieces are the two halves of what rotates, then the rest. Either may be absent.
    """
    half, layout = (
        0 if rotation_ref is None else rotation_ref.shape[-1] // 2,
        row_layout(tokens.size),
    )
    spans = [(a, b - a) for a, b in itertools.pairwise((0, half, 2 * half, shape.size)) if a < b]

    def pieces(ref: Ref, start: Any, spans: list[tuple[int, int]]) -> list[jax.Array]:
        parts = (ref.at[tokens, pl.ds(start + offset, length)] for offset, length in spans)
        return [plgpu.load(part, layout=layout, optimized=False) for part in parts]

    partials = [pieces(qkv_ref.at[i], shape.column(head), spans) for i in range(qkv_ref.shape[0])]
    x = [functools.reduce(jnp.add, parts) for parts in zip(*partials, strict=True)]
    return x, pieces(rotation_ref, 0, spans[:2]) if half else []


def _turn(
    x: list[jax.Array],
    angles: list[jax.Array],
    norms_ref: Ref | None,
    head: jax.Array,
    heads: int,
    eps: float,
) -> list[jax.Array]:
    """Normalises and rotates the pieces of a query or a key."""
    if norms_ref is not None:
        squares = [piece * piece for piece in x]
        squares[:2] = [functools.reduce(jnp.add, squares[:2])]  # The halves share one reduction.
        sums = functools.reduce(jnp.add, (square.sum(axis=1) for square in squares))
        factor = lax.rsqrt(sums * (1 / norms_ref.shape[1]) + eps)
        scales = norms_ref.at[(head >= heads).astype(jnp.int32)]
        offsets = itertools.accumulate((piece.shape[1] for piece in x), initial=0)
        x = [
            piece
            * lax.broadcast_in_dim(factor, piece.shape, [0])
            * across_rows(scales.at[pl.ds(offset, piece.shape[1])], len(piece))
            for piece, offset in zip(x, offsets, strict=False)
        ]
    if not angles:
        return x
    (low, high, *still), (cos, sin) = x, angles
    return [low * cos - high * sin, high * cos + low * sin, *still]


def _write(smem: Ref, pieces: list[jax.Array]) -> None:
    # In one store: jax 0.11.2 misplaces a store to the right half of this buffer.
    smem[...] = jnp.concatenate(pieces, axis=1).astype(smem.dtype)


def across_rows(ref: Ref, rows: int) -> jax.Array:
    layout = row_layout(rows)
    values = plgpu.load(ref, layout=layout.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (rows, len(values)), [1]), layout)
