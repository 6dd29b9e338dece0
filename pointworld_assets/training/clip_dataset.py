"""Random access to the samples of a training folder."""

import operator
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.index import Member, StoredSample, TarIndex
from pointworld_assets.training.layout import SPLITS, stated_count
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import DamagedError, UsageError

Sample = dict[str, Any]


class ClipDataset:
    """A map-style dataset over `wds/`, a subset or a mixture.

    A sample is a dict of `__key__` and the decoded fields, named without their extensions. `fields` takes names or
    patterns such as `*_scene_flows`; no other field is read. It holds no file open, so it can be forked or pickled.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        split: str,
        fields: Iterable[str] | None = None,
        transform: Callable[[Sample], Any] | None = None,
    ) -> None:
        folder = Path(folder).absolute()
        if split not in SPLITS:
            raise UsageError(f"split must be 'train' or 'test', not {split!r}.")
        if not (folder / split).is_dir():
            raise UsageError(
                f"{folder} is not a training folder: it has no {split}/. Give wds/, a subset or a mixture."
            )
        self._fields = [fields] if isinstance(fields, str) else None if fields is None else list(fields)
        self._transform = transform
        self._indexes = [TarIndex(tar) for tar in sorted((folder / split).glob("[!.]*.tar"))]
        self._starts = np.cumsum([0, *map(len, self._indexes)])
        if (stated := stated_count(folder, split)) != len(self):
            raise DamagedError(
                f"{folder} should have {stated} {split} samples, but its tars hold {len(self)}. "
                "A file is missing, or the folder is being written."
            )
        self.fingerprint = digest_value([index.digest for index in self._indexes])
        """Equal for equal keys and bytes in equal tars, wherever the folder is."""

    def had_fingerprint(self, fingerprint: str) -> bool:
        """Whether this data, exported when indexes listed SHA-256, had it. That takes reading the tars."""
        return fingerprint == digest_value([index.digest_with_sha256() for index in self._indexes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int) -> Any:
        return self.load(number)

    def load(self, number: int, **marks: object) -> Any:
        """`marks` are added to the sample before the transform sees it."""
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"sample {number} of {len(self)}")
        number %= len(self)
        tar = int(np.searchsorted(self._starts, number, "right")) - 1
        stored = self._indexes[tar][int(number - self._starts[tar])]
        sample: Sample = {"__key__": stored.key, **marks}
        stems = [stem(member.field) for member in stored.members]
        for field, content in stored.read(self._chosen(stored)).items():
            try:
                sample[stem(field) if stems.count(stem(field)) == 1 else field] = decode_field(field, content)
            except (ValueError, EOFError, DamagedError) as error:
                raise DamagedError(f"{stored.tar}: field {field} of {stored.key} does not decode ({error}).") from error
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
