import json
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointworld_assets.datasets.chunks import Chunk
from pointworld_assets.tables.parquet import read_rows
from tests.test_export import read_as_the_trainer_does
from tests.world import (
    BESIDE_SHIFTED,
    COMMAND,
    EMPTY,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    SHIFTED,
    SHORT,
    UNRECORDED,
    folder_samples,
    tar_keys,
    tree,
    wait_until,
)

CHOSEN = [PLAIN.clip_ids[1], *HOSTILE.clip_ids, JITTERY.clip_ids[2]]


def subset(world, entries, *options, out="out", status=0):
    Path("list.txt").write_text("\n".join(entries))
    world.cli("subset", "list.txt", "--out", out, *options, status=status)
    return json.loads(Path(out, "report.json").read_text())


def data(folder):
    """Of a folder, or of the files in a bucket. The report has times in it."""
    files = folder if isinstance(folder, dict) else tree(folder)
    return {name: digest for name, digest in files.items() if not name.startswith((".", "report"))}


def reasons(report):
    return {item["id"]: item["reason"] for item in report["missing"]}


def test_only_the_needed_shards_are_fetched_and_nothing_else_is_kept(world, hub, bucket, template):
    hub.cdn.fail(f"{S0}/package", 503, "cut")
    report = subset(world, [PLAIN.clip_ids[1], HOSTILE.uuid])
    assert read_as_the_trainer_does(Path("out")) == {"train": HOSTILE.clip_ids, "test": PLAIN.clip_ids[1:2]}
    assert folder_samples("out") == [s for s in folder_samples(template.home / "wds") if s["__key__"] in CHOSEN[:3]]
    assert (report["expected"], report["found"], report["missing"]) == (3, 3, [])
    assert report["bytes"] == report["shards"][0]["bytes"] > 2 << 20
    assert len(hub.asked_for("/shard-")) == len(hub.asked_for(S0))
    assert not list(Path().rglob("*_flows.h5"))
    assert Path("out/LICENSE.txt").read_bytes() == (world.hub / "LICENSE.txt").read_bytes()


@pytest.mark.one_quick_case
@pytest.mark.parametrize("keep", ["all", "training"])
def test_what_is_on_disk_is_used_first_and_gives_the_same_bytes(world, hub, keep):
    subset(world, CHOSEN, out="fetched")
    world.set(keep=keep), world.build(), hub.requests.clear()
    assert subset(world, CHOSEN)["fetched_bytes"] == 0
    assert (data("out"), hub.requests) == (data("fetched"), [])


@pytest.mark.parametrize("run_first", [False, True])
def test_every_missing_id_has_its_reason_and_the_rest_is_written(world, run_first):
    if run_first:
        world.build()
    missing = {
        "Nowhere+0+2023-01-01-00h-00m-00s-0:11": "unknown episode",
        "typo": "unknown episode",
        f"{PLAIN.uuid}-1:12": "no such clip",
        EMPTY.uuid: "no such clip",
        **dict.fromkeys([*UNRECORDED.clip_ids, SHIFTED.clip_ids[0]], "withheld by the gate"),
    }
    report = subset(world, [*SHORT.clip_ids, *missing], status=1)
    assert (reasons(report), report["expected"], report["found"]) == (missing, 7, 1)
    assert tar_keys("out") == SHORT.clip_ids


def test_a_shard_found_to_be_blocked_gives_nothing_from_then_on(world):
    assert subset(world, BESIDE_SHIFTED.clip_ids, "--trajectories", "none")["found"] == 1
    world.set(trajectories=world.raw), world.build()
    assert set(reasons(subset(world, BESIDE_SHIFTED.clip_ids, status=1)).values()) == {"withheld by the gate"}
    assert tar_keys("out") == []


def test_a_rerun_asks_again_for_a_garbled_trajectory(world, bucket):
    bucket.fail(PLAIN.folder, "garble")
    assert [subset(world, CHOSEN, status=status)["found"] for status in (1, 0)] == [3, 4]


def test_a_chunks_own_folder_gives_up_shards_that_went_to_another_chunk(world):
    entries = [*CHOSEN, *BESIDE_SHIFTED.clip_ids]
    world.set(misfit_share=0.25)
    for count in (2, 3):
        for n in range(count):
            subset(world, entries, "--chunk", f"{n}/{count}", out=f"part{n}")
    assert sorted(key for n in range(3) for key in tar_keys(f"part{n}")) == sorted(entries)


def test_absent_recordings_withhold_only_their_own_episodes_from_a_subset(built):
    mine = built.home / "subsets/mine"
    subset(built, CHOSEN, out=mine)
    built.trajectory(PLAIN).unlink()
    assert built.build().states()[S0] == "blocked" and CHOSEN[0] not in tar_keys(mine)
    assert reasons(subset(built, CHOSEN, out=mine, status=1)) == {CHOSEN[0]: "withheld by the gate"}
    assert sorted(tar_keys(mine)) == sorted(CHOSEN[1:])


def test_a_rerun_notices_a_replaced_trajectory(built):
    subset(built, CHOSEN)
    built.spoil_trajectory(PLAIN)
    assert subset(built, CHOSEN, status=1)["found"] == len(tar_keys("out")) == 1


def test_the_checksum_covers_the_episodes_that_are_not_kept(world):
    world.edit_manifest(lambda manifest: manifest["shards"][0]["parts"][0].update(sha256="0" * 64))
    report = subset(world, [PLAIN.clip_ids[0], *SHORT.clip_ids], status=1)
    assert "sha256" in report["missing"][0]["detail"]
    assert tar_keys("out") == SHORT.clip_ids


def test_a_rerun_skips_finished_shards_with_true_counts_and_follows_a_changed_list(world, hub):
    subset(world, CHOSEN), hub.requests.clear()
    again = subset(world, [*CHOSEN, JITTERY.clip_ids[0]])
    assert [(shard["skipped"], shard["found"]) for shard in again["shards"]] == [(True, 3), (False, 2)]
    assert not hub.asked_for(S0)
    subset(world, SHORT.clip_ids), subset(world, SHORT.clip_ids, out="fresh")
    assert data("out") == data("fresh")


def test_chunks_add_up_to_the_whole_in_their_own_folders_or_in_one(world):
    entries = [*CHOSEN, *BESIDE_SHIFTED.clip_ids, "typo"]
    world.set(misfit_share=0.25)
    whole = subset(world, entries, out="whole", status=1)
    parts = [subset(world, entries, "--chunk", f"{n}/2", out=f"part{n}", status=int(n == 2)) for n in (1, 2)]
    # Each describes its own clips.
    described = {name: data("whole")[name] for name in ("README.md", "clips.parquet", "recipe.yaml")}
    assert data("part1") | data("part2") | described == data("whole")
    rows = {name: read_rows(Path(name, "clips.parquet")) for name in ("part1", "part2", "whole")}
    assert sorted(rows["part1"] + rows["part2"], key=lambda row: row["shard_id"]) == rows["whole"]
    assert sorted(tar_keys("part1") + tar_keys("part2")) == sorted(tar_keys("whole"))
    assert all(part["found"] for part in parts)
    shared = [subset(world, entries, "--chunk", f"{n}/2", status=1) for n in (0, 1)][-1]
    assert data("out") == data("whole")
    for name in ("expected", "found", "bytes"):
        assert parts[0][name] + parts[1][name] == whole[name] == shared[name]


@given(st.lists(st.integers(1, 10**10), max_size=40), st.integers(1, 50))
def test_chunks_are_disjoint_complete_and_balanced(sizes, count):
    named = {f"shard-{n}": size for n, size in enumerate(sizes)}
    shares = [Chunk.parse(f"{n + 1}/{count}").shards(named) for n in range(count)]
    assert sorted(name for share in shares for name in share) == sorted(named)
    loads = [sum(named[name] for name in share) for share in shares]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@pytest.mark.slow
def test_a_killed_subset_resumes(world, hub):
    subset(world, CHOSEN, out="clean"), shutil.rmtree(world.home), hub.requests.clear()
    hub.cdn.fail(f"{S1}/package", "stall")
    with subprocess.Popen([*COMMAND, "subset", "list.txt", "--out", "out", "--workers", "1"]) as process:
        wait_until(lambda: not any(hub.cdn.faults.values()))
        process.kill()
    assert subset(world, CHOSEN)["found"] == 4
    assert (data("out"), len(hub.asked_for(S0))) == (data("clean"), 1)
    assert not list(Path("out").rglob("*.partial"))


def test_h5_output_holds_only_the_chosen_clips(world, template):
    subset(world, CHOSEN, "--format", "h5")
    assert len(list(Path("out").glob("*_flows.h5"))) == 3
    with h5py.File(f"out/{PLAIN.uuid}_flows.h5") as file, h5py.File(template.flows(PLAIN), locking=False) as original:
        assert (list(file), list(file["has_gripper_movement"].attrs)) == (["5:16", "has_gripper_movement"], ["5:16"])
        assert dict(file.attrs) == dict(original.attrs)
        for name in ("joint_torques", "camera_20000002_ext/scene_flows"):
            np.testing.assert_array_equal(file["5:16"][name], original["5:16"][name], strict=True)


def test_where_chooses_usable_clips_and_reads_nothing_but_the_tables(built, tmp_path):
    built.cli("subset", "--where", "lab <> 'Alpha' AND clip_id IN (SELECT clip_id FROM views)", "--out", "out")
    assert sorted(tar_keys("out")) == HOSTILE.clip_ids + SHORT.clip_ids
    (tmp_path / "private.csv").write_text("lab\nAlpha\n")
    for condition in ("lab IN (SELECT lab FROM 'private.csv')", "true; DROP VIEW clips", "nothing > 1"):
        built.cli("subset", "--where", condition, "--out", "other", status=2)
    assert "No usable clip" in built.cli("subset", "--where", "false", "--out", "other", status=1).stderr


def test_a_folder_that_holds_something_else_is_left_alone(built):
    before = tree(built.home / "wds")
    assert "not a subset's" in built.cli("subset", "--where", "true", "--out", built.home / "wds", status=2).stderr
    assert tree(built.home / "wds") == before
