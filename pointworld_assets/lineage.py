"""Where a clip, an episode, a shard or an output folder came from, and all that was made from it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pointworld_assets.clips.known_folders import (
    CHECKOUT,
    KINDS,
    MIXTURE,
    SUBSET,
    Folder,
    clips_in,
    known_folders,
    noted_folders,
)
from pointworld_assets.clips.places import Tars
from pointworld_assets.clips.retired import clips_in_file, retired_files
from pointworld_assets.clips.snapshot_store import Snapshot, list_versions
from pointworld_assets.clips.stored import GATE, RESTORE, RestoreFacts
from pointworld_assets.defined import read_folder, show_subset
from pointworld_assets.droid.ids import episode_of, parse_id
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.trajectories import trajectory_name
from pointworld_assets.engine.access import judged_clips
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection, names_a_shard
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.mixtures.mixture_writer import MixtureFacts
from pointworld_assets.snapshots.checkout import CheckoutFacts
from pointworld_assets.subsets.part import SubsetFacts
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.index import part_tars
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.home import WDS, Home, Store
from pointworld_assets.workspace.settings import scheme_of


def trace(project: Project, text: str) -> dict[str, Any]:
    """`text` is a clip, an episode, a shard or an output folder."""
    if parsed := parse_id(project.tables.spelled(text)):
        shard = Shard(project, project.release.shard_of(parsed.episode))
        return _of_clip(shard, str(parsed)) if parsed.key else _of_episode(shard, parsed.episode)
    if names_a_shard(text):
        [shard_id] = Selection([text]).shard_ids(project)
        shard = Shard(project, shard_id)
        made = _made_from(shard, set(shard.entry.episodes))
        return _origin(shard) | {
            "episodes": shard.entry.episodes,
            "unusable": _unusable(shard),
            **_judged(shard),
            **made,
        }
    if Path(text).is_dir() or scheme_of(text):
        return trace_folder(project, text)
    raise UsageError(f"{text!r} is not a clip id, an episode uuid, a shard or a folder.")


def _of_clip(shard: Shard, clip_id: str) -> dict[str, Any]:
    uuid = episode_of(clip_id)
    made = _made_from(shard, {uuid}, clip_id)
    if not any(made.values()):
        cause = "has no such clip" if any(episode.uuid == uuid for episode in shard.scan) else "has not been run yet"
        raise PointWorldError(f"{clip_id} is not in the tables: {shard.id} {cause}.")
    judged, listed = (next((r for r in rows if r["clip_id"] == clip_id), {}) for rows in _clip_rows(shard, uuid))
    # A subset of format 1 kept its verdict to itself, and held only usable clips.
    held = (store.receipt(shard.id, SUBSET) for store in known_folders(shard.home, SUBSET) if not judged)
    split = next(filter(None, (r.facts_as(SubsetFacts).clips.get(clip_id) for r in held if r)), None)
    return {
        "clip_id": clip_id,
        **_episode_origin(shard, uuid),
        **{name: judged.get(name) for name in ("verdict", "reason", "stride", "trajectory_rows")},
        **_judged(shard),
        "usable": bool(listed.get("usable", split)) and not shard.verdict.refusal(clip_id),
        "split": listed.get("split", split),
        **made,
    }


def _of_episode(shard: Shard, uuid: str) -> dict[str, Any]:
    judged, listed = _clip_rows(shard, uuid)
    usable = {row["clip_id"] for row in listed if row["usable"]}
    clips = [{"clip_id": r["clip_id"], "verdict": r["verdict"], "usable": r["clip_id"] in usable} for r in judged]
    return _episode_origin(shard, uuid) | {"clips": clips, **_judged(shard), **_made_from(shard, {uuid})}


def _unusable(shard: Shard) -> list[dict[str, str]]:
    episodes = [{"id": episode.uuid, "reason": episode.problem} for episode in shard.scan if episode.problem]
    return episodes + [{"id": r["clip_id"], "reason": r["reason"]} for r in _rows(shard, "clips") if not r["usable"]]


def _clip_rows(shard: Shard, uuid: str) -> tuple[list[Row], list[Row]]:
    """An episode's rows of `alignment` and of `clips`. The latter are worked out if the shard has no such table."""
    judged, listed = ([r for r in _rows(shard, table) if r["episode_uuid"] == uuid] for table in (GATE, "clips"))
    if judged and not listed and shard.verdict.covers_scan and not shard.verdict.refusal():
        listed = judged_clips(shard, {uuid}, shard.project.fetch_split())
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

    def files(paths: Iterable[Path]) -> list[str]:
        return [str(path) for path in paths if holds(clips_in_file(path))]

    measured = [name for name, step in shard.project.steps.items() if step.is_measurement]
    return {
        "tables": [t for t in (GATE, "clips", "views", *measured) if holds(row["clip_id"] for row in _rows(shard, t))],
        "tars": files(part_tars(shard.home.root / WDS, shard.id)),
        "retired": files(retired_files(shard.home, shard.id, "*")),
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
    name = next((trajectory_name(episode.scene_path) for episode in shard.scan if episode.uuid == uuid), None)
    facts = shard.verdict.facts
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


def trace_folder(project: Project, place: str) -> dict[str, Any]:
    folder, home = place.rstrip("/") if scheme_of(place) else str(Path(place).resolve()), project.home
    candidates = noted_folders(home, *KINDS) if scheme_of(folder) else (Folder(Path(folder), kind) for kind in KINDS)
    if store := next((one for one in candidates if one.address == folder and one.bookkeeping.is_dir()), None):
        clip_ids = {clip_id for receipt in store.parts().values() for clip_id in clips_in(receipt)}
        origin = _how_made(store, store.kind)
    elif Path(folder) == (home.root / WDS).resolve():
        clip_ids, origin = set(Tars(sorted(Path(folder).glob("*/*.tar"))).samples), {}
    else:
        raise UsageError(f"{folder} is not the home's wds/, nor the folder of a subset, a mixture or a checkout.")
    by_shard = defaultdict(list)
    for clip_id in sorted(clip_ids):
        by_shard[project.manifest.shard_by_episode.get(episode_of(clip_id), "")].append(clip_id)
    shards = [(Shard(project, shard_id), held) for shard_id, held in sorted(by_shard.items()) if shard_id]
    return {
        "folder": folder,
        "kind": store.kind if store else "export",
        "clips": len(clip_ids),
        **origin,
        "shards": [{"shard_id": shard.id, "state": Status(shard).state, "clips": len(held)} for shard, held in shards],
        "refused_since": [clip_id for shard, held in shards for clip_id in shard.verdict.refused(held)],
        "mixtures": [one.address for one in known_folders(home, MIXTURE) if _reads(one, folder)],
    }


def _how_made(store: Store, kind: str) -> dict[str, Any]:
    if kind == SUBSET:
        report = read_folder(store).report
        if not report:
            return {}
        chosen_by = report.get("chosen_by", {}) | _tables_read(report.get("tables", {}))
        return {"revision": show_subset(report)["revision"], **chosen_by}
    if not (receipt := store.receipt(kind, kind)):
        return {}
    if kind == CHECKOUT:
        return {"snapshot": receipt.facts_as(CheckoutFacts).name}
    facts = receipt.facts_as(MixtureFacts)
    sources = [source["source"] for source in facts.report["sources"]]
    return {"sources": sources, "made_from": facts.folders, **_tables_read(facts.tables)}


def _tables_read(versions: dict[str, str]) -> dict[str, Any]:
    return {"tables": [{"table": name, "edition": edition} for name, edition in versions.items()]} if versions else {}


def _reads(mixture: Store, folder: str) -> bool:
    receipt = mixture.receipt(MIXTURE, MIXTURE)
    return bool(
        receipt and any(source.rpartition("/")[0] == folder for source in receipt.facts_as(MixtureFacts).folders)
    )
