"""The state that stays on the device between steps. All programs share this one layout.

Each step is donated the whole state and returns it, so buffers keep their addresses and XLA can
replay its CUDA graph. The host updates `control` by uploading only the entries that changed.
"""

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from jaxinfer.engine.runner import FORCED_WINDOW, MAX_LOGPROBS, PAGE_SIZE

PATCH_SIZE = 4096  # Entries of `control` that one upload can change.
# A token as the host reads it: its id, whether its logits were finite, then the logprob columns:
# its own logprob, the likeliest ids, and theirs. Floats are bitcast. Last come how many drafts
# its stream was offered in this step, and how many tokens it gained.
LOGPROB_COLUMNS = 1 + 2 * MAX_LOGPROBS
RECORD_SIZE = 2 + LOGPROB_COLUMNS + 2
NO_PAUSE = 2**31 - 1  # As a token or as a position.
BURST = 4  # Steps in one launch, where a step is shorter than the host takes to launch it.
MAILBOX_STEPS = 4 * BURST  # A power of two. Only two bursts are ever unread.

# The bits of an entry of `token_stats`.
IN_PROMPT = 1
STOPS = 2
COUNT = 4  # From this bit up: how often the token has been generated.


class State(NamedTuple):
    layers: tuple[Any, ...]  # An entry a layer, as its mixer declares or (), then the drafter's.
    control: Any  # int32, laid out by `Control`
    token_stats: Any  # int32 [slots + 1, vocab], for penalties and min_tokens
    bias: Any  # float32 [slots + 1, vocab]
    masks: Any  # uint32 [slots + 1, k + 1, vocab / 32]: what a constraint allows after each draft
    hidden: Any  # [prefill rows * PAGE_SIZE, hidden]: the latest prefill's output, for scoring
    records: Any  # int32 [Control.records, RECORD_SIZE]: the latest tokens, by row or step
    encoded: Any = None  # [Control.encoded_rows, hidden]: the vision tower's outputs, if it has one


class Column(enum.IntEnum):
    """The columns of the slot table. The host sets them all, and steps advance the first two."""

    TOKEN = 0  # The next token to feed.
    POSITION = enum.auto()  # Its position.
    SEED_LOW = enum.auto()
    SEED_HIGH = enum.auto()
    CHOICE = enum.auto()
    TOP_K = enum.auto()
    FIRST_STOP = enum.auto()  # The first position at which a stop id may be sampled.
    ADJUSTS = enum.auto()  # Whether this sequence has filled its rows of `token_stats` and `bias`.
    LOGPROBS = enum.auto()  # How many are wanted: the token's own, and then the likeliest.
    FORCED = enum.auto()  # Whether its tokens come from the "forced" table, and are not sampled.
    MASKS = enum.auto()  # How many of its rows of `masks` hold. With none, the pause point does:
    PAUSE_TOKEN = enum.auto()  # no token is drawn after this one,
    PAUSE_POSITION = enum.auto()  # or after one at this position.
    TEMPERATURE = enum.auto()  # From here on, float32 bits.
    TOP_P = enum.auto()
    MIN_P = enum.auto()
    REPETITION = enum.auto()
    PRESENCE = enum.auto()
    FREQUENCY = enum.auto()


Table = Literal[
    "slots", "pages", "decode", "mask_drafts", "forced", "prefill", "splices", "offsets", "mailbox"
]


@dataclass(frozen=True)
class Control:
    """Where each table lies in the flat `control` vector.

    The rows that pad a batch use one extra slot, whose position stays 0 and whose page table points
    at one extra page. Every page table also ends with that page, so drafts past the context are
    written there. Recurrent layers keep their snapshots in the slots after the extra one.
    """

    slots: int
    pages_per_slot: int
    prefill_rows: int
    snapshots: int = 0
    most_drafts: int = 0
    round_rows: int | None = None  # If set, no round verifies more tokens than this.
    encoded_rows: int = 0
    ranks: int = 1

    @property
    def decode_rows(self) -> int:
        """The most tokens in a step."""
        most = self.slots * (self.most_drafts + 1)
        return max(self.slots, min(most, self.round_rows or most))

    @property
    def records(self) -> int:
        return max(self.decode_rows, BURST * (self.most_drafts + 1))

    @property
    def padding_slot(self) -> int:
        return self.slots

    def snapshot_slot(self, snapshot: int) -> int:
        return self.padding_slot + 1 + snapshot

    @functools.cached_property
    def shapes(self) -> dict[Table, tuple[int, int]]:
        sees = bool(self.encoded_rows)
        return {
            "slots": (self.slots + 1, len(Column)),
            "pages": (self.slots + 1, self.pages_per_slot + 1),
            "decode": (self.slots, 1),  # The slot of each row.
            "mask_drafts": (self.slots + 1, self.most_drafts),  # The drafts that `masks` assume.
            "forced": (self.slots + 1, FORCED_WINDOW),  # A ring of tokens, indexed by position.
            "prefill": (self.prefill_rows, 4 + PAGE_SIZE),  # Slot, start, length, snapshot, tokens
            # For each token, its encoded row plus one, and then three rotary offsets.
            "splices": (self.prefill_rows * sees, PAGE_SIZE * 4),
            "offsets": ((self.slots + 1) * sees, 1),  # The rotary offset of a slot's reply.
            # A rank's ring's address in two halves, and the next step's serial number. A process
            # writes only its own ranks' rows.
            "mailbox": (self.ranks, 3),
        }

    @functools.cached_property
    def _starts(self) -> dict[Table, int]:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        return {table: sum(sizes[:i]) for i, table in enumerate(self.shapes)}

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def index(self, table: Table, row: Any, column: Any = 0) -> Any:
        """For integers on the host, and arrays on the device."""
        return self._starts[table] + row * self.shapes[table][1] + column

    def view(self, control: Any, table: Table) -> Any:
        start, shape = self._starts[table], self.shapes[table]
        return control[start : start + math.prod(shape)].reshape(shape)
