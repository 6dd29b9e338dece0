"""From samples to batches of fixed-size arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import as_float32, joined_cloud
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.training.draws import generator_for, raw_bits
from pointworld_assets.training.side_fields import ACTION, ALL_COMMANDS, MASK
from pointworld_assets.training.tracks import TrackTransform
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of


class SamplePoints(TrackTransform):
    """A transform that joins a clip's cameras and draws `n` of their tracks.

    It gives `scene_flows` (11, n, 3) as float32, `scene_colors` and `scene_normals` as stored, and `valid` (11, n).
    The draw is even among the tracks that are valid in the first frame. The others only fill up, and padding is zero.

    `cameras` adds `initial_rgb`, `initial_depth`, `intrinsic` and `extrinsic` with an axis of two cameras, the mask
    `camera_valid` for that axis, and `point_camera` and `point_track` (n,), which are -1 for padding.
    """

    def __call__(self, sample: Sample, rng: np.random.Generator | None = None) -> Sample:
        views = self.views(sample)
        cloud = joined_cloud(sample)
        rng = rng or generator_for(sample["__key__"])
        comes_last = (~cloud.valid[0]).astype(np.uint64)
        chosen = np.argsort(comes_last << 63 | raw_bits(rng, len(comes_last)) >> 1)[: self.n]
        drawn: dict[str, NDArray[Any]] = {
            "scene_flows": as_float32(cloud.positions.take(chosen, axis=1)),
            "scene_colors": cloud.colours.take(chosen, axis=1),
            "scene_normals": cloud.normals.take(chosen, axis=1),
            "valid": cloud.valid.take(chosen, axis=1),
        }
        points = self.other_fields(sample) | {name: self.padded(array) for name, array in drawn.items()}
        return points | self.camera_fields(views, cloud.cameras, chosen) if self.cameras else points


def stack(samples: Sequence[Sample]) -> dict[str, Any]:
    """Arrays and numbers get a batch axis. All else, such as `__key__`, becomes a list."""
    if differing := next(
        (sample.keys() ^ samples[0].keys() for sample in samples if sample.keys() != samples[0].keys()), None
    ):
        are_actions = all(name.startswith((ACTION, ALL_COMMANDS)) for name in differing)
        way_out = f"Add the field {MASK}" if are_actions else "SamplePoints gives names without serials"
        raise UsageError(f"Not every sample has {some_of(sorted(differing))}. {way_out}.")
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
