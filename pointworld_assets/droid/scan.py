"""Checks and measures a flows file once, so that the gate and the tables can be redone without it."""

from collections.abc import Callable, Collection
from contextlib import suppress
from io import BytesIO
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import (
    HEIGHT,
    ROBOT_FIELDS,
    WIDTH,
    Fields,
    clip_digest,
    digest_pieces,
    encode_field,
    moving_tracks,
    project,
)
from pointworld_assets.droid.flows import TRACKS, Camera, Clip, Episode, declared_arrays
from pointworld_assets.droid.gate import ClipJoints
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.images import open_image
from pointworld_assets.workspace.records import Model, Record

_DEPTH_POINTS = 1000
_FLOAT16_INFINITY = 0x7C00
JOINT_ARRAYS = ("joint_positions", "joint_velocities", "joint_torques")


class ContractError(Exception):
    """The clip is readable, but is not what training code expects."""


def read_checked(group: Clip | Camera) -> dict[str, NDArray[Any]]:
    """The group's declared arrays."""
    arrays = {}
    tracks = None
    for declared in declared_arrays(type(group)):
        name = declared.name
        if name not in group.names:
            raise ContractError(f"{name} is missing")
        arrays[name] = group.read(name)
        shape, dtype = arrays[name].shape, arrays[name].dtype
        if tracks is None and TRACKS in declared.shape and len(shape) > 1:
            tracks = shape[1]
        expected = tuple(tracks if size == TRACKS else size for size in declared.shape)
        if shape != expected:
            raise ContractError(f"{name} has shape {shape}, not {expected}".replace("None", "N"))
        if dtype != declared.dtype:
            raise ContractError(f"{name} has type {dtype}, not {declared.dtype}")
        if not _all_finite(arrays[name]):
            raise ContractError(f"{name} holds NaN or infinity, which are not finite")
    return arrays


def read_jpeg(camera: Camera) -> bytes:
    if "initial_rgb" not in camera.names:
        raise ContractError("initial_rgb is missing")
    try:
        with open_image(jpeg := camera.initial_jpeg) as image:
            found = image.format, image.size
            image.draft("L", (1, 1))  # It still decodes every block, but makes few pixels of them.
            image.load()
    except DamagedError:
        raise ContractError("initial_rgb is not a JPEG that decodes") from None
    if found != ("JPEG", (WIDTH, HEIGHT)):
        raise ContractError(f"initial_rgb is not a JPEG of {WIDTH} x {HEIGHT}")
    return jpeg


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
    digest: str | None = None
    """Of the bytes that a tar would hold. Earlier releases did not record it."""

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


class EpisodeFile(NamedTuple):
    """A flows file on disk, or with `content` in memory."""

    path: Path
    uuid: str
    content: BytesIO | None = None

    def open(self, hidden: Collection[str] = ()) -> Episode:
        return Episode(self.path, uuid=self.uuid, hidden=hidden, content=self.content)


Encoded = tuple[str, list[bytes | memoryview], str]
"""A tar member's field, its bytes in pieces and their XXH3."""
OnSoundClip = Callable[[ClipScan, list[Encoded]], None]


def scan_episode(file: EpisodeFile, on_sound_clip: OnSoundClip = lambda clip, members: None) -> EpisodeScan:
    """`on_sound_clip` gets each clip that meets the contract, with the very bytes that gave its digest."""

    def scan(clip: Clip) -> ClipScan:
        scanned, members = _scan_clip(clip)
        if not scanned.contract_problem:
            on_sound_clip(scanned, members)
        return scanned

    return _read_episode(file, scan)


def outline_episode(file: EpisodeFile) -> EpisodeScan:
    """Only what the gate needs, and each view's `track_count`. It reads no large array, and checks nothing."""
    return _read_episode(file, _outline_clip)


def unreadable_episode(uuid: str, problem: str = "its package lacks its flows file") -> EpisodeScan:
    return EpisodeScan(
        uuid=uuid, task="", success=None, scene_path="", timestamps=[], attributes={}, clips=[], problem=problem
    )


def _cause(error: DamagedError, path: Path) -> str:
    """Tables must not depend on where the file was."""
    return str(error).replace(str(path), "its file").rstrip(".")


def _read_episode(file: EpisodeFile, read_clip: Callable[[Clip], ClipScan]) -> EpisodeScan:
    try:
        with file.open() as episode:
            return EpisodeScan(
                uuid=episode.uuid,
                task=episode.task,
                success=episode.success,
                scene_path=episode.scene_path,
                timestamps=episode.canonical_timestamps,
                attributes=episode.attributes,
                clips=[read_clip(clip) for clip in episode.clips],
            )
    except DamagedError as error:
        return unreadable_episode(file.uuid, _cause(error, file.path))


def _outline_clip(clip: Clip) -> ClipScan:
    views = []
    with suppress(DamagedError):
        for serial, camera in clip.cameras.items():
            views.append(ViewScan(serial=serial, extrinsic=[], measures={"track_count": camera.count_tracks()}))
    joints = _joints(clip, {}, ["joint_positions"])
    return ClipScan(id=clip.id, start=clip.start, end=clip.end, joints=joints, problem=None, measures={}, views=views)


def _scan_clip(clip: Clip) -> tuple[ClipScan, list[Encoded]]:
    arrays, measures, views, members, problem, unreadable = {}, {}, [], [], None, False
    try:
        if clip.key != f"{clip.start}:{clip.end}":
            raise ContractError("its name has leading zeros, so no id can name it")
        arrays = read_checked(clip)
        measures = measure_gripper(arrays)
        cameras = {serial: _read_view(camera) for serial, camera in clip.cameras.items()}
        if not cameras:
            raise ContractError("it has no camera")
        views = [
            ViewScan(serial=serial, extrinsic=view["extrinsic"].tolist(), measures=measure_view(view))
            for serial, view in cameras.items()
        ]
        members = _encode(cameras, arrays)
    except ContractError as error:
        problem = str(error)
    except DamagedError as error:
        problem, unreadable = _cause(error, clip.episode.path), True
    scanned = ClipScan(
        id=clip.id,
        start=clip.start,
        end=clip.end,
        joints=_joints(clip, arrays, sorted(JOINT_ARRAYS)),
        problem=problem,
        measures=measures,
        views=views,
        unreadable=unreadable,
        digest=clip_digest((field, digest) for field, _, digest in members) if members else None,
    )
    return scanned, members


def _encode(cameras: dict[str, Fields], robot: Fields) -> list[Encoded]:
    """In the order of `field_readers`."""
    fields = {f"camera_{serial}_ext_{name}": view[name] for serial, view in cameras.items() for name in sorted(view)}
    fields |= {name: robot[name] for name in ROBOT_FIELDS}
    return [(field, pieces, digest_pieces(pieces)) for field, pieces in starmap(encode_field, fields.items())]


def _joints(clip: Clip, arrays: Fields, names: list[str]) -> dict[str, bytes]:
    """`arrays` are the clip's, if they were read."""
    joints = {}
    for name in names:
        with suppress(DamagedError, ValueError, TypeError):
            if (array := arrays[name] if arrays else clip.read(name)).shape == (FRAMES, 7):
                joints[name] = array.astype("<f4").tobytes()
    return joints


def _read_view(camera: Camera) -> Fields:
    try:
        return {**read_checked(camera), "initial_rgb": read_jpeg(camera)}
    except ContractError as error:
        raise ContractError(f"camera {camera.serial}: {error}") from None
