"""What a round asks of a drafter. A wrong drafter lowers acceptance, and can do nothing else.

The target has processed positions up to n - 1. The anchor is the token at n: chosen, but not yet
fed. A drafter's state lies in the target's pages, under the same numbers. What it keeps for a
position follows from the tokens up to that position alone, so it is shared and swapped with them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxinfer.layers.batch import Batch, Capacity, Compute
from jaxinfer.layers.linear import Table
from jaxinfer.layers.split import ONE, Split

States = tuple[Any, ...]  # One entry for each of a drafter's `keepers`.


class Tables(NamedTuple):
    """What a drafter may borrow from the target."""

    embedding: Table
    head: Table
    split: Split = ONE


class Seen(NamedTuple):
    """What a pass of the target computed. Of the M rows, the first B * W are real."""

    hidden: jax.Array  # [M, hidden] in the dtype, after the final norm
    taps: tuple[jax.Array, ...]  # float32 [M, hidden]: the residual after each of `Drafter.taps`


class Drafts(NamedTuple):
    tokens: jax.Array  # int32 [B, k], for positions n + 1 to n + k
    offered: jax.Array | None = None  # int32 [B]: how many are more than filler, unless all are.


class Choose(Protocol):
    def __call__(
        self,
        logits: jax.Array,
        drafts: jax.Array,
        index: jax.Array | int,
        ids: jax.Array | None = None,
    ) -> jax.Array:
        """Draft number `index`, int32 [B], drawn with the settings and noise that will judge it.

        logits  float32 [B, n]: over a rank's share of the vocabulary, or over the candidates `ids`
                [B, n], which may differ from rank to rank
        drafts  int32 [B, k], of which those before `index` count, for penalties
        """


class Keeper(Protocol):
    """Declares one entry of the state, as a layer's mixer does."""

    @property
    def paged(self) -> bool: ...

    def state_type(self, capacity: Capacity, compute: Compute) -> Any: ...


class Drafter(Protocol):
    """Holds weights and nothing else. It is built inside each program, as the target is."""

    @property
    def taps(self) -> tuple[int, ...]: ...

    @property
    def keepers(self) -> Sequence[Keeper]: ...

    def observe(self, batch: Batch, seen: Seen, states: States) -> States:
        """Follows every pass of the target: prefill, plain decoding and verification.

        The first `batch.lengths` tokens of each run are committed. What is stored for the others
        is overwritten before anything reads it.
        """

    def propose(
        self, anchors: Batch, k: int, choose: Choose, states: States
    ) -> tuple[Drafts, States]:
        """`anchors` has W = 1. Positions from n on are free to use as scratch."""
