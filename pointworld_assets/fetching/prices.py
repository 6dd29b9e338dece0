"""What a command will download and keep. `--dry-run` prints this plan, and `plan` lists it by shard."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.droid.ids import lab_of
from pointworld_assets.droid.manifest import CONFIDENCE, PASSED_OVER
from pointworld_assets.engine.budget import Budget, bytes_to_add
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.steps.confidence import CONFIDENCE_STEP, confidence_inputs
from pointworld_assets.steps.release import package_parts
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import free_space
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.text import counted, format_bytes

_TO_SPARE = 1.05
"""For the tables, the scans and the estimate's error."""


class Price(NamedTuple):
    shard_id: str
    episodes: int
    fetch_bytes: int = 0
    keep_bytes: int = 0
    """About how much stays on disk."""
    passing_bytes: int = 0
    """About how much is on disk only until the shard is written."""
    certain: bool = True
    """False if the download may prove needless."""
    recording_bytes: int = 0
    """About how much is downloaded besides, and stays in the home: the recordings that the gate needs."""

    @property
    def room_bytes(self) -> int:
        return self.keep_bytes + self.passing_bytes + self.recording_bytes


@dataclass
class Plan:
    project: Project
    command: str
    prices: list[Price]
    output: Path | None = None
    """Where the kept bytes go, if not into the home."""
    at_once: int = 1
    """How many shards' flows files may be on disk together."""
    uploads: bool = False
    """What is kept leaves the disk, shard by shard."""
    notes: list[str] = field(default_factory=list)
    worst_case: Collection[str] = ()
    """If a quota's downloads are only expected: all the shards that it might need."""
    matches: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """The commonest `instructions` and `words` among the episodes that match."""
    leaving: int = 0
    """How many clips the output folder would retire."""
    waiting_bytes: int = 0
    """How much more than now waits in the home for the end of a draw, beside what is kept."""

    @property
    def worst_bytes(self) -> int:
        others = set(self.worst_case) - self.downloads
        shards = (Shard(self.project, shard_id) for shard_id in others)
        return self.fetch_bytes + sum(shard.entry.packed_bytes + shard.recording_bytes for shard in shards)

    @property
    def downloads(self) -> set[str]:
        return {price.shard_id for price in self.prices if price.fetch_bytes}

    @property
    def fetch_bytes(self) -> int:
        return sum(price.fetch_bytes for price in self.prices) + self.recording_bytes

    @property
    def recording_bytes(self) -> int:
        return sum(price.recording_bytes for price in self.prices)

    @property
    def keep_bytes(self) -> int:
        return sum(price.keep_bytes for price in self.prices) + self.recording_bytes

    @property
    def peak_bytes(self) -> int:
        passing = [price.passing_bytes + price.keep_bytes * self.uploads for price in self.prices]
        lasting = max(0, (self.recording_bytes if self.uploads else self.keep_bytes) + self.waiting_bytes)
        return int(_TO_SPARE * (lasting + sum(sorted(passing)[-self.at_once :])))

    @cached_property
    def shortfalls(self) -> list[str]:
        """A sentence for the disk and one for the budget, if the plan does not fit."""
        home, peak = self.project.home.root, self.peak_bytes
        disk = peak, free_space(self.output or home), "is free on the disk"
        if self.output and peak <= disk[1]:  # Downloads land in the home, which may be on another disk.
            passing = sorted(price.passing_bytes for price in self.prices if price.fetch_bytes)
            waiting = max(0, self.keep_bytes + self.waiting_bytes) if self.waiting_bytes else self.recording_bytes
            disk = sum(passing[-self.at_once :]) + waiting, free_space(home), "is free on the home's disk"
        return [
            f"`{self.command}` does not fit: it needs about {format_bytes(needed)}, and {format_bytes(room)} {what}."
            for needed, room, what in (disk, (peak, Budget(self.project, self.output).left(), "is left of DISK_BUDGET"))
            if room is not None and needed > room
        ]

    @property
    def summary(self) -> str:
        count = len(self.downloads - {CONFIDENCE_STEP})
        bound = "" if all(price.certain for price in self.prices if price.fetch_bytes) else "at most "
        fetch, keep, peak = map(format_bytes, (self.fetch_bytes, self.keep_bytes, self.peak_bytes))
        worst = ""
        if self.worst_case:
            shards = counted(len({*self.worst_case, *self.downloads} - {CONFIDENCE_STEP}), "shard")
            bound, worst = "about ", f" In the worst case it needs {shards}, {format_bytes(self.worst_bytes)}."
        recordings = _describe_recordings(self.recording_bytes)
        return (
            f"`{self.command}` downloads {bound}{counted(count, 'shard')}: {fetch} to fetch, an estimated {keep} "
            f"to keep and {peak} at the peak.{recordings} "
            f"{'It does not fit.' if self.shortfalls else 'It fits.'}{worst}"
        )

    def announce(self) -> None:
        shortfalls = self.shortfalls  # This also brings the budget's ledger up to date.
        for line in [self.summary, *shortfalls] if self.fetch_bytes else ():
            self.project.listener.say(line)

    def as_report(self) -> dict[str, Any]:
        return {
            "command": self.command,
            "shards": [price._asdict() for price in self.prices],
            "fetch_bytes": self.fetch_bytes,
            "worst_fetch_bytes": self.worst_bytes,
            "keep_bytes": self.keep_bytes,
            "recording_bytes": self.recording_bytes,
            "keep_is_estimate": True,
            "peak_bytes": self.peak_bytes,
            "leaving": self.leaving,
            "fits": not self.shortfalls,
            "notes": [*self.notes, *self.shortfalls],
            **{f"commonest_{name}": dict(counts) for name, counts in self.matches.items()},
        }


def shards_at_once(project: Project, workers: int) -> int:
    """Under a budget, workers wait for room, so one shard's worth is enough."""
    return 1 if project.settings.disk_budget else workers


def plan_run(project: Project, shards: Iterable[Shard], workers: int = 1, confidence: bool = False) -> Plan:
    prices = [*map(price_run, shards), *([price_confidence(project)] if confidence else [])]
    return Plan(project, "run", prices, at_once=shards_at_once(project, workers))


def price_run(shard: Shard) -> Price:
    entry, settings = shard.entry, shard.settings
    downloads = shard.needs_download and not settings.restored
    passing = entry.raw_member_bytes if downloads and settings.keep != "all" else 0
    # An outdated verdict may block the shard, or prove the same as before.
    certain = bool(shard.why_outdated(RESTORE)) or not shard.why_outdated("clips")
    recordings = shard.recording_bytes
    kept = bytes_to_add(shard) - passing - recordings
    return Price(shard.id, len(entry.episodes), entry.packed_bytes * downloads, kept, passing, certain, recordings)


def price_confidence(project: Project, subset: Store | None = None) -> Price:
    size = sum(part.size for part in package_parts(project, project.release.facts.files, CONFIDENCE))

    def lacks(store: Store) -> bool:
        return bool(store.why_outdated(store.receipt(CONFIDENCE_STEP, CONFIDENCE_STEP), confidence_inputs(project)))

    keeps = lacks(subset or project.home)
    return Price(CONFIDENCE_STEP, 0, size * (keeps and lacks(project.home)), size * keeps)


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
    """As in a `Plan`, the recordings stand apart in each row, and are a part of the totals."""
    names = ["episodes", "fetch_bytes", "keep_bytes", "recording_bytes"]
    names += ["matches"] if rows and "matches" in rows[0] else []
    totals = {name: sum(row[name] for row in rows) for name in names}
    return totals | {name: totals[name] + totals["recording_bytes"] for name in ("fetch_bytes", "keep_bytes")}


def describe_plan(rows: list[dict[str, Any]]) -> str:
    totals = plan_totals(rows)
    fetch, keep = format_bytes(totals["fetch_bytes"]), format_bytes(totals["keep_bytes"])
    said = f"{len(rows)} shards, {totals['episodes']} episodes: {fetch} to fetch, about {keep} to keep with `run`."
    return said + _describe_recordings(totals["recording_bytes"])


def _describe_recordings(size: int) -> str:
    return f" That includes about {format_bytes(size)} of recordings." if size else ""


def plan_notes(project: Project, rows: list[dict[str, Any]]) -> list[str]:
    """What a search saves, and whether the plan fits."""
    totals, shards = plan_totals(rows), [Shard(project, row["shard_id"]) for row in rows]
    notes = list(project.tables.notes)
    if count := project.release.passed_over:
        notes.append(f"{count} {PASSED_OVER}.")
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
    keeps_flows = settings.keep == "all" and not settings.restored
    keeps_tars = settings.keep != "tables"
    rows = []
    for shard_id in shard_ids:
        shard = Shard(project, shard_id)
        entry, price = shard.entry, price_run(shard)
        rows.append(
            {
                "shard_id": shard_id,
                "state": Status(shard).state,
                "episodes": len(entry.episodes),
                "successes": project.release.facts.cameras[shard_id].successes,
                "test_clips": split.test_clip_count(entry.episodes) if split else None,
                "labs": sorted(set(map(lab_of, entry.episodes))),
                "fetch_bytes": price.fetch_bytes,
                "keep_bytes": int(entry.raw_member_bytes * (keeps_flows + keeps_tars * entry.tar_growth)),
                "recording_bytes": price.recording_bytes,
            }
        )
    return rows
