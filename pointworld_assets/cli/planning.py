"""`plan`."""

from typing import Annotated, Literal

import typer

from pointworld_assets.cli.options import All, Episodes, Find, Json, Labs, Shards
from pointworld_assets.cli.output import print_json, print_table, say, show
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import format_bytes


def plan(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    find: Find = None,
    rank: Annotated[
        Literal["id", "test-clips", "matches"],
        typer.Option(help="First the most test clips, or the most matches for the download."),
    ] = "id",
    top: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many shards.")] = None,
    save: Annotated[bool, typer.Option("--save", help="Mark them wanted: the UI's daemon will restore them.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Mark them no longer wanted. No data is deleted.")] = False,
    as_json: Json = False,
) -> None:
    """Show which shards, and how many bytes to fetch and keep. It fetches only the manifest and the cameras."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.engine.selection import Selection, save_wanted
    from pointworld_assets.fetching.shard_list import describe_plan, plan_notes, plan_rows, plan_totals
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.release import pin_if_needed

    selection = Selection(shards or (), lab or (), episode or (), everything, find)
    if save and forget:
        raise UsageError("Give --save or --forget, not both.")
    if (save or forget) and not (selection or top):
        raise UsageError("Say which shards: ids such as 7 or 0-9, --lab, --episode, --find, --top or --all.")
    with Bars() as bars:
        project = open_project(listener=bars, load=True)
        pin_if_needed(project, say)
    rows = plan_rows(project, selection, rank, top)
    notes = plan_notes(project, rows)
    if as_json:
        print_json({"revision": project.release.revision, **plan_totals(rows), "shards": rows, "notes": notes})
    else:
        names = ["shard_id", "state", "episodes", *(["matches"] if find else []), "successes", "test_clips"]
        cells = (
            [
                *(row[n] for n in names),
                *map(format_bytes, (row["fetch_bytes"], row["keep_bytes"])),
                " ".join(row["labs"]),
            ]
            for row in rows
        )
        print_table([*names, "fetch", "keep", "labs"], cells)
        show(describe_plan(rows))
    for note in notes:
        say(note)
    if save or forget:
        wanted = save_wanted(project, (row["shard_id"] for row in rows), wanted=save)
        say(f"{len(wanted)} shards are now wanted.")
