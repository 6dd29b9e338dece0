"""What nobody expected in the release costs at most its own episode, and is counted."""

import json
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import zstandard

from pointworld_assets import Dataset
from pointworld_assets.demo.episodes import SyntheticEpisode
from pointworld_assets.demo.replica import STRAY_BYTES, STRAY_FILE, write_package
from pointworld_assets.droid.calibration import cameras_name
from pointworld_assets.droid.manifest import CAMERAS, FLOWS, PASSED_OVER, flows_name
from tests.test_restore import FIRST, SECOND, member, publish, tar_of
from tests.world import EXPORTED, HOSTILE, JITTERY, PLAIN, S0, S1, SETTLED, SHARDS, tar_keys, tree

IN_S0 = sorted(PLAIN.clip_ids + HOSTILE.clip_ids)
WRITERS = [(["run", "0"], "world/home/wds"), (["subset", "--find", f"shard_id = '{S0}'", "--out", "out"], "out")]


def flows(template, *names):
    return [member(name, (template.home / name).read_bytes()) for name in names]


@pytest.mark.dagster
def test_the_stray_member_is_counted_and_is_no_episode_and_no_file(world):
    planned = world.json("plan", "--json")
    assert [shard["episodes"] for shard in planned["shards"]] == list(map(len, SHARDS))
    assert f"1 {PASSED_OVER}." in planned["notes"]
    assert f"1 {PASSED_OVER}." in world.cli("run", "0").stderr
    assert f"1 {PASSED_OVER}." in world.cli("status").output
    assert [shard["episodes"] for shard in world.json("status", "--json")["shards"]] == list(map(len, SHARDS))
    assert len(world.rows("FROM manifest")) == len(world.rows("FROM inventory")) == sum(map(len, SHARDS))
    assert sorted(tree(world.home / FLOWS)) == [Path(FIRST).name, Path(SECOND).name]
    world.cli("verify")


@pytest.mark.parametrize(("command", "folder"), WRITERS)
def test_other_files_and_folders_in_a_package_are_passed_over(world, template, command, folder):
    listed = ["README.md", f"{FLOWS}/depth_320x180.json", f"{FLOWS}/a.b+c+2023-06-01-09h-00m-00s_flows.h5"]
    unlisted = [f"{FLOWS}/._x_flows.h5", flows_name(JITTERY.uuid), "\x1b[31m" + "long" * 99, "\udcff", "README.md"]
    others = [member(name, bytes(2_000_000)) for name in (*listed, *unlisted)]
    tar = tar_of([member(f"{FLOWS}/logs", kind=tarfile.DIRTYPE), *others, *flows(template, FIRST, SECOND)])
    publish(world, zstandard.compress(tar), members=[*listed, FIRST, SECOND, "absent.txt"], member_count=1)
    assert f"8 {PASSED_OVER}." in world.cli(*command).stderr
    assert sorted(tar_keys(folder)) == IN_S0
    assert set(tree(world.home / "droid")) <= set(tree(template.home / "droid")) and not world.flows(JITTERY).exists()


@pytest.mark.parametrize(("command", "folder"), WRITERS)
def test_a_flows_file_that_the_package_lacks_costs_its_episode(world, hub, template, command, folder):
    publish(world, zstandard.compress(tar_of(flows(template, FIRST))))
    for downloads in ([S0], []):
        said = world.cli(*command, status=0 if command[0] == "run" else 1).stderr
        assert (tar_keys(folder), hub.downloads()) == (PLAIN.clip_ids, downloads)
        assert "break the contract" in said or "its package lacks its flows file" in said
    assert HOSTILE.uuid in world.cli("lineage", "0").stdout
    assert "lacks its flows file" in world.cli("preview", HOSTILE.uuid, "-o", "x.png", status=1).stderr
    world.cli("verify"), world.cli("snapshot", "create", "v1"), world.cli("snapshot", "checkout", "v1", "--out", "v1")
    assert tar_keys("v1") == PLAIN.clip_ids


def test_an_episode_that_two_shards_hold_stays_with_the_first(world):
    world.republish([SHARDS[0], [*SHARDS[1], PLAIN]])
    assert f"2 {PASSED_OVER}." in world.cli("run", "--all").stderr
    assert world.exported() == EXPORTED and Dataset().shard_of(PLAIN.uuid) == S0
    world.cli("snapshot", "create", "v1"), world.cli("snapshot", "export", "v1", "-o", "v1.gz")
    world.cli("evict", "1")
    assert world.flows(PLAIN).exists()
    world.cli("snapshot", "import", "v1.gz", "--name", "back"), world.cli("snapshot", "checkout", "back", "--out", "o")
    assert sorted(tar_keys("o")) == EXPORTED


def test_a_tree_as_nvidias_script_leaves_it_is_adopted_and_must_add_up(world, template):
    shutil.copytree(template.home / FLOWS, f"restored/{FLOWS}")
    (stray := Path("restored", STRAY_FILE)).write_bytes(bytes(STRAY_BYTES + 1))
    world.set(restored=Path("restored").absolute())
    assert "total size" in world.cli("run", "0", status=1).stderr
    os.truncate(stray, STRAY_BYTES)
    assert f"1 {PASSED_OVER}." in world.cli("run", "0").stderr and world.exported() == IN_S0


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "odd",
    [
        {"optimization_summary": [1]},
        {"optimization_summary": {"final_loss": "low", "initial_loss": 10**400}},
        {"error_info": {"optimized_extrinsics": "none"}, "\ud800": {"optimized_extrinsics": np.eye(4).tolist()}},
    ],
)
def test_an_odd_value_in_a_cameras_file_costs_only_itself(world, odd):
    files = {cameras_name(s.uuid): SyntheticEpisode(s).cameras_file() for specs in SHARDS for s in specs}
    files[cameras_name(PLAIN.uuid)] = json.dumps(json.loads(files[cameras_name(PLAIN.uuid)]) | odd).encode()
    files[cameras_name(HOSTILE.uuid)] = json.dumps({"scene_path": "\ud800"}).encode()
    files |= {
        cameras_name(JITTERY.uuid): b"[]",
        f"{CAMERAS}/index.csv": b"",
        f"{CAMERAS}/{'x' * 300}_cameras.json": b"",
    }
    write_package(world.hub, CAMERAS, files.items())
    assert f"3 {PASSED_OVER}." in world.cli("plan").stderr
    assert world.column(f"SELECT success FROM inventory WHERE episode_uuid = '{PLAIN.uuid}'") == [True]
    said = world.cli("run", "0-1").stderr
    assert "1 episodes have no readable cameras file" in said and world.exported() == EXPORTED
    assert set(world.column(f"SELECT extrinsic_error FROM views WHERE clip_id = '{PLAIN.clip_ids[0]}'")) == {0}


def add_what_nobody_reads(file):
    h5py.h5a.create(file.id, b"unreadable", h5py.h5t.UNIX_D64LE, h5py.h5s.create(h5py.h5s.SCALAR))
    file.attrs.update({b"\xff": 1, "empty": h5py.Empty("f"), "nan": np.nan, "reference": file.ref, "z": 1j})
    file[b"\xfe"], file["notes"], file["dangling"] = 1, "text", h5py.SoftLink("/nowhere")
    file["0:11/extra"], file["0:11/camera_1_wrist/scene_flows"], file["0:11/camera_20000001_ext/more"] = 1, 2, 3


def test_keys_and_attributes_that_nobody_reads_cost_nothing(world, template):
    world.republish([SHARDS[0]], edit_plain(add_what_nobody_reads))
    world.cli("run", "0")
    assert tree(world.home / "wds").items() <= tree(template.home / "wds").items() and world.exported() == IN_S0
    world.cli("subset", "--where", "true", "--format", "h5", "--out", "out")
    assert Dataset("out").episode(PLAIN.uuid).task == PLAIN.task
    world.cli("snapshot", "create", "v1", "--with-data")
    world.cli("snapshot", "checkout", "v1", "--format", "h5", "--out", "v1")


def edit_plain(change):
    def edit(spec, path):
        if spec == PLAIN:
            with h5py.File(path, "r+") as file:
                change(file)

    return edit


def lengthen_joints(file):
    file["5:16/joint_positions"] = np.tile(file.pop("5:16/joint_positions"), (2, 1))


def replace_with_a_number(file):
    del file["5:16"]
    file["5:16"] = 1


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.pop("5:16/joint_positions"),
        lambda file: file.move("5:16", "05:16"),
        lengthen_joints,
        replace_with_a_number,
    ],
)
def test_a_clip_that_cannot_be_compared_blocks_no_shard_and_is_never_exported(world, change):
    world.republish(edit=edit_plain(change))
    said = world.cli("run", "0-1", "--allow-unverified", "true").stderr
    assert "1 clips or episodes break the contract" in said
    assert sorted(tar_keys(world.home / "wds", "*")).count(PLAIN.clip_ids[0]) == 1
    assert set(EXPORTED) - set(world.exported()) == {PLAIN.clip_ids[1]} and "05:16" not in str(world.exported())


def test_an_episode_with_no_joints_costs_no_other_though_it_is_most_of_its_shard(world):
    world.republish(
        [SHARDS[0]], edit_plain(lambda file: [file.pop(f"{key}/joint_positions") for key in PLAIN.clip_keys])
    )
    assert world.build().exported() == HOSTILE.clip_ids


def test_tars_of_gzipped_arrays_are_priced_at_their_size(world):
    world.republish([[replace(PLAIN, tracks=20_000, gzipped=True)], [replace(HOSTILE, tracks=20_000)]])
    for shard, folder in (("0", "test"), ("1", "train")):
        command = ["run", shard, "--keep", "training"]
        priced = world.json(*command, "--dry-run", "--json")["keep_bytes"]
        world.cli(*command)
        assert priced == pytest.approx(sum(tar.stat().st_size for tar in world.home.glob(f"wds/{folder}/*")), rel=0.05)


def test_a_recording_past_the_limit_costs_its_episode(world, bucket, monkeypatch):
    monkeypatch.setattr("pointworld_assets.droid.trajectories.MOST_TRAJECTORY_BYTES", 500_000)
    os.truncate(world.trajectory(HOSTILE), 500_001)
    assert world.build().states() == SETTLED and set(EXPORTED) - set(world.exported()) == set(HOSTILE.clip_ids)
    [reason] = world.column(f"SELECT DISTINCT reason FROM alignment WHERE episode_uuid = '{HOSTILE.uuid}'")
    assert "larger than the limit" in reason and world.states()[S1] == "done"
