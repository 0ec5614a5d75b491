"""The pictures and clips that a request names by their paths, relative to the input file."""

import base64
import contextlib
import copy
import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from jaxinfer.media.files import read_file
from jaxinfer.service.prepare.local_files import path_in
from jaxinfer.text.chat.media_parts import NO_ROOM, NOUNS, Kind, kind_of, named_in, note_for

Body = dict[str, Any]


class _Named(NamedTuple):
    part: dict[str, Any]
    kind: Kind
    in_result: bool  # Whether a tool gave it.
    path: Path


def media_parts(body: Body) -> Iterator[tuple[dict[str, Any], Kind, bool]]:
    """Those of a chat's messages or a response's input, each with whether a tool gave it."""
    for item in (*_objects(body, "messages"), *_objects(body, "input")):
        for key in ("content", "output"):
            in_result = key == "output" or item.get("role") == "tool"
            for part in _objects(item, key):
                if kind := kind_of(part):
                    yield part, kind, in_result


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


def _objects(holder: Body, key: str) -> list[dict[str, Any]]:
    items = holder.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


class NamedFiles:
    """One request's. Each digest is of the bytes that the model was given, if it was."""

    def __init__(self, body: Body, folder: Path) -> None:
        self._folder = folder
        self._paths = [(one.path, one.kind) for one in self._named(body)]
        self._digests: dict[Path, str] = {}

    def size(self) -> int:
        return sum(_size(path) for path, _ in self._paths)

    def digests(self) -> list[str]:
        """Leaves out a file that cannot be read, so its request counts as changed once it can."""
        for path, kind in self._paths:
            if path not in self._digests:
                with contextlib.suppress(RequestError):
                    self._read(path, kind)
        return [self._digests[path] for path, _ in self._paths if self._digests[path]]

    def inlined(self, body: Body, kinds: Collection[Kind]) -> Body:
        """A copy with data URLs in place of paths, for the `kinds` that the model takes."""
        if not self._paths:
            return body
        body = copy.deepcopy(body)
        named = [one for one in self._named(body) if one.kind in kinds]
        required = [one for one in named if not one.in_result]
        total = sum(_size(one.path) for one in required)
        limits.check_bytes("request", total, limits.MAX_TOTAL_BYTES)
        for one in required:
            _inline(one, self._read(one.path, one.kind))
        # As in the service, the newest of the tools' files get the room that is left.
        for one in reversed([one for one in named if one.in_result]):
            try:
                data = self._read(one.path, one.kind)
                if (total := total + len(data)) > limits.MAX_TOTAL_BYTES:
                    raise RequestError(NO_ROOM)
                _inline(one, data)
            except RequestError as fault:
                one.part.clear()
                one.part.update(type="text", text=note_for(one.kind, fault))
        return body

    def _named(self, body: Body) -> Iterator[_Named]:
        for part, kind, in_result in media_parts(body):
            if (path := path_in(part, kind, self._folder)) is not None:
                yield _Named(part, kind, in_result, path)

    def _read(self, path: Path, kind: Kind) -> bytes:
        self._digests[path] = ""
        data = read_file(path, NOUNS[kind])
        self._digests[path] = hashlib.sha256(data).hexdigest()
        return data


def _inline(one: _Named, data: bytes) -> None:
    url, part = f"data:;base64,{base64.b64encode(data).decode()}", one.part
    key, _ = named_in(part, one.kind)
    part[key] = part[key] | {"url": url} if isinstance(part[key], dict) else url
