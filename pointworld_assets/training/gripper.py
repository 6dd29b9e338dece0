"""Points on the surface of DROID's gripper, a Robotiq 2F-85, modelled as a cylinder and some boxes.

The figures are millimetres in the gripper's frame, where the fingers point along z and open along x.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.training.tracks import lacks_fields, point_count
from pointworld_assets.workspace.errors import UsageError

Doubles = NDArray[np.float64]
_FLANGE_TURN = 1.57
"""About z, from the flange's frame to the gripper's."""
_BASE_RADIUS, _BASE_HEIGHT = 37.5, 44
_OUTER_JOINT, _INNER_JOINT = np.array([30.6, 0, 62.8]), np.array([12.7, 0, 69.3])
_OUTER_FINGER, _FINGERTIP = np.array([31.7, 0, -1.9]), np.array([34.6, 0, 45.5])
"""Each from the joint of the knuckle that carries it."""
_PLASTIC_NUMBER = 1.324717957244746
"""Steps by its inverse powers cover a square evenly, as the golden ratio does a line."""


class _Shape(NamedTuple):
    """A part's surface, from the joint that it hangs on."""

    low: tuple[float, float, float]
    high: tuple[float, float, float]
    share: float
    """Of the points. It is the real part's surface in square centimetres."""
    joint: Doubles = np.zeros(3)
    origin: Doubles = np.zeros(3)
    tilt: float = 0
    """About its origin, from x towards z."""
    turns: bool = False
    """Its origin goes round the joint with the finger angle."""
    stays_parallel: bool = False
    is_round: bool = False


_BODY = (
    _Shape((-_BASE_RADIUS, -_BASE_RADIUS, 0), (_BASE_RADIUS, _BASE_RADIUS, _BASE_HEIGHT), 330, is_round=True),
    _Shape((-36, -12, _BASE_HEIGHT), (36, 12, 78), 84),
    _Shape((-24, -13, 78), (24, 13, 97.9), 50),
)
_FINGER = (
    _Shape((-7.5, -12, -7.9), (38.3, 12, 12), 28, _OUTER_JOINT, turns=True),
    _Shape((-6, -13.5, -6), (8.9, 13.5, 53.4), 49, _OUTER_JOINT, _OUTER_FINGER, turns=True),
    _Shape((-6, -17, -5), (63, 17, 5), 59, _INNER_JOINT, tilt=np.arctan2(_FINGERTIP[2], _FINGERTIP[0]), turns=True),
    _Shape((-6, -11, -12.5), (23.9, 11, 2), 30, _INNER_JOINT, _FINGERTIP, turns=True, stays_parallel=True),
    _Shape((-7.8, -11, 2), (6, 11, 44), 35, _INNER_JOINT, _FINGERTIP, turns=True, stays_parallel=True),
)


class GripperPoints:
    """A transform that adds `robot_flows` and `robot_normals` (11, n, 3): the same `n` points in each frame."""

    reads_fields = ("gripper_pose", "gripper_positions")

    def __init__(self, n: int = 200) -> None:
        self.n = point_count(self, n)

    def __call__(self, sample: Sample) -> Sample:
        if "to_world" in sample:
            raise UsageError("GripperPoints cannot follow ModelInputs, which gives the gripper's points itself.")
        if not sample.keys() >= set(self.reads_fields):
            raise lacks_fields(self, sample)
        points, normals = gripper_surface(sample["gripper_pose"], sample["gripper_positions"], self.n)
        return sample | {"robot_flows": points, "robot_normals": normals}


def gripper_surface(
    poses: NDArray[Any], angles: NDArray[Any], n: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Points in metres and unit normals, by frame and point, in the frame that the flange's `poses` are in."""
    points, normals = _swings(n)
    poses, angles = np.asarray(poses, np.float64), np.ravel(angles).astype(np.float64)
    weights = np.stack([np.ones_like(angles), np.cos(angles), np.sin(angles)], axis=-1)
    to_world = (_rotation_of(poses[:, 3:]) @ turn_about_z(_FLANGE_TURN)).swapaxes(1, 2)
    placed = np.tensordot(weights, points, 1) @ to_world + poses[:, None, :3]
    return placed.astype(np.float32), (np.tensordot(weights, normals, 1) @ to_world).astype(np.float32)


def _rotation_of(quaternions: Doubles) -> Doubles:
    """From rows of x y z w."""
    units = quaternions / np.linalg.norm(quaternions, axis=-1, keepdims=True)
    crossing = np.cross(np.eye(3), units[:, None, :3])
    return np.asarray(np.eye(3) + 2 * units[:, 3, None, None] * crossing + 2 * crossing @ crossing)


def turn_about_z(angle: float) -> Doubles:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


@lru_cache(8)
def _swings(n: int) -> tuple[Doubles, Doubles]:
    """Points and normals, each as three terms: a constant, and the factors of the finger angle's cosine and sine."""
    shapes = [*((shape, 1) for shape in _BODY), *((shape, side) for side in (1, -1) for shape in _FINGER)]
    bounds = np.cumsum([0, *(shape.share for shape, _ in shapes)])
    counts = np.diff(np.rint(bounds * n / bounds[-1]).astype(int))
    all_points, all_normals = [], []
    for (shape, side), count in zip(shapes, counts, strict=True):
        points, normals = (_on_cylinder if shape.is_round else _on_box)(shape, _spread(count))
        points, normals = _tilted(points, shape.tilt), _tilted(normals, shape.tilt)
        turns_itself = shape.turns and not shape.stays_parallel
        terms = (
            _terms(shape.joint[None], False) + _terms(shape.origin[None], shape.turns) + _terms(points, turns_itself)
        )
        all_points.append(terms * (side, side, 1) / 1000)
        all_normals.append(_terms(normals, turns_itself) * (side, side, 1))
    return np.concatenate(all_points, axis=1), np.concatenate(all_normals, axis=1)


def _terms(vectors: Doubles, turn: bool) -> Doubles:
    """Those of `_swings`, for vectors that turn from x towards z or stay as they are."""
    if not turn:
        return np.stack([vectors, np.zeros_like(vectors), np.zeros_like(vectors)])
    return np.stack([vectors * (0, 1, 0), vectors * (1, 0, 1), vectors[:, ::-1] * (-1, 0, 1)])


def _tilted(vectors: Doubles, angle: float) -> Doubles:
    return np.tensordot([1, np.cos(angle), np.sin(angle)], _terms(vectors, True), 1)


def _spread(count: int) -> Doubles:
    """So many points that fill the unit cube evenly. No chance is involved."""
    steps = np.arange(count) + 0.5
    return np.stack([steps / max(count, 1), steps / _PLASTIC_NUMBER % 1, steps / _PLASTIC_NUMBER**2 % 1], axis=-1)


def _pick(areas: list[float], places: Doubles) -> NDArray[np.intp]:
    """The face that each of these numbers from 0 to 1 stands for."""
    return np.searchsorted(np.cumsum(areas) / sum(areas), places)


def _on_box(shape: _Shape, spread: Doubles) -> tuple[Doubles, Doubles]:
    size = np.subtract(shape.high, shape.low)
    axes, is_far = np.divmod(_pick(np.repeat(size.prod() / size, 2).tolist(), spread[:, 0]), 2)
    on_face = np.column_stack([is_far, spread[:, 1:]])
    places = np.take_along_axis(on_face, (np.arange(3) - axes[:, None]) % 3, axis=1)
    return shape.low + places * size, np.eye(3)[axes] * (2 * is_far[:, None] - 1)


def _on_cylinder(shape: _Shape, spread: Doubles) -> tuple[Doubles, Doubles]:
    radius, height = shape.high[0], shape.high[2]
    faces = _pick([radius / 2, height, radius / 2], spread[:, 0])  # The bottom, the side and the top.
    is_side, turn = faces == 1, 2 * np.pi * spread[:, 1]
    outwards = np.column_stack([np.cos(turn), np.sin(turn), np.zeros(len(turn))])
    points = outwards * radius * np.where(is_side, 1, np.sqrt(spread[:, 2]))[:, None]
    points[:, 2] = height * np.where(is_side, spread[:, 2], faces / 2)
    return points, np.where(is_side[:, None], outwards, np.outer(faces - 1, [0, 0, 1]))
