"""The Dagster code location."""

from pointworld_assets.orchestration.build import build_definitions

defs = build_definitions()
