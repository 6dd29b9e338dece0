"""From samples to batches of fixed-size arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import CLOUD_ARRAYS, by_camera, joined_cloud
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.training.draws import generator_for
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of

_CAMERAS = 2
_VIEW_ARRAYS = ("initial_rgb", "initial_depth", "intrinsic", "extrinsic")


class SamplePoints:
    """A transform that joins a clip's cameras and draws `n` of their tracks.

    It gives `scene_flows` (11, n, 3) as float32, `scene_colors` and `scene_normals` as stored, and `valid` (11, n).
    Tracks that are valid in all frames come first, then those valid in the first, then in any. Padding is zero.

    `cameras` adds `initial_rgb`, `initial_depth`, `intrinsic` and `extrinsic` with an axis of two cameras, the mask
    `camera_valid` for that axis, and `point_camera` and `point_track` (n,), which are -1 for padding.
    """

    reads_fields = tuple(f"camera_*_ext_{name}" for name in CLOUD_ARRAYS)

    def __init__(self, n: int, cameras: bool = False) -> None:
        if not isinstance(n, int | np.integer) or n < 1:
            raise UsageError(f"SamplePoints needs a whole number of points, from 1, not {n!r}.")
        self.n = int(n)
        self.cameras = cameras
        self._arrays = (*CLOUD_ARRAYS, *(_VIEW_ARRAYS if cameras else ()))
        self.reads_fields = tuple(f"camera_*_ext_{name}" for name in self._arrays)

    def __call__(self, sample: Sample, rng: np.random.Generator | None = None) -> Sample:
        views = [view for _, view in sorted(by_camera(sample).items()) if "scene_flows" in view]
        if not views or any(name not in view for view in views for name in self._arrays):
            raise UsageError(
                f"SamplePoints needs the fields {', '.join(self.reads_fields)}, and {sample['__key__']} lacks some. "
                "If it is inside a function of yours, add its reads_fields to fields=."
            )
        cloud, rng = joined_cloud(sample), rng or generator_for(sample["__key__"])
        rank = 3 - (cloud.valid.all(axis=0).astype(np.uint64) + cloud.valid[0] + cloud.valid.any(axis=0))
        # Raw bits, which NumPy keeps the same in every version, with the rank in the top two.
        chosen = np.argsort(rank << 62 | rng.bit_generator.random_raw(len(rank)) >> 2)[: self.n]
        drawn: dict[str, NDArray[Any]] = {
            "scene_flows": cloud.positions.take(chosen, axis=1).astype(np.float32),
            "scene_colors": cloud.colours.take(chosen, axis=1),
            "scene_normals": cloud.normals.take(chosen, axis=1),
            "valid": cloud.valid.take(chosen, axis=1),
        }
        others = {name: value for name, value in sample.items() if not name.endswith(self._arrays)}
        points = others | {name: self._padded(array) for name, array in drawn.items()}
        return points | self._views(views, cloud.cameras, chosen) if self.cameras else points

    def _views(self, views: list[Sample], cameras: NDArray[np.intp], chosen: NDArray[np.intp]) -> Sample:
        absent, unfilled = max(0, _CAMERAS - len(views)), np.full(self.n - len(chosen), -1)
        stacked = {
            name: np.stack([*(view[name] for view in views), *[np.zeros_like(views[0][name])] * absent])
            for name in _VIEW_ARRAYS
        }
        return stacked | {
            "camera_valid": np.arange(len(views) + absent) < len(views),
            "point_camera": np.concatenate([cameras[chosen], unfilled]),
            "point_track": np.concatenate([chosen - np.searchsorted(cameras, cameras[chosen]), unfilled]),
        }

    def _padded(self, array: NDArray[Any]) -> NDArray[Any]:
        padded = np.zeros((len(array), self.n, *array.shape[2:]), array.dtype)
        padded[:, : array.shape[1]] = array
        return padded


def stack(samples: Sequence[Sample]) -> dict[str, Any]:
    """Arrays and numbers get a batch axis. All else, such as `__key__`, becomes a list."""
    if differing := next(
        (sample.keys() ^ samples[0].keys() for sample in samples if sample.keys() != samples[0].keys()), None
    ):
        raise UsageError(
            f"Not every sample has {some_of(sorted(differing))}. SamplePoints gives names without serials."
        )
    batch: dict[str, Any] = {}
    for name in samples[0] if samples else ():
        values = [sample[name] for sample in samples]
        if not all(isinstance(value, np.ndarray | np.number | np.bool_ | int | float) for value in values):
            batch[name] = values
        elif len(shapes := {np.shape(value) for value in values}) == 1:
            batch[name] = np.ascontiguousarray(np.stack(values))
        else:
            raise UsageError(f"{name} has the shapes {sorted(shapes)} in one batch. SamplePoints gives one size.")
    return batch
