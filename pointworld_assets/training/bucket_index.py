"""An indexed tar in a bucket, read by ranges."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.training.index import Member, StoredSample, TarIndex
from pointworld_assets.training.layout import index_name
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.errors import NotFoundError
from pointworld_assets.workspace.records import Model

_HEADER_BYTES = 4096
_MARK_LENGTH = 8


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

    def __init__(self, tar: BucketPath, known: IndexSummary | None = None) -> None:
        self.tar, self._place, self._known = str(tar), tar, known
        self._index = tar.parent.parent / index_name(tar.name)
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

    def __getitem__(self, number: int) -> StoredSample:
        start, end = self._bounds[number : number + 2].tolist()

        def parse(line: bytes) -> StoredSample:
            if self._known:
                unchanged = self._known.marks.startswith(_mark(line), number * _MARK_LENGTH)
            else:
                unchanged = self._index.read(0, len(self._opening)) == self._opening
            if not unchanged:
                raise self._replaced()
            return BucketSample(self.tar, *self._parsed(number, line), self._place)

        try:
            return self._index.read(start, end, parse)
        except NotFoundError:
            raise self._replaced() from None

    def keys(self) -> list[str]:
        return self._known.keys if self._known else self._index.read(check=self._keys_in)


def _mark(line: bytes) -> str:
    return digest_bytes(line)[:_MARK_LENGTH]
