"""A module per step. `release`, `confidence` and `catalog` are for the whole home; the others are taken per shard."""

from importlib import import_module
from typing import Any

from pointworld_assets.engine.graph import Graph
from pointworld_assets.engine.project import Listener, Project
from pointworld_assets.engine.step import Step
from pointworld_assets.workspace.home import Home


def _load(name: str) -> Step[Any]:
    module, _, kind = name.partition(".")
    step: Step[Any] = getattr(import_module(f"{__name__}.{module}"), kind)()
    return step


STEPS = Graph(
    _load(name)
    for name in (
        "manifest.ManifestStep",
        "cameras.CamerasStep",
        "restore.RestoreStep",
        "scan.ScanStep",
        "alignment.AlignmentStep",
        "clips.ClipsStep",
        "export.ExportStep",
    )
)


def open_project(home: Home | None = None, listener: Listener | None = None, run_id: str | None = None) -> Project:
    return Project(home or Home.open(), STEPS, listener, run_id)
