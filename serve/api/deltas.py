"""Joins deltas into whole choices, or into whole blocks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxinfer.outputs import Delta, ToolCall
from serve.api.conversation import Piece, pieces


def blocks(deltas: Iterable[Delta]) -> Iterator[Piece]:
    """One choice's reasoning, texts and calls, each whole, in the order that they were written."""
    in_order = (piece for delta in deltas for piece in pieces(delta))
    for kind, run in itertools.groupby(in_order, key=lambda piece: piece[0]):
        parts: list[Any] = [part for _, part in run]
        if kind == "call":
            yield from (("call", call) for call in _join_calls(parts))
        else:
            yield kind, "".join(parts)


def join(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, in order."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [_join(by_choice[index]) for index in sorted(by_choice)]


def _join(parts: Sequence[Delta]) -> Delta:
    scored = any(part.logprobs is not None for part in parts)
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[entry for part in parts for entry in part.logprobs or ()] if scored else None,
        prompt_logprobs=parts[0].prompt_logprobs,
        tool_calls=_join_calls(call for part in parts for call in part.tool_calls),
    )


def _join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return [
        replace(call[0], arguments="".join(part.arguments for part in call))
        for call in calls.values()
    ]
