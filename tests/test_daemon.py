"""`ui` with its real daemon, and `dagster dev` in the checkout."""

import sys
from pathlib import Path

import pytest

from tests.services import served
from tests.world import ASSETS, COMMAND, EXPORTED, JITTERY, S0, S1, S2, SETTLED, tar_keys, wait_until

pytestmark = pytest.mark.slow


def catalog_rows(world):
    receipt = world.project().home.receipt("catalog", "catalog")
    return receipt and receipt.facts["rows"].get("clips")


def launched_by(ui, shard_id):
    runs = [run["tags"] for run in reversed(ui.runs()) if run["tags"].get("dagster/partition") == shard_id]
    return [tags.get("dagster/sensor_name") or tags.get("dagster/schedule_name") for tags in runs]


def test_arriving_parts_reach_the_catalog_unasked_and_the_schedule_picks_up_a_failure(world, bucket):
    part = world.part(S1).read_bytes()
    world.part(S1).write_bytes(part[:1000])
    bucket.fail("/Alpha/success/2023-06-01/Thu_Jun__1_09:00", 403)
    world.set(sensor_seconds=2, backfill_cron="* * * * *", backoff_seconds=0)
    with served() as ui:
        wait_until(lambda: world.project().pinned and world.states()[S2] == "blocked")
        assert (ui.partitions(), world.states()[S1], launched_by(ui, S1)) == ([S0, S1, S2], "missing", [])
        world.part(S1).write_bytes(part)
        wait_until(lambda: catalog_rows(world) == 11, 300)
        wait_until(lambda: world.states() == SETTLED)
        assert world.exported() == EXPORTED
        assert launched_by(ui, S0)[1:] == ["nightly_backfill"]
        assert len(launched_by(ui, S2)) == 1

        (world.home / "subsets").mkdir()
        (world.home / "subsets/picked.txt").write_text(JITTERY.uuid)
        wait_until((world.home / "subsets/picked/report.json").exists)
        assert tar_keys(world.home / "subsets/picked") == JITTERY.clip_ids


def test_backfills_from_the_ui_work_and_cannot_pass_the_gate(world, hub):
    world.set(sensor_seconds=2)
    with served() as ui:
        wait_until(ui.partitions)
        assert not hub.asked_for("/shard-")
        for assets in (ASSETS[:4], ASSETS[4:]):
            backfill = ui.backfill(assets, [S0, S1, S2])
            wait_until(lambda backfill=backfill: ui.backfill_ended(backfill), 300)
        assert (world.states(), world.exported()) == (SETTLED, EXPORTED)
        wait_until(lambda: catalog_rows(world) == 11)


def test_dagster_dev_in_the_checkout_shows_the_graph(world, hub):
    with served([sys.executable, "-m", "dagster", "dev"], cwd=Path(__file__).parents[1]) as ui:
        assert ui.assets() >= {"release", *ASSETS, "catalog"}


def test_ui_stops_on_sigterm_even_as_a_scripts_background_job(world, hub):
    with served(["sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND, "ui"]) as ui:
        ui.process.terminate()
        assert ui.process.wait(90) == 0
