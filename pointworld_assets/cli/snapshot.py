"""The `snapshot` commands."""

from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import OUT_HELP, DryRun, FromFolder, Json, LayoutOption, Where
from pointworld_assets.cli.output import print_json, print_plan, print_table, say, say_id, show
from pointworld_assets.cli.repeats import narrowed
from pointworld_assets.cli.way_past import naming_the_way_past
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import format_bytes, some_of

Name = Annotated[str, typer.Argument(metavar="NAME")]


def create(
    name: Name,
    message: Annotated[str, typer.Option("--message", "-m", help="What this version is for.")] = "",
    where: Where = None,
    with_data: Annotated[bool, typer.Option("--with-data", help="Store the clips themselves too.")] = False,
    compare: Annotated[bool, typer.Option("--compare-bytes", help="Compare a stored chunk before reusing it.")] = False,
    source_folder: FromFolder = None,
) -> None:
    """Record the tables, the revision and the settings under a name: the home's, or a folder's as it is."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.datasets.reader import FolderReader
    from pointworld_assets.engine.status import describe_search
    from pointworld_assets.snapshots.upkeep import create_snapshot
    from pointworld_assets.steps.release import pin_unless_pinned
    from pointworld_assets.tables.sql import count_gaps, describe_gaps
    from pointworld_assets.transfer.buckets import place_at

    condition = narrowed(where, of_clips=True)
    if source_folder and where:
        raise UsageError(
            "--from takes the folder as it is. To narrow it, first run `subset --from FOLDER --where ...`."
        )
    with project_with_bars() as project:
        folder = FolderReader(place_at(source_folder), project) if source_folder else None
        if folder:
            pin_unless_pinned(project, say)
        version, counts = create_snapshot(
            project, name, message=message, where=condition, with_data=with_data, compare=compare, folder=folder
        )
    show(
        f"Snapshot {name}: {version.clips} clips; {counts['chunks_written']} chunks written "
        f"({format_bytes(counts['bytes_written'])}), {counts['chunks_reused']} reused."
    )
    say_id(version.id)
    if not folder:
        say(describe_search(project), *describe_gaps(count_gaps(project.tables, condition or "")))
    for name in version.own:
        project.tables.files(name)  # Reading one notes whether its rows are outdated.
    say(*project.tables.notes)


def export(
    name: Name, output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Such as v1.jsonl.gz.")]
) -> None:
    """Write a snapshot as one small file, with its tables and no clips, to hand on."""
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.snapshots.snapshot_file import export_snapshot
    from pointworld_assets.upgrade import open_home

    if scheme_of(output):
        raise UsageError("A snapshot's file must be written on a filesystem.")
    snapshot = open_snapshot(open_home(), name)
    snapshot.home.refuse_as_output(output)
    say(f"Wrote {output}: {format_bytes(export_snapshot(snapshot, output))}.")
    say_id(snapshot.version.id)


def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", readable=False, help="What `snapshot export` wrote.")],
    name: Annotated[str | None, typer.Option(help="Another name than the one in the file.")] = None,
) -> None:
    """Take a snapshot's file into this home. It fetches nothing; `checkout` then does."""
    from pointworld_assets.snapshots.snapshot_file import import_snapshot
    from pointworld_assets.upgrade import open_home

    version, is_new = import_snapshot(open_home(), file, name)
    held = f"{version.clips} clips of {len(version.shards)} shards"
    say(f"Imported {version.name}: {held}." if is_new else f"{version.name} was imported already: {held}.")
    say_id(version.id)


def list_snapshots(as_json: Json = False) -> None:
    """List the snapshots, oldest first."""
    from pointworld_assets.clips.snapshot_store import list_versions
    from pointworld_assets.upgrade import open_home

    versions, damaged = list_versions(open_home())
    if as_json:
        internal = {"tables", "shards", "licences", "plain_indexes", "own"}
        print_json([version.model_dump(mode="json", exclude=internal) for version in versions])
    else:
        cells = (
            [
                v.name,
                v.id,
                f"{v.time:%Y-%m-%d %H:%M:%S}",
                v.clips,
                "yes" if v.with_data else "no",
                v.parent,
                v.revision,
                v.where,
                v.message,
            ]
            for v in versions
        )
        print_table(["name", "id", "time (UTC)", "clips", "data", "parent", "revision", "where", "message"], cells)
    if damaged:
        raise DamagedError(f"{some_of(list(map(str, damaged)))} is damaged. Restore it from a backup, or delete it.")


def show_snapshot(
    name: Name, as_bibtex: Annotated[bool, typer.Option("--bibtex", help="Print only the citation.")] = False
) -> None:
    """Show what a snapshot holds, its id, its licence and a citation."""
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.datasets.description import bibtex
    from pointworld_assets.snapshots.contents import describe_snapshot, provenance_of
    from pointworld_assets.upgrade import open_home

    version = open_snapshot(open_home(), name).version
    show(*(bibtex(provenance_of(version), version.id) if as_bibtex else describe_snapshot(version)).splitlines())


def diff(
    old: Annotated[str, typer.Argument(metavar="A")],
    new: Annotated[str, typer.Argument(metavar="B")],
    as_json: Json = False,
) -> None:
    """Compare two snapshots or folders: their recipes, labs, scenes and episodes, and then their clips."""
    from pointworld_assets.snapshots.comparison import compare, describe_comparison, open_side
    from pointworld_assets.steps import open_project

    project = open_project()
    before, after = open_side(project, old), open_side(project, new)
    found = compare(before, after)
    if as_json:
        print_json({"added": found.added, "removed": found.removed, "changed": list(found.changed)})
    else:
        show(*describe_comparison(before, after, found))


def checkout(
    context: typer.Context,
    name: Name,
    out: Annotated[str, typer.Option(metavar="DIR", help=OUT_HELP)],
    layout: LayoutOption = "wds",
    with_misfits: Annotated[
        bool, typer.Option("--with-misfits", help="Also write clips found to misfit since, to redo a result.")
    ] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="SHARD", help="A shard to leave out. Repeatable.")
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write a snapshot's clips out, verified against its digests."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.datasets.audit import audit_lines
    from pointworld_assets.engine.selection import shards_named
    from pointworld_assets.snapshots.checkout import Checkout
    from pointworld_assets.transfer.buckets import place_at

    with naming_the_way_past(context), project_with_bars() as project:
        snapshot = open_snapshot(project.home, name)
        folder = place_at(out, project.settings)
        work = Checkout(project, snapshot, layout, with_misfits, shards_named(exclude or ()))
        if dry_run:
            print_plan(work.plan(folder), as_json)
            return
        report = work.write(folder)
    if as_json:
        print_json(report)
    say(f"Checked out the {report['clips']} usable clips of {snapshot.version.name} to {out}.")
    say(*audit_lines(report.get("audit")), *report["notes"])
    if count := report["with_other_commands"]:
        raise PointWorldError(f"{out} lacks the actions of {count} clips, so it is not {snapshot.version.name}.")
    found, expected = report["id"], snapshot.version.id
    if found and expected:
        comparison = "the same as the snapshot's" if found == expected else f"and the snapshot's is {expected}"
        say(f"Its id is {found}, {comparison}.")
    else:
        say_id(found)
    if snapshot.version.imported and report["misfits"]:
        raise PointWorldError(f"{out} lacks {len(report['misfits'])} clips of {snapshot.version.name}.")


def delete(name: Name) -> None:
    """Delete a snapshot, and free what no other one uses."""
    from pointworld_assets.snapshots.upkeep import delete_snapshot
    from pointworld_assets.upgrade import open_home

    say(f"Deleted {name} and freed {format_bytes(delete_snapshot(open_home(), name))}.")
