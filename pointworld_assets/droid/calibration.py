"""`<uuid>_cameras.json`: each camera's optimized pose."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.ids import EPISODE
from pointworld_assets.droid.manifest import CAMERAS
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import encodable

CAMERAS_FILE = re.compile(rf"{CAMERAS}/{EPISODE}_cameras\.json", re.ASCII)
_ODD_VALUE = (KeyError, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Calibration:
    scene_path: str
    succeeded: bool
    initial_loss: float | None
    final_loss: float | None
    extrinsics: dict[str, NDArray[np.float32]]
    """World to camera by serial, for the cameras that have one."""


def cameras_name(episode: str) -> str:
    return f"{CAMERAS}/{episode}_cameras.json"


def cameras_digest(episodes: list[str], digests: Mapping[str, str]) -> str:
    """`digests` are those of cameras files, by name."""
    return digest_value([[episode, digests.get(cameras_name(episode))] for episode in episodes])


def read_calibration(root: Path, uuid: str, with_poses: bool = True) -> Calibration:
    """From the home at `root`. The poses take most of the time."""
    try:
        with open(f"{root}/{cameras_name(uuid)}", "rb", buffering=0) as file:
            document = json.loads(file.read())
        if not isinstance(document, dict):
            raise ValueError("it is no JSON object")
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{uuid}_cameras.json is not a readable cameras file ({error})") from error
    summary = document.get("optimization_summary")
    cameras = sorted(document.items()) if with_poses else ()
    poses = {encodable(key): _extrinsic(value) for key, value in cameras if isinstance(value, dict)}
    return Calibration(
        scene_path=encodable(str(document.get("scene_path") or "")),
        succeeded=bool(document.get("optimization_success")),
        initial_loss=_loss(summary, "initial_loss"),
        final_loss=_loss(summary, "final_loss"),
        extrinsics={serial: pose for serial, pose in poses.items() if pose is not None},
    )


def _loss(summary: Any, name: str) -> float | None:
    with suppress(*_ODD_VALUE):
        return float(summary[name])
    return None


def _extrinsic(camera: dict[str, Any]) -> NDArray[np.float32] | None:
    """The check `calibration_agrees` counts the cameras that have none."""
    if "optimized_extrinsics" in camera:
        with suppress(*_ODD_VALUE):
            return np.array(camera["optimized_extrinsics"], np.float32).reshape(4, 4)
    return None
