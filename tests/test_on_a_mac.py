"""Finder leaves files in every folder that it shows, and macOS cannot fork workers."""

import shutil
from pathlib import Path

import pytest

from pointworld_assets import ClipLoader, Dataset
from pointworld_assets.demo.replica import prepare_demo_home
from tests.test_outputs import WRITERS
from tests.world import EXPORTED, PLAIN, SETTLED, tar_keys


def browse(*roots):
    """Returns the files that it leaves."""
    folders = [folder for root in map(Path, roots) for folder in (root, *root.rglob("*")) if folder.is_dir()]
    left = [folder / name for folder in folders for name in (".DS_Store", "._.DS_Store")]
    for path in left:
        path.write_bytes(b"\0\0\0\1Bud1")
    return left


@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_that_finder_has_shown_is_still_empty(built, kind):
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    built.cli("snapshot", "create", "v1"), Path("out").mkdir()
    left = browse("out")
    built.cli(*WRITERS[kind], "out")
    assert sorted(tar_keys("out")) == EXPORTED and all(map(Path.exists, left))


def test_no_command_minds_finders_files_anywhere(built):
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    built.cli("snapshot", "create", "v1", "--with-data"), Dataset().fetch(PLAIN.uuid)
    writers = [[*command, kind] for kind, command in WRITERS.items()]
    readers = [["status"], ["verify"], ["run", "0-1"], ["snapshot", "list"], ["lineage", "subset"], ["table", "list"]]
    for command in (*writers, *readers):
        built.cli(*command)
    before = [built.cli(*command).output for command in readers]
    browse(built.root, *WRITERS)
    assert [built.cli(*command).output for command in readers] == before
    changes = [
        ["run", "0-1", "--split", "episode:0"],
        ["snapshot", "delete", "v1"],
        ["evict", "1"],
        ["evict", "--retired"],
    ]
    for command in (*writers, ["subset", "--from", "subset", "--out", "copy"], *changes, ["run", "0-1"]):
        assert "DS_Store" not in built.cli(*command).output
    assert built.states() == SETTLED and len(ClipLoader("subset", split="train", batch_size=1))


@pytest.mark.slow
def test_the_demo_takes_a_folder_that_finder_has_shown():
    Path("demo").mkdir(), browse("demo")
    prepare_demo_home(Path("demo"))
    Path("demo/settings.toml").unlink(), browse("demo")
    prepare_demo_home(Path("demo"))
    assert Path("demo/settings.toml").exists()


@pytest.mark.slow
@pytest.mark.dagster
@pytest.mark.parametrize("command", [["run", "0-1"], ["subset", "--find", "lab = 'Alpha'", "--out", "out"]])
def test_workers_say_when_they_cannot_work(world, monkeypatch, command):
    monkeypatch.setattr("pointworld_assets.workspace.workers.CAN_FORK", False)
    assert world.cli(*command, "--workers", 2).stderr.count("several --workers cannot run") == 1
    shutil.rmtree(world.home), shutil.rmtree("out", ignore_errors=True)
    assert "--workers" not in world.cli(*command, "--workers", 1).stderr
