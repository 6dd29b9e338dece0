"""`lineage`, `preview` and `verify`."""

from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import Json
from pointworld_assets.cli.output import print_json, print_table, say
from pointworld_assets.workspace.atomic import write_atomic
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import format_bytes

ClipId = Annotated[str, typer.Argument(metavar="CLIP_ID")]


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


def preview(
    clip_id: ClipId, output: Annotated[Path, typer.Option("--output", "-o", help="A .png, or a .gif for motion.")]
) -> None:
    """Draw a clip's first frames with the moving tracks on them."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.droid.pictures import clip_gif, clip_png
    from pointworld_assets.engine.access import usable_fields
    from pointworld_assets.steps import open_project

    draw = {".png": clip_png, ".gif": clip_gif}.get(output.suffix.lower())
    if scheme_of(output):
        raise UsageError("A preview must be written on a filesystem.")
    if not draw:
        raise UsageError(f"{output} must end in .png or .gif.")
    with Bars() as bars:
        write_atomic(output.absolute(), draw(*usable_fields(open_project(listener=bars), clip_id)))
    say(f"Wrote {output}.")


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
