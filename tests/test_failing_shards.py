"""One shard's failure costs that shard, and the command says how to go on without it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pointworld_assets import ClipLoader, Dataset, PointWorldError
from pointworld_assets.workspace.workers import DEFAULT_WORKERS
from tests.test_measurements import measure
from tests.test_route import MANY
from tests.world import S0, S1, S2, data_files, flip_byte, invoke, tar_keys, way_past

S3 = "shard-000003"
FOREVER = [503] * 1000


@pytest.fixture
def world(world):
    world.republish(MANY)
    return world


def clips_of(*shard_ids):
    return sorted(one for shard_id in shard_ids for spec in MANY[int(shard_id[-1])] for one in spec.clip_ids)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("damaged", [S0, S1, S2, S3])
@pytest.mark.parametrize("quota", [["--limit", 24], ["--limit", 99, "--balance", "lab"], []])
def test_a_damaged_package_costs_its_shard_and_the_named_command_ends_the_subset(world, hub, quota, damaged):
    flip_byte(world.part(damaged))
    command = [
        "subset",
        "--find",
        r"regexp_matches(lab, '\bMany\b')",
        *quota,
        "--split",
        "episode:0",
        "--out",
        "my clips",
    ]
    result = invoke(*command)
    said, is_needed = result.stderr, damaged in hub.downloads()
    assert result.exit_code == is_needed and (is_needed or 24 in quota)
    assert len(tar_keys("my clips")) == (24 if 24 in quota else 27)
    assert set(tar_keys("my clips")).isdisjoint(clips_of(damaged))
    if is_needed:
        written = data_files("my clips")
        assert "sha256" in said and way_past(said) == [*map(str, command), "--exclude", damaged]
        assert f"Left out {damaged}" in world.cli(*way_past(said)).stderr
        assert (hub.downloads(), data_files("my clips")) == ([], written)
    assert len(ClipLoader("my clips", split="train", batch_size=1)) == len(tar_keys("my clips"))


def test_the_subset_without_a_shard_is_the_same_in_a_new_home(world):
    flip_byte(world.part(S1))
    command = ["subset", "--find", "true", "--limit", 25, "--per-episode", 3, "--out"]
    world.cli(*command, "first", "--exclude", S1), shutil.rmtree(world.home)
    quota = {"find": "true", "limit": 25, "per_episode": 3}
    Dataset().subset(**quota, exclude=[S1], out="second")
    Path("third.yaml").write_text(f"{{find: 'true', limit: 25, per_episode: 3, exclude: {S1}}}")
    world.cli("subset", "third.yaml", "--out", "third")
    assert data_files("first") == data_files("second") == data_files("third") and len(tar_keys("first")) == 25
    world.cli("subset", "--from", "first", "--exclude", S0, "--out", "fourth")
    assert set(tar_keys("fourth")) == set(tar_keys("first")) - set(clips_of(S0)) != set(tar_keys("first"))
    with pytest.warns(UserWarning, match=f"{S1}.* to exclude="):
        assert Dataset().subset(find="true", out="fifth")["failed_shards"] == [S1]


@pytest.mark.parametrize("mistyped", ["2", f"lists/{S2}"])
def test_an_absent_list_is_not_taken_for_a_shard(world, mistyped):
    assert "Cannot read" in world.cli("subset", "--find", "true", "--exclude", mistyped, "--out", "o", status=2).stderr


def test_chunks_finish_only_once_all_of_them_leave_the_shard_out(world):
    flip_byte(world.part(S1))
    chunks = [["subset", "--find", "true", "--out", "out", "--chunk", chunk] for chunk in ("1/2", "2/2")]
    sound, failing = sorted(chunks, key=lambda chunk: S1 in world.cli(*chunk, "--dry-run").stdout)
    said = world.cli(*failing, status=1).stderr
    assert "Every chunk needs the same --exclude" in said
    world.cli(*way_past(said)), world.cli(*sound, status=1)
    with pytest.raises(PointWorldError):
        ClipLoader("out", split="train", batch_size=1)
    world.cli(*sound, "--exclude", S1)
    assert sorted(Dataset("out").table("clips")["clip_id"]) == sorted(tar_keys("out")) == clips_of(S0, S2, S3)


def test_the_way_past_works_after_the_end_of_the_options(world):
    flip_byte(world.part(S1)), Path("-list").write_text("\n".join(clips_of(S0, S1)))
    world.cli(*way_past(world.cli("subset", "--out", "out", "--", "-list", status=1).stderr))
    assert sorted(tar_keys("out")) == clips_of(S0)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("quota", [[], ["--limit", 99]])
def test_workers_share_the_count_of_failures(world, hub, quota):
    world.republish([[replace(MANY[0][0], number=number, frames=11)] for number in range(9)])
    for part in world.hub.glob("*/*/shard-*/*"):
        flip_byte(part)
    assert (
        "3 shards in a row"
        in world.cli("subset", "--find", "true", *quota, "--workers", DEFAULT_WORKERS, "--out", "out", status=1).stderr
    )
    assert 3 <= len(hub.downloads()) <= 2 + DEFAULT_WORKERS


def test_leaving_a_shard_out_deletes_none_of_its_clips(world):
    world.cli("subset", "--find", "true", "--limit", 36, "--out", "out")
    flip_byte(world.part(S1))
    world.cli("subset", "--find", "true", "--limit", 35, "--exclude", S1, "--out", "out")
    assert sorted(tar_keys("out")) == clips_of(S0, S2, S3)
    world.cli("subset", "--find", "true", "--out", "out")
    assert len(tar_keys("out")) == 36


def test_a_condition_that_compares_clips_names_the_way_past_too(world):
    flip_byte(world.part(S1))
    where = "clip_id IN (SELECT clip_id FROM clips ORDER BY 1 DESC LIMIT 20)"
    said = world.cli("subset", "--find", "true", "--where", where, "--out", "out", status=1).stderr
    world.cli(*way_past(said))
    assert sorted(tar_keys("out")) == clips_of(S0, S2, S3)[-20:]


@pytest.mark.one_quick_case
@pytest.mark.parametrize("imported", [False, True])
def test_a_checkout_writes_the_other_shards_and_names_the_way_past(world, hub, imported):
    world.cli("run", "--all", "--keep", "tables"), world.cli("snapshot", "create", "v1")
    if imported:
        world.cli("snapshot", "export", "v1", "-o", "v1.gz"), shutil.rmtree(world.home)
        world.cli("snapshot", "import", "v1.gz")
    sound = world.part(S0).read_bytes()
    flip_byte(world.part(S0))
    said = world.cli("snapshot", "checkout", "v1", "--out", "out", status=1).stderr
    assert "sha256" in said and sorted(tar_keys("out")) == clips_of(S1, S2, S3)
    with pytest.raises(PointWorldError):
        ClipLoader("out", split="train", batch_size=1)
    hub.downloads()
    assert "not the whole snapshot" in world.cli(*way_past(said)).stderr
    assert len(Dataset("out").table("clips")) == 27 and hub.downloads() == []
    world.part(S0).write_bytes(sound)
    assert "the same as the snapshot's" in world.cli("snapshot", "checkout", "v1", "--out", "out").stderr
    assert hub.downloads() == [S0]
    world.cli("snapshot", "checkout", "v1", "--out", "out", "--exclude", "0-3", status=2)
    assert (
        "has no shard-000009"
        in world.cli("snapshot", "checkout", "v1", "--out", "out", "--exclude", 9, status=2).stderr
    )


def test_three_damaged_packages_in_a_row_end_the_downloads(world, hub):
    for shard_id in (S0, S1, S2, S3):
        flip_byte(world.part(shard_id))
    said = world.cli("subset", "--find", "true", "--limit", 5, "--out", "out", status=1).stderr
    assert "3 shards in a row" in said and way_past(said).count("--exclude") == len(hub.downloads()) == 3


def test_packages_that_were_never_copied_do_not_end_a_limit(world):
    for shard_id in (S0, S1, S2):
        world.part(shard_id).unlink()
    world.cli("subset", "--find", "true", "--limit", 99, "--out", "out", status=1)
    assert sorted(tar_keys("out")) == clips_of(S3)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(
    ("command", "folder"),
    [
        (["subset", "--find", "true", "--workers", 1, "--out", "out"], "out"),
        (["subset", "--find", "true", "--limit", 99, "--out", "out"], "out"),
        (["run", "--all"], "world/home/wds"),
    ],
)
def test_a_recording_that_always_fails_costs_its_shard_and_no_second_download(
    world, hub, bucket, command, folder, measured
):
    if measured:
        measure(world)
    bucket.fail(MANY[0][1].folder, *FOREVER)
    assert "HTTP 503" in world.cli(*command, status=1).stderr
    assert (sorted(tar_keys(folder)), hub.downloads()) == (clips_of(S1, S2, S3), [S0, S1, S2, S3])
    bucket.faults.clear()
    world.cli(*command)
    assert (len(tar_keys(folder)), hub.downloads()) == (36, [])


@pytest.mark.one_quick_case
@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("quota", [[], ["--limit", 99]])
def test_a_server_that_fails_for_every_recording_costs_one_download(world, hub, bucket, quota, measured):
    if measured:
        measure(world)
    bucket.fail("trajectory.h5", *FOREVER)
    said = world.cli("subset", "--find", "true", *quota, "--workers", 1, "--out", "out", status=1).stderr
    assert "HTTP 503" in said and "--exclude" not in said and len(hub.downloads()) == 1


def test_a_recording_that_always_fails_costs_a_checkout_only_its_own_actions(world, bucket):
    world.cli("run", "--all"), world.cli("snapshot", "create", "v1")
    shutil.rmtree(world.home / "trajectories"), bucket.fail(MANY[0][0].folder, *FOREVER)
    assert "3 clips have no actions" in world.cli("snapshot", "checkout", "v1", "--out", "out").stderr
