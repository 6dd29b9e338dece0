"""The names in a training folder, and a tar's side index: where each member is and what it must hash to.

A folder is made of parts, such as shards, that are written independently. An index is JSON Lines: a header, then one
line per sample. The header says where each line ends, so a reader reaches any sample with one small read. A tar's
action file has the same form, and the same samples in the same order.
"""

import hashlib
import json
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from xxhash import xxh3_64_hexdigest

from pointworld_assets.droid.fields import clip_digest
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.records import Record

SPLITS = ("train", "val", "test")
TRAINER_SPLITS = ("train", "test")
"""NVIDIA's trainer needs these in every folder. `val` is only where it has samples."""
INDEX, ACTIONS = "index", "actions"
MIXTURE = "mixture"
"""The name of a part that has clips of any shards, in an order of its own."""
METADATA_GLOB = "metadata_rank*.json"
Entry = dict[str, Any]
"""One sample's line."""
_WAY_OUT = "Run `pointworld-assets verify`, and then the command that made it: in a home, `run`."


def tar_name(folder: str, split: str, part: str, number: int) -> str:
    return str(Path(folder, split, f"{part}-{split}-{number:05d}.tar"))


def index_name(tar: Path | str, folder: str = INDEX) -> str:
    """Indexes have their own folder beside `train/` and `test/`, out of the way of tools that list tars."""
    return str(Path(tar).parent.parent / folder / f"{Path(tar).name}.jsonl")


def metadata_name(folder: str, rank: int) -> str:
    return str(Path(folder, f"metadata_rank{rank}.json"))


def rank_of(part: str) -> int:
    """The number of its metadata file."""
    return 0 if part == MIXTURE else shard_number(part)


def part_globs(folder: str, part: str) -> list[str]:
    """All the files that a part may have."""
    tars, metadata = tar_globs(folder, part), metadata_name(folder, rank_of(part))
    return [*tars, *(index_name(tar, kind) for kind in (INDEX, ACTIONS) for tar in tars), metadata]


def part_tars(folder: Path, part: str) -> list[Path]:
    return sorted(tar for pattern in tar_globs("", part) for tar in folder.glob(pattern))


def tar_globs(folder: str, part: str) -> list[str]:
    return [str(Path(folder, split, f"{part}-{split}-{'[0-9]' * 5}.tar")) for split in SPLITS]


def stated_count(metadata: bytes, split: str, origin: object) -> int:
    """A part's samples in a split, as NVIDIA's trainer counts them."""
    try:
        counts = json.loads(metadata)
        return operator.index(counts[split]["processed_count"]) if split in (*TRAINER_SPLITS, *counts) else 0
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{origin} is damaged: it has no processed_count for {split}.") from error


class Member(NamedTuple):
    field: str
    offset: int
    size: int
    sha256: str | None
    """Only where it came with the bytes: format 1 began by always computing it."""
    xxh3: str
    """What readers check: SHA-256 would cost more than the read."""


@dataclass(frozen=True)
class StoredSample:
    tar: Path | str
    key: str
    members: list[Member]

    @property
    def digest(self) -> str:
        """Of the clip's bytes, from the index alone."""
        return clip_digest((member.field, member.xxh3) for member in self.members)

    def read(self, members: Iterable[Member] | None = None) -> dict[str, NDArray[np.uint8]]:
        """The bytes by field, checked. Each has its own aligned, writable buffer."""
        contents = {}
        try:
            with open(self.tar, "rb", buffering=0) as file:
                for member in self.members if members is None else members:
                    content = np.empty(member.size, np.uint8)
                    count = os.preadv(file.fileno(), [content.data], member.offset)
                    contents[member.field] = self._checked(member, content[:count])
        except OSError as error:
            raise DamagedError(f"Cannot read {self.key} from {self.tar}: {error.strerror}. {_WAY_OUT}") from error
        return contents

    def _checked(self, member: Member, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if len(content) != member.size or xxh3_64_hexdigest(content.data) != member.xxh3:
            raise DamagedError(f"{self.tar} is damaged in {self.key}, field {member.field}. {_WAY_OUT}")
        return content


class _Header(Record):
    digest: str
    line_ends: list[int]


class _ActionHeader(_Header):
    sums: dict[str, str] = Field(default_factory=dict)
    """What the tar adds to the dataset's id, by the digest of its index. It spares a reader the whole index."""


def encode_index(samples: Iterable[tuple[str, list[Member]]]) -> bytes:
    return encode_lines(_entries(samples))


def encode_lines(entries: Iterable[Entry], sums: dict[str, str] | None = None) -> bytes:
    lines = _lines(entries)
    body = b"".join(lines)
    ends = np.cumsum([len(line) for line in lines]).tolist()
    header = partial(_ActionHeader, sums=sums) if sums else _Header
    return header(digest=digest_bytes(body), line_ends=ends).to_bytes() + body


def _entries(samples: Iterable[tuple[str, list[Member]]]) -> Iterator[Entry]:
    for key, members in samples:
        yield {"key": key, "members": [{k: v for k, v in m._asdict().items() if v is not None} for m in members]}


def _lines(entries: Iterable[Entry]) -> list[bytes]:
    bodies = (json.dumps(entry, separators=(",", ":")).encode()[1:] + b"\n" for entry in entries)
    return [_seal(body) + body for body in bodies]


class TarIndex:
    """With the folder `ACTIONS`, it reads the tar's action file instead, through `entry`."""

    def __init__(self, tar: Path, folder: str = INDEX) -> None:
        self.tar: Path | str = tar
        self._path = index_name(tar, folder)
        try:
            with open(self._path, "rb") as file:
                self._take_header(file.readline())
        except FileNotFoundError:
            raise DamagedError(f"{tar} has no index at {self._path}. {_WAY_OUT}") from None

    def action_file(self) -> "TarIndex | None":
        return TarIndex(Path(self.tar), ACTIONS) if os.path.exists(index_name(self.tar, ACTIONS)) else None

    def _take_header(self, line: bytes) -> None:
        header = _ActionHeader.from_bytes(line, self._path)
        self.digest, self.sums = header.digest, header.sums
        self._opening = line[:64]
        self._bounds = np.array([0, *header.line_ends], np.int64) + len(line)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, number: int) -> StoredSample:
        entry = self.entry(number)
        return self._sample(entry["key"], [Member(**{"sha256": None} | member) for member in entry["members"]])

    def _sample(self, key: str, members: list[Member]) -> StoredSample:
        return StoredSample(self.tar, key, members)

    def entry(self, number: int) -> Entry:
        start, end = self._bounds[number : number + 2].tolist()
        try:
            with open(self._path, "rb", buffering=0) as file:
                unchanged = file.read(len(self._opening)) == self._opening
                line = os.pread(file.fileno(), end - start, start)
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise self._replaced()
        return self._parsed(number, line)

    @property
    def split(self) -> str:
        return Path(self.tar).parent.name

    def clip_digests(self) -> list[tuple[str, str]]:
        """Each sample's key, with the digest of its bytes."""
        entries = map(json.loads, self._content().splitlines()[1:])
        return [(one["key"], clip_digest((m["field"], m["xxh3"]) for m in one["members"])) for one in entries]

    def _content(self) -> bytes:
        return self._checked(Path(self._path).read_bytes())

    def _checked(self, content: bytes) -> bytes:
        if digest_bytes(memoryview(content)[self._bounds[0] :]) != self.digest:
            raise DamagedError(f"{self._path} is damaged or was replaced. {_WAY_OUT}")
        return content

    def keys(self) -> list[str]:
        """Each line begins with its key, so the members need no parsing."""
        content = self._content()
        starts = (start + SEAL_LENGTH + len(b'"key":') for start in self._bounds[:-1].tolist())
        return [json.loads(content[start : content.index(b',"members":[', start)]) for start in starts]

    def _parsed(self, number: int, line: bytes) -> Entry:
        if line[:SEAL_LENGTH] != _seal(line[SEAL_LENGTH:]):
            raise DamagedError(f"{self._path} is damaged at sample {number} of {self.tar}. {_WAY_OUT}")
        return dict(json.loads(line))

    def _replaced(self) -> DamagedError:
        return DamagedError(f"{self.tar} was withdrawn or replaced after it was opened. Open the folder again.")

    def digest_with_sha256(self) -> str:
        """The digest that this index would have had when every member's SHA-256 was listed. It may read the tar."""

        def completed(sample: StoredSample) -> list[Member]:
            contents = sample.read(member for member in sample.members if not member.sha256)
            return [
                m._replace(sha256=m.sha256 or hashlib.sha256(contents[m.field].data).hexdigest())
                for m in sample.members
            ]

        return digest_bytes(b"".join(_lines(_entries((sample.key, completed(sample)) for sample in self.samples()))))

    def samples(self) -> list[StoredSample]:
        return [self[number] for number in range(len(self))]


def _seal(body: bytes) -> bytes:
    return b'{"checksum":"%s",' % xxh3_64_hexdigest(body).encode()


SEAL_LENGTH = len(_seal(b""))
