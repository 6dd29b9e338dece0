"""The lineage of a clip, an episode and a shard."""

from collections.abc import Callable, Iterable
from typing import Any

from pointworld_assets.clips.folder import CHECKOUT, KINDS, SUBSET
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.places import ClipFile, TarFile
from pointworld_assets.clips.retired import retired_files
from pointworld_assets.clips.snapshot_store import Snapshot, list_versions
from pointworld_assets.clips.stored import GATE, RESTORE, RestoreFacts
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.index import MIXTURE, part_tars
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.home import WDS, Home


def trace_shard(shard: Shard) -> dict[str, Any]:
    made = _made_from(shard, set(shard.entry.episodes))
    return _origin(shard) | {"episodes": shard.entry.episodes, "unusable": _unusable(shard), **_judged(shard), **made}


def trace_clip(shard: Shard, clip_id: str) -> dict[str, Any]:
    uuid = episode_of(clip_id)
    made = _made_from(shard, {uuid}, clip_id)
    if not any(made.values()):
        cause = "has no such clip" if uuid in shard.scanned_episodes else "has not been run yet"
        raise PointWorldError(f"{clip_id} is not in the tables: {shard.id} {cause}.")
    judged, listed = (next((r for r in rows if r["clip_id"] == clip_id), {}) for rows in _episode_rows(shard, uuid))
    # A home may lack the shard's tables. A subset holds only usable clips.
    held = (store.receipt(shard.id, SUBSET) for store in known_folders(shard.home, SUBSET) if not listed)
    split = next(filter(None, (r.facts["clips"].get(clip_id) for r in held if r)), None)
    return {
        "clip_id": clip_id,
        **_episode_origin(shard, uuid),
        **{name: judged.get(name) for name in ("verdict", "reason", "stride", "trajectory_rows")},
        **_judged(shard),
        "usable": bool(listed.get("usable", split)) and not shard.verdict.refusal(clip_id),
        "split": listed.get("split", split),
        **made,
    }


def trace_episode(shard: Shard, uuid: str) -> dict[str, Any]:
    judged, listed = _episode_rows(shard, uuid)
    usable = {row["clip_id"] for row in listed if row["usable"]}
    clips = [{"clip_id": r["clip_id"], "verdict": r["verdict"], "usable": r["clip_id"] in usable} for r in judged]
    return _episode_origin(shard, uuid) | {"clips": clips, **_judged(shard), **_made_from(shard, {uuid})}


def _unusable(shard: Shard) -> list[dict[str, str]]:
    episodes = [{"id": episode.uuid, "reason": episode.problem} for episode in shard.scan if episode.problem]
    return episodes + [{"id": r["clip_id"], "reason": r["reason"]} for r in _rows(shard, "clips") if not r["usable"]]


def _episode_rows(shard: Shard, uuid: str) -> tuple[list[Row], list[Row]]:
    """An episode's rows of `alignment` and of `clips`. The latter are worked out if the shard has no such table."""
    judged, listed = ([r for r in _rows(shard, table) if r["episode_uuid"] == uuid] for table in (GATE, "clips"))
    if judged and not listed and shard.verdict.covers_scan and not shard.verdict.refusal():
        listed = clip_rows(shard, {uuid}, judged, shard.project.fetch_split())
    return judged, listed


def _origin(shard: Shard) -> dict[str, Any]:
    restored = shard.restored
    return {
        "shard_id": shard.id,
        "state": Status(shard).state,
        "source": (restored or shard.project.release).source,
        "revision": shard.revision,
        "parts": [file.model_dump() for file in (restored.parts if restored else shard.entry.files)],
    }


def _episode_origin(shard: Shard, uuid: str) -> dict[str, Any]:
    flows = _flows_file(shard, shard.restored, uuid) if shard.restored else None
    return {
        "episode_uuid": uuid,
        **_origin(shard),
        "flows_file": flows,
        "trajectory_file": _trajectory_file(shard, uuid),
    }


def _judged(shard: Shard) -> dict[str, Any]:
    runs = [
        {"asset": step, "run_id": receipt.run_id, "time": receipt.time.isoformat(timespec="seconds")}
        for step, receipt in shard.receipts.items()
        if shard.project.steps[step].asset
    ]
    return {"blocked": shard.verdict.blocked, "runs": runs}


def _made_from(shard: Shard, uuids: set[str], clip_id: str | None = None) -> dict[str, list[str]]:
    """All that holds the clip, or without one any clip of the episodes."""

    def holds(clip_ids: Iterable[str]) -> bool:
        return any(one == clip_id if clip_id else episode_of(one) in uuids for one in clip_ids)

    def folders(kind: str) -> list[str]:
        return [folder.address for folder in known_folders(shard.home, kind) if holds(folder.clips(shard.id))]

    def files(found: Iterable[ClipFile]) -> list[str]:
        return [str(file.path) for file in found if holds(file.clip_ids())]

    on_disk = (folder for folder in known_folders(shard.home, *KINDS) if not folder.uploads)
    in_folders = [file for folder in on_disk for file in folder.retired_files(folder.part_of(shard.id))]

    measured = [name for name, step in shard.project.steps.items() if step.is_measurement]
    return {
        "tables": [t for t in (GATE, "clips", "views", *measured) if holds(row["clip_id"] for row in _rows(shard, t))],
        "tars": files(map(TarFile, part_tars(shard.home.root / WDS, shard.id))),
        "retired": files([*retired_files(shard.home, shard.id), *in_folders]),
        "subsets": folders(SUBSET),
        "mixtures": folders(MIXTURE),
        "snapshots": _snapshots_holding(shard.home, uuids, holds),
        "checkouts": folders(CHECKOUT),
    }


def _rows(shard: Shard, table: str) -> list[Row]:
    return shard.table(table) if shard.has_table(table) else []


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
    episode, facts = shard.scanned_episodes.get(uuid), shard.verdict.facts
    name = trajectory_name(episode.scene_path) if episode else None
    if not name or not facts or not (seen := facts.trajectories.get(name)):
        return None
    return {"path": f"{facts.trajectories_at}/{name}", "size": seen.size, "xxh3_128": seen.digest}


def _snapshots_holding(home: Home, uuids: set[str], holds: Callable[[Iterable[str]], bool]) -> list[str]:
    shards_of: dict[str, set[str]] = {}  # Versions mostly share their manifest table.
    names = []
    for version in list_versions(home)[0]:
        blobs = Snapshot(home, version).blobs
        try:
            [manifest] = version.tables["manifest"].values()
            if manifest not in shards_of:
                rows = read_rows(blobs.checked_path(manifest))
                shards_of[manifest] = {row["shard_id"] for row in rows if row["episode_uuid"] in uuids}
            tables = filter(None, map(version.tables["clips"].get, shards_of[manifest]))
            if holds(row["clip_id"] for blob in tables for row in read_rows(blobs.checked_path(blob))):
                names.append(version.name)
        except DamagedError:
            names.append(f"{version.name} (damaged, so perhaps)")
    return names
