"""The `catalog` step. Queries read each shard's Parquet files where they are, so it rewrites none of them."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import Field

from pointworld_assets.clips.stored import EXPORT, GATE
from pointworld_assets.engine.history import remember_export
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.selection import name_ranges
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status, describe_notes, describe_refused, survey
from pointworld_assets.engine.step import Picture, Rows, Shown
from pointworld_assets.steps.clips import ClipsStep
from pointworld_assets.steps.export import ExportStep
from pointworld_assets.training.index import TRAINER_SPLITS, TarIndex
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.records import Model

CATALOG = "catalog"
CODE_VERSION = 1
_REFUSED = "folders with refused clips"


class CatalogFacts(Model):
    states: dict[str, int]
    rows: dict[str, int]
    exported: dict[str, int]
    overlapping: int
    coverage: dict[str, dict[str, int]]
    blocked: list[tuple[str, str | None]]
    stale: list[tuple[str, str | None]]
    failed: list[tuple[str, str | None]]
    notes: list[str] = Field(default_factory=list)
    export_id: str | None = None
    evicted: list[str] = Field(default_factory=list)


def catalog_goal(project: Project, states: list[Status]) -> tuple[Inputs, str | None]:
    """The catalog's inputs, and why it is outdated if it is."""
    inputs = _inputs(project, states, lambda status: status.state)
    inputs["notes"] = digest_value([describe_notes(states), [s.shard.id for s in states if s.shard.evicted]])
    if lost := {s.shard.id: exported_clips(s.shard) for s in states if _has_lost_tars(s.shard)}:
        inputs["lost tars"] = lost
    if refused := describe_refused(project, (status.shard for status in states)):
        inputs[_REFUSED] = refused
    return inputs, project.home.why_outdated(project.home.receipt(CATALOG, CATALOG), inputs)


def _inputs(project: Project, states: list[Status], state_of: Callable[[Status], str]) -> Inputs:
    shards = [
        [
            s.shard.id,
            state_of(s),
            [r.version for name, r in s.shard.receipts.items() if not project.steps[name].is_measurement],
        ]
        for s in states
        if GATE in s.shard.receipts or s.state in ("failed", "blocked")
    ]
    return {"shards": digest_value(shards), "revision": project.release.revision, "code version": CODE_VERSION}


def _state_of_our_steps(status: Status) -> str:
    """The catalog's version goes by this, so that a measurement makes nothing stale that does not read it."""
    todo, steps = status.shard.todo, status.shard.project.steps
    return "done" if todo and all(steps[name].is_measurement for name in todo) else status.state


def roll_up(project: Project) -> Outcome:
    with project.home.staging(CATALOG) as staging:
        states = survey(project)
        inputs, reason = catalog_goal(project, states)
        if not reason and (receipt := project.home.receipt(CATALOG, CATALOG)):
            return Outcome(receipt, reused=True)
        version = digest_value(_inputs(project, states, _state_of_our_steps))
        facts = summarize(states)
        facts.export_id = remember_export(project.home, project.release.revision)
        receipt = project.publish(CATALOG, CATALOG, staging, inputs, facts, version=version)
        return Outcome(receipt, reused=False)


def show_catalog(project: Project, receipt: Receipt) -> Shown:
    from pointworld_assets.droid.pictures import coverage_chart

    facts = receipt.facts_as(CatalogFacts)
    listed = {"blocked": facts.blocked, "stale": facts.stale, "failed": facts.failed}
    return {
        "revision": receipt.inputs["revision"],
        "coverage": Picture(coverage_chart(facts.coverage)),
        "shards": ", ".join(f"{count} {state}" for state, count in sorted(facts.states.items())),
        "evicted, so kept as tables only": name_ranges(facts.evicted),
        "left out or warned about": " ".join([*receipt.inputs.get(_REFUSED, ()), *facts.notes]) or "nothing",
        "dagster/row_count": facts.rows.get("clips", 0),
        **{f"{table} rows": count for table, count in facts.rows.items()},
        **{f"{split} clips exported": count for split, count in facts.exported.items()},
        "id of wds/": facts.export_id,
        "test clips that share frames with a train clip": facts.overlapping,
        **{f"{state} shards": Rows(["shard", "why"], shards) for state, shards in listed.items()},
    }


def shard_summary(status: Status) -> dict[str, Any]:
    shard, gate = status.shard, status.shard.verdict.facts
    export = ExportStep().facts_of(shard) if EXPORT in shard.receipts else None
    return {
        "shard_id": shard.id,
        "state": status.state,
        "detail": status.detail,
        "notes": describe_notes([status]),
        "todo": shard.assets_todo,
        "on_disk": [asset for asset in shard.project.steps.assets if not shard.why_absent(asset)],
        "assets": {asset: status.of_asset(asset).state for asset in shard.project.steps.assets},
        "attempts": status.failure.attempt.count if status.failure else 0,
        "episodes": len(shard.entry.members),
        "verdicts": gate and gate.verdicts,
        "exported": export and exported_clips(shard),
        "test_clips_sharing_frames_with_train": export and export.overlapping,
    }


def exported_clips(shard: Shard) -> dict[str, int]:
    """By split, in those of its tars that are on disk. It must have been exported."""
    if not _has_lost_tars(shard):
        return ExportStep().facts_of(shard).counts
    counts = dict.fromkeys(TRAINER_SPLITS, 0)
    for name, (size, _) in shard.receipts[EXPORT].outputs.items():
        path = shard.home.root / name
        with suppress(DamagedError, OSError):
            if name.endswith(".tar") and path.stat().st_size == size:
                counts[path.parent.name] += len(TarIndex(path))
    return counts


def _has_lost_tars(shard: Shard) -> bool:
    return EXPORT in shard.receipts and EXPORT in shard.todo and bool(shard.home.why_lost(shard.receipts[EXPORT]))


def summarize(states: list[Status]) -> CatalogFacts:
    rows: Counter[str] = Counter()
    exported: Counter[str] = Counter()
    coverage: dict[str, Counter[str]] = {}
    overlapping = 0
    for shard in (status.shard for status in states):
        if not shard.why_absent(ClipsStep.name):
            rows.update(ClipsStep().facts_of(shard).rows)
        if EXPORT in shard.receipts:
            exported.update(exported_clips(shard))
            overlapping += ExportStep().facts_of(shard).overlapping
        for lab, verdicts in shard.verdict.facts.by_lab.items() if shard.verdict.facts else ():
            for verdict, count in verdicts.items():
                held = shard.verdict.blocked and verdict in ("fits", "jitter")
                coverage.setdefault(lab, Counter())["blocked" if held else verdict] += count

    def listed(state: str) -> list[tuple[str, str | None]]:
        return [(status.shard.id, status.detail) for status in states if status.state == state]

    return CatalogFacts(
        states=Counter(status.state for status in states),
        rows=rows,
        exported=exported,
        overlapping=overlapping,
        coverage=dict(coverage),
        blocked=[(s.shard.id, s.shard.verdict.explanation) for s in states if s.shard.verdict.blocked],
        evicted=[status.shard.id for status in states if status.shard.evicted],
        stale=listed("stale"),
        failed=listed("failed"),
        notes=describe_notes(states),
    )
