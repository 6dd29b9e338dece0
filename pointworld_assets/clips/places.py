"""The kinds of place that hold clips' bytes. Each gives a clip as the members of a training tar."""

import io
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Protocol

from pointworld_assets.clips.snapshot_listings import ClipListing, Snapshot
from pointworld_assets.droid.fields import encode_field
from pointworld_assets.droid.flows import Episode, field_readers
from pointworld_assets.droid.ids import episode_of, key_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, episode_of_file
from pointworld_assets.training.decode import stem
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.training.tars import Payload, stored_payloads
from pointworld_assets.workspace.digests import digest_file
from pointworld_assets.workspace.errors import DamagedError, PointWorldError


class Place(Protocol):
    def holds(self, clip_id: str) -> bool: ...

    def read(self, clip_id: str, fields: Collection[str] | None) -> list[Payload]:
        """All members, or those named."""


class Tars:
    """Indexed tars. With `thorough`, it reads a sample before it claims to hold it."""

    def __init__(self, tars: Iterable[Path], thorough: bool = False) -> None:
        self._tars = tars
        self._thorough = thorough

    @cached_property
    def samples(self) -> dict[str, StoredSample]:
        found: dict[str, StoredSample] = {}
        for tar in self._tars:
            with suppress(DamagedError, OSError):  # `verify` tells; other tars may still serve.
                size = tar.stat().st_size
                whole = (s for s in TarIndex(tar).samples() if s.members[-1].offset + s.members[-1].size <= size)
                found |= {sample.key: sample for sample in whole if not self._thorough or _reads(sample)}
        return found

    def holds(self, clip_id: str) -> bool:
        return clip_id in self.samples

    def read(self, clip_id: str, fields: Collection[str] | None) -> list[Payload]:
        return stored_payloads(self.samples[clip_id], fields)


class FlowsFiles:
    """Flows files by episode. Those of a subset are not `whole`: they hold only some clips.

    A file that has one of `digests` is checked against it before it is first used.
    """

    def __init__(self, paths: Mapping[str, Path], whole: bool = True, digests: Mapping[str, str] | None = None) -> None:
        self.paths = paths
        self._whole = whole
        self._unchecked = dict(digests or {})
        self._clips_in = cache(clips_in_flows)
        self._open = lru_cache(1)(lambda uuid: Episode(self.checked_path(uuid), uuid=uuid))

    def holds(self, clip_id: str) -> bool:
        path = self.paths.get(episode_of(clip_id))
        try:
            return bool(path and (self._whole or clip_id in self._clips_in(path)))
        except PointWorldError:  # Another place may still serve.
            return False

    def checked_path(self, uuid: str) -> Path:
        path = self.paths[uuid]
        if uuid in self._unchecked:
            if not path.exists() or digest_file(path) != self._unchecked[uuid]:
                raise DamagedError(f"{path} has changed since it was written.")
            del self._unchecked[uuid]
        return path

    def read(self, clip_id: str, fields: Collection[str] | None) -> list[Payload]:
        names = None if fields is None else set(map(stem, fields))
        readers = field_readers(self._open(episode_of(clip_id)).clip(key_of(clip_id)))
        return [Payload(*encode_field(name, read())) for name, read in readers if names is None or name in names]


class SnapshotBlobs:
    """One shard's clips in the snapshot store."""

    def __init__(self, snapshot: Snapshot, shard_id: str) -> None:
        self.listing = snapshot.shard(shard_id)
        self.plain_index = shard_id in snapshot.version.plain_indexes
        self._snapshot = snapshot
        self.episode = cache(lambda uuid: snapshot.episode(self.listing.episodes[uuid]))

    def clip(self, clip_id: str) -> ClipListing | None:
        uuid = episode_of(clip_id)
        return self.episode(uuid).clips.get(clip_id) if uuid in self.listing.episodes else None

    def holds(self, clip_id: str) -> bool:
        clip = self.clip(clip_id)
        return bool(clip and clip.blobs and all(map(self._snapshot.blobs.find, clip.blobs)))

    def read(self, clip_id: str, fields: Collection[str] | None) -> list[Payload]:
        clip, blobs = self.clip(clip_id), self._snapshot.blobs
        assert clip
        bundle, payloads = io.BytesIO(blobs.read(clip.bundle)), []
        for chunk in clip.chunks:
            bundled = bundle.read(chunk.size) if chunk.bundled else None
            if fields is None or chunk.field in fields:
                payloads.append(
                    Payload(
                        chunk.field, [bundled or blobs.read(chunk.sha256)], None if self.plain_index else chunk.sha256
                    )
                )
        return payloads


def places_of(files: Mapping[Path, str | None], thorough: bool = False) -> Iterator[Place]:
    """The tars and flows files of a folder or of `retired/`, each with its digest if that is known."""
    yield Tars([path for path in files if path.suffix == ".tar"], thorough)
    for path, digest in files.items():
        if path.name.endswith(FLOWS_SUFFIX):
            uuid = episode_of_file(path.name)
            yield FlowsFiles({uuid: path}, whole=False, digests={uuid: digest} if digest else None)


def clips_in_flows(path: Path) -> set[str]:
    with Episode(path) as episode:
        return {f"{episode.uuid}-{key}" for key in episode.clip_keys}


def _reads(sample: StoredSample) -> bool:
    try:
        return bool(sample.read())
    except DamagedError:
        return False
