"""`lineage` and `verify`."""

from typing import Annotated

import typer

from pointworld_assets.cli.options import Json
from pointworld_assets.cli.output import print_json, print_table, say
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.text import format_bytes


def lineage(
    subject: Annotated[str, typer.Argument(metavar="WHAT", help="A clip, an episode, a shard or an output folder.")],
    as_json: Json = False,
) -> None:
    """Show what something was made from, and what was made from it."""
    from pointworld_assets.audit.lineage import trace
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
    from pointworld_assets.audit.verify import verify_home
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.steps import open_project

    with Bars() as bars:
        damages, size = verify_home(open_project(listener=bars))
    if damages:
        print_table(["file", "problem", "affects"], damages)
        raise PointWorldError(
            f"{len(damages)} files are damaged. `pointworld-assets run` repairs the shards it is given."
        )
    say(f"All is sound: {format_bytes(size)} checked.")
