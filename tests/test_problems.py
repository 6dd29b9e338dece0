"""What stops the work stands first on the catalog's page and in `status`, and the catalog's counts are true."""

import os

import pytest

from pointworld_assets.steps.catalog import roll_up
from tests.shown import Shown
from tests.world import EXPORTED, S0, S1, S2, invoke

SENSORS = ("release", "shard", "catalog", "subsets", "mixtures")


def told(shown):
    """The problems that the catalog's page and `status` both lead with."""
    for sensor in (*SENSORS, "mirror"):
        shown.tick(f"{sensor}_sensor")
    page = shown.pane("catalog")
    lines = [text for label, text in page.items() if label.startswith("needs a person")]
    assert lines == list(page.values())[: len(lines)]
    printed = invoke("status").output.replace("Error: ", "").splitlines()
    assert printed[: len(lines)] == lines
    if page:
        assert (shown.last_result("catalog", "nothing_needs_a_person")[0] == "Passed.") == (not lines)
    return lines


@pytest.mark.slow
def test_a_typo_a_full_budget_and_a_source_that_is_gone(world):
    world.build(S0)
    shown, settings = Shown(), world.home / "settings.toml"
    assert told(shown) == []
    made = len(shown.made("catalog"))
    settings.write_text("disk_buget = 1000")
    [typo] = told(shown)
    assert "unknown setting 'disk_buget'. Did you mean disk_budget?" in typo
    settings.write_text("disk_budget = 10000")
    [budget] = told(shown)
    assert "waits for disk" in budget and "DISK_BUDGET" in budget
    (world.home / "subsets/sheet.xlsx").touch()
    assert len(told(shown)) == 2
    settings.unlink(), (world.home / "subsets/sheet.xlsx").unlink(), world.hub.rename(away := world.root / "away")
    [source] = told(shown)
    assert str(world.hub) in source
    away.rename(world.hub)
    assert told(shown) == [] and len(shown.made("catalog")) == made


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["/revision/", "/resolve/"])
def test_a_gated_hub_on_a_fresh_home(world, hub, refused):
    hub.fail(refused, *[(403, b"", {"X-Error-Code": "GatedRepo"})] * 20)
    shown = Shown()
    if shown.tick("release_sensor"):
        shown.last.run_requests[0].tags["dagster/sensor_name"] = "release_sensor"
        shown.launch("pin_release", succeeds=False)
    [problem] = told(shown)  # The Hub is not asked on this tick.
    assert "HF_TOKEN" in problem and not shown.made("catalog")
    hub.faults.clear(), shown.cursors.clear(), shown.tick("release_sensor"), shown.launch("pin_release")
    assert told(shown) == []


def test_the_catalog_names_shards_and_counts_only_clips_whose_tar_is_there(built):
    def exported():
        return sum(roll_up(built.project()).receipt.facts["exported"].values())

    assert exported() == len(EXPORTED)
    for split in ("test", "train"):
        next(built.home.glob(f"wds/{split}/{S0}*.tar")).unlink()
        in_status = sum(sum((one["exported"] or {}).values()) for one in built.json("status", "--json")["shards"])
        assert exported() == in_status == len(built.exported()) < len(EXPORTED)
    built.cli("evict", "0"), os.unlink(built.part(S1)), built.cli("evict", "1"), built.cli("run", "1", status=1)
    page = Shown().mirror().pane("catalog")
    assert (page["evicted, so kept as tables only"], page["wanted shards"]) == (f"{S0} to {S1}", f"{S0} to {S2}")
    assert "part-0000 is missing" in page[f"failed: {S1}"]
