"""What shards would cost, from the manifest and the cameras alone."""

from enum import StrEnum
from typing import Any

from pointworld_assets.droid.ids import lab_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import format_bytes


class Rank(StrEnum):
    id = "id"
    test_clips = "test-clips"


def plan_rows(
    project: Project, selection: Selection, rank: str = Rank.id, top: int | None = None
) -> list[dict[str, Any]]:
    """Without a selection, all shards are planned."""
    if rank not in list(Rank):
        raise UsageError(f"The rank cannot be {rank!r}. Give {' or '.join(Rank)}.")
    if rank == Rank.test_clips and project.fetch_split().test_clip_count([]) is None:
        raise UsageError("--rank test-clips needs a split that lists clips: paper or a file.")
    rows = _rows(project, selection.shard_ids(project) if selection else list(project.manifest.entries))
    if rank == Rank.test_clips:
        rows.sort(key=lambda row: -row["test_clips"])
    return rows[:top]


def plan_totals(rows: list[dict[str, Any]]) -> dict[str, int]:
    return {name: sum(row[name] for row in rows) for name in ("episodes", "fetch_bytes", "keep_bytes")}


def describe_plan(rows: list[dict[str, Any]]) -> str:
    totals = plan_totals(rows)
    fetch, keep = format_bytes(totals["fetch_bytes"]), format_bytes(totals["keep_bytes"])
    return f"{len(rows)} shards, {totals['episodes']} episodes: {fetch} to fetch, about {keep} to keep."


def _rows(project: Project, shard_ids: list[str]) -> list[dict[str, Any]]:
    settings, split = project.settings, project.split_on_disk
    # The tars are about as large as the flows files.
    copies = 1 if settings.keep == "training" or settings.restored else 2
    rows = []
    for shard_id in shard_ids:
        shard = Shard(project, shard_id)
        entry = shard.entry
        rows.append(
            {
                "shard_id": shard_id,
                "state": Status(shard).state,
                "episodes": len(entry.episodes),
                "successes": project.release.facts.cameras[shard_id].successes,
                "test_clips": split.test_clip_count(entry.episodes) if split else None,
                "labs": sorted(set(map(lab_of, entry.episodes))),
                "fetch_bytes": entry.packed_bytes if shard.needs_download and not settings.restored else 0,
                "keep_bytes": entry.raw_member_bytes * copies,
            }
        )
    return rows
