"""Nothing is lost, and nothing that is known to misfit gets through."""

import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import pytest

from pointworld_assets import Dataset
from pointworld_assets.clips.stored import note_flows
from pointworld_assets.droid.manifest import FLOWS, MANIFEST_PATH
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import STEPS
from pointworld_assets.training.index import TarIndex
from pointworld_assets.workspace.errors import BlockedError, PointWorldError
from tests.processes import killed
from tests.test_snapshots import assert_same_clip
from tests.test_subsets import reasons, subset
from tests.world import (
    ASSETS,
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHARDS,
    SHIFTED,
    SHORT,
    SPLIT,
    flip_byte,
    folder_samples,
    split_file,
    tar_keys,
    tree,
)

THIRD = replace(PLAIN, number=8, frames=11)


def remove_packages(world):
    for folder in world.hub.glob(f"{FLOWS}/shard-*"):
        shutil.rmtree(folder)


@pytest.fixture
def only_copy(world):
    """Shard 0 has three episodes, and its tars are all that is left of it."""
    world.republish([[PLAIN, HOSTILE, THIRD], *SHARDS[1:]])
    world.set(keep="training")
    world.tars = tree(world.build().home / "wds")
    world.cli("evict", "--retired", S2)
    remove_packages(world)
    return world


def retired(world, out=None):
    """The clips in retired tars that are not in use: of the home and its `wds/`, or of the folder `out`."""
    marks = Path(out).glob(".pointworld-*/retired/*/*") if out else world.home.glob("retired/*/*")
    live = folder_samples(out or world.home / "wds")
    return sorted({sample["__key__"] for mark in marks for sample in folder_samples(mark) if sample not in live})


def test_a_wrong_stride_setting_retires_the_only_copy_until_it_is_put_right(only_copy):
    only_copy.cli("run", "0", "--max-stride", "1", status=1)
    assert retired(only_copy) == sorted(PLAIN.clip_ids + HOSTILE.clip_ids + THIRD.clip_ids)
    assert f"retired/ holds 7 clips of {S0}" in only_copy.cli("status").stdout
    assert only_copy.json("status", "--json")["retired"][S0]["bytes"] > 2 << 20
    only_copy.cli("run", "0", "--max-stride", "4")
    assert (tree(only_copy.home / "wds"), tree(only_copy.home / "retired")) == (only_copy.tars, {})


def test_an_absent_trajectory_retires_just_its_episode(only_copy, tmp_path):
    only_copy.trajectory(HOSTILE).rename(tmp_path / "away")
    assert "retired/ holds 2 clips" in only_copy.cli("run", "0").stderr
    assert retired(only_copy) == HOSTILE.clip_ids
    (tmp_path / "away").rename(only_copy.trajectory(HOSTILE))
    assert only_copy.json("plan", "0", "--json")["fetch_bytes"] == 0
    assert (tree(only_copy.build().home / "wds"), retired(only_copy)) == (only_copy.tars, [])


def test_a_split_that_excludes_clips_retires_them(only_copy, tmp_path):
    only_copy.set(split=split_file(tmp_path / "split.json", [], include_clip_keys=PLAIN.clip_ids[:1]))
    assert only_copy.build().exported() == PLAIN.clip_ids[:1]
    only_copy.set(split=SPLIT)
    assert (tree(only_copy.build().home / "wds"), retired(only_copy)) == (only_copy.tars, [])


def test_a_changed_manifest_entry_retires_the_old_clips_and_undoing_it_costs_no_download(only_copy):
    manifest = (only_copy.hub / MANIFEST_PATH).read_bytes()
    only_copy.republish([[replace(PLAIN, tracks=99), HOSTILE], *SHARDS[1:]])
    assert retired(only_copy.build()) == sorted(PLAIN.clip_ids + THIRD.clip_ids)
    remove_packages(only_copy)
    (only_copy.hub / MANIFEST_PATH).write_bytes(manifest)
    assert only_copy.json("plan", "0", "--json")["fetch_bytes"] == 0
    assert tree(only_copy.build().home / "wds") == only_copy.tars
    assert retired(only_copy) == sorted(PLAIN.clip_ids)


def test_the_home_knows_what_it_dropped(only_copy):
    del os.environ["POINTWORLD_KEEP"]
    only_copy.cli("verify")
    assert only_copy.states() == SETTLED
    only_copy.cli("verify", "--keep", "all")
    only_copy.cli("run", "0-1", "--keep", "training")


def test_lost_flows_files_are_not_taken_for_dropped_ones(built):
    built.flows(PLAIN).unlink(), built.flows(HOSTILE).unlink()
    assert built.states()[S0] == "stale"
    built.cli("verify", status=1)


def test_a_run_goes_on_without_the_sources_disk(only_copy):
    shutil.rmtree(only_copy.hub)
    assert "Going on with the pinned revision" in only_copy.cli("run", "0", "--tar-size", "5MB").stderr


def test_a_download_that_fails_removes_nothing(only_copy):
    only_copy.cli("run", "1", "--allow-unverified", "true", status=1)
    assert tree(only_copy.home / "wds") == only_copy.tars


def test_one_damaged_sample_in_the_only_copy_costs_no_other(only_copy):
    [tar] = only_copy.home.glob(f"wds/train/{S1}*")
    flip_byte(tar, TarIndex(tar)[0].members[0].offset), only_copy.cli("verify", status=1)
    assert only_copy.json("plan", "1", "--json")["fetch_bytes"] > 0
    only_copy.cli("run", "1", status=1)
    assert Dataset().clip(JITTERY.clip_ids[1]).cameras["20000001"].scene_flows.shape[0] == 11


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("change", "downloads"),
    [("scan", True), ("alignment", False), ("training_shards", False), ("allow_unverified", True), ("split", False)],
)
def test_plan_and_run_agree_on_what_is_fetched(world, hub, monkeypatch, change, downloads):
    world.set(keep="training"), world.build(S1), hub.requests.clear()
    if change in STEPS:
        monkeypatch.setattr(STEPS[change], "code_version", 99)
    else:
        world.set(**{change: "episode:0" if change == "split" else True})
    planned = world.json("plan", "1", "--json")["fetch_bytes"]
    assert world.build(S1).states()[S1] == "done"
    assert (planned, bool(hub.asked_for("/shard-"))) == (downloads * world.part(S1).stat().st_size, downloads)


def test_the_reader_finds_clips_in_tars_in_subsets_and_in_snapshots(world, template):
    expected = Dataset(template.home).clip(PLAIN.clip_ids[1])
    subset(world, [expected.id])
    assert_same_clip(Dataset().clip(expected.id), expected)
    with pytest.raises(PointWorldError, match=f"not on disk.*downloading {S0}"):
        Dataset().clip(PLAIN.clip_ids[0])
    shutil.rmtree("out"), world.set(keep="training"), world.build()
    assert_same_clip(Dataset().clip(expected.id), expected)
    assert Dataset().episode(PLAIN.uuid).task == PLAIN.task
    world.cli("snapshot", "create", "v1", "--with-data")
    shutil.rmtree(world.home / "wds"), remove_packages(world)
    assert tree(world.build().home / "wds") == tree(template.home / "wds")


def test_files_that_the_user_put_in_the_home_are_left_alone(built):
    names = ["staging/experiment-7/a", "staging/run.2/a", f"staging/{S0}.shard/a", f"wds/train/{S0}-mine.tar"]
    names += [f"retired/{S0}/notes/a", "snapshots/blobs/ab/a"]
    for name in names:
        (built.home / name).parent.mkdir(parents=True, exist_ok=True)
        (built.home / name).write_text("mine")
    built.cli("run", "0", "--max-stride", "1", status=1), built.cli("run", "0", "--max-stride", "4")
    built.cli("snapshot", "create", "v1"), built.cli("snapshot", "delete", "v1")
    assert {(built.home / name).read_text() for name in names} == {"mine"}


@pytest.mark.dagster
@pytest.mark.parametrize("name", ["dagster/dagster.yaml", "wds/metadata_rank0.json"])
def test_the_users_file_under_one_of_our_names_is_kept_and_named(world, name):
    (world.home / name).parent.mkdir(parents=True)
    (world.home / name).write_text("{}")
    assert name in world.cli("run", "0", status=2 if "yaml" in name else 1).stderr
    assert (world.home / name).read_text() == "{}"


@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_a_subset_keeps_its_clips_when_its_list_grows_and_the_source_is_gone(world, layout):
    subset(world, PLAIN.clip_ids[:2], "--format", layout)
    before = {name: digest for name, digest in tree("out").items() if name.endswith((".tar", ".h5"))}
    shutil.rmtree(world.hub)
    report = subset(world, [*PLAIN.clip_ids[:2], HOSTILE.clip_ids[0]], "--format", layout, status=1)
    assert (report["found"], reasons(report)) == (2, {HOSTILE.clip_ids[0]: "shard failed"})
    assert before.items() <= tree("out").items()
    assert subset(world, PLAIN.clip_ids[:1], "--format", layout)["found"] == 1
    assert tree(world.home / "retired") == {}


@pytest.mark.parametrize("out", ["out", "world/home/subsets/mine"])
def test_clips_that_a_setting_takes_from_a_subset_come_back_with_no_download(world, out):
    subset(world, PLAIN.clip_ids, out=out)
    remove_packages(world)
    subset(world, PLAIN.clip_ids, "--max-stride", "1", out=out, status=1)
    assert (tar_keys(out), retired(world, out)) == ([], sorted(PLAIN.clip_ids))
    subset(world, PLAIN.clip_ids, "--max-stride", "4", out=out)
    assert tar_keys(out) == PLAIN.clip_ids


def test_a_misfit_that_a_subset_finds_is_known_everywhere(world):
    subset(world, SHIFTED.clip_ids, "--trajectories", "none", out="ungated")
    assert (tar_keys("ungated"), world.states()[S2]) == (SHIFTED.clip_ids, "evicted")
    subset(world, SHIFTED.clip_ids, "--trajectories", world.raw, status=1)
    assert world.states()[S2] == "blocked"
    assert world.json("lineage", SHIFTED.clip_ids[1], "--json")["verdict"] == "misfit"
    Path("mix.yaml").write_text("sources: [{shards: 'ungated/*/*.tar'}]")
    assert "the gate has refused" in world.cli("mix", "mix.yaml", "-o", "mixed.tar", status=1).stderr
    assert not Path("mixed.tar").exists()
    world.cli("verify")


@pytest.mark.parametrize("setting", [{"trajectories": "none"}, {"allow_unverified": True, "misfit_share": 0.5}])
def test_only_a_recording_clears_a_known_misfit(built, setting):
    built.trajectory(SHIFTED).unlink()
    (built.home / f"receipts/{S2}/alignment.json").unlink()
    built.set(**setting)
    assert SHIFTED.clip_ids[1] not in built.build().exported()
    assert built.column("SELECT clip_id FROM alignment WHERE verdict = 'misfit'") == [SHIFTED.clip_ids[1]]


def test_a_verdict_that_cannot_be_read_is_a_refusal(built):
    Path("mix.yaml").write_text(f"sources: [{{shards: '{built.home}/wds/test/*.tar'}}]")
    built.cli("mix", "mix.yaml", "-o", "mixed")
    flip_byte(built.home / f"receipts/{S0}/alignment.json")
    assert "cannot be read" in built.cli("mix", "mix.yaml", "-o", "mixed", status=1).stderr
    with pytest.raises(BlockedError):
        Dataset().clip(PLAIN.clip_ids[0])


def test_a_checkout_leaves_out_what_the_gate_has_refused_since_unless_asked(built):
    built.cli("snapshot", "create", "v1", "--with-data")
    built.spoil_trajectory(JITTERY), built.build()
    assert "Left out 4 that misfit" in built.cli("snapshot", "checkout", "v1", "--out", "out").stderr
    assert set(EXPORTED) - set(tar_keys("out")) == {*JITTERY.clip_ids, *SHORT.clip_ids}
    assert Dataset(at="v1").episode(SHORT.uuid).clips == []
    with pytest.raises(BlockedError, match="The gate refuses"):
        Dataset(at="v1").clip(SHORT.clip_ids[0])
    built.set(misfit_share=0.2), built.build()
    assert "Left out 1 that misfit" in built.cli("snapshot", "checkout", "v1", "--out", "out").stderr
    assert set(EXPORTED) - set(tar_keys("out")) == {JITTERY.clip_ids[0]}
    built.cli("snapshot", "checkout", "v1", "--out", "out", "--with-misfits")
    assert sorted(tar_keys("out")) == EXPORTED


def test_retired_clips_count_towards_the_budget(world):
    world.set(keep="training"), world.build(S0), world.set(max_stride=1), world.build(S0)
    world.set(disk_budget=2 * world.project().manifest.entry(S1).raw_member_bytes + 1_000_000)
    assert "waits for disk" in world.cli("run", "1", status=1).stderr
    shutil.rmtree(world.home / "retired")
    assert "waits for disk" not in world.cli("run", "1", status=1).stderr


@pytest.mark.slow
def test_a_new_export_of_the_only_copy_killed_at_any_point_loses_nothing(only_copy, tmp_path):
    shutil.copytree(only_copy.home, tmp_path / "before")
    narrow = split_file(tmp_path / "split.json", [], include_clip_keys=PLAIN.clip_ids[:2] + HOSTILE.clip_ids[:1])
    arguments = ("run", "0", "--split", narrow, "--history", tmp_path / "history")
    for point in random.Random(0).sample(range(1, killed(0, *arguments) - 10), 15):
        shutil.rmtree(only_copy.home), shutil.copytree(tmp_path / "before", only_copy.home)
        killed(point, *arguments)
        assert (tree(only_copy.build().home / "wds"), retired(only_copy)) == (only_copy.tars, [])


def test_a_subset_retires_listed_clips_whatever_takes_them_out(world):
    entries = [*PLAIN.clip_ids, *HOSTILE.clip_ids, *SHORT.clip_ids]

    def nothing_is_lost():
        return set(tar_keys("out") + retired(world, "out")) == set(entries)

    subset(world, entries, "--chunk", "1/2"), subset(world, entries, "--chunk", "2/3")
    subset(world, entries, "--chunk", "3/3")
    assert nothing_is_lost() and retired(world, "out")
    remove_packages(world), subset(world, entries)
    assert not list(Path("out").glob(".pointworld-subset/retired/*/*"))
    flip_byte(f"out/.pointworld-subset/receipts/{S0}/subset.json")
    subset(world, entries, "--max-stride", "1", status=1)
    assert nothing_is_lost()
    subset(world, entries, "--max-stride", "4")
    world.republish([[PLAIN], *SHARDS[1:]])
    assert subset(world, entries, status=1)["found"] == len(tar_keys("out")) == 5
    assert nothing_is_lost()


def test_tars_do_not_stand_in_for_a_subsets_flows_files(world):
    subset(world, PLAIN.clip_ids, "--format", "h5")
    before = Path(f"out/{PLAIN.uuid}_flows.h5").read_bytes()
    remove_packages(world), subset(world, PLAIN.clip_ids), subset(world, PLAIN.clip_ids, "--format", "h5")
    assert Path(f"out/{PLAIN.uuid}_flows.h5").read_bytes() == before


def test_a_corrected_package_does_not_clear_old_copies_of_the_misfit(world):
    subset(world, SHIFTED.clip_ids, "--trajectories", "none", out="ungated")
    shutil.copytree("ungated", "copy", ignore=shutil.ignore_patterns(".*"))
    Path("mix.yaml").write_text("sources: [{shards: 'copy/*/*.tar', rename: [{from: gripper_open.npy, to: ''}]}]")
    Path("renamed/train").mkdir(parents=True), world.cli("mix", "mix.yaml", "-o", "renamed/train/a.tar")
    world.activate().build().republish([*SHARDS[:2], [replace(SHIFTED, shifted_start=None)]])
    assert world.build().states()[S2] == "done"
    for name, cause in (
        ("ungated", "has refused since"),
        ("copy", "this copy misfits"),
        ("renamed", "joints that misfit"),
    ):
        Path("mix.yaml").write_text(f"sources: [{{shards: '{name}/*/*.tar'}}]")
        assert cause in world.cli("mix", "mix.yaml", "-o", "mixed.tar", status=1).stderr


def test_an_ungated_subset_erases_no_verdict(built):
    subset(built, PLAIN.clip_ids, "--trajectories", "none")
    assert built.activate().states() == SETTLED


def test_undoing_a_manifest_change_costs_no_download_by_default_either(built, template):
    manifest = (built.hub / MANIFEST_PATH).read_bytes()
    built.republish([[replace(PLAIN, tracks=99), HOSTILE], *SHARDS[1:]]), built.build(), remove_packages(built)
    (built.hub / MANIFEST_PATH).write_bytes(manifest)
    assert (built.build().states(), tree(built.home / "wds")) == (SETTLED, tree(template.home / "wds"))


def test_plan_expects_a_new_server_to_have_the_trajectory_that_was_absent(only_copy, serve):
    only_copy.set(trajectories=serve(only_copy.raw).url)
    assert [row["fetch_bytes"] > 0 for row in only_copy.json("plan", "0-1", "--json")["shards"]] == [False, True]


def test_flows_files_that_were_not_synced_are_checked_after_a_restart(world, template, monkeypatch):
    world.cli("plan")
    for asset in ASSETS[:-1]:
        materialize(world.project(), asset, S0)
    shutil.rmtree(world.home / "retired")  # This and the next line leave it as an earlier release did.
    note_flows(world.project().home, S0, dropped=False, synced=False)
    with h5py.File(world.flows(PLAIN), "r+") as file:
        file["0:11/camera_20000001_ext/scene_colors"][...] = 0
    monkeypatch.setattr("pointworld_assets.clips.stored.boot_id", lambda: "after a power cut")
    assert tree(world.build().home / "wds") == tree(template.home / "wds")
