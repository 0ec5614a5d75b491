"""How the devices of one replica divide a model, and how they join their results.

Each device is a *rank*, and runs a narrower model of its own under `jax.shard_map`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as ops
from jaxinfer.layers.partition import ABSENT, Partition, evenly
from pallas_kernels.largest import largest

AXES = ("ep", "tp")
_WORD = 32  # Tokens in a word of a constraint's mask, and columns in most quantised blocks.

_Sums = TypeVar("_Sums", bound=ops.Partials)
Arrays = TypeVar("Arrays", bound=jax.Array | Sequence[jax.Array])


@dataclass(frozen=True)
class Split:
    """Divides routed experts into `ep` sets, and each expert into `tp` shards. Other weights get
    `ep * tp` shards. On one device, these methods add nothing to a program."""

    ep: int = 1
    tp: int = 1

    @property
    def ranks(self) -> int:
        return self.ep * self.tp

    def rank(self) -> jax.Array:
        return lax.axis_index(AXES)

    def width(self, size: int) -> Partition:
        """Of an MLP or a vocabulary."""
        return evenly(size, range(self.ranks), _WORD)

    def experts(self, count: int) -> Partition:
        return evenly(count, [rank // self.tp for rank in range(self.ranks)], 1)

    def expert_width(self, size: int) -> Partition:
        return evenly(size, [rank % self.tp for rank in range(self.ranks)], _WORD)

    def on_first(self, size: int) -> Partition:
        """Of what must enter a sum over ranks once."""
        return evenly(size, range(self.ranks), size)

    def own(self, whole: jax.Array, partition: Partition, axis: int = 0) -> jax.Array:
        """This rank's part of an array that all ranks hold, with zeros for padding."""
        each = jnp.array([partition.indices(rank) for rank in range(self.ranks)])[self.rank()]
        beyond = jnp.where(each == ABSENT, whole.shape[axis], each)
        return jnp.take(whole, beyond, axis, fill_value=0)

    def add(self, partials: _Sums, prefill: bool) -> _Sums | jax.Array:
        """Each rank's float32 partial sums [S, M, N] -> those of all, alike on every rank.

        Ranks are added in order: a library's all-reduce picks its order by the message's size.
        """
        if self.ranks == 1:
            return partials
        own, count = ops.total(partials), lax.axis_size(AXES)
        if not prefill or count <= 2:
            return lax.all_gather(own, AXES)
        # Each rank adds up a share of the rows. That is one more exchange, and far fewer bytes.
        shares = jnp.pad(own, ((0, -len(own) % count), (0, 0))).reshape(count, -1, own.shape[1])
        share = ops.total(lax.all_to_all(shares, AXES, 0, 0))
        return lax.all_gather(share, AXES, tiled=True)[None, : len(own)]

    def exact_add(self, x: Arrays) -> Arrays:
        """For integers, or where only one rank has more than zero, so that no order matters."""
        return x if self.ranks == 1 else lax.psum(x, AXES)

    # The rest are for arrays [..., n] whose columns are a rank's share of a vocabulary.

    def ids(self, n: int) -> jax.Array:
        return jnp.arange(n) if self.ranks == 1 else self.rank() * n + jnp.arange(n)

    def share(self, whole: jax.Array, n: int) -> jax.Array:
        """A rank's columns of an array that has all, with zeros past its end."""
        if self.ranks == 1:
            return whole
        padding = [(0, 0)] * (whole.ndim - 1) + [(0, max(0, self.ranks * n - whole.shape[-1]))]
        return lax.dynamic_slice_in_dim(jnp.pad(whole, padding), self.rank() * n, n, -1)

    def below(self, x: jax.Array, size: int, fill: float = -jnp.inf) -> jax.Array:
        """Cuts off the ids from `size` on. Ranks must keep one shape, so they get `fill` there."""
        if self.ranks == 1:
            return x[..., :size]
        return jnp.where(self.ids(x.shape[-1]) < size, x, fill)

    def peak(self, x: jax.Array) -> jax.Array:
        """[B, n] -> [B, 1]"""
        peak = x.max(axis=-1, keepdims=True)
        return peak if self.ranks == 1 else lax.pmax(peak, AXES)

    def pick(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """[B, n] and [B] -> [B, 1]"""
        if self.ranks == 1:
            return jnp.take_along_axis(x, ids[:, None], axis=1, mode="clip")
        own = jnp.where(self.ids(x.shape[1]) == ids[:, None], x, 0)
        return self.exact_add(own.sum(axis=1, keepdims=True))

    def best(self, scores: jax.Array, ids: jax.Array | None = None) -> jax.Array:
        """int32 [B]: the id of each row's first highest score. Columns may stand for `ids`."""
        column = jnp.argmax(scores, axis=-1)[:, None]
        if ids is not None:
            chosen = jnp.take_along_axis(ids, column, axis=1)
        else:
            chosen = column if self.ranks == 1 else self.rank() * scores.shape[1] + column
        if self.ranks == 1:
            return chosen[:, 0]
        scores, ids = self._of_all(scores.max(axis=1, keepdims=True), chosen)
        return ONE.best(scores, ids)

    def largest(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """The values and ids [B, count], in descending order."""
        values, columns = largest(x, min(count, x.shape[1]))
        if self.ranks == 1:
            return values, columns
        values, ids = self._of_all(values, self.rank() * x.shape[1] + columns)
        values, places = lax.top_k(values, count)
        return values, jnp.take_along_axis(ids, places, axis=1)

    def _of_all(self, values: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """float32 and int32 [B, n] -> [B, ranks * n], in one exchange."""
        both = jnp.stack([lax.bitcast_convert_type(values, jnp.int32), ids])
        bits, ids = lax.all_gather(both, AXES, axis=2, tiled=True)
        return lax.bitcast_convert_type(bits, jnp.float32), ids


ONE = Split()
