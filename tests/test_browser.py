"""The UI in headless Chromium. Screenshots are left in the test's temporary folder."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.services import browser, served
from tests.world import JITTERY, PLAIN, S0, S1, S2, wait_until

pytestmark = pytest.mark.slow


def visible(page, text):
    return page.get_by_text(text).locator("visible=true").last


def test_materializing_partitions_and_finding_the_one_that_the_gate_blocked(world, hub):
    world.set(sensor_seconds=2)
    with served() as ui, browser() as page:
        wait_until(ui.partitions)

        for shard_id in (S0, S2):
            page.goto(f"{ui.url}/locations/pointworld_assets.definitions/jobs/shards")
            page.get_by_role("button", name="Materialize all").click()
            page.get_by_text("Select a partition or create one").click()
            visible(page, shard_id).click()
            page.get_by_text("Launch runs to materialize").click()
            page.get_by_role("button", name="Launch 1 run").click()
            expect(page.get_by_role("dialog")).to_have_count(0)
        wait_until(lambda: sorted(r["status"] for r in ui.runs() if r["jobName"] == "shards") == ["FAILURE", "SUCCESS"])
        assert world.states() == {S0: "done", S1: "missing", S2: "blocked"}

        page.goto(f"{ui.url}/assets/alignment?view=checks")
        page.get_by_role("tab", name="Execution history").wait_for()
        page.get_by_role("tab", name="Partitions").last.click()
        expect(page.get_by_text("Passed (1)")).to_be_visible()
        visible(page, S2).click()
        expect(page.get_by_text("Blocked: 1 of 4 clips misfit")).to_be_visible()
        page.screenshot(path="gate.png")

        for asset in ("clips", "training_shards"):
            wait_until(lambda asset=asset: ui.notes(asset, S2))
            page.goto(f"{ui.url}/assets/{asset}?view=partitions&partition={S2}")
            expect(page.get_by_text("Materialized (1)")).to_be_visible()
            expect(page.get_by_role("row", name="blocked").first).to_contain_text(f"{S2} is blocked by the gate")

        page.goto(f"{ui.url}/assets/clips?view=partitions&partition={S0}")
        page.get_by_role("row", name="sample rows").get_by_text("[Show Markdown]").click()
        dialog = page.get_by_role("dialog")
        expect(dialog).to_contain_text("<b>bold</b> ![x](")
        expect(dialog.locator("td b, td img, td a")).to_have_count(0)
        dialog.get_by_role("button", name="Close").click()
        page.get_by_role("row", name="contact sheet").get_by_text("[Show Markdown]").click()
        expect(dialog.locator("img[alt=picture]")).to_have_js_property("naturalWidth", 960)
        page.screenshot(path="contact-sheet.png", animations="disabled")

        [run] = [run for run in ui.runs() if run["tags"].get("dagster/partition") == S0]
        page.goto(f"{ui.url}/runs/{run['id']}")
        expect(page.get_by_text("RUN_SUCCESS")).to_be_visible()


@pytest.mark.dagster
def test_the_printed_link_a_blocked_run_a_withdrawn_partition_and_execute_all(world, hub):
    world.set(sensor_seconds=2)
    world.cli("run", "--all", status=1)
    with open("said.txt", "w") as said, served(stderr=said) as ui, browser() as page:
        page.goto(re.search(r"http://\S+", Path("said.txt").read_text())[0])
        # The table of all blocked shards, further down, repeats the sentence.
        expect(page.get_by_text(f"{S2} is blocked by the gate: 1 of 4 clips misfit").first).to_be_in_viewport()
        page.screenshot(path="catalog.png")
        wait_until(lambda: any(run["jobName"] == "checks_skipped" for run in ui.runs()))
        page.goto(ui.url + page.locator(f"a[href*='partition={S2}']").first.get_attribute("href"))
        expect(visible(page, "MISFIT_SHARE=0.25 lets the other clips through")).to_be_visible()
        page.screenshot(path="blocked.png")

        [run] = [run for run in ui.runs() if run["tags"].get("dagster/partition") == S2]
        page.goto(f"{ui.url}/runs/{run['id']}")
        expect(visible(page, "MISFIT_SHARE=0.25 lets the other clips through")).to_be_visible()
        page.screenshot(path="run.png")

        page.goto(f"{ui.url}/assets/alignment?view=checks")
        page.get_by_role("button", name="Execute all").click()
        wait_until(
            lambda: any(run["jobName"].startswith("__ASSET") and run["status"] == "SUCCESS" for run in ui.runs())
        )
        page.reload()
        expect(visible(page, f"Over the 3 shards that have a stored result: 1 did not pass ({S2})")).to_be_visible()
        page.screenshot(path="execute-all.png")

        world.trajectory(PLAIN).write_bytes(world.trajectory(JITTERY).read_bytes())
        ui.backfill(["alignment"], [S0])
        wait_until(lambda: ui.materialized("failed")["training_shards"] == {S0, S2})
        # A run of the sensor may turn it red before the mirror writes its note, and an open pane never updates.
        wait_until(lambda: "blocked" in (ui.notes("training_shards", S0)[0]["description"] or ""))
        page.goto(f"{ui.url}/assets/training_shards?view=partitions&partition={S0}")
        expect(page.get_by_text("Materialized (1)")).to_be_visible()
        expect(page.get_by_role("row", name="blocked").first).to_contain_text(f"{S0} is blocked by the gate")
        page.screenshot(path="withdrawn.png")


@pytest.mark.dagster
def test_a_home_where_a_subset_fetched_three_shards_of_ten_looks_sound(world, hub):
    specs = [replace(PLAIN, number=number) for number in range(10)]
    shutil.rmtree(world.raw), world.republish([[spec] for spec in specs]), world.set(sensor_seconds=2)
    Path("three.txt").write_text("\n".join(spec.uuid for spec in specs[:3]))
    world.cli("subset", "three.txt", "--out", world.home / "subsets/three")
    with served() as ui, browser() as page:
        wait_until(lambda: len(ui.materialized()["clips"]) == 3 and ui.materialized()["subsets"])
        wait_until(lambda: ui.notes("training_shards", S2) and not ui.materialized()["training_shards"])
        page.goto(f"{ui.url}/assets/training_shards?view=partitions&partition={S2}")
        expect(page.get_by_role("row", name="evicted").first).to_contain_text(f"{S2} is evicted")
        expect(page.get_by_text("Missing (10)")).to_be_visible(), page.screenshot(path="evicted.png")
        wait_until(lambda: ui.notes("catalog"))
        page.goto(f"{ui.url}/assets/catalog?view=events")
        (
            expect(page.get_by_role("row", name="evicted, so kept")).to_contain_text("0-2"),
            page.screenshot(path="catalog.png"),
        )
        page.goto(f"{ui.url}/assets/alignment?view=lineage&lineageScope=neighbors")
        expect(page.get_by_text("30% filled").first).to_be_visible()
        page.screenshot(path="graph.png")
        assert not any(ui.materialized("failed").values())
        assert not [run for run in ui.runs() if run["status"] == "FAILURE"]
