"""Small files that claim or hold far too much are refused quickly, and in little memory."""

import os
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from jaxinfer.media.clips import open_clip
from jaxinfer.media.pictures import open_picture
from tests.support.media_files import (
    box,
    clip_file,
    noise,
    numbered_frames,
    picture_file,
    png_chunk,
    spliced_clip,
    with_boxes,
)

ROOT = Path(__file__).parents[3]
PLAIN_ALLOCATOR = os.environ | {"GLIBC_TUNABLES": ""}  # CI pads the heap.
# FFmpeg and libwebp call a failed allocation damage, so the memory in use is reported too.
UNDER_A_CAP = """
import resource, sys, time
from pathlib import Path
from jaxinfer.errors import RequestError
from jaxinfer.media.clips import open_clip
from jaxinfer.media.pictures import open_picture
from jaxinfer.media.processors import processor_for
from tests.support.processors import SETTINGS

processor = processor_for(*SETTINGS["radio"], 16 if sys.argv[1] == "clip" else None)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in map(Path, sys.argv[2:]):
    began = time.process_time()
    try:
        item = (open_clip if sys.argv[1] == "clip" else open_picture)(path.read_bytes())
        item.check()
        outcome = f"{len([*processor.expand(item).load()])} segments"
    except RequestError as error:
        outcome = error
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(int(peak) >> 10, time.process_time() - began, outcome, sep="|")
"""


def under_a_cap(folder, kind, cases, megabytes, seconds):
    """Each case is a file, and some words of what should come of it."""
    paths = [folder / str(number) for number in range(len(cases))]
    for path, (data, _) in zip(paths, cases, strict=True):
        path.write_bytes(data)
    command = [sys.executable, "-c", UNDER_A_CAP, kind, *paths]
    done = subprocess.run(command, capture_output=True, text=True, env=PLAIN_ALLOCATOR, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    for (_, expected), line in zip(cases, done.stdout.splitlines(), strict=True):
        peak, taken, outcome = line.split("|")
        assert expected in outcome and int(peak) < megabytes and float(taken) < seconds, line


def png(width, height, *chunks):
    """Black, with one bit a pixel."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(bytes(min(height * (2 + width // 8), 20 << 20))))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, png_chunk(b"IEND", b"")])


def test_pictures_past_a_limit(tmp_path):
    jpeg = picture_file(noise(24, 16), "JPEG", progressive=True)
    size, scan = struct.pack(">HH", 16, 24), jpeg[jpeg.rindex(b"\xff\xda") : -2]
    gif = picture_file(noise(24, 16), "GIF")
    webp = picture_file(noise(24, 16), "WEBP", lossless=True)
    text = png_chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(30 << 20)))
    cases = [
        (png(12_000, 12_000), "is 12000x12000 pixels; the limit is 52 megapixels"),
        (png(2**31 - 1, 2**31 - 1), "the limit is 52 megapixels"),
        (png(1, 40_000), "the limit is 32,768 a side"),
        (jpeg.replace(size, struct.pack(">HH", 9_000, 9_000), 1), "the limit is 52 megapixels"),
        (gif[:6] + struct.pack("<HH", 9_000, 9_000) + gif[10:], "the limit is 52 megapixels"),
        (webp[:21] + struct.pack("<I", 2**28 - 1) + webp[25:], "the limit is 52 megapixels"),
        (jpeg[:-2] + scan * 50_000 + jpeg[-2:], "more than 100 scans"),
        (png(8, 8, png_chunk(b"abCd", b"") * 2_000_000), "too many small parts"),
        (jpeg[:2] + b"\xff\xfe\0\2" * 5_000_000 + jpeg[2:], "too many small parts"),
        (gif[:10] + b"\0\0\0!\xfe" + (b"\xff" * 256) * 100_000, "damaged"),
        (png(8, 8, text * 100), "1 segments"),
        (png(8, 8) + bytes(limits.MAX_PICTURE_BYTES), "the limit is 32 MiB"),
    ]
    under_a_cap(tmp_path, "picture", cases, megabytes=150, seconds=2)


def test_a_phones_largest_photo_takes_modest_memory(tmp_path):
    tags = Image.Exif()
    tags[0x112] = 6
    photo = picture_file(Image.new("RGB", (8192, 6144), "teal"), "JPEG", exif=tags)
    under_a_cap(tmp_path, "picture", [(photo, "1 segments")], megabytes=550, seconds=20)


def test_clips_past_a_limit(tmp_path):
    mp4 = clip_file(numbered_frames(3), 30, "mpeg4")
    fragments = clip_file(numbered_frames(3), muxing={"movflags": "frag_keyframe+empty_moov"})
    hevc = clip_file(numbered_frames(3, 64, 64), 30, "libx265")
    webm = clip_file(numbered_frames(3), 30, "libvpx", muxing={"live": "1"})

    def claiming(frames, **boxes):
        sizes, times = box("stsz", 0, 1, frames), box("stts", 0, 1, frames, 512)
        return with_boxes(
            mp4, stsz=sizes, stts=times, stsc=box("stsc", 0, 1, 1, frames, 1), **boxes
        )

    def vp8_of(side):
        """Its first frame says that it has this size, and its container does not."""
        return webm.replace(b"\x9d\1\x2a\x40\0\x30\0", b"\x9d\1\x2a" + struct.pack("<H", side) * 2)

    groups = box("sgpd", 1 << 24, b"sync", 1, 1, b"\x15") + box("sbgp", 0, b"sync", 1, 2**28, 1)
    movie = mp4.index(b"moov") - 4
    packed = box("cmvd", 2**30, zlib.compress(mp4[movie:] + bytes(20 << 20), 1))
    many = clip_file(numbered_frames(300, 16, 16), 30, "libvpx")
    large = clip_file([np.zeros((2048, 8192, 3), np.uint8)], 30, "libvpx")
    cases = [
        (claiming(50_000_000), "has 50,000,000 frames; the limit is 216,000"),
        (with_boxes(fragments, trun=box("trun", 0, 50_000_000)), "the limit is 216,000"),
        (claiming(100_000, elst=box("elst", 0, 2000, *[10**6, 0, 65536] * 2000)), "too many edits"),
        (with_boxes(hevc, stss=groups), "1 segments"),  # The table is not needed, so it is skipped.
        (mp4[:movie] + box("moov", box("cmov", box("dcom", b"zlib"), packed)), "no video track"),
        (mp4 + box("free") * 1_000_000, "over 200,000 parts"),
        (webm.replace(b"\x83\x81\x01", b"\x6d\x80\x80", 1), "encrypts or compresses"),
        (vp8_of(16_000), "16.8 megapixels"),
        (spliced_clip(webm, vp8_of(16_000)), "16.8 megapixels"),
        (spliced_clip(large, *[many] * 20), "6,001 frames of 8192x2048 pixels; the limit is 100"),
        (spliced_clip(webm, large, *[many] * 20), "6,004 frames of 8192x2048 pixels"),
    ]
    under_a_cap(tmp_path, "clip", cases, megabytes=200, seconds=2)


def test_a_clips_frames_are_resized_as_they_are_decoded(tmp_path):
    """They would take 300 MB together."""
    frame = np.zeros((1080, 1920, 3), np.uint8)
    data = clip_file([frame] * 2, 1, "mpeg4", format="matroska")
    data = spliced_clip(*[data] * 24, format="matroska", step=1000)
    under_a_cap(tmp_path, "clip", [(data, "24 segments")], megabytes=200, seconds=30)


@pytest.mark.parametrize(
    "name, value, message",
    [("MAX_CLIP_BYTES", 500, "bytes; the limit"), ("MAX_CLIP_FRAMES", 9, "over 9 frames")],
)
def test_a_webms_size_and_frames_are_counted(name, value, message, monkeypatch):
    data = clip_file(numbered_frames(10), 30, "libvpx")
    monkeypatch.setattr(limits, "MAX_CLIP_FRAMES", 10)
    assert open_clip(data).frames == 10
    monkeypatch.setattr(limits, name, value)
    with pytest.raises(RequestError, match=message):
        open_clip(data)


def test_a_requests_totals():
    icon, screenshot = open_picture(png(8, 8)), open_picture(png(2560, 1440))
    photo = open_picture(png(4096, 4096) + bytes(10 << 20))
    clip = open_clip(clip_file(numbered_frames(1)))
    limits.check_totals([photo] * 64 + [replace(clip, source=bytes(16 << 20))] * 4)
    limits.check_totals([screenshot] * 1000)
    for items, message in [
        ([icon] * 1001, "1,001 pictures; the limit is 1,000"),
        ([clip] * 9, "9 clips; the limit is 8"),
        ([open_picture(png(7000, 7000))] * 82, "pixels of pictures; the limit is 4,000,000,000"),
        ([photo] * 103, "bytes of pictures and clips"),
    ]:
        with pytest.raises(RequestError, match=message):
            limits.check_totals(items)
