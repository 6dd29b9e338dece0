"""From samples to batches of fixed-size arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import CLOUD_ARRAYS, joined_cloud
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of


class SamplePoints:
    """A transform that joins a clip's cameras and draws `n` of their tracks.

    It gives `scene_flows` (11, n, 3) as float32, `scene_colors` and `scene_normals` as stored, and `valid` (11, n).
    Tracks that are valid in all frames come first, then those valid in the first, then in any. Padding is zero.
    """

    reads_fields = tuple(f"camera_*_ext_{name}" for name in CLOUD_ARRAYS)

    def __init__(self, n: int) -> None:
        if not isinstance(n, int | np.integer) or n < 1:
            raise UsageError(f"SamplePoints needs a whole number of points, from 1, not {n!r}.")
        self.n = int(n)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        try:
            cloud = joined_cloud(sample)
        except (KeyError, ValueError):
            needed = ", ".join(self.reads_fields)
            raise UsageError(f"SamplePoints needs the fields {needed}, and {sample['__key__']} lacks some.") from None
        rank = 3 - (cloud.valid.all(axis=0).astype(np.uint64) + cloud.valid[0] + cloud.valid.any(axis=0))
        # Raw bits, which NumPy keeps the same in every version, with the rank in the top two.
        chosen = np.argsort(rank << 62 | rng.bit_generator.random_raw(len(rank)) >> 2)[: self.n]
        drawn: dict[str, NDArray[Any]] = {
            "scene_flows": cloud.positions.take(chosen, axis=1).astype(np.float32),
            "scene_colors": cloud.colours.take(chosen, axis=1),
            "scene_normals": cloud.normals.take(chosen, axis=1),
            "valid": cloud.valid.take(chosen, axis=1),
        }
        others = {name: value for name, value in sample.items() if not name.endswith(CLOUD_ARRAYS)}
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
