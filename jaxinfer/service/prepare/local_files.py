"""Reads the files that a local caller's messages name, since the service itself opens none."""

import os
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.media.files import path_of, read_file
from jaxinfer.text.chat.media_parts import (
    NOUNS,
    Kind,
    MediaPart,
    Part,
    is_link,
    map_media,
    named_in,
    note_for,
)


def path_in(part: Part, kind: Kind, folder: Path = Path()) -> Path | None:
    """The file that a part names, if any. What else is wrong with it is for the service to say."""
    try:
        key, source = named_in(part, kind)
        if key == "base64" or not isinstance(source, str | os.PathLike) or is_link(source):
            return None
        return None if str(source)[:5].lower() == "data:" else path_of(source, folder)
    except ValueError:
        return None


def with_files(messages: Any, kinds: tuple[Kind, ...]) -> Any:
    """With a file's bytes in place of its path. Only `kinds`, which the model takes, are read."""

    def read(one: MediaPart) -> Part:
        if one.kind not in kinds or (path := path_in(one.part, one.kind)) is None:
            return one.part
        try:
            return {"type": one.kind, one.kind: read_file(path, NOUNS[one.kind])}
        except RequestError as error:
            if one.in_result:
                return {"type": "text", "text": note_for(one.kind, error)}
            raise RequestError(f"{one.place}: {error}") from None

    return map_media(messages, read)
