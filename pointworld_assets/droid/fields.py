"""A clip as the named fields that training code reads."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from pointworld_assets.droid.flows import Camera, Clip, declared_arrays

Fields = dict[str, Any]
"""Arrays and JPEG bytes by field name, without the extension."""

ROBOT_FIELDS = ("gripper_open", "gripper_pose", "gripper_positions", "joint_positions")
CAMERA_FIELD = re.compile(r"(camera_[A-Za-z0-9]+_ext)_(\w+)")


def field_readers(clip: Clip) -> Iterator[tuple[str, Callable[[], NDArray[Any] | bytes]]]:
    """Each field's name, in order, with what reads it."""
    names = sorted(["initial_rgb", *(array.name for array in declared_arrays(Camera))])
    for serial, camera in clip.cameras.items():
        for name in names:
            attribute = "initial_jpeg" if name == "initial_rgb" else name
            yield f"camera_{serial}_ext_{name}", partial(getattr, camera, attribute)
    for name in ROBOT_FIELDS:
        yield name, partial(clip.read, name)


def read_fields(clip: Clip) -> Fields:
    return {name: read() for name, read in field_readers(clip)}


def field_names(serials: Iterable[str]) -> list[str]:
    """The tar members of a clip with these cameras."""
    arrays = [f"{array.name}.npy" for array in declared_arrays(Camera)]
    views = [f"camera_{serial}_ext_{name}" for serial in serials for name in (*arrays, "initial_rgb.jpg")]
    return [*views, *(f"{name}.npy" for name in ROBOT_FIELDS)]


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
