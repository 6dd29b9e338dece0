"""Where a mixture's samples come from. A sample is a reference until it is written, except in a compressed tar."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.curation.foreign_tars import foreign_samples
from pointworld_assets.curation.mix_spec import SourceSpec
from pointworld_assets.engine.fetching import Fetcher
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import describe_search
from pointworld_assets.tables.conditions import clips_where, count_gaps, describe_gaps
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.layout import SPLITS, index_name
from pointworld_assets.training.tars import LEAST_TAR_BYTES, Payload, stored_payloads
from pointworld_assets.workspace.digests import stamp
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError


class SampleRef(NamedTuple):
    key: str
    split: str
    read: Callable[[], list[Payload]]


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
    def _indexed(self) -> bool:
        return os.path.exists(index_name(self.tar))

    def __iter__(self) -> Iterator[SampleRef]:
        split = "test" if self.tar.parent.name == "test" else "train"
        if not self._indexed:
            yield from (SampleRef(key, split, read) for key, read in foreign_samples(self.tar))
            return
        index = TarIndex(self.tar)
        last = index[len(index) - 1].members[-1]
        if self.tar.stat().st_size > max(LEAST_TAR_BYTES, last.offset + last.size + 2048):
            raise DamagedError(
                f"{self.tar} holds more than its index lists. If `cat` joined tars, list them one by one."
            )
        for number in range(len(index)):
            key = index[number].key
            if self.chosen is None or key in self.chosen:
                yield SampleRef(key, split, partial(_read_indexed, index, number))


@dataclass(frozen=True)
class ClipStream:
    """Clips of a shard that has no tars in `wds/`. The shard is fetched if one of them is read and is not on disk."""

    fetcher: Fetcher
    shard_id: str
    split: str
    chosen: tuple[str, ...]

    def count(self) -> int:
        return len(self.chosen)

    def identity(self) -> object:
        return [self.shard_id, self.split, self.chosen]

    def __iter__(self) -> Iterator[SampleRef]:
        return (SampleRef(clip_id, self.split, partial(self._read, clip_id)) for clip_id in self.chosen)

    def _read(self, clip_id: str) -> list[Payload]:
        return self.fetcher.source(self.shard_id).read(clip_id)


Stream = TarStream | ClipStream


class Found(NamedTuple):
    streams: list[Stream]
    absent: list[str]
    """Tars that are missing and allowed to be."""
    notes: list[str]
    content: object = None
    """For a condition: which clips it chose, wherever their bytes are."""


def find_streams(project: Project, source: SourceSpec, base: Path, fetcher: Fetcher) -> Found:
    if source.where:
        return _catalog_streams(project, source, fetcher)
    streams, absent = list[Stream](), []
    for pattern in source.shards or ():
        if pattern.startswith("pipe:") or "://" in pattern:
            raise UsageError(
                f"shards cannot be {pattern!r}: no command is run and nothing is fetched. Give local paths."
            )
        try:
            names = list(braceexpand(pattern, escape=False))
        except ValueError:
            raise UsageError(f"shards {pattern!r} has a brace that is not matched.") from None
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
    return Found(streams, absent, [])


def _catalog_streams(project: Project, source: SourceSpec, fetcher: Fetcher) -> Found:
    assert source.where
    rows = clips_where(project.tables, source.where, "shard_id", "clip_id", "usable", "split")
    chosen_split = source.split or ("all" if _asks_for_test(project, source.where) else "train")
    splits = SPLITS if chosen_split == "all" else (chosen_split,)
    streams, notes, content = list[Stream](), [describe_search(project), *project.tables.notes], []
    notes += describe_gaps(count_gaps(project.tables, source.where))
    if not source.split and (left_out := sum(row[2] and row[3] == "test" for row in rows if "test" not in splits)):
        notes.append(f"{left_out} test clips meet {source.where!r} and were left out; `split: all` takes them too.")
    for shard_id, group in groupby((row for row in rows if row[2] and row[3] in splits), lambda row: row[0]):
        shard, labels = Shard(project, shard_id), {row[1]: row[3] for row in group}
        content.append([shard.flows_version, labels])
        if shard.evicted and not shard.why_outdated("clips"):
            fetcher.want(shard_id, labels)
            by_split = ((split, tuple(c for c, label in labels.items() if label == split)) for split in splits)
            streams += [ClipStream(fetcher, shard_id, split, chosen) for split, chosen in by_split if chosen]
            continue
        if shard.why_outdated(EXPORT):
            raise PointWorldError(
                f"The tars of {shard_id} are not current. Run `pointworld-assets run {shard_id}` first."
            )
        for tar in (project.home.root / name for name in shard.receipts[EXPORT].outputs if name.endswith(".tar")):
            if chosen := labels.keys() & {sample.key for sample in TarIndex(tar).samples()}:
                streams.append(TarStream(tar, frozenset(chosen)))
    if not streams and not source.allow_missing:
        raise PointWorldError(
            f"No usable {' or '.join(splits)} clip meets {source.where!r}. Test clips need `split: test`."
        )
    return Found(streams, [], notes, content)


def _asks_for_test(project: Project, condition: str) -> bool:
    """By what it means: some clip meets it if it is a test clip, and would not in another split."""
    if "split" not in condition.lower():
        return False
    test, train, excluded = (
        set(clips_where(project.tables, condition, "clip_id", as_split=split))
        for split in ("test", "train", "excluded")
    )
    return not test <= train & excluded


def _read_indexed(index: TarIndex, number: int) -> list[Payload]:
    return stored_payloads(index[number])
