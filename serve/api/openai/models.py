"""/v1/models: one model, under each of its names."""

from datetime import UTC, datetime
from typing import Any

from serve.api.door import Door


def listing(door: Door, *, anthropic: bool) -> dict[str, Any]:
    cards = [card(door, name, anthropic=anthropic) for name in door.names]
    if anthropic:
        first, last = door.names[0], door.names[-1]
        return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
    return {"object": "list", "data": cards}


def card(door: Door, name: str, *, anthropic: bool) -> dict[str, Any]:
    context = door.service.info()["max_context"]
    if anthropic:
        return {
            "type": "model",
            "id": door.served(name),
            "display_name": name,
            "lifecycle": "active",
            "created_at": datetime.fromtimestamp(door.started, UTC).isoformat(),
            "max_input_tokens": context,
            "max_tokens": context,
        }
    return {
        "object": "model",
        "id": door.served(name),
        "created": door.started,
        "owned_by": "jaxinfer",
        "root": door.names[0],
        "max_model_len": context,
    }
