"""Where a clip came from, and all that was made from it."""

from typing import Any

from pointworld_assets.catalog.schemas import TABLES
from pointworld_assets.catalog.tables import Row, read_rows
from pointworld_assets.pipeline.derived import MIXTURE, SUBSET
from pointworld_assets.pipeline.folders import folders_anywhere
from pointworld_assets.pipeline.graph import STEPS
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.pipeline.stored_clips import load_scan, samples_in_wds
from pointworld_assets.release.ids import parse_clip_id
from pointworld_assets.release.manifest import flows_name
from pointworld_assets.release.trajectories import trajectory_name
from pointworld_assets.snapshots.checkout import CHECKOUT
from pointworld_assets.snapshots.versions import Snapshot, list_versions
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import Home, table_name


def trace(project: Project, text: str) -> dict[str, Any]:
    uuid, key = parse_clip_id(text)
    home, clip_id = project.home, f"{uuid}-{key}"
    state = ShardState(project, project.release.shard_of(uuid))
    rows = {table: _rows(state, table, clip_id) for table in TABLES if table in ("alignment", "clips", "views")}
    derived = {
        "tables": [table for table, found in rows.items() if found],
        "tars": [str(sample.tar) for sample in filter(None, [samples_in_wds(home, state.shard_id).get(clip_id)])],
        "subsets": _folders_holding(home, SUBSET, state.shard_id, clip_id),
        "mixtures": _folders_holding(home, MIXTURE, MIXTURE, clip_id),
        "snapshots": _snapshots_holding(home, clip_id),
        "checkouts": _folders_holding(home, CHECKOUT, state.shard_id, clip_id),
    }
    if not any(derived.values()):
        cause = "has no such clip" if "alignment" in state.receipts else "has not been run yet"
        raise PointWorldError(f"{clip_id} is not in the tables: {state.shard_id} {cause}.")
    judged, listed = (next(iter(rows[table]), {}) for table in ("alignment", "clips"))
    restored = state.receipts.get("shard")
    origin = restored.facts if restored else {"parts": [file.model_dump() for file in state.entry.files]}
    return {
        "clip_id": clip_id,
        "episode_uuid": uuid,
        "shard_id": state.shard_id,
        "state": state.state,
        "source": origin.get("source", project.release.source),
        "revision": origin.get("revision", project.release.revision),
        "parts": origin["parts"],
        "flows_file": _flows_file(state, uuid),
        "trajectory_file": _trajectory_file(state, uuid) if judged else None,
        **{name: judged.get(name) for name in ("verdict", "reason", "stride", "trajectory_rows")},
        "blocked": state.blocked,
        "usable": listed.get("usable", False),
        "split": listed.get("split"),
        "runs": [
            {"asset": step, "run_id": receipt.run_id, "time": receipt.time.isoformat(timespec="seconds")}
            for step, receipt in state.receipts.items()
            if STEPS[step].asset == step
        ],
        **derived,
    }


def _rows(state: ShardState, table: str, clip_id: str) -> list[Row]:
    path = state.project.home.root / table_name(table, state.shard_id)
    return [row for row in read_rows(path) if row["clip_id"] == clip_id] if path.exists() else []


def _flows_file(state: ShardState, uuid: str) -> dict[str, Any] | None:
    receipt, name = state.receipts.get("shard"), flows_name(uuid)
    if receipt and (adopted := receipt.facts.get("adopted", {}).get(uuid)):
        path, size, _, digest = adopted
    elif receipt and name in receipt.outputs:
        path, (size, digest) = str(state.project.home.root / name), receipt.outputs[name]
    else:
        return None
    return {"path": path, "size": size, "xxh3_128": digest, "on_disk": uuid in state.flows_files()}


def _trajectory_file(state: ShardState, uuid: str) -> dict[str, Any] | None:
    scanned = (episode for episode in load_scan(state.project.home, state.shard_id) if episode.uuid == uuid)
    name = next((trajectory_name(episode.scene_path) for episode in scanned), None)
    receipt = state.receipts.get("alignment")
    if not name or not receipt or not (seen := receipt.facts["trajectories"].get(name)):
        return None
    return {"path": f"{receipt.facts['trajectories_at']}/{name}", "size": seen[0], "xxh3_128": seen[2]}


def _folders_holding(home: Home, kind: str, scope: str, clip_id: str) -> list[str]:
    receipts = ((store, store.receipt(scope, kind)) for store in folders_anywhere(home, kind))
    return [str(store.root) for store, receipt in receipts if receipt and clip_id in receipt.facts["clips"]]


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
