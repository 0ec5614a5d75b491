"""The Mosaic GPU matmul: one body for every format, for decoding and for prefill.

The weights are the tensor core's left operand and the rows its right one. So eight rows cost what
one does, packed weights are decoded in registers, and a row's bits ignore its neighbours.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.arrays import pad_to, round_up
from pallas_kernels.backend import Backend
from pallas_kernels.matmul.decoders import Decoder, decoder_for
from pallas_kernels.matmul.tiles import Tiles, choose, split_unit
from pallas_kernels.mosaic import Ref
from pallas_kernels.weights import ALIGN, TILE_N, Weight

_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED


@dataclass(frozen=True)
class _Panel:
    """64 outputs of one weight, and the shared memory that they stream through."""

    decoder: Decoder
    refs: list[Ref]
    buffers: list[Ref]
    index: jax.Array


def matmul(
    x: jax.Array,
    weights: tuple[Weight, ...],
    backend: Backend,
    prefill: bool,
    tiles: Tiles | None = None,
) -> jax.Array:
    """One weight gives float32 [S, M, N]. A gate and an up weight give bfloat16 [1, M, N]."""
    rows, gated = len(x), len(weights) == 2
    outputs, inputs = (round_up(size, ALIGN) for size in weights[0].shape)
    decoders = [decoder_for(weight, backend) for weight in weights]
    bits = min(decoder.bits for decoder in decoders)
    tiles = tiles or choose(rows, outputs, inputs, bits, gated, prefill)
    x = pad_to(x, round_up(rows, tiles.rows), inputs)
    leaves = [jax.tree.leaves(weight) for weight in weights]

    buffers = [d.buffers(tiles.stages, tiles.depth) for _ in range(tiles.panels) for d in decoders]
    out = mosaic.kernel(
        functools.partial(_body, decoders, tiles, backend),
        f"{'gated' if gated else 'matmul'}_{outputs}x{inputs}",
        backend,
        {"n": outputs // TILE_N // tiles.panels, "split": tiles.splits, "m": len(x) // tiles.rows},
        out_type=jax.ShapeDtypeStruct(
            (tiles.splits, len(x), outputs), x.dtype if gated else jnp.float32
        ),
        scratch_types=[
            mosaic.swizzled((tiles.stages, tiles.rows, tiles.depth), x.dtype),
            buffers,
            plgpu.Barrier(num_arrivals=1 + sum(map(len, buffers)), num_barriers=tiles.stages),
        ],
    )(x, leaves)
    return out[:, :rows, : weights[0].shape[0]]


def _body(
    decoders: list[Decoder],
    tiles: Tiles,
    backend: Backend,
    x_ref: Ref,
    weight_refs: list[list[Ref]],
    out_ref: Ref,
    x_smem: Ref,
    buffers: list[list[Ref]],
    arrived: Ref,
) -> None:
    split = lax.axis_index("split")
    rows = pl.ds(lax.axis_index("m") * tiles.rows, tiles.rows)
    indices = [lax.axis_index("n") * tiles.panels + i for i in range(tiles.panels)]
    spare = iter(buffers)
    panels = [
        _Panel(decoder, refs, next(spare), index)
        for index in indices
        for decoder, refs in zip(decoders, weight_refs, strict=True)
    ]
    first, steps = _share(split, x_ref.shape[1], tiles)

    def fetch_weights(step: Any, stage: Any) -> None:
        for panel in panels:
            sources = panel.decoder.sources(panel.refs, panel.index, first + step, tiles.depth)
            for source, buffer in zip(sources, panel.buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], arrived.at[stage])

    def fetch_rows(step: Any, stage: Any) -> None:
        source = x_ref.at[rows, pl.ds((first + step) * tiles.depth, tiles.depth)]
        plgpu.copy_gmem_to_smem(source, x_smem.at[stage], arrived.at[stage])

    def accumulate(*sums: Ref) -> list[jax.Array]:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage = lax.rem(step, tiles.stages)
            plgpu.barrier_wait(arrived.at[stage])
            for panel, acc in zip(panels, sums, strict=True):
                operand = panel.decoder.operand([buffer.at[stage] for buffer in panel.buffers])
                plgpu.wgmma(acc, operand, x_smem.at[stage].T)
            plgpu.wgmma_wait(0)

            @pl.when(step + tiles.stages < steps)
            def _() -> None:
                plgpu.commit_smem()  # Every warp has read the stage before it is refilled.
                fetch_weights(step + tiles.stages, stage)
                fetch_rows(step + tiles.stages, stage)

        return [acc[...] for acc in sums]

    ahead = jnp.minimum(steps, tiles.stages)
    pl.loop(0, ahead)(lambda step: fetch_weights(step, step))
    mosaic.wait_for_earlier_kernels(backend)
    pl.loop(0, ahead)(lambda step: fetch_rows(step, step))
    mosaic.let_next_kernel_start(backend)
    sums = pl.run_scoped(accumulate, *[plgpu.ACC((TILE_N, tiles.rows), jnp.float32)] * len(panels))

    targets = [out_ref.at[split, rows, pl.ds(index * TILE_N, TILE_N)] for index in indices]
    if len(decoders) == 2:
        _store_gated(targets, sums, x_smem)
    else:
        for target, value in zip(targets, sums, strict=True):
            target.T[...] = plgpu.layout_cast(value, _TRANSPOSED)


def _store_gated(targets: list[Ref], sums: list[jax.Array], x_smem: Ref) -> None:
    """Goes through the idle stages: from registers, 16-bit stores would fill half sectors."""
    plgpu.commit_smem()
    for stage, (target, gate, up) in enumerate(zip(targets, sums[::2], sums[1::2], strict=True)):
        value = (gate / (1 + jnp.exp(-gate)) * up).astype(target.dtype)
        staging = x_smem.at[stage, :, :TILE_N]
        staging.T[...] = plgpu.layout_cast(value, _TRANSPOSED)
        plgpu.commit_smem()
        for row in range(0, staging.shape[0], 8):  # Only eight rows of it are contiguous.
            plgpu.copy_smem_to_gmem(staging.at[pl.ds(row, 8)], target.at[pl.ds(row, 8)])
    plgpu.wait_smem_to_gmem(0)


def _share(split: jax.Array, inputs: int, tiles: Tiles) -> tuple[jax.Array, jax.Array]:
    """This split's first pipeline step, and how many it has."""
    unit = split_unit(inputs)
    first, end = (lax.div(s * (inputs // unit), tiles.splits) for s in (split, split + 1))
    return first * (unit // tiles.depth), (end - first) * (unit // tiles.depth)
