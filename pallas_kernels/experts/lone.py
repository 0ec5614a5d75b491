"""One token's mixture in two kernels after the router's, with the same bits as among others.

Each block routes the token for itself, which takes less time than a kernel to do it. The shared
expert's activation rides with the experts' first products, and its last product with theirs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.lowering import streaming
from pallas_kernels.matmul.activation import ROWS, activate_tile, tiles_of
from pallas_kernels.matmul.block import Block, Place, run_block, scratch_for
from pallas_kernels.matmul.kernel import flattened, product_of, spacer_for, tables_of
from pallas_kernels.matmul.tiles import choose
from pallas_kernels.mosaic import Ref
from pallas_kernels.routing import Routing
from pallas_kernels.routing.kernel import Ranking
from pallas_kernels.target import Target
from pallas_kernels.weights import Experts, Matrix


def first_products(
    x: jax.Array,
    partials: jax.Array,
    first: tuple[Experts, ...],
    routing: Routing,
    shared_size: int,
    target: Target,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The experts' inner rows [chosen * 8, N], the shared expert's [8, N], and the shares.

    `partials` are those of the shared expert's gate, its up, and then the router.
    """
    matrices = tuple(weight.matrices for weight in first)
    product = product_of(matrices, True, ROWS, experts=routing.chosen)
    tiles, panels = choose(product, target), product.outputs // PANEL
    out_type = (
        jax.ShapeDtypeStruct((1, routing.chosen * ROWS, product.outputs), x.dtype),
        jax.ShapeDtypeStruct((ROWS, shared_size), x.dtype),
        jax.ShapeDtypeStruct((1, routing.chosen + 1), jnp.float32),
    )

    def body(x_ref: Ref, partials_ref: Ref, weights: Any, tables: Any, *refs: Any) -> None:
        (inner_ref, shared_ref, shares_ref), (owner, routed, *scratch) = refs[:3], refs[3:]
        rank, n = lax.axis_index("m"), lax.axis_index("n")
        leads = tiles.threads == 1 or lax.axis_index("warpgroup") == 0
        ranking = functools.partial(_ranking, partials_ref, routing, shared_size)
        streaming.read_once(target, runs_only=True)
        mosaic.wait_for_earlier_kernels(target)

        def route() -> None:
            owner[0] = ranking().expert(rank)
            plgpu.barrier_arrive(routed)

        @pl.when(rank < routing.chosen)
        def _() -> None:
            pl.when(leads)(route)
            plgpu.barrier_wait(routed)
            block = Block(tiles, target, Place(rank, n, 0), x_ref, tables, inner_ref, *scratch[:2])
            run_block(block, weights, owner[0] * panels)

        @pl.when((rank == routing.chosen) & leads)
        def _() -> None:
            pl.when(n < tiles_of(out_type[1]))(lambda: activate_tile(partials_ref, shared_ref, n))
            pl.when(n == panels - 1)(lambda: ranking().store(None, shares_ref.at[0]))

    grid = {"m": routing.chosen + 1, "n": panels}
    handed = plgpu.SMEM((1,), jnp.int32), plgpu.Barrier()
    spacer = spacer_for(product, tiles, grid, target)
    inner, shared, shares = mosaic.kernel(
        body,
        f"{product.kind}_{product.outputs}x{product.inputs}",
        target,
        grid,
        tiles.threads,
        out_type=out_type,
        scratch_types=[*handed, *scratch_for(tiles, len(matrices)), *spacer],
    )(x, partials, tuple(map(flattened, matrices)), tables_of([matrices], target))
    return inner[0], shared, shares


def last_products(
    inners: list[jax.Array],
    partials: jax.Array,
    down: Experts,
    shared_down: Matrix,
    routing: Routing,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    """The experts' results [1, chosen * 8, N], and the shared expert's partial sums [S, 8, N]."""
    matrices, shared_size = (down.matrices, shared_down), shared_down.shape[1]
    product = product_of(matrices[:1], False, ROWS, experts=routing.chosen)
    shared_tiles = choose(product_of(matrices[1:], False, ROWS), target)
    tiles = choose(product, target), dataclasses.replace(shared_tiles, workers=0)
    panels = product.outputs // PANEL

    def body(x_refs: Any, partials_ref: Ref, weights: Any, tables: Any, *out_refs: Ref) -> None:
        rank, n = lax.axis_index("m"), lax.axis_index("n")
        streaming.read_once(target, runs_only=True)

        def multiply(own: int, place: Place, skip: Any) -> None:
            def run(*scratch: Any) -> None:
                refs = x_refs[own], tables, out_refs[own], *scratch
                run_block(Block(tiles[own], target, place, *refs), (weights[own],), skip)

            pl.run_scoped(run, *scratch_for(tiles[own], 1))

        def routed() -> None:  # The kernel before has waited for the router's sums.
            owner = _ranking(partials_ref, routing, shared_size).expert(rank)
            multiply(0, Place(rank, n, 0), owner * panels)

        shared = functools.partial(multiply, 1, Place(0, n, rank - routing.chosen), 0)
        lax.cond(rank < routing.chosen, routed, shared)

    shapes = (1, routing.chosen * ROWS, product.outputs), (tiles[1].splits, ROWS, product.outputs)
    results, shared = mosaic.kernel(
        body,
        f"{product.kind}_{product.outputs}x{product.inputs}",
        target,
        {"m": routing.chosen + tiles[1].splits, "n": panels},
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
    )(inners, partials, tuple(map(flattened, matrices)), tables_of(zip(matrices), target))
    return results, shared


def _ranking(partials_ref: Ref, routing: Routing, shared_size: int) -> Ranking:
    return Ranking(partials_ref.at[:, 0, 2 * shared_size :], None, routing)
