"""How large pictures and clips may be, each and in one request."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxinfer.errors import RequestError

if TYPE_CHECKING:
    from jaxinfer.media.clips import Clip
    from jaxinfer.media.pictures import Picture

MAX_SIDE = 32_768  # Of a picture or a frame. Screenshots of whole pages are this tall.

MAX_PICTURE_BYTES = 32 << 20
MAX_PICTURE_PIXELS = 52_000_000  # A phone's largest usual photo is 8192x6144.

MAX_CLIP_BYTES = 128 << 20
MAX_CLIP_SECONDS = 3_600
MAX_CLIP_FRAMES = 216_000  # An hour at 60 frames a second.
MAX_FRAME_PIXELS = 4_096**2
MAX_CLIP_PIXELS = 100_000_000_000  # Of all its frames together: an hour of 720p at 30 a second.
MAX_DECODING_SECONDS = 120  # For a clip whose headers hide how much work it is.

# In one request. An agent sends all its screenshots again on every turn.
MAX_PICTURES = 1_000
MAX_CLIPS = 8
MAX_TOTAL_PIXELS = 4_000_000_000  # Of its pictures.
MAX_TOTAL_BYTES = 1 << 30  # Of its files. Pixels that a Python caller passes do not count.


def check_bytes(kind: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"the {kind} has {count:,} bytes; the limit is {most >> 20} MiB")


def check_size(kind: str, width: int, height: int, most: int) -> None:
    size = f"the {kind} is {width}x{height} pixels"
    if min(width, height) < 1:
        raise RequestError(f"{size}, so it is empty")
    if max(width, height) > MAX_SIDE:
        raise RequestError(f"{size}; the limit is {MAX_SIDE:,} a side")
    if width * height > most:
        raise RequestError(f"{size}; the limit is {most / 1e6:.3g} megapixels")


class Totals(NamedTuple):
    """Of a request's pictures and clips."""

    pictures: int = 0
    clips: int = 0
    pixels: int = 0
    nbytes: int = 0

    def plus(self, item: "Picture | Clip") -> "Totals":
        is_picture = item.kind == "picture"
        return Totals(
            self.pictures + is_picture,
            self.clips + (not is_picture),
            self.pixels + (item.width * item.height if is_picture else 0),
            self.nbytes + (item.nbytes if isinstance(item.source, bytes) else 0),
        )

    def check(self) -> None:
        _check("pictures", self.pictures, MAX_PICTURES)
        _check("clips", self.clips, MAX_CLIPS)
        _check("pixels of pictures", self.pixels, MAX_TOTAL_PIXELS)
        _check("bytes of pictures and clips", self.nbytes, MAX_TOTAL_BYTES)


def check_totals(items: Iterable["Picture | Clip"]) -> Totals:
    """Refuses a request whose pictures and clips are too much together."""
    totals = functools.reduce(Totals.plus, items, Totals())
    totals.check()
    return totals


def _check(name: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"the request has {count:,} {name}; the limit is {most:,}")
