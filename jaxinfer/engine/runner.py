"""The interface between the engine and a device. It uses only host values, and no JAX.

A sequence holds a slot, and pages of `PAGE_SIZE` tokens. Prefill reads all of its prompt but the
last token, one page per row. That token and every generated one go through `decode` or `speculate`,
which agree bit for bit. So how a position is computed depends only on the request.

The device runs calls in order, and only `Pending.result`, `logits` and swaps wait for it. So a page
or slot may be reused as soon as the last call that uses it has been launched.

With recurrent layers, a slot also holds their state. A new sequence ignores the state already
there, so slots need no clearing. The state cannot be rewound, but prefill can copy it after any
whole page into one of `Limits.snapshots` numbered snapshots.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from jaxinfer.engine.constraint import Free, Masks

PAGE_SIZE = 64
CATCH_UP_ROWS = 16  # The most that a draft model reads at once, while other streams wait.
MAX_LOGPROBS = 20
MAX_DRAFTS = 7  # With the anchor, they fill the eight rows that a kernel computes anyway.
FORCED_WINDOW = 256  # How many forced tokens a slot holds. Two launches feed at most 64.

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class DraftLimits:
    name: str
    most: int  # The largest k.
    pinned: int | None = None  # The k of every step. If None, the engine chooses among `shapes`.
    reach: int = 0  # A round writes up to this many positions past its anchor, or k if more.
    catches_up: bool = False  # Whether it learns of tokens outside rounds only by `catch_up`.
    rereads: bool = False  # Whether that must begin at position 0, or go on from the last call.
    suspect: str = ""  # The likely cause, if its drafts are never accepted.
    # Each step's most slots, and its k. A step of n slots has the smallest size that holds them.
    shapes: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class TowerLimits:
    rows: int  # The device keeps encoded rows 0 .. rows - 1. Those of any one page fit.
    most_tokens: int  # Of one segment.
    patch_bytes: int  # What one frame's patch takes on the host.
    spatial: bool = False  # Whether a segment's tokens take positions by row and column (M-RoPE).


@dataclass(frozen=True)
class Limits:
    slots: int  # Slots are 0 .. slots - 1, and one decode step can take them all.
    context: int  # The most tokens, prompt and reply together, that a sequence may hold.
    pages: int  # Pages are 0 .. pages - 1. One sequence of `context` tokens always fits.
    page_bytes: int
    prefill_rows: int  # The most rows that one prefill step takes.
    prefill_rows_beside_decode: int  # The same while other sequences wait for their next token.
    vocab_size: int  # Ids from here up are never read or sampled.
    state_bytes: int = 0  # Of one slot's recurrent state, or one snapshot. 0: the model has none.
    snapshots: int = 0  # Snapshots are 0 .. snapshots - 1.
    burst: int = 1  # The steps that `Runner.burst` takes. At 1 there is no such call.
    drafting: DraftLimits | None = None
    tower: TowerLimits | None = None
    # The position at which a prefill's attention costs as much as all its other work. Unless it is
    # 0, `prefill_rows_beside_decode` doubles for as long as such a prefill is still quick.
    attention_parity: int = 0


@dataclass(frozen=True)
class Sampling:
    """One choice's settings, checked and with every default filled in."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 .. 2**64 - 1
    choice: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # `stop_token_ids` cannot be sampled until this many tokens exist.
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # How many alternatives to report; None reports no logprob.


@dataclass(frozen=True)
class Token:
    """A token with its log-probability under the model, before any sampling setting."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), most likely first
    finite: bool = True  # Whether its logits were. If not, the rest means nothing.


@dataclass(frozen=True)
class PrefillRow:
    slot: int
    start: int  # The first token's position: a multiple of PAGE_SIZE.
    tokens: Sequence[int]  # 1 .. PAGE_SIZE ids
    snapshot: int | None = None  # Where to keep the recurrent state after this row, if whole.
    taps: Sequence[int] = ()  # Layers whose residuals `hidden` is to give. Such a row goes alone.
    encoded: Sequence[int] = ()  # For each token, the encoded row that replaces it, or -1.
    offsets: Sequence[Sequence[int]] = ()  # For each token, as in `Prompt.rotary_offsets`.


class Patches(NamedTuple):
    """One segment of a picture or a clip."""

    pixels: np.ndarray  # [rows * columns, values], in the tower's order
    rows: int
    columns: int
    frames: int


class Round(NamedTuple):
    tokens: list[Token]  # The accepted drafts and one more, or none at a pause point.
    offered: int  # How many drafts there were.


class Pending(Protocol[T_co]):
    def result(self) -> T_co:
        """Waits for the device. Stays valid whatever is launched in between."""


@runtime_checkable
class Stepwise(Pending[T_co], Protocol[T_co]):
    """A burst that another thread launches, and whose steps can be read before it has ended."""

    def steps(self) -> Iterator[T_co]:
        """Waits for each step in turn, and gives the part of `result` that it made."""

    def launch_seconds(self) -> float:
        """What the launch cost that thread."""


class Runner(Protocol):
    @property
    def limits(self) -> Limits: ...

    def set_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Points the slot's page table, from entry `first` on, at `pages`."""

    def prefill(self, rows: Sequence[PrefillRow]) -> Pending[None]:
        """Fills one page for each row.

        A row attends to every earlier page of its slot. Those may be filled by earlier rows of
        this same call, of any slot. With recurrent state, a slot's rows must be adjacent and in
        order, and the first continues from what the slot holds.
        """

    def encode(self, patches: Patches, rows: Sequence[int]) -> Pending[None]:
        """Runs the vision tower, and keeps its output in these encoded rows."""

    def offset_positions(self, slot: int, offset: int) -> None:
        """Sets what the slot's decode steps add to a token's place to get its rotary position."""

    def load_snapshot(self, slot: int, snapshot: int) -> None:
        """Sets the slot's recurrent state to one that an earlier prefill kept."""

    def score(self, row: int, targets: Sequence[int], top: int) -> Pending[list[Token]]:
        """Scores `targets[i]` as the token after token i of a row of the latest prefill."""

    def logits(self, row: int) -> Pending[np.ndarray]:
        """float32 [PAGE_SIZE, model's vocabulary] for a row of the latest prefill."""

    def hidden(self, row: int) -> Pending[np.ndarray]:
        """float32, for a row of the latest prefill: [PAGE_SIZE, hidden] after the final norm, or
        [PAGE_SIZE, taps, hidden] if it had any.
        """

    def pool(self, row: int, weights: np.ndarray) -> Pending[np.ndarray]:
        """float32 [hidden]: the sum of a row's final hidden states, times `weights` [PAGE_SIZE].

        The row is of the latest prefill. A token whose weight is 0 may be padding.
        """

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], generated: Sequence[int]
    ) -> None:
        """Readies a slot to decode. Its pages must hold all of prompt + generated but the last."""

    def decode(self, slots: Sequence[int]) -> Pending[list[list[Token]]]:
        """Feeds each slot its latest token, and returns the tokens that each slot gained.

        The device keeps the new token and position, so the next step may be launched before this
        one is read. The page that holds the fed token's position must be in the page table.
        """

    def burst(self, slot: int) -> Pending[list[list[Token]]]:
        """What `Limits.burst` calls of `decode([slot])` would do, for the host's cost of one.

        The result may be `Stepwise`, and so may that of several rounds.
        """

    def speculate(self, slots: Sequence[int], k: int, steps: int) -> Pending[list[list[Round]]]:
        """Like `decode`, but each slot gains 1 to k + 1 tokens in each of its rounds.

        `steps` is 1, or `Limits.burst` for one slot. The page table must hold every position that
        a round may write, up to the context. Tokens past the context mean nothing.
        """

    def peek_drafts(self, slots: Sequence[int]) -> Pending[list[list[int]]]:
        """The drafts that each slot's next round would make, at the largest k. It commits nothing,
        but writes where that round would.
        """

    def constrain(self, slot: int, answer: Masks | Free, drafts: Sequence[int]) -> None:
        """Limits the slot's tokens. Masks, made for these `drafts`, are for one step. A slot that
        has reached the end of what is Free gains no token from any step.
        """

    def force(self, slot: int, first: int, tokens: Sequence[int]) -> None:
        """Gives the slot its reply's tokens from index `first` on. Until the next `start`, steps
        take these in place of sampling, and rounds take them as drafts too.

        Each token overwrites the one that is `FORCED_WINDOW` places before it.
        """

    def catch_up(self, rows: Sequence[PrefillRow]) -> Pending[None]:
        """`prefill` for the draft model alone, of any tokens that the slots have been fed."""

    def save_pages(self, pages: Sequence[int]) -> object:
        """Copies pages to the host."""

    def restore_pages(self, pages: Sequence[int], saved: object) -> None:
        """Writes what `save_pages` returned into as many other pages."""

    def save_state(self, slot: int) -> object:
        """Copies a slot's recurrent state to the host."""

    def restore_state(self, slot: int, saved: object) -> None:
        """Writes what `save_state` returned into any slot."""
