"""Opens a split of a training folder, on disk or by ranges in a bucket, and refuses a folder that is not whole."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from typing_extensions import Self

from pointworld_assets.training.identity import id_of_sums, sum_of_tar
from pointworld_assets.training.index import (
    ACTIONS,
    INDEX,
    METADATA_GLOB,
    SPLITS,
    TRAINER_SPLITS,
    Entry,
    Member,
    StoredSample,
    TarIndex,
    index_name,
    stated_count,
)
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import BlockedError, DamagedError, NotFoundError, UsageError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.records import Model, Record
from pointworld_assets.workspace.text import for_shell, some_of
from pointworld_assets.workspace.workers import MOST_THREADS, side_by_side

_HEADER_BYTES = 4096
_MARK_LENGTH = 8
CLAIM = ".pointworld-claim.json"
"""In a bucket, the first object that we write."""
WHOLE = ".pointworld-whole.json.zst"
"""And the last."""
UNFINISHED_MARK = ".pointworld-unfinished-"
"""With a chunk's number: that chunk has changed the folder, and has not ended."""
CHUNK_MARK = ".pointworld-chunk-"
"""With `NUMBER-of-COUNT-CHOICE`: that chunk is written, and the folder still lacks others."""
REFUSED_MARK = ".pointworld-refused-"
"""With a shard's id: the gate has refused some of its clips in the folder."""
REPORT_FILE = "report.json"


class RefusedMark(Record):
    clips: dict[str, str | None]
    """With their digests, as far as those are known."""
    arguments: list[str] | None = None
    """Of the command that writes the folder again, without them."""


class ChunkMark(Record):
    tars: dict[str, str]
    """The digest of each index, by the name of its tar."""


class IndexSummary(Model):
    """What a reader needs of an index before it reads a sample."""

    header: str
    keys: list[str]
    marks: str
    """A short hash of each line, by which a replaced index shows."""

    @classmethod
    def of(cls, tar: Path) -> Self:
        """`tar` need not be on disk, but its index must."""
        header, *lines = Path(index_name(tar)).read_bytes().splitlines(keepends=True)
        return cls(header=header.decode(), keys=TarIndex(tar).keys(), marks="".join(map(_mark, lines)))


@dataclass(frozen=True)
class BucketSample(StoredSample):
    place: BucketPath

    def read(self, members: Iterable[Member] | None = None) -> dict[str, NDArray[np.uint8]]:
        """Neighbours come in one request."""
        asked = dict.fromkeys(self.members if members is None else members)
        runs = [list(run) for is_asked, run in groupby(self.members, asked.__contains__) if is_asked]
        contents = {field: content for run in side_by_side(self._read_run, runs) for field, content in run.items()}
        return {member.field: contents[member.field] for member in asked}

    def _read_run(self, run: list[Member]) -> dict[str, NDArray[np.uint8]]:
        start, end = run[0].offset, run[-1].offset + run[-1].size

        def split(content: bytes) -> dict[str, NDArray[np.uint8]]:
            whole = np.frombuffer(content, np.uint8)
            return {m.field: self._checked(m, whole[m.offset - start :][: m.size].copy()) for m in run}

        return self.place.read(start, end, split) if end > start else split(b"")


class BucketIndex(TarIndex):
    """With an `IndexSummary`, opening it takes no request."""

    def __init__(self, tar: BucketPath, known: IndexSummary | None = None, folder: str = INDEX) -> None:
        self.tar, self._place, self._known, self._folder = str(tar), tar, known, folder
        self._index = tar.parent.parent / index_name(tar.name, folder)
        self._path = str(self._index)
        if known:
            self._take_header(known.header.encode())
        else:
            self._fetch_header(_HEADER_BYTES)

    def _fetch_header(self, size: int) -> None:
        def take(content: bytes) -> None:
            line, newline, _ = content.partition(b"\n")
            return (
                self._take_header(line + newline) if newline or len(content) < size else self._fetch_header(16 * size)
            )

        self._index.read(0, size, take)

    def action_file(self) -> TarIndex | None:
        with suppress(NotFoundError):
            return BucketIndex(self._place, folder=ACTIONS)
        return None

    def _sample(self, key: str, members: list[Member]) -> StoredSample:
        return BucketSample(self.tar, key, members, self._place)

    def entry(self, number: int) -> Entry:
        start, end = self._bounds[number : number + 2].tolist()

        def parse(line: bytes) -> Entry:
            if self._known:
                unchanged = self._known.marks.startswith(_mark(line), number * _MARK_LENGTH)
            else:  # The reader of an action file compares the line's key, which spares a request.
                unchanged = self._folder == ACTIONS or self._index.read(0, len(self._opening)) == self._opening
            if not unchanged:
                raise self._replaced()
            return self._parsed(number, line)

        try:
            return self._index.read(start, end, parse)
        except NotFoundError:
            raise self._replaced() from None

    def keys(self) -> list[str]:
        return self._known.keys if self._known else super().keys()

    def _content(self) -> bytes:
        return self._index.read(check=self._checked)


def _mark(line: bytes) -> str:
    return digest_bytes(line)[:_MARK_LENGTH]


class CompletionMarker(Record):
    tars: dict[str, IndexSummary]
    """By name, so that a reader starts with one request."""
    id: str | None = None


def open_split(folder: Path | BucketPath, split: str, leaves_out_refused: bool = False) -> list[TarIndex]:
    """A caller that `leaves_out_refused` reads the gate's marks itself."""
    if isinstance(folder, BucketPath):
        return _in_bucket(folder, split, leaves_out_refused)
    if not (folder / (needed := split if split in TRAINER_SPLITS else "train")).is_dir():
        raise _no_training_folder(folder, f"{needed}/")
    require_finished(folder, names := os.listdir(folder), leaves_out_refused)
    indexes = [TarIndex(tar) for tar in sorted((folder / split).glob("[!.]*.tar"))]
    _require_as_listed(folder, names, split, indexes)
    return _counted(folder, split, indexes, {path: path.read_bytes() for path in folder.glob(METADATA_GLOB)})


def folder_id(folder: Path | BucketPath, opened: Mapping[str, list[TarIndex]]) -> str:
    """`opened` has the indexes of the splits that are open already."""
    with suppress(NotFoundError):
        if isinstance(folder, BucketPath):
            marker = (folder / WHOLE).read(check=partial(_read_whole, folder))
            headers = {json.loads(tar.header)["digest"] for tar in marker.tars.values()}
            if marker.id and headers >= {index.digest for indexes in opened.values() for index in indexes}:
                return marker.id
    indexes = [index for split in SPLITS for index in opened.get(split) or open_split(folder, split)]
    return id_of_sums(side_by_side(sum_of_tar, indexes, threads=1 if isinstance(folder, Path) else MOST_THREADS))


def require_finished(folder: Path | BucketPath, names: Collection[str], leaves_out_refused: bool = False) -> None:
    """`names` are those at the top of the folder. Chunks that were copied together bring all their marks."""
    marks = refused_marks(folder, names)
    if marks and not leaves_out_refused:
        address = str(folder.absolute() if isinstance(folder, Path) else folder)
        arguments = marks[0].arguments and moved_command(marks[0].arguments, address)
        command = f"`pointworld-assets {for_shell(arguments)}`" if arguments else "its command"
        raise BlockedError(
            f"{folder} holds {sum(len(mark.clips) for mark in marks)} clips that the gate has refused since. "
            f"To mend it, run {command} again. Or copy its other clips, with `pointworld-assets subset --from`."
        )
    unfinished = [name for name in names if name.startswith(UNFINISHED_MARK)]
    if unfinished or (CLAIM in names and WHOLE not in names and not marks):
        anyway = "" if CLAIM in names else f" To use it as it is, delete {some_of(unfinished)} there."
        raise DamagedError(
            f"{folder} is not whole: it is being written, or that failed or was interrupted. "
            f"Run its command again.{anyway}"
        )
    chunks = [found for name in names if (found := re.fullmatch(rf"{CHUNK_MARK}\d+-of-(\d+)-(\w+)", name))]
    if not chunks or _tars_in_report(folder, names) is not None:  # A whole version may lie over older chunks.
        return
    if len({found.groups() for found in chunks}) > 1:
        raise DamagedError(f"{folder} is not whole: its chunks chose from different clips. Run them again.")
    if len(chunks) < int(chunks[0][1]):
        raise DamagedError(
            f"{folder} is not whole: it holds only {len(chunks)} of a subset's {chunks[0][1]} chunks. Run the others, "
            f"or copy them here. To use it as it is, delete {some_of([found[0] for found in chunks])} there."
        )


def moved_command(arguments: list[str], address: str) -> list[str]:
    """The same command for the folder's present address. Its last argument is the old one."""
    *others, old = arguments
    return [*(address + one.removeprefix(old) if one.startswith(f"{old}/") else one for one in others), address]


def refused_marks(folder: Path | BucketPath, names: Iterable[str]) -> list[RefusedMark]:
    marked = sorted(name for name in names if name.startswith(REFUSED_MARK))
    return [RefusedMark.from_bytes(_read(folder, name), str(folder / name)) for name in marked]


def require_no_other_tars(folder: Path, names: Collection[str]) -> None:
    """For a reader of some tars, to which it does not matter whether others are gone."""
    listed = _listed_tars(folder, names)
    found = {f"{tar.parent.name}/{tar.name}" for split in SPLITS for tar in (folder / split).glob("[!.]*.tar")}
    if listed is not None and found - listed.keys():
        raise _not_as_listed(folder, found - listed.keys())


def _require_as_listed(folder: Path | BucketPath, names: Collection[str], split: str, indexes: list[TarIndex]) -> None:
    """Copying a new version over an old one leaves the tars that only the old one had."""
    if (listed := _listed_tars(folder, names)) is None:
        return
    expected = {(name, digest) for name, digest in listed.items() if name.startswith(f"{split}/")}
    found = {(f"{split}/{Path(index.tar).name}", index.digest) for index in indexes}
    if expected != found:
        raise _not_as_listed(folder, {name for name, _ in expected ^ found})


def _not_as_listed(folder: object, tars: Collection[str]) -> DamagedError:
    return DamagedError(
        f"{folder} is not what its report lists: {some_of(sorted(tars))} is missing or is of another version. "
        "Run its command again, or copy it anew, as with `rsync --delete`."
    )


def _listed_tars(folder: Path | BucketPath, names: Collection[str]) -> dict[str, str] | None:
    """The digest of each tar's index, by the report or else by the chunks' marks. None if they do not say."""
    if (listed := _tars_in_report(folder, names)) is not None:
        return listed
    marks = [_read(folder, name) for name in names if name.startswith(CHUNK_MARK)]
    if not marks or not all(marks):
        return None
    return {name: digest for mark in marks for name, digest in ChunkMark.from_bytes(mark, str(folder)).tars.items()}


def _tars_in_report(folder: Path | BucketPath, names: Collection[str]) -> dict[str, str] | None:
    """Only the report of a whole folder lists them."""
    if REPORT_FILE not in names:
        return None
    try:
        tars = json.loads(_read(folder, REPORT_FILE)).get("tars")
    except (ValueError, AttributeError):
        raise DamagedError(f"{folder / REPORT_FILE} is damaged. Run the command that wrote it again.") from None
    return tars if isinstance(tars, dict) else None


def _read(folder: Path | BucketPath, name: str) -> bytes:
    return (folder / name).read_bytes() if isinstance(folder, Path) else (folder / name).read()


def _in_bucket(folder: BucketPath, split: str, leaves_out_refused: bool) -> list[TarIndex]:
    with suppress(NotFoundError):
        tars = (folder / WHOLE).read(check=partial(_read_whole, folder)).tars
        if not tars:
            raise _no_training_folder(folder, "tars")
        return [BucketIndex(folder / name, tars[name]) for name in sorted(tars) if name.startswith(f"{split}/")]
    # Another program copied it there.
    names = folder.listing()
    require_finished(folder, names.keys() - {WHOLE}, leaves_out_refused)
    places = [folder / name for name in names if re.fullmatch(rf"{split}/[^./][^/]*\.tar", name)]
    metadata = [folder / name for name in names if fnmatchcase(name, METADATA_GLOB)]
    if not places and not metadata:
        raise _no_training_folder(folder, f"{split}/")
    indexes = list[TarIndex](side_by_side(BucketIndex, places))
    _require_as_listed(folder, names, split, indexes)
    return _counted(folder, split, indexes, dict(zip(metadata, side_by_side(BucketPath.read, metadata), strict=True)))


def _read_whole(folder: BucketPath, content: bytes) -> CompletionMarker:
    try:
        return CompletionMarker.from_bytes(zstandard.decompress(content), str(folder / WHOLE))
    except zstandard.ZstdError:
        raise DamagedError(f"{folder / WHOLE} is damaged. Run the command that wrote the folder again.") from None


def _counted(folder: object, split: str, indexes: list[TarIndex], metadata: Mapping[Any, bytes]) -> list[TarIndex]:
    stated, held = sum(stated_count(content, split, path) for path, content in metadata.items()), sum(map(len, indexes))
    if stated != held:
        raise DamagedError(
            f"{folder} should have {stated} {split} samples, but its tars hold {held}. "
            "A file is missing, or the folder is being written."
        )
    return indexes


def _no_training_folder(folder: object, lacks: str) -> UsageError:
    return UsageError(f"{folder} is not a training folder: it has no {lacks}. Give wds/, a subset or a mixture.")
