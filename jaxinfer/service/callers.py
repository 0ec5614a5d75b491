"""Who sent a request, which decides whose cached prompts it may reuse."""

import hashlib
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    """`Caller()` stands for the Python API and the command line.

    Attributes:
        key: Identifies the API key that was presented. Each key has a prefix cache of its own.
        address: The peer's host, without a port.
    """

    key: str | None = None
    address: str | None = None


def prefix_salt(caller: Caller, cache_salt: str | None) -> bytes:
    """JSON keeps the two parts distinct, so no `cache_salt` can imitate another key's salt."""
    return hashlib.sha256(json.dumps([caller.key, cache_salt]).encode()).digest()
