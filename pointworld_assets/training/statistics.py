"""Means and standard deviations of samples' fields, without padding and values that cannot be trusted."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import CAMERA_FIELD, SENT
from pointworld_assets.training.side_fields import ACTION, ALL_COMMANDS
from pointworld_assets.workspace.errors import UsageError

_BY_POINT = ("scene_flows", "scene_colors", "scene_normals")
_BY_CAMERA = ("initial_rgb", "intrinsic", "extrinsic")
_NOT_MEASURES = ("point_camera", "point_track", "to_world")
_CONSTANT = 1e-6
"""A column that varies by less than this share of its mean, or than this itself, varies by rounding alone."""


class Moments(NamedTuple):
    rows: int
    mean: NDArray[np.float64]
    squares: NDArray[np.float64]
    """The sum of squared distances from the mean."""

    def joined(self, other: "Moments") -> "Moments":
        if not other.rows:
            return self
        rows, gap = self.rows + other.rows, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.rows * other.rows / rows)
        return Moments(rows, self.mean + gap * (other.rows / rows), squares)


def moments_of(sample: object) -> dict[str, Moments]:
    if not isinstance(sample, Mapping):
        raise UsageError(f"statistics() needs samples that are dicts, and the transform gives {type(sample).__name__}.")
    moments = {}
    for name, value in sample.items():
        if name in _NOT_MEASURES or not (hasattr(value, "__array__") or isinstance(value, int | float)):
            continue
        array = np.asarray(value)
        if array.dtype.kind in "fiu":
            rows = _trusted_rows(sample, name, array).astype(np.float64)
            mean = rows.sum(axis=0) / max(len(rows), 1)
            rows -= mean
            moments[name] = Moments(len(rows), mean, np.einsum("r...,r...->...", rows, rows))
    return moments


def pooled(samples: Iterable[dict[str, Moments]]) -> dict[str, dict[str, NDArray[np.float32]]]:
    """A column that never varies gets a `std` of 1, so that dividing by it is safe."""
    totals: dict[str, Moments] = {}
    for moments in samples:
        for name, one in moments.items():
            if name in totals and totals[name].mean.shape != one.mean.shape:
                raise UsageError(f"The last axis of {name} differs between samples, so it has no columns to measure.")
            totals[name] = totals[name].joined(one) if name in totals else one
    statistics = {}
    for name, total in totals.items():
        if not total.rows:
            warnings.warn(f"Every value of {name} is masked, so it gets a mean of 0 and a std of 1.", stacklevel=3)
        std = np.sqrt(total.squares / max(total.rows, 1))
        std = np.where(std > _CONSTANT * np.maximum(np.abs(total.mean), 1), std, 1)
        statistics[name] = {"mean": np.asarray(total.mean, np.float32), "std": np.asarray(std, np.float32)}
    return statistics


def _trusted_rows(sample: Mapping[str, Any], name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Columns are the last axis, unless the field has one number for each frame, command or pixel."""
    masks = [np.asarray(mask) for mask in _masks(sample, name, array) if mask is not None]
    masks = [mask for mask in masks if mask.shape == array.shape[: mask.ndim]]  # A transform may have reshaped it.
    has_columns = array.ndim > max([1, *(mask.ndim for mask in masks)])
    trusted = np.ones(array.shape[:-1] if has_columns else array.shape, bool)
    for mask in masks:
        trusted &= mask.reshape(mask.shape + (1,) * (trusted.ndim - mask.ndim))
    rows: NDArray[Any] = array[trusted]
    return rows if has_columns else rows[~np.isnan(rows)]


def _masks(sample: Mapping[str, Any], name: str, array: NDArray[Any]) -> list[Any]:
    """Those that the sample may have for a field. Each is over the field's first axes."""
    if name.endswith("initial_depth"):
        return [array > 0]
    if name in _BY_POINT:
        return [sample.get("valid")]
    if name == "scene_features" and "valid" in sample:
        return [sample["valid"][0]]
    if name in _BY_CAMERA:
        return [sample.get("camera_valid")]
    if (camera := CAMERA_FIELD.fullmatch(name)) and camera[2] in _BY_POINT:
        return [sample.get(f"{camera[1]}_{mask}") for mask in ("scene_visibility", "scene_depth_valid_mask")]
    for prefix in (ACTION, ALL_COMMANDS):
        if name.startswith(prefix):
            return [sample.get(prefix + SENT)]
    return []
