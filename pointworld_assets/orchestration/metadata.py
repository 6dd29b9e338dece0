"""What a materialization shows in the UI."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import dagster as dg

from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Check, Finding, Picture, Rows, Shown, Step
from pointworld_assets.orchestration.mount import Mount, column_schema
from pointworld_assets.steps.catalog import CATALOG, CatalogFacts
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import INVENTORY, TABLES, Row, Table
from pointworld_assets.tables.user_table import UserTable
from pointworld_assets.workspace.home import Home, Receipt
from pointworld_assets.workspace.text import for_markdown, for_terminal, some_of

Metadata = dict[str, Any]
Result = dg.MaterializeResult[Any]

STATE = "state"
"""The label of every note. A pane merges all notes since the last materialization, and shows the newest of a label."""
_SAMPLE_ROWS = 5
_LINKED_SHARDS = 10
_MOST_ROWS = 100
_CELL_LENGTH = 600


def result(
    outcome: Outcome,
    shown: Metadata,
    checks: list[dg.AssetCheckResult] | None = None,
    key: dg.AssetKey | None = None,
) -> Result:
    return dg.MaterializeResult(
        asset_key=key,
        data_version=dg.DataVersion(outcome.receipt.version),
        metadata=shown | {"work": "already current" if outcome.reused else "done in this run"},
        check_results=checks,
    )


def as_metadata(shown: Shown) -> Metadata:
    def value(item: object) -> object:
        if isinstance(item, Picture):
            return dg.MetadataValue.md(f"![picture](data:image/png;base64,{base64.b64encode(item.png).decode()})")
        return markdown_table(*item) if isinstance(item, Rows) else item

    return {label: value(item) for label, item in shown.items()}


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> dg.MarkdownMetadataValue:
    def line(cells: Iterable[object]) -> str:
        texts = ("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(for_markdown(text[:_CELL_LENGTH]) for text in texts) + " |"

    listed = list(rows)
    lines = [line(header), "|" + " --- |" * len(header), *map(line, listed[:_MOST_ROWS])]
    if len(listed) > _MOST_ROWS:
        lines.append(f"\nand {len(listed) - _MOST_ROWS} more")
    return dg.MetadataValue.md("\n".join(lines) if listed else "None.")


def shard_metadata(mount: Mount, shard: Shard, step: Step[Any]) -> Metadata:
    shown: Metadata = {STATE: remark} if (remark := step.remark(shard)) else {}
    shown["revision"] = shard.revision
    if step.asset and (table := step.asset.table):
        rows = shard.table(table.name)
        shown |= {"dagster/partition_row_count": len(rows), **_table_metadata(table, rows)}
    return shown | as_metadata(step.show(shard)) | neighbours(mount, step.name, shard.id)


def user_table_metadata(home: Home, own: UserTable) -> Metadata:
    rows = read_rows(own.files(home)[0], own.rows_digest)
    return {"edition": own.edition, "dagster/row_count": len(rows), **_table_metadata(own.table, rows)}


def _table_metadata(table: Table, rows: list[Row]) -> Metadata:
    sample = markdown_table(table.names, (map(row.get, table.names) for row in rows[:_SAMPLE_ROWS]))
    return {"dagster/column_schema": column_schema(table), "sample rows": sample}


def neighbours(mount: Mount, asset: str, shard_id: str) -> Metadata:
    steps = mount.steps
    before = {f"made from {name}": mount.link(name, shard_id) for name in steps.parents(asset) if name in steps}
    return before | {
        f"used by {name}": mount.link(name, shard_id) for name in steps.assets if asset in steps.parents(name)
    }


def home_metadata(mount: Mount, project: Project, name: str, receipt: Receipt) -> Metadata:
    """For the catalog, the first blocked and failed shards stand in plain view. Markdown is behind a click."""
    of_step = as_metadata(HOME_STEPS[name].show(project, receipt))
    if name != CATALOG:
        return of_step
    facts = receipt.facts_as(CatalogFacts)
    shown: Metadata = {f"failed: {shard_id}": for_terminal(why) for shard_id, why in facts.failed[:_LINKED_SHARDS]}
    for shard_id, why in facts.blocked[:_LINKED_SHARDS]:
        shown |= {
            f"blocked: {shard_id}": for_terminal(why),
            f"blocked: {shard_id}, its page": mount.link(GATE, shard_id, to_events=True),
        }
    tables = (
        f"### {table.name}\n\n{table.description}\n\n"
        + "\n".join(f"- `{c.name}`: {c.explained}" for c in table.columns)
        for table in (INVENTORY, *TABLES.values())
    )
    return shown | of_step | {"tables": dg.MetadataValue.md("\n\n".join(tables))}


def check_result(finding: Finding, partition: str | None = None, found: datetime | None = None) -> dg.AssetCheckResult:
    """Dagster dates a result by when it is reported, so a stored one also says when it was `found`."""
    description = finding.description + (f" (Found on {found:%Y-%m-%d at %H:%M} UTC.)" if found else "")
    return dg.AssetCheckResult(
        check_name=finding.check.name,
        passed=finding.passed,
        severity=dg.AssetCheckSeverity.ERROR if finding.check.blocking else dg.AssetCheckSeverity.WARN,
        description=f"{partition}: {description}" if partition else description,
        metadata=as_metadata(finding.shown),
    )


def overall_result(check: Check, found: Mapping[str, list[Finding]], what: str) -> dg.AssetCheckResult:
    """What "Execute all" asks for: a check over all partitions, from what is stored. It reports and never blocks."""
    failed = {
        key: f.description for key, findings in found.items() for f in findings if f.check == check and not f.passed
    }
    summary = f"Over the {len(found)} {what} that have a stored result: "
    summary += f"{len(failed)} did not pass ({some_of(list(failed))})." if failed else "all passed."
    shown: Shown = {what: len(found), "not passed": Rows(["which", "why"], failed.items())}
    return check_result(Finding(check._replace(blocking=False), not failed, summary, shown))
