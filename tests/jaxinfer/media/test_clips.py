"""Clips as phones, browsers and screen recorders write them."""

import io
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from jaxinfer.errors import RequestError
from jaxinfer.media import limits
from jaxinfer.media.clips import open_clip
from tests.support.media_files import (
    ENCODERS,
    box,
    clip_file,
    frame_number,
    noise,
    numbered_frames,
    picture_file,
    spliced_clip,
    with_boxes,
)

FRAGMENTS = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}


def checked(data):
    clip = open_clip(data)
    clip.check()
    return clip


def numbers(clip):
    return [frame_number(image) for image in clip.decode(range(clip.frames))]


def with_sound(data, format, codec, muxing=None, skip=0):
    """Copies the frames after a track of sound. A player is to leave out the first `skip`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format, muxing) as output:
        sound, old = output.add_stream(codec, 48_000, layout="mono"), source.streams.video[0]
        video = output.add_stream_from_template(old)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 300_000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 48_000, 0
        output.mux(sound.encode(silence) + sound.encode())
        shift = int(skip / old.average_rate / old.time_base)
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream, packet.pts, packet.dts = video, packet.pts - shift, packet.dts - shift
            output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("encoder", ENCODERS)
def test_each_codec_gives_the_frames_that_are_asked_for(encoder):
    clip = checked(clip_file(numbered_frames(45, 96, 64), 30, encoder))
    assert (clip.width, clip.height, clip.frames, clip.fps, clip.seconds) == (96, 64, 45, 30, 1.5)
    assert numbers(clip) == list(range(45))
    assert [frame_number(image) for image in clip.decode([3, 3, 44])] == [3, 3, 44]


@pytest.mark.parametrize("fps", [Fraction(30_000, 1001), 24, 60, Fraction(1, 2)])
@pytest.mark.parametrize(
    "encoder, muxing", [("libvpx", None), ("libvpx", {"live": "1"}), ("libx264", FRAGMENTS)]
)
def test_a_file_that_states_no_count_of_frames(encoder, muxing, fps):
    data = clip_file(numbered_frames(50), fps, encoder, muxing=muxing)
    with av.open(io.BytesIO(data)) as file:
        assert file.streams.video[0].frames == 0
    clip = checked(data)
    assert clip.fps == pytest.approx(float(fps), rel=1e-6)
    assert numbers(clip) == list(range(50))


@pytest.mark.parametrize("encoder", ["libx264", "libvpx"])
def test_a_variable_rate_gives_the_frame_that_a_player_shows_at_each_time(encoder):
    """A screen recorder writes frames only while something moves."""
    times = [0, 30, 60, 90, 2500, 2530, 5900, 7000]
    clip = checked(clip_file(numbered_frames(8), 30, encoder, times=times))
    held = np.repeat(list(numbered_frames(8)), [1, 1, 1, 72, 1, 101, 33, 1], axis=0)
    constant = checked(clip_file(held, 30, encoder))
    assert (clip.fps, numbers(clip)) == (constant.fps, numbers(constant))


def test_slides_before_a_long_pause_are_kept_and_only_stored_frames_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLIP_PIXELS", 7 * 64 * 48)
    times = [0, 5000, 10_000, 15_000, 20_000, 25_000, 300_000]
    clip = checked(clip_file(numbered_frames(7), 30, times=times))
    assert clip.seconds == pytest.approx(300, abs=0.1)
    shown = clip.decode([int(time / 1000 * clip.fps) for time in times])
    assert list(map(frame_number, shown)) == list(range(7))


@pytest.mark.parametrize(
    "encoder, format, codec, muxing",
    [
        ("libx264", "mp4", "aac", None),
        ("libx264", "mp4", "aac", FRAGMENTS),
        ("libx264", "mov", "pcm_s16le", None),  # Each of its samples counts as a frame.
        ("libx264", "matroska", "aac", None),
        ("libvpx", "webm", "libopus", None),
    ],
)
def test_sound_is_ignored(encoder, format, codec, muxing):
    data = with_sound(clip_file(numbered_frames(20), 10, encoder), format, codec, muxing)
    clip = checked(data)
    assert (clip.seconds, numbers(clip)) == (2, list(range(20)))


def test_a_clip_that_was_trimmed_without_encoding_begins_where_a_player_begins():
    data = with_sound(clip_file(numbered_frames(20)), "mp4", "aac", skip=7)
    assert numbers(checked(data)) == list(range(7, 20))


@pytest.mark.parametrize("encoder", ["libx264", "libx265"])
def test_a_clip_may_begin_with_frames_that_refer_to_lost_ones(encoder):
    """So it does when it was cut, without encoding, at the key frame of an open group."""

    def open_groups(stream):
        shape = "keyint=10:min-keyint=10:scenecut=0:open-gop=1:bframes=3:b-adapt=0"
        stream.options = {f"{encoder[3:]}-params": shape + ":log-level=none:pools=none"}

    data = clip_file(numbered_frames(30, 96, 64), 30, encoder, prepare=open_groups)
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "matroska") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        keys = [number for number, packet in enumerate(packets) if packet.is_keyframe]
        for packet in packets[keys[1] :]:
            packet.stream = stream
            output.mux(packet)
    assert numbers(checked(file.getvalue())) == [10, *range(10, 30)]


def test_a_phones_trailer_is_ignored():
    data = clip_file(numbered_frames(3)) + b"\x7fnot a box at all SEFT"
    assert numbers(checked(data)) == [0, 1, 2]


def test_one_frame():
    assert numbers(checked(clip_file(numbered_frames(1)))) == [0]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_is_applied(degrees, mirrored):
    """PyAV's degrees are counter-clockwise, as are NumPy's, and it mirrors afterwards."""
    frames = [noise(64, 48)] * 2
    (stored,) = checked(clip_file(frames)).decode([1])
    clip = checked(clip_file(frames, prepare=lambda s: s.set_display_rotation(degrees, mirrored)))
    expected = np.rot90(np.asarray(stored), degrees // 90)[:, :: -1 if mirrored else 1]
    assert (clip.height, clip.width) == expected.shape[:2]
    np.testing.assert_array_equal(np.asarray(next(clip.decode([1]))), expected)


def test_an_upright_phones_clip_is_turned_as_opencv_turns_it(tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    data = clip_file([pixels], prepare=lambda stream: stream.set_display_rotation(-90))
    (tmp_path / "clip.mp4").write_bytes(data)
    _, expected = cv2.VideoCapture(str(tmp_path / "clip.mp4")).read()
    np.testing.assert_array_equal(np.asarray(next(checked(data).decode([0]))) > 127, expected > 127)


def coloured_clip(encoder, format, matrix, transfer, primaries, yuv):
    file, (container, options) = io.BytesIO(), ENCODERS[encoder]
    planes = np.repeat(np.uint8(yuv), [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
    with av.open(file, "w", container) as output:
        stream = output.add_stream(encoder, 30, options, width=64, height=64, pix_fmt=format)
        codec = stream.codec_context
        codec.colorspace, codec.color_trc, codec.color_primaries = matrix, transfer, primaries
        output.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")) + stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    "encoder, format, tags, red",
    [
        ("libx264", "yuv420p", (6, 6, 6), (81, 90, 240)),  # BT.601
        ("libx264", "yuv420p", (1, 1, 1), (63, 102, 240)),  # BT.709
        ("libx265", "yuv420p10le", (9, 18, 9), (74, 97, 240)),  # BT.2020 with HLG, as on iPhones
    ],
)
def test_colours_follow_the_files_matrix(encoder, format, tags, red):
    (image,) = checked(coloured_clip(encoder, format, *tags, red)).decode([0])
    np.testing.assert_allclose(image.getpixel((32, 32)), (255, 0, 0), atol=4)


def test_colours_that_cannot_be_converted_are_refused_by_the_check():
    with pytest.raises(RequestError, match="the clip"):
        checked(coloured_clip("libx264", "yuv420p", 14, 16, 9, (74, 97, 240)))  # ICtCp


def test_the_size_may_change_midway():
    parts = [clip_file(numbered_frames(3, *size), 30, "libvpx") for size in ((64, 48), (96, 128))]
    clip = checked(spliced_clip(*parts))
    assert (clip.width, clip.height, numbers(clip)) == (64, 48, [0, 1, 2] * 2)


def test_frames_without_timestamps_are_refused():
    data = clip_file(numbered_frames(3), 30, "libvpx", muxing={"live": "1"})
    for milliseconds in (33, 67):  # A block has a track's number, a time and flags.
        block = b"\x81" + milliseconds.to_bytes(2) + b"\0"
        assert data.count(block) == 1
        data = data.replace(block, b"\x81\0\0\0")
    with pytest.raises(RequestError, match="no timestamps"):
        open_clip(data)


@pytest.mark.parametrize(
    "encoder, muxing", [("libx264", None), ("libx264", FRAGMENTS), ("libvpx", None)]
)
def test_a_file_that_is_cut_short_is_refused(encoder, muxing):
    data = clip_file([noise(64, 48, seed) for seed in range(9)], 30, encoder, muxing=muxing)
    for length in (10, 40, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="cut short"):
            open_clip(data[:length])


@pytest.mark.parametrize("size", [(64, 48), (320, 240)])  # The larger is decoded by threads.
def test_damage_in_a_late_frame_is_found_by_the_check(size):
    data = bytearray(clip_file([noise(*size, seed) for seed in range(30)]))
    at = len(data) * 2 // 3
    data[at : at + len(data) // 20] = bytes(len(data) // 20)
    clip = open_clip(data)
    with pytest.raises(RequestError, match="the clip is damaged"):
        clip.check()


@pytest.mark.parametrize("encoder", ["libx264", "libvpx-vp9"])
def test_a_damaged_file_that_passes_the_check_can_be_decoded(encoder):
    sound, random, refused = clip_file(numbered_frames(4), 30, encoder), np.random.default_rng(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[random.integers(len(data))] ^= 1 << random.integers(8)
        try:
            clip = checked(data)
        except RequestError:
            refused += 1
        else:
            assert len(numbers(clip)) == clip.frames and clip.fps > 0
    assert refused


def test_a_file_that_names_another_is_never_followed(tmp_path, monkeypatch):
    data = clip_file(numbered_frames(3))
    (tmp_path / "other.mp4").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    for playlist in (
        b"ffconcat version 1.0\nfile other.mp4\n",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp4\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(RequestError, match="not an MP4, MOV, WebM or Matroska file"):
            open_clip(playlist)
        with pytest.raises(RequestError, match="the clip"):
            open_clip(box("free", playlist))


def test_what_is_no_clip_is_refused_by_name():
    def jpeg(stream):
        stream.pix_fmt = "yuvj420p"

    sound = with_sound(clip_file(numbered_frames(3)), "mp4", "aac").replace(b"vide", b"text")
    for source, message in [
        ("clip.mp4", "not str"),
        (b"", "not an MP4"),
        (picture_file(Image.new("RGB", (8, 8)), "GIF"), "not an MP4"),
        (sound, "no video track"),
        (clip_file(numbered_frames(2), 30, "mjpeg", format="mov", prepare=jpeg), "codec is mjpeg"),
        (clip_file(numbered_frames(3), Fraction(1, 2000), "libvpx"), "lasts 4,000 seconds"),
        (with_boxes(clip_file(numbered_frames(3)), stsz=box("stsz", 0, 0, 0)), "no frames"),
    ]:
        with pytest.raises(RequestError, match=message):
            open_clip(source)


def test_a_clip_that_is_slow_to_decode_is_refused(monkeypatch):
    clip = open_clip(clip_file(numbered_frames(3)))
    monkeypatch.setattr(limits, "MAX_DECODING_SECONDS", 0)
    with pytest.raises(RequestError, match="takes over 0 seconds to decode"):
        clip.check()
    assert numbers(clip) == [0, 1, 2]  # What has passed the check never fails for being slow.


def test_without_pyav_the_extra_is_named(monkeypatch):
    data = clip_file(numbered_frames(1))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"install jaxinfer\[video\]"):
        open_clip(data)
