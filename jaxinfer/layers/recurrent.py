"""Gated DeltaNet and Mamba-2. Each is a recurrence between two projections."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import pallas_kernels as ops
from jaxinfer.layers.attention import Placement
from jaxinfer.layers.batch import Batch, Capacity, Compute
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.partition import Partition, by_groups, end_to_end
from jaxinfer.layers.shapes import DeltaShape, MambaShape
from jaxinfer.layers.spec import Provider, WeightSpec
from jaxinfer.layers.split import ONE, Split


class Tentative(NamedTuple):
    """The state from before verification, and the inputs to advance it by the accepted tokens."""

    before: ops.RecurrentState
    projected: jax.Array


def recurrence_of(shape: DeltaShape | MambaShape, eps: float) -> ops.Recurrence:
    if isinstance(shape, MambaShape):
        sizes = (shape.heads, shape.groups, shape.head_dims, shape.state_size)
        return ops.Recurrence(False, *sizes, shape.conv_taps, eps)
    sizes = (shape.value_heads, shape.key_heads, shape.value_dims, shape.key_dims)
    return ops.Recurrence(True, *sizes, shape.conv_taps, eps, shape.tiled_heads)


class Recurrent(nnx.Module):
    paged = False

    def __init__(
        self,
        provide: Provider,
        name: str,
        hidden: int,
        shape: DeltaShape | MambaShape,
        eps: float,
        split: Split = ONE,
    ) -> None:
        def vector(
            part: str, rows: Partition | None, size: int, mean: float, spread: float
        ) -> nnx.Param[jax.Array]:
            sources = ((f"{name}.{part}", (size,)),)
            spec = WeightSpec(sources, (rows,) if rows else (), typical=(mean, spread))
            return nnx.Param(provide(spec))

        whole = recurrence_of(shape, eps)
        delta, members = whole.delta, whole.heads // whole.key_heads
        # Mamba's norm runs over a group, so no group of it is divided.
        groups, own = by_groups(
            whole.key_heads, members, split.ranks, whole=not delta, tiled=whole.tiled_heads
        )
        # Each pair is the ranks' parts of an axis, and its whole size.
        heads = own, whole.heads
        keys = groups.times(whole.key_dims), whole.key_heads * whole.key_dims
        values = own.times(whole.value_dims), whole.values
        convolved = [keys, keys, values] if delta else [values, keys, keys]
        channels = end_to_end(convolved), whole.channels
        taps = end_to_end([channels] * whole.taps), whole.taps * whole.channels
        if delta:
            parts = {"_qkv": channels, "_z": values, "_b": heads, "_a": heads}
        else:
            parts = {"": (end_to_end([values, channels, heads]), whole.columns)}
        outputs = {f"{name}.in_proj{part}": size for part, (_, size) in parts.items()}
        gates = (f"{name}.in_proj_b", f"{name}.in_proj_a") if delta else ()
        rows = [partition for partition, _ in parts.values()]
        normed: tuple[Partition | None, int] = (None, whole.value_dims) if delta else values
        biased = isinstance(shape, MambaShape) and shape.conv_bias
        self.shape = replace(whole, heads=own.size, key_heads=groups.size)
        self.project = Linear(provide, outputs, hidden, unquantised=gates, rows=rows)
        self.conv = vector("conv1d.weight", *taps, 0.0, 0.5)
        self.conv_bias = vector("conv1d.bias", *channels, 0.0, 0.1) if biased else None
        self.rate = vector("A", *heads, -1.0, 0.1)
        self.decay_bias = vector("dt_bias", *heads, -3.0, 1.0)
        self.skip = None if delta else vector("D", *heads, 1.0, 0.1)
        self.norm = vector("norm.weight", *normed, 1, 0.1)
        self.out = Linear(provide, {f"{name}.out_proj": hidden}, whole.values, columns=values[0])

    def choices(self, target: ops.Target) -> tuple[ops.Choice, ...]:
        return (ops.choose_recur(target, self.shape),)

    def state_type(
        self, capacity: Capacity, compute: Compute
    ) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Each leaf's first axis is slots."""
        return ops.recurrent_state_type(capacity.slots, self.shape, compute.target)

    def __call__(
        self, x: jax.Array, state: ops.RecurrentState, batch: Batch, placement: Placement | None
    ) -> tuple[jax.Array, ops.RecurrentState | Tentative]:
        """[M, hidden] -> float32 partial sums [S, M, hidden], and the state after these tokens."""
        x, state, runs = lax.optimization_barrier((x, state, _runs(batch)))
        projected = self.project(x, batch.compute, spare_columns=True)
        rows, state = self._recur(projected, state, runs, batch, "for partials")
        held = Tentative(state, projected) if batch.lengths is None else state
        return self.out(rows, batch.compute), held

    @functools.partial(jax.jit, static_argnames="waits")
    def commit(
        self, held: Tentative, runs: ops.Runs, batch: Batch, waits: ops.Waits
    ) -> ops.RecurrentState:
        """Runs the recurrence again, now that `runs.lengths` says how many tokens are kept."""
        return self._recur(held.projected, held.before, runs, batch, waits)[1]

    def _recur(
        self,
        projected: jax.Array,
        state: ops.RecurrentState,
        runs: ops.Runs,
        batch: Batch,
        waits: ops.Waits,
    ) -> tuple[jax.Array, ops.RecurrentState]:
        vectors = (self.conv, self.conv_bias, self.rate, self.decay_bias, self.skip, self.norm)
        return ops.recur(
            projected,
            ops.RecurrentWeights._make(None if v is None else v.get_value() for v in vectors),
            state,
            runs,
            shape=self.shape,
            width=batch.tokens.shape[1],
            dtype=batch.compute.dtype,
            target=batch.compute.target,
            prefill=batch.compute.prefill,
            waits=waits,
        )


def commit_all(
    held: Mapping[int, tuple[Recurrent, Tentative]], batch: Batch
) -> dict[int, ops.RecurrentState]:
    """After the first layer's, the others' kernels run side by side."""
    if not held:
        return {}
    states = {index: state for index, (_, state) in held.items()}
    (states, runs), first = lax.optimization_barrier((states, _runs(batch))), min(held)
    done = {first: held[first][0].commit(states.pop(first), runs, batch, "first")}
    done, runs = lax.optimization_barrier((done, runs))
    return done | {i: held[i][0].commit(state, runs, batch, "last") for i, state in states.items()}


def _runs(batch: Batch) -> ops.Runs:
    lengths = jnp.zeros_like(batch.starts) if batch.lengths is None else batch.lengths
    return ops.Runs(batch.slots, batch.starts, lengths, batch.snapshots)
