"""What the references and the kernels agree on: sizes, the order of columns, and the state."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.native.ops import LARGEST_HEAD
from pallas_kernels.target import Choice, Target

TILE = 128  # The kernels' key size, and how many values one of their blocks takes.
TAPS = 4
PAST = TAPS - 1
UNIT_EPS = 1e-6  # Under the root, where the delta rule scales queries and keys to length one.

# The convolution's last inputs, and each head's matrix [slots, H, V, K]. Both are float32.
RecurrentState = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet if `delta`. Otherwise Mamba-2, whose C, B and x are queries, keys and values.

    Each head has a matrix Z [V, K]. A token decays it, adds u k^T, and reads Z q. Mamba's u is
    step * v, and the delta rule's is step * (v - Z k).
    """

    delta: bool
    heads: int
    key_heads: int
    value_dims: int
    key_dims: int
    taps: int
    eps: float
    tiled_heads: bool = False  # Head h reads key head h % key_heads. Otherwise neighbours share.

    @property
    def values(self) -> int:
        return self.heads * self.value_dims

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dims + self.values

    @property
    def norm_size(self) -> int:
        """How many values share one RMS norm."""
        return self.value_dims if self.delta else self.values // self.key_heads

    @property
    def widened(self) -> "Recurrence | None":
        """What the kernels run in its place, if its Mamba heads are wider than theirs."""
        if self.delta or not TILE // 2 < self.value_dims <= TILE:
            return None
        eps = self.eps * self.value_dims / TILE
        return replace(self, heads=2 * self.heads, value_dims=TILE // 2, eps=eps)

    @property
    def channel_starts(self) -> tuple[int, int, int]:
        """Where queries, keys and values begin among the channels."""
        keys = self.key_heads * self.key_dims
        return (0, keys, 2 * keys) if self.delta else (self.values + keys, self.values, 0)

    # A projection's columns are [channels | gate | step | decay] for the delta rule, and
    # [gate | channels | decay] for Mamba, where the decay's input gives the step too.

    @property
    def channel_column(self) -> int:
        return 0 if self.delta else self.values

    @property
    def gate_column(self) -> int:
        return self.channels if self.delta else 0

    @property
    def step_column(self) -> int:
        return self.channels + self.values

    @property
    def decay_column(self) -> int:
        return self.step_column + (self.heads if self.delta else 0)

    @property
    def columns(self) -> int:
        return self.decay_column + self.heads


class RecurrentWeights(NamedTuple):
    """float32 vectors."""

    conv: jax.Array  # [taps * channels]. The last tap is the current token's.
    conv_bias: jax.Array | None  # [channels]
    rate: jax.Array  # [H], negative: the decay is exp(rate * softplus(input + decay_bias))
    decay_bias: jax.Array  # [H]
    skip: jax.Array | None  # [H]: Mamba adds this much of a value to its result
    norm: jax.Array  # [V] for the delta rule, and [H * V] for Mamba


# When a step waits for the kernels before it. "for partials" needs its state and runs to be older
# than the matmul that made those. "last" gives no rows, and needs all its inputs to be older than
# a step that waits "first". Any number of those then run side by side.
Waits = Literal["first", "for partials", "last"]


class Runs(NamedTuple):
    """int32 [B] each."""

    slots: jax.Array
    starts: jax.Array  # A run at position 0 begins from zeros, whatever its slot holds.
    lengths: jax.Array  # Tokens that enter the stored state. With none, it stays as it was.
    snapshots: jax.Array | None = None  # In prefill: a slot for a copy after the run, or -1.


def recurrent_state_type(
    slots: int, shape: Recurrence, target: Target
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The kernels keep a copy of a query's and a key's history for each block that reads them.

    Blocks run in no order, so with one copy a block could overwrite what another has yet to read.
    """
    history: tuple[int, ...] = (shape.taps - 1, shape.channels)
    if choose_recur(target, shape).kernel:
        shape = replace(shape, value_dims=TILE) if shape.widened else shape
        history = (shape.values // TILE, 3, PAST, TILE)
    matrices = (shape.heads, shape.value_dims, shape.key_dims)
    return (
        jax.ShapeDtypeStruct((slots, *history), jnp.float32),
        jax.ShapeDtypeStruct((slots, *matrices), jnp.float32),
    )


def choose_recur(target: Target, shape: Recurrence) -> Choice:
    """One choice for prefill and decoding, because the state's layout follows it."""
    return target.choose("recur", _unsupported(shape), native=shape.key_dims <= LARGEST_HEAD)


def _unsupported(shape: Recurrence) -> str | None:
    name, value_dims = ("Gated DeltaNet", TILE) if shape.delta else ("Mamba", TILE // 2)
    if ((shape.widened or shape).value_dims, shape.key_dims) != (value_dims, TILE):
        sizes = f"{shape.value_dims} x {shape.key_dims}"
        taken = TILE if shape.delta else f"{value_dims} to {TILE}"
        return f"the kernels take {name} heads of {taken} x {TILE}, not {sizes}"
    if shape.taps != TAPS:
        return f"the kernels take a convolution of {TAPS} taps, not {shape.taps}"
    if shape.columns - shape.step_column > TILE:
        most = TILE * TILE // 2 // value_dims
        return f"the kernels take up to {most} {name} heads, not {shape.heads}"
    group = shape.heads // shape.key_heads
    if shape.widened:
        return (
            f"the kernels take groups of up to 12 such heads, not {group}" if group > 12 else None
        )
    if shape.norm_size % TILE or shape.norm_size > 8 * TILE:
        return f"the kernels take {name} groups of 2, 4, ... or 16 heads, not {group}"
    return None
