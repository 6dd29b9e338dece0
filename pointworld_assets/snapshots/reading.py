"""A snapshot's episodes and calibration, and what the gate has said of them since."""

from collections.abc import Collection

import numpy as np

from pointworld_assets.clips.places import SnapshotBlobs
from pointworld_assets.clips.snapshot_listings import Snapshot
from pointworld_assets.clips.source import SnapshotSource
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.droid.calibration import Calibration
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.project import Project
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.workspace.errors import PointWorldError


def open_episode(project: Project, snapshot: Snapshot, shard_id: str, uuid: str) -> Episode:
    blobs = SnapshotBlobs(snapshot, shard_id) if shard_id in snapshot.version.shards else None
    if not blobs or uuid not in blobs.listing.episodes:
        raise PointWorldError(f"Snapshot {snapshot.version.name} does not hold {uuid}.")
    episode = SnapshotSource(snapshot, blobs).episode(uuid, hidden=misfits_since(project, blobs.listing.entry))
    alignment = snapshot.version.tables["alignment"][shard_id]
    episode.records = HomeRecords(project, snapshot, lambda: read_rows(snapshot.blobs.checked_path(alignment)))
    return episode


def misfits_since(project: Project, entry: ShardEntry) -> Collection[str]:
    """Those that the home knows of in the very package that a snapshot's shard came from."""
    present = project.manifest.entries.get(entry.shard_id) if project.pinned else None
    return Verdict(StoredShard(project.home, entry)).misfits if not present or present.digest == entry.digest else ()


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
