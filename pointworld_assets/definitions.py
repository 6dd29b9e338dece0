"""The Dagster code location."""

from pointworld_assets.orchestration.build import standalone_definitions

defs = standalone_definitions()
