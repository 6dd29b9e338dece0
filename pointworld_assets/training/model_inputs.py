"""From a stored clip to what PointWorld's model takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import Cloud, as_float32, joined_cloud, squared_lengths
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.training.augmenting import Change, Floats, jittered, outside_spheres
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.training.draws import generator_for, is_training, raw_bits
from pointworld_assets.training.gripper import GripperPoints, gripper_surface
from pointworld_assets.training.tracks import TrackTransform, lacks_fields, point_count

_BOUND, _VOXEL, _MOVED = 3.0, 0.015, 0.005
"""In metres."""
_ROBOT_COLOUR = (1, 0, 1)
_ROBOT_FIELDS = (*GripperPoints.reads_fields, "gripper_open")
_VOXEL_BITS, _TRACK_BITS = 26, 22
"""The bounds hold 401 voxels along each axis, and two cameras have under 4 million tracks."""
_MOST_PRODUCTS = 1 << 18
"""OpenBLAS does a matrix product of up to so many multiplications in the calling thread, and in the cache."""


class ModelInputs(TrackTransform):
    """A transform that prepares a clip as PointWorld's trainer does, with fixed shapes.

    With n `scene_points` and m `robot_points`, it gives `scene_flows` (11, n, 3), `valid` and `moved` (11, n),
    `scene_features` (n, 31), `robot_flows` and `robot_normals` (11, m, 3) and `robot_features` (11, m, 16).
    `valid[0]` is false only for padding, which is zero. `cameras` is as for `SamplePoints`.

    Points, `gripper_pose` and `extrinsic` are in the sample's own frame, which `to_world` (4, 4) undoes.
    `augment` applies only to the train split, and never in an evaluation.
    """

    def __init__(
        self, scene_points: int = 12000, robot_points: int = 200, cameras: bool = False, augment: bool = False
    ) -> None:
        super().__init__(scene_points, cameras)
        self.robot_points = point_count(self, robot_points)
        self.augment = augment
        self.reads_fields = (*self.reads_fields, *_ROBOT_FIELDS)

    def __call__(self, sample: Sample, rng: np.random.Generator | None = None) -> Sample:
        views, rng = self.views(sample), rng or generator_for(sample["__key__"])
        if not sample.keys() >= set(_ROBOT_FIELDS):
            raise lacks_fields(self, sample)
        training = is_training(otherwise=self.augment)
        augments = self.augment and training
        cloud, poses = joined_cloud(sample, looks_of=slice(1)), sample["gripper_pose"]
        robot, robot_normals = gripper_surface(poses, sample["gripper_positions"], self.robot_points)

        chosen = _choose_tracks(cloud, robot[0], self.n, rng, training)
        first = as_float32(cloud.positions[0].take(chosen, axis=0))
        centre = _mean_of(first, robot[0])
        if augments:
            chosen = chosen[outside_spheres(first, robot, rng)]
        flows = as_float32(cloud.positions.take(chosen, axis=1))
        moved = moved_points(flows)
        colours = cloud.colours[0].take(chosen, axis=0) / np.float32(255)
        normals = _unit(cloud.normals[0].take(chosen, axis=0).astype(np.float32))

        change = Change.drawn(rng) if augments else Change()
        turn = change.of_directions.T.astype(np.float32)
        to_world = np.eye(4)
        to_world[:3] = np.column_stack([change.of_directions.T / change.scale, centre])

        def placed(points: NDArray[Any]) -> Floats:
            # Tiled, since NumPy broadcasts slowly over a last axis of three.
            return np.asarray((points - np.tile(centre, (points.shape[-2], 1))) @ (turn * change.scale), np.float32)

        flows, robot, robot_normals = placed(flows), placed(robot), robot_normals @ turn
        is_open = np.ravel(sample["gripper_open"]).astype(np.float32)
        columns = [flows[0], jittered(colours, rng) if augments else colours, normals @ turn]
        columns += [np.broadcast_to(is_open, (len(chosen), FRAMES)), _nearest_distances(flows[0], robot).T]
        inputs = self.other_fields(sample) | {
            "scene_flows": self.padded(flows),
            "valid": self.padded(cloud.valid.take(chosen, axis=1)),
            "moved": self.padded(moved),
            "scene_features": self.padded(np.concatenate(columns, axis=1)[None])[0],
            "robot_flows": robot,
            "robot_normals": robot_normals,
            "robot_features": _robot_features(robot, robot_normals, is_open),
            "gripper_pose": np.hstack([placed(poses[:, :3]), change.of_quaternions(poses[:, 3:])], dtype=np.float32),
            "to_world": to_world.astype(np.float32),
        }
        if self.cameras:
            inputs |= self.camera_fields(views, cloud.cameras, chosen)
            inputs["extrinsic"] = (inputs["extrinsic"] @ to_world).astype(np.float32)
        return inputs


def moved_points(flows: NDArray[Any]) -> NDArray[np.bool_]:
    """By frame and point: whether it is over 5 mm from where it was in the frame before."""
    moved = np.zeros(flows.shape[:2], bool)
    moved[1:] = squared_lengths(flows[1:] - flows[:-1]) > _MOVED**2
    return moved


def _choose_tracks(
    cloud: Cloud, robot: Floats, most: int, rng: np.random.Generator, training: bool
) -> NDArray[np.intp]:
    """In order. They are valid in the first frame, stay within the bounds, and each have a voxel to themselves."""
    tracks = np.flatnonzero(cloud.valid[0])
    first = as_float32(cloud.positions[0])
    centre = np.tile(_mean_of(first.take(tracks, axis=0), robot), (len(first), 1))
    tracks = tracks[_stay_near(cloud.positions, centre)[tracks]]
    tracks = _one_per_voxel((first - centre).take(tracks, axis=0), tracks, rng if training else None)
    if len(tracks) > most:
        tracks = tracks[np.argpartition(raw_bits(rng, len(tracks)), most)[:most]]
    return np.sort(tracks)


def _mean_of(scene: Floats, robot: Floats) -> Floats:
    points = np.concatenate([scene, robot])
    return np.array([axis.mean(dtype=np.float64) for axis in points.T], np.float32)


def _stay_near(flows: NDArray[Any], centre: Floats) -> NDArray[np.bool_]:
    inside = np.ones(centre.shape, bool)
    for extreme in _extremes(flows):
        inside &= np.abs(as_float32(extreme) - centre) <= _BOUND
    return np.asarray(inside[:, 0] & inside[:, 1] & inside[:, 2])


def _extremes(flows: NDArray[Any]) -> list[NDArray[Any]]:
    """Values of each track, among which are its least and its greatest."""
    if flows.dtype != np.float16:
        return [flows.min(axis=0), flows.max(axis=0)]
    # NumPy compares float16 slowly. Its bits are in the order of its size, within each sign.
    signed, unsigned = flows.view(np.int16), flows.view(np.uint16)
    return [bits.view(np.float16) for bits in (signed.min(axis=0), signed.max(axis=0), unsigned.max(axis=0))]


def _one_per_voxel(points: Floats, tracks: NDArray[np.intp], rng: np.random.Generator | None) -> NDArray[np.intp]:
    """A random one with `rng`, else the first. One sort does it, on numbers that hold voxel, chance and track."""
    reach = round(_BOUND / _VOXEL)
    x, y, z = (np.floor(points / np.float32(_VOXEL)).clip(-reach, reach) + reach).astype(np.uint64).T
    width, below_voxel = np.uint64(2 * reach + 1), np.uint64(64 - _VOXEL_BITS)
    keys = ((x * width + y) * width + z) << below_voxel | tracks.astype(np.uint64)
    if rng:
        keys |= raw_bits(rng, len(keys)) >> np.uint64(_VOXEL_BITS + _TRACK_BITS) << np.uint64(_TRACK_BITS)
    keys.sort()
    voxels = keys >> below_voxel
    is_first = np.ones(len(keys), bool)
    is_first[1:] = voxels[1:] != voxels[:-1]
    return np.asarray(keys[is_first] & np.uint64(2**_TRACK_BITS - 1), np.intp)


def _unit(vectors: Floats) -> Floats:
    """A normal that was stored as zero stays zero. Any other has a length of at least 1."""
    return np.asarray(vectors / np.sqrt(np.maximum(squared_lengths(vectors), 1))[:, None], np.float32)


def _nearest_distances(points: Floats, robot: Floats) -> Floats:
    """By frame and point, to the nearest of that frame's robot points.

    A squared distance is |p|² - 2 p·r + |r|², whose last two terms are one matrix product. It is taken from the
    gripper's middle, so that small distances are no difference of large numbers.
    """
    middles = robot.mean(axis=1, keepdims=True)
    near = robot - middles
    factors = np.concatenate([-2 * near, squared_lengths(near)[..., None]], axis=-1)
    lifted = np.ones((FRAMES, 4, len(points)), np.float32)
    np.subtract(np.ascontiguousarray(points.T), middles.swapaxes(1, 2), out=lifted[:, :3])
    squares = np.square(lifted[:, :3]).sum(axis=1)
    block = max(1, _MOST_PRODUCTS // factors[0].size)
    for start in range(0, len(points), block):
        squares[:, start : start + block] += (factors @ lifted[..., start : start + block]).min(axis=1)
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _robot_features(robot: Floats, normals: Floats, is_open: Floats) -> Floats:
    velocities = np.gradient(robot, axis=0)
    colours = np.broadcast_to(np.array(_ROBOT_COLOUR, np.float32), robot.shape)
    opened = np.broadcast_to(is_open[:, None, None], (*robot.shape[:2], 1))
    return np.concatenate([robot, colours, normals, opened, velocities, np.gradient(velocities, axis=0)], axis=-1)
