"""A synthetic tabletop, ray-cast so that its points, depth and picture agree exactly."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pointworld_assets.droid.fields import FRAMES, HEIGHT, WIDTH

Floats = NDArray[np.float32]

INTRINSIC = np.array([[230, 0, WIDTH / 2], [0, 230, HEIGHT / 2], [0, 0, 1]], np.float32)
_LIGHT = np.array([0.3, -0.35, 0.89], np.float32)
_PIXELS = np.stack([*np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), np.ones((HEIGHT, WIDTH))], -1).reshape(-1, 3)
_RAYS = (_PIXELS @ np.linalg.inv(INTRINSIC).T).astype(np.float32)
_ROOM = np.array([[-1.2, -1.4, -0.7], [1.9, 1.4, 1.6]], np.float32)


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
