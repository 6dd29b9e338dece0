"""What a materialization shows in the UI."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

import dagster as dg

from pointworld_assets.clips.stored import RESTORE, RestoreFacts
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Finding, Picture, Rows, Shown, Step
from pointworld_assets.tables.schemas import Table
from pointworld_assets.workspace.text import for_markdown

Metadata = dict[str, Any]

_SAMPLE_ROWS = 5
_MOST_ROWS = 100
_CELL_LENGTH = 200


def as_metadata(shown: Shown) -> Metadata:
    def value(item: object) -> object:
        if isinstance(item, Picture):
            return dg.MetadataValue.md(f"![picture](data:image/png;base64,{base64.b64encode(item.png).decode()})")
        return markdown_table(*item) if isinstance(item, Rows) else item

    return {label: value(item) for label, item in shown.items()}


def column_schema(table: Table) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(c.name, c.type, c.explained) for c in table.columns])


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> dg.MarkdownMetadataValue:
    def line(cells: Iterable[object]) -> str:
        texts = ("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(for_markdown(text[:_CELL_LENGTH]) for text in texts) + " |"

    listed = list(rows)
    lines = [line(header), "|" + " --- |" * len(header), *map(line, listed[:_MOST_ROWS])]
    if len(listed) > _MOST_ROWS:
        lines.append(f"\nand {len(listed) - _MOST_ROWS} more")
    return dg.MetadataValue.md("\n".join(lines) if listed else "None.")


def shard_metadata(shard: Shard, step: Step[Any]) -> Metadata:
    restored = shard.receipts.get(RESTORE)
    revision = restored.facts_as(RestoreFacts).revision if restored else shard.project.release.revision
    shown: Metadata = {"revision": revision}
    if step.asset and (table := step.asset.table):
        rows, names = shard.table(table.name), [column.name for column in table.columns]
        shown["dagster/partition_row_count"] = len(rows)
        shown["dagster/column_schema"] = column_schema(table)
        shown["sample rows"] = markdown_table(names, (map(row.get, names) for row in rows[:_SAMPLE_ROWS]))
    return shown | as_metadata(step.show(shard))


def check_result(finding: Finding) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        check_name=finding.check.name,
        passed=finding.passed,
        severity=dg.AssetCheckSeverity.ERROR if finding.check.blocking else dg.AssetCheckSeverity.WARN,
        description=finding.description,
        metadata=as_metadata(finding.shown),
    )
