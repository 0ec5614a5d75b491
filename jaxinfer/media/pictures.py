"""Opens a picture by its header, and decodes it when its pixels are needed."""

import contextlib
import hashlib
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from PIL import ExifTags, Image, UnidentifiedImageError

from jaxinfer.checks import one_line
from jaxinfer.errors import RequestError
from jaxinfer.media import limits, png
from jaxinfer.media.pixels import from_array, to_rgb

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's JPEG reader also opens phones' MPO files.
# What makes a picture upright, for each EXIF orientation. The last four swap its sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each scan of a JPEG is a pass over all its pixels, and can be ten bytes long. Encoders write 10.
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MAX_SCANS = 100
_MAX_READS = 100_000  # The largest PNG, in libpng's chunks of 8 KiB, takes about 12,000.


@dataclass(frozen=True)
class Picture:
    kind: ClassVar[str] = "picture"

    source: bytes | Image.Image = field(compare=False, repr=False)  # A file, or RGB pixels.
    width: int  # When upright.
    height: int
    orientation: int  # As in EXIF.
    digest: bytes = field(repr=False)

    @property
    def nbytes(self) -> int:
        return len(self.source) if isinstance(self.source, bytes) else 3 * self.width * self.height

    def check(self) -> None:
        """Raises RequestError if `decode` would."""
        if isinstance(self.source, bytes):
            with _refusing_damage():
                image = _open(png.without_metadata(self.source))
                image.draft(None, (1, 1))  # A JPEG is still read to its end, but at 1/8 scale.
                image.load()
                to_rgb(image)

    def decode(self) -> Image.Image:
        """Upright RGB, which the caller must not change. An animation gives its first frame."""
        image = self.source
        if isinstance(image, bytes):
            with _refusing_damage():
                image = to_rgb(_load(png.without_metadata(image)))
        return image.transpose(_TURNS[self.orientation]) if self.orientation in _TURNS else image


def open_picture(source: object) -> Picture:
    """Takes a file's bytes, a Pillow image or an array. Later changes to them have no effect."""
    if isinstance(source, Picture):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(source)
    if isinstance(source, Image.Image):
        return _from_image(source)
    if hasattr(source, "__array__") and hasattr(source, "shape"):
        return _from_image(from_array(source))
    raise RequestError(
        f"a picture must be a file's bytes, a Pillow image or an array, not {type(source).__name__}"
    )


def _from_file(source: bytes | bytearray | memoryview) -> Picture:
    limits.check_bytes("picture", memoryview(source).nbytes, limits.MAX_PICTURE_BYTES)
    data = bytes(source)
    with _refusing_damage():
        try:
            image = _open(data)  # Its metadata may give the orientation.
        except ValueError:
            image = _open(png.without_metadata(data))
    limits.check_size("picture", *image.size, limits.MAX_PICTURE_PIXELS)
    if exif := png.exif(data):
        image.info["exif"] = exif
    if image.format in ("JPEG", "MPO") and any(
        itertools.islice(_SCAN.finditer(data), _MAX_SCANS, None)
    ):
        raise RequestError(f"the picture is a JPEG of more than {_MAX_SCANS} scans, the limit")
    return _picture(data, image.size, _orientation(image), hashlib.sha256(data).digest())


def _from_image(image: Image.Image) -> Picture:
    limits.check_size("picture", *image.size, limits.MAX_PICTURE_PIXELS)
    with _refusing_damage():
        image.load()
        pixels = to_rgb(image)
    orientation = _orientation(image)
    # No file that opens begins with these words, so no file has the same digest.
    digest = hashlib.sha256(f"pixels {pixels.size} {orientation} ".encode())
    digest.update(pixels.tobytes())
    own = pixels.copy() if pixels is image else pixels
    return _picture(own, own.size, orientation, digest.digest())


def _picture(
    source: bytes | Image.Image, size: tuple[int, int], orientation: int, digest: bytes
) -> Picture:
    width, height = size[::-1] if orientation >= 5 else size
    return Picture(source, width, height, orientation, digest)


class _File(io.BytesIO):
    """Pillow walks a file's parts in Python, so millions of empty ones would stall every thread."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > _MAX_READS:
            raise RequestError("the picture is damaged: it is cut into too many small parts")
        return super().read(size)


def _open(data: bytes) -> Image.Image:
    return Image.open(_File(data), formats=_FORMATS)


def _load(data: bytes) -> Image.Image:
    if data.startswith(png.SIGNATURE):
        return png.load(lambda: _open(data))
    image = _open(data)
    image.load()
    return image


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise RequestError(
            "the picture is not a PNG, JPEG, WebP or GIF file, or its header is damaged"
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        most = limits.MAX_PICTURE_PIXELS / 1e6
        raise RequestError(f"the picture is too large; the limit is {most:g} megapixels") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        fault = one_line(error, 100) or "a part is missing"
        raise RequestError(f"the picture is damaged: {fault}") from None


def _orientation(image: Image.Image) -> int:
    try:
        # A PNG's own method would decode its pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a picture whose EXIF is damaged as it is stored.
        return 1
    return int(value) if value in _TURNS else 1
