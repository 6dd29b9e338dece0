"""The way into a lab's own Dagster project."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pointworld_assets.steps import graph_with
from pointworld_assets.steps.measurement import load_steps
from pointworld_assets.upgrade import open_home
from pointworld_assets.workspace.errors import UsageError

if TYPE_CHECKING:
    import dagster as dg


def build_definitions(
    *,
    key_prefix: str | Sequence[str] = (),
    home: Path | str | None = None,
    sensors: bool = True,
    **settings: object,
) -> "dg.Definitions":
    """One home's definitions, to merge with any others. It needs no network, no secret and no data.

    Every name gets the prefix. `sensors=False` leaves out the sensors and the schedule.
    Any setting can be given by its name in lower case.
    """
    # Imported here, so that `from pointworld_assets import *` does not load Dagster.
    from pointworld_assets.orchestration.build import definitions_of
    from pointworld_assets.orchestration.mount import Mount

    prefix = tuple(key_prefix.split("/") if isinstance(key_prefix, str) and key_prefix else key_prefix or ())
    if not all(re.fullmatch(r"[A-Za-z0-9_]+", part) for part in prefix):
        raise UsageError(f"key_prefix cannot be {key_prefix!r}. Use letters, digits and _.")
    opened = open_home(home, **settings)
    steps = graph_with(load_steps(opened).values())
    return definitions_of(Mount(opened.settings, steps, prefix=prefix, flags=settings, guest=True), sensors)
