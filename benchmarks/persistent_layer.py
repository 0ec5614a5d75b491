"""Times a layer as one persistent kernel, against the overlapping kernels that decoding uses.

    python -m benchmarks.persistent_layer

It needs a Hopper GPU. The layer has four Q4_K products of eight rows, and three small steps that
stand for its attention and its norms. Both forms run the same code on the same tiles. In the
persistent one, a block fetches a step's first weights and then waits for a counter in memory.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.planning.device import target_of
from jaxinfer.runtime.profiling import gpu_kernels
from pallas_kernels import Target, mosaic
from pallas_kernels.check.samples import random_weight
from pallas_kernels.formats.planes import PANEL
from pallas_kernels.lowering import inline, streaming
from pallas_kernels.matmul import kernel
from pallas_kernels.matmul.block import Block, Place, run_block, scratch_for
from pallas_kernels.matmul.tiles import Tiles, choose
from pallas_kernels.mosaic import WIDE_ROWS, Ref

# The widths of the residual stream, the mixer's inputs and outputs, and the MLP or nine experts.
SHAPES = {"8B": (4096, 6144, 4096, 12288), "35B-A3B": (2048, 12288, 4096, 4608)}
LAYERS, _ROWS, _TILE = 12, 8, 128
OPTIONS = {"xla_enable_command_buffers_during_profiling": True}
_FIRST = "{ .reg .pred first, more; .reg .u32 n; mov.u32 n, %tid.x; setp.eq.u32 first, n, 0;"
_COUNT = _FIRST + "fence.proxy.async; bar.sync 0; @first red.release.gpu.global.add.u32 [$0], 1; }"


class Step(NamedTuple):
    outputs: int
    tiles: Tiles | None = None  # None for a small step.
    matrices: tuple[Any, ...] = ()

    @property
    def jobs(self) -> int:
        return self.outputs // PANEL * self.tiles.splits if self.tiles else self.outputs // _TILE

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        kind = jnp.float32 if len(self.matrices) == 1 else jnp.bfloat16
        splits = self.tiles.splits if self.tiles else 1
        return jax.ShapeDtypeStruct((splits, _ROWS, self.outputs), kind)


def random_layers(name: str, target: Target) -> list[list[tuple[Any, ...]]]:
    hidden, mixer, mixed, mlp = SHAPES[name]
    shapes = [(mixer, hidden)], [(hidden, mixed)], [(mlp, hidden)] * 2, [(hidden, mlp)]
    seeds = iter(range(5 * LAYERS))
    return [
        [tuple(random_weight(next(seeds), one, "q4_k", target) for one in own) for own in shapes]
        for _ in range(LAYERS)
    ]


def _steps(weights: list[tuple[Any, ...]], target: Target) -> Iterator[Step]:
    for matrices, following in zip(weights, [*weights[1:], weights[0]], strict=True):
        tiles = choose(kernel.product_of(matrices, False, _ROWS), target)
        if len(matrices) == 2:
            tiles = dataclasses.replace(tiles, fused=True, splits=1, warpgroups=1)
        yield Step(matrices[0].shape[0], tiles, matrices)
        if len(matrices) == 1:
            yield Step(following[0].shape[1])


def _squash(partials: Ref, out: Ref, job: jax.Array) -> None:
    columns = pl.ds(job * _TILE, _TILE)
    parts = (partials.at[i, :, columns] for i in range(len(partials)))
    x = functools.reduce(jnp.add, (plgpu.load(p, layout=WIDE_ROWS, optimized=False) for p in parts))
    out[0, :, columns] = (x / (1 + jnp.abs(x))).astype(out.dtype)


@functools.partial(jax.jit, static_argnames="target")
def _apart(x: jax.Array, weights: list[tuple[Any, ...]], target: Target) -> jax.Array:
    def small(partials: Ref, out: Ref) -> None:
        mosaic.wait_for_earlier_kernels(target, brief=True)
        _squash(partials, out, lax.axis_index("job"))

    for step in _steps(weights, target):
        if step.tiles:
            x = kernel.matmul(x[0], step.matrices, target, False, step.tiles)
        else:
            x = mosaic.kernel(small, "small", target, {"job": step.jobs}, out_type=step.result)(x)
    return x


@functools.partial(jax.jit, static_argnames=("target", "blocks"))
def _persistent(
    x: jax.Array, weights: list[tuple[Any, ...]], counters: jax.Array, target: Target, blocks: int
) -> tuple[jax.Array, jax.Array]:
    """With no number of `blocks`, each job has its own, and they start in order."""
    steps, counts = list(_steps(weights, target)), mosaic.new_ref(counters)
    blocks = blocks or sum(step.jobs for step in steps)

    def body(x_ref: Ref, matrices: Any, *outs: Ref) -> None:
        streaming.read_once(target, runs_only=True)
        mosaic.start_next_kernel(target)

        def wait(index: int, *_: object) -> None:
            if index == 0:
                return plgpu.griddepcontrol_wait()
            spin = f"""@!first bra done; again: ld.acquire.gpu.global.u32 n, [$0];
                setp.lt.u32 more, n, {steps[index - 1].jobs}; @more bra again;
                done: bar.sync 0; fence.proxy.async; }}"""
            return inline.execute(_FIRST + spin, [counts.at[index - 1]])

        def work(index: int, job: jax.Array) -> None:
            source, tiles = (x_ref, *outs)[index], steps[index].tiles

            def multiply(tiles: Tiles, *scratch: Any) -> None:
                place = Place(0, lax.div(job, tiles.splits), lax.rem(job, tiles.splits))
                block = Block(tiles, target, place, source.at[0], {}, outs[index], *scratch)
                with mock.patch.object(mosaic, "wait_for_earlier_kernels", lambda _: wait(index)):
                    run_block(block, matrices[index], 0)

            if tiles:
                scratch = scratch_for(tiles, len(matrices[index]))
                pl.run_scoped(functools.partial(multiply, tiles), *scratch)
            else:
                wait(index)
                _squash(source, outs[index], job)
            inline.execute(_COUNT, [counts.at[index]])

        earlier = 0
        for index, step in enumerate(steps):
            first = lax.rem(lax.axis_index("block") + (-earlier % blocks), blocks)
            pl.loop(first, step.jobs, step=blocks)(functools.partial(work, index))
            earlier += step.jobs

    results = [step.result for step in steps]
    run = mosaic.kernel(body, "layer", target, {"block": blocks}, out_type=results)
    *_, x = run(x, [tuple(map(kernel.flattened, step.matrices)) for step in steps])
    return x, mosaic.freeze(counts)


def forms(target: Target) -> dict[str, Callable[..., Any]]:
    def run(blocks: int | None, x: jax.Array, layers: list[Any], zeros: list[jax.Array]) -> Any:
        for index, weights in enumerate(layers):
            if blocks is None:
                x = _apart(x, weights, target)
            else:
                x, zeros[index] = _persistent(x, weights, zeros[index], target, blocks)
        return x, zeros

    counts = {f"one kernel, {n} blocks a processor": n * target.processors for n in (2, 3)}
    every = {"seven kernels": None, **counts, "one kernel, a block for each job": 0}
    return {name: functools.partial(run, blocks) for name, blocks in every.items()}


def measure(program: Callable[..., Any], x: Any, layers: list[Any]) -> tuple[float, Any]:
    """Microseconds a layer, and the result."""
    results, spans = [], []

    def run() -> None:
        zeros = [jax.device_put(np.zeros((8, 64), np.int32)) for _ in layers]
        results.append(np.asarray(program(x, layers, jax.block_until_ready(zeros))[0]))

    run()
    for _ in range(5):
        kernels = [one for one in gpu_kernels(run) if "mosaic" in one[2]]
        ends = [end for _, end, _ in kernels[::-1][:: len(kernels) // LAYERS]]
        spans.append(-statistics.median(np.diff(ends)) / 1e3)
    return min(spans), results[-1]


def main() -> None:
    target = target_of(jax.devices()[0])
    for name, (hidden, *_) in SHAPES.items():
        x = np.random.default_rng(0).standard_normal((1, _ROWS, hidden)).astype(jnp.bfloat16)
        layers, results = random_layers(name, target), []
        for form, run in forms(target).items():
            program = jax.jit(run, donate_argnums=2, compiler_options=OPTIONS)
            spent, result = measure(program, x, layers)
            results.append(result)
            same = "the same bits" if np.array_equal(result, results[0]) else "OTHER BITS"
            print(f"{name:8} {form:34} {spent:6.1f} us a layer, {same}", flush=True)


if __name__ == "__main__":
    main()
