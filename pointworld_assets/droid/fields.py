"""A clip as the named fields that training code reads, and its points as one cloud."""

import io
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

HEIGHT, WIDTH = 180, 320
Fields = dict[str, Any]
"""Arrays and JPEG bytes by field name, without the extension."""

ROBOT_FIELDS = ("gripper_open", "gripper_pose", "gripper_positions", "joint_positions")
COMMANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("cartesian_position", "cartesian_velocity", "target_cartesian_position"), (6,)),
    **dict.fromkeys(("joint_position", "joint_velocity"), (7,)),
    **dict.fromkeys(("gripper_position", "gripper_velocity", "target_gripper_position"), ()),
}
"""What DROID's recordings hold under `action/`, with the shape of a row."""
SENT = "sent"
"""Beside a clip's commands: whether each row's went to the robot."""
CAMERA_FIELD = re.compile(r"(camera_[A-Za-z0-9]+_ext)_(\w+)")
MOVING_METRES = 0.01
# A look-up converts float16 twice as fast as NumPy's cast.
_AS_FLOAT32 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_PLY_VERTEX = np.dtype([("position", "<f4", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])


def by_camera(fields: Fields) -> dict[str, Fields]:
    """The camera fields under their names in the flows file, by group."""
    groups: dict[str, Fields] = {}
    for name, value in fields.items():
        if match := CAMERA_FIELD.fullmatch(name):
            groups.setdefault(match[1], {})[match[2]] = value
    return groups


def rows_by_frame(rows: Sequence[int]) -> list[range]:
    """The recording's rows from each frame's own up to the next frame's. The last has one, and a repeated one none."""
    spans = []
    for frame, row in enumerate(rows):
        following = next((later for later in rows[frame:] if later > row), row + 1)
        is_repeat = frame > 0 and rows[frame - 1] == row
        spans.append(range(row, row if is_repeat else following))
    return spans


def count_idle_frames(rows: Sequence[int], sent: Sequence[bool] | NDArray[np.bool_]) -> int:
    """The frames that have a command which was not sent. `rows` has each frame's place in `sent`."""
    return sum(not all(sent[span.start : span.stop]) for span in rows_by_frame(rows))


def encode_field(name: str, value: NDArray[Any] | bytes) -> tuple[str, list[bytes | memoryview]]:
    """The name with its extension, and the bytes in pieces. For an array they are what `numpy.save` writes."""
    if isinstance(value, bytes):
        return f"{name}.jpg", [value]
    return f"{name}.npy", [_npy_header(value.shape, value.dtype), value.reshape(-1).view(np.uint8).data]


def clip_digest(members: Iterable[tuple[str, str]]) -> str:
    """Of a clip's bytes, from each tar member's field and XXH3, as an index lists them."""
    return xxh3_64_hexdigest(
        " ".join(f"{field}={digest}" for field, digest in sorted(members)).encode(errors="replace")
    )


def digest_pieces(pieces: Iterable[bytes | bytearray | memoryview]) -> str:
    """A tar member's XXH3."""
    running = xxh3_64()
    for piece in pieces:
        running.update(piece)
    return running.hexdigest()


@lru_cache(256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


class Cloud(NamedTuple):
    """Each array is by frame and track."""

    positions: NDArray[np.float16]
    colours: NDArray[np.uint8]
    normals: NDArray[np.int8]
    valid: NDArray[np.bool_]
    cameras: NDArray[np.intp]
    """The number of each track's camera."""


CLOUD_ARRAYS = ("scene_flows", "scene_colors", "scene_normals", "scene_visibility", "scene_depth_valid_mask")


def cloud_views(fields: Fields) -> list[Fields]:
    """The fields of each camera that has tracks, in the order in which a cloud numbers them."""
    return [view for _, view in sorted(by_camera(fields).items()) if "scene_flows" in view]


def joined_cloud(fields: Fields, looks_of: slice = slice(None)) -> Cloud:
    """It has colours and normals for the frames in `looks_of`."""
    views = cloud_views(fields)

    def joined(name: str, frames: slice = slice(None)) -> NDArray[Any]:
        return np.concatenate([view[name][frames] for view in views], axis=1)

    valid = joined("scene_visibility") & joined("scene_depth_valid_mask")
    cameras = np.repeat(np.arange(len(views)), [view["scene_flows"].shape[1] for view in views])
    colours, normals = joined("scene_colors", looks_of), joined("scene_normals", looks_of)
    return Cloud(joined("scene_flows"), colours, normals, valid, cameras)


def as_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype != np.float16:
        return array.astype(np.float32)
    return _AS_FLOAT32.take(array.view(np.uint16), mode="wrap")


def squared_lengths(vectors: NDArray[Any]) -> NDArray[Any]:
    """NumPy sums slowly over a last axis of three."""
    squares = np.square(vectors)
    return np.asarray(squares[..., 0] + squares[..., 1] + squares[..., 2])


def moving_tracks(flows: NDArray[np.float16]) -> NDArray[np.bool_]:
    """First frame against last: converting all eleven from float16 would cost more than all other checks."""
    return squared_lengths(as_float32(flows[-1]) - as_float32(flows[0])) > MOVING_METRES**2


def project(points: NDArray[Any], extrinsic: NDArray[Any], intrinsic: NDArray[Any]) -> NDArray[np.float64]:
    """World points to column, row and depth in metres."""
    matrix = intrinsic.astype(np.float64) @ extrinsic[:3]
    pixels: NDArray[np.float64] = points.astype(np.float64) @ matrix[:, :3].T + matrix[:, 3]
    with np.errstate(divide="ignore", invalid="ignore"):
        pixels[..., :2] /= pixels[..., 2:]
    return pixels


def cloud_ply(caption: str, fields: Fields) -> bytes:
    """The valid points of the first frame, in metres."""
    cloud = joined_cloud(fields)
    valid = cloud.valid[0]
    vertices = np.empty(np.count_nonzero(valid), _PLY_VERTEX)
    vertices["position"], vertices["colour"] = cloud.positions[0, valid], cloud.colours[0, valid]
    vertices["normal"] = cloud.normals[0, valid] / 127
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {caption}",
        f"element vertex {len(vertices)}",
        *(f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz")),
        *(f"property uchar {name}" for name in ("red", "green", "blue")),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()
