"""Turns any Pillow image or array into 8-bit RGB, as a viewer would show it on a white page."""

from typing import Any

import numpy as np
from PIL import Image

from jaxinfer.checks import one_line
from jaxinfer.errors import RequestError
from jaxinfer.media import limits

_CHANNELS = (1, 3, 4)


def to_rgb(image: Image.Image) -> Image.Image:
    """May return its argument."""
    key = image.info.get("transparency")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        values = np.asarray(image)
        levels = _levels(values)
        if key is not None:
            levels[values == key] = 255
        image = Image.fromarray(levels)
    elif image.mode in ("I", "F"):
        image = Image.fromarray(_levels(np.asarray(image)))
    elif image.mode == "RGB" and isinstance(key, tuple) and max(key) > 255:
        image = image.copy()  # Of a 16-bit PNG that a caller opened, only the high bytes are left.
        image.info["transparency"] = tuple(value >> 8 for value in key)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def from_array(source: Any) -> Image.Image:
    """Takes [H, W], [H, W, C] or [C, H, W], alone or as a batch of one. It may share memory."""
    shape = tuple(source.shape)
    one = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    one = (*one, 1) if len(one) == 2 else one
    first, last = len(shape) > 2 and one[0] in _CHANNELS, len(one) == 3 and one[2] in _CHANNELS
    if len(one) != 3 or not (first or last):
        raise RequestError(
            f"an array of shape {shape} is not a picture: it must be [height, width], or have "
            "1, 3 or 4 channels first or last"
        )
    if first and last and one != (1, 1, 1):
        raise RequestError(
            f"an array of shape {shape} could have its channels first or last; pass a Pillow image"
        )
    height, width = one[1:] if first else one[:2]
    limits.check_size("picture", width, height, limits.MAX_PICTURE_PIXELS)
    values = _on_host(source).reshape(one)
    levels = _levels(np.moveaxis(values, 0, 2) if first else values)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _on_host(source: Any) -> np.ndarray:
    try:
        if hasattr(source, "detach"):  # NumPy refuses torch's gradients, devices and bfloat16.
            source = source.detach().cpu()
            source = source.float() if source.is_floating_point() else source
        values = np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"the picture's array cannot be read: {one_line(error)}") from None
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def _levels(values: np.ndarray) -> np.ndarray:
    """uint8, from numbers whose type or range shows their scale."""
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind == "u" and values.itemsize == 2:
        return np.rint(np.arange(1 << 16) / 257).astype(np.uint8)[values]
    if kind not in "biuf":
        raise RequestError(f"an array of {values.dtype} is not a picture")
    low, high = float(values.min()), float(values.max())
    if kind in "bf" and low > -0.5 / 255 and high < 255.5 / 255:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    # Fractions a little above 1 are more likely an overshoot than a picture that is all black.
    if low >= 0 and high <= 255 and (kind != "f" or high >= 16):
        return np.rint(values).astype(np.uint8)
    raise RequestError(
        f"the picture's {values.dtype} values run from {low:g} to {high:g}, so their scale is "
        "unclear; pass uint8, or floats from 0 to 1"
    )
