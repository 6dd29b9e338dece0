"""The one tar writer. Equal samples give equal bytes."""

import json
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple, Self

from xxhash import xxh3_64

from pointworld_assets.droid.fields import clip_digest, digest_pieces
from pointworld_assets.droid.ids import clip_id_in
from pointworld_assets.training.index import (
    SPLITS,
    TRAINER_SPLITS,
    Member,
    StoredSample,
    encode_index,
    index_name,
    metadata_name,
    rank_of,
    tar_name,
)
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import Bytes, Staging
from pointworld_assets.workspace.records import FORMAT

# NVIDIA's trainer skips a smaller tar without a word.
LEAST_TAR_BYTES = 1 << 20
JOINTS_MEMBER = "joint_positions.npy"
_END = bytes(2 * tarfile.BLOCKSIZE)


class Payload(NamedTuple):
    """One member's content, in pieces so that an array is not copied to join it to its header."""

    field: str
    pieces: Sequence[Bytes]
    sha256: str | None = None
    """If the index that it came from listed it."""
    known_xxh3: str | None = None
    """If these very bytes were hashed already."""

    @property
    def xxh3(self) -> str:
        return self.known_xxh3 or digest_pieces(self.pieces)

    @property
    def size(self) -> int:
        return sum(len(piece) for piece in self.pieces)

    @property
    def content(self) -> Bytes:
        return self.pieces[0] if len(self.pieces) == 1 else b"".join(self.pieces)


class Sample(NamedTuple):
    split: str
    key: str
    payloads: list[Payload]


def digest_payloads(payloads: Sequence[Payload]) -> str:
    """The digest that a stored sample with these fields has."""
    return clip_digest((payload.field, payload.xxh3) for payload in payloads)


def joints_in(payloads: Iterable[Payload]) -> bytes:
    """The joint positions in `.npy` form, or nothing."""
    return next((bytes(payload.content) for payload in payloads if payload.field == JOINTS_MEMBER), b"")


def stored_payloads(sample: StoredSample, fields: Collection[str] | None = None) -> list[Payload]:
    members = [member for member in sample.members if fields is None or member.field in fields]
    contents = sample.read(members)
    return [Payload(member.field, [contents[member.field].data], member.sha256, member.xxh3) for member in members]


def index_by_reading(archive: tarfile.TarFile) -> list[tuple[str, list[Member]]]:
    """The keys and members of the clips in a tar that we wrote."""
    members = []
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
        key, _, field = info.name.partition(".")
        if clip_id_in(key) and info.isreg() and (content := archive.extractfile(info)):
            members.append((key, Member(field, info.offset_data, info.size, None, xxh3_64(content.read()).hexdigest())))
    return [(key, [member for _, member in group]) for key, group in groupby(members, lambda pair: pair[0])]


class TarWriter:
    def __init__(self, write: Callable[[Bytes], object]) -> None:
        self._write = write
        self.size = 0

    def add(self, key: str, payloads: Sequence[Payload], limit: int | None = None) -> list[Member] | None:
        """Write a sample, unless the finished tar would then be larger than `limit`."""
        headers = [_header(f"{key}.{payload.field}", payload.size) for payload in payloads]
        needed = sum(map(len, headers)) + sum(payload.size + _padding(payload.size) for payload in payloads)
        if limit is not None and self.size + needed + len(_END) > limit:
            return None
        members = []
        for header, payload in zip(headers, payloads, strict=True):
            self._put(header)
            members.append(Member(payload.field, self.size, payload.size, payload.sha256, payload.xxh3))
            for piece in payload.pieces:
                self._put(piece)
            self._put(bytes(_padding(payload.size)))
        return members

    def finish(self, least_bytes: int = 0) -> None:
        self._put(_END + bytes(max(0, least_bytes - self.size - len(_END))))

    def _put(self, content: Bytes) -> None:
        self._write(content)
        self.size += len(content)


class SplitTars:
    """Stages one part's tars and their indexes. A sample that is larger than `tar_size` gets a tar to itself."""

    least_bytes = 0

    def __init__(self, staging: Staging, folder: str, part: str, tar_size: int) -> None:
        self.counts: Counter[str] = Counter()
        self._staging = staging
        self._folder = folder
        self._part = part
        self._tar_size = tar_size
        self._open: dict[str, IndexedTar] = {}
        self._started: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with ExitStack() as stack:
            for tar in self._open.values():
                stack.callback(tar.abandon if error_type else tar.finish)

    def add(self, split: str, key: str, payloads: Sequence[Payload]) -> None:
        if split not in self._open or not self._open[split].add(key, payloads, self._tar_size):
            if split in self._open:
                self._open.pop(split).finish()
            name = tar_name(self._folder, split, self._part, self._started[split])
            self._started[split] += 1
            self._open[split] = IndexedTar(self._staging, name, self.least_bytes)
            self._add_first(self._open[split], key, payloads)
        self.counts[split] += 1

    def _add_first(self, tar: "IndexedTar", key: str, payloads: Sequence[Payload]) -> None:
        tar.add(key, payloads)


class TrainingWriter(SplitTars):
    """Stages one part of a training folder: tars, their indexes and `metadata_rank<rank>.json`."""

    least_bytes = LEAST_TAR_BYTES

    def __init__(self, staging: Staging, folder: str, part: str, rank: int, tar_size: int) -> None:
        super().__init__(staging, folder, part, tar_size)
        self._rank = rank

    def __exit__(self, error_type: object, *_: object) -> None:
        super().__exit__(error_type)
        if not error_type:
            stage_metadata(self._staging, self._folder, self._rank, self.counts)

    def _add_first(self, tar: "IndexedTar", key: str, payloads: Sequence[Payload]) -> None:
        if not tar.add(key, payloads, self._tar_size):
            raise UsageError(f"{key} does not fit in a tar of {self._tar_size} bytes. Raise TAR_SIZE.")


def stage_metadata(staging: Staging, folder: str, rank: int, counts: Counter[str]) -> None:
    splits = [split for split in SPLITS if split in TRAINER_SPLITS or counts[split]]
    for split in splits:
        (staging.root / folder / split).mkdir(parents=True, exist_ok=True)
    metadata = {"format": FORMAT, **{split: {"processed_count": counts[split]} for split in splits}}
    staging.write(metadata_name(folder, rank), json.dumps(metadata).encode())


def stage_tars(staging: Staging, folder: str, part: str, samples: Iterable[Sample], tar_size: int) -> Counter[str]:
    """Write one part's tars. Returns how many samples each split has."""
    with TrainingWriter(staging, folder, part, rank_of(part), tar_size) as tars:
        for sample in samples:
            tars.add(*sample)
    return tars.counts


class IndexedTar:
    def __init__(self, staging: Staging, name: str, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self._staging = staging
        self._name = name
        self._file = ExitStack()
        self._writer = TarWriter(self._file.enter_context(staging.open(name, cached=False)).write)
        self._samples: list[tuple[str, list[Member]]] = []
        self.abandon = self._file.close

    def add(self, key: str, payloads: Sequence[Payload], limit: int | None = None) -> bool:
        members = self._writer.add(key, payloads, limit)
        if members is not None:
            self._samples.append((key, members))
        return members is not None

    def finish(self) -> None:
        with self._file:
            self._writer.finish(self._least_bytes)
        self._staging.write(index_name(self._name), encode_index(self._samples))


def _header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE
