"""The `catalog` step. Queries read each shard's Parquet files where they are, so it rewrites none of them."""

from collections import Counter
from typing import Any

from pointworld_assets.pipeline.graph import EXPORT
from pointworld_assets.pipeline.project import Outcome, Project
from pointworld_assets.pipeline.state import ShardState, survey
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.store import Inputs

CATALOG = "catalog"
CODE_VERSION = 1


def catalog_goal(project: Project, states: list[ShardState]) -> tuple[Inputs, str | None]:
    """The catalog's inputs, and why it is outdated if it is."""
    shards = [
        [state.shard_id, state.state, [receipt.version for receipt in state.receipts.values()]]
        for state in states
        if "alignment" in state.receipts or state.state == "failed"
    ]
    inputs = {"shards": digest_value(shards), "revision": project.release.revision, "code version": CODE_VERSION}
    return inputs, project.home.why_outdated(project.home.receipt(CATALOG, CATALOG), inputs)


def roll_up(project: Project) -> Outcome:
    with project.home.staging(CATALOG) as staging:
        states = survey(project)
        inputs, reason = catalog_goal(project, states)
        if not reason and (receipt := project.home.receipt(CATALOG, CATALOG)):
            return Outcome(receipt, reused=True)
        receipt = project.publish(CATALOG, CATALOG, staging, inputs, _summarize(states), version=digest_value(inputs))
        return Outcome(receipt, reused=False)


def _summarize(states: list[ShardState]) -> dict[str, Any]:
    rows: Counter[str] = Counter()
    exported: Counter[str] = Counter()
    coverage: dict[str, Counter[str]] = {}
    overlapping = 0
    for state in states:
        facts = {step: receipt.facts for step, receipt in state.receipts.items()}
        rows.update(facts.get("clips", {}).get("rows", {}))
        exported.update(facts.get(EXPORT, {}).get("counts", {}))
        overlapping += facts.get(EXPORT, {}).get("overlapping", 0)
        for lab, verdicts in facts.get("alignment", {}).get("by_lab", {}).items():
            for verdict, count in verdicts.items():
                held = state.blocked and verdict in ("fits", "jitter")
                coverage.setdefault(lab, Counter())["blocked" if held else verdict] += count
    return {
        "states": Counter(state.state for state in states),
        "rows": rows,
        "exported": exported,
        "overlapping": overlapping,
        "coverage": coverage,
        **{
            name: [[state.shard_id, state.detail] for state in states if state.state == name]
            for name in ("blocked", "stale", "failed")
        },
    }
