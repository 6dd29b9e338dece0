import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from pointworld_assets import Dataset, Episode, PointWorldError, build_definitions
from pointworld_assets.clips.snapshot_store import Blobs
from pointworld_assets.droid.flows import Camera, Clip, declared_arrays
from tests.processes import killed
from tests.world import (
    COMMAND,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    SHARDS,
    SHORT,
    data_files,
    flip_byte,
    tar_keys,
    tree,
    wait_until,
)

COLOURS = "camera_20000001_ext/scene_colors"


def snapshot(world, *arguments, status=0):
    return world.cli("snapshot", *arguments, status=status)


def store_size(world):
    return sum(path.stat().st_size for path in (world.home / "snapshots").rglob("*") if path.is_file())


def checked_out(world, name, *options):
    shutil.rmtree("out", ignore_errors=True)
    snapshot(world, "checkout", name, "--out", "out", *options)
    return data_files("out")


def recolour(*clip_ids):
    def edit(spec, path):
        with h5py.File(path, "r+") as file:
            for clip_id in set(clip_ids) & set(spec.clip_ids):
                file[clip_id.rpartition("-")[2]][COLOURS][0] //= 2

    return edit


def assert_same_clip(found, expected):
    assert list(found.cameras) == list(expected.cameras)
    for one, other in ((found, expected), *zip(found.cameras.values(), expected.cameras.values(), strict=True)):
        is_clip = isinstance(one, Clip)
        for name in [array.name for array in declared_arrays(Clip if is_clip else Camera)] + ["initial_rgb"] * (
            not is_clip
        ):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name), strict=True)


@pytest.mark.slow
def test_unchanged_clips_add_under_1_percent_and_1_percent_changed_under_3(world):
    shards = [
        [replace(PLAIN, number=100 + 4 * shard + n, frames=131, cameras=1, tracks=400) for n in range(4)]
        for shard in range(2)
    ]
    clips = [clip for specs in shards for spec in specs for clip in spec.clip_ids]
    assert len(clips) == 200
    world.republish(shards)
    snapshot(world.build(), "create", "one", "--with-data")
    first = store_size(world)
    assert "; 0 chunks written" in snapshot(world, "create", "two", "--with-data").stdout
    second = store_size(world)
    assert second - first < 0.01 * first
    world.republish(shards, recolour(clips[17], clips[160]))
    snapshot(world.build(), "create", "three", "--with-data")
    assert 0 < store_size(world) - second < 0.03 * first
    assert world.json("snapshot", "diff", "two", "three", "--json")["changed"] == [clips[17], clips[160]]


def test_with_data_it_comes_back_byte_for_byte_after_all_else_is_deleted(built, template):
    snapshot(built, "create", "v1", "--with-data")
    for folder in (built.hub, built.raw, *(path for path in built.home.iterdir() if path.name != "snapshots")):
        shutil.rmtree(folder)
    built.set(split="episode:1", tar_size="2MB")
    assert checked_out(built, "v1") == tree(template.home / "wds")
    assert Path("out/LICENSE.txt").exists()
    checked_out(built, "v1", "--format", "h5")
    stored, live = Dataset(at="v1"), Dataset(template.home)
    for spec in (PLAIN, SHORT):
        for episode in (Episode(f"out/{spec.uuid}_flows.h5"), stored.episode(spec.uuid)):
            assert episode.attributes == live.episode(spec.uuid).attributes
            for found, expected in zip(episode.clips, live.episode(spec.uuid).clips, strict=True):
                assert_same_clip(found, expected)
    assert stored.episodes() == live.episodes()
    assert stored.table("views").equals(live.table("views"))
    assert stored.calibration(PLAIN.uuid).final_loss == live.calibration(PLAIN.uuid).final_loss


def test_without_data_it_comes_from_disk_or_the_pinned_revision_and_is_verified(world, hub, template):
    snapshot(world.build(), "create", "v1")
    expected = tree(template.home / "wds")
    assert store_size(world) < 200_000
    for gone, fetches in ((None, 0), ("wds", 0), ("droid", 2)):
        shutil.rmtree(world.home / str(gone), ignore_errors=True), hub.requests.clear()
        assert (checked_out(world, "v1"), len(hub.asked_for(f"{hub.commit}/droid"))) == (expected, fetches)
        shutil.rmtree("out")  # It would serve as a source.
    world.cli("evict", "--all")
    with pytest.raises(PointWorldError, match="snapshot checkout"):
        _ = Dataset(at="v1").clip(PLAIN.clip_ids[0]).joint_positions
    world.republish(edit=recolour(PLAIN.clip_ids[1]))
    hub.commit = "b" * 40
    assert f"lacks {S0}" in snapshot(world.build(), "checkout", "v1", "--out", "other", status=1).stderr
    assert not list(Path("other").glob(f"*/{S0}*"))


def test_list_diff_and_query_at_a_name_or_a_time(built):
    snapshot(built, "create", "v1", "-m", "first \x1b[2J")
    built.republish(
        [[PLAIN, replace(HOSTILE, task="new")], [JITTERY, replace(SHORT, number=9)]], recolour(PLAIN.clip_ids[2])
    )
    snapshot(built.build(), "create", "v2")
    first, second = built.json("snapshot", "list", "--json")
    assert (first["parent"], second["parent"], second["settings"]["split"]) == (None, "v1", "episode:0.5")
    assert second["revision"] == built.project().release.revision != first["revision"]
    assert r"first \x1b[2J" in snapshot(built, "list").stdout
    assert built.json("snapshot", "diff", "v1", "v2", "--json") == {
        "added": replace(SHORT, number=9).clip_ids,
        "removed": SHORT.clip_ids + SHARDS[1][2].clip_ids,
        "changed": [PLAIN.clip_ids[2], *HOSTILE.clip_ids],
    }
    readable = snapshot(built, "diff", "v1", "v2").stdout
    assert f"~ {PLAIN.clip_ids[2]}: camera_20000001_ext_scene_colors\n" in readable
    assert f"~ {HOSTILE.clip_ids[0]}: clips.task\n" in readable
    for at, count in (("v1", 11), (first["time"], 11), (second["time"][:10], 10)):
        assert built.json("query", "SELECT count(*) n FROM clips", "--at", at, "--format", "json") == [{"n": count}]
    built.cli("query", "SELECT 1", "--at", "2001-01-01", status=1)


def test_where_narrows_the_tables_and_the_data(built):
    snapshot(built, "create", "beta", "--where", "lab = 'Beta' AND start_frame = 0", "--with-data")
    checked_out(built, "beta")
    clips = [HOSTILE.clip_ids[0], SHORT.clip_ids[0]]
    assert sorted(tar_keys("out")) == clips
    stored = Dataset(at="beta")
    assert (sorted(stored.table("alignment").clip_id), stored.episodes()) == (clips, [HOSTILE.uuid, SHORT.uuid])
    snapshot(built, "create", "all")
    assert "another checkout" in snapshot(built, "checkout", "all", "--out", "out", status=2).stderr


def test_names_are_checked_and_never_overwritten_and_stale_data_is_not_recorded(built):
    snapshot(built, "create", "v1")
    before = tree(built.home / "snapshots")
    assert "never overwritten" in snapshot(built, "create", "v1", "--with-data", status=1).stderr
    snapshot(built, "create", "../v2", status=2)
    snapshot(built, "create", "v2", "--where", "false", status=1)
    built.spoil_trajectory(JITTERY)
    assert "not current" in snapshot(built, "create", "v2", "--with-data", status=1).stderr
    assert tree(built.home / "snapshots") == before
    assert "since refused" in snapshot(built.build(), "checkout", "v1", "--out", "out").stderr


def test_delete_frees_only_what_no_other_snapshot_uses(built):
    snapshot(built, "create", "alpha", "--where", "lab = 'Alpha'", "--with-data")
    before = tree(built.home / "snapshots")
    snapshot(built, "create", "all", "--with-data"), snapshot(built, "delete", "all")
    assert tree(built.home / "snapshots") == before
    snapshot(built, "delete", "alpha"), snapshot(built, "delete", "alpha", status=1)
    assert store_size(built) == 0


@pytest.mark.slow
def test_delete_is_safe_beside_a_create_that_reuses_its_blobs_and_readers_do_not_wait(built, template):
    snapshot(built, "create", "old", "--with-data")
    home = built.project().home
    with home.lock("shard-000001"):  # Holds the create up after its first shard.
        create = subprocess.Popen([*COMMAND, "snapshot", "create", "new", "--with-data"])
        wait_until((built.home / "snapshots/unswept").exists)
        assert checked_out(built, "old") == tree(template.home / "wds")
        delete = subprocess.Popen([*COMMAND, "snapshot", "delete", "old"])
        with pytest.raises(subprocess.TimeoutExpired):
            delete.wait(3)
    assert (create.wait(), delete.wait()) == (0, 0)
    built.cli("verify")


def test_verify_names_the_snapshots_of_a_damaged_blob_and_run_repairs_it(built):
    snapshot(built, "create", "tables")
    light = dict(Blobs(built.home))
    snapshot(built, "create", "one", "--with-data"), snapshot(built, "create", "two", "--with-data")
    before = tree(built.home / "snapshots")
    chunk = next(path for sha256, path in Blobs(built.home) if sha256 not in light)
    flip_byte(chunk)
    assert built.cli("verify", status=1).stdout.rstrip().endswith("snapshots one, two")
    for path in light.values():
        path.unlink()
    assert "snapshots tables, one, two" in built.cli("verify", status=1).stdout
    built.cli("run", "0"), built.cli("verify")
    assert tree(built.home / "snapshots") == before
    flip_byte(chunk)
    assert "; 1 chunks written" in snapshot(built, "create", "three", "--with-data", "--compare-bytes").stdout
    built.cli("verify")


def test_nothing_is_freed_while_a_manifest_is_unreadable_and_a_newer_one_is_refused(built):
    snapshot(built, "create", "one", "--with-data"), snapshot(built, "create", "two")
    path, blobs = built.home / "snapshots/versions/one.json", dict(Blobs(built.home))
    content = path.read_text()
    path.write_text(content.replace('"format":2', '"format":3'))
    for arguments in (["list"], ["create", "three"], ["checkout", "one", "--out", "out"], ["delete", "two"]):
        assert "format version 3" in snapshot(built, *arguments, status=1).stderr
    path.write_text(content[:-9])
    assert "nothing was freed" in snapshot(built, "delete", "two", status=1).stderr
    assert dict(Blobs(built.home)) == blobs


def test_the_asset_takes_its_name_from_its_config(built):
    definitions = build_definitions()
    config = {"ops": {"snapshots": {"config": {"name": "from-the-ui", "where": f"shard_id = '{S0}'"}}}}
    job = definitions.resolve_implicit_global_asset_job_def()
    assert job.execute_in_process(config, asset_selection=[definitions.get_assets_def("snapshots").key]).success
    assert len(Dataset(at="from-the-ui").table("clips")) == 6


@pytest.mark.slow
def test_kills_at_20_points_of_create_and_delete_leave_earlier_snapshots_whole(built):
    snapshot(built, "create", "kept", "--with-data")
    kept = checked_out(built, "kept")
    built.republish([[replace(PLAIN, tracks=700), HOSTILE], *SHARDS[1:]])
    for folder in ("wds", "droid"):  # So that only the store can give `kept` back.
        shutil.rmtree(built.home / folder)
    built.build()
    alone = tree(built.home / "snapshots")
    create, delete = ("snapshot", "create", "victim", "--with-data"), ("snapshot", "delete", "victim")
    built.cli(*create), built.cli(*delete)  # The first one also notes the commands' digests.
    changes = {create: killed(0, *create), delete: killed(0, *delete)}
    rng = random.Random(0)
    for command in (create, delete):
        for point in rng.sample(range(1, changes[command] + 1), 10):
            if command == delete:
                built.cli(*create)
            killed(point, *command)
            assert checked_out(built, "kept") == kept
            built.cli("verify")
            snapshot(built, "create", "next", "--with-data")
            assert checked_out(built, "next") == tree(built.home / "wds")
            for version in built.json("snapshot", "list", "--json")[1:]:
                snapshot(built, "delete", version["name"])
            assert (tree(built.home / "snapshots"), tree(built.home / "staging")) == (alone, {})
