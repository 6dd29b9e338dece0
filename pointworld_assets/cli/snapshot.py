"""The `snapshot` commands."""

from typing import Annotated

import typer

from pointworld_assets.cli.options import OUT_HELP, DryRun, Json, LayoutOption, Where
from pointworld_assets.cli.output import print_json, print_plan, print_table, say, show
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import format_bytes, some_of

Name = Annotated[str, typer.Argument(metavar="NAME")]


def create(
    name: Name,
    message: Annotated[str, typer.Option("--message", "-m", help="What this version is for.")] = "",
    where: Where = None,
    with_data: Annotated[bool, typer.Option("--with-data", help="Store the clips themselves too.")] = False,
    compare: Annotated[bool, typer.Option("--compare-bytes", help="Compare a stored chunk before reusing it.")] = False,
) -> None:
    """Record the tables, the revision and the settings under a name."""
    from pointworld_assets.cli.bars import Bars
    from pointworld_assets.engine.status import describe_search
    from pointworld_assets.snapshots.upkeep import create_snapshot
    from pointworld_assets.steps import open_project
    from pointworld_assets.tables.sql import count_gaps, describe_gaps

    with Bars() as bars:
        project = open_project(listener=bars)
        version, counts = create_snapshot(
            project, name, message=message, where=where, with_data=with_data, compare=compare
        )
    show(
        f"Snapshot {name}: {version.clips} clips; {counts['chunks_written']} chunks written "
        f"({format_bytes(counts['bytes_written'])}), {counts['chunks_reused']} reused."
    )
    for note in (describe_search(project), *describe_gaps(count_gaps(project.tables, where or ""))):
        say(note)


def list_snapshots(as_json: Json = False) -> None:
    """List the snapshots, oldest first."""
    from pointworld_assets.clips.snapshot_store import list_versions

    versions, damaged = list_versions(Home.open())
    if as_json:
        print_json(
            [
                version.model_dump(mode="json", exclude={"tables", "shards", "licences", "plain_indexes", "own"})
                for version in versions
            ]
        )
    else:
        cells = (
            [
                v.name,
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
        print_table(["name", "time (UTC)", "clips", "data", "parent", "revision", "where", "message"], cells)
    if damaged:
        raise DamagedError(f"{some_of(list(map(str, damaged)))} is damaged. Restore it from a backup, or delete it.")


def show_snapshot(name: Name) -> None:
    """Show what a snapshot holds, its licence and a citation."""
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.snapshots.contents import describe_snapshot

    show(*describe_snapshot(open_snapshot(Home.open(), name).version).splitlines())


def diff(
    old: Annotated[str, typer.Argument(metavar="A")],
    new: Annotated[str, typer.Argument(metavar="B")],
    as_json: Json = False,
) -> None:
    """Show the clips added, removed and changed from A to B."""
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.snapshots.diff import diff_snapshots

    home = Home.open()
    found = diff_snapshots(open_snapshot(home, old), open_snapshot(home, new))
    if as_json:
        print_json({"added": found.added, "removed": found.removed, "changed": list(found.changed)})
        return
    changes = (f"~ {clip_id}: {', '.join(names)}" for clip_id, names in found.changed.items())
    for line in (
        *(f"+ {clip_id}" for clip_id in found.added),
        *(f"- {clip_id}" for clip_id in found.removed),
        *changes,
    ):
        show(line)
    show(f"{len(found.added)} added, {len(found.removed)} removed, {len(found.changed)} changed")


def checkout(
    name: Name,
    out: Annotated[str, typer.Option(metavar="DIR", help=OUT_HELP)],
    layout: LayoutOption = "wds",
    with_misfits: Annotated[
        bool, typer.Option("--with-misfits", help="Also write clips found to misfit since, to redo a result.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write a snapshot's clips out, verified against its digests."""
    from pointworld_assets.cli.bars import Bars
    from pointworld_assets.clips.snapshot_store import open_snapshot
    from pointworld_assets.snapshots.checkout import Checkout
    from pointworld_assets.steps import open_project
    from pointworld_assets.transfer.buckets import place_at

    with Bars() as bars:
        project = open_project(listener=bars)
        snapshot = open_snapshot(project.home, name)
        work, folder = Checkout(project, snapshot, layout, with_misfits), place_at(out, project.settings)
        if dry_run:
            print_plan(work.plan(folder), as_json)
            return
        report = work.write(folder)
    if as_json:
        print_json(report)
    say(f"Checked out the {report['clips']} usable clips of {snapshot.version.name} to {out}.")
    for note in report["notes"]:
        say(note)


def delete(name: Name) -> None:
    """Delete a snapshot, and free what no other one uses."""
    from pointworld_assets.snapshots.upkeep import delete_snapshot

    say(f"Deleted {name} and freed {format_bytes(delete_snapshot(Home.open(), name))}.")
