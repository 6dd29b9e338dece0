"""A clip's points from all its cameras, as one cloud."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import Fields, by_camera

_PLY_VERTEX = np.dtype([("position", "<f4", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])


class Cloud(NamedTuple):
    """Each array is by frame and track."""

    positions: NDArray[np.float16]
    colours: NDArray[np.uint8]
    normals: NDArray[np.int8]
    valid: NDArray[np.bool_]
    cameras: NDArray[np.intp]
    """The number of each track's camera."""


CLOUD_ARRAYS = ("scene_flows", "scene_colors", "scene_normals", "scene_visibility", "scene_depth_valid_mask")


def joined_cloud(fields: Fields) -> Cloud:
    views = [view for _, view in sorted(by_camera(fields).items()) if "scene_flows" in view]
    flows, colours, normals, visible, has_depth = (
        np.concatenate([view[name] for view in views], axis=1) for name in CLOUD_ARRAYS
    )
    cameras = np.repeat(np.arange(len(views)), [view["scene_flows"].shape[1] for view in views])
    return Cloud(flows, colours, normals, visible & has_depth, cameras)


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
