"""The Mosaic GPU routing: a warp a token, which takes the best remaining expert again and again."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.mosaic import WARP_ROWS, Ref
from pallas_kernels.routing.reference import TINY, Routing
from pallas_kernels.target import Target

_TOKENS, _LANES = 4, 32


def route(
    logits: jax.Array, bias: jax.Array | None, routing: Routing, target: Target
) -> tuple[jax.Array, jax.Array]:
    splits, rows, columns = logits.shape
    width, places = round_up(routing.experts, _LANES), round_up(routing.chosen, _LANES)
    padded = round_up(rows, _TOKENS)

    def body(logits_ref: Ref, bias_ref: Ref, ids_ref: Ref, shares_ref: Ref) -> None:
        tokens = pl.ds(lax.axis_index("tile") * _TOKENS, _TOKENS)
        mosaic.wait_for_earlier_kernels(target)
        parts = (logits_ref.at[split, tokens, :width] for split in range(splits))
        x, *rest = (plgpu.load(part, layout=WARP_ROWS, optimized=False) for part in parts)
        scores = keys = _scores(sum(rest, x), routing)
        if bias_ref is not None:
            offsets = plgpu.load(bias_ref, layout=WARP_ROWS.reduce(0), optimized=False)
            keys += plgpu.layout_cast(lax.broadcast_in_dim(offsets, x.shape, [1]), WARP_ROWS)
        ids_ref[tokens], shares_ref[tokens] = _best(scores, keys, places, routing)

    ids, shares = mosaic.kernel(
        body,
        "route",
        target,
        {"tile": padded // _TOKENS},
        out_type=[jax.ShapeDtypeStruct((padded, places), t) for t in (jnp.int32, jnp.float32)],
    )(pad_to(logits, padded, max(width, columns)), None if bias is None else pad_to(bias, width))
    return ids[:rows, : routing.chosen], shares[:rows, : routing.chosen]


def _scores(logits: jax.Array, routing: Routing) -> jax.Array:
    if routing.scoring == "sigmoid":
        return 1 / (1 + jnp.exp(-logits))
    width = logits.shape[1]
    logits = jnp.where(_columns(width) < routing.experts, logits, -jnp.inf)
    powers = jnp.exp(logits - _spread(logits.max(axis=1), width))
    return powers * _spread(1 / powers.sum(axis=1), width)


def _best(
    scores: jax.Array, keys: jax.Array, places: int, routing: Routing
) -> tuple[jax.Array, jax.Array]:
    width = scores.shape[1]
    expert, place = _columns(width), _columns(places)
    keys = jnp.where(expert < routing.experts, keys, -jnp.inf)
    ids, shares = 0 * place, 0.0 * place.astype(jnp.float32)
    for rank in range(routing.chosen):
        tied = keys == _spread(keys.max(axis=1), width)  # NaN ties with nothing.
        best = jnp.minimum(jnp.where(tied, expert, width).min(axis=1), routing.experts - 1)
        taken = expert == _spread(best, width)
        share = jnp.where(taken, scores, 0.0).sum(axis=1)
        ids = jnp.where(place == rank, _spread(best, places), ids)
        shares = jnp.where(place == rank, _spread(share, places), shares)
        keys = jnp.where(taken, -jnp.inf, keys)
    if routing.normalise:
        shares *= _spread(1 / (shares.sum(axis=1) + TINY), places)
    return ids, shares * routing.scale


def _columns(width: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (_TOKENS, width), 1, layout=WARP_ROWS)


def _spread(per_token: jax.Array, width: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_token, (_TOKENS, width), [0]), WARP_ROWS)
