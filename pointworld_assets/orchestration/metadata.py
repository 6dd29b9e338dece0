"""What a materialization shows in the UI."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

import dagster as dg

from pointworld_assets.catalog.pictures import coverage_chart
from pointworld_assets.catalog.schemas import TABLES
from pointworld_assets.catalog.tables import read_rows
from pointworld_assets.pipeline.graph import sheet_name
from pointworld_assets.pipeline.project import Project
from pointworld_assets.workspace.home import table_name
from pointworld_assets.workspace.store import Receipt
from pointworld_assets.workspace.text import for_markdown, format_bytes

Metadata = dict[str, Any]

_SAMPLE_ROWS = 5
_MOST_ROWS = 100
_CELL_LENGTH = 200


def column_schema(table: str) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(c.name, c.type, c.explained) for c in TABLES[table].columns])


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> dg.MarkdownMetadataValue:
    def line(cells: Iterable[object]) -> str:
        texts = ("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(for_markdown(text[:_CELL_LENGTH]) for text in texts) + " |"

    listed = list(rows)
    lines = [line(header), "|" + " --- |" * len(header), *map(line, listed[:_MOST_ROWS])]
    if len(listed) > _MOST_ROWS:
        lines.append(f"\nand {len(listed) - _MOST_ROWS} more")
    return dg.MetadataValue.md("\n".join(lines) if listed else "None.")


def for_release(project: Project) -> Metadata:
    release = project.release
    shards = release.manifest.shards
    return {
        "source": project.settings.source,
        "revision": release.revision,
        "data": "synthetic" if release.manifest.synthetic else "as released",
        "shards": len(shards),
        "episodes": sum(len(shard.members) for shard in shards),
        "packed": format_bytes(sum(shard.packed_bytes for shard in shards)),
        "restored": format_bytes(sum(shard.raw_member_bytes for shard in shards)),
    }


def for_shard_asset(project: Project, asset: str, shard_id: str, receipt: Receipt) -> Metadata:
    entry, facts = project.release.entry(shard_id), receipt.facts
    shown: Metadata = {"revision": facts.get("revision", project.release.revision)}
    if asset in ("manifest", "shard"):
        shown["episodes"] = len(entry.members)
        shown["packed"], shown["restored"] = format_bytes(entry.packed_bytes), format_bytes(entry.raw_member_bytes)
        parts = ([file.path, file.size, file.sha256] for file in entry.files)
        shown["checksums"] = markdown_table(["part", "bytes", "sha256"], parts)
    if asset == "manifest":
        shown["dagster/partition_row_count"] = len(entry.members)
        shown["members"] = markdown_table(["episode_uuid"], ([episode] for episode in entry.episodes))
    elif asset == "shard":
        shown["origin"] = "adopted from RESTORED" if "adopted" in facts else "restored and checksummed"
        shown["MB per second"] = round(entry.raw_member_bytes / 1e6 / facts["seconds"], 1)
    elif asset in TABLES:
        rows = read_rows(project.home.root / table_name(asset, shard_id))
        names = [column.name for column in TABLES[asset].columns]
        shown["dagster/partition_row_count"] = len(rows)
        shown["dagster/column_schema"] = column_schema(asset)
        shown["sample rows"] = markdown_table(names, ([row[name] for name in names] for row in rows[:_SAMPLE_ROWS]))
    else:
        shown |= {f"{split} clips": count for split, count in facts["counts"].items()}
        shown["test clips that share frames with a train clip"] = facts["overlapping"]
        shown["size"] = format_bytes(receipt.size)
        shown["MB per second"] = round(receipt.size / 1e6 / facts["seconds"], 1)
        shown["files"] = markdown_table(["file", "bytes", "xxh3-128"], ([n, *o] for n, o in receipt.outputs.items()))
    if asset == "clips":
        shown |= {f"{table} rows": count for table, count in facts["rows"].items()} | {"usable": facts["usable"]}
        if sheet_name(shard_id) in receipt.outputs:
            shown["contact sheet"] = _picture((project.home.root / sheet_name(shard_id)).read_bytes())
    return shown


def for_catalog(project: Project, receipt: Receipt) -> Metadata:
    facts = receipt.facts
    return {
        "revision": project.release.revision,
        "coverage": _picture(coverage_chart(facts["coverage"])),
        "shards": ", ".join(f"{count} {state}" for state, count in sorted(facts["states"].items())),
        "dagster/row_count": facts["rows"].get("clips", 0),
        **{f"{table} rows": count for table, count in facts["rows"].items()},
        **{f"{split} clips exported": count for split, count in facts["exported"].items()},
        "test clips that share frames with a train clip": facts["overlapping"],
        **{f"{s} shards": markdown_table(["shard", "why"], facts[s]) for s in ("blocked", "stale", "failed")},
    }


def _picture(png: bytes) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![picture](data:image/png;base64,{base64.b64encode(png).decode()})")
