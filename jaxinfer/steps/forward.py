"""The pure functions that run on the device. `programs.py` compiles them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as ops
from jaxinfer.engine.runner import FORCED_WINDOW, MAX_LOGPROBS, PAGE_SIZE
from jaxinfer.layers.batch import Batch, Compute, Splice
from jaxinfer.layers.split import ONE, Split
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.tower import Segment
from jaxinfer.steps import token_masks
from jaxinfer.steps.sampling import Settings, adjust, sample
from jaxinfer.steps.softmax import logprob_columns
from jaxinfer.steps.state import (
    COUNT,
    LOGPROB_COLUMNS,
    RECORD_SIZE,
    Column,
    Control,
    State,
)
from jaxinfer.weights.models import Models


@dataclass(frozen=True)
class Setup:
    """What a step knows at compile time, besides the model and its own row count."""

    compute: Compute
    control: Control
    vocab_size: int  # The ids that may be sampled. The model may have more logits.
    split: Split = ONE

    @property
    def mask_shape(self) -> tuple[int, int]:
        return self.control.most_drafts + 1, -(-self.vocab_size // 32)

    @property
    def posts(self) -> bool:
        """Whether each step of a burst posts its records to the host's mailbox."""
        return ops.can_post(self.compute.target)

    @property
    def mailbox_shape(self) -> tuple[int, int]:
        """Of the room for one step."""
        return self.control.most_drafts + 1, RECORD_SIZE

    @property
    def for_prefill(self) -> Compute:
        return dataclasses.replace(self.compute, prefill=True)


def decode(setup: Setup, rows: int, models: Models, state: State) -> State:
    """Feeds each row its slot's latest token, samples the next, and advances the slot."""
    batch, settings = next_tokens(setup, rows, state)
    hidden, layers = models.forward(batch, state.layers)
    return sample_next(setup, models.target, state._replace(layers=layers), batch, settings, hidden)


def sample_next(
    setup: Setup, model: Decoder, state: State, batch: Batch, settings: Settings, hidden: jax.Array
) -> State:
    """The rest of `decode`, from the model's output."""
    logits, rows = model.logits(hidden, setup.compute), len(batch.slots)
    allowed = masked(setup, logits[:rows], state.masks[batch.slots, 0], settings)
    tokens = draw(setup, state, batch.slots, settings, allowed)
    tokens = forced(setup, state, batch, settings, tokens[:, None])[:, 0]
    made = records(setup, model, settings, tokens, logits).at[:, -1].set(batch.lengths)
    state = state._replace(
        token_stats=state.token_stats.at[batch.slots, tokens].add(COUNT * made[:, -1]),
        records=overwritten(state.records, made),
    )
    return advance(setup, state, batch, tokens)


def next_tokens(setup: Setup, rows: int, state: State) -> tuple[Batch, Settings]:
    """The latest token of each row's slot. Padding rows and paused slots have a length of 0."""
    layout = setup.control
    slots = layout.view(state.control, "decode")[:rows, 0]
    settings = Settings(layout.view(state.control, "slots")[slots])
    table = layout.view(state.control, "pages")[slots]
    positions = settings[Column.POSITION][:, 0]
    tokens = settings[Column.TOKEN]
    lengths = (slots != layout.padding_slot) * token_masks.open_rows(tokens, tokens, settings)
    offsets = layout.view(state.control, "offsets")[slots, None] if layout.encoded_rows else None
    batch = Batch(tokens, positions, slots, table, setup.compute, lengths, rotary_offsets=offsets)
    return batch, settings


def masked(setup: Setup, logits: jax.Array, masks: jax.Array, settings: Settings) -> jax.Array:
    known = setup.split.below(logits, setup.vocab_size)
    return token_masks.masked(known, setup.split.share(masks, known.shape[1] // 32), settings)


@jax.named_scope("sample")
def draw(
    setup: Setup,
    state: State,
    slots: jax.Array,
    settings: Settings,
    logits: jax.Array,
    drafts: jax.Array | None = None,
    index: jax.Array | int = 0,
    ids: jax.Array | None = None,
) -> jax.Array:
    """Each row's token, once the first `index` of its `drafts` [B, k] have followed its latest.

    `logits` are over the vocabulary, or for a drafter over the candidates `ids` [B, n].
    """
    size, split, target = setup.vocab_size, setup.split, setup.compute.target
    allowed = split.below(logits, size) if ids is None else jnp.where(ids < size, logits, -jnp.inf)
    ahead = jnp.reshape(index, (-1, 1))
    if drafts is not None:
        settings = settings.ahead(ahead)

    def adjusted() -> jax.Array:
        # Rows that adjust nothing all read one slot's, which then stay in the cache.
        own = jnp.where(settings[Column.ADJUSTS][:, 0] > 0, slots, setup.control.padding_slot)
        rows = own if ids is None else (own[:, None], ids)
        token_stats, bias = (x.at[rows].get(mode="clip") for x in (state.token_stats, state.bias))
        if ids is None:
            token_stats, bias = (split.share(x, allowed.shape[1]) for x in (token_stats, bias))
        columns = split.ids(allowed.shape[1]) if ids is None else ids
        for place, draft in enumerate(() if drafts is None else drafts.T[:, :, None]):
            token_stats += COUNT * ((place < ahead) & (draft == columns))
        return adjust(allowed, settings, token_stats, bias)

    if target.has_kernels:  # A GPU adjusts them in the pass that masks them.
        scores = adjusted()
    else:
        scores = lax.cond(settings[Column.ADJUSTS].any(), adjusted, lambda: allowed)
    choice = ops.choose_sample(target)
    if ids is None and split.ranks == 1 and (choice.kernel or choice.native):
        return ops.sample(scores, settings.words, settings.filters, target=target)
    return jnp.minimum(sample(scores, settings, ids, split), size - 1)


@jax.named_scope("sample")
def forced(
    setup: Setup, state: State, anchors: Batch, settings: Settings, tokens: jax.Array
) -> jax.Array:
    """`tokens` [B, n] follow each row's latest. A row with a forced reply gets that instead."""
    positions = anchors.starts[:, None] + 1 + jnp.arange(tokens.shape[1])
    places = setup.control.index("forced", anchors.slots[:, None], positions % FORCED_WINDOW)
    return jnp.where(settings[Column.FORCED] > 0, state.control.at[places].get(mode="clip"), tokens)


@jax.named_scope("sample")
def records(
    setup: Setup, model: Decoder, settings: Settings, tokens: jax.Array, logits: jax.Array
) -> jax.Array:
    """For `tokens` [B], and `logits` [B or more, V]. The last two columns are left at 0."""
    return _records(setup, model, tokens, logits, settings[Column.LOGPROBS][:, 0])


def advance(setup: Setup, state: State, batch: Batch, tokens: jax.Array) -> State:
    """Moves each slot past its committed tokens, to `tokens`. One with none stays."""
    assert batch.lengths is not None
    columns = jnp.array([Column.TOKEN, Column.POSITION])
    tokens = jnp.where(batch.lengths > 0, tokens, batch.tokens[:, 0])
    advanced = jnp.stack([tokens, batch.starts + batch.lengths], axis=1)
    places = setup.control.index("slots", batch.slots[:, None], columns)
    # Unless all that reads `control` has run by then, XLA copies the whole of it.
    made = places, advanced, state.layers, state.token_stats, state.records
    places, advanced, layers, token_stats, records = lax.optimization_barrier(made)
    control = state.control.at[places].set(advanced)
    return state._replace(layers=layers, control=control, token_stats=token_stats, records=records)


def prefill(setup: Setup, rows: int, models: Models, state: State) -> State:
    """Fills one page a row. It samples nothing: a prompt's last token goes through `decode`."""
    hidden, layers = models.forward(pages(setup, rows, state), state.layers)
    return state._replace(layers=layers, hidden=overwritten(state.hidden, hidden))


def pages(setup: Setup, rows: int, state: State) -> Batch:
    work = setup.control.view(state.control, "prefill")[:rows]
    (slots, starts, lengths, snapshots), tokens = work[:, :4].T, work[:, 4:]
    table = setup.control.view(state.control, "pages")[slots]
    batch = Batch(tokens, starts, slots, table, setup.for_prefill, lengths, snapshots)
    if state.encoded is None:
        return batch
    splices = setup.control.view(state.control, "splices")[:rows].reshape(rows, PAGE_SIZE, 4)
    encoded = splices[..., 0].ravel() - 1
    splice = Splice(state.encoded[encoded], encoded >= 0)
    return dataclasses.replace(batch, rotary_offsets=splices[..., 1:], splice=splice)


@jax.named_scope("tower")
def encode(
    setup: Setup, models: Models, encoded: jax.Array, segment: Segment, rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Writes the tower's output to these `rows`, but for those past the end.

    It also returns one value, for the host to wait on.
    """
    assert models.tower is not None
    made = models.tower(segment, setup.for_prefill)
    return encoded.at[rows].set(made.astype(encoded.dtype), mode="drop"), made[0, 0]


def score(
    setup: Setup, model: Decoder, hidden: jax.Array, row: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For one row of the latest prefill: the records of `targets` [PAGE_SIZE], and the logits."""
    hidden = lax.dynamic_slice_in_dim(hidden, row * PAGE_SIZE, PAGE_SIZE)
    logits = model.logits(hidden, setup.for_prefill)
    return _records(setup, model, targets, logits, jnp.full(PAGE_SIZE, 1 + MAX_LOGPROBS)), logits


def pool(hidden: jax.Array, row: jax.Array, weights: jax.Array) -> jax.Array:
    """float32 [hidden]: one row of the latest prefill, summed with `weights` [PAGE_SIZE]."""
    states = lax.dynamic_slice_in_dim(hidden, row * PAGE_SIZE, PAGE_SIZE).astype(jnp.float32)
    # Padding may hold anything, and a product on a GPU's tensor cores would round its inputs.
    return jnp.where(weights[:, None] > 0, weights[:, None] * states, 0).sum(axis=0)


def _records(
    setup: Setup, model: Decoder, tokens: jax.Array, logits: jax.Array, wanted: jax.Array
) -> jax.Array:
    split, target, rows = setup.split, setup.compute.target, len(tokens)
    if split.ranks == 1 and ops.choose_logprobs(target).kernel:
        how: Any = {"most": MAX_LOGPROBS, "candidates": setup.vocab_size, "target": target}
        finite, chosen, top_ids, top = ops.logprobs(logits, tokens, wanted, **how)
        chosen, top = (lax.bitcast_convert_type(x, jnp.int32) for x in (chosen, top))
        logprobs = jnp.column_stack([chosen, top_ids, top])
    else:

        def columns() -> jax.Array:
            real = split.below(logits[:rows], model.config.vocab_size)
            return logprob_columns(real, tokens, setup.vocab_size, split)

        logprobs = lax.cond(wanted.any(), columns, lambda: jnp.zeros((rows, LOGPROB_COLUMNS), int))
        finite = split.exact_add((~jnp.isfinite(logits[:rows]).all(axis=1)).astype(jnp.int32)) == 0
    return jnp.column_stack([tokens, finite, logprobs, jnp.zeros((rows, 2), jnp.int32)])


def overwritten(array: jax.Array, first: jax.Array) -> jax.Array:
    """With its first rows and columns replaced.

    Where those are all, `at[...].set` scatters at no index, which crashes jax 0.11.2 on a mesh.
    """
    return lax.dynamic_update_slice(array, first, (0, 0))


def patch(control: jax.Array, changes: jax.Array) -> jax.Array:
    """`changes` is [2, PATCH_SIZE]: indices, then values. An index past the end changes nothing."""
    return control.at[changes[0]].set(changes[1], mode="drop")


def set_adjustments(
    stats: jax.Array, bias: jax.Array, slot: jax.Array, new_stats: jax.Array, new_bias: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return stats.at[slot].set(new_stats), bias.at[slot].set(new_bias)
