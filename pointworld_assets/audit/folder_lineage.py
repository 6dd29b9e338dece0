"""What an output folder was made from, and what was made from it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from pointworld_assets.clips.folders import (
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
from pointworld_assets.curation.mixture import MixtureFacts
from pointworld_assets.curation.written import read_folder, show_subset
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.snapshots.checkout import CheckoutFacts
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import WDS
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.store import Store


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
