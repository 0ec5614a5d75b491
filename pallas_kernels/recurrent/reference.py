"""Gated DeltaNet and Mamba-2 in `jax.numpy`.

It loops over runs, and outside prefill over their tokens, so every product and sum has one shape,
whatever the batch. T counts the tokens that are computed together: a chunk, or one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to, rounded
from pallas_kernels.norm.reference import rms_norm
from pallas_kernels.partials import total
from pallas_kernels.recurrent.shapes import (
    UNIT_EPS,
    Recurrence,
    RecurrentState,
    RecurrentWeights,
    Runs,
)

_Carry = TypeVar("_Carry")
_Result = tuple[jax.Array, RecurrentState]
_Progress = tuple[jax.Array, jax.Array, RecurrentState, RecurrentState]
_einsum = functools.partial(jnp.einsum, precision="highest")


class _Inputs(NamedTuple):
    queries: jax.Array  # [T, H, K]
    keys: jax.Array  # [T, H, K]
    values: jax.Array  # [T, H, V]
    steps: jax.Array  # [T, H]
    log_decays: jax.Array  # [T, H]


def recur(
    partials: jax.Array,
    weights: RecurrentWeights,
    state: RecurrentState,
    runs: Runs,
    shape: Recurrence,
    width: int,
    dtype: str,
    prefill: bool,
) -> _Result:
    # Given lengths that it knows to be 0, XLA would copy every slot.
    batch, runs = len(runs.slots), runs._replace(lengths=lax.optimization_barrier(runs.lengths))
    projected = total(partials)[: batch * width, : shape.columns].reshape(batch, width, -1)
    advance = functools.partial(_one_chunk if prefill else _tokens, shape, weights)

    def one_run(run: jax.Array, carry: _Result) -> _Result:
        out, (histories, matrices) = carry
        slot, length = runs.slots[run], runs.lengths[run]
        fresh = (runs.starts[run] == 0) | (prefill & (length == 0))
        before = (jnp.where(fresh, 0.0, histories[slot]), jnp.where(fresh, 0.0, matrices[slot]))
        rows, (history, matrix) = advance(projected[run], before, length)
        for target in (slot,) if runs.snapshots is None else (slot, runs.snapshots[run]):
            place = jnp.where((length > 0) & (target >= 0), target, len(matrices))
            histories = histories.at[place].set(history, mode="drop")
            matrices = matrices.at[place].set(matrix, mode="drop")
        return out.at[run].set(rows), (histories, matrices)

    out = jnp.zeros((batch, width, shape.values), jnp.float32)
    out, state = _loop(batch, one_run, (out, state))
    out = out.reshape(batch * width, -1).astype(dtype)
    return pad_to(out, partials.shape[1], shape.values), state


def _loop(count: int, body: Callable[[jax.Array, _Carry], _Carry], start: _Carry) -> _Carry:
    # XLA inlines a loop that it knows to run once, and then compiles the body differently.
    return lax.fori_loop(0, lax.optimization_barrier(jnp.int32(count)), body, start)


def _tokens(
    shape: Recurrence,
    weights: RecurrentWeights,
    projected: jax.Array,
    state: RecurrentState,
    length: jax.Array,
) -> _Result:
    """The recurrence as it is defined, a token at a time."""

    # The row is carried, since a slice that fused into the arithmetic would move its roundings.
    def one_token(token: jax.Array, carry: _Progress) -> _Progress:
        row, out, (history, matrix), kept = carry
        window = _window(shape, history, row)
        inputs = _inputs(shape, weights, window, row)
        query, key, update, step, log_decay = (x[0] for x in inputs)
        matrix *= jnp.exp(log_decay)[:, None, None]
        if shape.delta:
            update -= _einsum("hvk,hk->hv", matrix, key)
        matrix += (step[:, None] * update)[:, :, None] * key[:, None, :]
        read = _einsum("hvk,hk->hv", matrix, query)[None]
        out = out.at[token].set(_finish(shape, weights, read, inputs.values, row)[0])
        after = (window[1:], matrix)
        kept = jax.tree.map(functools.partial(jnp.where, token < length), after, kept)
        return lax.dynamic_slice_in_dim(projected, token + 1, 1), out, after, kept

    out = jnp.zeros((len(projected), shape.values), jnp.float32)
    _, out, _, kept = _loop(len(projected), one_token, (projected[:1], out, state, state))
    return out, kept


def _one_chunk(
    shape: Recurrence,
    weights: RecurrentWeights,
    projected: jax.Array,
    state: RecurrentState,
    length: jax.Array,
) -> _Result:
    """Nothing fuses across a loop, so XLA compiles a chunk one way and updates slots in place."""
    out = jnp.zeros((len(projected), shape.values), jnp.float32)
    return _loop(1, lambda _, x: _chunk(shape, weights, projected, x[1], length), (out, state))


def _chunk(
    shape: Recurrence,
    weights: RecurrentWeights,
    projected: jax.Array,
    state: RecurrentState,
    length: jax.Array,
) -> _Result:
    """The recurrence with all of a chunk's tokens in a few matrix products."""
    (history, matrix), token = state, jnp.arange(len(projected))
    real, causal = (token < length)[:, None], token[:, None] >= token
    projected = jnp.where(real, projected, 0.0)
    window = _window(shape, history, projected)
    queries, keys, values, steps, log_decays = _inputs(shape, weights, window, projected)
    steps, log_decays = jnp.where(real, steps, 0.0), jnp.where(real, log_decays, 0.0)

    # Each span is summed by itself: after a strong decay, differences of running sums lose digits.
    spans = _einsum("tj,hjs->hts", causal * 1.0, log_decays.T[:, :, None] * ~causal.T)
    between = jnp.where(causal, jnp.exp(spans), 0.0)  # The decay from token s to token t.
    so_far = jnp.exp(spans[:, :, 0] + log_decays[0][:, None]).T[:, :, None]

    updates = steps[:, :, None] * values
    if shape.delta:
        updates -= steps[:, :, None] * so_far * _einsum("hvk,thk->thv", matrix, keys)
        overlaps = steps.T[:, :, None] * between * _einsum("thk,shk->hts", keys, keys)
        updates = _einsum("hts,shv->thv", _unit_lower_inverse(overlaps), updates)
    scores = between * _einsum("thk,shk->hts", queries, keys)
    read = so_far * _einsum("hvk,thk->thv", matrix, queries)
    read += _einsum("hts,shv->thv", scores, updates)
    added = _einsum("shv,shk->hvk", updates * between[:, -1].T[:, :, None], keys)
    history = lax.dynamic_slice_in_dim(window, length, len(history))
    out = _finish(shape, weights, read, values, projected)
    return out, (history, so_far[-1][:, :, None] * matrix + added)


def _unit_lower_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of I + the part of [H, T, T] below the diagonal, from ever larger blocks.

    Every value on the way is at most 1. The powers of a Neumann series, which needs no more
    products, reach 10^17 when a token repeats.
    """
    row, column = jnp.indices(lower.shape[1:])
    levels = (len(row) - 1).bit_length()

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        corners = jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0.0)
        return inverse - _einsum("hab,hbc->hac", inverse, _einsum("hab,hbc->hac", corners, inverse))

    pairs = jnp.where((row > column) & (row ^ column == 1), lower, 0.0)
    return lax.fori_loop(1, levels, double, (row == column) - pairs)


def _window(shape: Recurrence, history: jax.Array, projected: jax.Array) -> jax.Array:
    """[taps - 1 + T, channels]"""
    return jnp.concatenate([history, projected[:, shape.channel_column :][:, : shape.channels]])


def _inputs(
    shape: Recurrence, weights: RecurrentWeights, window: jax.Array, projected: jax.Array
) -> _Inputs:
    tokens, taps = len(projected), weights.conv.reshape(shape.taps, -1)
    terms = (rounded(window[i : i + tokens] * tap) for i, tap in enumerate(taps))
    mixed = functools.reduce(jnp.add, terms)
    mixed = jax.nn.silu(mixed if weights.conv_bias is None else mixed + weights.conv_bias)

    def key_heads(start: int) -> jax.Array:
        x = mixed[:, start:][:, : shape.key_heads * shape.key_dims]
        x = x.reshape(tokens, shape.key_heads, -1)
        if shape.delta:
            x *= lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + UNIT_EPS)
        group = shape.heads // shape.key_heads
        return jnp.tile(x, (1, group, 1)) if shape.tiled_heads else jnp.repeat(x, group, axis=1)

    query_start, key_start, value_start = shape.channel_starts
    queries, keys = key_heads(query_start), key_heads(key_start)
    values = mixed[:, value_start:][:, : shape.values].reshape(tokens, shape.heads, -1)
    steps = jax.nn.softplus(projected[:, shape.decay_column :] + weights.decay_bias)
    log_decays = steps * weights.rate
    if shape.delta:
        queries *= shape.key_dims**-0.5
        steps = jax.nn.sigmoid(projected[:, shape.step_column : shape.decay_column])
    return _Inputs(queries, keys, values, steps, log_decays)


def _finish(
    shape: Recurrence,
    weights: RecurrentWeights,
    read: jax.Array,
    values: jax.Array,
    projected: jax.Array,
) -> jax.Array:
    """The gated norm: [T, H, V] -> [T, H * V]. Mamba gates first, and the delta rule last."""
    if weights.skip is not None:
        read += weights.skip[:, None] * values
    x = read.reshape(len(read), -1, shape.norm_size)
    gate = jax.nn.silu(projected[:, shape.gate_column :][:, : shape.values]).reshape(x.shape)
    scale = weights.norm.reshape(-1, shape.norm_size)
    x = (
        rms_norm(x, scale, shape.eps) * gate
        if shape.delta
        else rms_norm(x * gate, scale, shape.eps)
    )
    return x.reshape(len(read), -1)
