"""What commit 7058630 stored still opens, and costs no download: its source has no shard's package."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest

from pointworld_assets import BlockedError, ClipLoader, Dataset
from pointworld_assets.workspace.files import digest_value
from tests.released.make_7058630 import BESIDE, EVICTED, FETCHED, FOUND, IN_BUCKET, SHIFTED, SUBSETS
from tests.test_actions import samples
from tests.test_released import opened, released_rows, unpack
from tests.world import tar_keys, tree, without_actions


@pytest.fixture
def expected():
    return unpack("7058630")


@pytest.fixture
def world(expected):
    return opened("home")


def clip_files(folder):
    return {path: path.stat().st_ino for name in ("*.tar", "*.h5") for path in Path(folder).rglob(name)}


def assert_resumes(folder, state, rest):
    loader = ClipLoader(folder, split="train", batch_size=1, seed=3, endless=True)
    loader.load_state_dict(state)
    assert [batch[0]["__key__"] for batch in islice(loader, 7)] == rest


def test_the_home_has_the_same_states_and_rows_and_nothing_is_redone(world, expected):
    times = world.receipt_times()
    files = world.outputs()
    for shard in expected["status"]["shards"][2:]:  # Subsets had judged only some of their episodes.
        shard["verdicts"] = None
    for found, then in zip(world.json("status", "--json")["shards"], expected["status"]["shards"], strict=True):
        assert [found[key] for key in ("state", "verdicts", "exported", "on_disk")] == [
            then[key] for key in ("state", "verdicts", "exported", "on_disk")
        ]
    assert list(world.states().values()) == ["done", "evicted", "missing", "blocked"]
    for table, rows in expected["rows"].items():
        assert released_rows(world, table) == rows != []
    world.cli("verify")
    assert "Nothing was missing or stale" in world.cli("run", "0").stderr
    assert (without_actions(world.outputs()), world.receipt_times()) == (files, times)


def test_every_folder_is_current_and_its_loaders_state_resumes(world, expected):
    before = clip_files(".")
    for name, choice in SUBSETS.items():
        assert world.json("subset", *choice, "--out", name, "--dry-run", "--json")["fetch_bytes"] == 0
        assert all(shard["skipped"] for shard in world.json("subset", *choice, "--out", name, "--json")["shards"])
    world.cli("mix", "mix.yaml", "-o", "mixed"), world.cli("snapshot", "checkout", "v1", "--out", "checkout")
    assert [clip.id for clip in Dataset().fetch(FETCHED.uuid).clips] == FETCHED.clip_ids
    assert clip_files(".") == before
    for folder in expected["loaders"].keys() - {IN_BUCKET}:
        assert_resumes(folder, *expected["loaders"][folder])
    assert Dataset("drawers").clip(FOUND.clip_ids[0]).instructions == ["Open the drawer"]


def test_every_folder_gains_its_actions_with_no_download(world):
    world.cli("run", "0"), world.cli("mix", "mix.yaml", "-o", "mixed")
    (
        world.cli("snapshot", "checkout", "v1", "--out", "checkout"),
        world.cli("subset", *SUBSETS["drawers"], "--out", "drawers"),
    )
    for folder in ("home/wds", "mixed", "checkout", "drawers"):
        found = samples(folder, ["action_joint_position", "joint_positions"]).values()
        assert found and all((one["action_joint_position"] == one["joint_positions"]).all() for one in found)


def test_a_state_is_traced_and_a_snapshot_is_handed_on(world, expected):
    Path("state.json").write_text(json.dumps(expected["loaders"]["drawers"][0]))
    world.cli("subset", "--from", "drawers", "--where", "start_frame > 0", "--out", "copy")
    world.cli("subset", "--from", "copy", "--out", "drawers")
    traced = world.json("lineage", "state.json", "--json")
    assert (traced["clips"], traced["chosen_by"]["find"]) == (FOUND.clip_ids, SUBSETS["drawers"][1])
    (
        world.cli("subset", *SUBSETS["graded"], "--out", "graded"),
        world.cli("snapshot", "create", "graded", "--from", "graded"),
    )
    world.cli("snapshot", "export", "v1", "-o", "v1.gz"), world.cli("snapshot", "import", "v1.gz", "--name", "back")
    world.cli("snapshot", "checkout", "back", "--out", "again")
    assert tree("again/train") == tree("checkout/train")


def test_a_subset_whose_shard_has_no_tables_is_trusted_only_under_its_own_recipe_and_can_be_narrowed(world):
    Path("one.txt").write_text(FOUND.clip_ids[1])
    assert (
        "is missing"
        in world.cli("subset", *SUBSETS["drawers"], "--out", "drawers", "--max-stride", "1", status=1).stderr
    )
    world.cli("subset", *SUBSETS["drawers"], "--out", "drawers", "--max-stride", "4")
    assert tar_keys("drawers") == FOUND.clip_ids
    world.cli("subset", "one.txt", "--from", "drawers", "--out", "one")
    assert tar_keys("one") == FOUND.clip_ids[1:]
    assert world.json("lineage", FOUND.clip_ids[1], "--json")["usable"]


def test_a_snapshot_of_a_shard_that_was_evicted_since_comes_from_a_subset(world):
    world.cli("subset", *SUBSETS["graded"], "--out", "graded")
    assert set(tar_keys("graded")) > set(EVICTED.clip_ids)
    world.cli("snapshot", "checkout", "v1", "--out", "again")
    assert tree("again/train") == tree("checkout/train")


def test_a_misfit_that_a_subset_found_stays_one(world):
    Path("beside.txt").write_text(BESIDE.uuid)
    assert "withheld by the gate" in world.cli("subset", "beside.txt", "--out", "beside", status=1).stderr
    assert world.json("lineage", SHIFTED.clip_ids[1], "--json")["verdict"] == "misfit"
    with pytest.raises(BlockedError):
        Dataset().fetch(SHIFTED.uuid)


@pytest.mark.slow
def test_a_folder_in_a_bucket_opens_and_is_current(world, expected, s3):
    address = s3.upload("bucket", "released")
    shutil.move(next(world.home.glob("uploads/*")), world.home / f"uploads/{digest_value(address)[:16]}-0")
    assert_resumes(address, *expected["loaders"][IN_BUCKET])
    assert all(
        shard["skipped"] for shard in world.json("subset", *SUBSETS["drawers"], "--out", address, "--json")["shards"]
    )
    assert not [request for request in s3.requests if request.method == "PUT" and request.path.endswith(".tar")]
    assert_resumes(address, *expected["loaders"][IN_BUCKET])
