"""A module per step. `release`, `confidence` and `catalog` are for the whole home; the others are taken per shard."""

from collections.abc import Collection, Iterable
from importlib import import_module
from typing import Any

from pointworld_assets.engine.project import Graph, Project
from pointworld_assets.engine.status import shard_state
from pointworld_assets.engine.step import Step
from pointworld_assets.steps.measurement import MeasurementStep, declare, declared_steps, load_steps
from pointworld_assets.upgrade import open_home
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import Listener


def _load(name: str) -> Step[Any]:
    module, _, kind = name.partition(".")
    step: Step[Any] = getattr(import_module(f"{__name__}.{module}"), kind)()
    return step


STEPS = Graph(
    _load(name)
    for name in (
        "manifest_entry.ManifestStep",
        "cameras.CamerasStep",
        "restore.RestoreStep",
        "shard_scan.ScanStep",
        "alignment.AlignmentStep",
        "clips.ClipsStep",
        "export.ExportStep",
    )
)


def graph_with(measurements: Iterable[MeasurementStep]) -> Graph:
    """Measurements come before the export, which may drop the flows files."""
    *earlier, export = STEPS.values()
    return Graph([*earlier, *measurements, export])


def open_project(
    home: Home | None = None,
    listener: Listener | None = None,
    run_id: str | None = None,
    *,
    load: bool = False,
    only: Collection[str] | None = None,
) -> Project:
    """`load` runs the user's measurement files, as is needed to take their steps: all, or `only` these."""
    home = home or open_home()
    loaded = {name: step for name, step in load_steps(home).items() if only is None or name in only} if load else {}
    declare(home, loaded.values())
    steps = graph_with((declared_steps(home, active=not load) | loaded).values())
    return Project(home, steps, shard_state, listener, run_id)


def load_code(project: Project) -> None:
    """Run the user's measurement files, unless the project has their code already."""
    steps = project.steps.values()
    if project.settings.measurements and not any(isinstance(step, MeasurementStep) and step.code for step in steps):
        project.steps = open_project(project.home, load=True).steps
        project.tables.reload_measurements()
