"""Decoding images without losing bits in silence."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pointworld_assets.workspace.errors import DamagedError

WIDE_MODES = ("I;16", "I;16B", "I;16L", "I", "F")
"""One channel of more than 8 bits."""


def decode_image(content: bytes | memoryview) -> NDArray[Any]:
    """RGB, except that one channel of more than 8 bits, such as depth, keeps its values and has no channel axis."""
    with open_image(content) as image:
        if image.mode in WIDE_MODES:
            array = np.array(image)
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        if image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
            warnings.warn("An image's alpha channel is left out: images are decoded to RGB.", stacklevel=2)
        if getattr(image, "is_animated", False):
            warnings.warn("An image has several frames, and only the first is decoded.", stacklevel=2)
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def open_image(content: bytes | memoryview) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content)) as image:
            # Pillow would cut these to 8 bits. Only its raw mode, or a PPM's largest value, tells.
            stored = str(image.tile[0][3]) if image.tile else ""
            deep_ppm = image.format == "PPM" and max(map(int, re.findall(r"\d+", stored)), default=0) > 255
            if image.mode not in WIDE_MODES and (deep_ppm or re.search(r";16[BLN]", stored)):
                raise DamagedError("it has 16 bits in each of several channels, of which only 8 could be read")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise DamagedError("the image does not decode") from None
