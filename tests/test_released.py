"""What format version 1 stored still opens."""

import json
import re
import shutil
import tarfile
from itertools import islice
from pathlib import Path

import dagster as dg
import pytest

from pointworld_assets import ClipLoader, Dataset
from pointworld_assets.demo.replica import write_release
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.workspace.home import Home
from tests.released.make import SHARDS
from tests.world import S0, S2, World, data_files, folder_samples, tar_keys, tree, without_actions

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def expected():
    """Unpacks the homes `all` and `training`. Their source has no shard's package, so nothing can be fetched."""
    return unpack("format-1")


def unpack(release):
    """Into the working folder. Returns what that release said of its files."""
    with tarfile.open(RELEASED / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())


def without_snapshots(files):
    """The upgrade gives each snapshot the table of its clips, deletes the counts of retired tars, and adds columns."""
    changed = "snapshots/|retired/.*json$|tables/(alignment|clips|episodes)/"
    return {name: digest for name, digest in files.items() if not re.match(changed, name)}


def released_rows(world, table):
    """Without the columns that were added since."""
    places = "scene_id, building, robot_serial"
    columns = {"episodes": places, "clips": f"{places}, idle_frames", "alignment": "idle_frames"}
    added = f" EXCLUDE ({columns[table]})" if table in columns else ""
    return world.json("query", f"SELECT *{added} FROM {table} ORDER BY ALL", "--format", "json")


def opened(name):
    world = World(Path.cwd())
    world.home = world.root / name
    world.set(home=world.home)
    return world


@pytest.mark.parametrize("name", ["all", "training"])
@pytest.mark.dagster
def test_a_home_has_the_same_states_rows_and_bytes_and_nothing_is_redone(expected, name):
    world = opened(name)
    files, times = without_snapshots(world.outputs()), world.receipt_times()
    shards = world.json("status", "--json")["shards"]
    for found, then in zip(shards[:3], expected[name]["status"]["shards"], strict=False):
        assert {key: found[key] for key in then} == then
    for table, rows in expected[name]["rows"].items():
        assert released_rows(world, table) == rows
    world.cli("verify")
    assert "Nothing was missing or stale" in world.cli("run", "0").stderr
    assert (without_snapshots(without_actions(world.outputs())), world.receipt_times()) == (files, times)
    assert S0 in open_instance(Home.open()).get_materialized_partitions(dg.AssetKey("training_shards"))


def test_retired_tars_come_back(expected):
    world = opened("training")
    retired = folder_samples(next(world.home.glob(f"retired/{S2}/*")))
    world.cli("run", "2", "--trajectories", "droid_raw")
    assert [sample for sample in folder_samples(world.home / "wds") if "Gamma" in sample["__key__"]] == retired != []
    assert tree(world.home / "retired") == {}


def test_a_subset_and_a_mixture_are_current(expected):
    world = opened("all")

    def tars():
        return {path: path.stat().st_ino for path in world.home.glob("*s/*/*/*.tar")}

    before = tars()
    assert len(before) == 3
    report = world.json("subset", "all/subsets/picked.txt", "--out", "all/subsets/picked", "--json")
    assert [shard["skipped"] for shard in report["shards"]] == [True, True]
    world.cli("mix", "all/mixtures/twice.yaml", "-o", "all/mixtures/twice")
    assert tars() == before


def test_a_misfit_that_a_subset_found_still_withholds_its_shard(expected):
    assert "withheld by the gate" in opened("all").cli("subset", "misfit.txt", "--out", "again", status=1).stderr
    assert tar_keys("again") == []


@pytest.mark.parametrize(("name", "snapshot"), [("all", "with-data"), ("training", "without-data")])
def test_snapshots_give_their_clips_back(expected, name, snapshot):
    world = opened(name)
    exported = tree(world.home / "wds")
    if snapshot == "with-data":
        shutil.rmtree(world.home / "wds"), shutil.rmtree(world.home / "droid")
    world.cli("snapshot", "checkout", snapshot, "--out", "out")
    assert without_actions(data_files("out")) == exported != {}
    assert Dataset(at=snapshot).clip(tar_keys("out")[0]).joint_torques.shape == (11, 7)


def test_a_loaders_state_resumes_on_the_home_and_on_the_same_clips_written_anew(expected):
    opened("all").cli("snapshot", "checkout", "with-data", "--out", "out")
    shutil.copytree("all/wds", "as-it-was"), shutil.rmtree("all/wds"), opened("all").build(S0)
    assert tree("all/wds/index") != tree("as-it-was/index")
    for folder in ("as-it-was", "out", "all/wds"):
        loader = ClipLoader(folder, split="train", batch_size=1, seed=3, endless=True)
        loader.load_state_dict(expected["state"])
        assert [batch[0]["__key__"] for batch in islice(loader, 7)] == expected["rest"]


def test_only_recordings_lift_the_block_that_a_subset_left(expected):
    world = opened("all")
    write_release(Path("again"), SHARDS)
    shutil.copytree("again/hub/droid/flows-fs-optimized/shard-000003", "hub/droid/flows-fs-optimized/shard-000003")
    shutil.copy("again/hub/droid/flows-fs-optimized/_shards_manifest.json", "hub/droid/flows-fs-optimized")
    assert world.states()["shard-000003"] == "blocked"
    assert "shard-000003: blocked" in world.cli("run", "3", "--trajectories", "none", status=1).stderr
