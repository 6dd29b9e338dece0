"""Writes clips as the release's flows files hold it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.ids import CLIP_KEY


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


def copy_clips(episode: Episode, target: Path, keys: set[str]) -> None:
    with h5py.File(target, "w", locking=False) as copy:
        copy.attrs.update(episode.h5.attrs)
        for name in episode.h5:
            if name in keys or not CLIP_KEY.fullmatch(name):
                episode.h5.copy(name, copy)
                # Groups such as has_gripper_movement hold an attribute per clip.
                for key in [key for key in copy[name].attrs if CLIP_KEY.fullmatch(key) and key not in keys]:
                    del copy[name].attrs[key]
