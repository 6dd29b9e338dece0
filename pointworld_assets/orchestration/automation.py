"""The sensors and the nightly schedule for shards.

The shard sensor and the schedule take turns: a tick's runs exist only at its end, so both could pick one shard.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from pointworld_assets.engine.evicting import finish_evictions
from pointworld_assets.engine.failures import forget_passed_failures
from pointworld_assets.engine.launching import Launches, choose_launches, launch_key
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.orchestration.instance import PARTITION_TAG, fail_dead_runs, unfinished_runs
from pointworld_assets.orchestration.mount import FROM_DISK_TAG, SHARDS, Mount
from pointworld_assets.problems import note_problems, noting_problems
from pointworld_assets.steps.catalog import CATALOG, catalog_goal
from pointworld_assets.steps.release import release_goal
from pointworld_assets.transfer.sources import abilities_of
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import for_terminal

Tick = Callable[[dg.SensorEvaluationContext, Project], dg.SensorResult]

_HUB_TICKS = 6
"""The Hub limits requests, so it is asked on one tick in this many."""
RETRY_SECONDS = 300
_QUEUED_PER_DOWNLOAD = 3
_NIGHT_TAG = "pointworld/night"
_SCHEDULE = "nightly_backfill"
_LONGEST_TICK_SECONDS = 120
"""A killed daemon leaves its tick marked as started."""
_LONGEST_WAIT_SECONDS = 20
_POLL_SECONDS = 0.1


def sensor(mount: Mount, tick: Tick, job: Any, needs_release: bool = True) -> dg.SensorDefinition:
    """A user's error is its reason to skip, and shows in `status` and on the catalog's page."""

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        try:
            with noting_problems(Home(mount.settings), tick.__name__):
                project = mount.open()
                if needs_release and not project.pinned:
                    return skip("There is no release yet.")
                return tick(context, project)
        except (PointWorldError, OSError) as error:
            return skip(explain(error))

    return sensor_of(mount, tick.__name__, tick.__doc__, evaluate, job)


def sensor_of(mount: Mount, name: str, description: str | None, evaluate: Any, job: Any = None) -> dg.SensorDefinition:
    return dg.SensorDefinition(
        name=mount.name(name),
        description=description,
        evaluation_fn=evaluate,
        job=job,
        minimum_interval_seconds=mount.settings.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )


def skip(reason: str) -> dg.SensorResult:
    return dg.SensorResult(skip_reason=for_terminal(reason))


@dataclass
class Automation:
    mount: Mount

    def release_sensor(self, context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        """Notices a new revision or a changed manifest, and adds partitions. On a fresh home it fetches the release."""
        if new := self.mount.new_partitions(context.instance, SHARDS, project.entries):
            return dg.SensorResult(dynamic_partitions_requests=new)
        if self._is_under_way(context.instance, project, "pin_release"):
            return skip("The release is being fetched.")
        if abilities_of(project.settings.source).rate_limited:
            if time.time() - float(context.cursor or 0) < _HUB_TICKS * project.settings.sensor_seconds:
                return skip("The Hub was asked a moment ago.")
            context.update_cursor(str(time.time()))
        try:
            with noting_problems(project.home, "source"):  # It must outlast the ticks on which the Hub is not asked.
                inputs, reason = release_goal(project)
        except (PointWorldError, OSError) as error:
            return skip(explain(error))
        if not reason:
            return skip(f"Revision {inputs['revision']} is pinned.")
        return _one_run([inputs, reason, str(project.pinned and project.pinned.receipt.time)])

    def shard_sensor(self, context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        """Runs each wanted shard that is missing or stale, and for other shards the work that needs no download."""
        if is_ticking(context.instance, self.mount.name(_SCHEDULE)):
            return skip("The backfill schedule is launching shards.")
        in_flight = self._shards_in_flight(context.instance, project)
        room = _QUEUED_PER_DOWNLOAD * project.settings.downloads - len(in_flight)
        launches = choose_launches(
            project, in_flight, room, retry_failed=False, spent=lambda key: _was_run(context, self.mount.name(key))
        )
        # While shards are under way, room may yet come free.
        is_stuck = launches.over_budget and not (launches.shards or in_flight)
        note_problems(project.home, "budget", [launches.over_budget] if is_stuck else [])
        if not launches.shards:
            return skip(launches.message)
        context.log.info(launches.message)
        return dg.SensorResult(
            [self._shard_run(launches, shard, launch_key(shard)) for shard in launches.shards],
            dynamic_partitions_requests=self.mount.new_partitions(context.instance, SHARDS, project.entries),
        )

    def catalog_sensor(self, context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        """Refreshes the catalog over whatever is done, also when other shards fail."""
        if self._is_under_way(context.instance, project, "refresh_catalog"):
            return skip("The catalog is being refreshed.")
        states = survey(project)
        inputs, reason = catalog_goal(project, states)
        for status in states:  # This sensor sees every shard, wanted or not.
            status.shard.mend_receipts()
            forget_passed_failures(status.shard)
        receipt = project.home.receipt(CATALOG, CATALOG)
        return _one_run([inputs, str(receipt and receipt.time)]) if reason else skip("The catalog is current.")

    def backfill_schedule(self, job: Any) -> dg.ScheduleDefinition:
        def evaluate(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
            wait_for_tick(context.instance, self.mount.name(self.shard_sensor.__name__))
            try:
                project = self.mount.open()
                in_flight = self._shards_in_flight(context.instance, project)
                launches = choose_launches(project, in_flight, project.settings.backfill_cap, retry_failed=True)
                self.mount.add_partitions(context.instance, SHARDS, project.entries)  # A schedule cannot return them.
            except (PointWorldError, OSError) as error:
                yield dg.SkipReason(for_terminal(explain(error)))
                return
            # A schedule cannot start a backfill. With this tag, the Runs page lists and cancels a night's runs as one.
            night = f"{datetime.now(UTC):%Y-%m-%d %H:%M}"
            context.log.info(f"{launches.message} Their runs have the tag {_NIGHT_TAG}={night}.")
            yield from (self._shard_run(launches, shard, shard.id, {_NIGHT_TAG: night}) for shard in launches.shards)
            if not launches.shards:
                yield dg.SkipReason(launches.message)

        cron = self.mount.settings.backfill_cron
        try:
            return dg.ScheduleDefinition(
                name=self.mount.name(_SCHEDULE),
                description="Launches wanted shards that are missing, stale or failed, with back-off and up to a cap.",
                cron_schedule=cron,
                execution_timezone="UTC",
                job=job,
                execution_fn=evaluate,
                default_status=dg.DefaultScheduleStatus.RUNNING,
            )
        except dg.DagsterInvalidDefinitionError:
            raise UsageError(f"BACKFILL_CRON cannot be {cron!r}. Write five fields: 0 2 * * *") from None

    def _shards_in_flight(self, instance: dg.DagsterInstance, project: Project) -> set[str]:
        """Also tidies up after killed runs."""
        fail_dead_runs(instance, project.home)
        project.home.sweep()
        finish_evictions(project)
        runs = unfinished_runs(instance, project.home)
        return {run.tags.get(PARTITION_TAG, "") for run in runs} & project.manifest.entries.keys()

    def _shard_run(
        self, launches: Launches, shard: Shard, run_key: str, tags: dict[str, str] | None = None
    ) -> dg.RunRequest:
        steps = list(shard.todo)
        if shard.id in launches.from_disk:
            steps, tags = shard.todo_without_download, {**(tags or {}), FROM_DISK_TAG: "true"}
        assets = list(dict.fromkeys(self.mount.key(shard.project.steps.asset_of(step)) for step in steps))
        return dg.RunRequest(
            run_key=self.mount.name(run_key), partition_key=shard.id, asset_selection=assets, tags=tags
        )

    def _is_under_way(self, instance: dg.DagsterInstance, project: Project, job: str) -> bool:
        return any(run.job_name == self.mount.name(job) for run in unfinished_runs(instance, project.home))


def _was_run(context: dg.SensorEvaluationContext, run_key: str) -> bool:
    return bool(context.instance.get_run_records(dg.RunsFilter(tags={"dagster/run_key": run_key}), limit=1))


def _one_run(goal: object) -> dg.SensorResult:
    # A failed run uses up its key, so the key changes now and then.
    return dg.SensorResult([dg.RunRequest(run_key=digest_value([goal, time.time() // RETRY_SECONDS]))])


def is_ticking(instance: dg.DagsterInstance, name: str) -> bool:
    return any(
        tick.status.value == "STARTED" and time.time() - tick.timestamp < _LONGEST_TICK_SECONDS
        for state in instance.all_instigator_state()
        if state.instigator_name == name
        for tick in instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=1)
    )


def wait_for_tick(instance: dg.DagsterInstance, name: str) -> None:
    """Giving up is safe: a second run of a shard waits for its lock, and finds the work done."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while is_ticking(instance, name) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
