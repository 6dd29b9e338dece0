"""`query`, `status`, `lineage` and `verify`."""

import json
from collections import Counter
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pointworld_assets.cli.options import FromFolder, Json
from pointworld_assets.cli.output import print_csv, print_json, print_table, say, show
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import format_bytes

if TYPE_CHECKING:
    from pointworld_assets.engine.project import Project
    from pointworld_assets.tables.table_sets import Tables


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def status(as_json: Json = False) -> None:
    """Show each shard's state: missing, running, done, stale, blocked, failed or evicted."""
    from pointworld_assets.clips.known_folders import describe_retired, retired_in_folders
    from pointworld_assets.clips.retired import survey_retired
    from pointworld_assets.datasets.fetched import describe_fetched, survey_fetched
    from pointworld_assets.engine.selection import describe_wanted, name_ranges, spell_ranges
    from pointworld_assets.engine.status import describe_notes, describe_refused, survey
    from pointworld_assets.folder_states import survey_folders
    from pointworld_assets.problems import needs_a_person
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.catalog import shard_summary

    project = open_project()
    states = survey(project) if project.look_ahead() else []
    shards = list(map(shard_summary, states))
    counts = Counter(shard["state"] for shard in shards)
    refused = describe_refused(project, (status.shard for status in states))
    folders = survey_folders(project, states)
    problems = needs_a_person(project, states, folders)
    say(*problems)
    if as_json:
        retired = {shard_id: held._asdict() for shard_id, held in survey_retired(project.home).items()}
        revision = project.pinned and project.pinned.revision
        print_json(
            {
                "revision": revision,
                "counts": counts,
                "shards": shards,
                "retired": retired,
                "retired_in_folders": {name: held._asdict() for name, held in retired_in_folders(project.home).items()},
                "fetched": survey_fetched(project.home),
                "folders_to_mend": refused,
                "folders": [{"kind": one.kind, "name": one.name, **one.state._asdict()} for one in folders],
                "wanted": describe_wanted(project, spell_ranges),
                "needs_a_person": problems,
            }
        )
    elif shards:
        if listed := [shard for shard in shards if shard["state"] != "evicted"]:
            print_table(["shard_id", "state", "episodes", "exported", "detail"], map(_status_cells, listed))
        if catalogued := [shard["shard_id"] for shard in shards if shard["state"] == "evicted"]:
            show(f"Only catalogued (evicted): {name_ranges(catalogued)}. Queries see them; `run` fetches their clips.")
        show(", ".join(f"{count} {state}" for state, count in sorted(counts.items())))
        stale = (f"{one.kind}/{one.name} is stale. {one.state.reason}" for one in folders if one.state.state == "stale")
        space = [*describe_retired(project.home), *describe_fetched(project.home)]
        show(*describe_notes(states), *space, *refused, *stale, f"Wanted shards: {describe_wanted(project)}.")
    if not shards:
        say(f"{project.home.root} has no release yet. `pointworld-assets plan` fetches its manifest.")


def _status_cells(shard: dict[str, Any]) -> list[object]:
    exported = shard["exported"] and sum(shard["exported"].values())
    return [shard["shard_id"], shard["state"], shard["episodes"], exported, shard["detail"] or " ".join(shard["notes"])]


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT, in DuckDB's dialect.")],
    output: Annotated[Format, typer.Option("--format", help="How to print the rows.")] = Format.table,
    at: Annotated[str | None, typer.Option(metavar="SNAPSHOT", help="A snapshot's name, or a date or time.")] = None,
    folder: FromFolder = None,
) -> None:
    """Run SQL over the tables inventory, manifest, cameras, alignment, episodes, clips and views, and your own."""
    from pointworld_assets.tables import sql as engine
    from pointworld_assets.upgrade import open_home

    home = open_home()
    tables = _open_tables(home, at, folder, sql)
    names, rows = engine.query(tables, sql)
    if output == Format.json:
        keys = [f"{name}_{names[:n].count(name)}" if name in names[:n] else name for n, name in enumerate(names)]
        print_json([dict(zip(keys, row, strict=True)) for row in rows])
    else:
        (print_csv if output == Format.csv else print_table)(names, [list(map(_as_cell, row)) for row in rows])
    say(*tables.notes)
    if at is None and not tables.files("manifest"):
        say(f"{home.root} has no tables yet. Run `pointworld-assets run`, or name another home with --home.")
    elif empty := engine.why_empty(tables, sql):
        say(empty)


def _as_cell(value: object) -> object:
    """A list or a struct is JSON, which `table add` and other programs read."""
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value


def _open_tables(home: Home, at: str | None, folder: str | None, sql: str) -> "Tables":
    """Most queries need none of the engine, whose imports would take as long as the query."""
    from pointworld_assets.tables.sql_text import names_in
    from pointworld_assets.tables.table_sets import HomeTables

    if folder or (home.root / "report.json").exists() or any(home.root.glob(".pointworld-*")):
        from pointworld_assets.datasets.reader import FolderReader
        from pointworld_assets.steps import open_project
        from pointworld_assets.transfer.buckets import place_at

        if at is not None:
            raise UsageError("An output folder has no snapshots. Give --at or a folder, not both.")
        if folder:
            own = open_project(home)
            reader = FolderReader(place_at(folder), own)
            if own.pinned:
                reader.join_home(own, sql)
            return reader
        if FolderReader.is_at(home.root):
            return FolderReader(place_at(home.root))
    if at is not None:
        from pointworld_assets.clips.snapshot_store import open_snapshot

        return open_snapshot(home, at)

    @cache
    def project() -> "Project":
        from pointworld_assets.steps import open_project

        return open_project(home)

    if "inventory" in names_in(sql) and not home.table_files("manifest"):
        from pointworld_assets.steps.release import pin_if_needed

        pin_if_needed(project(), say)
    return HomeTables(home, lambda shard_id: project().tables.state_of(shard_id))


def lineage(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="WHAT", help="A clip, an episode, a shard, a folder, a dataset's id or a loader's state."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Show what something was made from, and what was made from it."""
    from pointworld_assets.lineage import trace
    from pointworld_assets.steps import open_project

    traced = trace(open_project(), subject)
    if as_json:
        print_json(traced)
        return
    lines = []
    for name, value in traced.items():
        for item in value if isinstance(value, list) and name != "trajectory_rows" else [value]:
            text = "  ".join(f"{key}={part}" for key, part in item.items()) if isinstance(item, dict) else item
            lines += [] if text is None else [[name, text]]
    print_table(lines[0], lines[1:])


def verify() -> None:
    """Hash all that is stored. What is damaged is marked, and the next `run` of its shard repairs it."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.verify import verify_home

    with project_with_bars() as project:
        damages, size = verify_home(project)
    if damages:
        print_table(["file", "problem", "affects"], damages)
        raise PointWorldError(
            f"{len(damages)} files are damaged. `pointworld-assets run` repairs the shards it is given."
        )
    say(f"All is sound: {format_bytes(size)} checked.")
