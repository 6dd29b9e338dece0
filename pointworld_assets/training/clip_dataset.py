"""Random access to the samples of a training folder."""

import base64
import hashlib
import inspect
import operator
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, caseless, episode_of, find_id, id_of_sample, lab_of
from pointworld_assets.training.actions import ClipActions, require_action_file
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.draws import SharedEpoch, drawing_for
from pointworld_assets.training.index import SPLITS, Member, StoredSample, TarIndex
from pointworld_assets.training.opening import folder_id, open_split
from pointworld_assets.training.side_fields import COLUMNS, is_side_field, side_fields
from pointworld_assets.transfer.buckets import BucketPath, place_at
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of
from pointworld_assets.workspace.workers import side_by_side

Sample = dict[str, Any]
Transform = Callable[..., Any] | list[Callable[..., Any]]
_ID_COLUMNS = ("clip_id", "episode_uuid")


class ClipDataset:
    """A map-style dataset over `wds/`, a subset or a mixture, on disk or in a bucket.

    A sample is a dict of `__key__` and the decoded fields, named without their extensions. `fields` takes names or
    patterns such as `*_scene_flows`; no other field is read. Actions, `instructions` and columns such as `lab` come
    only when they are named. It holds no file open, so it can be forked or pickled.
    `holdout` sets that share of the train episodes aside, and `val` is then those. `keys` restricts it to these clips.
    A `transform` with a parameter `rng` gets a generator that follows from the seed, the epoch and the key.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        split: str,
        fields: Iterable[str] | None = None,
        transform: Transform | None = None,
        holdout: float = 0,
        keys: Iterable[str] | None = None,
        seed: int = 0,
    ) -> None:
        if not 0 <= holdout < 1:
            raise UsageError(f"holdout must be a share from 0 to below 1, such as 0.05, not {holdout!r}.")
        if split not in SPLITS:
            raise UsageError(f"split must be 'train', 'val' or 'test', not {split!r}.")
        place = place_at(folder)
        self.is_remote = isinstance(place, BucketPath)
        self._fields = [fields] if isinstance(fields, str) else None if fields is None else list(fields)
        steps = list(transform) if isinstance(transform, list | tuple) else [] if transform is None else [transform]
        # A chain such as torchvision's Compose lists its steps in `transforms`.
        inner = [one for step in steps for one in getattr(step, "transforms", None) or [step]]
        if needed := [name for one in inner for name in getattr(one, "reads_fields", ())]:
            self._fields = [*needed, *(self._fields or ())]
        self._transforms = [(step, _asks_for_rng(step)) for step in steps]
        self._seed, self._epoch = int(seed), SharedEpoch()
        self._is_train_split = split == "train"
        self._action_files: dict[int, TarIndex] = {}
        self._place = place.absolute() if isinstance(place, Path) else place
        self._split = "train" if split == "val" and holdout else split
        self._indexes = open_split(self._place, self._split)
        if self._split == "val" and not self._indexes:
            raise UsageError(
                f"{folder} has no val samples. Make it with `subset --val`, or take some of train with holdout=0.1."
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
            self._numbers = choose_samples(self._stored_keys(), split, holdout, listed)

    def _stored_keys(self) -> list[str]:
        read = side_by_side if self.is_remote else map
        return [key for of_tar in read(lambda index: index.keys(), self._indexes) for key in of_tar]

    @property
    def clip_ids(self) -> list[str]:
        """Its samples' clips, in the order of the tars."""
        stored = self._stored_keys()
        return [id_of_sample(stored[number]) for number in self._numbers]

    @cached_property
    def id(self) -> str | None:
        """The folder's id, as its README gives it. None if the other split cannot be read."""
        with suppress(PointWorldError, OSError):
            return folder_id(self._place, {self._split: self._indexes})
        return None

    @cached_property
    def origin(self) -> dict[str, str | None]:
        """What a saved state needs so that `lineage` can name its clips."""
        return {"id": self.id} | ({"taken": pack_numbers(self._numbers)} if self.narrowing["keys"] else {})

    def had_fingerprint(self, fingerprint: str) -> bool:
        """Whether this data, exported when indexes listed SHA-256, had it. That takes reading the tars."""
        return fingerprint == digest_value([index.digest_with_sha256() for index in self._indexes])

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: int) -> Any:
        return self.load(number)

    def set_epoch(self, epoch: int) -> None:
        """For the transform's generator, also in a DataLoader's persistent workers. A `ClipLoader` does not need it."""
        self._epoch.set(int(epoch))

    def load(self, number: int, **marks: object) -> Any:
        """`marks` are added to the sample before the transform sees it."""
        return self.load_in_epoch(self._epoch.get(), number, marks)

    def load_in_epoch(self, epoch: int, number: int, marks: Mapping[str, object], evaluation: bool = False) -> Any:
        """A sample is read for training if it is of the train split, unless this is an `evaluation`."""
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"sample {number} of {len(self)}")
        number = int(self._numbers[number])
        tar = int(np.searchsorted(self._starts, number, "right")) - 1
        stored = self._indexes[tar][line := int(number - self._starts[tar])]
        sample: Sample = {"__key__": stored.key, **marks}
        stems, (members, beside) = [stem(member.field) for member in stored.members], self._chosen(stored)
        for field, content in stored.read(members).items():
            try:
                sample[stem(field) if stems.count(stem(field)) == 1 else field] = decode_field(field, content)
            except (ValueError, EOFError, DamagedError) as error:
                raise DamagedError(f"{stored.tar}: field {field} of {stored.key} does not decode ({error}).") from error
        if beside:
            sample |= side_fields(stored.key, beside, partial(self._read_actions, tar, line, stored.key))
        if not self._transforms:
            return sample
        with drawing_for(self._seed, epoch, stored.key, self._is_train_split and not evaluation) as rng:
            for transform, takes_rng in self._transforms:
                sample = transform(sample, rng=rng) if takes_rng else transform(sample)
        return sample

    def _read_actions(self, tar: int, line: int, key: str) -> ClipActions:
        if tar not in self._action_files:
            self._action_files[tar] = require_action_file(self._indexes[tar])
        return ClipActions.read(self._action_files[tar], line, key)

    def _chosen(self, stored: StoredSample) -> tuple[list[Member], list[str]]:
        """The tar's members, and the patterns that are for fields beside the tar."""
        if self._fields is None:
            return stored.members, []
        fields, chosen, beside = tuple(member.field for member in stored.members), dict[int, None](), []
        for pattern in self._fields:
            if not (matching := _matching(fields, pattern)) and is_side_field(pattern):
                beside.append(pattern)
            elif not matching and pattern != "__key__" and "*" not in pattern:
                known = ", ".join(map(stem, fields))
                raise UsageError(
                    f"{stored.key} has no field {pattern!r}. It has {known}; action_<name>, commands_<name> and "
                    f"instructions; and the columns {', '.join(COLUMNS)}."
                )
            chosen.update(dict.fromkeys(matching))
        return [stored.members[number] for number in chosen], beside


@lru_cache(4096)
def _matching(fields: tuple[str, ...], pattern: str) -> list[int]:
    return [n for n, field in enumerate(fields) if fnmatchcase(stem(field), pattern) or fnmatchcase(field, pattern)]


def _asks_for_rng(transform: Callable[..., Any]) -> bool:
    """A transform that has a generator of its own keeps it."""
    try:
        parameter = inspect.signature(transform).parameters.get("rng")
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    return parameter is not None and (parameter.default is None or parameter.default is parameter.empty)


def published_keys(keys: Any) -> set[str]:
    return {str(find_id(str(key)) or key) for key in ([keys] if isinstance(keys, str) else ids_in_table(keys))}


def ids_in_table(keys: Any) -> Any:
    """A table's ids, from a column or from its index. Anything else is taken for the ids themselves."""
    columns = list(getattr(keys, "column_names", None) or getattr(keys, "columns", ()))
    levels = (
        getattr(getattr(keys, "index", None), "names", ()) if getattr(keys, "name", None) not in _ID_COLUMNS else ()
    )
    if name := next((name for name in _ID_COLUMNS if name in columns or name in levels), None):
        return keys[name] if name in columns else keys.index.get_level_values(name)
    if hasattr(keys, "columns"):
        raise UsageError("The ids are a table with no column or index named clip_id or episode_uuid.")
    return keys


def choose_samples(stored: list[str], split: str, holdout: float, keys: set[str] | None) -> NDArray[np.intp]:
    """The numbers of those that are taken, among the `stored` keys."""
    listed_as = {caseless(key): key for key in keys or ()}
    taken, absent, labs = [], set(listed_as), dict[str, bool]()
    is_held_out = cache(partial(_is_held_out, holdout))
    for number, key in enumerate(stored):
        clip_id = key.partition("~")[0]  # A mixture may add a suffix.
        episode = episode_of(clip_id) if PUBLISHED_CLIP_ID.fullmatch(clip_id) else clip_id
        absent.difference_update(names := list(map(caseless, (key, clip_id, episode))))
        listed = keys is None or not listed_as.keys().isdisjoint(names)
        if listed and (split == "test" or not holdout or is_held_out(episode) == (split == "val")):
            taken.append(number)
        if listed and split == "train" and episode != clip_id:
            labs[lab_of(episode)] = labs.get(lab_of(episode)) or not is_held_out(episode)
    if vanished := sorted(lab for lab, is_trained_on in labs.items() if not is_trained_on):
        message = (
            f"holdout={holdout} takes every episode of {some_of(vanished, 13)} out of training. Lower it, or use keys=."
        )
        warnings.warn(message, stacklevel=3)
    if absent:
        folder = "train" if split == "val" and holdout else split
        warnings.warn(
            f"{len(absent)} of the keys are not in {folder}/: {some_of(sorted(listed_as[key] for key in absent))}.",
            stacklevel=3,
        )
    return np.array(taken, np.intp)


def pack_numbers(numbers: NDArray[np.intp]) -> str:
    return base64.b64encode(zlib.compress(np.packbits(np.bincount(numbers)).tobytes())).decode()


def unpack_numbers(packed: str, count: int) -> NDArray[np.intp]:
    """Those below `count`."""
    bits = zlib.decompressobj().decompress(base64.b64decode(packed), count // 8 + 1)
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8))[:count])


def _is_held_out(holdout: float, episode: str) -> bool:
    # Not the hash that SPLIT uses, whose lowest values are all in the test split already.
    return int.from_bytes(hashlib.sha256(f"holdout:{episode}".encode()).digest()[:8], "big") < holdout * 2**64
