"""Pictures as people have them: every format, mode and orientation, and arrays."""

import io
import struct
import zlib

import cv2
import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from jaxinfer.errors import RequestError
from jaxinfer.media.pictures import open_picture
from tests.support.media_files import noise, picture_file, png_chunk

PIXELS = noise(40, 24)
WHITE, RED, BLUE = [255, 255, 255], [255, 0, 0], [0, 0, 255]


def shown(source):
    picture = open_picture(source)
    picture.check()
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image)


def read_by_opencv(data):
    """It applies EXIF's orientation too."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize(
    "format, options",
    [
        ("PNG", {}),
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("WEBP", {}),
        ("WEBP", {"lossless": True}),
        ("GIF", {}),
    ],
)
def test_each_format_gives_what_opencv_reads(format, options):
    data = picture_file(PIXELS, format, **options)
    np.testing.assert_array_equal(shown(data), read_by_opencv(data))
    assert open_picture(data).nbytes == len(data)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_an_animation_or_a_phones_mpo_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    data = picture_file(red, format, save_all=True, append_images=[blue])
    assert Image.open(io.BytesIO(data)).n_frames == 2
    np.testing.assert_allclose(shown(data)[8, 8].astype(int), RED, atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_known_from_the_header_and_applied(format, orientation, monkeypatch):
    data = picture_file(PIXELS, format, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(shown(data), expected)
    np.testing.assert_array_equal(shown(Image.open(io.BytesIO(data))), expected)
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    picture = open_picture(data)
    assert (picture.height, picture.width) == expected.shape[:2]


def test_a_png_may_have_its_exif_after_its_pixels():
    data = picture_file(PIXELS)
    data = data[:-12] + png_chunk(b"eXIf", exif(6).tobytes()[6:]) + data[-12:]
    np.testing.assert_array_equal(shown(data), np.rot90(PIXELS, -1))


def test_opening_a_png_without_exif_decodes_nothing(monkeypatch):
    data = picture_file(PIXELS)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    assert open_picture(data).width == 40


@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(0).tobytes(), exif(9).tobytes()])
def test_a_picture_with_damaged_exif_is_shown_as_stored(tags):
    np.testing.assert_array_equal(shown(picture_file(PIXELS, exif=tags)), PIXELS)


def test_a_picture_that_was_already_turned_upright_is_not_turned_again():
    image = Image.open(io.BytesIO(picture_file(PIXELS, exif=exif(6))))
    np.testing.assert_array_equal(shown(ImageOps.exif_transpose(image)), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_alpha_goes_over_white(format):
    pixels = np.uint8([[[*RED, 0], [*RED, 255], [0, 0, 0, 51]]])
    data = picture_file(pixels, format, lossless=True, exact=True)
    assert shown(data).tolist() == [[WHITE, RED, [204] * 3]]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palettes_clear_colour_is_white(format):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette(RED + BLUE)
    assert shown(picture_file(image, format, transparency=0)).tolist() == [[WHITE, BLUE]]


@pytest.mark.parametrize(
    "pixels, options",
    [
        (np.uint8([[[9, 0], [0, 255]]]), {}),
        (np.uint8([[9, 0]]), {"transparency": 9}),
        (np.uint16([[9, 0]]), {"transparency": 9}),
        (np.uint8([[RED, [0, 0, 0]]]), {"transparency": tuple(RED)}),
        (np.array([[True, False]]), {}),
    ],
)
def test_a_pngs_other_ways_to_be_white(pixels, options):
    assert shown(picture_file(pixels, **options)).tolist() == [[WHITE, [0, 0, 0]]]


def keyed_png(width, depth, colour_type, row, key):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0),
        b"tRNS": np.array(key, ">u2").tobytes(),
        b"IDAT": zlib.compress(b"\0" + row),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


@pytest.mark.parametrize(
    "depth, row, key, levels",
    [(2, b"\x48", 1, [255, 0, 170]), (4, b"\x50\x60", 5, [255, 0, 102])],
)
def test_a_shallow_grey_pngs_clear_level_is_white(depth, row, key, levels):
    assert shown(keyed_png(3, depth, 0, row, key))[0, :, 0].tolist() == levels


def test_a_sixteen_bit_pngs_clear_colour_is_matched_in_all_its_bits():
    row = np.array([0x8000, 0, 0x8001], ">u2").repeat(3).tobytes()
    data = keyed_png(3, 16, 2, row, [0x8000] * 3)
    assert shown(data)[0, :, 0].tolist() == [255, 0, 128]
    assert shown(Image.open(io.BytesIO(data)))[0, :2, 0].tolist() == [255, 0]


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "name, head", [(b"iCCP", b"p\0\0"), (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0")]
)
def test_a_png_may_have_large_compressed_metadata(name, head, at):
    data = picture_file(PIXELS, exif=exif(6))
    data = data[:at] + png_chunk(name, head + zlib.compress(b"x" * 1_200_000)) + data[at:]
    np.testing.assert_array_equal(shown(data), np.rot90(PIXELS, -1))


def test_a_cmyk_jpeg_keeps_its_colours():
    data = picture_file(Image.new("CMYK", (8, 8), (255, 0, 255, 55)), "JPEG")
    np.testing.assert_allclose(shown(data)[4, 4].astype(int), [0, 200, 0], atol=1)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits_are_scaled_and_not_clipped(channels):
    values = np.uint16([[0, 20_000, 65_535]])[..., None].repeat(channels, axis=2)
    values[..., 3:] = 65_535
    data = cv2.imencode(".png", values)[1].tobytes()
    assert shown(data).tolist() == [[[level] * 3 for level in (0, 78, 255)]]


def test_one_pixel():
    assert shown(picture_file(np.uint8([[RED]]))).tolist() == [[RED]]


ARRAYS = {
    "channels last": lambda: PIXELS,
    "channels first": lambda: PIXELS.transpose(2, 0, 1),
    "opaque alpha": lambda: np.dstack([PIXELS, np.full((24, 40), 255, np.uint8)]),
    "a view": lambda: PIXELS[..., ::-1].copy()[..., ::-1],
    "int64": lambda: PIXELS.astype(np.int64),
    "uint16": lambda: PIXELS.astype(np.uint16) * 257,
    "floats to 1": lambda: PIXELS / 255,
    "half floats": lambda: (PIXELS / 255).astype(np.float16),
    "bfloat16": lambda: PIXELS.astype(ml_dtypes.bfloat16),
    "floats to 255": lambda: PIXELS.astype(np.float32),
    "torch": lambda: torch.tensor(PIXELS).permute(2, 0, 1),
    "torch bfloat16": lambda: torch.tensor(PIXELS).permute(2, 0, 1).bfloat16(),
    "torch batch": lambda: (torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255).requires_grad_(),
    "Pillow": lambda: Image.fromarray(PIXELS),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_the_same_pixels_in_any_array_are_the_same_picture(name):
    np.testing.assert_array_equal(shown(ARRAYS[name]()), PIXELS)
    assert open_picture(ARRAYS[name]()).digest == open_picture(PIXELS).digest


@pytest.mark.parametrize("shape", [(3, 40), (24, 40), (24, 40, 1), (1, 24, 40), (1, 1), (1, 1, 1)])
def test_grey_arrays(shape):
    grey = noise(40, 24).ravel()[: np.prod(shape)].reshape(shape)
    expected = np.atleast_2d(grey.squeeze())[..., None].repeat(3, axis=2)
    np.testing.assert_array_equal(shown(grey), expected)


@pytest.mark.parametrize(
    "source, message",
    [
        (np.zeros((3, 20, 3), np.uint8), "channels first or last; pass a Pillow image"),
        (np.zeros((20, 20, 2), np.uint8), r"shape \(20, 20, 2\) is not a picture"),
        (np.zeros((2, 3, 20, 20), np.uint8), "is not a picture"),
        (np.zeros(20, np.uint8), "is not a picture"),
        (np.uint8(3), "is not a picture"),
        (np.zeros((0, 20, 3), np.uint8), "it is empty"),
        (np.zeros((8, 8), complex), "complex128 is not a picture"),
        (PIXELS / 127.5 - 1, "from -1 to 1, so their scale is unclear"),
        (PIXELS / 200, "scale is unclear"),
        (PIXELS.astype(int) * 4, "scale is unclear"),
        (np.full((8, 8), np.nan), "scale is unclear"),
        (np.broadcast_to(np.uint8(0), (30_000, 30_000)), "the limit is 52 megapixels"),
        ("photo.png", "not str"),
        ([[0]], "not list"),
    ],
)
def test_what_is_ambiguous_or_no_picture_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        open_picture(source)


def test_a_picture_does_not_follow_its_source():
    array, image = PIXELS[..., 0].copy(), Image.fromarray(PIXELS)
    data = bytearray(picture_file(PIXELS))
    pictures = [open_picture(source) for source in (array, image, data)]
    array[:], data[:] = 0, bytes(len(data))
    image.paste("black", (0, 0, 40, 24))
    for picture in pictures:
        np.testing.assert_array_equal(np.asarray(picture.decode())[..., 0], PIXELS[..., 0])


def test_different_pictures_have_different_digests():
    changed, palettes = PIXELS.copy(), [Image.new("P", (4, 4)) for _ in range(2)]
    changed[-1, -1, -1] ^= 1
    for image, colour in zip(palettes, (RED, BLUE), strict=True):
        image.putpalette(colour)
    turned = Image.open(io.BytesIO(picture_file(PIXELS, exif=exif(3))))
    sources = [PIXELS, changed, PIXELS.reshape(40, 24, 3), turned, *palettes]
    sources += picture_file(PIXELS), picture_file(changed)
    digests = {open_picture(source).digest for source in sources}
    assert len(digests) == len(sources) and {len(digest) for digest in digests} == {32}


@pytest.mark.parametrize("format", ["BMP", "TIFF", "EPS", "ICO"])
def test_other_formats_never_reach_their_readers(format):
    with pytest.raises(RequestError, match="not a PNG, JPEG, WebP or GIF file"):
        open_picture(picture_file(PIXELS, format))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    data = picture_file(noise(200, 200), format)
    for length in (0, 5, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(RequestError, match="damaged"):
            open_picture(data[:length]).check()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_that_passes_the_check_can_be_decoded(format):
    sound, random, refused = picture_file(PIXELS, format, exif=exif(6)), np.random.default_rng(0), 0
    for _ in range(200):
        data = bytearray(sound)
        data[random.integers(min(len(data), 900))] ^= 1 << random.integers(8)
        try:
            picture = open_picture(data)
            picture.check()
        except RequestError:
            refused += 1
        else:
            assert picture.decode().size == (picture.width, picture.height)
    assert refused


def test_a_png_without_its_palette_is_refused_by_the_check():
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 3, 0, 0, 0))
    rest = png_chunk(b"IDAT", zlib.compress(b"\0\0")) + png_chunk(b"IEND", b"")
    with pytest.raises(RequestError, match="damaged"):
        open_picture(b"\x89PNG\r\n\x1a\n" + header + rest).check()
