"""A snapshot's episodes, clips and cameras, with the interface of the live ones."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.catalog.fields import by_camera
from pointworld_assets.catalog.tables import read_rows
from pointworld_assets.pipeline.project import Project
from pointworld_assets.release.calibration import Calibration
from pointworld_assets.release.flows import FRAMES, Camera, Clip, Episode
from pointworld_assets.release.ids import frame_range, lab_of
from pointworld_assets.snapshots.contents import ShardContents
from pointworld_assets.snapshots.versions import Chunk, ClipListing, EpisodeListing, Snapshot
from pointworld_assets.training.decode import decode_field, stem
from pointworld_assets.workspace.digests import Bytes
from pointworld_assets.workspace.errors import PointWorldError

Loaders = dict[str, Callable[[], Any]]


def decode_chunk(field: str, content: Bytes) -> Any:
    return decode_field(field, np.frombuffer(content, np.uint8).copy(), images=False)


def decode_extra(content: bytes) -> NDArray[np.float32]:
    return np.frombuffer(content, "<f4").reshape(FRAMES, 7).copy()


class _Stored:
    _loaders: Loaders

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._loaders)

    def read(self, name: str) -> Any:
        return self._loaders[name]()

    def layout(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        array = self.read(name)
        return array.shape, array.dtype


class _StoredCamera(_Stored, Camera):
    def __init__(self, name: str, loaders: Loaders) -> None:
        self._name = name
        self._loaders = loaders

    @property
    def initial_jpeg(self) -> bytes:
        return bytes(self.read("initial_rgb"))


class _StoredClip(_Stored, Clip):
    def __init__(self, episode: Episode, key: str, listing: ClipListing, contents: ShardContents) -> None:
        self.episode, self.key, self.id = episode, key, f"{episode.uuid}-{key}"
        self.start, self.end = frame_range(key)

        def load(chunk: Chunk) -> Any:
            return decode_chunk(chunk.field, contents.read(self.id, listing, [chunk])[chunk.field])

        self._loaders = {stem(chunk.field): partial(load, chunk) for chunk in listing.chunks}
        self._loaders |= {name: partial(decode_extra, content) for name, content in listing.extras.items()}

    @property
    def cameras(self) -> dict[str, Camera]:
        cameras = (_StoredCamera(name, loaders) for name, loaders in by_camera(self._loaders).items())
        return {camera.serial: camera for camera in cameras}


class _StoredEpisode(Episode):
    """It has the clips that the snapshot exported, and no file."""

    def __init__(self, uuid: str, listing: EpisodeListing, contents: ShardContents) -> None:
        self.uuid, self.lab, self.attributes = uuid, lab_of(uuid), listing.attributes
        self.clip_keys = [clip_id.rpartition("-")[2] for clip_id in listing.clips]
        self._listing = listing
        self._contents = contents

    def close(self) -> None:
        """It holds nothing open."""

    def _open_clip(self, key: str) -> Clip:
        return _StoredClip(self, key, self._listing.clips[f"{self.uuid}-{key}"], self._contents)


def open_episode(project: Project, snapshot: Snapshot, shard_id: str, uuid: str) -> Episode:
    contents = ShardContents(project, snapshot, shard_id) if shard_id in snapshot.version.shards else None
    if not contents or uuid not in contents.listing.episodes:
        raise PointWorldError(f"Snapshot {snapshot.version.name} does not hold {uuid}.")
    return _StoredEpisode(uuid, snapshot.episode(contents.listing.episodes[uuid]), contents)


def stored_calibration(snapshot: Snapshot, shard_id: str, episode: Episode) -> Calibration:
    table = snapshot.blobs.checked_path(snapshot.version.tables["cameras"][shard_id])
    rows = [row for row in read_rows(table) if row["episode_uuid"] == episode.uuid]
    first = rows[0] if rows else {}
    return Calibration(
        scene_path=episode.scene_path,
        succeeded=bool(first.get("optimization_success")),
        initial_loss=first.get("initial_loss"),
        final_loss=first.get("final_loss"),
        extrinsics={row["camera_serial"]: np.array(row["extrinsic"], np.float32) for row in rows},
    )
