"""Puts the definitions together."""

import dagster as dg

from pointworld_assets.engine.project import Listener
from pointworld_assets.orchestration import assets, automation, curated
from pointworld_assets.orchestration.resources import project_resource
from pointworld_assets.workspace.settings import load_settings


def build_definitions(listener: Listener | None = None) -> dg.Definitions:
    """Reads the settings and nothing else: it needs no network, no secret and no data."""
    settings = load_settings()
    return dg.Definitions(
        assets=[
            assets.release,
            *assets.SHARD_ASSETS,
            assets.catalog,
            assets.confidence,
            curated.subsets,
            curated.mixtures,
            curated.snapshots,
        ],
        jobs=[assets.release_job, assets.shards_job, assets.catalog_job, assets.confidence_job, *curated.JOBS.values()],
        sensors=[
            automation.sensor(automation.release_sensor, assets.release_job, settings),
            automation.sensor(automation.shard_sensor, assets.shards_job, settings),
            automation.sensor(automation.catalog_sensor, assets.catalog_job, settings),
            *(automation.sensor(curated.folder_tick(kind), job, settings) for kind, job in curated.JOBS.items()),
        ],
        schedules=[automation.backfill_schedule(settings)],
        resources={"project": project_resource(listener)},
        # The default executor starts a process per step, at seconds apiece.
        executor=dg.in_process_executor,
    )
