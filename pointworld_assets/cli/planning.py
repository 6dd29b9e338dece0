"""`plan`."""

from enum import StrEnum
from typing import Annotated

import typer

from pointworld_assets.cli.options import All, Episodes, Json, Labs, Shards
from pointworld_assets.cli.output import print_json, print_table, say
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import format_bytes


class Rank(StrEnum):
    id = "id"
    test_clips = "test-clips"


def plan(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    rank: Annotated[Rank, typer.Option(help="test-clips puts the shards with the most test clips first.")] = Rank.id,
    top: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many shards.")] = None,
    save: Annotated[bool, typer.Option("--save", help="Mark them wanted: the UI's daemon will restore them.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Mark them no longer wanted. No data is deleted.")] = False,
    as_json: Json = False,
) -> None:
    """Show which shards, and how many bytes to fetch and keep. It fetches only the manifest and the cameras."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.engine.plans import plan_rows
    from pointworld_assets.engine.selection import parse_ranges, save_wanted, select_shards
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.release import pin_if_needed

    ranges = parse_ranges(shards or ())
    narrowed = bool(ranges or lab or episode)
    if save and forget:
        raise UsageError("Give --save or --forget, not both.")
    if (save or forget) and not (narrowed or top or everything):
        raise UsageError("Say which shards: ids such as 7 or 0-9, --lab, --episode, --top or --all.")
    with Bars() as bars:
        project = open_project(listener=bars)
        pin_if_needed(project, say)
    chosen = select_shards(project.release, ranges, lab or (), episode or ())
    if rank == Rank.test_clips and project.fetch_split().test_clip_count([]) is None:
        raise UsageError("--rank test-clips needs a split that lists clips: paper or a file.")
    rows = plan_rows(project, chosen if narrowed and not everything else list(project.manifest.entries))
    if rank == Rank.test_clips:
        rows.sort(key=lambda row: -row["test_clips"])
    rows = rows[:top]
    totals = {name: sum(row[name] for row in rows) for name in ("episodes", "fetch_bytes", "keep_bytes")}
    if as_json:
        print_json({"revision": project.release.revision, **totals, "shards": rows})
    else:
        names = ["shard_id", "state", "episodes", "successes", "test_clips"]
        cells = (
            [
                *(row[n] for n in names),
                *map(format_bytes, (row["fetch_bytes"], row["keep_bytes"])),
                " ".join(row["labs"]),
            ]
            for row in rows
        )
        print_table([*names, "fetch", "keep", "labs"], cells)
        fetch, keep = format_bytes(totals["fetch_bytes"]), format_bytes(totals["keep_bytes"])
        print(f"{len(rows)} shards, {totals['episodes']} episodes: {fetch} to fetch, about {keep} to keep.")
    if save or forget:
        wanted = save_wanted(project, (row["shard_id"] for row in rows), wanted=save)
        say(f"{len(wanted)} shards are now wanted.")
