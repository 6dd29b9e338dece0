"""PointWorld's metric: how far predicted points are from the true ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import squared_lengths
from pointworld_assets.droid.ids import id_of_sample
from pointworld_assets.training.batches import stack
from pointworld_assets.training.clip_dataset import Sample
from pointworld_assets.training.model_inputs import moved_points
from pointworld_assets.workspace.errors import UsageError

_NEEDED = ("__key__", "scene_flows", "valid")
_METRICS = ("l2", "l2_moved", "l2_static")


def score(batch: Mapping[str, Any] | Sequence[Sample], predicted: Any) -> dict[str, NDArray[Any]]:
    """`clip_id`, `l2`, `l2_moved` and `l2_static` by clip, in metres. These are not filtered by confidence.

    `predicted` has positions, in the shape and frame of the batch's `scene_flows`. Each score is the mean distance over
    frames 1 to 10 and valid points: all, those that moved, or the others. It is NaN if there are none, and infinite if
    a prediction is NaN. Repeats that pad a batch are left out.
    """
    if not isinstance(batch, Mapping | Sequence):
        raise UsageError(f"score takes the batch and then the prediction, and this batch is a {type(batch).__name__}.")
    fields = batch if isinstance(batch, Mapping) else stack(batch)
    if lacking := [name for name in _NEEDED if name not in fields]:
        raise UsageError(f"score needs a batch of ModelInputs or SamplePoints, and this one has no {lacking[0]}.")
    flows, predicted = _as_array(fields["scene_flows"]), _as_array(predicted)
    if flows.ndim != 4 or predicted.shape != flows.shape:
        raise UsageError(
            f"score needs positions of the shape (batch, 11, n, 3). The batch's scene_flows has {flows.shape}, "
            f"and predicted has {predicted.shape}."
        )
    valid = _as_array(fields["valid"]).astype(bool)
    moved = _as_array(fields["moved"]).astype(bool) if "moved" in fields else np.stack([*map(moved_points, flows)])
    errors = np.sqrt(squared_lengths(predicted - flows))
    errors[np.isnan(errors)] = np.inf  # An average would pass over NaN, and so flatter a model that has diverged.
    scale = np.linalg.norm(_as_array(fields["to_world"])[:, :3, 0], axis=-1) if "to_world" in fields else 1
    scores = {"clip_id": np.array([id_of_sample(key) for key in fields["__key__"]])}
    for name, counted in zip(_METRICS, (valid, valid & moved, valid & ~moved), strict=True):
        totals = np.where(counted, errors, 0)[:, 1:].sum(axis=(1, 2), dtype=np.float64)
        with np.errstate(invalid="ignore"):
            scores[name] = scale * totals / np.count_nonzero(counted[:, 1:], axis=(1, 2))
    is_real = ~_as_array(fields.get("__padding__", np.zeros(len(flows)))).astype(bool)
    return {name: column[is_real] for name, column in scores.items()}


def _as_array(value: Any) -> NDArray[Any]:
    """A torch tensor may need a gradient, lie on a GPU, or have a type that NumPy lacks."""
    return np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value)
