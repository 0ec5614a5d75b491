"""The video processors and Bolt's picture processor, which transformers has only with torchvision.

The tables here are checked twice: against jaxinfer always, and against transformers where
torchvision 0.27 or later and num2words are installed.
"""

import importlib.util
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models

from jaxinfer.media.clips import Clip, open_clip
from jaxinfer.media.pictures import open_picture
from jaxinfer.media.processors import processor_for
from jaxinfer.media.processors.smolvlm import _in_words
from tests.support.media_files import (
    clip_file,
    frame_number,
    noise,
    numbered_frames,
    picture_file,
    spliced_clip,
)
from tests.support.processors import (
    PUBLISHED,
    SETTINGS,
    SIZES,
    frames_of,
    levels,
    picture_of,
    text_of,
)

needs_torchvision = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torchvision", "num2words"))),
    reason="needs torchvision and num2words",
)

NTSC = Fraction(30_000, 1001)
SMOL_INTRO = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
SMOL_FRAME = "\nFrame from {}:<fake_token_around_image><global-img>#<fake_token_around_image>"
# The family and a clip's frames, rate and size. Then the frames that the tower gets, a segment's
# rows and columns of patches, and the text with # for each segment's placeholders.
CLIPS = [
    (
        ("qwen", 80, NTSC, (200, 120)),
        [0, 20, 40, 59, 79, 79],
        (8, 12),
        "".join(f"<{t} seconds><|vision_start|>#<|vision_end|>" for t in (0.3, 1.7, 2.6)),
    ),
    (("qwen", 2, 30, (24, 16)), [0, 1], (2, 4), "<0.0 seconds><|vision_start|>#<|vision_end|>"),
    (
        ("radio", 80, NTSC, (128, 72)),
        [0, 15, 30, 45, 60, 60],
        (24, 42),
        "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.49 seconds: <img>#</img>\n"
        "Frame 3 sampled at 0.99 seconds and frame 4 sampled at 1.49 seconds: <img>#</img>\n"
        "Frame 5 sampled at 1.98 seconds: <img>#</img>",
    ),
    (("radio", 1, 30, (48, 64)), [0, 0], (36, 28), "Frame 1 sampled at 0.00 seconds: <img>#</img>"),
    (
        ("smolvlm", 80, NTSC, (128, 72)),
        [0, 39, 79],
        (32, 32),
        SMOL_INTRO.format("three", "0:00:02")
        + "".join(SMOL_FRAME.format(time) for time in ("00:00", "00:01", "00:02"))
        + "\n\n",
    ),
]
# Long clips at 1280x720: the family, frames and rate. Then the number of frames that are sampled,
# the second and the last of them, a segment's rows and columns, and a part of the text.
LONG_CLIPS = [
    (("qwen", 180, 30), (12, 16, 179), (44, 80), "<5.7 seconds>"),
    (("qwen", 3600, 30), (240, 15, 3599), (14, 26), "<119.7 seconds>"),
    (("qwen", 90_000, 25), (768, 117, 89_999), (8, 14), "<3597.6 seconds>"),
    (("smolvlm", 1980, 30), (64, 31, 1979), (32, 32), "sixty-four frames from a 0:01:06 "),
    (("smolvlm", 1981, 30), (64, 60, 1951), (32, 32), "Frame from 01:05:"),
    (("smolvlm", 5, 30), (1, 0, 0), (32, 32), "one frames from a 0:00:00 "),
]
RADIO_GRIDS = {  # A size, and the rows and columns of patches for a picture and for a frame.
    (1, 1): ((32, 32), (32, 32)),
    (512, 528): ((34, 32), (32, 32)),
    (640, 480): ((30, 40), (28, 36)),
    (1920, 1080): ((68, 120), (24, 42)),
    (2560, 1920): ((100, 132), (28, 36)),
    (3024, 4032): ((132, 100), (36, 28)),
    (4000, 16): ((4, 358), (2, 506)),
}


class Header(Clip):
    """A clip of no file, which tells what frames it is asked for."""

    def decode(self, indices):
        raise LookupError(indices)


def header(frames, fps, width=1280, height=720):
    return Header(b"", "", width, height, float(fps), None, np.arange(frames), frames, b"")


def sampled(expansion):
    with pytest.raises(LookupError) as asked:
        list(expansion.load())
    return asked.value.args[0]


def written_out(text, grid, family):
    pad = "<|video_pad|>" if family == "qwen" else "<image>"
    return text.replace("#", pad * (grid[0] * grid[1] // SETTINGS[family][0].merge ** 2))


@pytest.mark.parametrize("case, indices, grid, text", CLIPS)
def test_a_clips_frames_grids_and_text(case, indices, grid, text):
    (family, frames, fps, size), processor = case, PUBLISHED[case[0]]
    ours = processor.expand(open_clip(clip_file(numbered_frames(frames, *size), fps)))
    assert set(ours.grids) == {(*grid, processor.tower.frames)}
    assert text_of(ours) == written_out(text, grid, family)
    assert [frame_number(frame) for frame in frames_of(ours, processor.tower)] == indices


@pytest.mark.parametrize("case, sample, grid, text", LONG_CLIPS)
def test_a_long_clips_frames_grids_and_text(case, sample, grid, text):
    ours = PUBLISHED[case[0]].expand(header(*case[1:]))
    indices = sampled(ours)
    assert (len(indices), indices[:2][-1], indices[-1]) == sample
    assert ours.grids[0][:2] == grid and text in text_of(ours)


@pytest.mark.parametrize("size", RADIO_GRIDS)
def test_radios_grids(size):
    items = picture_of(*size), header(2, 1, *size)
    assert tuple(PUBLISHED["radio"].expand(one).grids[0][:2] for one in items) == RADIO_GRIDS[size]


@pytest.mark.parametrize(
    "seconds, size, step",
    [(6, (1280, 720), 15), (6, (720, 1280), 15), (6, (1920, 1080), 30), (256, (1280, 720), 30)],
)
def test_radio_samples_at_the_rates_of_its_model_card(seconds, size, step):
    """transformers leaves the sampling to its caller."""
    ours = PUBLISHED["radio"].expand(header(30 * seconds, 30, *size))
    assert sampled(ours) == list(range(0, 30 * seconds, step))


@pytest.mark.parametrize("family", ["qwen", "radio", "smolvlm"])
def test_frames_of_another_size_are_stretched_to_the_first(family):
    parts = [clip_file(numbered_frames(2, *size), 30, "libvpx") for size in ((64, 48), (96, 128))]
    processor = processor_for(*SETTINGS[family], 64)
    ours = processor.expand(open_clip(spliced_clip(*parts, step=1000)))
    assert [frame_number(frame) for frame in frames_of(ours, processor.tower)] == [0, 1, 0, 1]


def test_qwen_doubles_a_lone_frame_that_transformers_refuses():
    ours = PUBLISHED["qwen"].expand(header(1, 30))
    assert sampled(ours) == [0, 0] and ours.grids == ((44, 80, 2),)


def test_a_clips_digest_covers_the_settings():
    (tower, settings), clip = SETTINGS["smolvlm"], header(300, 30)
    each = settings, replace(settings, fps=2), replace(settings, longest_side=512)
    assert len({processor_for(tower, one).expand(clip).digest for one in each}) == 3


def publisher(family):
    """With the settings of the published checkpoints."""
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tower = SETTINGS[family][0]
    if family == "qwen":
        size = {"shortest_edge": 4096, "longest_edge": 25_165_824}
        videos = transformers.Qwen3VLVideoProcessor(size=size, cap_pixels_per_frame=False)
        return transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(), tokenizer, videos
        )
    if family == "radio":
        from transformers.models import nemotron_h_omni as omni

        return omni.NemotronH_Omni_Reasoning_V3Processor(
            omni.NemotronH_Omni_Reasoning_V3ImageProcessor(),
            omni.NemotronH_Omni_Reasoning_V3VideoProcessor(
                norm_mean=tower.mean, norm_std=tower.std
            ),
            tokenizer,
            transformers.WhisperFeatureExtractor(),  # It must have one, for sound.
        )
    videos = transformers.SmolVLMVideoProcessor(
        size={"longest_edge": 2048},
        max_image_size={"longest_edge": 512},
        video_sampling={"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}},
    )
    images = transformers.SmolVLMImageProcessor()
    return transformers.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=64)


def publishers_clip(family, path, radio_indices):
    """The frames' indices, their pixels as [frames, height, width, 3], and the text."""
    processor, tower = publisher(family), SETTINGS[family][0]

    def choose(metadata):
        return radio_indices if family == "radio" else videos.sample_frames(metadata)

    videos = processor.video_processor
    frames, metadata = transformers.video_utils.read_video_pyav(str(path), choose)
    indices = list(metadata.frames_indices)
    indices += indices[-1:] * (-len(indices) % tower.frames)
    inputs = videos(
        [frames],
        video_metadata=[metadata],
        do_sample_frames=False,
        return_metadata=True,
        return_tensors="pt",
    )
    pixels = inputs["pixel_values" if family == "smolvlm" else "pixel_values_videos"].numpy()
    if family == "qwen":
        pairs, rows, columns = inputs["video_grid_thw"][0].tolist()
        pixels = pixels.reshape(pairs, rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)
        pixels = np.einsum("prcabkfyx->pfkraycbx", pixels).reshape(-1, 3, rows * 16, columns * 16)
    pixels = levels(pixels.reshape(-1, 3, *pixels.shape[-2:]), tower)
    return indices, pixels, processor.replace_video_token(inputs, 0)


@needs_torchvision
@pytest.mark.parametrize("case, indices, grid, text", CLIPS)
def test_transformers_agrees_on_clips(case, indices, grid, text, tmp_path):
    (family, frames, fps, size), processor = case, PUBLISHED[case[0]]
    data = clip_file([noise(*size, seed) for seed in range(frames)], fps)
    (tmp_path / "clip.mp4").write_bytes(data)
    chosen, pixels, theirs = publishers_clip(family, tmp_path / "clip.mp4", sorted(set(indices)))
    assert (chosen, theirs) == (indices, written_out(text, grid, family))
    assert pixels.shape[1:3] == (16 * grid[0], 16 * grid[1])
    error = abs(frames_of(processor.expand(open_clip(data)), processor.tower) - pixels)
    print(family, error.max(), error.mean())
    # In 8 bits, torchvision's weights have fewer digits than Pillow's.
    assert error.max() < (0.01 if family == "radio" else 2.01) and error.mean() < 0.05


def publishers_header(processor, frames, fps, width=1280, height=720):
    """The frames' indices, a segment's rows and columns, and the text."""
    videos = processor.video_processor
    metadata = transformers.video_utils.VideoMetadata(frames, float(fps), duration=frames / fps)
    metadata.frames_indices = indices = videos.sample_frames(metadata).tolist()
    inputs, grid = {"video_metadata": [metadata]}, (32, 32)
    if isinstance(videos, transformers.Qwen3VLVideoProcessor):
        from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

        size = smart_resize(len(indices), height, width, 2, 32, 4096, videos.size.longest_edge)
        grid = size[0] // 16, size[1] // 16
        indices += indices[-1:] * (len(indices) % 2)
        inputs["video_grid_thw"] = np.array([[len(indices) // 2, *grid]])
    return indices, grid, processor.replace_video_token(inputs, 0)


@needs_torchvision
@pytest.mark.parametrize("case, sample, grid, text", LONG_CLIPS)
def test_transformers_agrees_on_long_clips(case, sample, grid, text):
    indices, their_grid, theirs = publishers_header(publisher(case[0]), *case[1:])
    assert (len(indices), indices[:2][-1], indices[-1]) == sample
    assert their_grid == grid and text in theirs


@needs_torchvision
@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_transformers_agrees_on_clips_of_any_length_rate_and_size(family):
    processor, oracle = processor_for(*SETTINGS[family], 16_384), publisher(family)
    random = np.random.default_rng(0)
    for size in filter(lambda size: max(size) <= 200 * min(size), SIZES):
        frames = int(2 ** random.uniform(1, 15))
        fps = random.choice([0.5, 10, 24, 25, float(NTSC), 30, 60])
        ours = processor.expand(header(frames, fps, *size))
        expected = publishers_header(oracle, frames, fps, *size)
        assert (sampled(ours), ours.grids[0][:2], text_of(ours)) == expected


@needs_torchvision
def test_transformers_agrees_on_radios_grids():
    from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import (
        get_patch_grid_size,
    )

    videos = publisher("radio").video_processor
    for width, height in [*RADIO_GRIDS, *SIZES]:
        picture = get_patch_grid_size(height, width, 16, 2, 1024, 13_312)
        frame = videos._compute_target_patches(height, width)[::-1]
        assert RADIO_GRIDS.get((width, height), (picture, frame)) == (picture, frame)
        assert PUBLISHED["radio"].expand(picture_of(width, height)).grids[0][:2] == picture
        assert PUBLISHED["radio"].expand(header(2, 1, width, height)).grids[0][:2] == frame


@needs_torchvision
@pytest.mark.parametrize("size", [(1, 1), (333, 700), (2600, 1900)])
def test_transformers_agrees_on_radios_pictures(size):
    processor, oracle, pixels = PUBLISHED["radio"], publisher("radio"), noise(*size)
    inputs = oracle.image_processor(pixels, input_data_format="channels_last", return_tensors="pt")
    ours = processor.expand(open_picture(picture_file(pixels)))
    assert text_of(ours) == oracle.replace_image_token(inputs, 0)
    rows, columns, _ = ours.grids[0]
    patches = inputs["pixel_values"].reshape(rows, columns, 3, 16, 16).permute(2, 0, 3, 1, 4)
    expected = levels(patches.reshape(3, rows * 16, columns * 16), processor.tower)
    error = abs(frames_of(ours, processor.tower)[0] - expected)
    print(error.max(), error.mean())
    # torch keeps its coordinates in float32, which moves a sharp edge by this much.
    assert error.max() < 0.1


@needs_torchvision
def test_num2words_agrees():
    from num2words import num2words

    assert list(map(_in_words, range(3000))) == list(map(num2words, range(3000)))
