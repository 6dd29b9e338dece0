"""`evict`."""

from contextlib import suppress
from typing import Annotated

import typer

from pointworld_assets.cli.options import All, Episodes, Find, Labs, Shards
from pointworld_assets.cli.output import say
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import format_bytes


def evict(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    find: Find = None,
    retired: Annotated[
        bool, typer.Option("--retired", help="Empty only retired/: all of it, or the chosen shards' part.")
    ] = False,
) -> None:
    """Delete shards' flows files and tars, and keep their tables. `run` fetches them again."""
    from pointworld_assets.engine.evicting import Freed, evict_retired, evict_shards, finish_evictions
    from pointworld_assets.engine.selection import Selection
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.catalog import roll_up

    selection = Selection(shards or (), lab or (), episode or (), everything, find)
    if not (selection or retired):
        raise UsageError(
            "Say which shards: ids such as 7 or 0-9, --lab, --episode, --find or --all. Or give --retired."
        )

    def report(what: str, freed: Freed) -> None:
        cost = f" Fetching them again would download {format_bytes(freed.download)}." if freed.shard_ids else ""
        say(f"Freed {format_bytes(freed.bytes)} from {what} of {len(freed.shard_ids)} shards.{cost}")

    project = open_project()
    shard_ids = selection.shard_ids(project)
    if retired:
        report("the retired clips", evict_retired(project, shard_ids if selection else None))
    else:
        report("the flows files, tars and fetched episodes", evict_shards(project, shard_ids))
    with suppress(OSError):  # The disk may still be full, and the next command does this too.
        finish_evictions(project)
        roll_up(project)
