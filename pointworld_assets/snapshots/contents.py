"""What a snapshot holds: its episodes for programs, and a description for people."""

import numpy as np

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.folder import Folder
from pointworld_assets.clips.places import Digests, SnapshotBlobs
from pointworld_assets.clips.snapshot_store import VERSIONS, Snapshot, Version, list_versions
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.clips.stored_episode import StoredEpisode, StoredFields
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.datasets.description import Provenance, describe_data, recipe_in_words
from pointworld_assets.droid.calibration import Calibration
from pointworld_assets.droid.flows import Episode, field_names
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Rows, Shown
from pointworld_assets.tables.schemas import CONTENTS
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value, stamp
from pointworld_assets.workspace.home import Home


def open_stored_episode(project: Project, snapshot: Snapshot, shard_id: str, uuid: str) -> Episode:
    """Without the clips that the gate has refused since."""
    blobs = SnapshotBlobs(snapshot, shard_id) if shard_id in snapshot.version.shards else None
    if not blobs or uuid not in blobs.listing.episodes:
        raise PointWorldError(f"Snapshot {snapshot.version.name} does not hold {uuid}.")
    digests = {
        clip_id: digest for clip_id, digest in digests_of(snapshot, blobs).items() if episode_of(clip_id) == uuid
    }
    hidden, listing = verdict_on(project, blobs.listing.entry).refused(digests), blobs.episode(uuid)
    extras = {clip_id: clip.extras for clip_id, clip in listing.clips.items()}
    clips = {
        clip_id: StoredFields(field_names(blobs.contents[clip_id]["cameras"]), extras.get(clip_id, {}))
        for clip_id in digests
        if clip_id not in hidden
    }
    source = snapshot_source(snapshot, blobs, digests)
    if snapshot.version.with_data:
        source.cost = "`pointworld-assets verify` looks for damage."
    else:
        source.cost += " `snapshot checkout` fetches it."
    episode = StoredEpisode(uuid, listing.attributes, clips, source.read, hidden)
    episode.records = HomeRecords(project, snapshot, lambda: snapshot.rows("alignment", shard_id))
    return episode


def digests_of(snapshot: Snapshot, blobs: SnapshotBlobs) -> Digests:
    """Of one shard's clips. Where the snapshot lacks one, the home's scan of the same package may have it."""
    digests = {clip_id: row["clip_digest"] for clip_id, row in blobs.contents.items()}
    if all(digests.values()):
        return digests
    scanned = StoredShard(snapshot.home, blobs.listing.entry).digests
    return {clip_id: digest or scanned.get(clip_id) for clip_id, digest in digests.items()}


def snapshot_source(
    snapshot: Snapshot, blobs: SnapshotBlobs, digests: Digests, folder: Folder | None = None
) -> ClipSource:
    """The snapshot's own blobs come first. A download is of the package that it recorded."""
    source = ClipSource(StoredShard(snapshot.home, blobs.listing.entry), digests, folder=folder)
    source.add([blobs])
    return source


def verdict_on(project: Project, entry: ShardEntry) -> Verdict:
    """The shard may have another package by now, or have left the release."""
    if entry.shard_id in project.entries:
        return Shard(project, entry.shard_id).current_verdict
    return Verdict(StoredShard(project.home, entry))


def provenance_of(version: Version) -> Provenance:
    return Provenance(version.revision, version.settings, version.synthetic)


def stored_calibration(snapshot: Snapshot, shard_id: str, episode: Episode) -> Calibration:
    rows = [row for row in snapshot.rows("cameras", shard_id) if row["episode_uuid"] == episode.uuid]
    first = rows[0] if rows else {}
    return Calibration(
        scene_path=episode.scene_path,
        succeeded=bool(first.get("optimization_success")),
        initial_loss=first.get("initial_loss"),
        final_loss=first.get("final_loss"),
        extrinsics={row["camera_serial"]: np.array(row["extrinsic"], np.float32) for row in rows},
    )


def snapshots_version(home: Home) -> str:
    """Changes when one is made or deleted."""
    return digest_value([[path.name, stamp(path)] for path in sorted((home.root / VERSIONS).glob("[!.]*.json"))])


def show_snapshots(home: Home) -> Shown:
    versions, _ = list_versions(home)
    rows = (
        [v.name, v.id, f"{v.time:%Y-%m-%d %H:%M}", v.clips, v.with_data, v.revision, v.where, v.message]
        for v in versions
    )
    latest = (
        versions[-1].model_dump(include={"name", "id", "message", "parent", "revision", "where", "with_data", "clips"})
        if versions
        else {}
    )
    return {
        "snapshots": ", ".join(version.name for version in versions),
        "details": Rows(["name", "id", "time (UTC)", "clips", "with data", "revision", "where", "message"], rows),
        **latest,
    }


def chosen_by(version: Version) -> dict[str, object]:
    """As the README of the folder that it was made from says."""
    return {"where": version.where, **recipe_in_words(version.origin)}


def _label(version: Version, table: str, edition: str) -> str:
    """A folder may have been chosen by another edition of a table than the snapshot stores."""
    chosen_with = version.origin.get(f"table {table}", edition)
    return f"table {table}" + ("" if chosen_with.startswith(edition) else ", as stored since")


def describe_snapshot(version: Version) -> str:
    facts: dict[str, object] = {
        "imported" if version.imported else "made": f"{version.time:%Y-%m-%d %H:%M} UTC",
        "message": version.message or None,
        **chosen_by(version),
        "clips": f"{version.clips} in {len(version.shards)} shards",
        "with data": "yes" if version.with_data else "no",
        "tables": ", ".join(name for name, parts in version.tables.items() if parts and name != CONTENTS.name),
        **{_label(version, name, own.edition): own.edition for name, own in version.own.items()},
        "source": version.source,
    }
    if not version.id:
        facts["id"] = "not recorded, since the digests of some clips were not known; its checkout has one"
    described = describe_data(version.id, facts, provenance_of(version), list(version.licences))
    return f"# Snapshot {version.name} of PointWorld-DROID\n\n{described}"
