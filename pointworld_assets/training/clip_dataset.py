"""Random access to the samples of a training folder."""

import hashlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, caseless, episode_of, parse_id
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.index import SPLITS, Member, StoredSample
from pointworld_assets.training.opening import open_split
from pointworld_assets.transfer.buckets import BucketPath, place_at
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of
from pointworld_assets.workspace.workers import side_by_side

Sample = dict[str, Any]


class ClipDataset:
    """A map-style dataset over `wds/`, a subset or a mixture, on disk or in a bucket.

    A sample is a dict of `__key__` and the decoded fields, named without their extensions. `fields` takes names or
    patterns such as `*_scene_flows`; no other field is read. It holds no file open, so it can be forked or pickled.
    `holdout` sets that share of the train episodes aside, as the split `val`. `keys` restricts it to those clips.
    A `transform` with a parameter `rng` gets a generator that follows from the seed, the epoch and the key.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        split: str,
        fields: Iterable[str] | None = None,
        transform: Callable[..., Any] | None = None,
        holdout: float = 0,
        keys: Iterable[str] | None = None,
        seed: int = 0,
    ) -> None:
        if not 0 <= holdout < 1:
            raise UsageError(f"holdout must be a share from 0 to below 1, such as 0.05, not {holdout!r}.")
        if split not in SPLITS and not (split == "val" and holdout):
            raise UsageError(f"split must be 'train' or 'test', or 'val' with a holdout, not {split!r}.")
        place = place_at(folder)
        self.is_remote = isinstance(place, BucketPath)
        self._fields = [fields] if isinstance(fields, str) else None if fields is None else list(fields)
        if needed := getattr(transform, "reads_fields", None):
            self._fields = [*needed, *(self._fields or ())]
        self._transform = transform
        self._gives_rng = transform is not None and _asks_for_rng(transform)
        self._seed, self._epoch = int(seed), 0
        self._indexes = open_split(
            place.absolute() if isinstance(place, Path) else place, split.replace("val", "train")
        )
        self._starts = np.cumsum([0, *map(len, self._indexes)])
        self.fingerprint = digest_value([index.digest for index in self._indexes])
        """Equal for equal keys and bytes in equal tars, wherever the folder is."""
        listed = None if keys is None else published_keys(keys)
        self.narrowing = {
            "holdout": f"{split} at {float(holdout)}" if holdout and split != "test" else None,
            "keys": None if listed is None else digest_value(sorted(listed)),
        }
        """What else decides which samples it has."""
        self._numbers = np.arange(self._starts[-1])
        if any(self.narrowing.values()):
            read = side_by_side if self.is_remote else map
            stored = [key for of_tar in read(lambda index: index.keys(), self._indexes) for key in of_tar]
            self._numbers = choose_samples(stored, split, holdout, listed)

    def had_fingerprint(self, fingerprint: str) -> bool:
        """Whether this data, exported when indexes listed SHA-256, had it. That takes reading the tars."""
        return fingerprint == digest_value([index.digest_with_sha256() for index in self._indexes])

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: int) -> Any:
        return self.load(number)

    def set_epoch(self, epoch: int) -> None:
        """For the transform's generator. A `ClipLoader` does not need it."""
        self._epoch = int(epoch)

    def load(self, number: int, **marks: object) -> Any:
        """`marks` are added to the sample before the transform sees it."""
        return self.load_in_epoch(self._epoch, number, marks)

    def load_in_epoch(self, epoch: int, number: int, marks: Mapping[str, object]) -> Any:
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"sample {number} of {len(self)}")
        number = int(self._numbers[number])
        tar = int(np.searchsorted(self._starts, number, "right")) - 1
        stored = self._indexes[tar][int(number - self._starts[tar])]
        sample: Sample = {"__key__": stored.key, **marks}
        stems = [stem(member.field) for member in stored.members]
        for field, content in stored.read(self._chosen(stored)).items():
            try:
                sample[stem(field) if stems.count(stem(field)) == 1 else field] = decode_field(field, content)
            except (ValueError, EOFError, DamagedError) as error:
                raise DamagedError(f"{stored.tar}: field {field} of {stored.key} does not decode ({error}).") from error
        if self._transform and self._gives_rng:
            entropy = hashlib.sha256(ascii([self._seed, epoch, stored.key]).encode()).digest()
            return self._transform(sample, rng=np.random.Generator(np.random.PCG64(int.from_bytes(entropy))))
        return self._transform(sample) if self._transform else sample

    def _chosen(self, stored: StoredSample) -> list[Member]:
        if self._fields is None:
            return stored.members
        chosen: dict[Member, None] = {}
        for pattern in self._fields:
            matching = [
                m for m in stored.members if fnmatchcase(stem(m.field), pattern) or fnmatchcase(m.field, pattern)
            ]
            if not matching and pattern != "__key__" and "*" not in pattern:
                known = ", ".join(stem(member.field) for member in stored.members)
                raise UsageError(f"{stored.key} has no field {pattern!r}. It has {known}.")
            chosen.update(dict.fromkeys(matching))
        return list(chosen)


def _asks_for_rng(transform: Callable[..., Any]) -> bool:
    """A transform that has a generator of its own keeps it."""
    try:
        parameter = inspect.signature(transform).parameters.get("rng")
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    return parameter is not None and (parameter.default is None or parameter.default is parameter.empty)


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
    listed_as = {caseless(key): key for key in keys or ()}
    taken, absent = [], set(listed_as)
    is_held_out = cache(partial(_is_held_out, holdout))
    for number, key in enumerate(stored):
        clip_id = key.partition("~")[0]  # A mixture may add a suffix.
        episode = episode_of(clip_id) if PUBLISHED_CLIP_ID.fullmatch(clip_id) else clip_id
        absent.difference_update(names := list(map(caseless, (key, clip_id, episode))))
        listed = keys is None or not listed_as.keys().isdisjoint(names)
        if listed and (split == "test" or is_held_out(episode) == (split == "val")):
            taken.append(number)
    if absent:
        folder = "test" if split == "test" else "train"
        warnings.warn(
            f"{len(absent)} of the keys are not in {folder}/: {some_of(sorted(listed_as[key] for key in absent))}.",
            stacklevel=3,
        )
    return np.array(taken, np.intp)


def _is_held_out(holdout: float, episode: str) -> bool:
    # Not the hash that SPLIT uses, whose lowest values are all in the test split already.
    return int.from_bytes(hashlib.sha256(f"holdout:{episode}".encode()).digest()[:8]) < holdout * 2**64
