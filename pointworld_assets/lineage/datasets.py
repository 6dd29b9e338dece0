"""The lineage of a folder, of a dataset's id and of a loader's saved state."""

import json
import shlex
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pointworld_assets.clips.folder import CHECKOUT, KINDS, SUBSET, Folder
from pointworld_assets.clips.known_folders import known_folders, noted_folders
from pointworld_assets.clips.places import Digests, TarFile
from pointworld_assets.clips.snapshot_store import list_versions, open_snapshot
from pointworld_assets.datasets.written import read_folder, show_subset
from pointworld_assets.droid.ids import id_of_sample
from pointworld_assets.engine.history import FolderVersion, folder_versions, remember_as_it_is, remember_export
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status, follow
from pointworld_assets.snapshots.checkout import CheckoutFacts
from pointworld_assets.training.clip_dataset import choose_samples, unpack_numbers
from pointworld_assets.training.index import MIXTURE, SPLITS
from pointworld_assets.training.opening import folder_id
from pointworld_assets.upgrade import about_part
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import WDS, Store
from pointworld_assets.workspace.records import require_known_format
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import read_user_file

_MOST_STATE_BYTES = 10_000_000


class _State(BaseModel):
    format: int
    data: str
    samples: int
    epoch: int
    position: int
    id: str | None = None
    holdout: str | None = None
    keys: str | None = None
    taken: str | None = None


def trace_state(project: Project, path: Path) -> dict[str, Any]:
    try:
        state = _State.model_validate(json.loads(read_user_file(path, _MOST_STATE_BYTES)))
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a loader's state. Save one with json.dumps(loader.state_dict()).") from None
    require_known_format(state.format, path)

    def splits_of(version: FolderVersion) -> list[str]:
        return [split for split, tars in version.tars.items() if digest_value(tars) == state.data]

    if not (versions := _remembered(project, lambda version: bool(splits_of(version)))):
        way_out = (
            f" If snapshot {names[0]} is checked out here, it will." if (names := _snapshots(project, state.id)) else ""
        )
        raise PointWorldError(
            f"{project.home.root} does not know the folder that {path} was saved from"
            f"{f', of the id {state.id}' if state.id else ''}.{way_out or ' Ask the home that wrote it, with --home.'}"
        )
    versions.sort(key=lambda version: version.id != state.id)  # Folders may differ only in their other split.
    split, notes = splits_of(versions[0])[0], []
    keys = versions[0].keys(project.home, split)
    try:
        taken = _taken(state, keys, split)
    except (ValueError, zlib.error):
        raise UsageError(f"{path} is damaged: its holdout or its keys cannot be read.") from None
    if len(taken) != state.samples:
        notes.append(f"keys= chose {state.samples} of these clips, and an earlier release's state does not say which.")
    if state.epoch:
        notes.append("A state does not say which earlier epochs were run, so how many samples were seen is not known.")
    clip_ids = _clips_of(taken)
    return {
        "id": versions[0].id,
        "split": (state.holdout or split).partition(" ")[0],
        "samples": state.samples,
        "epoch": state.epoch,
        "position": state.position,
        "seen": None if state.epoch else state.position,
        **_written_as([version for version in versions if version.id == versions[0].id]),
        **_refused(project, clip_ids),
        "notes": notes,
        "clips": clip_ids,
    }


def _taken(state: _State, keys: list[str], split: str) -> list[str]:
    if state.taken:
        return [keys[number] for number in unpack_numbers(state.taken, len(keys))]
    side, _, share = (state.holdout or f"{split} at 0").partition(" at ")
    with warnings.catch_warnings(action="ignore"):
        return [keys[number] for number in choose_samples(keys, side, float(share), None)]


def trace_id(project: Project, dataset_id: str) -> dict[str, Any]:
    versions, names = _remembered(project, lambda version: version.id == dataset_id), _snapshots(project, dataset_id)
    if versions:
        keys = [key for split in SPLITS for key in versions[0].keys(project.home, split)]
    elif names:
        keys = list(open_snapshot(project.home, names[0]).contents())
    else:
        raise PointWorldError(f"{project.home.root} has no folder or snapshot with the id {dataset_id}, and never had.")
    clip_ids = _clips_of(keys)
    written = _written_as(versions) if versions else {}
    return {"id": dataset_id, **written, "snapshots": names, **_refused(project, clip_ids), "clips": clip_ids}


def _clips_of(keys: list[str]) -> list[str]:
    """Each once, although a mixture may repeat it."""
    return list(dict.fromkeys(map(id_of_sample, keys)))


def _remembered(project: Project, matches: Callable[[FolderVersion], bool]) -> list[FolderVersion]:
    """Oldest first. Folders that have no record yet are looked at only if there is no other match."""
    home = project.home
    if not any(map(matches, folder_versions(home))):
        if project.pinned:
            remember_export(home, project.release.revision)
        for folder in known_folders(home, *KINDS):
            remember_as_it_is(home, folder)
    return sorted(filter(matches, folder_versions(home)), key=lambda version: version.time)


def _written_as(versions: list[FolderVersion]) -> dict[str, Any]:
    """The first that has a recipe says how the clips were chosen. `wds/` has none, and may hold the same."""
    return {
        "chosen_by": next((version.origin for version in versions if version.origin), None),
        "revision": versions[0].revision,
        "written": [
            {"folder": v.folder, "kind": v.kind, "time": v.time.isoformat(timespec="seconds")}
            | ({"command": shlex.join(v.command)} if v.command else {})
            for v in versions
        ],
    }


def _snapshots(project: Project, dataset_id: str | None) -> list[str]:
    return [version.name for version in list_versions(project.home)[0] if dataset_id and version.id == dataset_id]


def _by_shard(project: Project, clip_ids: Iterable[str]) -> list[tuple[Shard, list[str]]]:
    found = project.by_shard(clip_ids)
    return [(Shard(project, shard_id), found[shard_id]) for shard_id in sorted(filter(None, found))]


def _refused(project: Project, clip_ids: Iterable[str], digests: Digests | None = None) -> dict[str, list[str]]:
    """Those that misfit themselves, and all that the gate now refuses, as it does a blocked shard's other clips."""
    misfits, refused = [], []
    for shard, held in _by_shard(project, clip_ids):
        verdict = shard.current_verdict
        found = verdict.refused({clip_id: (digests or {}).get(clip_id) for clip_id in held})
        misfits += [clip_id for clip_id in found if clip_id in verdict.off_stride or clip_id in verdict.known.digests]
        refused += found
    return {"misfits_since": misfits, "refused_since": refused}


def trace_folder(project: Project, place: str) -> dict[str, Any]:
    folder, home = place.rstrip("/") if scheme_of(place) else str(Path(place).resolve()), project.home
    candidates = noted_folders(home, *KINDS) if scheme_of(folder) else (Folder(Path(folder), kind) for kind in KINDS)
    if store := next((one for one in candidates if one.address == folder and one.bookkeeping.is_dir()), None):
        if not store.uploads:
            follow(project, store.root)
        clip_ids = store.all_clips()
        origin = _how_made(store, store.kind)
    elif Path(folder) == (home.root / WDS).resolve():
        tars = map(TarFile, sorted(Path(folder).glob("*/*.tar")))
        clip_ids, origin = {clip_id: None for tar in tars for clip_id in tar.clip_ids()}, {}
    else:
        raise UsageError(f"{folder} is not the home's wds/, nor the folder of a subset, a mixture or a checkout.")
    dataset_id = read_folder(store).report.get("id") if store else None
    with suppress(PointWorldError):
        dataset_id = dataset_id or (None if scheme_of(folder) else folder_id(Path(folder), {}))
    shards = _by_shard(project, clip_ids)
    return {
        "folder": folder,
        "id": dataset_id,
        "kind": store.kind if store else "export",
        "clips": len(clip_ids),
        **origin,
        "shards": [{"shard_id": shard.id, "state": Status(shard).state, "clips": len(held)} for shard, held in shards],
        **_refused(project, sorted(clip_ids), clip_ids),
        "snapshots": _snapshots(project, dataset_id),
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
    about = about_part(receipt)
    sources = [source["source"] for source in about["report"]["sources"]]
    return {"sources": sources, "made_from": about.get("folders", []), **_tables_read(about.get("tables", {}))}


def _tables_read(versions: dict[str, str]) -> dict[str, Any]:
    return {"tables": [{"table": name, "edition": edition} for name, edition in versions.items()]} if versions else {}


def _reads(mixture: Store, folder: str) -> bool:
    receipt = mixture.receipt(MIXTURE, MIXTURE)
    return bool(
        receipt and any(source.rpartition("/")[0] == folder for source in about_part(receipt).get("folders", ()))
    )
