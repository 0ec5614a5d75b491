"""Opens a clip by its headers, and decodes it one frame at a time."""

import contextlib
import errno
import hashlib
import io
import itertools
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np
from PIL import Image

from jaxinfer.checks import one_line
from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from jaxinfer.media.containers import screened

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4",
}
_THREADS = 4
_THREADED_PIXELS = 320 * 240  # A smaller frame is decoded sooner than it is handed to a thread.
_MAX_TRACKS = 64
_EVEN_FPS = 30.0  # The rate at which a file is read if its own varies.
# What makes a frame upright, by the signs in the top left of its display matrix.
_TURNS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class SlowClipError(RequestError):
    """Unlike a clip's other faults, this may pass: the machine may only have been busy."""


@dataclass(frozen=True)
class Clip:
    """It has a constant rate: frame i is whatever a player shows at i / fps seconds."""

    kind: ClassVar[str] = "clip"

    source: bytes = field(compare=False, repr=False)
    demuxer: str
    width: int  # Of the first frame, when upright.
    height: int
    fps: float
    turn: Image.Transpose | None
    stamps: np.ndarray = field(compare=False, repr=False)  # Each frame's timestamp in the file.
    stored_frames: int  # In the file. It differs from `frames` if the file's rate varies.
    digest: bytes = field(repr=False)

    @property
    def nbytes(self) -> int:
        return len(self.source)

    @property
    def frames(self) -> int:
        return len(self.stamps)

    @property
    def seconds(self) -> float:
        return self.frames / self.fps

    def check(self) -> None:
        """Raises RequestError if `decode` would, or would take too long."""
        with _video(self.source, self.demuxer) as stream:
            frames = _frames(stream, self.stored_frames, limits.MAX_DECODING_SECONDS)
            for _, alike in itertools.groupby(frames, _colours):
                next(alike).to_rgb()  # FFmpeg decodes some colours that it cannot convert.

    def decode(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        """Upright RGB frames, for indices in rising order. Their size can change midway."""
        with _video(self.source, self.demuxer) as stream:
            frames = _frames(stream, self.stored_frames)
            frame = next(frames)
            for stamp in self.stamps[list(indices)]:
                while (frame.pts is None or frame.pts < stamp) and (later := next(frames, None)):
                    frame = later
                image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                yield image if self.turn is None else image.transpose(self.turn)


def open_clip(source: object) -> Clip:
    """Takes a file's bytes. It decodes only the first frame, which tells the rotation."""
    if isinstance(source, Clip):
        return source
    if not isinstance(source, bytes | bytearray | memoryview):
        raise RequestError(f"a clip must be a file's bytes, not {type(source).__name__}")
    limits.check_bytes("clip", memoryview(source).nbytes, limits.MAX_CLIP_BYTES)
    demuxer, data = screened(bytes(source))
    with _video(data, demuxer) as stream:
        stamps, fps, stored = _timeline(stream)
    with _video(data, demuxer) as stream:
        stream.codec_context.thread_count = 1  # Each thread would decode a frame ahead.
        first = next(_frames(stream, stored, limits.MAX_DECODING_SECONDS))
        signs = _display_signs(first)
    width, height = (first.width, first.height) if signs[0] else (first.height, first.width)
    digest = hashlib.sha256(source).digest()
    return Clip(data, demuxer, width, height, fps, _TURNS.get(signs), stamps, stored, digest)


@contextlib.contextmanager
def _video(data: bytes, demuxer: str) -> Iterator["VideoStream"]:
    try:
        import av
    except ImportError:
        raise RequestError("clips need PyAV: install jaxinfer[video]") from None
    # Otherwise, opening would decode a little of every track, whatever its codec and size.
    options = {"codec_whitelist": "none", "max_streams": str(_MAX_TRACKS)}
    try:
        with av.open(io.BytesIO(data), "r", demuxer, options, metadata_errors="replace") as file:
            stream = file.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise RequestError("the clip has no video track")
            for other in file.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
            _prepare_decoder(stream)
            yield stream
    except av.FFmpegError as error:
        # This is all that FFmpeg says of a frame past `max_pixels`.
        large = f", or has a frame of over {limits.MAX_FRAME_PIXELS / 1e6:.3g} megapixels"
        fault = large if error.errno == errno.EINVAL else f": {one_line(error.strerror, 100)}"
        raise RequestError(f"the clip is damaged{fault}") from None


def _prepare_decoder(stream: "VideoStream") -> None:
    decoder = stream.codec_context
    if decoder is None or decoder.name not in _CODECS:
        name, known = decoder.name if decoder else "unknown", ", ".join(_CODECS.values())
        raise RequestError(f"the clip's codec is {name}; it must be one of {known}")
    if decoder.width and decoder.height:
        _check_frames(decoder.width, decoder.height, 1)
    decoder.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS * 9 // 8)}  # It counts padding.
    small = decoder.width * decoder.height < _THREADED_PIXELS
    decoder.thread_type, decoder.thread_count = "AUTO", 1 if small else _THREADS


def _packets(stream: "VideoStream") -> Iterator["Packet"]:
    file, nbytes = cast("InputContainer", stream.container), 0
    for count, packet in enumerate(file.demux(stream)):
        nbytes += packet.size
        if count > limits.MAX_CLIP_FRAMES:  # The last packet is empty.
            raise RequestError(f"the clip has over {limits.MAX_CLIP_FRAMES:,} frames, the limit")
        if packet.is_corrupt:
            raise RequestError("the clip is damaged: a frame is cut short")
        limits.check_bytes("clip", nbytes, limits.MAX_CLIP_BYTES)  # An MP4 can repeat its bytes.
        yield packet


def _timeline(stream: "VideoStream") -> tuple[np.ndarray, float, int]:
    """A clip's `stamps`, `fps` and `stored_frames`, from its packets: WebM states no count."""
    found = [packet.pts for packet in _packets(stream) if packet.size and not packet.is_discard]
    if not found:
        raise RequestError("the clip has no frames")
    if None in found or not stream.time_base or len(set(found)) == 1 < len(found):
        raise RequestError("the clip's frames have no timestamps")
    stamps, tick = np.unique(np.array(found)), float(stream.time_base)
    times = (stamps.astype(float) - stamps[0]) * tick
    steps, span, fps = len(times) - 1, float(times[-1]), float(stream.average_rate or 1)
    if span > limits.MAX_CLIP_SECONDS:
        raise RequestError(
            f"the clip lasts {span:,.0f} seconds; the limit is {limits.MAX_CLIP_SECONDS:,}"
        )
    # The stated rate is the more exact where it is true, since timestamps are rounded.
    if abs(steps / fps - span) > min(tick, 0.001):
        fps = steps / span
    if np.abs(times - np.arange(len(times)) / fps).max() <= min(0.5 / fps, 0.02):
        return stamps, fps, len(stamps)
    # The rate varies. Each frame is repeated for as long as a player would show it.
    starts = np.rint(times * _EVEN_FPS)
    shown = np.searchsorted(starts, np.arange(starts[-1] + 1), side="right") - 1
    return stamps[shown], _EVEN_FPS, len(stamps)


def _frames(stream: "VideoStream", count: int, seconds: float = np.inf) -> Iterator["VideoFrame"]:
    """Yields at least one frame. `count` is how many the clip should have."""
    deadline, decoded = time.monotonic() + seconds, 0
    for packet in _packets(stream):
        for frame in stream.decode(packet):
            decoded += 1
            _check_frames(frame.width, frame.height, max(count, decoded))
            if frame.is_corrupt:
                raise RequestError("the clip is damaged: a frame cannot be decoded")
            yield frame
        if time.monotonic() > deadline:
            raise SlowClipError(f"the clip takes over {seconds:g} seconds to decode, the limit")
    if not decoded:
        raise RequestError("the clip is damaged: no frame can be decoded")


def _check_frames(width: int, height: int, count: int) -> None:
    limits.check_size("clip", width, height, limits.MAX_FRAME_PIXELS)
    if count * width * height > limits.MAX_CLIP_PIXELS:
        raise RequestError(
            f"the clip has {count:,} frames of {width}x{height} pixels; "
            f"the limit is {limits.MAX_CLIP_PIXELS / 1e9:g} gigapixels in all"
        )


def _colours(frame: "VideoFrame") -> tuple[object, ...]:
    return frame.format.name, frame.colorspace, frame.color_primaries, frame.color_trc


def _display_signs(frame: "VideoFrame") -> tuple[int, int, int, int]:
    """The top left of the frame's display matrix, rounded to a right angle."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(a) >= abs(b):
        return -1 if a < 0 else 1, 0, 0, -1 if d < 0 else 1
    return 0, -1 if b < 0 else 1, -1 if c < 0 else 1, 0
