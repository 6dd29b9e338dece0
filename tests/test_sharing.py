"""Several users of one home, and a history that cannot be used."""

import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.workspace.home import Home
from tests.processes import Command
from tests.world import COMMAND, EXPORTED, JITTERY, PLAIN, S0, SHIFTED, tar_keys, tree

GROUP = 54320


def as_user(user, group, *arguments, status=0):
    """With the right to read all files, since Python itself may lie in root's folder."""
    if os.geteuid():
        pytest.skip("only root can act as other users")
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = [
        "setpriv",
        f"--reuid={user}",
        f"--regid={group}",
        "--clear-groups",
        *reading,
        *COMMAND,
        *map(str, arguments),
    ]
    result = subprocess.run(
        command, umask=0o002, capture_output=True, text=True, env=os.environ | {"HOME": "/nonexistent"}
    )
    assert result.returncode == status, result.stderr


@pytest.mark.slow
def test_two_users_of_a_group_both_run(world):
    world.home.mkdir(), os.chown(world.home, -1, GROUP if not os.geteuid() else -1), world.home.chmod(0o2775)
    as_user(54321, GROUP, "run", "0")
    as_user(54322, GROUP, "run", "1")
    as_user(54322, GROUP, "snapshot", "create", "theirs")
    as_user(54321, GROUP, "run", "--all", "--tar-size", "5MB", status=1)
    assert world.exported() == EXPORTED


@pytest.mark.slow
def test_a_user_who_may_only_read_writes_subsets_and_checkouts_to_their_own_folder(world, bucket):
    world.build(S0).cli("snapshot", "create", "v1")
    before = tree(world.home)
    Path("theirs").mkdir(), Path("theirs").chmod(0o777)
    Path("list.txt").write_text("\n".join([PLAIN.uuid, JITTERY.uuid, SHIFTED.uuid]))
    as_user(54323, 54323, "subset", "list.txt", "--out", "theirs/subset", status=1)
    as_user(54323, 54323, "snapshot", "checkout", "v1", "--out", "theirs/v1")
    assert sorted(tar_keys("theirs/subset")) == sorted(PLAIN.clip_ids)  # The others would take a download.
    assert (sorted(tar_keys("theirs/v1")), tree(world.home)) == (world.exported(), before)


@pytest.mark.slow
@pytest.mark.parametrize("database", ["event_log.db", "history/runs.db"])
@pytest.mark.dagster
def test_a_damaged_history_is_one_line_with_the_way_out(world, database):
    assert Command("run", "0").wait() == 0
    for path in world.home.glob(f"dagster/{database}*"):
        path.write_bytes(b"not a database" * 1000)
    announcement, line = world.cli("run", "1", status=1).stderr.splitlines()
    assert announcement.startswith("`run` downloads") and "delete that folder, which loses no data" in line
    shutil.rmtree(world.home / "dagster"), world.cli("run", "1")


@pytest.mark.slow
def test_a_history_that_cannot_grow_gives_no_traceback(built):
    open_instance(Home.open()).dispose()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (60_000, 60_000))
    command = Command("run", "0", "--max-stride", "5", prepare=limit)
    assert (command.wait(), command.stderr.count("\n")) == (1, 1), command.stderr
    assert "If its disk is full" in command.stderr
