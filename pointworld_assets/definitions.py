"""The Dagster code location."""

from pointworld_assets.workspace.install import is_light, needs_full_install

if is_light():
    raise ImportError(needs_full_install("The Dagster code location"))

from pointworld_assets.orchestration.build import standalone_definitions

defs = standalone_definitions()
