"""Small layers with random inputs that together reach every kernel, in every format.

`jaxinfer check` runs them against the references, and the tests compile them for absent GPUs.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as ops
from pallas_kernels import segments
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.formats.encodings import ENCODINGS
from pallas_kernels.formats.layouts import LAYOUTS
from pallas_kernels.mailbox import pinned
from pallas_kernels.matmul import fp8
from pallas_kernels.partials import Mixture
from pallas_kernels.pool import PAGE_SIZE
from pallas_kernels.target import Target

MANY = 32  # Sequences.
# Of each sequence, and of the first, for which a split of attention takes several on any card.
_PAGES, _LONG = 9, 70
_HEAD_SIZES = (64, 128, 256)
_MATRIX = (256, 3072)
_BF16: dict[str, Any] = {"dtype": "bfloat16"}


@dataclass(frozen=True)
class Sample:
    """`inputs(target)` makes arrays that hold `sequences` sequences.

    `run(target, count, *arrays)` takes the first `count` of them, and gives a row for each.
    """

    name: str
    ops: tuple[str, ...]  # Whose kernels it runs, as their `Choice`s name them.
    prefill: bool
    sequences: int
    inputs: Callable[[Target], tuple[Any, ...]]
    run: Callable[..., jax.Array]


def samples(every: bool = False) -> Iterator[Sample]:
    """Each kind of kernel and each decoder. With `every`, also each combination of the two."""
    formats, pools = ("bfloat16", *LAYOUTS), (None, *ops.KV_FORMATS)
    for prefill in (False, True):
        yield from (product(format, prefill, gated=prefill) for format in formats)
        for format in formats if every else ("bfloat16", "q4_k", "iq2_xxs"):
            yield from (product(format, prefill, gated=not prefill), experts(format, prefill))
        yield from (stacked(prefill), squared(prefill))
        for size in _HEAD_SIZES:
            yield from (attention(size, kv_dtype, prefill) for kv_dtype in pools)
            yield attention(size, None, prefill, windowed=True)
        yield from (latent_attention(kv_dtype, prefill) for kv_dtype in (None, "fp8"))
        yield from (recurrence(delta, prefill) for delta in (True, False))
        yield recurrence(False, prefill, widened=True)
    yield two_grids()
    usual = [(128, None, False), (256, "fp8", False), (64, None, True)]
    for size, kv_dtype, sinks in itertools.product(_HEAD_SIZES, pools, (False, True)):
        if every or (size, kv_dtype, sinks) in usual:
            yield many_sequences(size, kv_dtype, sinks)
    yield from (latent_attention(kv_dtype, False, MANY) for kv_dtype in (None, "fp8"))
    yield from (
        many_rows(format, gated) for format in ("bfloat16", "q4_k") for gated in (False, True)
    )
    yield from map(fp8_rows, fp8.FORMATS)
    yield from (experts(format, True, rounds=True) for format in fp8.FORMATS)
    yield from (routing(scoring) for scoring in ("softmax", "sigmoid"))
    yield from (shared_expert(), latent_experts(), norm(), mixing_norm())
    yield from (sampling(), logprobs(), posting())
    yield from map(segment_attention, segments.HEAD_SIZES)


def _sample(name: str, names: str, prefill: bool, sequences: int, *rest: Any) -> Sample:
    return Sample(name + ", prefill" * prefill, tuple(names.split()), prefill, sequences, *rest)


def _normal(seed: int, *shape: int, dtype: Any = np.float32) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _rows(x: jax.Array, count: int, target: Target) -> jax.Array:
    """The first rows of [..., M, n], padded as a step pads them."""
    return pad_to(x[..., :count, :], round_up(count, target.row_multiple), x.shape[-1])


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_weight(seed: int, shape: tuple[int, int], format: str, target: Target) -> ops.Matrix:
    arrays = ops.random_encoded(jax.random.key(seed, impl="rbg"), format, shape)
    if format == "fp8_block":  # FP8 rows need scales that are constant over a checkpoint's blocks.
        (codes, scales), (height, width) = arrays, fp8.BLOCK
        down, across = height * len(scales) // shape[0], width * scales.shape[1] // shape[1]
        rows, columns = np.indices(scales.shape, sparse=True)
        arrays = codes, scales[rows - rows % down, columns - columns % across]
    if format in ENCODINGS:
        return ops.repack(format, arrays, shape, target)
    return ops.pack(arrays[0], format, target)


def _random_experts(seed: int, count: int, *how: Any) -> ops.Experts:
    each = [random_weight(seed * count + index, *how) for index in range(count)]
    return ops.Experts(jax.tree.map(lambda *parts: jnp.stack(parts), *each))


def product(format: str, prefill: bool, gated: bool) -> Sample:
    name = f"{'gated ' * gated}matmul {format}"
    if not gated:
        return _product(name, [format], prefill, _plain)
    # Decoding fuses the activation only for a wide matrix.
    shape = _MATRIX if prefill else (6144, 1024)
    return _product(name, [format] * 2, prefill, ops.gated_matmul, shape)


def two_grids() -> Sample:
    """A gate and an up whose formats have different tables."""
    return _product("gated matmul iq2_xs and iq3_s", ["iq2_xs", "iq3_s"], True, ops.gated_matmul)


def stacked(prefill: bool) -> Sample:
    """One kernel for matrices of several formats. Decoding so many rows takes other tiles."""

    def op(x: jax.Array, *weights: ops.Matrix, **how: Any) -> jax.Array:
        return _plain(x, ops.stack(weights), **how)

    return _product("stacked matmul", ["q4_k", "q6_k", "bfloat16"], prefill, op, streams=72)


def squared(prefill: bool) -> Sample:
    return _product("squared matmul", ["q8_0"], prefill, ops.squared_matmul)


def _plain(x: jax.Array, weight: ops.Weight, **how: Any) -> jax.Array:
    return ops.total(ops.matmul(x, weight, **how))


def _product(
    name: str,
    formats: list[str],
    prefill: bool,
    op: Callable[..., jax.Array],
    shape: tuple[int, int] = _MATRIX,
    streams: int = 24,
) -> Sample:
    width, sequences = (PAGE_SIZE, 4) if prefill else (1, streams)

    def inputs(target: Target) -> tuple[Any, ...]:
        weights = [random_weight(i, shape, one, target) for i, one in enumerate(formats)]
        return _normal(0, 256, shape[1], dtype=jnp.bfloat16), *weights

    def run(target: Target, count: int, x: jax.Array, *weights: ops.Weight) -> jax.Array:
        out = op(_rows(x, count * width, target), *weights, target=target, prefill=prefill)
        return out[: count * width].reshape(count, -1)

    return _sample(name, "matmul", prefill, sequences, inputs, run)


def many_rows(format: str, gated: bool) -> Sample:
    """Large enough for Hopper's persistent kernel, which one page alone does not take."""
    pages, shape = 20, (4096, 768)

    def inputs(target: Target) -> tuple[Any, ...]:
        weights = (random_weight(i, shape, format, target) for i in range(1 + gated))
        return _normal(0, pages * PAGE_SIZE, shape[1], dtype=jnp.bfloat16), *weights

    def run(target: Target, count: int, x: jax.Array, *weights: ops.Weight) -> jax.Array:
        op: Any = ops.gated_matmul if gated else ops.matmul
        return op(x[: count * PAGE_SIZE], *weights, target=target, prefill=True).reshape(count, -1)

    name = f"{'gated ' * gated}matmul {format}, {pages} pages"
    return _sample(name, "matmul", True, pages, inputs, run)


def _scheme(format: str, target: Target) -> fp8.Scheme | None:
    """Off Hopper, rows stay in bfloat16."""
    return ("block" if format == "fp8_block" else "token") if target.is_hopper else None


def fp8_rows(format: str) -> Sample:
    pages, shape = 20, (4096, 768)

    def inputs(target: Target) -> tuple[Any, ...]:
        x = _normal(0, pages * PAGE_SIZE, shape[1], dtype=jnp.bfloat16)
        return x, random_weight(0, shape, format, target)

    def run(target: Target, count: int, x: jax.Array, weight: ops.Weight) -> jax.Array:
        how = {"target": target, "prefill": True, "fp8_rows": _scheme(format, target)}
        return ops.matmul(x[: count * PAGE_SIZE], weight, **how).reshape(count, -1)

    return _sample(f"matmul {format}, FP8 rows", "matmul", True, pages, inputs, run)


def experts(format: str, prefill: bool, rounds: bool = False) -> Sample:
    width, sequences = (PAGE_SIZE, 4) if prefill else (1, 12)

    def inputs(target: Target) -> tuple[Any, ...]:
        tokens, shapes = width * sequences, [(256, 512), (256, 512), (512, 256)]
        ids = np.argsort(_normal(1, tokens, 4), axis=1)[:, :2].astype(np.int32)
        weights = (_random_experts(i, 4, shape, format, target) for i, shape in enumerate(shapes))
        return _normal(0, tokens, 512, dtype=jnp.bfloat16), ids, _normal(2, tokens, 2), *weights

    def run(target: Target, count: int, x: jax.Array, *arrays: Any) -> jax.Array:
        (ids, shares, gate, up, down), tokens = arrays, count * width
        arrays = (_rows(x, tokens, target), ids[:tokens], shares[:tokens], (gate, up), down)
        scheme = _scheme(format, target) if rounds else None
        out = ops.total(ops.mix_experts(*arrays, target=target, prefill=prefill, fp8_rows=scheme))
        return out[:tokens].reshape(count, -1)

    name = f"experts {format}" + ", FP8 rows" * rounds
    return _sample(name, "matmul", prefill, sequences, inputs, run)


def _pool_pages(count: int) -> int:
    return (count - 1) * _PAGES + _LONG


def _pages(width: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For these sequences: the page table, where each run starts, and its places in the pool."""
    table = np.zeros((count, 512), np.int32)  # As wide as a real one, since the splits follow that.
    order = np.random.default_rng(0).permutation(_pool_pages(count))
    table[0, :_LONG], table[1:, :_PAGES] = order[:_LONG], order[_LONG:].reshape(-1, _PAGES)
    usual = np.array([512, 0, 192] if width == PAGE_SIZE else [521, 0, 255], np.int32)
    starts = np.resize(usual, count)
    starts[0] += (_LONG - _PAGES) * PAGE_SIZE
    positions = starts[:, None] + np.arange(width, dtype=np.int32)
    pages = np.take_along_axis(table, positions // PAGE_SIZE, axis=1)
    return table, starts, pages * PAGE_SIZE + positions % PAGE_SIZE


def _rotation(rows: int, size: int) -> np.ndarray:
    angles = _normal(3, rows, size // 2)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def attention(size: int, kv_dtype: str | None, prefill: bool, windowed: bool = False) -> Sample:
    """A windowed one has sinks too."""
    mask = ops.AttentionMask(window=200, one_split=True) if windowed else ops.CAUSAL
    return _attention(", windowed" * windowed, size, kv_dtype, prefill, 3, mask, windowed)


def many_sequences(size: int, kv_dtype: str | None, sinks: bool) -> Sample:
    """On Hopper, they share out the blocks of their attention."""
    name = ", sinks" * sinks + f", {MANY} sequences"
    return _attention(name, size, kv_dtype, False, MANY, ops.CAUSAL, sinks)


def _attention(
    name: str,
    size: int,
    kv_dtype: str | None,
    prefill: bool,
    most: int,
    mask: ops.AttentionMask,
    has_sinks: bool,
) -> Sample:
    heads, kv_heads, width = (8, 2, 1) if most == MANY else (8, 4, PAGE_SIZE if prefill else 2)
    gated = size == 256 and not has_sinks  # As in the models that have gates.
    sinks = 4 + _normal(4, heads) if has_sinks else None
    scales = np.array([0.75, 1.5], np.float32) if kv_dtype == "fp8" else None

    def inputs(target: Target) -> tuple[Any, ...]:
        pool: Any = _normal(0, _pool_pages(most), kv_heads, 2, PAGE_SIZE, size, dtype=jnp.bfloat16)
        if kv_dtype:
            sides = (pool[:, :, side].astype(np.float32) for side in (0, 1))
            encoded = (c.encode(x) for c, x in zip(ops.KV_FORMATS[kv_dtype], sides, strict=True))
            pool = tuple((codes, *(s.swapaxes(2, 3) for s in steps)) for codes, *steps in encoded)
        qkv = _normal(1, 2, most * width, (heads * (1 + gated) + 2 * kv_heads) * size)
        norms = 1 + _normal(2, 2, size) / 4
        return qkv, norms, _rotation(most * width, 64), pool, *_pages(width, most)

    def run(
        target: Target, count: int, qkv: jax.Array, norms: jax.Array, *arrays: Any
    ) -> jax.Array:
        (rotation, pool, table, starts, places), tokens = arrays, count * width
        how: dict[str, Any] = {"target": target, "prefill": prefill, "kv_dtype": kv_dtype}
        qkv, rotation = _rows(qkv, tokens, target), _rows(rotation, tokens, target)
        arrays = (qkv, norms, rotation, pool, places[:count], scales)
        stored = ops.rope_store(*arrays, eps=1e-6, gated=gated, **_BF16, **how)
        arrays = (*stored, table[:count], starts[:count], scales, qkv if gated else None, sinks)
        out = ops.paged_attention(*arrays, heads=heads, width=width, mask=mask, **how)
        return out[:tokens].reshape(count, -1)

    name = f"attention, heads of {size}, {kv_dtype or 'bfloat16'}{name}"
    return _sample(name, "rope_store paged_attention", prefill, most, inputs, run)


def latent_attention(kv_dtype: str | None, prefill: bool, most: int = 3) -> Sample:
    heads, query, rank, rotary, width = 8, 256, 256, 64, PAGE_SIZE if prefill else 2
    tokens = most * width

    def inputs(target: Target) -> tuple[Any, ...]:
        pool: Any = _normal(0, _pool_pages(most), PAGE_SIZE, rank + rotary, dtype=jnp.bfloat16)
        if kv_dtype:
            pool = ops.KV_FORMATS[kv_dtype][0].encode(pool.astype(np.float32))
        shapes = enumerate([(rank, 64), (128, rank)])
        weights = tuple(_random_experts(i, heads, shape, "bfloat16", target) for i, shape in shapes)
        ranks = _normal(1, 2, tokens, query + rank + rotary)
        rows = ranks, _normal(4, 1, tokens, heads * 128), _rotation(tokens, 2 * rotary)
        return rows, 1 + _normal(2, query + rank) / 4, weights, pool, *_pages(width, most)

    def run(target: Target, count: int, rows: Any, norms: jax.Array, *arrays: Any) -> jax.Array:
        (weights, pool, table, starts, places), tokens = arrays, count * width
        ranks, queries, rotation = (_rows(x, tokens, target) for x in rows)
        how = {"target": target, "prefill": prefill, "kv_dtype": kv_dtype, **_BF16}
        arrays = (ranks, norms, rotation, pool, places[:count])
        normed, pool = ops.latent_store(*arrays, rank=rank, eps=1e-6, **how)
        arrays = (queries, jnp.full(len(rotation), 0.05), rotation, weights, pool)
        out = ops.latent_attention(*arrays, table[:count], starts[:count], width=width, **how)
        return jnp.concatenate([out, normed / 32], axis=1)[:tokens].reshape(count, -1)

    name = f"latent attention, {kv_dtype or 'bfloat16'}" + f", {most} sequences" * (most == MANY)
    return _sample(name, "latent_store latent_attention matmul", prefill, most, inputs, run)


def segment_attention(head_dim: int) -> Sample:
    """A segment is never in a batch, so further sequences stand for further padding."""
    heads, length = 2, 700  # More keys than the stages hold, and they end inside a tile.

    def inputs(_: Target) -> tuple[Any, ...]:
        qkv = _normal(0, 3, 1280, heads, head_dim, dtype=jnp.bfloat16)
        qkv[:, length:] = np.nan
        return qkv, np.int32(length)

    def run(target: Target, count: int, qkv: jax.Array, length: jax.Array) -> jax.Array:
        out = ops.segment_attention(*qkv[:, : 256 + 512 * count], length, target=target)
        return pad_to(out.reshape(1, -1), qkv[0].size)

    name = f"segment attention, heads of {head_dim}"
    return _sample(name, "segment_attention", False, 2, inputs, run)


def recurrence(delta: bool, prefill: bool, widened: bool = False) -> Sample:
    sizes = (72, 6, 80) if widened else (4, 2, 128 if delta else 64)
    shape = ops.Recurrence(delta, *sizes, 128, 4, 1e-4)
    # A step of eight tokens needs the most shared memory.
    width, chunks = (PAGE_SIZE, 3) if prefill else (2 if widened else 8, 1)

    def inputs(target: Target) -> tuple[Any, ...]:
        weights = ops.RecurrentWeights(
            conv=_normal(1, shape.taps * shape.channels) / 2,
            conv_bias=None if delta else _normal(2, shape.channels) / 4,
            rate=-jnp.geomspace(0.02, 2, shape.heads),
            decay_bias=_normal(3, shape.heads) - 1,
            skip=None if delta else 1 + _normal(4, shape.heads) / 4,
            norm=1 + _normal(5, shape.value_dims if delta else shape.values) / 4,
        )
        return _normal(0, 2, 1, 3 * chunks * width, round_up(shape.columns, 128)), weights

    def run(target: Target, count: int, calls: jax.Array, weights: Any) -> jax.Array:
        """The second call reads the state that the first one stored."""
        types = ops.recurrent_state_type(3, shape, target)
        state, tokens = tuple(jnp.zeros(t.shape, t.dtype) for t in types), count * chunks * width
        slots, chunk = jnp.divmod(jnp.arange(count * chunks), chunks)
        how = {"shape": shape, "width": width, "target": target, "prefill": prefill, **_BF16}
        for call, partials in enumerate(calls):
            runs = ops.Runs(slots, (call * chunks + chunk) * width, jnp.full_like(slots, width))
            out, state = ops.recur(_rows(partials, tokens, target), weights, state, runs, **how)
        return out[:tokens].reshape(count, -1)

    name = "Gated DeltaNet" if delta else "Mamba-2" + ", wide heads" * widened
    return _sample(name, "recur", prefill, 3, inputs, run)


def routing(scoring: Any) -> Sample:
    how = ops.Routing(128, 8, scoring, normalise=True, shared_gate=True)

    def run(target: Target, count: int, logits: jax.Array) -> jax.Array:
        rows = _rows(logits, count, target)
        ids, shares = ops.route(rows, None, routing=how, tokens=count, target=target)
        ids = jnp.column_stack([ids, jnp.full(count, how.experts)])
        return (jax.nn.one_hot(ids, how.experts + 1) * shares[..., None]).sum(axis=1)

    return _sample(
        f"routing by {scoring}", "route", False, 9, lambda _: (_normal(0, 2, 9, 256),), run
    )


def shared_expert() -> Sample:
    """A whole layer, in which each kernel starts before the one ahead of it has ended."""
    how, tokens = ops.Routing(4, 2, "softmax", normalise=True, shared_gate=True), 9
    shapes = [(256, 512), (256, 512), (512, 256)]

    def inputs(target: Target) -> tuple[Any, ...]:
        shared = [random_weight(i, shape, "q8_0", target) for i, shape in enumerate(shapes)]
        routed = [_random_experts(i + 1, 4, one, "q4_k", target) for i, one in enumerate(shapes)]
        router = random_weight(3, (5, 512), "bfloat16", target)
        return _normal(0, tokens, 512, dtype=jnp.bfloat16), router, shared, routed

    def run(target: Target, count: int, x: jax.Array, router: Any, *weights: Any) -> jax.Array:
        (gate, up, down), (*first, last) = weights
        x, decoding = _rows(x, count, target), {"target": target, "prefill": False}
        if count == 1 and ops.can_mix_alone(target, how, last, down):
            return ops.total(ops.mix_alone(x, router, *weights, routing=how, target=target))[:1]
        routed = ops.route_beside(x, router, (gate, up), routing=how, tokens=count, target=target)
        shared = ops.matmul(routed[2], down, **decoding)
        arrays = (x, *routed[:2], tuple(first), last)
        return ops.total(ops.mix_experts(*arrays, shared=shared, after=shared, **decoding))[:count]

    return _sample("routing beside a shared expert", "route matmul", False, tokens, inputs, run)


def latent_experts() -> Sample:
    """Nemotron's layer, which has no gates. Its bias does not fill a warp's lanes."""
    how, tokens = ops.Routing(40, 3, "sigmoid", normalise=True), 9

    def inputs(target: Target) -> tuple[Any, ...]:
        shapes = {"bfloat16": (40, 512), "iq2_xxs": (384, 512), "q8_0": (256, 512)}
        weights = [random_weight(0, shape, format, target) for format, shape in shapes.items()]
        routed = [_random_experts(0, 40, (1280, 256), "q8_0", target)]
        routed.append(_random_experts(1, 40, (256, 1280), "iq2_xxs", target))  # It may be split.
        bias = np.random.default_rng(0).permutation(40).astype(np.float32)  # It decides alone.
        return _normal(0, tokens, 512, dtype=jnp.bfloat16), bias, *weights, *routed

    def run(target: Target, count: int, x: jax.Array, bias: jax.Array, *weights: Any) -> jax.Array:
        router, up, narrow, first, last = weights
        arrays = (_rows(x, count, target), router, (up,), bias, narrow)
        *routed, inner, x = ops.route_beside(*arrays, routing=how, tokens=count, target=target)
        mixed = ops.mix_experts(x, *routed, (first,), last, target=target, prefill=False)
        return jnp.hstack([ops.add_up(mixed, target=target, **_BF16), inner / 4])[:count]

    name, names = "routing beside a latent projection", "route matmul add_norm"
    return _sample(name, names, False, tokens, inputs, run)


def norm() -> Sample:
    def run(target: Target, count: int, x: jax.Array, scale: jax.Array) -> jax.Array:
        rows = _rows(x, count, target)
        both = ops.add_norm(rows[0], rows[1:], scale, eps=1e-6, target=target, **_BF16)
        return jnp.concatenate(both, axis=1)[:count]

    def inputs(_: Target) -> tuple[Any, ...]:
        return _normal(0, 3, MANY, 5120), _normal(1, 5120)

    return _sample("norm", "add_norm", False, MANY, inputs, run)


def mixing_norm() -> Sample:
    """It adds up the experts' results first. A lone token's are found in another way."""
    tokens, chosen, size = MANY, 4, 2048

    def run(target: Target, count: int, x: jax.Array, *others: jax.Array) -> jax.Array:
        results, shares, scale = others
        rows, places = _rows(x, count, target), jnp.arange(count * chosen).reshape(count, -1)
        own = results[None, : count * chosen], places if count > 1 else None
        mixture = Mixture(*own, shares[:count], rows[1:], rows.shape[1:])
        both = ops.add_norm(rows[0], mixture, scale, eps=1e-6, target=target, **_BF16)
        return jnp.concatenate(both, axis=1)[:count]

    def inputs(_: Target) -> tuple[Any, ...]:
        shapes = (3, tokens, size), (tokens * chosen, size), (tokens, chosen + 1), (size,)
        return tuple(_normal(seed, *shape) for seed, shape in enumerate(shapes))

    return _sample("norm of a mixture", "add_norm", False, tokens, inputs, run)


def sampling() -> Sample:
    """Its rows take each way through the sampler."""
    size = 70_001
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 0.9, 0), (2, 3000, 0.5, 0), (1, 0, 1, 0.2)]
    filters += [(temperature, 0, 0.2, 0) for temperature in (0.1, 1, 1)]

    def inputs(_: Target) -> tuple[Any, ...]:
        columns = (np.array(column)[:, None] for column in zip(*filters, strict=True))
        words = np.arange(4 * len(filters), dtype=np.int32).reshape(-1, 4)
        return _normal(0, len(filters), size), words, ops.Filters._make(columns)

    def run(target: Target, count: int, *arrays: Any) -> jax.Array:
        tokens = ops.sample(*jax.tree.map(lambda x: x[:count], arrays), target=target)
        return jax.nn.one_hot(tokens, size)

    return _sample("sampling", "sample", False, len(filters), inputs, run)


def logprobs() -> Sample:
    size, wanted = 70_001, np.array([21, 6, 1, 21], np.int32)

    def inputs(_: Target) -> tuple[Any, ...]:
        return 4 * _normal(0, len(wanted), size), size - wanted, wanted

    def run(target: Target, count: int, *arrays: Any) -> jax.Array:
        own = (x[:count] for x in arrays)
        finite, chosen, ids, top = ops.logprobs(*own, most=20, candidates=size - 9, target=target)
        return jnp.column_stack([finite, chosen, top, ids % 16, ids // 4096])

    return _sample("logprobs", "logprobs", False, len(wanted), inputs, run)


def posting() -> Sample:
    """It crashes if the GPU cannot write there. Values that never arrive only delay tokens."""
    values = np.arange(1, 151, dtype=np.int32).reshape(3, -1)

    def inputs(_: Target) -> tuple[Any, ...]:
        address = np.array([_pinned(2 * values.size).unsafe_buffer_pointer()], np.uint64)
        return values, np.append(address.view(np.int32), np.array([0, 1], np.int32))

    def run(target: Target, count: int, values: jax.Array, envelope: jax.Array) -> jax.Array:
        rows = values[:count]
        posted = ops.post(rows, rows.size, envelope, target) if ops.can_post(target) else rows
        return posted.reshape(rows.shape)

    return _sample("posting to pinned memory", "post", False, len(values), inputs, run)


@functools.cache  # It must outlive the kernel.
def _pinned(words: int) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return pinned(np.zeros(words, np.int32), jax.local_devices()[0])
