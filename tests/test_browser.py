"""The UI in headless Chromium. Screenshots are left in the test's temporary folder."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services import served
from tests.world import S0, S1, S2, wait_until

pytestmark = pytest.mark.slow

LOOPBACK_ONLY = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def visible(page, text):
    return page.get_by_text(text).locator("visible=true").last


def test_materializing_partitions_and_finding_the_one_that_the_gate_blocked(world, hub):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium"
    world.set(sensor_seconds=2)
    expect.set_options(timeout=90_000)
    with served() as ui, sync_playwright() as playwright:
        wait_until(ui.partitions)
        page = playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY).new_page()
        page.set_viewport_size({"width": 1500, "height": 950}), page.set_default_timeout(90_000)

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
            page.goto(f"{ui.url}/assets/{asset}?view=partitions&partition={S2}")
            expect(page.get_by_text("Materialized (1)")).to_be_visible()
            expect(page.get_by_role("button", name="View all historical events (0)")).to_be_visible()

        page.goto(f"{ui.url}/assets/clips?view=partitions&partition={S0}")
        page.get_by_role("row", name="sample rows").get_by_text("[Show Markdown]").click()
        dialog = page.get_by_role("dialog")
        expect(dialog).to_contain_text("<b>bold</b> ![x](")
        expect(dialog.locator("td b, td img, td a")).to_have_count(0)
        dialog.get_by_role("button", name="Close").click()
        page.get_by_role("row", name="contact sheet").get_by_text("[Show Markdown]").click()
        expect(dialog.locator("img[alt=picture]")).to_have_js_property("naturalWidth", 960)
        page.screenshot(path="contact-sheet.png")

        [run] = [run for run in ui.runs() if run["tags"].get("dagster/partition") == S0]
        page.goto(f"{ui.url}/runs/{run['id']}")
        expect(page.get_by_text("RUN_SUCCESS")).to_be_visible()
