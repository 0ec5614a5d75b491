"""Opens a checkpoint's files so that every failure is one line naming the file."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import Any

from jaxinfer.errors import CheckpointError
from jaxinfer.files import parse_object

_LFS_POINTER = b"version https://git-lfs"

# Headers are read through one of these, so that the hub can stand in for a file that is not here.
Opener = Callable[[Path], AbstractContextManager[BufferedReader]]


class Absent(CheckpointError):
    """A file is not at hand, which is different from being damaged."""


class Unavailable(Absent):
    """The hub is out of reach or withholds the repository, so nothing is known of the file."""


class Unusable(Absent):
    """Something else lies in the file's place, so serving would be refused."""


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            refuse_pointer(file, path)
            yield file
    except FileNotFoundError:
        raise Absent(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from None


def refuse_pointer(file: BufferedReader, path: Path) -> None:
    if file.peek().startswith(_LFS_POINTER):
        raise Unusable(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def size_of(file: BufferedReader) -> int:
    """Leaves the file at its start."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def stays_inside(name: str) -> bool:
    """Whether a name that is joined to a folder names something in that folder."""
    path = PurePosixPath(name)
    return name.isprintable() and not path.is_absolute() and ".." not in path.parts


def read_json(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        return parse_object(file.read(), path)


def read_optional_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A broken link is still an error."""
    return read_json(path) if os.path.lexists(path) else {}
