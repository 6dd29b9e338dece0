"""One reading of a flows file, kept so that the gate and the tables can be redone without the file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.flows import Camera, Clip, Episode
from pointworld_assets.droid.gate import ClipJoints
from pointworld_assets.droid.measure import ContractError, check_jpeg, measure_gripper, measure_view, read_checked
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.records import Model, Record

JOINT_ARRAYS = ("joint_positions", "joint_velocities", "joint_torques")


class ViewScan(Model):
    serial: str
    extrinsic: list[list[float]]
    measures: dict[str, Any]


class ClipScan(Model):
    id: str
    start: int
    end: int
    joints: dict[str, bytes]
    """Those of `JOINT_ARRAYS` that the clip has, as 11 x 7 little-endian float32."""
    problem: str | None
    measures: dict[str, Any]
    views: list[ViewScan]
    unreadable: bool = False

    @property
    def contract_problem(self) -> str | None:
        """What the measurements alone can tell is judged here, so that it needs no new scan."""
        empty = (f"camera {view.serial}: it has no tracks" for view in self.views if not view.measures["track_count"])
        return self.problem or next(empty, None)

    def for_gate(self) -> ClipJoints:
        return ClipJoints(self.start, self.end, self.joint_array("joint_positions"))

    def joint_array(self, name: str) -> NDArray[np.float32] | None:
        return np.frombuffer(self.joints[name], "<f4").reshape(FRAMES, 7) if name in self.joints else None


class EpisodeScan(Model):
    uuid: str
    task: str
    success: bool | None
    scene_path: str
    timestamps: list[int]
    attributes: dict[str, Any]
    clips: list[ClipScan]
    problem: str | None = None
    """Why its flows file cannot be read."""

    @property
    def has_unreadable_part(self) -> bool:
        return bool(self.problem) or any(clip.unreadable for clip in self.clips)


class ShardScan(Record):
    episodes: list[EpisodeScan]


def scan_episode(path: Path, uuid: str) -> EpisodeScan:
    try:
        return _scan_episode(path, uuid)
    except DamagedError as error:
        blank: dict[str, Any] = {
            "task": "",
            "success": None,
            "scene_path": "",
            "timestamps": [],
            "attributes": {},
            "clips": [],
        }
        return EpisodeScan.model_validate({"uuid": uuid, "problem": _cause(error, path), **blank})


def _cause(error: DamagedError, path: Path) -> str:
    """Tables must not depend on where the file was."""
    return str(error).replace(str(path), "its file").rstrip(".")


def _scan_episode(path: Path, uuid: str) -> EpisodeScan:
    with Episode(path, uuid=uuid) as episode:
        return EpisodeScan(
            uuid=episode.uuid,
            task=episode.task,
            success=episode.success,
            scene_path=episode.scene_path,
            timestamps=episode.canonical_timestamps,
            attributes=episode.attributes,
            clips=[_scan_clip(clip) for clip in episode.clips],
        )


def _scan_clip(clip: Clip) -> ClipScan:
    arrays, measures, views, problem, unreadable = {}, {}, [], None, False
    try:
        arrays = read_checked(clip)
        measures = measure_gripper(arrays)
        views = [_scan_view(camera) for camera in clip.cameras.values()]
        if not views:
            raise ContractError("it has no camera")
    except ContractError as error:
        problem = str(error)
    except DamagedError as error:
        problem, unreadable = _cause(error, clip.episode.path), True
    joints = {}
    for name in sorted(JOINT_ARRAYS):
        with suppress(DamagedError, ValueError, TypeError):
            if (array := arrays[name] if arrays else clip.read(name)).shape == (FRAMES, 7):
                joints[name] = array.astype("<f4").tobytes()
    return ClipScan(
        id=clip.id,
        start=clip.start,
        end=clip.end,
        joints=joints,
        problem=problem,
        measures=measures,
        views=views,
        unreadable=unreadable,
    )


def _scan_view(camera: Camera) -> ViewScan:
    try:
        arrays = read_checked(camera, unread=("scene_colors", "scene_normals"))
        check_jpeg(camera)
    except ContractError as error:
        raise ContractError(f"camera {camera.serial}: {error}") from None
    return ViewScan(serial=camera.serial, extrinsic=arrays["extrinsic"].tolist(), measures=measure_view(arrays))
