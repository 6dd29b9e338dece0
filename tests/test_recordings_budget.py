"""The recordings that the gate downloads are in the plan and in the budget."""

import threading
from dataclasses import replace

import pytest

from pointworld_assets.droid.trajectories import USUAL_TRAJECTORY_BYTES as USUAL
from pointworld_assets.engine.budget import Budget
from tests.disk import SMALL_FILES, stored_bytes
from tests.test_route import MANY
from tests.world import S0, World, flip_byte, tar_keys, wait_until

COMMANDS = [
    ["run", "--all", "--keep", "tables"],
    ["subset", "--find", "true", "--out", "world/home/subsets/a"],
    ["subset", "--find", "true", "--limit", 999, "--out", "world/home/subsets/a"],
]


@pytest.fixture
def world(tmp_path, request):
    world = World(tmp_path / "world").activate()
    world.republish([[replace(s, recording_bytes=getattr(request, "param", USUAL)) for s in shard] for shard in MANY])
    return world


@pytest.mark.one_quick_case
@pytest.mark.parametrize("command", COMMANDS)
def test_the_plan_has_them_until_they_are_here(world, bucket, command):
    packed = sum(path.stat().st_size for path in world.hub.glob("*/*/shard-*/*"))
    plan = world.json(*command, "--dry-run", "--json")
    assert plan["fetch_bytes"] == world.json("plan", "--json")["fetch_bytes"] == packed + 12 * USUAL
    assert plan["peak_bytes"] > plan["keep_bytes"] >= plan["recording_bytes"] == 12 * USUAL
    assert "includes about 16.2 MB of recordings" in world.cli(*command).stderr
    assert sum(path.stat().st_size for path in world.home.rglob("trajectory.h5")) == pytest.approx(12 * USUAL, rel=0.02)
    assert world.json(*command, "--dry-run", "--json", "--max-stride", 5)["recording_bytes"] == 0
    assert world.json("plan", "--json", "--trajectories", world.raw)["recording_bytes"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("world", [USUAL, 3 * USUAL], indirect=True)
@pytest.mark.parametrize(
    "command", [*COMMANDS, pytest.param([*COMMANDS[0], "--workers", 2], marks=pytest.mark.dagster)]
)
def test_they_stay_within_the_budget_whatever_their_size(world, hub, bucket, command):
    said = world.cli(*command, "--disk-budget", 8_000_000, status=1).stderr
    assert "does not fit" in said and "DISK_BUDGET" in said
    assert USUAL < stored_bytes(world) <= 8_000_000 + SMALL_FILES and len(hub.downloads()) == 1
    world.cli(*command, "--disk-budget", "100MB")
    assert len(world.rows("FROM clips")) == 36
    if world.trajectory(MANY[0][0]).stat().st_size < 2 * USUAL:  # Else they may have left their shard no room.
        assert len(hub.downloads()) == 3


def test_those_of_a_shard_that_has_failed_are_not_written_after_its_room_is_given_back(world, hub, bucket):
    bucket.fail("trajectory", *["silence"] * 3), flip_byte(world.part(S0))
    threads = set(threading.enumerate())
    world.cli("subset", "--find", f"shard_id = '{S0}'", "--out", "out", "--disk-budget", "8MB", status=1)
    bucket.released.set()
    wait_until(lambda: not any("(work)" in thread.name for thread in set(threading.enumerate()) - threads))
    assert bucket.asked_for("trajectory") and not list(world.home.rglob("trajectory.h5"))


def test_a_new_server_for_a_catalogued_home_is_priced_and_held_to_the_budget(world, serve):
    world.cli(*COMMANDS[0])
    world.set(trajectories=serve(world.raw).url, disk_budget=8_000_000)
    assert world.json(*COMMANDS[0], "--dry-run", "--json")["fetch_bytes"] == 12 * USUAL
    world.cli(*COMMANDS[0], status=1)
    assert 3 * USUAL <= stored_bytes(world) <= 8_000_000 and tar_keys(world.home / "wds") == []


def test_a_walk_during_a_write_counts_its_recordings_once(world, bucket):
    world.cli("plan"), world.set(disk_budget=(limit := 20_000_000))
    project = world.project()
    with Budget(project).writing(S0, in_home=2 * USUAL):
        before = Budget(project).left()
        project.trajectories.fetch(S0, [f"{MANY[0][0].folder}/trajectory.h5"])
        assert stored_bytes(world) > USUAL
        assert Budget(project).left() == before <= limit - 2 * USUAL
