"""Every command downloads through one route, which fills the catalog and says what it costs."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from pointworld_assets import BlockedError, Dataset
from pointworld_assets.engine import budget
from pointworld_assets.engine.launching import choose_launches
from pointworld_assets.engine.selection import save_wanted
from pointworld_assets.fetching import prices
from pointworld_assets.workspace.files import StagedFile
from pointworld_assets.workspace.text import format_bytes
from tests.disk import SMALL_FILES, stored_bytes, watch_disk
from tests.processes import Command
from tests.test_measurements import measure
from tests.test_subsets import data, subset
from tests.world import (
    BESIDE_SHIFTED,
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHIFTED,
    SHORT,
    EpisodeSpec,
    tar_keys,
    tree,
)

ALPHA = "lab = 'Alpha'"
MANY = [[EpisodeSpec("Many", 10 + 3 * shard + n, tracks=150) for n in range(3)] for shard in range(4)]
LARGE = [[EpisodeSpec("Large", 30 + 3 * shard + n, frames=16, tracks=3000) for n in range(3)] for shard in range(3)]


def clip_files(world):
    return [path for name in ("*.tar", "*_flows.h5") for path in world.home.rglob(name)]


def planned(world, *command):
    return [
        shard["shard_id"] for shard in world.json(*command, "--dry-run", "--json")["shards"] if shard["fetch_bytes"]
    ]


def test_a_subset_fills_the_catalog_as_a_run_would_and_keeps_only_its_clips(world, hub, template):
    measure(world)
    world.cli("subset", "--find", ALPHA, "--out", "out")
    assert hub.downloads() == [S0, S1] and not clip_files(world)
    assert world.states() == {S0: "evicted", S1: "evicted", S2: "missing"}
    expected = {name: digest for name, digest in tree(template.home / "tables").items() if S2 not in name}
    assert expected.items() <= tree(world.home / "tables").items()
    assert sorted(world.column("SELECT clip_id FROM opening")) == EXPORTED
    assert world.json("lineage", HOSTILE.clip_ids[0], "--json")["verdict"] == "fits"
    save_wanted(world.project(), [S0, S1])
    assert not choose_launches(world.project(), (), 10, retry_failed=True).shards
    world.cli("verify")


def test_a_clip_that_any_known_folder_holds_is_copied_and_checked(world, hub):
    subset(world, [PLAIN.uuid], out="first"), hub.downloads()
    subset(world, PLAIN.clip_ids[:2], out="second")
    assert (hub.downloads(), tar_keys("second")) == ([], PLAIN.clip_ids[:2])
    [tar] = Path("first").glob("test/*.tar")
    tar.write_bytes(bytes(tar.stat().st_size))
    subset(world, PLAIN.clip_ids[2:], out="third")
    assert (hub.downloads(), tar_keys("third")) == ([S0], PLAIN.clip_ids[2:])


def test_one_episode_fits_in_a_budget_below_one_shard(world):
    world.republish([[spec for shard in LARGE for spec in shard]])
    world.cli("plan")
    limit = world.project().manifest.entry(S0).raw_member_bytes // 2
    with watch_disk(world, "out") as sizes:
        subset(world, [LARGE[1][1].uuid], "--disk-budget", limit)
    assert limit / 4 < max(sizes) <= limit
    assert len(world.rows("SELECT * FROM episodes")) == 9


def test_absent_recordings_of_other_episodes_withhold_nothing(world):
    world.trajectory(JITTERY).unlink()
    world.cli("subset", "--find", "lab = 'Beta'", "--where", "start_frame = 0", "--out", "out")
    assert sorted(tar_keys("out")) == [HOSTILE.clip_ids[0], *SHORT.clip_ids]
    assert world.states()[S1] == "blocked"


def test_a_misfit_blocks_a_subset_and_the_share_that_it_names_costs_no_download(world, hub):
    Path("list.txt").write_text(BESIDE_SHIFTED.uuid)
    said = world.cli("subset", "list.txt", "--out", "out", status=1).stderr
    assert (hub.downloads(), tar_keys("out"), world.states()[S2]) == ([S2], [], "blocked")
    [share] = set(re.findall(r"--misfit-share ([0-9.]*[0-9])", said))
    world.cli("subset", "list.txt", "--out", "out", "--misfit-share", float(share) - 0.001, status=1)
    world.cli("subset", "list.txt", "--out", "out", "--misfit-share", share)
    assert (hub.downloads(), tar_keys("out"), clip_files(world)) == ([], BESIDE_SHIFTED.clip_ids, [])


@pytest.mark.parametrize("share", [0.25, 0.3])
def test_one_list_and_one_share_give_the_same_clips_in_any_home(world, share):
    world.set(misfit_share=share)
    subset(world, [SHIFTED.uuid], out="fresh", status=1)
    shutil.rmtree(world.home), world.build()
    subset(world, [SHIFTED.uuid], out="after-run", status=1)
    assert data("fresh") == data("after-run") and tar_keys("fresh") == SHIFTED.clip_ids[::2]


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "condition",
    [
        "clip_id IN (SELECT clip_id FROM clips ORDER BY clip_id DESC LIMIT 5)",
        "gripper_path_m > (SELECT median(gripper_path_m) FROM clips)",
        "clip_id IN (SELECT clip_id FROM clips QUALIFY row_number() OVER (ORDER BY clip_id) <= 5)",
        "clip_id IN (SELECT max(clip_id) FROM clips)",
    ],
)
def test_a_condition_means_what_it_would_over_the_finished_catalog(world, hub, condition):
    world.republish(MANY[:3])
    command = ["subset", "--find", "true", "--where", condition, "--out", "out"]
    waiting, local = (world.json(*c, "--dry-run", "--json") for c in (command, [*command[:4], "true"]))
    assert "wait on disk" in " ".join(waiting["notes"]) and "wait on disk" not in " ".join(local["notes"])
    assert waiting["peak_bytes"] > sum(entry.raw_member_bytes for entry in world.project().manifest.shards)
    world.cli(*command)
    assert sorted(tar_keys("out")) == sorted(world.column(f"SELECT clip_id FROM clips WHERE {condition}")) != []
    assert (hub.downloads(), clip_files(world)) == ([S0, S1, S2], [])
    assert planned(world, *command) == []


def test_a_fetched_episode_is_judged_again(world):
    assert len(Dataset().fetch(PLAIN.uuid).clips) == len(PLAIN.clip_ids)
    world.spoil_trajectory(PLAIN)
    with pytest.raises(BlockedError, match="misfit"):
        Dataset().fetch(PLAIN.uuid)


def test_status_shows_fetched_episodes_and_evict_frees_them(world):
    Dataset().fetch(PLAIN.uuid), Dataset().fetch(SHORT.uuid)
    held = {"episodes": 2, "bytes": sum(path.stat().st_size for path in clip_files(world))}
    assert world.json("status", "--json")["fetched"] == held
    assert format_bytes(held["bytes"]) in world.cli("status").stdout
    world.cli("evict", "0")
    assert [path.name for path in clip_files(world)] == [f"{SHORT.uuid}_flows.h5"]
    assert len(Dataset().fetch(PLAIN.uuid).clips) == len(PLAIN.clip_ids)


def test_a_snapshot_of_evicted_shards_downloads_nothing_and_its_checkout_is_announced(built, hub, template):
    built.cli("plan"), built.cli("evict", "--all")
    built.cli("snapshot", "create", "v1")
    assert hub.downloads() == []
    command = ["snapshot", "checkout", "v1", "--out", "out"]
    assert planned(built, *command) == [S0, S1]
    assert "`snapshot checkout` downloads 2 shards" in built.cli(*command).stderr
    assert hub.downloads() == [S0, S1] and not clip_files(built)
    assert tree(template.home / "wds").items() <= tree("out").items()


@pytest.mark.parametrize("command", [["run", "--all", "--keep", "tables"], ["subset", "--find", "true", "--out", "o"]])
def test_a_typo_in_a_measurement_costs_one_download(world, hub, command):
    world.republish(MANY)
    measure(world, body='{"begins": clip.strat}')
    assert "strat" in world.cli(*command, status=1).stderr
    assert len(hub.downloads()) == 1


def test_a_full_budget_stops_the_downloads(world, hub):
    world.republish(MANY)
    said = world.cli("subset", "--find", "true", "--out", "out", "--disk-budget", "6MB", status=1).stderr
    assert "does not fit" in said and "Raise DISK_BUDGET" in said
    written = {path.name[:12] for path in Path("out").glob("*/*.tar")}
    assert hub.downloads() == sorted(written) and 0 < len(written) < 4
    world.cli("subset", "--find", "true", "--out", "out", "--disk-budget", "100MB")
    assert len(hub.downloads()) == 4 - len(written)


@pytest.mark.parametrize("change", [{}, {"split": "episode:0"}], ids=["first export", "second export"])
def test_tars_that_outgrow_their_estimate_wait_for_room_and_cost_no_second_download(world, hub, change):
    world.set(keep="training"), world.cli("run", "1") if change else world.cli("plan"), hub.downloads()
    estimate = 0 if change else 2 * world.project().manifest.entry(S1).raw_member_bytes
    world.set(**change, disk_budget=(limit := stored_bytes(world) + estimate + 100_000))
    with watch_disk(world) as sizes:
        assert "waits for disk" in world.cli("run", "1", status=1).stderr
    assert max(sizes) <= limit + SMALL_FILES and hub.downloads() == ([] if change else [S1])
    world.cli("run", "1", "--disk-budget", "1GB")
    assert hub.downloads() == [] and world.exported() == sorted(JITTERY.clip_ids + SHORT.clip_ids)


def test_the_dry_run_of_flows_files_agrees_with_the_command(world, hub):
    world.set(keep="training"), world.build(), hub.downloads()
    command = ["subset", "--where", ALPHA, "--format", "h5", "--out", "out"]
    assert planned(world, *command) == [S0, S1]
    world.cli(*command)
    assert hub.downloads() == [S0, S1]
    finished = world.json(*command, "--dry-run", "--json")
    assert (finished["fetch_bytes"], finished["keep_bytes"]) == (0, 0)


def test_the_size_comes_before_the_download(built, hub):
    built.cli("plan"), built.cli("evict", "--all")
    size = format_bytes(sum(built.part(shard_id).stat().st_size for shard_id in (S0, S1)))
    first, *_ = built.cli("subset", "--where", "usable", "--out", "out").stderr.splitlines()
    assert first.startswith(f"`subset` downloads 2 shards: {size} to fetch")


def test_a_mixture_stays_within_the_budget_and_frees_each_shard_after_its_last_clip(world, hub):
    world.republish(LARGE), world.set(keep="tables"), world.cli("run", "--all"), hub.downloads()
    shard = world.project().manifest.entry(S0).raw_member_bytes
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    assert "waits for disk" in world.cli("mix", "mix.yaml", "-o", "mixed", "--disk-budget", 2 * shard, status=1).stderr
    assert (hub.downloads(), tar_keys("mixed")) == ([], [])
    with watch_disk(world) as sizes:
        world.cli("mix", "mix.yaml", "--disk-budget", 2 * shard)
    assert shard < max(sizes) < 1.5 * shard
    assert (hub.downloads(), clip_files(world)) == ([S0, S1, S2], [])


@pytest.mark.slow
def test_two_chunks_at_once_share_the_budget(world):
    world.republish(MANY), world.cli("plan")
    world.set(disk_budget=(limit := 6_000_000))
    out = world.home / "subsets/shared"
    chunks = [Command("subset", "--find", "true", "--out", out, "--chunk", f"{n}/2") for n in (1, 2)]
    assert 1 in [chunk.wait() for chunk in chunks]
    assert limit / 3 < stored_bytes(world) <= limit


def test_the_home_is_not_walked_for_each_shard(world, monkeypatch):
    world.republish(MANY)
    walks, walk = [], budget.Budget._walk
    monkeypatch.setattr(budget.Budget, "_walk", lambda *arguments: walks.append(walk(*arguments)))
    world.cli("subset", "--find", "true", "--out", "out", "--disk-budget", "1GB", "--workers", 1)
    assert 1 <= len(walks) <= 2


def test_evict_works_on_a_full_disk(built, monkeypatch):
    Dataset().fetch(SHORT.uuid)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(StagedFile, "write", full)
        assert "Freed 0 B" not in built.cli("evict", "0-2").stderr
    assert not clip_files(built) and built.states() == SETTLED | {S0: "evicted", S1: "evicted"}
    built.cli("verify")


def test_each_price_names_its_command(world):
    world.republish(LARGE), world.set(disk_budget="12MB")
    find = ["--find", f"episode_uuid = '{LARGE[0][0].uuid}'"]
    assert "`run` does not fit" in world.cli("plan", *find, "--disk-budget", "8MB").stderr
    assert re.search(r"`subset` downloads 1 shard.* It fits\.", world.cli("subset", *find, "--dry-run").stdout)


def test_workers_give_the_same_folder(world):
    world.republish(MANY)
    world.cli("subset", "--find", "true", "--out", "one", "--workers", 1), shutil.rmtree(world.home)
    world.cli("subset", "--find", "true", "--out", "four", "--workers", 4)
    assert data("one") == data("four") and json.loads(Path("four/report.json").read_text())["found"] == 36


def test_a_snapshot_whose_data_cannot_fit_downloads_nothing(built, hub):
    built.set(keep="tables"), built.cli("evict", "--all"), hub.downloads()
    room = stored_bytes(built) + 2_000_000
    built.cli("snapshot", "create", "all", "--with-data", "--disk-budget", room, status=1)
    assert not hub.downloads()


def test_a_dry_run_looks_at_the_homes_disk_too(world, monkeypatch):
    monkeypatch.setattr(prices, "free_space", lambda path: 1000 if path == world.home else 10**12)
    assert "free on the home's disk" in world.cli("subset", "--find", ALPHA, "--out", "out", "--dry-run").output


def test_a_search_of_the_catalog_says_when_a_block_is_out_of_date(built):
    command = ["subset", "--where", "usable", "--dry-run"]
    assert "1 blocked." in built.cli(*command).stderr
    assert "1 blocked by a verdict that is out of date" in built.cli(*command, "--misfit-share", 0.5).stderr


def test_a_choice_by_outdated_values_of_evicted_shards_names_the_run_that_leaves_them_evicted(built):
    measure(built), Dataset().run("0-1"), built.cli("evict", "--all")
    measure(built, '{"begins": -1}', version=2)
    said = built.cli("subset", "--where", "begins >= 0", "--out", "out", status=1).stderr
    assert "`pointworld-assets run 0-1 --keep tables`" in said and not Path("out").exists()
