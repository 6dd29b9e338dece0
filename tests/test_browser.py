"""The UI in headless Chromium. Screenshots are left in the test's temporary folder."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.services import browser, served
from tests.world import JITTERY, PLAIN, S0, S1, S2, tar_keys, wait_until

pytestmark = pytest.mark.slow
ENDED = ("SUCCESS", "FAILURE")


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
            wait_until(lambda asset=asset: not ui.materialized("failed")[asset])
            page.goto(f"{ui.url}/assets/{asset}?view=partitions&partition={S2}")
            expect(page.get_by_text("Materialized (1)")).to_be_visible()
            expect(page.get_by_text("Missing (2)")).to_be_visible()
            assert not ui.events(asset, S2)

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
        wait_until(lambda: ui.note("alignment", S2))
        assert {run["jobName"] for run in ui.runs()} == {"pin_release", "shards", "refresh_catalog"}
        page.goto(ui.url + page.locator(f"a[href*='={S2}']").first.get_attribute("href"))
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
        wait_until(lambda: ui.materialized("failed")["training_shards"] == {S0})
        # A run of the sensor may turn it red before the mirror writes its note, and an open pane never updates.
        wait_until(lambda: ui.note("training_shards", S0).startswith("blocked"))
        page.goto(f"{ui.url}/assets/training_shards?view=partitions&partition={S0}")
        expect(page.get_by_text("Materialized (1)")).to_be_visible()
        expect(page.get_by_role("row", name="state").first).to_contain_text(f"{S0} is blocked by the gate")
        page.screenshot(path="withdrawn.png")


@pytest.mark.dagster
def test_a_home_where_a_subset_fetched_three_shards_of_ten_looks_sound(world, hub):
    specs = [replace(PLAIN, number=number) for number in range(10)]
    shutil.rmtree(world.raw), world.republish([[spec] for spec in specs]), world.set(sensor_seconds=2)
    Path("three.txt").write_text("\n".join(spec.uuid for spec in specs[:3]))
    world.cli("subset", "three.txt", "--out", world.home / "subsets/three")
    with served() as ui, browser() as page:
        wait_until(lambda: len(ui.materialized()["clips"]) == 3 and ui.materialized()["subsets"])
        page.goto(f"{ui.url}/assets/training_shards?view=partitions&partition={S2}")
        expect(page.get_by_text("Missing (10)")).to_be_visible(), page.screenshot(path="evicted.png")
        wait_until(lambda: ui.events("catalog"))
        page.goto(f"{ui.url}/assets/catalog?view=events")
        (
            expect(page.get_by_role("row", name="evicted, so kept")).to_contain_text(f"{S0} to {S2}"),
            page.screenshot(path="catalog.png"),
        )
        page.goto(f"{ui.url}/assets/alignment?view=lineage&lineageScope=neighbors")
        expect(page.get_by_text("30% filled").first).to_be_visible()
        page.screenshot(path="graph.png")
        assert not any(ui.materialized("failed").values())
        assert not [run for run in ui.runs() if run["status"] == "FAILURE"]


def test_a_subset_is_priced_and_made_from_the_launchpad(built):
    def launch(dry_run):
        page.locator(".CodeMirror").first.click(), page.keyboard.press("Control+a")
        config = f"{{dry_run: {dry_run}, recipe: {{where: lab = 'Alpha', limit: 3, test: none}}}}"
        page.keyboard.insert_text(f"ops: {{subsets: {{config: {config}}}}}")
        expect(page.locator(".CodeMirror").first).to_contain_text(f"dry_run: {dry_run}")
        earlier = {run["id"] for run in launched()}
        page.get_by_role("dialog").get_by_role("button", name="Materialize").click()
        [run] = wait_until(lambda: [r for r in launched() if r["id"] not in earlier and r["status"] in ENDED])
        assert run["status"] == "SUCCESS"
        return run

    def launched():
        return [run for run in ui.runs() if run["tags"].get("dagster/partition") == "alpha"]

    def open_launchpad():
        page.goto(f"{ui.url}/assets/subsets")
        page.get_by_role("button", name="Materialize").first.click(modifiers=["Shift"])
        expect(page.locator(".CodeMirror").first).to_contain_text("recipe")

    built.set(sensor_seconds=1)
    with served() as ui, browser() as page:
        wait_until(lambda: ui.events("catalog"))
        open_launchpad()
        page.get_by_role("button", name="Add new partition").click()
        page.get_by_role("dialog").last.get_by_role("textbox").fill("alpha")
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_text("partition: alpha")).to_be_visible()
        page.goto(f"{ui.url}/runs/{launch('true')['id']}")
        expect(visible(page, "`subset` downloads 0 shards")).to_be_visible()
        assert not list((built.home / "subsets").iterdir())

        open_launchpad()
        page.get_by_role("combobox", name="Partition").click(), visible(page, "alpha").click()
        expect(page.get_by_text("partition: alpha")).to_be_visible()
        launch("false")
        assert len(tar_keys(built.home / "subsets/alpha", "train")) == 3
        page.goto(f"{ui.url}/assets/subsets?view=partitions&partition=alpha")
        expect(page.get_by_text(built.json("datasets", "--json")[0]["id"], exact=True)).to_be_visible()
        expect(page.get_by_role("row", name="recipe: where")).to_contain_text("lab = 'Alpha'")
        expect(page.get_by_role("row", name="audit: train")).to_contain_text("3 clips")
        page.screenshot(path="subset.png")
