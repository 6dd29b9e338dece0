"""Kills, races and damaged files. Also lineage and previews."""

import random
import shutil
from functools import partial
from pathlib import Path

import dagster as dg
import h5py
import pytest
from PIL import Image, ImageChops, ImageSequence

from pointworld_assets import DamagedError
from pointworld_assets.orchestration.instance import fail_dead_runs, open_instance, unfinished_runs
from pointworld_assets.workspace.home import Home
from tests.processes import Command, die_at_the_catalogs_last_event, killed
from tests.world import HOSTILE, JITTERY, PLAIN, S0, S1, S2, SETTLED, SHIFTED, flip_byte, wait_until


def debris(world):
    return [path for pattern in ("staging/*", "**/*.partial", "**/*.attempt.json") for path in world.home.glob(pattern)]


@pytest.mark.slow
@pytest.mark.dagster
def test_a_run_killed_at_any_of_20_points_recovers_to_the_outputs_of_a_clean_one(world, template):
    arguments = ("run", "--all", "--workers", "1")
    changes = killed(0, *arguments)
    rng = random.Random(0)
    for twentieth in range(20):
        shutil.rmtree(world.home)
        killed(1 + int((twentieth + rng.random()) * (changes - 1) / 20), *arguments)
        assert not set(world.exported()) & set(SHIFTED.clip_ids)
        world.cli("run", "--all", status=1), world.cli("verify")
        assert (world.states(), world.outputs(), debris(world)) == (SETTLED, template.outputs(), [])
        assert unfinished_runs(open_instance(Home.open())) == []


@pytest.mark.slow
@pytest.mark.dagster
def test_a_kill_mid_download_shows_as_failed_and_takes_the_workers_along(world, hub, template):
    hub.cdn.fail(f"{S0}/package", "stall")
    with Command("run", "0") as process:
        wait_until(lambda: hub.asked_for(f"{S0}/package"))
        assert world.states()[S0] == "running"
        instance = open_instance(Home.open())
        fail_dead_runs(instance, Home.open())
        [run] = unfinished_runs(instance)
        process.kill()
        wait_until(lambda: world.states()[S0] == "failed")
    world.cli("run", "--all", status=1)
    assert instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.FAILURE
    assert (world.outputs(), debris(world)) == (template.outputs(), [])


@pytest.mark.slow
@pytest.mark.parametrize("status", ["FAILURE", "SUCCESS"])
@pytest.mark.dagster
def test_a_run_that_died_with_its_work_done_is_closed_by_a_command_with_nothing_to_do(world, status):
    assert Command("run", S0, prepare=partial(die_at_the_catalogs_last_event, status == "SUCCESS")).wait() == 9
    world.cli("run", S0)
    runs = open_instance(Home.open()).get_runs(dg.RunsFilter(job_name="refresh_catalog"))
    assert ([run.status.value for run in runs], Home.open().run_locks()) == ([status], {})


@pytest.mark.slow
def test_two_processes_on_the_same_shards_fetch_each_once_and_corrupt_nothing(world, hub, template):
    processes = [Command("run", "--all") for _ in range(2)]
    for process in processes:
        assert "1 blocked, 2 done" in process.stderr
    assert (world.outputs(), debris(world)) == (template.outputs(), [])
    assert len(hub.asked_for("/shard-")) == 3


@pytest.mark.one_quick_case
@pytest.mark.parametrize("damage", [flip_byte, lambda path: path.unlink()])
def test_verify_finds_damage_in_every_kind_of_file_and_the_next_build_repairs_it(world, bucket, damage):
    good = world.build().outputs()
    world.cli("verify")
    one_per_folder = {name.rpartition("/")[0][:12] + name[-4:]: name for name in sorted(good, reverse=True)}
    names = [*one_per_folder.values(), f"receipts/{S0}/scan.json", f"receipts/{S0}/training_shards.json"]
    assert len(names) > 15
    for name in names:
        damage(world.home / name)
        assert name in world.cli("verify", status=1).stdout
        assert world.build().outputs() == good
    world.cli("verify")


def test_run_repairs_only_the_damaged_shard(built, template):
    before = built.receipt_times()
    flip_byte(built.flows(PLAIN))
    built.cli("verify", status=1)
    assert built.states() == SETTLED | {S0: "stale"}
    built.cli("run", "0-1")
    assert built.outputs() == template.outputs()
    assert {shard for shard, _ in built.redone_since(before)} == {S0}


def test_joints_changed_after_the_gate_are_never_exported(built):
    with h5py.File(built.flows(PLAIN), "r+") as file:
        file["0:11/joint_positions"][3] += 1
    built.set(tar_size="5MB")
    with pytest.raises(DamagedError, match="changed after the gate judged"):
        built.build()
    assert built.build().states() == SETTLED


@pytest.mark.dagster
def test_lineage_reaches_from_the_package_to_everything_derived(world, tmp_path):
    world.cli("run", "1-2", status=1)
    clip = JITTERY.clip_ids[1]
    (tmp_path / "mix.yaml").write_text("sources: [{where: 'true'}]")
    world.cli("subset", "--where", "true", "--out", "chosen"), world.cli("mix", "mix.yaml", "-o", "mixed")
    world.cli("snapshot", "create", "with"), world.cli("snapshot", "create", "without", "--where", "lab = 'Beta'")
    traced = world.json("lineage", clip.replace("s-5", "s_flows-5"), "--json")
    release = world.project().release
    assert (traced["revision"], traced["parts"][0]["sha256"]) == (
        release.revision,
        release.manifest.entry(S1).parts[0].sha256,
    )
    assert traced["flows_file"]["path"] == str(world.flows(JITTERY))
    assert traced["trajectory_file"]["path"] == str(world.trajectory(JITTERY))
    assert (traced["verdict"], traced["stride"], traced["trajectory_rows"][:4]) == ("jitter", 3, [15, 18, 20, 24])
    instance = open_instance(Home.open())
    assert {instance.get_run_by_id(run["run_id"]).tags["dagster/partition"] for run in traced["runs"]} == {S1}
    assert traced["tars"] == [str(world.home / f"wds/train/{S1}-train-00000.tar")]
    assert (traced["subsets"], traced["mixtures"]) == ([str(tmp_path / "chosen")], [str(tmp_path / "mixed")])
    assert traced["snapshots"] == ["with"]
    assert release.revision in world.cli("lineage", clip).stdout

    refused = world.json("lineage", SHIFTED.clip_ids[1], "--json")
    assert (refused["verdict"], refused["state"], refused["tars"], refused["shard_id"]) == ("misfit", "blocked", [], S2)
    assert "not been run" in world.cli("lineage", PLAIN.clip_ids[0], status=1).stderr
    assert "no such clip" in world.cli("lineage", f"{JITTERY.uuid}-1:12", status=1).stderr
    assert r"\x1b" in world.cli("lineage", "\x1b[2J", status=2).stderr


def test_previews_show_motion_and_come_from_the_tars_as_well(built, tmp_path):
    clip = PLAIN.clip_ids[1]
    built.cli("preview", clip, "-o", "a.png"), built.cli("preview", clip, "-o", "a.gif")
    frames = [frame.convert("RGB").crop((0, 0, 1280, 360)) for frame in ImageSequence.Iterator(Image.open("a.gif"))]
    assert len(frames) == 11
    assert ImageChops.difference(frames[0], frames[-1]).getbbox()
    built.flows(PLAIN).unlink()
    built.cli("preview", clip, "-o", "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    assert "blocked" in built.cli("preview", SHIFTED.clip_ids[0], "-o", "c.png").stderr


def test_lineage_goes_both_ways_from_a_shard_an_episode_and_a_folder(world, tmp_path):
    world.build(S0)
    Path("list.txt").write_text(f"{HOSTILE.uuid}\n{JITTERY.clip_ids[0]}")
    Path("mix.yaml").write_text("sources: [{shards: 'chosen/train/*.tar'}]")
    world.cli("subset", "list.txt", "--out", "chosen"), world.cli("mix", "mix.yaml", "-o", "mixed")
    chosen, mixed = str(tmp_path / "chosen"), str(tmp_path / "mixed")

    def lineage(subject):
        world.cli("lineage", subject)
        return world.json("lineage", subject, "--json")

    assert [lineage("0")[name] for name in ("subsets", "mixtures")] == [[chosen], [mixed]]
    assert (len(lineage(S0)["tars"]), lineage(PLAIN.uuid)["subsets"], lineage(HOSTILE.uuid)["subsets"]) == (
        2,
        [],
        [chosen],
    )
    assert [clip["clip_id"] for clip in lineage(PLAIN.uuid)["clips"]] == PLAIN.clip_ids
    fetched = lineage(JITTERY.clip_ids[0])
    assert [fetched[name] for name in ("usable", "split", "verdict", "stride")] == [True, "train", "jitter", 3]
    folder = lineage("chosen")
    assert (folder["list"], folder["mixtures"], folder["clips"]) == (str(tmp_path / "list.txt"), [mixed], 3)
    assert [shard["shard_id"] for shard in folder["shards"]] == [S0, S1]
    assert (lineage("mixed")["made_from"], lineage(world.home / "wds")["clips"]) == ([f"{chosen}/train"], 6)
