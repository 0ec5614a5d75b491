"""Reads the small optional files that sit beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from jaxinfer.checks import one_line
from jaxinfer.errors import CheckpointError


def read_text(path: Path) -> str | None:
    """The text without byte-order mark or carriage returns, or None if there is no such file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        if path.is_symlink():
            raise CheckpointError(f"{path} is a broken link") from None
        return None
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {path}: {one_line(error)}") from None


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    text = read_text(path)
    if text is None:
        return {}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return value
