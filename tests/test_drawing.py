"""A limit keeps its workers busy and its disk small, and neither changes what it chooses."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from pointworld_assets.datasets import forecast
from pointworld_assets.datasets.quota import Quota
from tests.disk import watch_disk
from tests.drawing import drawn, real_rows
from tests.real_shape import real_shards
from tests.test_quotas import take
from tests.world import S0, EpisodeSpec, data_files, flip_byte, tar_keys, tree, wait_until

# Each shard has a lab of its own, so a balance takes a little of every one until its end.
BY_LAB = [
    [EpisodeSpec(lab, 2 * s + n, frames=31, tracks=20, cameras=1) for n in (0, 1)] for s, lab in enumerate("ABCD")
]
BALANCED = ["--limit", 8, "--balance", "lab"]


@pytest.fixture(scope="module")
def specs():
    return real_shards(episodes=5600, shards=100)


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("quota", "value_of", "share"),
    [
        (Quota(limit=600, per_episode=4), lambda spec: "", 0.05),
        (Quota(limit=500, per_episode=4, balance="lab"), lambda spec: spec.lab, 0.1),
        (Quota(limit=1500, balance="date"), lambda spec: f"{spec.time:%j}", 0.5),
    ],
)
def test_four_workers_waste_little_and_what_waits_is_under_twice_what_is_kept(specs, quota, value_of, share):
    rng = random.Random(0)
    rows = real_rows(specs, value_of, rng, share)
    alone, together = drawn(rows, quota), drawn(rows, quota, 4, lambda shard_id: rng.uniform(0.8, 1.2))
    assert together.draw.chosen == alone.draw.chosen and len(alone.downloads) >= 20
    assert len(together.wasted) <= len(together.downloads) / 20 and together.seconds < alone.seconds / 3
    assert together.most_on_disk <= 2 * quota.limit


def test_shards_are_downloaded_side_by_side_and_the_slowest_changes_nothing(world, hub, monkeypatch):
    world.republish(BY_LAB)
    take(world, *BALANCED, out="alone")
    hub.downloads(), world.set(home="other")
    why_refused = hub.cdn.why_refused

    def hold_up_the_first(target, asked_range):
        if S0 in target:
            wait_until(lambda: len(list(world.root.parent.glob("other/tables/clips/*"))) == 3)
        return why_refused(target, asked_range)

    monkeypatch.setattr(hub.cdn, "why_refused", hold_up_the_first)
    report = take(world, *BALANCED, "--workers", 4)
    assert data_files("out") == data_files("alone") and len(hub.downloads()) == 4 and not tree("other/retired")
    assert report["fetched_bytes"] == sum(entry.packed_bytes for entry in world.project().manifest.shards)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_a_balance_keeps_only_the_clips_that_it_may_take_and_downloads_a_shard_again_if_it_was_wrong(
    world, hub, monkeypatch, layout
):
    def made(margin):
        monkeypatch.setattr(forecast, "MARGIN", margin)
        world.set(home=(home := world.root / f"home-{margin}")), setattr(world, "home", home)
        with watch_disk(world) as sizes:
            take(world, *BALANCED, "--format", layout, out=f"out-{margin}")
        assert not tree(home / "retired")
        return data_files(f"out-{margin}"), max(sizes), max(Counter(hub.downloads()).values())

    world.republish(BY_LAB)
    (thinned, small, once), (whole, large, _), (wrong, _, twice) = made(forecast.MARGIN), made(100), made(1 / 2)
    assert thinned == whole == wrong and small < 0.8 * large and (once, twice) == (1, 2)


def test_a_balance_that_cannot_fit_downloads_nothing(world, hub):
    world.republish(BY_LAB)
    command = ["subset", "--find", "true", *BALANCED, "--out", "out"]
    peak = world.json(*command, "--dry-run", "--json", "--disk-budget", "1GB")["peak_bytes"]
    assert "nothing was downloaded" in world.cli(*command, "--disk-budget", peak // 2, status=1).stderr
    assert not hub.downloads()
    world.cli(*command, "--disk-budget", 2 * peak, "--workers", 4)
    assert len(tar_keys("out")) == 8 and len(hub.downloads()) == 4


def test_a_value_that_gives_no_clip_costs_no_second_download():
    rows = {f"shard-{s}": {f"A+0+{s}": ("A", 12), f"B+0+{s}": ("B", 0)} for s in range(8)}
    result = drawn(rows, Quota(limit=12, balance="lab"))
    assert result.draw.taken == 12 and not result.wasted


def test_failures_with_known_shards_between_them_are_not_in_a_row(world):
    world.republish([[replace(BY_LAB[0][0], number=number, frames=11)] for number in range(7)])
    world.cli("subset", "--find", "true", "--limit", 7, "--home", "other", "--out", "all")
    by_time = sorted(
        world.root.parent.glob("other/receipts/shard-*/shard.json"), key=lambda one: one.stat().st_mtime_ns
    )
    for shard_id in [path.parent.name for path in by_time][1:6:2]:
        flip_byte(world.part(shard_id))
    world.activate()
    found = [take(world, "--limit", 4, "--workers", workers, status=1)["found"] for workers in (1, 1, 4)]
    assert found == [4, 4, 4]
