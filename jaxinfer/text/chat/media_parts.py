"""Finds the pictures and clips among a message's parts, in the forms that people send them."""

import binascii
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxinfer.checks import Invalid, named, show

Kind = Literal["image", "video"]
Part = Mapping[str, Any]

KINDS: tuple[Kind, ...] = ("image", "video")
NOUNS: dict[Kind, str] = {"image": "picture", "video": "clip"}
# Why a tool's file is left out when a request is full. It has no count, so later turns repeat it.
NO_ROOM = "a request has room for only the newest pictures and clips"
# Keys with which Qwen's tools size or sample one file. Ignoring them would change the result.
PART_SETTINGS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "sample_fps", "raw_fps", "nframes", "num_frames", "min_frames", "max_frames"),
    *("video_start", "video_end"),
)

_TYPES = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_HEADER = 256
_PIECE = 1 << 20  # Letters of base64 that are decoded at once, since that holds the GIL.


class MediaPart(NamedTuple):
    part: Part
    kind: Kind
    message: int  # Its index.
    at: int  # In that message's content.
    in_result: bool  # Whether the message is a tool's.

    @property
    def place(self) -> str:
        """For errors. An API with its own form of history puts its path in the part's `origin`."""
        return self.part.get("origin") or f"messages[{self.message}].content[{self.at}]"


def kind_of(part: object) -> Kind | None:
    """Qwen's examples leave the type out, and give only the key."""
    if not isinstance(part, Mapping):
        return None
    names = [part["type"]] if part.get("type") else [key for key in part if part[key] is not None]
    return next((_TYPES[name] for name in names if isinstance(name, str) and name in _TYPES), None)


def source_keys(kind: Kind) -> tuple[str, ...]:
    """The keys under which OpenAI's and transformers' parts give a file."""
    return kind, f"{kind}_url", "url", "path", "base64", "file_id"


def named_in(part: Part, kind: Kind) -> tuple[str, Any]:
    """The key under which the part gives bytes, a URL, a path or pixels, and what it gives."""
    given = [key for key in source_keys(kind) if part.get(key) is not None]
    if len(given) != 1:
        held = f"both {given[0]} and {given[1]}" if given else f"no {NOUNS[kind]}"
        raise Invalid(f"holds {held}")
    key, source = given[0], part[given[0]]
    _refuse_settings(part, kind)
    if key == "file_id":
        raise Invalid(f"has a file_id, but no files are stored here; send the {NOUNS[kind]} itself")
    if key == f"{kind}_url" and isinstance(source, Mapping):
        _refuse_settings(source, kind)
        source = source.get("url")
        if source is None:
            raise Invalid(f"has no {key}.url")
    return key, source


def _refuse_settings(holder: Part, kind: Kind) -> None:
    if name := next((name for name in PART_SETTINGS if holder.get(name) is not None), None):
        raise Invalid(
            f"has {name}, which is not supported; "
            f"change the {NOUNS[kind]} itself, or set the option max_image_tokens"
        )


def is_link(source: object) -> bool:
    return isinstance(source, str) and "://" in source[:32] and source[:5].lower() != "file:"


def content_of(part: Part, kind: Kind) -> Any:
    """A file's bytes, or the caller's pixels. It opens no file and fetches no link."""
    key, source = named_in(part, kind)
    if isinstance(source, str) and source[:5].lower() == "data:":
        return _from_base64(source, _data_start(source))
    if isinstance(source, str) and key == "base64":
        return _from_base64(source, 0)
    if is_link(source):
        raise Invalid(f"is a link ({show(source)}), and links are never fetched; send a data URL")
    if isinstance(source, str | os.PathLike):
        raise Invalid(
            f"is {show(source)}, which is not a data URL (data:{kind}/...;base64,...); "
            "a server opens no files"
        )
    return source


def note_for(kind: Kind, fault: Exception) -> str:
    """What the model reads in place of a tool's picture or clip that cannot be used."""
    return f"[{kind} omitted: {'it ' if isinstance(fault, Invalid) else ''}{fault}]"


def media_in(messages: object) -> Iterator[MediaPart]:
    """Whatever is malformed is passed over, and left for `check_messages` to refuse."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        return
    for index, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, Mapping) else None
        for at, part in enumerate(parts if isinstance(parts, list | tuple) else ()):
            if kind := kind_of(part):
                yield MediaPart(part, kind, index, at, message.get("role") == "tool")


def map_media(messages: Any, change: Callable[[MediaPart], object]) -> Any:
    """The messages, with what `change` makes of each picture and clip. It may raise `Invalid`."""
    changed: dict[int, dict[str, Any]] = {}
    for one in media_in(messages):
        if one.message not in changed:
            message = messages[one.message]
            changed[one.message] = {**message, "content": list(message["content"])}
        changed[one.message]["content"][one.at] = named(one.place, change, one)
    return [changed.get(index, m) for index, m in enumerate(messages)] if changed else messages


def _from_base64(text: str, start: int) -> bytes:
    """Takes either alphabet, with or without line breaks and padding."""
    decoded, left = io.BytesIO(), b""
    try:
        for at in range(start, len(text), _PIECE):
            letters = left + text[at : at + _PIECE].encode("ascii").translate(_URL_SAFE, b" \t\r\n")
            whole = len(letters) - len(letters) % 4
            decoded.write(binascii.a2b_base64(letters[:whole], strict_mode=True))
            left = letters[whole:]
        decoded.write(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    except ValueError:
        raise Invalid("is not valid base64") from None
    return decoded.getvalue()


def _data_start(url: str) -> int:
    """The media type is not read: clients often give the wrong one, and the content shows it."""
    comma = url.find(",", 0, _LONGEST_HEADER)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise Invalid(f"is a data URL that is not in base64: {show(url[:_LONGEST_HEADER])}")
    return comma + 1
