"""Opens a checkpoint's files so that every failure is one line naming the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from jaxinfer.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`"
                )
            yield file
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None


def read_json(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        data = file.read()
    try:
        value = json.loads(data)  # Given bytes, json skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
