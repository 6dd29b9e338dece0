"""A clip in 3D. Every frame is sent once, and playing only shows and hides them."""

from functools import partial
from typing import Any

import numpy as np
import viser
from numpy.typing import NDArray
from viser.transforms import SO3

from pointworld_assets.droid.fields import (
    HEIGHT,
    MOVING_METRES,
    WIDTH,
    Cloud,
    Fields,
    by_camera,
    joined_cloud,
    moving_tracks,
)
from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.training.gripper import gripper_surface
from pointworld_assets.workspace.images import decode_image

COLOURINGS = ("image", "camera", "motion")
_CAMERA_COLOURS = np.array([(76, 155, 232), (232, 179, 57), (63, 185, 132), (139, 107, 184)], np.uint8)
_STILL, _FASTEST, _GRIPPER = np.array((70, 80, 110)), np.array((255, 220, 40)), (0, 230, 255)
_MOST_TRAILS = 50
_GRIPPER_POINTS, _GRIPPER_POINT_SIZE = 2000, 0.004


class Scene:
    def __init__(self, client: viser.ClientHandle) -> None:
        self._client = client
        self._frames: list[Any] = []
        self._trails: list[Any] = []
        self._fixed: list[Any] = []

    def clear(self) -> None:
        for node in (*self._frames, *self._trails, *self._fixed):
            node.remove()
        self._frames, self._trails, self._fixed = [], [], []

    def draw(self, fields: Fields, colouring: str, hide_invalid: bool) -> None:
        scene, cloud = self._client.scene, joined_cloud(fields)
        colours, size = _colours(cloud, colouring), _point_size(cloud)
        gripper, normals = gripper_surface(fields["gripper_pose"], fields["gripper_positions"], _GRIPPER_POINTS)
        shaded = (np.array(_GRIPPER) * (0.75 + 0.25 * normals[..., 2:])).astype(np.uint8)
        for t in range(FRAMES):
            shown = cloud.valid[t] if hide_invalid else slice(None)
            frame = scene.add_frame(f"/frame{t}", show_axes=False, visible=False)
            add_points = partial(scene.add_point_cloud, point_shading="flat")
            add_points(f"/frame{t}/scene", cloud.positions[t, shown], colours[t, shown], point_size=size)
            add_points(f"/frame{t}/gripper", gripper[t], shaded[t], point_size=_GRIPPER_POINT_SIZE)
            self._frames.append(frame)
        moving = np.flatnonzero(moving_tracks(cloud.positions) & cloud.valid[0] & cloud.valid[-1])
        moving = moving[:: len(moving) // _MOST_TRAILS + 1]
        for t in range(FRAMES - 1):
            steps = cloud.positions[t : t + 2, moving[cloud.valid[t, moving] & cloud.valid[t + 1, moving]]]
            self._trails.append(self._lines(f"/trail{t}", steps.swapaxes(0, 1), (255, 235 - 20 * t, 40 + 18 * t), 1.5))
        flange = fields["gripper_pose"][:, :3]
        path = self._lines("/path", np.stack([flange[:-1], flange[1:]], axis=1), _GRIPPER, 4)
        cameras = (self._camera(number, view) for number, view in enumerate(by_camera(fields).values()))
        self._fixed = [path, *cameras]

    def show_frame(self, frame: int) -> None:
        with self._client.atomic():
            for t, points in enumerate(self._frames):
                points.visible = t == frame
            for t, trail in enumerate(self._trails):
                trail.visible = t < frame

    def frame_view(self, fields: Fields) -> None:
        """From behind and above the clip's own cameras, so that they are in the picture."""
        cloud = joined_cloud(fields)
        points = cloud.positions[0, cloud.valid[0]].astype(np.float64)
        centre = np.median(points, axis=0) if len(points) else np.zeros(3)
        offsets = np.array([_pose(view)[1] - centre for view in by_camera(fields).values()])
        reach, side = np.linalg.norm(offsets, axis=1).max(), offsets[:, :2].mean(axis=0)
        direction = np.array([*(side / max(float(np.linalg.norm(side)), 1e-6)), 0.8]) + np.array([1e-3, 0, 0])
        camera = self._client.camera
        with self._client.atomic():
            camera.fov, camera.position = 0.85, centre + 1.55 * reach * direction
            camera.look_at, camera.up_direction = centre + offsets.mean(axis=0) / 3, np.array([0.0, 0.0, 1.0])

    def _lines(self, name: str, segments: NDArray[Any], colour: tuple[int, int, int], pixels: float) -> Any:
        return self._client.scene.add_line_segments(
            name, segments.astype(np.float32), colour, thickness=pixels, thickness_units="screen"
        )

    def _camera(self, number: int, view: Fields) -> Any:
        rotation, position = _pose(view)
        return self._client.scene.add_camera_frustum(
            f"/camera{number}",
            fov=float(2 * np.arctan2(HEIGHT / 2, view["intrinsic"][1, 1])),
            aspect=WIDTH / HEIGHT,
            scale=0.07,
            thickness=2,
            thickness_units="screen",
            color=_CAMERA_COLOURS[number % len(_CAMERA_COLOURS)],
            image=decode_image(view["initial_rgb"]),
            wxyz=SO3.from_matrix(rotation).wxyz,
            position=position,
            cast_shadow=False,
        )


def _pose(view: Fields) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The camera's rotation and position in the world."""
    extrinsic = view["extrinsic"].astype(np.float64)
    return extrinsic[:3, :3].T, -extrinsic[:3, :3].T @ extrinsic[:3, 3]


def _point_size(cloud: Cloud) -> float:
    """In metres, so that the points about cover a table."""
    return float(np.clip(1.2 / np.sqrt(max(len(cloud.cameras), 1)), 0.004, 0.02))


def _colours(cloud: Cloud, colouring: str) -> NDArray[np.uint8]:
    if colouring == "image":
        return cloud.colours
    if colouring == "camera":
        by_track = _CAMERA_COLOURS[cloud.cameras % len(_CAMERA_COLOURS)]
    else:
        gaps = np.linalg.norm(cloud.positions.astype(np.float32) - cloud.positions[0], axis=-1)
        moved = np.where(cloud.valid & cloud.valid[0], gaps, 0).max(axis=0)
        share = moved / max(float(moved.max(initial=0)), 5 * MOVING_METRES)
        by_track = (_STILL + np.sqrt(share)[:, None] * (_FASTEST - _STILL)).astype(np.uint8)
    return np.broadcast_to(by_track, cloud.colours.shape)
