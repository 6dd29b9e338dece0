"""Writes a clip as the release's flows files hold it."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from pointworld_assets.release.flows import FRAMES


def write_clip(file: Any, key: str, robot: Mapping[str, Any], cameras: Mapping[str, Mapping[str, Any]]) -> None:
    """`cameras` holds each camera group's arrays, and its JPEG as bytes."""
    clip = file.create_group(key)
    clip.attrs["demo_length"] = FRAMES
    for name, array in robot.items():
        _write(clip, name, array)
    for group_name, arrays in cameras.items():
        group = clip.create_group(group_name)
        for name, array in arrays.items():
            _write(group, name, array)


def _write(group: Any, name: str, value: Any) -> None:
    if isinstance(value, bytes):
        dataset = group.create_dataset(name, (1,), h5py.vlen_dtype(np.uint8))
        dataset[0] = np.frombuffer(value, np.uint8)
    else:
        dataset = group.create_dataset(name, data=value, compression="gzip" if name == "initial_depth" else None)
    dataset.attrs["write_complete"] = True
