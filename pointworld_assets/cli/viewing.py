"""`view` and `preview`."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import Port, Where
from pointworld_assets.cli.output import say
from pointworld_assets.workspace.atomic import write_atomic
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.settings import scheme_of


def view(
    what: Annotated[
        str | None,
        typer.Argument(metavar="[WHAT]", help="A clip, an episode, a shard or a subset's folder. [default: all]"),
    ] = None,
    where: Where = None,
    port: Port = 8080,
) -> None:
    """See clips in 3D in the browser, and keep or reject them."""
    from pointworld_assets.steps import open_project
    from pointworld_assets.viewer.playlist import open_gallery
    from pointworld_assets.workspace.progress import ProgressLine

    if not find_spec("viser"):
        raise UsageError('The viewer needs the view extra. In the checkout: pip install ".[view]"')
    gallery, chosen = open_gallery(open_project(listener=ProgressLine()), what, where)
    from pointworld_assets.viewer.server import serve_viewer

    with suppress(KeyboardInterrupt):
        serve_viewer(gallery, chosen, port, say)


def preview(
    what: Annotated[str, typer.Argument(metavar="ID", help="A clip or an episode.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, a .gif for motion, or a .ply point cloud.")],
) -> None:
    """Draw the first frames with the moving tracks on them, or write the points."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.steps import open_project
    from pointworld_assets.viewer.preview import SUFFIXES, draw_preview

    if scheme_of(output):
        raise UsageError("A preview must be written on a filesystem.")
    if output.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{output} must end in .png, .gif or .ply.")
    with Bars() as bars:
        write_atomic(output.absolute(), draw_preview(open_project(listener=bars), what, output.suffix.lower(), say))
    say(f"Wrote {output}.")
