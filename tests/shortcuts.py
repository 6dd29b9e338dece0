"""Spares the tests work that they would repeat with the same result. A command in its own process takes no shortcut."""

import gc
import os
import pickle
import shutil
from dataclasses import replace
from functools import cache

import typer.main
import typer.testing
from httpx2._transports import default

from pointworld_assets.demo.episodes import SyntheticEpisode
from pointworld_assets.droid import pictures
from pointworld_assets.orchestration import instance
from pointworld_assets.user_tables.reviews import Edit, save_reviews
from pointworld_assets.workspace.files import digest_bytes, digest_value


def take_shortcuts(patch, folder, shared):
    """`shared` is a folder of all the session's processes."""
    gc.freeze()
    gc.set_threshold(50_000)
    patch.setattr(typer.testing, "_get_command", cache(typer.main.get_command))
    patch.setattr(default, "create_ssl_context", cache(default.create_ssl_context))
    _draw_each_episode_once(patch, shared)
    _draw_each_contact_sheet_once(patch)
    _create_dagsters_databases_once(patch, folder)


def _draw_each_episode_once(patch, folder):
    write_flows = SyntheticEpisode.write_flows

    def copy_of_drawn(episode, path):
        # Its recording's size and its instructions do not show in a flows file.
        drawn = folder / digest_value(repr(replace(episode.spec, recording_bytes=0, instructions=())))
        if not drawn.exists():
            write_flows(episode, path)
            os.replace(shutil.copyfile(path, folder / str(os.getpid())), drawn)
        shutil.copyfile(drawn, path)

    patch.setattr(SyntheticEpisode, "write_flows", copy_of_drawn)


def _draw_each_contact_sheet_once(patch):
    draw, drawn = pictures.contact_sheet, {}

    def contact_sheet(clips):
        key = digest_bytes(pickle.dumps(clips))
        if key not in drawn:
            drawn[key] = draw(clips)
        return drawn[key]

    patch.setattr(pictures, "contact_sheet", contact_sheet)


def _create_dagsters_databases_once(patch, folder):
    connect, ready = instance._connect, folder / "history"

    def connect_to_a_copy(settings, history):
        if not history.exists() and not settings.postgres_url:
            if not ready.exists():
                connect(settings, ready).dispose()
            shutil.copytree(ready, history)
        return connect(settings, history)

    patch.setattr(instance, "_connect", connect_to_a_copy)


def save_review(home, clip_id, column, value, replaces=None):
    save_reviews(home, [Edit(clip=clip_id, column=column, value=value, replaces=replaces)])
