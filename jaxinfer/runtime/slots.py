"""Translates between the engine's objects and the integers that the device keeps."""

from collections.abc import Sequence

import numpy as np

from jaxinfer.engine.constraint import Free, Masks
from jaxinfer.engine.runner import MAX_LOGPROBS, PAGE_SIZE, PrefillRow, Round, Sampling, Token
from jaxinfer.steps.state import COUNT, IN_PROMPT, NO_PAUSE, STOPS, Column


def needs_adjustments(sampling: Sampling) -> bool:
    return bool(
        sampling.repetition_penalty != 1
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.logit_bias
        or sampling.min_tokens
    )


def slot_entries(sampling: Sampling, prompt: Sequence[int], generated: Sequence[int]) -> list[int]:
    """A row of the slot table, for a sequence about to be fed its last token."""
    entries = np.zeros(len(Column), np.int32)
    words, floats = entries.view(np.uint32), entries.view(np.float32)
    samples = sampling.temperature > 0  # Filters cannot change an argmax, so it skips them.
    entries[Column.TOKEN] = (generated or prompt)[-1]
    entries[Column.POSITION] = len(prompt) + len(generated) - 1
    words[Column.SEED_HIGH], words[Column.SEED_LOW] = divmod(sampling.seed, 2**32)
    entries[Column.CHOICE] = sampling.choice
    entries[Column.TOP_K] = min(sampling.top_k, 2**31 - 1) if samples else 0
    entries[Column.FIRST_STOP] = min(len(prompt) + sampling.min_tokens, 2**31 - 1)
    entries[Column.ADJUSTS] = needs_adjustments(sampling)
    entries[Column.LOGPROBS] = 0 if sampling.logprobs is None else 1 + sampling.logprobs
    entries[Column.PAUSE_TOKEN] = entries[Column.PAUSE_POSITION] = NO_PAUSE
    floats[Column.TEMPERATURE] = sampling.temperature
    floats[Column.TOP_P] = sampling.top_p if samples else 1
    floats[Column.MIN_P] = sampling.min_p
    floats[Column.REPETITION] = sampling.repetition_penalty
    floats[Column.PRESENCE] = sampling.presence_penalty
    floats[Column.FREQUENCY] = sampling.frequency_penalty
    return entries.tolist()


def constraint_entries(answer: Masks | Free, prompt_length: int) -> list[int]:
    """The slot table's entries from Column.MASKS on."""
    if isinstance(answer, Masks):
        return [len(answer.rows), NO_PAUSE, NO_PAUSE]
    position = NO_PAUSE if answer.length is None else prompt_length + answer.length - 1
    return [0, NO_PAUSE if answer.token is None else answer.token, min(position, NO_PAUSE)]


def splice_entries(row: PrefillRow) -> list[int]:
    entries = np.zeros((PAGE_SIZE, 4), np.int32)
    entries[: len(row.encoded), 0] = np.add(row.encoded, 1)
    entries[: len(row.offsets), 1:] = np.reshape(row.offsets, (-1, 3))
    return entries.ravel().tolist()


def padding_entries() -> list[int]:
    """Settings that ask the sampler for no work."""
    return slot_entries(Sampling(), [0], [])


def adjustments(
    sampling: Sampling, prompt: Sequence[int], generated: Sequence[int], vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """A slot's rows of `token_stats` and `bias`."""
    token_stats = np.bincount(np.asarray(generated, np.int64), minlength=vocab_size) * COUNT
    token_stats[list(prompt)] |= IN_PROMPT
    token_stats[[token for token in sampling.stop_token_ids if token < vocab_size]] |= STOPS
    bias = np.zeros(vocab_size, np.float32)
    bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
    return token_stats.astype(np.int32), bias


def read_tokens(records: np.ndarray, tops: Sequence[int | None]) -> list[Token]:
    """The first records as tokens, each with as many alternatives as `tops` asks."""
    tokens, floats = [], records.view(np.float32)
    for row, ((token, finite), top) in enumerate(zip(records[:, :2].tolist(), tops, strict=False)):
        if top is None:
            tokens.append(Token(token, finite=bool(finite)))
            continue
        ids, logprobs = records[row, 3:][:top], floats[row, 3 + MAX_LOGPROBS :][:top]
        alternatives = tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))
        tokens.append(Token(token, float(floats[row, 2]), alternatives, bool(finite)))
    return tokens


def read_steps(records: np.ndarray, tops: Sequence[int | None]) -> list[list[Token]]:
    """A plain step's token for each of `tops`, or none where a pause point stopped it."""
    tokens, gained = read_tokens(records, tops), records[:, -1].tolist()
    return [[token] * count for token, count in zip(tokens, gained, strict=False)]


def read_rounds(records: np.ndarray, width: int, tops: Sequence[int | None]) -> list[Round]:
    """One round for each of `tops`, from `width` records each."""
    counts = records[::width, -2:].tolist()
    return [
        Round(read_tokens(records[index * width :][:gained], [top] * width), offered)
        for index, ((offered, gained), top) in enumerate(zip(counts, tops, strict=False))
    ]
