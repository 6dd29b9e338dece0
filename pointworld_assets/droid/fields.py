"""A clip as the named fields that training code reads."""

import io
import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

FRAMES = 11
HEIGHT, WIDTH = 180, 320
Fields = dict[str, Any]
"""Arrays and JPEG bytes by field name, without the extension."""

ROBOT_FIELDS = ("gripper_open", "gripper_pose", "gripper_positions", "joint_positions")
CAMERA_FIELD = re.compile(r"(camera_[A-Za-z0-9]+_ext)_(\w+)")


def by_camera(fields: Fields) -> dict[str, Fields]:
    """The camera fields under their names in the flows file, by group."""
    groups: dict[str, Fields] = {}
    for name, value in fields.items():
        if match := CAMERA_FIELD.fullmatch(name):
            groups.setdefault(match[1], {})[match[2]] = value
    return groups


def encode_field(name: str, value: NDArray[Any] | bytes) -> tuple[str, list[bytes | memoryview]]:
    """The name with its extension, and the bytes in pieces. For an array they are what `numpy.save` writes."""
    if isinstance(value, bytes):
        return f"{name}.jpg", [value]
    return f"{name}.npy", [_npy_header(value.shape, value.dtype), value.reshape(-1).view(np.uint8).data]


@lru_cache(256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()
