"""`demo` and `ui`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import Port
from pointworld_assets.cli.output import say
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import PREFIX, Settings, export_flags

_DEMO_HOME = "pointworld-demo"


def ui(port: Port = 3000) -> None:
    """Serve the Dagster UI and daemon, with history kept in the home folder."""
    from pointworld_assets.orchestration.serve import serve_ui

    serve_ui(Home.open(), port)


def worker(concurrency: Annotated[int, typer.Option(min=1, help="How many runs at once.")] = 1) -> None:
    """Take runs from the cluster's queue. It needs the `cluster` extra, POSTGRES_URL and REDIS_URL."""
    from pointworld_assets.orchestration.serve import serve_worker

    serve_worker(Home.open(), concurrency)


def demo(
    serve: Annotated[bool, typer.Option("--ui/--no-ui", help="Serve the UI after the run.")] = True, port: Port = 3000
) -> None:
    """Build a small synthetic release, run it, and serve the UI.

    Its home is ./pointworld-demo unless --home or POINTWORLD_HOME says otherwise, and it ignores all other settings.
    """
    from pointworld_assets.cli.running import run_selection
    from pointworld_assets.demo.home import BLOCKED_SHARD, prepare_demo_home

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
