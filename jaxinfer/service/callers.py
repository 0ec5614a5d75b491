"""What keeps callers apart: their own cached prompts, and their own share of each queue."""

import hashlib
import json
from collections.abc import Iterable

from jaxinfer.engine.fair_queue import Caller


def prefix_salt(caller: Caller, cache_salt: str | None) -> bytes:
    """JSON keeps the two parts distinct, so no `cache_salt` can imitate another key's salt."""
    return hashlib.sha256(json.dumps([caller.key, cache_salt]).encode()).digest()


def has_room(caller: Caller, wanted: int, held: Iterable[tuple[Caller, int]], room: int) -> bool:
    """Whether a caller may add `wanted` to a queue of size `room`, given what each one holds.

    What it holds itself counts in full, so a lone caller can have exactly `room`. What other
    addresses hold under its key counts two thirds, and what other keys hold counts half. So
    whoever has filled the queue has left space for a newcomer, nothing that was accepted has to be
    dropped, and the total never passes twice `room`.
    """
    sixths = sum(
        amount * (6 if holder == caller else 4 if holder.key == caller.key else 3)
        for holder, amount in held
    )
    return sixths // 6 + wanted <= room
