"""One reading of a flows file, kept so that the gate and the tables can be redone without the file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.flows import FRAMES, Camera, Clip, Episode
from pointworld_assets.droid.measure import ContractError, check_jpeg, measure_gripper, measure_view, read_checked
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


class ShardScan(Record):
    episodes: list[EpisodeScan]


def scan_episode(path: Path, uuid: str) -> EpisodeScan:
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
    arrays, measures, views, problem = {}, {}, [], None
    try:
        arrays = read_checked(clip)
        measures = measure_gripper(arrays)
        views = [_scan_view(camera) for camera in clip.cameras.values()]
        if not views:
            raise ContractError("it has no camera")
    except ContractError as error:
        problem = str(error)
    joints = {}
    for name in set(JOINT_ARRAYS).intersection(clip.names):
        array = arrays[name] if arrays else clip.read(name)
        if array.shape == (FRAMES, 7):
            with suppress(ValueError, TypeError):
                joints[name] = array.astype("<f4").tobytes()
    joints = dict(sorted(joints.items()))
    return ClipScan(
        id=clip.id, start=clip.start, end=clip.end, joints=joints, problem=problem, measures=measures, views=views
    )


def _scan_view(camera: Camera) -> ViewScan:
    try:
        arrays = read_checked(camera, unread=("scene_colors", "scene_normals"))
        check_jpeg(camera)
    except ContractError as error:
        raise ContractError(f"camera {camera.serial}: {error}") from None
    return ViewScan(serial=camera.serial, extrinsic=arrays["extrinsic"].tolist(), measures=measure_view(arrays))
