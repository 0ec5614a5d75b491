"""The experts in `jax.numpy`: a loop over the tiles in use, each unpacking its own expert."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arrays import spread
from pallas_kernels.experts.glu import BiasedGlu
from pallas_kernels.matmul import portable_activation, portable_product
from pallas_kernels.matmul.fp8 import Scheme
from pallas_kernels.weights import Experts


def through_experts(
    tiles: jax.Array,
    first: tuple[Experts, ...],
    glu: BiasedGlu | None,
    down: Experts,
    inner_places: jax.Array | None,
    owners: jax.Array,
    rows: int,
    prefill: bool,
    fp8_rows: Scheme | None,
) -> jax.Array:
    """float32 [T * rows, N]"""
    tiles, how = tiles.reshape(-1, rows, tiles.shape[1]), (prefill, fp8_rows)

    def add_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        owner, x = owners[index], tiles[jnp.minimum(index, len(tiles) - 1)]
        if glu is None:
            inner = portable_activation(x, tuple(weight[owner] for weight in first), *how)
        else:
            gate, up = (portable_product(x, weight[owner], *how) for weight in first)
            inner = glu(gate, up, owner).astype(x.dtype)
        return out.at[index].set(portable_product(spread(inner, inner_places), down[owner], *how))

    out = jnp.zeros((len(owners), rows, down.shape[0]), jnp.float32)
    return lax.fori_loop(0, (owners >= 0).sum(), add_tile, out).reshape(-1, down.shape[0])
