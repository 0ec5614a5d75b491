"""Reads the parts of a PNG file that Pillow misreads, refuses or finds only by decoding."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_MAX_CHUNKS = 100_000  # Pillow is stopped sooner in a file that has more.
_METADATA = (b"iCCP", b"zTXt", b"iTXt")
_GREY_TOPS = {"L;2": 3, "L;4": 15}  # The largest value in each of these raw modes.


def exif(data: bytes) -> bytes | None:
    """Some writers put this chunk after the pixels, where Pillow finds it only by decoding."""
    return next(
        (data[at + 8 : end - 4] for name, at, end in _chunks(data) if name == b"eXIf"), None
    )


def without_metadata(data: bytes) -> bytes:
    """Pillow refuses a profile or a text that expands past 1 MiB. The pixels need neither."""
    kept, start = [], 0
    for name, at, end in _chunks(data):
        if name in _METADATA and end <= len(data):
            kept.append(data[start:at])
            start = end
    return b"".join([*kept, data[start:]]) if kept else data


def load(open_file: Callable[[], Any]) -> Image.Image:
    """Decodes a PNG. Pillow scales its pixels to 8 bits, but not its transparent colour."""
    image = open_file()
    raw_mode, key = image.tile[0][3], image.info.get("transparency")
    image.load()
    if key is not None and (top := _GREY_TOPS.get(raw_mode)):
        image.info["transparency"] = (key & top) * (255 // top)
    elif key is not None and raw_mode == "RGB;16B":
        clear = (np.asarray(image) == np.uint8(np.array(key) >> 8)).all(axis=2)
        low = open_file()  # Read in the other byte order, it gives each value's low byte.
        low.tile = [low.tile[0]._replace(args="RGB;16L")]
        clear &= (np.asarray(low) == np.uint8(np.array(key) & 255)).all(axis=2)
        del image.info["transparency"]
        image.paste("white", mask=Image.fromarray(clear))
    return image


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, start and end. A file of another format has none."""
    at = len(SIGNATURE)
    for _ in range(_MAX_CHUNKS if data.startswith(SIGNATURE) else 0):
        if at + 8 > len(data):
            break
        size, name = struct.unpack_from(">I4s", data, at)
        yield name, at, at + size + 12
        at += size + 12
