"""What commit b98e6eb stored still opens, and costs no download: its source has no shard's package."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.make_b98e6eb import DROPPING, WRITERS
from tests.test_released import opened, released_rows, unpack
from tests.test_released_7058630 import assert_resumes, clip_files
from tests.world import data_files, tree


@pytest.fixture
def expected():
    return unpack("b98e6eb")


@pytest.fixture
def world(expected):
    return opened("home")


def test_the_home_has_the_same_states_and_rows(world, expected):
    assert list(world.states().values())[:4] == ["done", "evicted", "blocked", "blocked"]
    for table, rows in expected["rows"].items():
        assert released_rows(world, table) == rows != []
    world.cli("verify")
    assert "Nothing was missing or stale" in world.cli("run", "0").stderr


def test_every_folder_is_current_with_its_id_and_its_loaders_state_resumes(world, expected):
    before = clip_files(".")
    for name, command in WRITERS.items():
        world.cli(*command, name)
        assert json.loads(Path(name, "report.json").read_text())["id"] == expected["ids"][name]
    assert clip_files(".") == before
    for folder, (state, rest) in expected["loaders"].items():
        assert_resumes(folder, state, rest)


def test_a_shard_that_was_blocked_for_dropped_frames_is_judged_again(world):
    assert world.states()["shard-000004"] == "stale"
    world.cli("run", "4")
    assert set(DROPPING.clip_ids) & set(world.exported()) == {DROPPING.clip_ids[0]}


def test_an_exported_file_is_imported_and_checked_out(world):
    world.cli("snapshot", "import", "v1.jsonl.gz", "--name", "again")
    world.cli("snapshot", "checkout", "again", "--out", "again")
    assert tree("again/train") == tree("checkout/train") != {}


def test_every_kind_of_output_is_written_anew_with_the_released_id_and_bytes(world, expected):
    for name, command in WRITERS.items():
        released = data_files(name)
        world.cli(*command, name)  # The home has moved, and finds the folder again.
        world.cli(*command, f"new {name}")
        assert data_files(f"new {name}") == released != {}
        assert json.loads(Path(f"new {name}", "report.json").read_text())["id"] == expected["ids"][name]
    released = tree(world.home / "wds")
    shutil.rmtree(world.home / "wds")
    world.cli("run", "0")
    assert tree(world.home / "wds") == released
