"""A Runner with no model, which notices everything a real one would get silently wrong.

Each cell of a page holds a hash of its token, of the path that wrote it (prefill or decode), and
of every earlier cell as found through the slot's page table. A sampled token is a hash of those
cells and, above temperature 0, of the seed and choice. So a wrong page, a stale page, or a position
computed by the other path changes the reply. Calls that break the protocol raise `ProtocolError`.

With `state_bytes`, each slot also has a recurrent state: a hash of all that it has been fed, which
goes into every cell. As on a device, nothing checks it, so a wrong one only changes the reply.

With a `tower`, a cell also holds its encoded row, which is a hash of the pixels, and its offsets.
"""

import hashlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxinfer.engine.constraint import Free, Masks
from jaxinfer.engine.runner import (
    FORCED_WINDOW,
    MAX_LOGPROBS,
    PAGE_SIZE,
    DraftLimits,
    Limits,
    Patches,
    PrefillRow,
    Round,
    Sampling,
    Token,
    TowerLimits,
)

HIDDEN_SIZE = 64
Script = Callable[[Sequence[int], Sampling], Sequence[int] | None]


class ProtocolError(AssertionError):
    pass


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ProtocolError(message)


def _hash(*parts: object) -> int:
    """64 bits, never 0, which marks an unwritten cell."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") or 1


@dataclass(frozen=True)
class Costs:
    """What calls really take on the runner's `clock`. The engine is not told."""

    steps: dict[int, dict[int, float]]  # By the most slots that a step takes, and then by k.
    catch_up_row: float = 0.0
    launch: float = 0.0  # The host's time for each of those calls.
    blocking: bool = False  # Whether a call returns only when the device has done it.


@dataclass
class _Stream:
    sampling: Sampling
    prompt_length: int
    script: Sequence[int]
    token: int
    position: int  # Of `token`, which has not been fed yet.
    pause: Free = Free()  # noqa: RUF009
    masks: list | None = None  # Those that are left, each with the draft that the next assumes.
    forced: dict = field(default_factory=dict)  # A ring, by reply index.


@dataclass
class _Pending:
    runner: "FakeRunner"
    call: int
    value: Any
    ready_at: float
    ready_on_clock: float

    def result(self) -> Any:
        self.runner.record("result", self.call)
        if (wait := self.ready_at - time.monotonic()) > 0:
            time.sleep(wait)
        self.runner.now = max(self.runner.now, self.ready_on_clock)
        return self.value


@dataclass
class _Stepwise(_Pending):
    def steps(self) -> Iterator[Any]:
        (own,), count = self.result(), self.runner.limits.burst
        return ([own[index : index + 1]] for index in range(count))

    def launch_seconds(self) -> float:
        return self.runner.launch_seconds


class FakeRunner:
    """Implements `Runner` on the host.

    `script` gives the first tokens of replies: one list for all, or a function of the prompt and
    settings. Past its end, or where it returns None, tokens are hashes.
    `step_delay` and `row_delay` are the seconds of device time that a decode step and a prefill
    row take; as on a device, only `result` waits for them.
    Under a constraint's mask, a token that is not allowed gives way to a hash among those that are.
    Each draft is accepted with the chance `acceptance`, and `spent` adds up the `costs` of calls.
    Only those move its `clock`. `slowdown(k, tokens of context)` multiplies each; k is None for a
    catch-up.
    With `stepwise`, a burst's steps can be read one by one.
    Logits are not finite for a sequence that holds a token of `poison`.
    `calls` lists (method, argument); for "result" the argument is the launch's index in `calls`.
    `on_call` sees each entry first, and may raise to play a failing device.
    """

    def __init__(
        self,
        *,
        vocab_size: int = 1000,
        slots: int = 8,
        context: int = 2048,
        pages: int | None = None,
        page_bytes: int = 1024,
        prefill_rows: int = 8,
        prefill_rows_beside_decode: int = 2,
        script: Sequence[int] | Script | None = None,
        step_delay: float = 0.0,
        row_delay: float = 0.0,
        state_bytes: int = 0,
        snapshots: int = 0,
        burst: int = 1,
        stepwise: bool = False,
        drafting: DraftLimits | None = None,
        costs: Costs | None = None,
        acceptance: float = 0.7,
        poison: Collection[int] = (),
        tower: TowerLimits | None = None,
    ) -> None:
        pages = slots * -(-context // PAGE_SIZE) if pages is None else pages
        _require(pages * PAGE_SIZE >= context, "one sequence of `context` tokens must fit")
        rows = (prefill_rows, prefill_rows_beside_decode)
        if drafting and costs:
            shapes = tuple((size, k) for size, lengths in costs.steps.items() for k in lengths)
            drafting = replace(drafting, shapes=shapes)
        rest = (vocab_size, state_bytes, snapshots, burst, drafting, tower)
        self.limits = Limits(slots, context, pages, page_bytes, *rows, *rest)
        self.stepwise, self.launch_seconds = stepwise, 0.0
        self.script = script
        self.step_delay = step_delay
        self.row_delay = row_delay
        self.costs = costs
        self.acceptance = acceptance
        self.poison = poison
        self.slowdown: Callable[[int | None, int], float] = lambda k, context: 1.0
        self.spent = self.now = self._free_at = 0.0
        self.calls: list[tuple[str, Any]] = []
        self.on_call: Callable[[str, Any], None] | None = None
        self._cells = np.zeros((pages, PAGE_SIZE), np.uint64)
        self._tokens = np.full((pages, PAGE_SIZE), -1)
        self._drafted = np.full((pages, PAGE_SIZE), -1)  # The tokens that a draft model has read.
        self._draft_lengths = [0] * slots  # How many its recurrent state holds.
        self._tables: list[list[int]] = [[] for _ in range(slots)]
        self._states = [0] * slots
        self._snapshots: dict[int, int] = {}
        self._streams: dict[int, _Stream] = {}
        self._latest_rows: list[list[int]] = []
        self._finite_rows: list[bool] = []
        self._encoded: dict[int, int] = {}
        self._offsets = [0] * slots
        self._busy_until = 0.0

    def clock(self) -> float:
        return self.now

    def record(self, method: str, argument: Any) -> None:
        if self.on_call:
            self.on_call(method, argument)
        self.calls.append((method, argument))

    def arguments(self, method: str) -> list[Any]:
        """The argument of each call of `method` so far."""
        return [argument for name, argument in self.calls if name == method]

    def set_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        self.record("set_pages", (slot, first, tuple(pages)))
        table = self._table(slot)
        _require(pages, "set_pages changes nothing")
        _require(0 <= first <= len(table), "the page table would have a hole")
        _require((first + len(pages) - 1) * PAGE_SIZE < self.limits.context, "table too long")
        self._check_pages([*table[:first], *pages])
        # Forgetting later entries makes any reliance on a previous owner's pages an error.
        table[first:] = pages

    def prefill(self, rows: Sequence[PrefillRow]) -> _Pending:
        self.record("prefill", tuple(rows))
        _require(1 <= len(rows) <= self.limits.prefill_rows, f"a prefill of {len(rows)} rows")
        if self.limits.state_bytes:
            self._check_recurrent(rows)
        self._latest_rows, self._finite_rows = [], []
        for row in rows:
            _require(row.start % PAGE_SIZE == 0, "a row must start a page")
            _require(1 <= len(row.tokens) <= PAGE_SIZE, f"a row of {len(row.tokens)} tokens")
            self._streams.pop(row.slot, None)
            page = self._page(row.slot, row.start)
            self._cells[page], self._tokens[page] = 0, -1
            self._latest_rows.append(self._write(row.slot, row.start, row.tokens, self._paths(row)))
            self._finite_rows.append(self._is_finite(row.slot, row.start + len(row.tokens)))
            if row.snapshot is not None:
                _require(0 <= row.snapshot < self.limits.snapshots, f"snapshot {row.snapshot}")
                _require(len(row.tokens) == PAGE_SIZE, "a snapshot amid a page")
                self._snapshots[row.snapshot] = self._states[row.slot]
        return self._launch(None, self.row_delay * len(rows))

    def _paths(self, row: PrefillRow) -> list[object]:
        _require(all(at in self._encoded for at in row.encoded if at >= 0), "nothing encoded a row")
        rows = [self._encoded.get(at) for at in row.encoded or [-1] * len(row.tokens)]
        pairs = zip(rows, row.offsets or [()] * len(rows), strict=True)
        return [(one, *offsets) if one or any(offsets) else "prefill" for one, offsets in pairs]

    def encode(self, patches: Patches, rows: Sequence[int]) -> _Pending:
        self.record("encode", len(rows))
        _require(len(set(rows)) == len(rows) <= self.limits.tower.most_tokens, f"rows {rows}")
        _require(all(0 <= row < self.limits.tower.rows for row in rows), f"rows {rows}")
        content = _hash(patches.pixels.tobytes(), *patches[1:])
        self._encoded |= {row: _hash(content, index) for index, row in enumerate(rows)}
        return self._launch(None, self.row_delay)

    def offset_positions(self, slot: int, offset: int) -> None:
        self._offsets[slot] = offset

    def load_snapshot(self, slot: int, snapshot: int) -> None:
        self.record("load_snapshot", (slot, snapshot))
        _require(snapshot in self._snapshots, f"nothing wrote snapshot {snapshot}")
        self._states[slot] = self._snapshots[snapshot]

    def score(self, row: int, targets: Sequence[int], top: int) -> _Pending:
        self.record("score", row)
        cells = self._row(row)
        _require(1 <= len(targets) <= len(cells), f"{len(targets)} targets, {len(cells)} tokens")
        tokens = (self._token(c, t, top) for c, t in zip(cells, targets, strict=False))
        return self._launch([replace(token, finite=self._finite_rows[row]) for token in tokens])

    def logits(self, row: int) -> _Pending:
        self.record("logits", row)
        logits = np.full((PAGE_SIZE, self.limits.vocab_size), np.nan, np.float32)
        for i, cell in enumerate(self._row(row)):
            logits[i] = np.random.default_rng(cell).standard_normal(self.limits.vocab_size)
        return self._launch(logits)

    def pool(self, row: int, weights: np.ndarray) -> _Pending:
        self.record("pool", row)
        cells = self._row(row)
        _require(weights.any() and not weights[len(cells) :].any(), "the weights miss the tokens")
        states = [np.random.default_rng(cell).standard_normal(HIDDEN_SIZE) for cell in cells]
        total = weights[: len(cells)] @ np.array(states) * (1 if self._finite_rows[row] else np.nan)
        return self._launch(total.astype(np.float32))

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], generated: Sequence[int]
    ) -> None:
        self.record("start", (slot, len(prompt), len(generated)))
        *held, token = [*prompt, *generated]
        found = self._tokens[self._table(slot)].ravel()[: len(held)].tolist()
        _require(found == held, f"slot {slot}'s pages do not hold its tokens")
        script = self.script(prompt, sampling) if callable(self.script) else self.script
        self._streams[slot] = _Stream(sampling, len(prompt), script or (), token, len(held))

    def decode(self, slots: Sequence[int]) -> _Pending:
        self.record("decode", tuple(slots))
        _require(slots and len(set(slots)) == len(slots), f"a decode of slots {slots}")
        self._spend(slots, 0, 1)
        return self._launch([self._step(slot) for slot in slots], self.step_delay)

    def burst(self, slot: int) -> _Pending:
        self.record("burst", slot)
        self._spend([slot], 0, self.limits.burst)
        steps = range(self.limits.burst)
        return self._launch_burst([[token for _ in steps for token in self._step(slot)]])

    def speculate(self, slots: Sequence[int], k: int, steps: int) -> _Pending:
        self.record("speculate", (tuple(slots), k, steps))
        _require(slots and len(set(slots)) == len(slots), f"a round of slots {slots}")
        _require(1 <= k <= self.limits.drafting.most, f"a round of {k} drafts")
        _require(steps == 1 or (steps, len(slots)) == (self.limits.burst, 1), f"{steps} rounds")
        self._spend(slots, k, steps)
        rounds = [[self._round(slot, k) for _ in range(steps)] for slot in slots]
        return self._launch_burst(rounds) if steps > 1 else self._launch(rounds, self.step_delay)

    def peek_drafts(self, slots: Sequence[int]) -> _Pending:
        """What would come without masks, as far as the script knows."""
        self.record("peek_drafts", tuple(slots))
        limits, drafts = self.limits, []
        for slot in slots:
            stream, most = self._streams[slot], limits.drafting.most
            ahead = stream.position + max(most, limits.drafting.reach)
            self._page(slot, min(ahead, limits.context - 1))
            known = stream.script[stream.position + 1 - stream.prompt_length :]
            drafts.append([*known, *[0] * most][:most])
        return self._launch(drafts)

    def constrain(self, slot: int, answer: Masks | Free, drafts: Sequence[int]) -> None:
        self.record("constrain", (slot, type(answer).__name__))
        stream = self._streams[slot]
        stream.pause, stream.masks = (answer, None) if isinstance(answer, Free) else (Free(), [])
        if isinstance(answer, Masks):
            shape = (len(answer.rows), -(-self.limits.vocab_size // 32))
            _require(answer.rows.shape == shape and answer.rows.dtype == np.uint32, "masks' type")
            _require(1 <= len(answer.rows) <= len(drafts) + 1, "a mask for each draft at most")
            bits = np.unpackbits(np.array(answer.rows).view(np.uint8), axis=1, bitorder="little")
            allowed = [np.flatnonzero(row[: self.limits.vocab_size]).tolist() for row in bits]
            stream.masks = list(zip(allowed, [*drafts, None], strict=False))

    def force(self, slot: int, first: int, tokens: Sequence[int]) -> None:
        self.record("force", (slot, first, len(tokens)))
        _require(1 <= len(tokens) <= FORCED_WINDOW, f"{len(tokens)} forced tokens")
        for index, token in enumerate(tokens, first):
            self._streams[slot].forced[index % FORCED_WINDOW] = token

    def catch_up(self, rows: Sequence[PrefillRow]) -> _Pending:
        self.record("catch_up", tuple(rows))
        _require(1 <= len(rows) <= self.limits.prefill_rows, f"a catch-up of {len(rows)} rows")
        if self.costs:
            self._occupy(len(rows) * self.costs.catch_up_row * self.slowdown(None, 0))
        for row in rows:
            page, count = self._page(row.slot, row.start), len(row.tokens)
            _require(row.start % PAGE_SIZE == 0 and count, "a row must start a page")
            _require(self._tokens[page, :count].tolist() == list(row.tokens), "other tokens")
            self._check_draft_model(row.slot, row.start)
            self._drafted[page] = -1
            self._drafted[page, :count] = row.tokens
            self._draft_lengths[row.slot] = row.start + count
        return self._launch(None)

    def save_pages(self, pages: Sequence[int]) -> object:
        self.record("save_pages", tuple(pages))
        self._check_pages(pages)
        return self._cells[list(pages)], self._tokens[list(pages)]

    def restore_pages(self, pages: Sequence[int], saved: Any) -> None:
        self.record("restore_pages", tuple(pages))
        self._check_pages(pages)
        _require(len(saved[0]) == len(pages), "restoring to a different number of pages")
        self._cells[list(pages)], self._tokens[list(pages)] = saved

    def save_state(self, slot: int) -> object:
        self.record("save_state", slot)
        return self._states[slot]

    def restore_state(self, slot: int, saved: Any) -> None:
        self.record("restore_state", slot)
        self._states[slot] = saved

    def _check_recurrent(self, rows: Sequence[PrefillRow]) -> None:
        for index, (before, row) in enumerate(itertools.pairwise(rows), 1):
            if any(earlier.slot == row.slot for earlier in rows[:index]):
                follows = (before.slot, before.start + len(before.tokens)) == (row.slot, row.start)
                _require(follows, f"slot {row.slot}'s rows are not adjacent and in order")
        snapshots = [row.snapshot for row in rows if row.snapshot is not None]
        _require(len(set(snapshots)) == len(snapshots), "two rows write one snapshot")

    def _launch(self, value: Any, seconds: float = 0.0) -> _Pending:
        self._busy_until = max(self._busy_until, time.monotonic()) + seconds
        return _Pending(self, len(self.calls) - 1, value, self._busy_until, self._free_at)

    def _launch_burst(self, value: Any) -> _Pending:
        pending = self._launch(value, self.step_delay)
        return _Stepwise(**vars(pending)) if self.stepwise else pending

    def _step(self, slot: int) -> list[Token]:
        _require(slot in self._streams, f"slot {slot} was not started")
        stream = self._streams[slot]
        _require(stream.position + 1 < self.limits.context, f"slot {slot} decodes past the context")
        _require(stream.masks != [], f"slot {slot}'s masks are spent")
        made = stream.position + 1 - stream.prompt_length
        if stream.token == stream.pause.token or made == stream.pause.length:
            return []
        return [self._sample(slot, stream)]

    def _round(self, slot: int, k: int) -> Round:
        """How many drafts are accepted varies with the neighbours; the tokens must not."""
        anchor = self._streams[slot].position
        limits, stream, tokens = self.limits, self._streams[slot], self._step(slot)
        self._page(slot, min(anchor + max(k, limits.drafting.reach), limits.context - 1))
        while 0 < len(tokens) <= k and stream.position + 1 < limits.context and stream.masks != []:
            luck = _hash(len(self.calls), slot, stream.position) % 1000
            if luck >= 1000 * self.acceptance and not stream.forced:
                break
            tokens += (more := self._step(slot))
            if not more:
                break
        if limits.drafting.catches_up:
            self._check_draft_model(slot, anchor)
            for position in range(anchor, stream.position):
                place = self._page(slot, position), position % PAGE_SIZE
                self._drafted[place] = self._tokens[place]
            self._draft_lengths[slot] = stream.position
        return Round(tokens, k)

    def _check_draft_model(self, slot: int, length: int) -> None:
        read, fed = (x[self._table(slot)].ravel()[:length] for x in (self._drafted, self._tokens))
        _require((read == fed).all(), f"the draft model has not read slot {slot}")
        if self.limits.drafting.rereads and length:
            _require(self._draft_lengths[slot] == length, "the draft model's state is elsewhere")

    def _spend(self, slots: Sequence[int], k: int, steps: int) -> None:
        if self.costs:
            size = min(n for n in self.costs.steps if n >= len(slots))
            context = sum(self._streams[slot].position for slot in slots)
            self._occupy(steps * self.costs.steps[size][k] * self.slowdown(k, context))

    def _occupy(self, seconds: float) -> None:
        self.spent += seconds
        self.now += self.costs.launch
        self._free_at = max(self._free_at, self.now) + seconds
        if self.costs.blocking:
            self.now = self._free_at

    def _sample(self, slot: int, stream: _Stream) -> Token:
        path = self._offsets[slot] or "decode"
        (cell,) = self._write(slot, stream.position, [stream.token], [path])
        stream.position += 1
        sampling, index = stream.sampling, stream.position - stream.prompt_length
        noise = (sampling.seed, sampling.choice) if sampling.temperature else ()
        token = _hash(cell, noise) % self.limits.vocab_size
        if index < len(stream.script):
            token = stream.script[index]
        while index < sampling.min_tokens and token in sampling.stop_token_ids:
            token = (token + 1) % self.limits.vocab_size
        if stream.masks:
            allowed, draft = stream.masks.pop(0)
            token = token if token in allowed else allowed[_hash(cell, noise) % len(allowed)]
            stream.masks = stream.masks if token == draft else []
        stream.token = token = stream.forced.get(index % FORCED_WINDOW, token)
        if not self._is_finite(slot, stream.position):
            return Token(token, finite=False)
        return self._token(cell, token, sampling.logprobs)

    def _is_finite(self, slot: int, length: int) -> bool:
        if not self.poison:
            return True
        return not np.isin(self._tokens[self._table(slot)].ravel()[:length], self.poison).any()

    def _token(self, cell: int, token: int, top: int | None) -> Token:
        if top is None:
            return Token(token)
        _require(0 <= top <= MAX_LOGPROBS, f"{top} alternatives")
        logprob = -(1 + _hash(cell, token) % 4096) / 1024
        ranked = (((token + i) % self.limits.vocab_size, logprob - i) for i in range(top))
        return Token(token, logprob, tuple(ranked))

    def _write(self, slot: int, start: int, tokens: Sequence[int], paths: list) -> list[int]:
        _require(start + len(tokens) <= self.limits.context, "a write past the context")
        page = self._page(slot, start)
        earlier = self._cells[self._table(slot)].ravel()[:start]
        _require(earlier.all(), f"slot {slot} attends to a cell that nothing wrote")
        context = hashlib.blake2b(earlier.tobytes(), digest_size=8)
        cells, state = [], self._states[slot] if start else 0
        for offset, (token, path) in enumerate(zip(tokens, paths, strict=True), start % PAGE_SIZE):
            _require(0 <= token < self.limits.vocab_size, f"token id {token}")
            if self.limits.state_bytes:
                cell = state = _hash(context.digest(), int(token), path, state)
            else:
                cell = _hash(context.digest(), int(token), path)
            self._cells[page, offset], self._tokens[page, offset] = cell, token
            context.update(cell.to_bytes(8, "little"))
            cells.append(cell)
        self._states[slot] = state
        return cells

    def _table(self, slot: int) -> list[int]:
        _require(0 <= slot < self.limits.slots, f"slot {slot}")
        return self._tables[slot]

    def _page(self, slot: int, position: int) -> int:
        table = self._table(slot)
        _require(position // PAGE_SIZE < len(table), f"slot {slot} has no page for {position}")
        return table[position // PAGE_SIZE]

    def _row(self, row: int) -> list[int]:
        _require(0 <= row < len(self._latest_rows), f"the latest prefill has no row {row}")
        return self._latest_rows[row]

    def _check_pages(self, pages: Sequence[int]) -> None:
        _require(pages and len(set(pages)) == len(pages), f"pages {pages}")
        _require(all(0 <= page < self.limits.pages for page in pages), f"pages {pages}")
