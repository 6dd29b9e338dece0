"""Checks a clip's arrays against the contract, and measures them."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.cloud import moving_tracks, project
from pointworld_assets.droid.fields import HEIGHT, WIDTH
from pointworld_assets.droid.flows import TRACKS, Camera, Clip, declared_arrays
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.images import open_image

_DEPTH_POINTS = 1000
_FLOAT16_INFINITY = 0x7C00


class ContractError(Exception):
    """The clip is readable, but is not what training code expects."""


def read_checked(group: Clip | Camera, unread: Collection[str] = ()) -> dict[str, NDArray[Any]]:
    """The group's declared arrays. Those in `unread` have only their shape and type checked."""
    arrays = {}
    tracks = None
    for declared in declared_arrays(type(group)):
        name = declared.name
        if name not in group.names:
            raise ContractError(f"{name} is missing")
        if name in unread:
            shape, dtype = group.layout(name)
        else:
            arrays[name] = group.read(name)
            shape, dtype = arrays[name].shape, arrays[name].dtype
        if tracks is None and TRACKS in declared.shape and len(shape) > 1:
            tracks = shape[1]
        expected = tuple(tracks if size == TRACKS else size for size in declared.shape)
        if shape != expected:
            raise ContractError(f"{name} has shape {shape}, not {expected}".replace("None", "N"))
        if dtype != declared.dtype:
            raise ContractError(f"{name} has type {dtype}, not {declared.dtype}")
        if name in arrays and not _all_finite(arrays[name]):
            raise ContractError(f"{name} holds NaN or infinity, which are not finite")
    return arrays


def check_jpeg(camera: Camera) -> None:
    if "initial_rgb" not in camera.names:
        raise ContractError("initial_rgb is missing")
    try:
        with open_image(camera.initial_jpeg) as image:
            found = image.format, image.size
            image.draft("L", (1, 1))  # It still decodes every block, but makes few pixels of them.
            image.load()
    except DamagedError:
        raise ContractError("initial_rgb is not a JPEG that decodes") from None
    if found != ("JPEG", (WIDTH, HEIGHT)):
        raise ContractError(f"initial_rgb is not a JPEG of {WIDTH} x {HEIGHT}")


def measure_gripper(arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
    is_open = arrays["gripper_open"][:, 0]
    steps = np.diff(arrays["gripper_pose"][:, :3].astype(np.float64), axis=0)
    return {
        "grasps": int((is_open[:-1] & ~is_open[1:]).sum()),
        "releases": int((~is_open[:-1] & is_open[1:]).sum()),
        "gripper_path_m": round(float(np.linalg.norm(steps, axis=1).sum()), 6),
    }


def measure_view(arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
    flows = arrays["scene_flows"]
    valid = arrays["scene_visibility"] & arrays["scene_depth_valid_mask"]
    lasting = valid[0] & valid[-1]
    return {
        "track_count": flows.shape[1],
        "valid_fraction": int(np.count_nonzero(valid)) / max(valid.size, 1),
        "moving_fraction": int(np.count_nonzero(moving_tracks(flows) & lasting))
        / (int(np.count_nonzero(lasting)) or 1),
        "depth_error_mm": _depth_error(arrays, valid[0]),
    }


def _depth_error(arrays: dict[str, NDArray[Any]], valid: NDArray[np.bool_]) -> float | None:
    chosen = np.flatnonzero(valid)
    points = arrays["scene_flows"][0, chosen[:: len(chosen) // _DEPTH_POINTS + 1]]
    column, row, depth = project(points, arrays["extrinsic"], arrays["intrinsic"]).T
    column, row = np.rint(column), np.rint(row)
    inside = (depth > 0) & (column >= 0) & (column < WIDTH) & (row >= 0) & (row < HEIGHT)
    measured = arrays["initial_depth"][row[inside].astype(int), column[inside].astype(int)]
    gaps = np.abs(depth[inside] * 1000 - measured)[measured > 0]
    return round(float(np.median(gaps)), 3) if len(gaps) else None


def _all_finite(array: NDArray[Any]) -> bool:
    if array.dtype.kind != "f" or not array.size:
        return True
    if array.dtype == np.float16:
        # Infinity and NaN are the top of each sign's bit patterns, and integer maxima are far faster than isfinite.
        positive, negative = array.view(np.int16).max(), array.view(np.uint16).max()
        return bool(positive < _FLOAT16_INFINITY and negative < 0x8000 | _FLOAT16_INFINITY)
    return bool(np.isfinite(array).all())
