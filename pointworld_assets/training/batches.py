"""From samples to batches of fixed-size arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import by_camera
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of

_PER_POINT = ("scene_flows", "scene_colors", "scene_normals")
_MASKS = ("scene_visibility", "scene_depth_valid_mask")


class SamplePoints:
    """A transform that joins a clip's cameras and draws `n` of their tracks.

    It gives `scene_flows` (11, n, 3) as float32, `scene_colors` and `scene_normals` as stored, and `valid` (11, n).
    Tracks that are valid in all frames come first, then those valid in the first, then in any. Padding is zero.
    """

    reads_fields = tuple(f"camera_*_ext_{name}" for name in (*_PER_POINT, *_MASKS))

    def __init__(self, n: int) -> None:
        if not isinstance(n, int | np.integer) or n < 1:
            raise UsageError(f"SamplePoints needs a whole number of points, from 1, not {n!r}.")
        self.n = int(n)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        views = [view for _, view in sorted(by_camera(sample).items())]
        if not views or any(name not in view for view in views for name in (*_PER_POINT, *_MASKS)):
            raise UsageError(
                f"SamplePoints needs the fields {', '.join(self.reads_fields)}; {sample['__key__']} lacks some."
            )
        valid = np.concatenate([view["scene_visibility"] & view["scene_depth_valid_mask"] for view in views], axis=1)
        worth = valid.all(axis=0).astype(np.int8) + valid[0] + valid.any(axis=0)
        # Raw bits, which NumPy keeps the same in every version. The rank by validity goes in the top two.
        order = (rng.bit_generator.random_raw(len(worth)) >> np.uint64(2)) | (
            (3 - worth).astype(np.uint64) << np.uint64(62)
        )
        chosen = np.argsort(order)[: self.n]
        drawn = {
            name: np.concatenate([view[name] for view in views], axis=1).take(chosen, axis=1) for name in _PER_POINT
        }
        drawn |= {"scene_flows": drawn["scene_flows"].astype(np.float32), "valid": valid.take(chosen, axis=1)}
        others = {name: value for name, value in sample.items() if not name.endswith((*_PER_POINT, *_MASKS))}
        return others | {name: self._padded(array) for name, array in drawn.items()}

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
