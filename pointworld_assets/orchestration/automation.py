"""The sensors and the nightly schedule for shards."""

import time
from collections.abc import Callable, Iterator

import dagster as dg

from pointworld_assets.engine.launching import choose_launches, launch_key
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.orchestration.assets import SHARDS, catalog_job, new_partitions, release_job, shards_job
from pointworld_assets.orchestration.liveness import PARTITION_TAG, fail_dead_runs, unfinished_runs
from pointworld_assets.steps import open_project
from pointworld_assets.steps.catalog import CATALOG, catalog_goal
from pointworld_assets.steps.release import release_goal
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import for_terminal

Tick = Callable[[dg.SensorEvaluationContext, Project], dg.SensorResult]

_HUB_TICKS = 6
"""The Hub limits requests, so it is asked on one tick in this many."""
_RETRY_SECONDS = 300
_QUEUED_PER_DOWNLOAD = 3


def sensor(tick: Tick, job: object, settings: Settings) -> dg.SensorDefinition:
    """A sensor that is on by default, and shows a user's error as its reason to skip."""

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        try:
            return tick(context, open_project())
        except (PointWorldError, OSError) as error:
            return skip(explain(error))

    return dg.SensorDefinition(
        name=tick.__name__,
        description=tick.__doc__,
        evaluation_fn=evaluate,
        job=job,  # type: ignore[arg-type]
        minimum_interval_seconds=settings.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def skip(reason: str) -> dg.SensorResult:
    return dg.SensorResult(skip_reason=for_terminal(reason))


def release_sensor(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
    """Notices a new revision or a changed manifest, and adds partitions. On a fresh home it fetches the release."""
    if project.pinned and (added := new_partitions(context.instance, project)):
        return dg.SensorResult(dynamic_partitions_requests=[SHARDS.build_add_request(added)])
    if _is_under_way(context.instance, release_job.name):
        return skip("The release is being fetched.")
    if "://" in project.settings.source:
        if time.time() - float(context.cursor or 0) < _HUB_TICKS * project.settings.sensor_seconds:
            return skip("The Hub was asked a moment ago.")
        context.update_cursor(str(time.time()))
    inputs, reason = release_goal(project)
    if not reason and context.instance.get_latest_materialization_event(dg.AssetKey("release")):
        return skip(f"Revision {inputs['revision']} is pinned.")
    pinned_at = str(project.pinned and project.pinned.receipt.time)
    return _one_run([inputs, reason, pinned_at])


def shard_sensor(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
    """Runs each wanted shard that is missing or stale, once its parts are complete at the source."""
    in_flight = _shards_in_flight(context.instance, project)
    room = _QUEUED_PER_DOWNLOAD * project.settings.downloads - len(in_flight)
    launches = choose_launches(project, in_flight, room, retry_failed=False, spent=lambda key: _was_run(context, key))
    if not launches.shards:
        return skip(launches.message)
    context.log.info(launches.message)
    return dg.SensorResult([_shard_run(shard, launch_key(shard)) for shard in launches.shards])


def catalog_sensor(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
    """Refreshes the catalog over whatever is done, also when other shards fail."""
    if _is_under_way(context.instance, catalog_job.name):
        return skip("The catalog is being refreshed.")
    states = survey(project)
    inputs, reason = catalog_goal(project, states)
    for status in states:  # This sensor sees every shard, wanted or not.
        status.shard.mend_receipts()
    receipt = project.home.receipt(CATALOG, CATALOG)
    return _one_run([inputs, str(receipt and receipt.time)]) if reason else skip("The catalog is current.")


def backfill_schedule(settings: Settings) -> dg.ScheduleDefinition:
    def evaluate(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        try:
            project = open_project()
            in_flight = _shards_in_flight(context.instance, project)
            launches = choose_launches(project, in_flight, project.settings.backfill_cap, retry_failed=True)
        except (PointWorldError, OSError) as error:
            yield dg.SkipReason(for_terminal(explain(error)))
            return
        context.log.info(launches.message)
        yield from (_shard_run(shard, shard.id) for shard in launches.shards)
        if not launches.shards:
            yield dg.SkipReason(launches.message)

    try:
        return dg.ScheduleDefinition(
            name="nightly_backfill",
            description="Launches wanted shards that are missing, stale or failed, with back-off and up to a cap.",
            cron_schedule=settings.backfill_cron,
            execution_timezone="UTC",
            job=shards_job,
            execution_fn=evaluate,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError:
        raise UsageError(f"BACKFILL_CRON cannot be {settings.backfill_cron!r}. Write five fields: 0 2 * * *") from None


def _shards_in_flight(instance: dg.DagsterInstance, project: Project) -> set[str]:
    """Also tidies up after killed runs, and adds the partitions that a launch needs."""
    fail_dead_runs(instance, project.home)
    project.home.sweep()
    if added := new_partitions(instance, project):
        instance.add_dynamic_partitions(str(SHARDS.name), added)
    return {run.tags.get(PARTITION_TAG, "") for run in unfinished_runs(instance)} & project.manifest.entries.keys()


def _shard_run(shard: Shard, run_key: str) -> dg.RunRequest:
    assets = [dg.AssetKey(asset) for asset in shard.assets_todo]
    return dg.RunRequest(run_key=run_key, partition_key=shard.id, asset_selection=assets)


def _was_run(context: dg.SensorEvaluationContext, run_key: str) -> bool:
    return bool(context.instance.get_run_records(dg.RunsFilter(tags={"dagster/run_key": run_key}), limit=1))


def _one_run(goal: object) -> dg.SensorResult:
    # A failed run uses up its key, so the key changes now and then.
    return dg.SensorResult([dg.RunRequest(run_key=digest_value([goal, time.time() // _RETRY_SECONDS]))])


def _is_under_way(instance: dg.DagsterInstance, job_name: str) -> bool:
    return any(run.job_name == job_name for run in unfinished_runs(instance))
