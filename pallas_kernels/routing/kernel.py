"""The Mosaic GPU routing: a block a token, which takes the best remaining expert again and again.

It compares floats by their bits, because a warp reduces integers in one instruction.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.matmul.activation import FINISHES, activate_tile, tiles_of
from pallas_kernels.mosaic import EACH_WARP, LANES, Ref
from pallas_kernels.routing.reference import TINY, Routing
from pallas_kernels.target import Target

_LEAST = -(2**31)


def route(
    partials: jax.Array,
    bias: jax.Array | None,
    routing: Routing,
    tokens: int,
    target: Target,
    beside: Sequence[tuple[str, int]] = (),
) -> tuple[jax.Array, ...]:
    """Other products may come before the logits, each with one of `FINISHES` and its size.

    More blocks then finish those, as further results.
    """
    (_, rows, columns), width = partials.shape, round_up(routing.experts, LANES)
    inner = [jax.ShapeDtypeStruct((rows, size), jnp.bfloat16) for _, size in beside]
    starts = [0, *itertools.accumulate(size * FINISHES[kind][1] for kind, size in beside)]
    firsts = list(itertools.accumulate(map(tiles_of, inner), initial=tokens))

    def body(partials_ref: Ref, bias_ref: Ref, ids_ref: Ref, shares_ref: Ref, *inner: Ref) -> None:
        block = lax.axis_index("block")
        bias = None if bias_ref is None else mosaic.load_padded(bias_ref)
        mosaic.wait_for_earlier_kernels(target)

        @pl.when(block < tokens)
        def _() -> None:
            logits_ref = partials_ref.at[:, block, starts[-1] :]
            Ranking(logits_ref, bias, routing).store(ids_ref.at[block], shares_ref.at[block])

        for index, (kind, _size) in enumerate(beside):
            own_ref, tile = partials_ref.at[:, :, starts[index] :], block - firsts[index]
            finish = functools.partial(activate_tile, own_ref, inner[index], tile, kind)
            pl.when((tile >= 0) & (block < firsts[index + 1]))(finish)

    out_type = (
        jax.ShapeDtypeStruct((tokens, routing.chosen), jnp.int32),
        jax.ShapeDtypeStruct((tokens, routing.chosen + routing.shared_gate), jnp.float32),
        *inner,
    )
    run = mosaic.kernel(body, "route", target, {"block": firsts[-1]}, out_type=out_type)
    return run(pad_to(partials, max(starts[-1] + width, columns)), bias)


class Ranking:
    """One token's experts, from the partial sums [S, E or more] of its logits."""

    def __init__(self, logits_ref: Ref, bias: jax.Array | None, routing: Routing) -> None:
        load = functools.partial(plgpu.load, layout=EACH_WARP, optimized=False)
        splits, width = range(logits_ref.shape[0]), round_up(routing.experts, LANES)
        logits = functools.reduce(jnp.add, (load(logits_ref.at[i, :width]) for i in splits))
        self._gates = [logits_ref[i, routing.experts] for i in splits if routing.shared_gate]
        self._routing, self._scores = routing, _scores(logits, routing)
        keys = self._scores if bias is None else self._scores + bias
        keys, self._columns = lax.bitcast_convert_type(keys, jnp.int32), mosaic.columns_of(keys)
        keys = jnp.where(keys < 0, _LEAST - keys, keys)
        self._keys = jnp.where(self._columns < routing.experts, keys, _LEAST)

    def expert(self, rank: jax.Array) -> jax.Array:
        return lax.fori_loop(0, rank + 1, lambda _, x: self._take(x[1]), (rank, self._keys))[0]

    def store(self, ids_ref: Ref | None, shares_ref: Ref) -> None:
        routing, keys, ids, shares = self._routing, self._keys, [], []
        for _ in range(routing.chosen):
            best, keys = self._take(keys)
            shares.append(jnp.where(self._columns == best, self._scores, 0.0).sum())
            ids.append(best)
        mass = functools.reduce(jnp.add, shares) + TINY if routing.normalise else 1.0
        for rank, share in enumerate(shares):
            shares_ref[rank] = share * (routing.scale / mass)
            if ids_ref is not None:
                ids_ref[rank] = ids[rank]
        if self._gates:
            shares_ref[routing.chosen] = _sigmoid(functools.reduce(jnp.add, self._gates))

    def _take(self, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The best expert, and the keys without it."""
        best = jnp.where(keys == keys.max(), self._columns, self._routing.experts - 1).min()
        return best, jnp.where(self._columns == best, _LEAST, keys)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


def _scores(logits: jax.Array, routing: Routing) -> jax.Array:
    if routing.scoring == "sigmoid":
        return _sigmoid(logits)
    logits = jnp.where(mosaic.columns_of(logits) < routing.experts, logits, -jnp.inf)
    powers = jnp.exp(logits - logits.max())
    return powers * (1 / powers.sum())
