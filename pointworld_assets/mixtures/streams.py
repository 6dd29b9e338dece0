"""Streams of samples, and the tars that a source names. A sample is read late, unless its tar cannot seek."""

import fnmatch
import glob
import io
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import follow
from pointworld_assets.mixtures.foreign_tars import foreign_samples
from pointworld_assets.mixtures.spec import SourceSpec, names_for
from pointworld_assets.training.index import SPLITS, TarIndex, index_name
from pointworld_assets.training.opening import REPORT_FILE, BucketIndex, require_finished, require_no_other_tars
from pointworld_assets.training.tars import LEAST_TAR_BYTES, Payload, stored_payloads
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.remote import RemoteReader, Stat
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, without_secrets
from pointworld_assets.workspace.files import stamp
from pointworld_assets.workspace.settings import Settings, scheme_of
from pointworld_assets.workspace.workers import side_by_side


class SampleRef(NamedTuple):
    key: str
    split: str
    read: Callable[[], list[Payload]] = list
    shard_id: str | None = None
    """Given instead of `read` for a clip of the catalog."""
    size: int = 0
    """Known only in a rehearsal."""


@dataclass(frozen=True)
class TarStream:
    tar: Path
    left_out: frozenset[int] = frozenset()
    """The numbers of the samples that are passed over."""

    @property
    def split(self) -> str:
        return _split_of(str(self.tar))

    def count(self) -> int | None:
        """None if only reading it would tell."""
        return len(index) - len(self.left_out) if (index := self.index) else None

    def identity(self) -> object:
        return [self.tar.name, index.digest if (index := self.index) else stamp(self.tar)]

    @property
    def address(self) -> str:
        return str(self.tar.resolve())

    @property
    def index(self) -> TarIndex | None:
        return TarIndex(self.tar) if os.path.exists(index_name(self.tar)) else None

    def __iter__(self) -> Iterator[SampleRef]:
        if not (index := self.index):
            yield from (SampleRef(key, self.split, read) for key, read in foreign_samples(self.tar))
            return
        yield from _indexed_samples(index, self.tar.stat().st_size, self.left_out)


@dataclass(frozen=True)
class RemoteStream:
    """A tar in a bucket or behind HTTP. With an index it is read by ranges, and otherwise from its start."""

    address: str
    stat: Stat
    blocks: Callable[[], Generator[bytes, None, None]]
    index: BucketIndex | None = None
    left_out: frozenset[int] = frozenset()

    @property
    def split(self) -> str:
        return _split_of(self.address)

    def count(self) -> int | None:
        return len(self.index) - len(self.left_out) if self.index else None

    def identity(self) -> object:
        return [self.address.rpartition("/")[2], self.index.digest if self.index else self.stat]

    def __iter__(self) -> Iterator[SampleRef]:
        if self.index:
            return _indexed_samples(self.index, self.stat.size, self.left_out)
        samples = foreign_samples(self.address, io.BufferedReader(RemoteReader(self.blocks)))
        return (SampleRef(key, self.split, read) for key, read in samples)


@dataclass(frozen=True)
class ClipStream:
    """Clips of the catalog: those of one tar in `wds/`, or of one split of an evicted shard."""

    shard_id: str
    split: str
    chosen: tuple[str, ...]
    address: str = ""
    """Of its tar."""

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
        count = stream.count()
        size = stream.tar.stat().st_size if isinstance(stream, TarStream) else stream.stat.size
        return cls(1 if count is None else count, size // (count or 1))

    def __iter__(self) -> Iterator[SampleRef]:
        return repeat(SampleRef("", "", size=self.size), self.samples)


def _split_of(tar: str) -> str:
    return name if (name := Path(tar).parent.name) in SPLITS else "train"


def _indexed_samples(index: TarIndex, size: int, left_out: frozenset[int]) -> Iterator[SampleRef]:
    last = index[len(index) - 1].members[-1]
    if size > max(LEAST_TAR_BYTES, last.offset + last.size + 2048):
        raise DamagedError(f"{index.tar} holds more than its index lists. If `cat` joined tars, list them one by one.")
    for number, key in enumerate(index.keys()):
        if number not in left_out:
            yield SampleRef(key, _split_of(str(index.tar)), partial(_read_indexed, index, number))


def _read_indexed(index: TarIndex, number: int) -> list[Payload]:
    return stored_payloads(index[number])


class Found(NamedTuple):
    streams: list[Stream]
    absent: list[str]
    """Tars that are missing and allowed to be."""
    notes: list[str]
    content: object = None
    """For a condition: which clips it chose, wherever their bytes are."""


def tar_streams(project: Project, source: SourceSpec, base: Path) -> Found:
    streams, absent = list[Stream](), []
    for pattern in source.shards or ():
        if pattern.startswith("pipe:"):
            raise UsageError(
                f"shards cannot be {pattern!r}: no command is run. Give paths, or s3://, gs:// or https://."
            )
        names = names_for(pattern)
        if scheme_of(pattern):
            for name, found in zip(names, remote_streams(names, project.settings), strict=True):
                if not found and not source.allow_missing:
                    raise PointWorldError(f"{name} does not exist. Fix shards, or set allow_missing: true.")
                streams += found
                absent += [] if found else [without_secrets(name)]
            continue
        for name in map(os.path.expanduser, names):
            # Beside the spec; else from the working folder, as tarmix has it.
            if tar := next(filter(Path.is_file, (base / name, Path(name).absolute())), None):
                streams.append(TarStream(tar))
            elif (base / name).is_dir():
                raise UsageError(f"{base / name} is a folder. Name its tars, as in {name}/train/*.tar.")
            elif matches := sorted(glob.glob(name, root_dir=base)):
                streams += [TarStream(base / match) for match in matches]
            elif source.allow_missing:
                absent.append(name)
            else:
                raise PointWorldError(f"{base / name} does not exist. Fix shards, or set allow_missing: true.")
    for folder in {stream.tar.parent.parent for stream in streams if isinstance(stream, TarStream)}:
        follow(project, folder)
        names = [path.name for pattern in (".pointworld-*", REPORT_FILE) for path in folder.glob(pattern)]
        require_finished(folder, names)
        if any(name.startswith(".") for name in names):
            require_no_other_tars(folder, names)
    return Found(streams, absent, [])


def from_anywhere(source: SourceSpec, base: Path) -> SourceSpec:
    """With the full path of each tar that was found from the working folder."""

    def placed(pattern: str) -> str:
        names = [] if scheme_of(pattern) else names_for(pattern)
        is_here = any(Path(name).is_file() and not (base / name).is_file() for name in names)
        return os.path.abspath(pattern) if is_here else pattern

    return source.model_copy(update={"shards": source.shards and list(map(placed, source.shards))})


def remote_streams(names: list[str], settings: Settings) -> list[list[RemoteStream]]:
    """For each name, the tars that it stands for: none if it is missing, and in a bucket all that a `*` matches."""
    if scheme_of(names[0]) in ("http", "https"):
        return _on_web(names, settings)
    listing = cache(partial(BucketPath.listing, deep=False))
    found: list[list[BucketPath]] = []
    for place in (BucketPath.parse(name, settings) for name in names):
        listed, is_pattern = listing(place.parent), any(sign in place.name for sign in "*?[")
        matches = fnmatch.filter(listed, place.name) if is_pattern else listed.keys() & {place.name}
        found.append([place.parent / name for name in matches])
    tars = [tar for matches in found for tar in matches]
    ours = {tar.parent.parent for tar in tars if tar.parent.name in SPLITS}
    for folder in ours:
        require_finished(folder, listing(folder))
    indexed = [
        tar for tar in tars if tar.parent.parent in ours and f"{tar.name}.jsonl" in listing(tar.parent.parent / "index")
    ]
    indexes = dict(zip(indexed, side_by_side(BucketIndex, indexed), strict=True))

    def stream(tar: BucketPath) -> RemoteStream:
        stat = listing(tar.parent)[tar.name]
        return RemoteStream(str(tar), stat, partial(tar.blocks, 0, stat.size), indexes.get(tar))

    return [list(map(stream, matches)) for matches in found]


def _on_web(urls: list[str], settings: Settings) -> list[list[RemoteStream]]:
    from pointworld_assets.transfer.network import Address, Network

    network = Network(settings, "Check the address in shards.")

    def blocks(url: str) -> Generator[bytes, None, None]:
        return Address(network, url).read()

    return [
        [RemoteStream(without_secrets(url), stat, partial(blocks, url))] if stat else []
        for url, stat in zip(urls, side_by_side(network.stat, urls), strict=True)
    ]
