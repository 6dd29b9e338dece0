"""Synthetic episodes: a scene, and the flows file, cameras file and recording that show it."""

import io
import json
import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pointworld_assets.droid.fields import HEIGHT, WIDTH
from pointworld_assets.droid.flows import write_clip
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.droid.recording import CLOCK, JOINTS, SKIPPED

Floats = NDArray[np.float32]

INTRINSIC = np.array([[230, 0, WIDTH / 2], [0, 230, HEIGHT / 2], [0, 0, 1]], np.float32)
_LIGHT = np.array([0.3, -0.35, 0.89], np.float32)
_PIXELS = np.stack([*np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), np.ones((HEIGHT, WIDTH))], -1).reshape(-1, 3)
_RAYS = (_PIXELS @ np.linalg.inv(INTRINSIC).T).astype(np.float32)
_ROOM = np.array([[-1.2, -1.4, -0.7], [1.9, 1.4, 1.6]], np.float32)
_SERIALS = ("20000001", "20000002")
# Real recordings begin and end with about so many rows whose commands were never sent.
_UNSENT_FIRST, _UNSENT_LAST = 16, 5
_VELOCITY_UNITS = {"joint": 0.2, "cartesian": (0.075, 0.075, 0.075, 0.15, 0.15, 0.15), "gripper": 0.25}
"""How far a velocity of 1 goes in one row."""


@dataclass(frozen=True)
class Box:
    centres: Floats
    """One position per frame of the clip."""
    half_size: tuple[float, float, float]
    colour: tuple[int, int, int]


def look_at(eye: tuple[float, float, float], target: tuple[float, float, float]) -> Floats:
    """A world-to-camera matrix in OpenCV's axes."""
    forward = np.subtract(target, eye) / np.linalg.norm(np.subtract(target, eye))
    right = np.cross(forward, [0, 0, 1]) / np.linalg.norm(np.cross(forward, [0, 0, 1]))
    rotation = np.stack([right, np.cross(forward, right), forward])
    return np.block([[rotation, -rotation @ np.array(eye)[:, None]], [np.zeros(3), 1]]).astype(np.float32)


def tabletop(gripper: Floats, closed: NDArray[np.bool_], block: Floats, look: int) -> list[Box]:
    """A table with clutter, a gripper on its path, and the block that it moves."""
    rng = np.random.default_rng(look)

    def fixed(*centre: float) -> Floats:
        return np.tile(np.array(centre, np.float32), (FRAMES, 1))

    def on_gripper(sideways: Any, up: float) -> Floats:
        return np.asarray(gripper + np.outer(sideways, [0, 1, 0]) + [0, 0, up], np.float32)

    def colour() -> tuple[int, int, int]:
        red, green, blue = rng.permutation([rng.integers(190, 245), rng.integers(50, 190), rng.integers(35, 80)])
        return int(red), int(green), int(blue)

    gap = np.where(closed, 0.038, 0.062)
    boxes = [
        Box(fixed(0.5, 0, -0.03), (0.42, 0.6, 0.03), (int(rng.integers(175, 215)), 160, int(rng.integers(105, 150)))),
        Box(block, (0.03, 0.03, 0.03), colour()),
        Box(on_gripper(gap, 0.03), (0.012, 0.007, 0.045), (45, 45, 52)),
        Box(on_gripper(-gap, 0.03), (0.012, 0.007, 0.045), (45, 45, 52)),
        Box(on_gripper(0, 0.09), (0.025, 0.075, 0.02), (70, 72, 80)),
        Box(on_gripper(0, 0.36), (0.03, 0.03, 0.25), (238, 238, 242)),
    ]
    for side in (-0.3, 0.0, 0.3):
        width, depth, height = rng.uniform(0.025, 0.065, 3).tolist()
        boxes.append(Box(fixed(rng.uniform(0.7, 0.82), side, height), (width, depth, height), colour()))
    return boxes


def open_drawer(block: Floats) -> list[Box]:
    """A low chest, with its drawer pulled out around this place of the block."""
    parts = [
        ((0.15, 0, 0.02), (0.07, 0.095, 0.05), (110, 72, 44)),
        ((0, 0.08, -0.005), (0.08, 0.005, 0.025), (222, 196, 150)),
        ((0, -0.08, -0.005), (0.08, 0.005, 0.025), (222, 196, 150)),
        ((-0.085, 0, -0.005), (0.006, 0.095, 0.025), (110, 72, 44)),
        ((-0.098, 0, 0), (0.008, 0.03, 0.005), (200, 200, 205)),
    ]
    return [Box(np.tile(block + np.array(at, np.float32), (FRAMES, 1)), size, colour) for at, size, colour in parts]


def render(boxes: list[Box], extrinsic: Floats, tracks: int, rng: np.random.Generator) -> dict[str, Any]:
    """Everything that a camera group of a flows file holds."""
    rotation = extrinsic[:3, :3]
    eye = -rotation.T @ extrinsic[:3, 3]
    rays = np.ascontiguousarray((_RAYS @ rotation).T)
    reach = 1 / np.where(rays == 0, np.float32(1e-9), rays)
    exits = np.maximum((_ROOM[0] - eye)[:, None] * reach, (_ROOM[1] - eye)[:, None] * reach)
    depth, axis, owner = exits.min(0), exits.argmin(0), np.zeros(rays.shape[1], np.intp)
    for number, box in enumerate(boxes, 1):
        middle = (box.centres[0] - eye)[:, None] * reach
        spread = np.array(box.half_size, np.float32)[:, None] * np.abs(reach)
        entries = middle - spread
        entry = entries.max(0)
        hit = np.flatnonzero((entry < (middle + spread).min(0)) & (entry > 0) & (entry < depth))
        depth[hit], axis[hit], owner[hit] = entry[hit], entries[:, hit].argmax(0), number
    points = eye + rays.T * depth[:, None]
    normals = np.eye(3, dtype=np.float32)[axis] * -np.sign(rays.T)
    shade = (0.72 + 0.28 * (normals @ _LIGHT)) * np.where(owner == 1, 1 - 0.05 * (np.floor(points[:, 1] * 10) % 2), 1)
    rgb = (np.array([(150, 165, 185), *(box.colour for box in boxes)])[owner] * shade[:, None]).astype(np.uint8)
    picture = io.BytesIO()
    Image.fromarray(rgb.reshape(HEIGHT, WIDTH, 3)).save(picture, "JPEG", quality=90)

    # Half again as likely on what moves, so that small clips still show motion.
    odds = np.where((owner > 1) & (owner < 7), 1.5, 1)
    chosen = np.sort(np.argsort(rng.exponential(size=len(odds)) / odds)[:tracks])
    shifts = np.stack([np.zeros((FRAMES, 3), np.float32), *(box.centres - box.centres[0] for box in boxes)], 1)
    shape = (FRAMES, len(chosen), 3)
    # Sensor noise, at a level that makes the files compress about as little as the real ones.
    wobble = (rng.random(shape, np.float32) - 0.5) * 0.003
    wobble[0] = 0
    return {
        "scene_flows": (points[chosen] + shifts[:, owner[chosen]] + wobble).astype(np.float16),
        "scene_colors": (rgb[chosen] + rng.integers(-24, 25, shape, np.int16)).clip(0, 255).astype(np.uint8),
        "scene_normals": (normals[chosen] * 100 + rng.integers(-27, 28, shape, np.int8)).astype(np.int8),
        "scene_visibility": rng.random(shape[:2], np.float32) > 0.03,
        "scene_depth_valid_mask": rng.random(shape[:2], np.float32) > 0.03,
        "intrinsic": INTRINSIC,
        "extrinsic": extrinsic,
        "initial_depth": np.rint(depth * 1000).astype(np.uint16).reshape(HEIGHT, WIDTH),
        "initial_rgb": picture.getvalue(),
    }


@dataclass(frozen=True)
class EpisodeSpec:
    lab: str
    number: int
    task: str = "move the block across the table"
    frames: int = 21
    stride: int = 2
    tracks: int = 600
    cameras: int = 2
    success: bool = True
    has_trajectory: bool = True
    jitter_frame: int | None = None
    """A frame whose nearest row by the clock is the one before."""
    shifted_start: int | None = None
    """The start of a clip whose joints come from two frames later: a true misfit."""
    dropped_at: int | None = None
    """The first frame after the camera lost two, from which on all frames are two rows late."""
    gzipped: bool = False
    """Its large arrays are stored with gzip."""
    recording_bytes: int = 0
    """Its recording is filled up to about this size, with readings that nothing here uses."""
    instructions: tuple[str, ...] = ()
    drawer_at: int | None = None
    """An open drawer stands where the block starts (0) or ends (-1)."""
    flange_m: float = 0
    """How far above the fingers `gripper_pose` lies."""

    @property
    def time(self) -> datetime:
        return datetime(2023, 6, 1, 9) + timedelta(minutes=7 * self.number)

    @property
    def uuid(self) -> str:
        return f"{self.lab}+synth000+{self.time:%Y-%m-%d-%Hh-%Mm-%Ss}"

    @property
    def scene_id(self) -> int:
        """A lab's episodes share a scene if their numbers are close."""
        return zlib.crc32(f"{self.lab} {self.number // 2}".encode())

    @property
    def folder(self) -> str:
        outcome = "success" if self.success else "failure"
        return f"{self.lab}/{outcome}/{self.time:%Y-%m-%d}/{self.time.ctime().replace(' ', '_')}"

    @property
    def clip_keys(self) -> list[str]:
        if self.frames < FRAMES:
            return [f"0:{self.frames}"] if self.frames else []
        return [f"{start}:{start + FRAMES}" for start in range(0, self.frames - FRAMES + 1, 5)]

    @property
    def clip_ids(self) -> list[str]:
        return [f"{self.uuid}-{key}" for key in self.clip_keys]


class SyntheticEpisode:
    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec = spec
        self._seed = zlib.crc32(spec.uuid.encode())
        rng = np.random.default_rng(self._seed)
        count = spec.stride * (spec.frames + 3)
        phase = np.linspace(0, 1, count)
        self._clock = 1_690_000_000_000 + np.cumsum(rng.integers(64, 79, count))
        swing = np.sin(phase[:, None] * rng.uniform(2, 5, 7) + rng.uniform(0, 6, 7))
        self._joints = (0.6 * swing + 0.4 * phase[:, None]).astype(np.float32)
        self._rows = spec.stride * np.arange(spec.frames)
        if spec.jitter_frame is not None:
            self._rows[spec.jitter_frame] -= 1
        if spec.dropped_at is not None:
            self._rows[spec.dropped_at :] += 2
        self._timestamps = self._clock[self._rows] - rng.integers(4, 28, spec.frames)

        # Reach down, grasp, carry the block over, and let go.
        x, y = rng.uniform(0.36, 0.55), rng.choice([-1, 1]) * rng.uniform(0.12, 0.22)
        stops = np.array([[x - 0.1, y / 2, 0.2], [x, y, 0.03], [x, 0, 0.17], [x + 0.04, -y, 0.03], [x, -y, 0.18]])

        def along(at: Any) -> Any:
            return np.stack([np.interp(at, [0, 0.25, 0.5, 0.8, 1], axis) for axis in stops.T], -1).astype(np.float32)

        self._gripper, self._block = along(phase), along(phase.clip(0.25, 0.8))
        self._flange = self._gripper + np.array([0, 0, spec.flange_m], np.float32)
        self._closed = (phase >= 0.25) & (phase <= 0.8)
        eyes = [(rng.uniform(-0.15, 0.05), side * rng.uniform(0.25, 0.45), rng.uniform(0.35, 0.5)) for side in (1, -1)]
        self._extrinsics = {
            serial: look_at(eye, (0.52, 0, 0.06)) for serial, eye in zip(_SERIALS[: spec.cameras], eyes, strict=False)
        }
        self._scene_path = f"gs://gresearch/robotics/droid_raw/1.0.1/{spec.folder}/"

    def write_trajectory(self, root: Path) -> None:
        path = root / self.spec.folder / "trajectory.h5"
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.create_dataset(JOINTS, data=self._joints.astype(np.float64), chunks=(1, 7))
            file.create_dataset(CLOCK, data=self._clock, chunks=(1,))
            pose = np.hstack([self._flange, np.tile([np.pi, 0, 0], (len(self._gripper), 1))])
            for name, array in {"joint": self._joints, "cartesian": pose, "gripper": self._closed}.items():
                file[f"action/{name}_position"] = positions = array.astype(np.float64)
                file[f"action/{name}_velocity"] = (np.gradient(positions, axis=0) / _VELOCITY_UNITS[name]).clip(-1, 1)
                if name != "joint":
                    file[f"action/target_{name}_position"] = np.concatenate([positions[1:], positions[-1:]])
            rows = np.arange(len(self._clock))
            file[SKIPPED] = (rows < _UNSENT_FIRST) | (rows >= len(rows) - _UNSENT_LAST)
            if (lacking := self.spec.recording_bytes - file.id.get_filesize()) > 0:
                filling = np.random.default_rng(self._seed).random((len(rows), lacking // (8 * len(rows)) + 1))
                file.create_dataset("observation/filling", data=filling, chunks=(1, filling.shape[1]))

    def cameras_file(self) -> bytes:
        document = {
            "uuid": self.spec.uuid,
            "scene_path": self._scene_path,
            "optimization_success": True,
            "optimization_summary": {"initial_loss": 0.25, "final_loss": 0.02 + self._seed % 70 / 1000},
        }
        poses = {serial: {"optimized_extrinsics": pose.tolist()} for serial, pose in self._extrinsics.items()}
        return json.dumps(document | poses).encode()

    def write_flows(self, path: Path) -> None:
        spec, rng = self.spec, np.random.default_rng(self._seed)
        with h5py.File(path, "w") as file:
            file.attrs.update(
                uuid=spec.uuid,
                domain="droid",
                lab=spec.lab,
                user="synthetic operator",
                scene_id=spec.scene_id,
                building=f"{spec.lab} hall",
                robot_serial=f"synthetic-{spec.lab.lower()}",
                scene_path=self._scene_path,
                success=spec.success,
                current_task=spec.task,
                trajectory_length=len(self._clock),
                canonical_timestamps=json.dumps(self._timestamps.tolist()),
            )
            file.create_group("has_gripper_movement").attrs.update(dict.fromkeys(spec.clip_keys, True))
            for key in spec.clip_keys:
                start, end = map(int, key.split(":"))
                rows = self._rows[np.minimum(np.arange(start, start + FRAMES), end - 1)]
                joints = self._joints[rows + (2 * spec.stride if start == spec.shifted_start else 0)]
                closed = self._closed[rows]
                boxes = tabletop(self._gripper[rows], closed, self._block[rows], self._seed)
                boxes += [] if spec.drawer_at is None else open_drawer(self._block[spec.drawer_at])
                robot = {
                    "joint_positions": joints,
                    "joint_velocities": np.gradient(joints, axis=0) * 7,
                    "joint_torques": np.cos(joints) * 3,
                    "gripper_pose": np.hstack(
                        [self._flange[rows], np.tile(np.array([1, 0, 0, 0], np.float32), (FRAMES, 1))]
                    ),
                    "gripper_positions": closed.astype(np.float32) * np.float32(0.5),
                    "gripper_open": ~closed[:, None],
                }
                views = {
                    f"camera_{serial}_ext": render(boxes, pose, spec.tracks + int(rng.integers(0, 50)), rng)
                    for serial, pose in self._extrinsics.items()
                }
                write_clip(file, key, robot, views, spec.gzipped)
