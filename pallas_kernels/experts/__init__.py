"""Sends rows through their chosen experts. Only those are read, and no row is ever dropped."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import pad_to, round_up, spread
from pallas_kernels.experts import reference
from pallas_kernels.experts.dispatch import dispatch, in_order, sources, tile_rows
from pallas_kernels.experts.glu import BiasedGlu
from pallas_kernels.matmul import choose_matmul, fp8, matmul
from pallas_kernels.native import ops as native
from pallas_kernels.partials import Mixture, Partials, total
from pallas_kernels.routing import Routing, can_route_beside
from pallas_kernels.target import Target
from pallas_kernels.weights import ALIGN, Dense, Experts, Matrix, Packed, Weight, stack


@functools.partial(jax.jit, static_argnames=("sets", "target", "prefill", "fp8_rows"))
def mix_experts(
    x: jax.Array,
    ids: jax.Array,
    shares: jax.Array,
    first: tuple[Experts, ...],
    down: Experts,
    inner_places: jax.Array | None = None,
    glu: BiasedGlu | None = None,
    *,
    shared: jax.Array | None = None,
    after: jax.Array | None = None,
    orders: jax.Array | None = None,
    sets: int = 1,
    target: Target,
    prefill: bool,
    fp8_rows: fp8.Scheme | None = None,
) -> Partials:
    """The sum of each token's experts times their shares, in the order given: [M, N].

    x            [M, K]
    ids, shares  [tokens, chosen]. Rows past `tokens` are padding: they read no expert and give 0.
    first        (gate, up) for silu(gate) * up, or (up,) for relu(up) ** 2
    inner_places for `spread`, between those and `down`
    glu          takes the place of silu(gate) * up, and adds biases
    shared       one more expert's partial sums [S, M, N], for one more column of `shares`
    after        the result of a matmul that has waited for `ids`, and is to run first. One token's
                 experts are fetched meanwhile.
    orders       [E, K]: for each expert, the input that each column of `first` takes
    sets         If above 1, these are one of so many sets of experts. Others' ids are negative.
    fp8_rows     for whole pages, as for `matmul`, if all of an expert's matrices are FP8
    """
    if after is not None:  # Run first, that matmul can fetch its weights during the routing.
        ids, after = lax.optimization_barrier((ids, after))
    if choose_matmul(target).native:
        out = native.through_experts(x, ids, first, glu, down, inner_places, orders)
        out, places = out.reshape(1, ids.size, -1), _in_turn(ids)
    else:
        weights, after = (first, glu, down, inner_places, orders), after if len(ids) == 1 else None
        out, places = _in_tiles(x, ids, *weights, after, sets, target, prefill, fp8_rows)
    shape = len(x), down.shape[0]
    if glu is None and sets == 1:
        return Mixture(out, None if len(ids) == 1 else places, shares, shared, shape)
    own = total(out.at[:, places].get(mode="clip"))[..., : down.shape[0]]
    own = own + glu.down[ids] if glu else own
    own = jnp.where(ids[..., None] < 0, 0, own)  # What was not written may hold anything.
    # Here, so that XLA fuses the sum with the lines above.
    return total(Mixture(own.reshape(1, ids.size, -1), _in_turn(ids), shares, shared, shape))[None]


def can_mix_alone(target: Target, routing: Routing, down: Experts, shared_down: Weight) -> bool:
    """Wide experts' long blocks would spread badly among the shared expert's short ones."""
    (hidden, size), shared_size = down.shape, shared_down.shape[1]
    aligned = not (hidden % ALIGN or size % ALIGN) and isinstance(shared_down, Packed | Dense)
    suits = aligned and routing.shared_gate and shared_size <= size <= 1024
    return suits and can_route_beside(target, shared_size)


@functools.partial(jax.jit, static_argnames=("routing", "target"))
def mix_alone(
    x: jax.Array,
    router: Weight,
    shared: tuple[Matrix, Matrix, Matrix],
    experts: tuple[Experts, Experts, Experts],
    *,
    routing: Routing,
    target: Target,
) -> Mixture:
    """`route_beside`, the shared expert and `mix_experts` for one token, if it `can_mix_alone`.

    x is [8, K], and each kind of expert is a gate, an up and a down.
    """
    from pallas_kernels.experts import lone

    gate, up, down = shared
    weight = stack([gate, up, router])
    partials = matmul(x, weight, target=target, prefill=False, spare_columns=True)
    *inners, shares = lone.first_products(x, partials, experts[:2], routing, up.shape[0], target)
    results, sums = lone.last_products(inners, partials, experts[2], down, routing, target)
    return Mixture(results, None, shares, sums, x.shape)


def _in_turn(ids: jax.Array) -> jax.Array:
    return jnp.arange(ids.size).reshape(ids.shape)


def _in_tiles(
    x: jax.Array,
    ids: jax.Array,
    first: tuple[Experts, ...],
    glu: BiasedGlu | None,
    down: Experts,
    inner_places: jax.Array | None,
    orders: jax.Array | None,
    after: jax.Array | None,
    sets: int,
    target: Target,
    prefill: bool,
    scheme: fp8.Scheme | None,
) -> tuple[jax.Array, jax.Array]:
    """float32 partial sums [S, R, N or more], and the row of each of `ids`."""
    scheme = scheme if fp8.takes([one.matrices for one in (*first, down)]) else None
    rows = tile_rows(ids.size, sets * down.count, target, prefill, bool(scheme))
    on_kernel, scales = choose_matmul(target).kernel, None
    if scheme and on_kernel:  # Once for a token, and not in each of its experts' tiles.
        from pallas_kernels.matmul.persistent.fp8_rows import quantise

        x, scales = quantise(pad_to(x, round_up(x.shape[1], ALIGN)), scheme, target)
    gather = sets > 1 and not on_kernel  # The reference needs unused tiles last.
    tiles, owners, places = dispatch(x, ids, down.count, rows, target, gather, sets > 1)
    if orders is not None:
        tiles = in_order(tiles, orders[owners], rows)
    if not on_kernel:
        weights = (first, glu, down, inner_places)
        out = reference.through_experts(tiles, *weights, owners, rows, prefill, scheme)
        return out[None], places
    from pallas_kernels.matmul.kernel import grouped_matmul

    if scales is not None:
        scales = scales.at[:, sources(places, len(tiles))].get(mode="clip")
    multiply = functools.partial(grouped_matmul, target=target, prefill=prefill, fp8_rows=scheme)
    if glu is None:
        (inner,) = multiply(tiles, first, owners, rows, True, after=after, scales=scales)
    else:
        (gate,), (up,) = (multiply(tiles, (w,), owners, rows, False, scales=scales) for w in first)
        inner = glu(gate, up, jnp.repeat(owners, rows)).astype(jnp.bfloat16)
    if inner_places is not None:
        inner = spread(inner[:, : first[0].shape[0]], inner_places)
    out = multiply(inner, (down,), owners, rows, False, after=inner, may_split=len(ids) == 1)
    return out, places
