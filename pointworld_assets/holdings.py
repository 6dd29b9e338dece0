"""The datasets that a home knows: listing them, and deleting one on request."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.folder import KINDS, Folder
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.datasets.description import recipe_in_words
from pointworld_assets.datasets.destination import Destination, output_folder
from pointworld_assets.datasets.erasing import erase
from pointworld_assets.defined import survey_definitions
from pointworld_assets.engine.history import read_report
from pointworld_assets.engine.project import Project
from pointworld_assets.training.opening import REPORT_FILE
from pointworld_assets.workspace.errors import PointWorldError, UsageError

DATASET_KEYS = ["id", "path", "kind", "clips", "bytes", "written", "recipe", "last_copies", "fetch_bytes"]


class LastCopies(NamedTuple):
    clips: int
    download: int
    """The bytes that fetching them again would take."""


class Evicted(NamedTuple):
    bytes: int
    lost: LastCopies
    left: list[str]
    """The files there that are not ours."""


def list_datasets(project: Project) -> list[dict[str, Any]]:
    folders = (folder for folder in known_folders(project.home, *KINDS) if folder.bookkeeping.is_dir())
    # As a writer opens it, a folder of an earlier release knows its clips' digests.
    folders = (one if one.uploads else output_folder(project, one.root, one.kind) for one in folders)
    return sorted((_describe(project, folder) for folder in folders), key=lambda one: (one["written"], one["path"]))


def evict_dataset(project: Project, place: Destination) -> Evicted:
    """Delete what we wrote there."""
    for kind in KINDS:
        folder = output_folder(project, place, kind)
        folder.refresh()
        if folder.is_ours():
            _require_undefined(project, folder)
            lost = last_copies(project, folder)
            freed, left = erase(project.home, folder)
            return Evicted(freed, lost, left)
    raise UsageError(
        f"{place} is not the folder of a subset, a mixture or a checkout, or it lacks its hidden files. "
        "Nothing was deleted. `pointworld-assets datasets` lists those that this home knows."
    )


def last_copies(project: Project, folder: Folder) -> LastCopies:
    """Its clips that no other place on disk holds, as far as the home knows."""
    clips, count, download = folder.all_clips(), 0, 0
    for shard_id, clip_ids in project.by_shard(clips).items():
        if not shard_id:
            count += len(clip_ids)
            continue
        shard, digests = StoredShard(project.home, project.entries[shard_id]), {one: clips[one] for one in clip_ids}
        if missing := ClipSource(shard, digests, without=folder).missing(digests):
            count += len(missing)
            download += shard.entry.packed_bytes
    return LastCopies(count, download)


def _describe(project: Project, folder: Folder) -> dict[str, Any]:
    report: dict[str, Any] = {}
    with suppress(PointWorldError, OSError):
        report = read_report(folder.root / REPORT_FILE)
    receipts = list(filter(None, folder.all_receipts()))
    retired = 0 if folder.uploads else sum(file.path.stat().st_size for file in folder.all_retired_files())
    changed = (receipt.time for receipt in folder.parts().values() if receipt)
    written = max(changed, default=datetime.fromtimestamp(folder.bookkeeping.stat().st_mtime, UTC))
    lost = last_copies(project, folder)
    return {
        "id": report.get("id"),
        "path": folder.address,
        "kind": folder.kind,
        "clips": len(folder.all_clips()),
        "bytes": sum(receipt.size for receipt in receipts) + retired,
        "written": written.isoformat(timespec="seconds"),
        "recipe": recipe_in_words(report.get("origin", {})) | _split_of(report),
        "last_copies": lost.clips,
        "fetch_bytes": lost.download,
    }


def _split_of(report: dict[str, Any]) -> dict[str, str]:
    settings = (report.get("provenance") or {}).get("settings", {})
    return {"split": str(settings["split"])} if "split" in settings else {}


def _require_undefined(project: Project, folder: Folder) -> None:
    for definition in survey_definitions(project, f"{folder.kind}s")[0]:
        if definition.store.root.resolve() == Path(folder.root).resolve():
            raise UsageError(
                f"{definition.path} defines {folder.address}, which would be built again. Delete that first."
            )
