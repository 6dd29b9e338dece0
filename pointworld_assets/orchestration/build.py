"""Puts the definitions together."""

import warnings

import dagster as dg

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.assets import home_asset, problems_check, shard_asset, snapshots_asset, table_asset
from pointworld_assets.orchestration.automation import Automation, sensor, sensor_of, skip
from pointworld_assets.orchestration.folder_assets import folder_asset
from pointworld_assets.orchestration.folder_sensors import folder_tick
from pointworld_assets.orchestration.mirror import MIRROR, Mirror
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.resource import resource_of
from pointworld_assets.orchestration.want_shards import want_shards_job
from pointworld_assets.problems import note_problems
from pointworld_assets.steps import graph_with, open_project
from pointworld_assets.steps.measurement import load_steps
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.upgrade import open_home
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.home import Home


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

    def mirror_sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        mirror = Mirror(mount, context.instance, definitions)
        try:
            mirror.mend(_open_to_look(mount))
        except (PointWorldError, OSError) as error:
            note_problems(Home(mount.settings), MIRROR, [explain(error)])
            mirror.mend(None)
            return skip(explain(error))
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
        asset_checks=[problems_check(mount)],
        jobs=[*jobs.values(), want_shards_job(mount)],
        sensors=[
            sensor(mount, automation.release_sensor, jobs["pin_release"], needs_release=False),
            sensor(mount, automation.shard_sensor, jobs[SHARDS]),
            sensor(mount, automation.catalog_sensor, jobs["refresh_catalog"]),
            *(sensor(mount, folder_tick(mount, kind), jobs[f"build_{kind}"]) for kind in (SUBSETS, MIXTURES)),
            sensor_of(mount, MIRROR, "Makes the UI show what is on disk, whoever did the work.", mirror_sensor),
        ]
        if automatic
        else [],
        schedules=[automation.backfill_schedule(jobs[SHARDS])] if automatic else [],
        resources={mount.name("project"): resource_of(mount)},
        executor=None if mount.guest else dg.in_process_executor,
    )
    return definitions


def _open_to_look(mount: Mount) -> Project | None:
    """Also if the user's code cannot be loaded, which it notes, as it does what waits for a reload.

    None if there is no release to show.
    """
    home, reload = open_home(mount.settings.home, **mount.flags), "Deployment, then Reload"
    try:
        new = [name for name in load_steps(home) if name not in mount.steps.assets]
        problems = [f"The measurement {name} waits until the UI reloads its definitions: {reload}." for name in new]
        project = mount.open()
    except UsageError as error:
        problems, project = [str(error)], open_project(home)
    note_problems(home, MIRROR, problems)
    return project if project.pinned else None
