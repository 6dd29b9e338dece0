"""`ui` with its real daemon, and `dagster dev` in the checkout."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, ScheduleInstigatorData

from pointworld_assets.defined import Definition
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.workspace.home import Home
from tests.services import served
from tests.test_automation import settle
from tests.test_mirror import measure
from tests.world import ASSETS, COMMAND, EXPORTED, JITTERY, PLAIN, S0, S1, S2, SETTLED, tar_keys, wait_until

pytestmark = pytest.mark.slow


def catalog_rows(world):
    receipt = world.project().home.receipt("catalog", "catalog")
    return receipt and receipt.facts["rows"].get("clips")


def launched_by(ui, shard_id):
    runs = [run["tags"] for run in reversed(ui.runs()) if run["tags"].get("dagster/partition") == shard_id]
    return [tags.get("dagster/sensor_name") or tags.get("dagster/schedule_name") for tags in runs]


def miss_a_night():
    """The daemon makes up for a missed tick as it starts, so no test waits for the clock."""
    location = RegisteredCodeLocationOrigin("pointworld_assets.definitions")
    origin = RemoteRepositoryOrigin(location, "__repository__").get_instigator_origin("nightly_backfill")
    since = ScheduleInstigatorData("0 2 * * *", start_timestamp=time.time() - 25 * 3600)
    with open_instance(Home.open()) as instance:
        instance.add_instigator_state(InstigatorState(origin, InstigatorType.SCHEDULE, InstigatorStatus.RUNNING, since))


def test_arriving_parts_reach_the_catalog_unasked_and_the_schedule_picks_up_a_failure(world, bucket):
    part = world.part(S1).read_bytes()
    world.part(S1).write_bytes(part[:1000])
    bucket.fail("/Alpha/success/2023-06-01/Thu_Jun__1_09:00", 403)
    world.set(sensor_seconds=2, backoff_seconds=0)
    assert "failed" in world.cli("run", "0", status=1).stderr
    miss_a_night()
    with served() as ui:
        wait_until(lambda: world.states()[S2] == "blocked")
        assert (ui.partitions(), world.states()[S1], launched_by(ui, S1)) == ([S0, S1, S2], "missing", [])
        world.part(S1).write_bytes(part)
        wait_until(lambda: catalog_rows(world) == 11)
        wait_until(lambda: world.states() == SETTLED)
        assert world.exported() == EXPORTED
        assert (launched_by(ui, S0), launched_by(ui, S1)) == (["nightly_backfill"], ["shard_sensor"])
        assert len(launched_by(ui, S2)) == 1

        (world.home / "subsets/picked.txt").write_text(JITTERY.uuid)
        wait_until((world.home / "subsets/picked/report.json").exists)
        assert tar_keys(world.home / "subsets/picked") == JITTERY.clip_ids


@pytest.mark.long
def test_backfills_from_the_ui_work_and_cannot_pass_the_gate(world, hub):
    world.set(sensor_seconds=2)
    with served() as ui:
        wait_until(ui.partitions)
        assert not hub.asked_for("/shard-")
        for assets in (ASSETS[:4], ASSETS[4:]):
            backfill = ui.backfill(assets, [S0, S1, S2])
            wait_until(lambda backfill=backfill: ui.backfill_ended(backfill))
        assert (world.states(), world.exported()) == (SETTLED, EXPORTED)
        wait_until(lambda: catalog_rows(world) == 11)


def test_dagster_dev_in_the_checkout_shows_the_graph(world, hub):
    with served([sys.executable, "-m", "dagster", "dev"], cwd=Path(__file__).parents[1]) as ui:
        assert ui.assets() >= {"release", *ASSETS, "catalog"}


def test_ui_stops_on_sigterm_even_as_a_scripts_background_job(world, hub):
    with served(["sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND, "ui"]) as ui:
        ui.process.terminate()
        assert ui.process.wait(600) == 0


@pytest.mark.long
def test_after_any_change_from_the_ui_or_a_command_every_partition_agrees_with_status(world, hub, tmp_path):
    world.set(sensor_seconds=1), measure(world, 1, 0)
    good = {spec: world.trajectory(spec).read_bytes() for spec in (PLAIN, JITTERY)}
    other_history = ["--history", tmp_path / "elsewhere"]

    def command(*arguments):
        assert subprocess.run([*COMMAND, *map(str, arguments)]).returncode in (0, 1)

    def from_the_ui(assets, *shard_ids):
        backfill = ui.backfill(assets, list(shard_ids))
        wait_until(lambda: ui.backfill_ended(backfill))

    def swap_a_trajectory():
        world.trajectory(PLAIN).write_bytes(good[JITTERY])
        from_the_ui(["alignment"], S0)
        assert world.states()[S0] == "blocked"

    def put_it_back():
        world.trajectory(PLAIN).write_bytes(good[PLAIN])
        command("run", "0", *other_history)

    def lose_a_tar():
        for tar in world.home.glob(f"wds/train/{S1}*"):
            tar.unlink()

    def fetch_a_subset():
        command("evict", "1")
        settle(world.home / "subsets/fetching.txt", JITTERY.uuid)
        wait_until((world.home / "subsets/fetching/report.json").exists)

    def raise_the_version(version, score):
        measure(world, version, score)
        wait_until(lambda: world.json("status", "--json")["shards"][0]["assets"]["scored"] != "stale")

    def lose_the_trajectories_for_a_while():
        world.raw.rename(away := world.raw.with_name("away"))
        wait_until(lambda: world.states()[S0] == "failed"), wait_until(agrees)
        away.rename(world.raw)

    def terminate_a_rebuild():
        def started():
            return [run for run in ui.runs() if (run["jobName"], run["status"]) == ("build_subsets", "STARTED")]

        def terminated():
            for run in started():
                ui.terminate(run)
            return any(run["status"] == "CANCELED" for run in ui.runs())

        wait_until(lambda: not started())  # The subset turns green a moment before its first run ends.
        definition = Definition(world.project(), "subsets", world.home / "subsets/low.sql")
        with world.project().home.lock(definition._attempt_name):  # It holds the run up.
            settle(definition.path, "score < 1.5")
            wait_until(terminated)
        wait_until(lambda: not Definition(world.project(), "subsets", definition.path).edited)

    def agrees():
        status, green, red = world.json("status", "--json"), ui.materialized(), ui.materialized("failed")
        states = [(asset, s["shard_id"], state) for s in status["shards"] for asset, state in s["assets"].items()]
        for shard in status["shards"]:
            assert shard["state"] != "done" or set(shard["assets"].values()) == {"current"}
        states += [(folder["kind"], folder["name"], folder["state"]) for folder in status["folders"]]
        return all(
            (key in green[asset]) == (state == "current")
            and (state == "missing" or (key in red[asset]) == (state in ("blocked", "failed", "lost")))
            for asset, key, state in states
        )

    changes = [
        lambda: (swap_a_trajectory(), wait_until(agrees), put_it_back()),
        lose_a_tar,
        lambda: command("run", "1", "--max-stride", "1"),
        lambda: command("run", "1", *other_history),
        lambda: from_the_ui(ASSETS, S2),
        fetch_a_subset,
        lose_the_trajectories_for_a_while,
        lambda: (raise_the_version(2, 5), wait_until(lambda: "low" in ui.materialized("failed")["subsets"])),
        lambda: raise_the_version(3, "1 / 0"),
    ]
    with served() as ui:
        wait_until(ui.partitions)
        command("run", "0-1", *other_history), settle(world.home / "subsets/low.sql", "score < 1")
        wait_until(lambda: "low" in ui.materialized()["subsets"])
        for change in (terminate_a_rebuild, *random.Random(4).sample(changes, len(changes)), put_it_back):
            change()
            wait_until(agrees)
        assert S0 in ui.materialized()["training_shards"]


def test_terminate_in_the_ui_ends_a_download_from_a_silent_server(world, hub):
    world.set(sensor_seconds=2, timeout_seconds=100_000)
    hub.cdn.fail(f"{S0}/package", "stall")
    with served() as ui:
        wait_until(ui.partitions)
        ui.backfill(ASSETS, [S0])
        wait_until(lambda: hub.asked_for(f"{S0}/package"))
        [run] = [run for run in ui.runs() if run["status"] == "STARTED" and run["tags"].get("dagster/partition") == S0]
        ui.terminate(run)
        wait_until(lambda: [r["status"] for r in ui.runs() if r["id"] == run["id"]] == ["CANCELED"])
        assert world.json("status", "--json")["shards"][0]["detail"] == "shard: it was interrupted"
