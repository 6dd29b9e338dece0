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
from pointworld_assets.engine.history import folder_versions
from pointworld_assets.engine.status import survey
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.workspace.home import Home
from tests.services import served
from tests.shown import measure
from tests.test_automation import settle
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
    on_disk = set()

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
        with definition.store.lock("claim"):  # It holds the run up.
            settle(definition.path, "score < 1.5")
            wait_until(terminated)
        wait_until(lambda: not Definition(world.project(), "subsets", definition.path).edited)

    def write_by_hand():
        Path("mix.yaml").write_text("sources: [{shards: 'mine/*/*.tar'}]")
        world.cli("subset", "--where", "score < 1", "--out", "mine"), world.cli("mix", "mix.yaml", "-o", "mixed")
        wait_until(lambda: str(tmp_path / "mixed") in ui.materialized()["mixtures"])

    def outdate_every_folder():
        raise_the_version(2, 5)
        wait_until(lambda: "low" in ui.materialized("failed")["subsets"])
        assert {one["state"] for one in world.json("status", "--json")["folders"] if "/" in one["name"]} == {"stale"}

    def agrees():
        status, green, red = world.json("status", "--json"), ui.materialized(), ui.materialized("failed")
        states = [(asset, s["shard_id"], state) for s in status["shards"] for asset, state in s["assets"].items()]
        for shard in status["shards"]:
            assert shard["state"] != "done" or set(shard["assets"].values()) == {"current"}
        for shard in (one.shard for one in survey(world.project())):
            on_disk.update((asset, shard.id, receipt.version) for asset, receipt in shard.receipts.items())
        states += [(folder["kind"], folder["name"], folder["state"]) for folder in status["folders"]]
        events = {asset: ui.events(asset) for asset in {asset for asset, _, _ in states}}

        def is_shown(asset, key, state):
            own = [event for event in events[asset] if event["partition"] == key]
            was_made = any(event["is_made"] for event in own)
            is_red = state in ("failed", "lost") or (state == "blocked" and (was_made or asset == "alignment"))
            if (key in green[asset], key in red[asset]) != (state == "current", is_red):
                return False
            # Whatever is not current has a note for its last event, and never a materialization.
            is_noted = own and not own[0]["is_made"] and own[0]["texts"]["state"].startswith(state)
            return state == "current" or not (was_made or is_red) or is_noted

        return all(is_shown(*one) for one in states)

    def assert_no_event_is_invented():
        ids = {version.id for version in folder_versions(world.project().home)}
        for asset in (*ASSETS, "scored", "subsets", "mixtures"):
            made = [event for event in ui.events(asset) if event["is_made"]]
            assert made
            for event in made:
                version = event["tags"]["dagster/data_version"]
                assert (asset, event["partition"], version) in on_disk or event["texts"]["id"] in ids
        assert not any(event["is_made"] for asset in ASSETS[3:] for event in ui.events(asset, S2))
        assert {
            run["jobName"] for run in ui.runs() if run["tags"].get("dagster/sensor_name") == "mirror_sensor"
        } == set()

    changes = [
        lambda: (swap_a_trajectory(), wait_until(agrees), put_it_back()),
        lose_a_tar,
        lambda: command("run", "1", "--max-stride", "1"),
        lambda: command("run", "1", *other_history),
        lambda: from_the_ui(ASSETS, S2),
        fetch_a_subset,
        lose_the_trajectories_for_a_while,
        outdate_every_folder,
        lambda: raise_the_version(3, "1 / 0"),
    ]
    with served() as ui:
        wait_until(ui.partitions)
        command("run", "0-1", *other_history), settle(world.home / "subsets/low.sql", "score < 1")
        wait_until(lambda: "low" in ui.materialized()["subsets"])
        for change in (
            write_by_hand,
            terminate_a_rebuild,
            *random.Random(4).sample(changes, len(changes)),
            put_it_back,
        ):
            change()
            wait_until(agrees)
        assert S0 in ui.materialized()["training_shards"]
        assert_no_event_is_invented()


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
