"""A snapshot's episodes and calibration, and what the gate has said of them since."""

from collections.abc import Iterable

import numpy as np

from pointworld_assets.clips.places import SnapshotBlobs
from pointworld_assets.clips.snapshot_listings import Snapshot, Version
from pointworld_assets.clips.source import SnapshotSource
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.calibration import Calibration
from pointworld_assets.droid.flows import Episode
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.project import Project
from pointworld_assets.outputs.description import Provenance
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.workspace.errors import PointWorldError


def open_stored_episode(project: Project, snapshot: Snapshot, shard_id: str, uuid: str) -> Episode:
    blobs = SnapshotBlobs(snapshot, shard_id) if shard_id in snapshot.version.shards else None
    if not blobs or uuid not in blobs.listing.episodes:
        raise PointWorldError(f"Snapshot {snapshot.version.name} does not hold {uuid}.")
    episode = SnapshotSource(snapshot, blobs).episode(uuid, hidden=refused_since(project, blobs, [uuid]))
    alignment = snapshot.version.tables["alignment"][shard_id]
    episode.records = HomeRecords(project, snapshot, lambda: read_rows(snapshot.blobs.checked_path(alignment)))
    return episode


def refused_since(project: Project, blobs: SnapshotBlobs, uuids: Iterable[str] | None = None) -> list[str]:
    """Those of a snapshot's clips that the gate now refuses, in the very package that their shard came from."""
    entry = blobs.listing.entry
    present = project.manifest.entries.get(entry.shard_id) if project.pinned else None
    if present and present.digest != entry.digest:
        return []
    clip_ids = (clip_id for uuid in uuids or blobs.listing.episodes for clip_id in blobs.episode(uuid).clips)
    return Verdict(StoredShard(project.home, entry)).refused(clip_ids)


def provenance_of(version: Version) -> Provenance:
    return Provenance(version.revision, version.settings, version.synthetic)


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
