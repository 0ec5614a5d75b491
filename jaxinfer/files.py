"""Reads and writes small files, such as those beside a model's weights."""

import json
import os
import uuid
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
    return {} if text is None else parse_object(text, path)


def parse_object(text: str | bytes, path: Path) -> dict[str, Any]:
    """The JSON object that was read from `path`. Bytes may begin with a byte-order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return value


def write_atomically(path: Path, data: bytes) -> None:
    """The file appears whole or not at all, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:7]}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
