"""The shards that `plan` lists: what they hold, and what `run` would cost."""

from enum import StrEnum
from typing import Any

from pointworld_assets.droid.ids import lab_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.fetching.prices import plan_run, price_run
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import format_bytes


class Rank(StrEnum):
    id = "id"
    test_clips = "test-clips"
    matches = "matches"


def plan_rows(
    project: Project, selection: Selection, rank: str = Rank.id, top: int | None = None
) -> list[dict[str, Any]]:
    """Without a selection, all shards are planned."""
    if rank not in list(Rank):
        raise UsageError(f"The rank cannot be {rank!r}. Give {' or '.join(Rank)}.")
    if rank == Rank.test_clips and project.fetch_split().test_clip_count([]) is None:
        raise UsageError("--rank test-clips needs a split that lists clips: paper or a file.")
    if rank == Rank.matches and selection.find is None:
        raise UsageError("--rank matches needs --find, which says what matches.")
    if selection.find is None:
        rows = _rows(project, selection.shard_ids(project) if selection else list(project.manifest.entries))
    else:
        found = selection.matches(project)
        rows = [row | {"matches": len(found[row["shard_id"]])} for row in _rows(project, list(found))]
    if rank == Rank.matches:  # Shards that need no download come first.
        rows.sort(key=lambda row: (row["fetch_bytes"] / row["matches"], -row["matches"]))
    if rank == Rank.test_clips:
        rows.sort(key=lambda row: -row["test_clips"])
    return rows[:top]


def plan_totals(rows: list[dict[str, Any]]) -> dict[str, int]:
    names = ["episodes", "fetch_bytes", "keep_bytes", *(["matches"] if rows and "matches" in rows[0] else [])]
    return {name: sum(row[name] for row in rows) for name in names}


def describe_plan(rows: list[dict[str, Any]]) -> str:
    totals = plan_totals(rows)
    fetch, keep = format_bytes(totals["fetch_bytes"]), format_bytes(totals["keep_bytes"])
    return f"{len(rows)} shards, {totals['episodes']} episodes: {fetch} to fetch, about {keep} to keep with `run`."


def plan_notes(project: Project, rows: list[dict[str, Any]]) -> list[str]:
    """What a search saves, and whether the plan fits."""
    totals, shards = plan_totals(rows), [Shard(project, row["shard_id"]) for row in rows]
    notes = list(project.tables.notes)
    for step in (step for step in project.steps.values() if step.is_measurement):
        if lacking := [shard for shard in shards if step.name in shard.todo and step.needs_download(shard)]:
            size = format_bytes(sum(shard.entry.packed_bytes for shard in lacking))
            notes.append(
                f"{step.name} needs clips of {len(lacking)} shards that are no longer on disk: {size} to download."
            )
    if "matches" in totals:
        kept = sum(
            s.entry.raw_member_bytes * row["matches"] // row["episodes"] for s, row in zip(shards, rows, strict=True)
        )
        notes.append(
            f"{totals['matches']} of their {totals['episodes']} episodes match. `subset --find` keeps only those, "
            f"about {format_bytes(kept)}. It still downloads each shard whole, "
            "so scattered matches save disk and little download. Its --dry-run gives its price."
        )
    return notes + [f"Warning: {sentence}" for sentence in plan_run(project, shards).shortfalls]


def _rows(project: Project, shard_ids: list[str]) -> list[dict[str, Any]]:
    settings, split = project.settings, project.split_on_disk
    # The tars are about as large as the flows files.
    copies = {"all": 1 if settings.restored else 2, "training": 1, "tables": 0}[settings.keep]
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
                "fetch_bytes": price_run(shard).fetch_bytes,
                "keep_bytes": entry.raw_member_bytes * copies,
            }
        )
    return rows
