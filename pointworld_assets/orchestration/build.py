"""Puts the definitions together."""

import warnings

import dagster as dg

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.assets import home_asset, shard_asset, snapshots_asset, table_asset
from pointworld_assets.orchestration.automation import Automation, sensor, skip
from pointworld_assets.orchestration.folder_assets import folder_asset, folder_tick
from pointworld_assets.orchestration.mirror import Mirror
from pointworld_assets.orchestration.mount import SHARDS, Mount, project_resource
from pointworld_assets.orchestration.want_shards import want_shards_job
from pointworld_assets.steps import graph_with
from pointworld_assets.steps.measurement import load_steps
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.upgrade import open_home


def standalone_definitions() -> dg.Definitions:
    """For a code location that holds nothing else."""
    home = open_home()
    return definitions_of(Mount(home.settings, graph_with(load_steps(home).values())))


def definitions_of(mount: Mount, automatic: bool = True) -> dg.Definitions:
    # Partitioned checks are a preview API, which is why Dagster is pinned exactly.
    warnings.filterwarnings("ignore", category=dg.PreviewWarning)
    warnings.filterwarnings("ignore", category=dg.BetaWarning)
    jobs = {
        name: mount.job(name, assets, description)
        for name, assets, description in (
            *((step.job, [name], step.asset.description) for name, step in HOME_STEPS.items() if step.job),
            (SHARDS, mount.steps.assets, "A shard, from its package to its training tars."),
            ("build_subsets", [SUBSETS], "Build one subset."),
            ("build_mixtures", [MIXTURES], "Build one mixture."),
        )
    }

    def mirror_sensor(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        """Makes the UI show what is on disk, whoever did the work."""
        mirror = Mirror(mount, context.instance, lambda: definitions)
        mirror.mend(project)
        if not mirror.mended and not mirror.waiting:
            return skip("The UI shows what is on disk.")
        return skip(
            f"Brought {mirror.mended} partitions in line with the disk; {mirror.waiting} wait for a later tick."
        )

    automation = Automation(mount)
    definitions = dg.Definitions(
        assets=[
            *(home_asset(mount, name) for name in HOME_STEPS),
            snapshots_asset(mount),
            *(table_asset(mount, own) for own in mount.tables),
            *(shard_asset(mount, name) for name in mount.steps.assets),
            *(folder_asset(mount, kind) for kind in (SUBSETS, MIXTURES)),
        ],
        jobs=[*jobs.values(), want_shards_job(mount)],
        sensors=[
            sensor(mount, automation.release_sensor, jobs["pin_release"]),
            sensor(mount, automation.shard_sensor, jobs[SHARDS]),
            sensor(mount, automation.catalog_sensor, jobs["refresh_catalog"]),
            *(sensor(mount, folder_tick(mount, kind), jobs[f"build_{kind}"]) for kind in (SUBSETS, MIXTURES)),
            sensor(mount, mirror_sensor, open_project=mount.open_to_look),
        ]
        if automatic
        else [],
        schedules=[automation.backfill_schedule(jobs[SHARDS])] if automatic else [],
        resources={mount.name("project"): project_resource(mount)},
        executor=None if mount.guest else dg.in_process_executor,
    )
    return definitions
