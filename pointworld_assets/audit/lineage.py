"""Where a clip came from, and all that was made from it."""

from typing import Any

from pointworld_assets.clips.folders import CHECKOUT, MIXTURE, SUBSET, clips_in, folders_anywhere
from pointworld_assets.clips.places import Tars
from pointworld_assets.clips.snapshot_listings import Snapshot, list_versions
from pointworld_assets.clips.stored import RESTORE, RestoreFacts
from pointworld_assets.droid.ids import parse_clip_id
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.layout import part_tars
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import WDS, Home


def trace(project: Project, text: str) -> dict[str, Any]:
    uuid, key = parse_clip_id(text)
    home, clip_id = project.home, f"{uuid}-{key}"
    shard = Shard(project, project.release.shard_of(uuid))
    rows = {table: _rows(shard, table, clip_id) for table in ("alignment", "clips", "views")}
    exported = Tars(part_tars(home.root / WDS, shard.id)).samples.get(clip_id)
    derived = {
        "tables": [table for table, found in rows.items() if found],
        "tars": [str(exported.tar)] if exported else [],
        "subsets": _folders_holding(home, SUBSET, shard.id, clip_id),
        "mixtures": _folders_holding(home, MIXTURE, MIXTURE, clip_id),
        "snapshots": _snapshots_holding(home, clip_id),
        "checkouts": _folders_holding(home, CHECKOUT, shard.id, clip_id),
    }
    if not any(derived.values()):
        cause = "has no such clip" if any(episode.uuid == uuid for episode in shard.scan) else "has not been run yet"
        raise PointWorldError(f"{clip_id} is not in the tables: {shard.id} {cause}.")
    judged, listed = (next(iter(rows[table]), {}) for table in ("alignment", "clips"))
    restored = shard.receipts[RESTORE].facts_as(RestoreFacts) if RESTORE in shard.receipts else None
    origin = restored or project.release
    return {
        "clip_id": clip_id,
        "episode_uuid": uuid,
        "shard_id": shard.id,
        "state": Status(shard).state,
        "source": origin.source,
        "revision": origin.revision,
        "parts": [file.model_dump() for file in (restored.parts if restored else shard.entry.files)],
        "flows_file": _flows_file(shard, restored, uuid) if restored else None,
        "trajectory_file": _trajectory_file(shard, uuid) if judged else None,
        **{name: judged.get(name) for name in ("verdict", "reason", "stride", "trajectory_rows")},
        "blocked": shard.verdict.blocked,
        "usable": listed.get("usable", False),
        "split": listed.get("split"),
        "runs": [
            {"asset": step, "run_id": receipt.run_id, "time": receipt.time.isoformat(timespec="seconds")}
            for step, receipt in shard.receipts.items()
            if project.steps[step].asset
        ],
        **derived,
    }


def _rows(shard: Shard, table: str, clip_id: str) -> list[Row]:
    return [row for row in shard.table(table) if row["clip_id"] == clip_id] if shard.has_table(table) else []


def _flows_file(shard: Shard, restored: RestoreFacts, uuid: str) -> dict[str, Any] | None:
    outputs, name = shard.receipts[RESTORE].outputs, flows_name(uuid)
    if adopted := restored.adopted.get(uuid):
        path, size, digest = adopted.path, adopted.size, adopted.digest
    elif name in outputs:
        path, (size, digest) = str(shard.home.root / name), outputs[name]
    else:
        return None
    return {"path": path, "size": size, "xxh3_128": digest, "on_disk": uuid in shard.flows_files()}


def _trajectory_file(shard: Shard, uuid: str) -> dict[str, Any] | None:
    name = next((trajectory_name(episode.scene_path) for episode in shard.scan if episode.uuid == uuid), None)
    facts = shard.verdict.facts
    if not name or not facts or not (seen := facts.trajectories.get(name)):
        return None
    return {"path": f"{facts.trajectories_at}/{name}", "size": seen.size, "xxh3_128": seen.digest}


def _folders_holding(home: Home, kind: str, scope: str, clip_id: str) -> list[str]:
    return [
        str(store.root) for store in folders_anywhere(home, kind) if clip_id in clips_in(store.receipt(scope, kind))
    ]


def _snapshots_holding(home: Home, clip_id: str) -> list[str]:
    uuid, _ = parse_clip_id(clip_id)
    shard_of: dict[str, str | None] = {}  # Versions mostly share their manifest table.
    names = []
    for version in list_versions(home)[0]:
        blobs = Snapshot(home, version).blobs
        try:
            [manifest] = version.tables["manifest"].values()
            if manifest not in shard_of:
                rows = read_rows(blobs.checked_path(manifest))
                shard_of[manifest] = next((row["shard_id"] for row in rows if row["episode_uuid"] == uuid), None)
            clips = version.tables["clips"].get(shard_of[manifest] or "")
            if clips and any(row["clip_id"] == clip_id for row in read_rows(blobs.checked_path(clips))):
                names.append(version.name)
        except DamagedError:
            names.append(f"{version.name} (damaged, so perhaps)")
    return names
