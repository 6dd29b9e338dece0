"""What commit b98e6eb stored still opens, and costs no download: its source has no shard's package."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pointworld_assets import UsageError, stack
from pointworld_assets.droid import recording
from pointworld_assets.workspace.home import Home
from tests.released.make_b98e6eb import DROPPING, WRITERS
from tests.test_actions import samples
from tests.test_released import opened, released_rows, unpack
from tests.test_released_7058630 import assert_resumes, clip_files
from tests.world import data_files, tar_keys, tree, without_actions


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
        released, lines = without_actions(data_files(name)), released_lines(name)
        world.cli(*command, name)  # The home has moved, and finds the folder again.
        world.cli(*command, f"new {name}")
        assert without_actions(data_files(f"new {name}")) == released != {}
        assert released_lines(f"new {name}") == lines and data_files(f"new {name}") == data_files(name)
        assert json.loads(Path(f"new {name}", "report.json").read_text())["id"] == expected["ids"][name]
    released, lines = without_actions(tree(world.home / "wds")), released_lines(world.home / "wds")
    shutil.rmtree(world.home / "wds")
    world.cli("run", "0")
    assert without_actions(tree(world.home / "wds")) == released
    assert released_lines(world.home / "wds") == lines != []


def released_lines(folder):
    """The action files' samples, with the keys that this release wrote."""
    lines = (line for path in sorted(Path(folder).glob("actions/*")) for line in path.read_text().splitlines()[1:])
    names = ("key", "instructions", "rows", "commands", "why_none")
    return [[json.loads(line)[name] for name in names] for line in lines]


def test_its_actions_are_read_as_they_are_and_gain_what_they_lack_with_no_download(world):
    wds, fields = world.home / "wds", ["action_*", "has_actions", "lab"]
    with pytest.warns(UserWarning, match="did not note which were sent"):
        before = stack(list(samples(wds, fields).values()))
    assert before["has_actions"].all() and not before["action_sent"].any()
    for lacking in ("action_sent", "commands_joint_position", "scene_id"):
        with pytest.raises(UsageError, match="Run the command that wrote the folder again"):
            samples(wds, [lacking])
    world.cli("run", "0")
    after = stack(list(samples(wds, [*fields, "idle_frames"]).values()))
    assert (after["action_joint_velocity"] == before["action_joint_velocity"]).all()
    assert after["action_sent"].all() and not after["idle_frames"].any()


def test_a_shard_that_is_judged_again_alike_makes_nothing_stale(world):
    world.cli("status")
    before = world.receipt_times()
    world.cli("run", "0", "--misfit-share", "0.01")
    assert {step for _, step in world.redone_since(before)} == {"alignment"}


def test_the_upgrade_counts_idle_frames_in_the_recordings_that_were_judged(world, monkeypatch):
    # That release's synthetic recordings had no flags.
    monkeypatch.setattr(recording, "_sent", lambda file, count: np.arange(count) >= 16)
    for table in ("alignment", "clips"):
        counts = f"SELECT idle_frames FROM {table} WHERE shard_id = 'shard-000000' AND clip_id LIKE 'Alpha%'"
        assert world.json("query", counts, "--format", "json")[:2] == [{"idle_frames": 8}, {"idle_frames": 3}]


def test_a_shard_whose_recordings_were_away_at_the_upgrade_is_judged_again(world):
    raw = Path(Home.open().settings.trajectories)
    raw.rename("away"), world.cli("snapshot", "list"), Path("away").rename(raw)
    assert world.states()["shard-000000"] == "stale"
    world.cli("run", "0")
    assert set(world.column("SELECT idle_frames FROM clips WHERE usable AND shard_id = 'shard-000000'")) == {0}


def test_a_condition_on_idle_frames_counts_the_clips_that_lack_it(world):
    said = world.cli("subset", "--from", "checkout", "--where", "idle_frames = 0", "--out", "out", status=1).stderr
    assert f"{len(tar_keys('checkout'))} usable clips have no value in idle_frames" in said


def test_a_snapshots_commands_gain_their_flags_only_from_recordings_that_are_at_hand(world, serve):
    command, raw = ["snapshot", "checkout", "v1", "--out", "out"], Home.open().settings.trajectories
    server = serve(Path(raw))
    world.cli(*command, "--trajectories", server.url)
    assert server.requests == []
    with pytest.raises(UsageError, match="which commands were sent"):
        samples("out", ["action_sent"])
    world.cli(*command, "--trajectories", raw)
    found = samples("out", ["action_sent", "idle_frames"]).values()
    assert {(sample["action_sent"].all(), sample["idle_frames"]) for sample in found} == {(True, 0)}
