"""Gathers the rows of each expert into tiles. The last tile of an expert may be part empty."""

import jax
import jax.numpy as jnp

from pallas_kernels.arrays import pad_to
from pallas_kernels.matmul import choose_matmul
from pallas_kernels.matmul.tiles import grouped_rows
from pallas_kernels.target import Target

_MOST_COMPARED, _GROUP = 2048, 256  # More ids than the first are compared only within groups.
_LEAST_FP8_ROWS = 64  # Only the persistent kernel multiplies in FP8, and it has no smaller tile.


def tile_rows(assignments: int, experts: int, target: Target, prefill: bool, fp8: bool) -> int:
    if not choose_matmul(target).kernel:
        # XLA's bits may follow the tile's shape, so it is fixed.
        return 32 if prefill else 2
    wanted = 1.5 * assignments / experts  # Experts are not equally popular.
    return grouped_rows(max(wanted, _LEAST_FP8_ROWS * fp8), target)


def most_tiles(assignments: int, experts: int, rows: int) -> int:
    return min(assignments, (assignments + experts * (rows - 1)) // rows)


def dispatch(
    x: jax.Array,
    ids: jax.Array,
    experts: int,
    rows: int,
    target: Target,
    gather: bool = False,
    some_absent: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the tiles [T * rows, K]; each one's expert [T]; and where each of `ids` went.

    An unused tile has the expert -1, and for the reference those come last. A few tokens need no
    gathering, and give one tile that stands for all, unless told to `gather`. With `some_absent`,
    a negative id goes nowhere.
    """
    tokens, chosen = ids.shape
    if tokens == 1 and not gather:
        return pad_to(x[:rows], rows, x.shape[1]), ids[0], rows * jnp.arange(chosen)[None]
    if tokens <= rows == target.row_multiple and choose_matmul(target).kernel:
        from pallas_kernels.experts.kernel import first_choices

        return pad_to(x[:rows], rows, x.shape[1]), *first_choices(ids, rows, target)
    flat, order = ids.reshape(-1), jnp.arange(ids.size)
    expert, tile = jnp.arange(experts), jnp.arange(most_tiles(ids.size, experts, rows))
    # Counting by comparison takes one fused kernel each, where a sort or a scan takes several.
    counts, earlier = _ranks(flat, experts)
    tiles = -(-counts // rows)
    ends = jnp.where(expert <= expert[:, None], tiles, 0).sum(axis=1)
    places = (ends - tiles)[flat] * rows + earlier
    if some_absent:
        places = jnp.where(flat < 0, len(tile) * rows + order, places)
    owners = jnp.where(tile < ends[-1], (ends <= tile[:, None]).sum(axis=1), -1)
    places = places.reshape(ids.shape)
    if choose_matmul(target).kernel:
        from pallas_kernels.experts.kernel import scatter

        return scatter(x, places, len(tile) * rows, target), owners, places
    return x.at[sources(places, len(tile) * rows)].get(mode="clip"), owners, places


def sources(places: jax.Array, rows: int) -> jax.Array:
    """The token in each of the tiles' rows, or 0 in an unused one."""
    zeros, tokens = jnp.zeros(rows, jnp.int32), jnp.arange(places.size) // places.shape[1]
    return zeros.at[places.ravel()].set(tokens, mode="drop", unique_indices=True)


def _ranks(ids: jax.Array, experts: int) -> tuple[jax.Array, jax.Array]:
    """How many of `ids` name each expert, and for each id, how many like it come before it."""
    size = len(ids) if len(ids) <= _MOST_COMPARED else _GROUP
    groups = jnp.pad(ids, (0, -len(ids) % size), constant_values=-1).reshape(-1, size)
    place, group = jnp.arange(size), jnp.arange(len(groups))
    counts = (groups[:, None] == jnp.arange(experts)[:, None]).sum(axis=2)
    earlier = ((groups[:, None] == groups[..., None]) & (place < place[:, None])).sum(axis=2)
    if len(groups) > 1:
        before = jnp.where((group < group[:, None])[..., None], counts, 0).sum(axis=1)
        earlier += jnp.take_along_axis(before, groups, axis=1, mode="clip")
    return counts.sum(axis=0), earlier.ravel()[: len(ids)]


def in_order(tiles: jax.Array, orders: jax.Array, rows: int) -> jax.Array:
    """[T * rows, K]: each tile with its columns in its own order, from `orders` [T, K]."""
    tiles = tiles.reshape(-1, rows, tiles.shape[1])
    return jnp.take_along_axis(tiles, orders[:, None], 2, mode="clip").reshape(-1, orders.shape[1])
