"""Which samples of a split a reader takes: a validation share, and given keys."""

import hashlib
import warnings
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, episode_of, parse_id
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of


def published_keys(keys: Any) -> set[str]:
    """From ids, or from a table with a column of them."""
    if hasattr(keys, "columns"):
        column = next((name for name in ("clip_id", "episode_uuid") if name in keys.columns), None)
        if not column:
            raise UsageError("keys is a table with no column clip_id or episode_uuid.")
        keys = keys[column]
    return {str(parse_id(str(key)) or key) for key in ([keys] if isinstance(keys, str) else keys)}


def choose_samples(stored: list[str], split: str, holdout: float, keys: set[str] | None) -> NDArray[np.intp]:
    """The numbers of those that are taken, among the `stored` keys."""
    taken, absent = [], set(keys or ())
    is_held_out = cache(partial(_is_held_out, holdout))
    for number, key in enumerate(stored):
        clip_id = key.partition("~")[0]  # A mixture may add a suffix.
        episode = episode_of(clip_id) if PUBLISHED_CLIP_ID.fullmatch(clip_id) else clip_id
        absent.difference_update(names := (key, clip_id, episode))
        listed = keys is None or not keys.isdisjoint(names)
        if listed and (split == "test" or is_held_out(episode) == (split == "val")):
            taken.append(number)
    if absent:
        folder = "test" if split == "test" else "train"
        warnings.warn(f"{len(absent)} of the keys are not in {folder}/: {some_of(sorted(absent))}.", stacklevel=3)
    return np.array(taken, np.intp)


def _is_held_out(holdout: float, episode: str) -> bool:
    # Not the hash that SPLIT uses, whose lowest values are all in the test split already.
    return int.from_bytes(hashlib.sha256(f"holdout:{episode}".encode()).digest()[:8]) < holdout * 2**64
