"""From a tar member's bytes to a value, by its extension."""

import io
import json
import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

IMAGE_FORMATS = {
    **dict.fromkeys(("jpg", "jpeg"), "JPEG"),
    **dict.fromkeys(("ppm", "pgm", "pbm"), "PPM"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **{extension: extension.upper() for extension in ("png", "webp", "bmp", "gif")},
}


def extension(field: str) -> str:
    return field.rpartition(".")[2].lower()


def stem(field: str) -> str:
    """`joint_positions` for `joint_positions.npy`; a bare `jpg` stays `jpg`."""
    return field.rpartition(".")[0] or field


def decode_field(field: str, content: NDArray[np.uint8], images: bool = True) -> Any:
    """Unknown kinds stay bytes, and so do images unless `images`. Nothing is ever unpickled."""
    kind = extension(field)
    if kind == "npy":
        return decode_array(content)
    if kind in IMAGE_FORMATS and images:
        from pointworld_assets.workspace.images import decode_image

        return decode_image(content.data)
    raw = content.tobytes()
    if kind == "json":
        return json.loads(raw)
    if kind == "cls":
        return int(raw)
    return raw.decode() if kind in ("txt", "text") else raw


def decode_array(content: NDArray[np.uint8]) -> NDArray[Any]:
    """A view of `content`, not a copy."""
    opening = content[:10].tobytes()
    if not opening.startswith(npy.MAGIC_PREFIX + b"\x01"):
        return np.asarray(np.load(io.BytesIO(content.data), allow_pickle=False))
    start = 10 + int.from_bytes(opening[8:], "little")
    shape, fortran, dtype = _parse_header(content[8:start].tobytes())
    return np.frombuffer(content.data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")


@lru_cache(1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(io.BytesIO(header))
