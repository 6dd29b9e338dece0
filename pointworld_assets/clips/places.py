"""The kinds of place that hold clips' bytes. A clip is asked for by its id and its digest."""

import io
import tarfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Protocol

from pointworld_assets.clips.snapshot_store import ClipListing, EpisodeListing, Snapshot
from pointworld_assets.droid.fields import clip_digest, encode_field
from pointworld_assets.droid.flows import Episode, field_readers
from pointworld_assets.droid.ids import clip_id_in, episode_of, key_of
from pointworld_assets.droid.manifest import episode_of_file
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.decode import stem
from pointworld_assets.training.index import Member, StoredSample, TarIndex
from pointworld_assets.training.tars import Payload, digest_payloads, index_by_reading, stored_payloads
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import digest_file, stamp

Digests = Mapping[str, str | None]
"""By clip id. A clip whose digest is not known is held only by its own package's flows file."""
Contents = set[tuple[str, str]]
"""Clips, each as its id and its digest."""

_MOST_CACHED_TARS = 4096
_numbers_by_index: dict[str, dict[str, list[int]]] = {}
"""A mixture's tars are searched once for each shard."""


class Place(Protocol):
    def holds(self, clip_id: str, digest: str | None) -> bool: ...

    def read(self, clip_id: str, digest: str | None, fields: Collection[str] | None = None) -> list[Payload]:
        """All members, or those named. It raises if it finds other bytes than it should hold."""


def contents_of(samples: Iterable[tuple[str, list[Member]]]) -> Contents:
    """Of a tar with these keys and members."""
    clips = ((clip_id_in(key), members) for key, members in samples)
    return {(clip_id, clip_digest((m.field, m.xxh3) for m in members)) for clip_id, members in clips if clip_id}


@lru_cache(_MOST_CACHED_TARS)
def _read_tar(path: Path, version: object) -> list[StoredSample]:
    try:
        with tarfile.open(path, "r:") as archive:
            return [StoredSample(path, key, members) for key, members in index_by_reading(archive)]
    except tarfile.TarError as error:
        raise DamagedError(f"{path} cannot be read: {error}.") from error


class TarFile:
    """It is read whole if its index is lost. With `thorough`, a sample is read before it counts as held."""

    def __init__(self, path: Path, thorough: bool = False) -> None:
        self.path = path
        self._thorough = thorough

    @cached_property
    def index(self) -> TarIndex:
        return TarIndex(self.path)

    @cached_property
    def size(self) -> int:
        return self.path.stat().st_size

    def clip_ids(self) -> Collection[str]:
        return (self._numbers or {}).keys()

    def contents(self) -> Contents:
        """If its index is damaged, the tar is read."""
        with suppress(DamagedError):
            return {(clip_id, digest) for key, digest in self.index.clip_digests() if (clip_id := clip_id_in(key))}
        return {(clip_id, one.digest) for one in self._by_reading() if (clip_id := clip_id_in(one.key))}

    def holds(self, clip_id: str, digest: str | None) -> bool:
        return self.sample(clip_id, digest) is not None

    def read(self, clip_id: str, digest: str | None, fields: Collection[str] | None = None) -> list[Payload]:
        if not (sample := self.sample(clip_id, digest)):
            raise DamagedError(f"{self.path} was withdrawn or replaced after it was opened.")
        return stored_payloads(sample, fields)

    def sample(self, clip_id: str, digest: str | None) -> StoredSample | None:
        if self._numbers is None:
            with suppress(DamagedError, OSError):
                for sample in self._by_reading():
                    if clip_id_in(sample.key) == clip_id and sample.digest == digest:
                        return sample
            return None
        for number in self._numbers.get(clip_id, ()):
            with suppress(DamagedError, OSError):  # `verify` tells; other places may still serve.
                sample = self.index[number]
                last = sample.members[-1]
                if sample.digest == digest and last.offset + last.size <= self.size:
                    if self._thorough:
                        sample.read()
                    return sample
        return None

    def _by_reading(self) -> list[StoredSample]:
        return _read_tar(self.path, stamp(self.path))

    @cached_property
    def _numbers(self) -> dict[str, list[int]] | None:
        """Each clip's samples, of which a mixture may have several. None if the index is lost."""
        try:
            if self.index.digest not in _numbers_by_index:
                numbers = defaultdict(list)
                for number, clip_id in enumerate(map(clip_id_in, self.index.keys())):
                    if clip_id:
                        numbers[clip_id].append(number)
                if len(_numbers_by_index) == _MOST_CACHED_TARS:
                    _numbers_by_index.clear()
                _numbers_by_index[self.index.digest] = dict(numbers)
            return _numbers_by_index[self.index.digest]
        except (DamagedError, OSError):
            return None


class FlowsFile:
    """It has no index. Either a receipt gives its clips' `digests`, or a clip is read to find its own.

    With a `checksum`, the whole file is checked before it is first used.
    """

    def __init__(self, path: Path, digests: Digests | None = None, checksum: str | None = None) -> None:
        self.path = path
        self.uuid = episode_of_file(path.name)
        self._digests = digests
        self._checksum = checksum

    def clip_ids(self) -> Collection[str]:
        if self._digests is not None:
            return [clip_id for clip_id in self._digests if episode_of(clip_id) == self.uuid]
        with suppress(PointWorldError), Episode(self.checked_path(), uuid=self.uuid) as episode:
            return [f"{self.uuid}-{key}" for key in episode.clip_keys]
        return []

    def contents(self) -> Contents:
        if not (clip_ids := self.clip_ids()):
            raise DamagedError(f"{self.path} cannot be read.")
        return {(clip_id, self._digest_of(clip_id) or "") for clip_id in clip_ids}

    def holds(self, clip_id: str, digest: str | None) -> bool:
        if not clip_id.startswith(self.uuid):
            return False
        try:
            return (self._digests is None or clip_id in self._digests) and self._digest_of(clip_id) == digest
        except PointWorldError:  # Another place may still serve.
            return False

    def read(self, clip_id: str, digest: str | None, fields: Collection[str] | None = None) -> list[Payload]:
        payloads = _read_flows(self.checked_path(), clip_id, fields)
        if digest and fields is None and digest_payloads(payloads) != digest:
            raise DamagedError(
                f"{clip_id} in {self.path} differs from its digest: it changed after the gate judged it."
            )
        return payloads

    def checked_path(self) -> Path:
        if self._checksum:
            if not self.path.exists() or digest_file(self.path) != self._checksum:
                raise DamagedError(f"{self.path} has changed since it was written.")
            self._checksum = None
        return self.path

    def _digest_of(self, clip_id: str) -> str | None:
        if self._digests is not None:
            return self._digests[clip_id]
        path = self.checked_path()
        return _digest_in_flows(path, stamp(path), clip_id)


ClipFile = TarFile | FlowsFile


def _read_flows(path: Path, clip_id: str, fields: Collection[str] | None) -> list[Payload]:
    names = None if fields is None else set(map(stem, fields))
    with Episode(path, uuid=episode_of(clip_id)) as episode:
        readers = field_readers(episode.clip(key_of(clip_id)))
        return [Payload(*encode_field(name, read())) for name, read in readers if names is None or name in names]


@lru_cache(100_000)
def _digest_in_flows(path: Path, version: object, clip_id: str) -> str:
    return digest_payloads(_read_flows(path, clip_id, None))


class SnapshotBlobs:
    """One shard's clips in the snapshot store."""

    def __init__(self, snapshot: Snapshot, shard_id: str) -> None:
        self.listing = snapshot.shard(shard_id)
        self._plain_index = shard_id in snapshot.version.plain_indexes
        self._snapshot = snapshot
        self.episode: Callable[[str], EpisodeListing] = cache(self._episode)

    @cached_property
    def contents(self) -> dict[str, Row]:
        return self._snapshot.contents(self.listing.entry.shard_id)

    @cached_property
    def _episode_rows(self) -> dict[str, Row]:
        return {row["episode_uuid"]: row for row in self._snapshot.rows("episodes", self.listing.entry.shard_id)}

    def _episode(self, uuid: str) -> EpisodeListing:
        if blob := self.listing.episodes[uuid]:
            return self._snapshot.episode(blob)
        row = self._episode_rows.get(uuid, {})
        attributes = {
            "current_task": row.get("task") or "",
            "success": row.get("success"),
            "scene_path": row.get("scene_path") or "",
        }
        return EpisodeListing(attributes=attributes, clips={})

    def clip(self, clip_id: str) -> ClipListing | None:
        uuid = episode_of(clip_id)
        return self.episode(uuid).clips.get(clip_id) if uuid in self.listing.episodes else None

    def holds(self, clip_id: str, digest: str | None) -> bool:
        with suppress(DamagedError):
            if clip_id in self.contents and self.contents[clip_id]["clip_digest"] == digest:
                clip = self.clip(clip_id)
                return bool(clip and clip.blobs and all(map(self._snapshot.blobs.find, clip.blobs)))
        return False

    def read(self, clip_id: str, digest: str | None, fields: Collection[str] | None = None) -> list[Payload]:
        clip, blobs = self.clip(clip_id), self._snapshot.blobs
        assert clip
        bundle, payloads = io.BytesIO(blobs.read(clip.bundle)), []
        for chunk in clip.chunks:
            bundled = bundle.read(chunk.size) if chunk.bundled else None
            if fields is None or chunk.field in fields:
                content = bundled or blobs.read(chunk.sha256)
                payloads.append(Payload(chunk.field, [content], None if self._plain_index else chunk.sha256))
        return payloads
