"""Spares the tests work that they would repeat with the same result. A command in its own process takes no shortcut."""

import gc
import shutil
import tempfile
from functools import cache
from pathlib import Path

import typer.main
import typer.testing
from httpx2._transports import default

from pointworld_assets.demo.episodes import SyntheticEpisode
from pointworld_assets.orchestration import instance


def take_shortcuts(patch, folder):
    gc.freeze()
    gc.set_threshold(50_000)
    patch.setattr("os.fsync", lambda descriptor: None)  # Only a power cut would show the difference.
    patch.setattr(typer.testing, "_get_command", cache(typer.main.get_command))
    patch.setattr(default, "create_ssl_context", cache(default.create_ssl_context))
    _draw_each_episode_once(patch, folder)
    _create_dagsters_databases_once(patch, folder)


def _draw_each_episode_once(patch, folder):
    write_flows = SyntheticEpisode.write_flows

    @cache
    def drawn(spec):
        path = Path(tempfile.mkdtemp(dir=folder), "flows.h5")
        write_flows(SyntheticEpisode(spec), path)
        return path

    patch.setattr(SyntheticEpisode, "write_flows", lambda episode, path: shutil.copyfile(drawn(episode.spec), path))


def _create_dagsters_databases_once(patch, folder):
    connect, ready = instance._connect, folder / "history"

    def connect_to_a_copy(settings, history):
        if not history.exists() and not settings.postgres_url:
            if not ready.exists():
                connect(settings, ready).dispose()
            shutil.copytree(ready, history)
        return connect(settings, history)

    patch.setattr(instance, "_connect", connect_to_a_copy)
