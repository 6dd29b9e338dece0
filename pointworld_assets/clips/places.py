"""The kinds of place that hold clips' bytes, and episodes whose clips come from any of them."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.clips.snapshot_store import ClipListing, EpisodeListing, Snapshot
from pointworld_assets.droid.fields import FRAMES, Fields, by_camera, encode_field
from pointworld_assets.droid.flows import Camera, Clip, Episode, field_readers
from pointworld_assets.droid.ids import episode_of, frame_range, key_of, lab_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, episode_of_file
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.training.tars import Payload, stored_payloads
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import digest_file

Loaders = dict[str, Callable[[], Any]]
Reader = Callable[[str, Collection[str]], list[Payload]]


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
        self.episode = cache(self._episode)

    @cached_property
    def contents(self) -> dict[str, Row]:
        return self._snapshot.contents(self.listing.entry.shard_id)

    @cached_property
    def _episode_rows(self) -> dict[str, Row]:
        return {row["episode_uuid"]: row for row in self._snapshot.rows("episodes", self.listing.entry.shard_id)}

    def _episode(self, uuid: str) -> EpisodeListing:
        if blob := self.listing.episodes[uuid]:
            return self._snapshot.episode(blob)
        row, own = self._episode_rows.get(uuid, {}), (r for one, r in self.contents.items() if episode_of(one) == uuid)
        return EpisodeListing(
            attributes={
                "current_task": row.get("task") or "",
                "success": row.get("success"),
                "scene_path": row.get("scene_path") or "",
            },
            clips={r["clip_id"]: ClipListing.by_parts(r["split"], r["cameras"], {}) for r in own},
        )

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


class StoredFields(NamedTuple):
    members: list[str]
    joints: Mapping[str, bytes]
    """Joint arrays, for those that tars lack."""


def decode_payloads(payloads: Iterable[Payload]) -> Fields:
    """Arrays, and JPEGs as bytes."""
    contents = ((payload.field, np.frombuffer(payload.content, np.uint8).copy()) for payload in payloads)
    return {stem(field): decode_field(field, content, images=False) for field, content in contents}


def decode_joints(content: bytes) -> NDArray[np.float32]:
    return np.frombuffer(content, "<f4").reshape(FRAMES, 7).copy()


class _Stored:
    _loaders: Loaders

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._loaders)

    def read(self, name: str) -> Any:
        if name not in self._loaders:
            raise PointWorldError(f"Training tars do not hold {name}. Open the clip through its home.")
        return self._loaders[name]()


class _StoredCamera(_Stored, Camera):
    def __init__(self, name: str, loaders: Loaders) -> None:
        self._name = name
        self._loaders = loaders

    @property
    def initial_jpeg(self) -> bytes:
        return bytes(self.read("initial_rgb"))


class _StoredClip(_Stored, Clip):
    def __init__(self, episode: Episode, key: str, stored: StoredFields, read: Reader) -> None:
        self.episode, self.key, self.id = episode, key, f"{episode.uuid}-{key}"
        self.start, self.end = frame_range(key)

        def load(member: str) -> Any:
            return decode_payloads(read(self.id, [member]))[stem(member)]

        self._loaders = {name: partial(decode_joints, content) for name, content in stored.joints.items()}
        self._loaders |= {stem(member): partial(load, member) for member in stored.members}

    @property
    def cameras(self) -> dict[str, Camera]:
        cameras = (_StoredCamera(name, loaders) for name, loaders in by_camera(self._loaders).items())
        return {camera.serial: camera for camera in cameras}


class StoredEpisode(Episode):
    def __init__(
        self,
        uuid: str,
        attributes: dict[str, Any],
        clips: dict[str, StoredFields],
        read: Reader,
        hidden: Collection[str] = (),
        absent: Iterable[str] = (),
    ) -> None:
        self._hidden = hidden
        self._absent = set(map(key_of, absent))
        self.uuid, self.lab, self.attributes = uuid, lab_of(uuid), attributes
        self.clip_keys = list(map(key_of, clips))
        self._clips = clips
        self._read = read

    def clip(self, key: str) -> Clip:
        if key in self._absent:
            self._read(f"{self.uuid}-{key}", [])  # It says what fetching the clip would cost.
        return super().clip(key)

    def close(self) -> None:
        """It holds nothing open."""

    def _open_clip(self, key: str) -> Clip:
        return _StoredClip(self, key, self._clips[f"{self.uuid}-{key}"], self._read)
