"""What the transforms that choose some of a clip's tracks have in common."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import CLOUD_ARRAYS, cloud_views
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.workspace.errors import UsageError

_CAMERAS = 2
_VIEW_ARRAYS = ("initial_rgb", "initial_depth", "intrinsic", "extrinsic")


class TrackTransform:
    """It gives `n` tracks of all cameras together. With `cameras`, it also gives each camera's first frame."""

    reads_fields: tuple[str, ...] = tuple(f"camera_*_ext_{name}" for name in CLOUD_ARRAYS)

    def __init__(self, n: int, cameras: bool = False) -> None:
        self.n = point_count(self, n)
        self.cameras = cameras
        self._arrays = (*CLOUD_ARRAYS, *(_VIEW_ARRAYS if cameras else ()))
        self.reads_fields = tuple(f"camera_*_ext_{name}" for name in self._arrays)

    def views(self, sample: Sample) -> list[Sample]:
        """Each camera's fields. It raises unless they are all that the transform reads."""
        views = cloud_views(sample)
        if not views and "scene_flows" in sample:
            raise UsageError("SamplePoints and ModelInputs each take a whole clip. Use one of them, once.")
        if not views or any(name not in view for view in views for name in self._arrays):
            raise lacks_fields(self, sample)
        return views

    def other_fields(self, sample: Sample) -> Sample:
        return {name: value for name, value in sample.items() if not name.endswith(self._arrays)}

    def camera_fields(self, views: list[Sample], cameras: NDArray[np.intp], chosen: NDArray[np.intp]) -> Sample:
        """`cameras` has the camera of every track in the joined cloud, of which these were `chosen`."""
        absent, unfilled = max(0, _CAMERAS - len(views)), np.full(self.n - len(chosen), -1)
        stacked = {
            name: np.stack([*(view[name] for view in views), *[np.zeros_like(views[0][name])] * absent])
            for name in _VIEW_ARRAYS
        }
        first_tracks = np.searchsorted(cameras, np.arange(len(views)))
        return stacked | {
            "camera_valid": np.arange(len(views) + absent) < len(views),
            "point_camera": np.concatenate([cameras[chosen], unfilled]),
            "point_track": np.concatenate([chosen - first_tracks[cameras[chosen]], unfilled]),
        }

    def padded(self, array: NDArray[Any]) -> NDArray[Any]:
        """With zeros up to `n` tracks, which are its second axis."""
        if array.shape[1] == self.n:
            return array
        padded = np.zeros((len(array), self.n, *array.shape[2:]), array.dtype)
        padded[:, : array.shape[1]] = array
        return padded


def point_count(transform: object, n: int) -> int:
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
        raise UsageError(f"{type(transform).__name__} needs a whole number of points, from 1, not {reprlib.repr(n)}.")
    return int(n)


def lacks_fields(transform: Any, sample: Sample) -> UsageError:
    return UsageError(
        f"{type(transform).__name__} needs the fields {', '.join(transform.reads_fields)}, and {sample.get('__key__')} "
        "lacks some. If it is inside a function of yours, add its reads_fields to fields=."
    )
