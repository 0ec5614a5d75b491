"""Brings weights to the device, a tensor at a time, while the programs load beside them."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rich import progress as bars
from rich.console import Console

from compile_cache import CompileCache
from jaxinfer.checkpoints import Checkpoint
from jaxinfer.errors import OptionError
from jaxinfer.layers.spec import WeightSpec
from jaxinfer.runtime.executables import Executables
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.runner import DeviceRunner
from jaxinfer.runtime.weights import tree_bytes

_READ_AHEAD = 2  # Weights on their way at once, which bounds the extra memory on both sides.


def load_runner(
    plan: Plan, checkpoint: Checkpoint | None, cache: CompileCache, progress: bool
) -> DeviceRunner:
    """Returns once the weights are in. Without a checkpoint they are random.

    Cached programs load in the background. Of the missing ones, only those that any request needs
    compile now; the others compile at first use, or in `DeviceRunner.wait_for_programs`.
    """
    catalog = plan.catalog
    if checkpoint is not None:
        checkpoint.check_tensors(
            {name: shape for spec in catalog.weights.specs for name, shape in spec.sources}
        )
    executables = Executables(catalog.all, cache)
    try:
        needed = (catalog.decode_name(1), catalog.prefill_name(1))
        executables.start(
            name for name in catalog.serving if name in needed or cache.contains(catalog.all[name])
        )
        return DeviceRunner(
            plan, _load_weights(plan, checkpoint, executables, progress), executables
        )
    except BaseException as error:
        executables.close()
        if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
            raise OptionError(
                f"{plan.device.handle.device_kind} ran out of memory, so something else holds part "
                "of it; free that, or lower memory_fraction or kv_cache_bytes"
            ) from error
        raise


def _load_weights(
    plan: Plan, checkpoint: Checkpoint | None, executables: Executables, progress: bool
) -> tuple[jax.Array, ...]:
    layout = plan.catalog.weights
    types = dict(zip(layout.specs, layout.types, strict=True))
    indices = {spec: index for index, spec in enumerate(layout.specs)}

    def load(spec: WeightSpec) -> list[jax.Array]:
        if checkpoint is None:
            parts = _random_parts(spec, indices[spec])
        else:
            parts = [checkpoint.read(name) for name, _ in spec.sources]
        if not spec.is_matrix:
            vector = np.concatenate([part.astype(np.float32) for part in parts])
            return [jax.device_put(vector, types[spec].sharding)]
        source = "bfloat16" if all(part.dtype == jnp.bfloat16 for part in parts) else "float32"
        name = plan.catalog.pack_name(spec, source)
        sharding = plan.catalog.all[name].args[0].sharding
        parts = [jax.device_put(part.astype(source, copy=False), sharding) for part in parts]
        return jax.block_until_ready(executables[name](*parts))

    # Largest first: smaller weights then fill the gaps that its temporary buffers leave.
    order = sorted(layout.specs, key=lambda spec: -sum(map(math.prod, spec.shapes)))
    loaded = {}
    columns = ("weights", bars.BarColumn(), bars.DownloadColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task("", total=tree_bytes(layout.leaves))
        for spec, leaves in zip(order, _overlapped(load, order), strict=True):
            loaded[spec] = leaves
            bar.advance(task, tree_bytes(leaves))
    return tuple(leaf for spec in layout.specs for leaf in loaded[spec])


def _overlapped(load: Callable[[WeightSpec], Any], specs: list[WeightSpec]) -> Iterator[Any]:
    with ThreadPoolExecutor(_READ_AHEAD, "jaxinfer-read") as threads:
        running = deque(threads.submit(load, spec) for spec in specs[:_READ_AHEAD])
        for spec in specs[_READ_AHEAD:]:
            yield running.popleft().result()
            running.append(threads.submit(load, spec))
        yield from (future.result() for future in running)


def _random_parts(spec: WeightSpec, seed: int) -> list[Any]:
    """Scaled so that activations and logits stay near 1, as in a trained model."""
    if spec.is_matrix:
        return _random_matrices(seed, spec.shapes)
    centre = 0 if spec.name.endswith(".bias") else 1
    return [np.random.default_rng(seed).normal(centre, 0.1, shape) for shape in spec.shapes]


@functools.partial(jax.jit, static_argnums=1)
def _random_matrices(seed: int, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [
        (jax.random.normal(key, shape) * shape[1] ** -0.5).astype(jnp.bfloat16)
        for key, shape in zip(keys, shapes, strict=True)
    ]
