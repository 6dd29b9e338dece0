"""Where a mixture's samples come from. A sample is a reference until it is written, except in a compressed tar."""

import glob
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.curation.mix_spec import SourceSpec
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.sql import clips_where
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.layout import index_name
from pointworld_assets.training.tars import Payload, stored_payloads
from pointworld_assets.workspace.digests import stamp
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError

MOST_TARS = 1_000_000
MOST_MEMBER_BYTES = 2_000_000_000
_COMPRESSED = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ")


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
            yield from (SampleRef(key, split, read) for key, read in _foreign_samples(self.tar))
            return
        index = TarIndex(self.tar)
        for number in range(len(index)):
            key = index[number].key
            if self.chosen is None or key in self.chosen:
                yield SampleRef(key, split, partial(_read_indexed, index, number))


def find_streams(project: Project, source: SourceSpec, base: Path) -> tuple[list[TarStream], list[str]]:
    """The source's tars, and those that are missing and allowed to be."""
    if source.where:
        return _catalog_streams(project, source), []
    streams, absent = [], []
    for pattern in source.shards or ():
        if pattern.startswith("pipe:") or "://" in pattern:
            raise UsageError(
                f"shards cannot be {pattern!r}: no command is run and nothing is fetched. Give local paths."
            )
        try:
            names = list(islice(braceexpand(pattern, escape=False), MOST_TARS + 1))
        except ValueError:
            raise UsageError(f"shards {pattern!r} has a brace that is not matched.") from None
        if len(names) > MOST_TARS:
            raise UsageError(f"shards {pattern!r} names more than the limit of {MOST_TARS:,} tars.")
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
    return streams, absent


def _catalog_streams(project: Project, source: SourceSpec) -> list[TarStream]:
    assert source.where
    rows = clips_where(project.home.table_files, source.where, "shard_id", "clip_id", "usable", "split")
    streams = []
    for shard_id, group in groupby((row for row in rows if row[2] and row[3] in source.splits), lambda row: row[0]):
        shard, clip_ids = Shard(project, shard_id), {row[1] for row in group}
        if shard.why_outdated(EXPORT):
            raise PointWorldError(
                f"The tars of {shard_id} are not current. Run `pointworld-assets run {shard_id}` first."
            )
        for tar in (project.home.root / name for name in shard.receipts[EXPORT].outputs if name.endswith(".tar")):
            if chosen := clip_ids.intersection(sample.key for sample in TarIndex(tar).samples()):
                streams.append(TarStream(tar, frozenset(chosen)))
    if not streams and not source.allow_missing:
        raise PointWorldError(
            f"No usable {' or '.join(source.splits)} clip meets {source.where!r}. Test clips need `split: test`."
        )
    return streams


def _read_indexed(index: TarIndex, number: int) -> list[Payload]:
    return stored_payloads(index[number])


def _foreign_samples(tar: Path) -> Iterator[tuple[str, Callable[[], list[Payload]]]]:
    """By WebDataset's rule, except that a field that comes again starts a new sample and is no error."""
    key, fields = "", dict[str, bytes | tuple[int, int]]()
    for name, content in _members(tar):
        folder, slash, base = name.rpartition("/")
        stem, _, field = base.partition(".")
        if not stem or not field or (name.startswith("__") and name.split("/")[0].endswith("__")):
            continue
        if fields and (folder + slash + stem != key or field in fields):
            yield key, partial(_read_foreign, tar, key, fields)
            fields = {}
        key, fields[field] = folder + slash + stem, content
    if fields:
        yield key, partial(_read_foreign, tar, key, fields)


def _members(tar: Path) -> Iterator[tuple[str, bytes | tuple[int, int]]]:
    """Each file's name, with its offset and size, or with its bytes where the tar cannot seek."""
    try:
        with tar.open("rb") as file:
            compressed = file.peek(8).startswith(_COMPRESSED)
            with tarfile.open(fileobj=file, mode="r|*" if compressed else "r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    if member.size > MOST_MEMBER_BYTES:
                        raise tarfile.TarError(f"{member.name!r} is over the limit of {MOST_MEMBER_BYTES:,} bytes")
                    if not member.isreg():
                        continue
                    if (compressed or member.issparse()) and (content := archive.extractfile(member)):
                        yield member.name, content.read()
                    else:
                        yield member.name, (member.offset_data, member.size)
                # tarfile takes a damaged or absent header for the end.
                if compressed:
                    whole = archive.fileobj.tell() == archive.offset + tarfile.BLOCKSIZE
                else:
                    whole = os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) == bytes(tarfile.BLOCKSIZE)
                if not whole:
                    raise tarfile.TarError(f"it is damaged or cut short at byte {archive.offset}")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise DamagedError(f"{tar} is not a readable tar: {error}.") from None


def _read_foreign(tar: Path, key: str, fields: dict[str, bytes | tuple[int, int]]) -> list[Payload]:
    payloads = []
    with tar.open("rb", buffering=0) as file:
        for field, place in fields.items():
            content = place if isinstance(place, bytes) else os.pread(file.fileno(), place[1], place[0])
            if not isinstance(place, bytes) and len(content) != place[1]:
                raise DamagedError(f"{tar} is cut short in {key}, field {field}.")
            payloads.append(Payload(field, [content]))
    return payloads
