"""Finds the bytes of a snapshot's clips: in the store, else on disk, else at its pinned revision."""

import hashlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pointworld_assets.catalog.fields import clip_fields, encode_field
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.stored_clips import samples_in_wds
from pointworld_assets.release.adoption import find_restored
from pointworld_assets.release.flows import Episode
from pointworld_assets.release.ids import episode_of
from pointworld_assets.release.manifest import flows_name
from pointworld_assets.release.packages import restore_shard
from pointworld_assets.release.sources import open_source
from pointworld_assets.snapshots.versions import Chunk, ClipListing, Snapshot
from pointworld_assets.training.index import StoredSample
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.digests import Bytes
from pointworld_assets.workspace.errors import DamagedError, PointWorldError

Contents = dict[str, Bytes]


class ShardContents:
    """Whatever it returns matches the recorded digests. Without `scratch` it fetches nothing."""

    def __init__(self, project: Project, snapshot: Snapshot, shard_id: str, scratch: Staging | None = None) -> None:
        self.listing = snapshot.shard(shard_id)
        self._project = project
        self._snapshot = snapshot
        self._scratch = scratch

    def read(self, clip_id: str, clip: ClipListing, chunks: Iterable[Chunk]) -> Contents:
        chunks, first_error = list(chunks), None
        for place in (self._from_store, self._from_tars, self._from_flows):
            try:
                if contents := place(clip_id, clip, chunks):
                    return contents
            except PointWorldError as error:
                first_error = first_error or error
        name = self._snapshot.version.name
        if not self._scratch:
            if self._snapshot.version.with_data and first_error:
                raise first_error
            raise PointWorldError(
                f"{clip_id} is not on disk as snapshot {name} recorded it. `snapshot checkout` fetches it."
            )
        try:
            fetched = self._fetched[episode_of(clip_id)]
        except PointWorldError as error:
            cause = f"{first_error} " if self._snapshot.version.with_data else ""
            raise PointWorldError(f"{cause}Cannot get {clip_id} as snapshot {name} recorded it: {error}") from error
        if contents := _matching(fetched, clip_id, chunks):
            return contents
        raise DamagedError(f"{clip_id} at the source differs from the digests that snapshot {name} recorded.")

    def _from_store(self, clip_id: str, clip: ClipListing, chunks: list[Chunk]) -> Contents:
        blobs, bundled, offset = self._snapshot.blobs, {}, 0
        if any(chunk.bundled for chunk in chunks):
            bundle = blobs.read(clip.bundle)
            for chunk in (chunk for chunk in clip.chunks if chunk.bundled):
                bundled[chunk.field] = bundle[offset : offset + chunk.size]
                offset += chunk.size
        return {chunk.field: bundled[chunk.field] if chunk.bundled else blobs.read(chunk.sha256) for chunk in chunks}

    def _from_tars(self, clip_id: str, clip: ClipListing, chunks: list[Chunk]) -> Contents | None:
        sample = self._samples.get(clip_id)
        members = {(member.field, member.sha256): member for member in sample.members} if sample else {}
        if not sample or any((chunk.field, chunk.sha256) not in members for chunk in chunks):
            return None
        contents = sample.read(members[chunk.field, chunk.sha256] for chunk in chunks)
        return {field: content.data for field, content in contents.items()}

    def _from_flows(self, clip_id: str, clip: ClipListing, chunks: list[Chunk]) -> Contents | None:
        uuid, restored = episode_of(clip_id), self._project.settings.restored
        path = self._project.home.root / flows_name(uuid)
        if restored and not path.exists():
            path = find_restored(restored, self.listing.entry)[uuid]
        return _matching(path, clip_id, chunks) if path.exists() else None

    @cached_property
    def _samples(self) -> dict[str, StoredSample]:
        return samples_in_wds(self._project.home, self.listing.entry.shard_id)

    @cached_property
    def _fetched(self) -> dict[str, Path]:
        assert self._scratch
        version, settings, entry = self._snapshot.version, self._project.settings, self.listing.entry
        # A folder may have moved to where SOURCE points now; the checksums will tell.
        moved = "://" not in version.source and not Path(version.source).is_dir() and "://" not in settings.source
        source = open_source(settings.source if moved else version.source, settings)
        progress, episodes = self._project.progress(entry.shard_id), self.listing.episodes
        restore_shard(source, version.revision, entry, self._scratch, episodes=episodes, progress=progress)
        return {uuid: self._scratch.staged(flows_name(uuid)) for uuid in episodes}


def _matching(path: Path, clip_id: str, chunks: list[Chunk]) -> Contents | None:
    uuid, _, key = clip_id.rpartition("-")
    with Episode(path, uuid=uuid) as episode:
        encoded = dict(encode_field(name, value) for name, value in clip_fields(episode.clip(key)))
    contents: Contents = {chunk.field: b"".join(encoded.get(chunk.field, [])) for chunk in chunks}
    return contents if all(hashlib.sha256(contents[c.field]).hexdigest() == c.sha256 for c in chunks) else None
