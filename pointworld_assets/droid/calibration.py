"""`<uuid>_cameras.json`: each camera's optimized pose."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.manifest import CAMERAS
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value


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


def read_calibration(path: Path) -> Calibration:
    try:
        document = json.loads(path.read_bytes())
        summary = document.get("optimization_summary") or {}
        initial, final = (summary.get(name) for name in ("initial_loss", "final_loss"))
        return Calibration(
            scene_path=str(document.get("scene_path", "")),
            succeeded=bool(document.get("optimization_success")),
            initial_loss=None if initial is None else float(initial),
            final_loss=None if final is None else float(final),
            extrinsics={
                serial: np.array(camera["optimized_extrinsics"], np.float32).reshape(4, 4)
                for serial, camera in sorted(document.items())
                if isinstance(camera, dict) and camera.get("optimized_extrinsics") is not None
            },
        )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path.name} is not a readable cameras file ({error})") from error
