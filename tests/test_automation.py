"""Sensor and schedule ticks, on a real instance."""

import os
import threading
import time

import dagster as dg
import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import (
    InstigatorState,
    InstigatorStatus,
    ScheduleInstigatorData,
    TickData,
    TickStatus,
)

from pointworld_assets import PointWorldError, build_definitions
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.release import pin_release
from pointworld_assets.workspace.home import Home
from tests.world import ASSETS, HOSTILE, JITTERY, PLAIN, S0, S1, S2, tar_keys


class Daemon:
    """Evaluates one tick at a time, and runs what it asks for when told to."""

    def __init__(self):
        self.definitions = build_definitions()
        self.instance = open_instance(Home.open())
        self.cursors = {}

    def tick(self, name):
        if name == "nightly_backfill":
            context = dg.build_schedule_context(
                instance_ref=self.instance.get_ref(), repository_def=self.definitions.get_repository_def()
            )
            with context:
                self.last = self.definitions.resolve_schedule_def(name).evaluate_tick(context)
        else:
            context = dg.build_sensor_context(
                instance_ref=self.instance.get_ref(), cursor=self.cursors.get(name), definitions=self.definitions
            )
            with context:
                self.last = self.definitions.resolve_sensor_def(name).evaluate_tick(context)
            self.cursors[name] = self.last.cursor
            for request in self.last.dynamic_partitions_requests or ():
                self.instance.add_dynamic_partitions(request.partitions_def_name, request.partition_keys)
        return [request.partition_key for request in self.last.run_requests]

    def launch(self, job, succeeds=True):
        for request in self.last.run_requests:
            result = self.definitions.resolve_job_def(job).execute_in_process(
                instance=self.instance,
                partition_key=request.partition_key,
                asset_selection=request.asset_selection,
                raise_on_error=succeeds,
                tags=request.tags,
            )
            assert result.success == succeeds

    def begin_tick(self, name, kind, age=0):
        """Record a tick as started, as Dagster's daemon does before it evaluates one."""
        origin = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("here"), "repository").get_instigator_origin(name)
        cron = ScheduleInstigatorData("0 2 * * *") if kind == InstigatorType.SCHEDULE else None
        state = InstigatorState(origin, kind, InstigatorStatus.RUNNING, cron)
        if not self.instance.get_instigator_state(state.instigator_origin_id, state.selector_id):
            self.instance.add_instigator_state(state)
        started = TickData(
            state.instigator_origin_id, name, kind, TickStatus.STARTED, time.time() - age, selector_id=state.selector_id
        )
        return self.instance.create_tick(started)

    def queue(self, shard_id, **options):
        job = self.definitions.resolve_job_def("shards")
        self.instance.create_run_for_job(
            job, **options | {"tags": {"dagster/partition": shard_id, **options.get("tags", {})}}
        )


def settle(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - 60,) * 2)


def take_steps(world, shard_id):
    """As a run from the UI does, which leaves the catalog to its sensor."""
    pin_release(world.project())
    for asset in ASSETS:
        materialize(world.project(), asset, shard_id)


def fail(world):
    with pytest.raises(PointWorldError):
        take_steps(world, S0)


def test_everything_is_on_by_default():
    definitions = build_definitions()
    assert {definition.default_status.value for definition in (*definitions.sensors, *definitions.schedules)} == {
        "RUNNING"
    }


def test_the_release_is_bootstrapped_and_a_changed_manifest_is_noticed(world):
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == []
    assert daemon.tick("release_sensor") == [None]
    daemon.launch("pin_release")
    assert daemon.instance.get_dynamic_partitions("shards") == [S0, S1, S2]
    assert daemon.tick("release_sensor") == []
    world.build().revise_first_shard()
    assert daemon.tick("release_sensor") == [None]
    daemon.launch("pin_release")
    assert daemon.tick("shard_sensor") == [S0]


def test_the_hub_downloads_nothing_until_a_plan_is_saved_and_a_new_commit_is_noticed(world, hub):
    daemon = Daemon()
    daemon.tick("release_sensor"), daemon.launch("pin_release")
    assert daemon.tick("shard_sensor") == daemon.tick("nightly_backfill") == []
    assert "plan --save" in daemon.last.skip_message
    world.cli("plan", "0-1", "--save"), world.cli("plan", "0", "--forget")
    assert daemon.tick("shard_sensor") == [S1]
    assert not hub.asked_for("/shard-")

    world.build(S1)
    hub.commit, asked = "b" * 40, len(hub.requests)
    assert (daemon.tick("release_sensor"), len(hub.requests)) == ([], asked)
    daemon.cursors.clear()
    assert daemon.tick("release_sensor") == [None]
    daemon.launch("pin_release")
    assert (world.project().release.revision, world.states()[S1]) == (hub.commit, "done")


def test_a_part_that_is_absent_short_or_still_changing_waits(world):
    world.cli("plan")
    world.part(S0).unlink()
    os.truncate(world.part(S1), 10), os.utime(world.part(S1), (0, 0))
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == [S2]
    os.utime(world.part(S2), (time.time() + 1.5,) * 2)
    assert daemon.tick("shard_sensor") == []
    assert "3 waiting for their parts" in daemon.last.skip_message


def test_only_stale_assets_are_launched_and_a_blocked_shard_waits_for_a_change(built):
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == daemon.tick("nightly_backfill") == []
    built.set(allow_unverified=True)
    assert daemon.tick("shard_sensor") == [S1]
    assert [key.path[0] for key in daemon.last.run_requests[0].asset_selection] == ["clips", "training_shards"]
    built.set(misfit_share=0.3)
    assert S2 in daemon.tick("nightly_backfill")


def test_the_schedule_has_a_cap_and_leaves_out_shards_in_flight(world):
    world.cli("plan")
    world.set(backfill_cap=1, backfill_cron="30 4 * * *")
    daemon = Daemon()
    assert daemon.definitions.resolve_schedule_def("nightly_backfill").cron_schedule == "30 4 * * *"
    assert daemon.tick("nightly_backfill") == [S0]
    daemon.queue(S0)
    assert daemon.tick("nightly_backfill") == [S1]


def test_a_cancelled_run_is_not_launched_again_by_the_sensor_but_by_the_schedule(world):
    world.cli("plan")
    daemon = Daemon()
    daemon.tick("shard_sensor")
    daemon.queue(S0, status=dg.DagsterRunStatus.CANCELED, tags={"dagster/run_key": daemon.last.run_requests[0].run_key})
    assert (daemon.tick("shard_sensor"), daemon.tick("nightly_backfill")) == ([S1, S2], [S0, S1, S2])


def test_the_sensor_and_the_schedule_take_turns_so_that_no_shard_is_launched_twice(world):
    world.cli("plan")
    daemon = Daemon()
    daemon.begin_tick("nightly_backfill", InstigatorType.SCHEDULE, age=3600)  # Left by a killed daemon.
    assert daemon.tick("shard_sensor") == [S0, S1, S2]
    daemon.begin_tick("nightly_backfill", InstigatorType.SCHEDULE)
    assert daemon.tick("shard_sensor") == []

    sensors_tick = daemon.begin_tick("shard_sensor", InstigatorType.SENSOR)

    def end_sensors_tick():
        daemon.queue(S0)
        daemon.instance.update_tick(sensors_tick.with_status(TickStatus.SUCCESS))

    threading.Timer(1, end_sensors_tick).start()
    assert daemon.tick("nightly_backfill") == [S1, S2]


def test_failures_back_off_up_to_a_limit_and_count_anew_after_a_change(world, hub):
    world.cli("plan", "0", "--save")
    hub.fail(f"{S0}/package", 404, 404)
    fail(world)
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == daemon.tick("nightly_backfill") == []
    assert "backing off" in daemon.last.skip_message
    world.set(backoff_seconds=0, max_attempts=2)
    assert daemon.tick("nightly_backfill") == [S0]
    fail(world)
    assert daemon.tick("nightly_backfill") == []
    assert "failed too often" in daemon.last.skip_message
    world.revise_first_shard()
    hub.commit = "b" * 40
    world.cli("plan")
    assert daemon.tick("shard_sensor") == [S0]


def test_launches_stay_within_the_disk_budget_counting_runs_in_flight(world):
    world.cli("plan")
    world.set(disk_budget=2 * world.project().manifest.shards[0].raw_member_bytes + 100_000)
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == [S0]
    daemon.queue(S0)
    assert daemon.tick("shard_sensor") == []
    assert "waits for disk" in daemon.last.skip_message


def test_the_catalog_refreshes_when_something_changed_also_after_a_failure(world):
    take_steps(world, S1)
    daemon = Daemon()
    assert daemon.tick("catalog_sensor") == [None]
    daemon.launch("refresh_catalog")
    assert daemon.tick("catalog_sensor") == []
    world.part(S0).unlink(), fail(world)
    assert daemon.tick("catalog_sensor") == [None]
    daemon.launch("refresh_catalog")
    facts = roll_up(world.project()).receipt.facts
    assert (facts["rows"]["clips"], facts["failed"][0][0]) == (5, S0)
    assert facts["coverage"]["Alpha"] == {"fits": 1, "jitter": 2}


def test_files_in_the_home_become_subsets_and_mixtures_and_follow_the_gate(built):
    settle(built.home / "subsets/picked.csv", f"clip_id\n{PLAIN.clip_ids[0]}\n{JITTERY.clip_ids[0]}\n")
    settle(built.home / "subsets/failures.sql", "NOT success;\n")
    settle(built.home / "subsets/~$picked.csv", "an editor's lock file")
    settle(built.home / "mixtures/all.yaml", "sources: [{where: 'true'}]")
    daemon = Daemon()

    def follow():
        launched = []
        for kind in ("subsets", "mixtures"):
            launched += daemon.tick(f"{kind}_sensor")
            daemon.launch(f"build_{kind}")
        return launched

    assert (follow(), follow()) == (["failures", "picked", "all"], [])
    assert tar_keys(built.home / "subsets/failures") == HOSTILE.clip_ids
    (built.home / "subsets/failures.sql").unlink()

    built.spoil_trajectory(PLAIN)
    built.build()
    assert tar_keys(built.home / "subsets/picked") == JITTERY.clip_ids[:1]
    assert tar_keys(built.home / "subsets/failures") == tar_keys(built.home / "mixtures/all") == []
    roll_up(built.project())
    assert follow() == ["picked", "all"]
    assert tar_keys(built.home / "mixtures/all") == JITTERY.clip_ids

    next((built.home / "mixtures/all/train").iterdir()).write_bytes(b"")
    built.cli("verify", status=1), built.cli("run", "1"), built.cli("verify")
    assert tar_keys(built.home / "mixtures/all") == JITTERY.clip_ids


def test_a_subset_of_shards_never_run_follows_the_settings_and_its_trajectories(world):
    world.cli("plan")
    settle(world.home / "subsets/picked.txt", PLAIN.uuid)
    daemon, found = Daemon(), []
    for change in (lambda: None, lambda: world.set(split="episode:0"), lambda: world.spoil_trajectory(PLAIN)):
        change()
        assert daemon.tick("subsets_sensor") == ["picked"]
        daemon.launch("build_subsets", succeeds=len(found) < 2)  # At last it finds no clip.
        found.append(len(tar_keys(world.home / "subsets/picked", "train")))
    assert found == [0, 4, 0]
