"""The samples of one tar or shard. A sample is a reference until it is written, except in a tar that cannot seek."""

import io
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.curation.foreign_tars import foreign_samples
from pointworld_assets.training.bucket_index import BucketIndex
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.layout import index_name
from pointworld_assets.training.tars import LEAST_TAR_BYTES, Payload, stored_payloads
from pointworld_assets.transfer.remote import RemoteReader, Stat
from pointworld_assets.workspace.digests import stamp
from pointworld_assets.workspace.errors import DamagedError


class SampleRef(NamedTuple):
    key: str
    split: str
    read: Callable[[], list[Payload]] = list
    shard_id: str | None = None
    """Given instead of `read` for a clip that is not in `wds/`."""
    size: int = 0
    """Known only in a rehearsal."""


@dataclass(frozen=True)
class TarStream:
    """One tar's samples, or the chosen ones of them."""

    tar: Path
    chosen: frozenset[str] | None = None

    def count(self) -> int | None:
        """None if only reading it would tell."""
        if self.chosen is not None:
            return len(self.chosen)
        return len(TarIndex(self.tar)) if self._indexed else None

    def identity(self) -> object:
        content = TarIndex(self.tar).digest if self._indexed else stamp(self.tar)
        return [self.tar.name, content, sorted(self.chosen or ())]

    @property
    def address(self) -> str:
        return str(self.tar.resolve())

    @property
    def _indexed(self) -> bool:
        return os.path.exists(index_name(self.tar))

    def __iter__(self) -> Iterator[SampleRef]:
        split = _split_of(str(self.tar))
        if not self._indexed:
            yield from (SampleRef(key, split, read) for key, read in foreign_samples(self.tar))
            return
        index = TarIndex(self.tar)
        samples = _indexed_samples(index, self.tar.stat().st_size)
        yield from (sample for sample in samples if self.chosen is None or sample.key in self.chosen)


@dataclass(frozen=True)
class RemoteStream:
    """A tar in a bucket or behind HTTP. With an index it is read by ranges, and otherwise from its start."""

    address: str
    stat: Stat
    blocks: Callable[[], Generator[bytes, None, None]]
    index: BucketIndex | None = None

    def count(self) -> int | None:
        return len(self.index) if self.index else None

    def identity(self) -> object:
        return [self.address.rpartition("/")[2], self.index.digest if self.index else self.stat, []]

    def __iter__(self) -> Iterator[SampleRef]:
        if self.index:
            return _indexed_samples(self.index, self.stat.size)
        samples = foreign_samples(self.address, io.BufferedReader(RemoteReader(self.blocks)))
        return (SampleRef(key, _split_of(self.address), read) for key, read in samples)


@dataclass(frozen=True)
class ClipStream:
    """Clips of a shard that has no tars in `wds/`. The shard is fetched if one of them is read and is not on disk."""

    shard_id: str
    split: str
    chosen: tuple[str, ...]

    def count(self) -> int:
        return len(self.chosen)

    def identity(self) -> object:
        return [self.shard_id, self.split, self.chosen]

    def __iter__(self) -> Iterator[SampleRef]:
        return (SampleRef(clip_id, self.split, shard_id=self.shard_id) for clip_id in self.chosen)


Stream = TarStream | RemoteStream | ClipStream


@dataclass(frozen=True)
class StandIn:
    """As many samples as a tar gives, for a rehearsal that reads nothing."""

    samples: int
    size: int
    """Of each, on average."""

    @classmethod
    def of(cls, stream: TarStream | RemoteStream) -> "StandIn":
        """A tar with no index counts as one sample."""
        in_tar = replace(stream, chosen=None).count() if isinstance(stream, TarStream) else stream.count()
        size = stream.tar.stat().st_size if isinstance(stream, TarStream) else stream.stat.size
        return cls(1 if (count := stream.count()) is None else count, size // (in_tar or 1))

    def __iter__(self) -> Iterator[SampleRef]:
        return repeat(SampleRef("", "", size=self.size), self.samples)


def _split_of(tar: str) -> str:
    return "test" if Path(tar).parent.name == "test" else "train"


def _indexed_samples(index: TarIndex, size: int) -> Iterator[SampleRef]:
    last = index[len(index) - 1].members[-1]
    if size > max(LEAST_TAR_BYTES, last.offset + last.size + 2048):
        raise DamagedError(f"{index.tar} holds more than its index lists. If `cat` joined tars, list them one by one.")
    for number, key in enumerate(index.keys()):
        yield SampleRef(key, _split_of(str(index.tar)), partial(_read_indexed, index, number))


def _read_indexed(index: TarIndex, number: int) -> list[Payload]:
    return stored_payloads(index[number])
