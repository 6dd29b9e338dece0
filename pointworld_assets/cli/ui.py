"""`ui`, `worker`, `demo`, `view` and `preview`."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import Port, Where
from pointworld_assets.cli.output import say
from pointworld_assets.cli.repeats import narrowed
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import write_atomic
from pointworld_assets.workspace.settings import PREFIX, Settings, export_flags, scheme_of

_DEMO_HOME = "pointworld-demo"


def ui(port: Port = 3000) -> None:
    """Serve the Dagster UI and daemon, with history kept in the home folder."""
    from pointworld_assets.orchestration.serve import serve_ui
    from pointworld_assets.upgrade import open_home

    serve_ui(open_home(), port)


def worker(concurrency: Annotated[int, typer.Option(min=1, help="How many runs at once.")] = 1) -> None:
    """Take runs from the cluster's queue. It needs the `cluster` extra, POSTGRES_URL and REDIS_URL."""
    from pointworld_assets.orchestration.serve import serve_worker
    from pointworld_assets.upgrade import open_home

    serve_worker(open_home(), concurrency)


def demo(
    serve: Annotated[bool, typer.Option("--ui/--no-ui", help="Serve the UI after the run.")] = True, port: Port = 3000
) -> None:
    """Build a small synthetic release, run it, and serve the UI.

    Its home is ./pointworld-demo unless --home or POINTWORLD_HOME says otherwise, and it ignores all other settings.
    """
    from pointworld_assets.cli.run import run_selection
    from pointworld_assets.demo.replica import BLOCKED_SHARD, prepare_demo_home

    folder = Path(os.environ.get(f"{PREFIX}HOME") or _DEMO_HOME)
    for name in Settings.model_fields:
        os.environ.pop(PREFIX + name.upper(), None)
    export_flags({"home": folder})
    say(f"The demo's data is synthetic: none of it comes from PointWorld-DROID. Its home is {folder}.")
    prepare_demo_home(folder)
    states = run_selection(lambda project: list(project.manifest.entries))
    if states != {shard_id: "blocked" if shard_id == BLOCKED_SHARD else "done" for shard_id in states}:
        raise PointWorldError(f"The demo did not go as meant. Delete {folder} and run it again.")
    say(f"As meant: {BLOCKED_SHARD} holds a shifted clip, so the gate blocked it. Now try:")
    say(f"  pointworld-assets --home {folder} query \"SELECT clip_id, reason FROM alignment WHERE verdict <> 'fits'\"")
    say(f"  pointworld-assets --home {folder} view")
    if serve:
        ui(port)


def view(
    what: Annotated[
        str | None,
        typer.Argument(metavar="[WHAT]", help="A clip, an episode, a shard or a subset's folder. [default: all]"),
    ] = None,
    where: Where = None,
    port: Port = 8080,
) -> None:
    """See clips in 3D in the browser, and keep or reject them."""
    from pointworld_assets.engine.status import describe_search
    from pointworld_assets.steps import open_project
    from pointworld_assets.tables.sql_text import is_select, names_in
    from pointworld_assets.viewer.gallery import open_gallery
    from pointworld_assets.workspace.text import ProgressLine

    if not find_spec("viser"):
        raise UsageError('The viewer needs the view extra. Run: pip install "pointworld-assets[view]"')
    gallery, chosen = open_gallery(open_project(listener=ProgressLine()), what, narrowed(where, of_clips=True))
    if any(is_select(condition) and "clips" in names_in(condition) for condition in where or ()):
        say(f"{describe_search(gallery.project)} `clips` has no rows of blocked shards; `alignment` has.")
    say(*gallery.project.tables.notes)
    from pointworld_assets.viewer.secret import viewer_secret
    from pointworld_assets.viewer.server import serve_viewer
    from pointworld_assets.viewer.session import Session

    def on_ready(address: str) -> None:
        say(f"The viewer has {len(chosen)} to show at {address}")
        say(f"Whoever has that address can review. Reviews go to {gallery.project.home.root}. Ctrl-C stops it.")

    with suppress(KeyboardInterrupt):
        serve_viewer(Session(gallery, chosen, [what, where]), port, viewer_secret(gallery.project.home), on_ready)


def preview(
    what: Annotated[str, typer.Argument(metavar="ID", help="A clip or an episode.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, a .gif for motion, or a .ply point cloud.")],
) -> None:
    """Draw the first frames with the moving tracks on them, or write the points."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.viewer.preview import SUFFIXES, draw_preview

    if scheme_of(output):
        raise UsageError("A preview must be written on a filesystem.")
    if output.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{output} must end in .png, .gif or .ply.")
    with project_with_bars() as project:
        write_atomic(output.absolute(), draw_preview(project, what, output.suffix.lower(), say))
    say(f"Wrote {output}.")
