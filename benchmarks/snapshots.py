"""Snapshots with data beside versioned-hdf5, on the same arrays: time and growth of three versions."""

import os
import shutil

import h5py
from versioned_hdf5 import VersionedHDF5File

from benchmarks.common import DATA, clear, heading, release, timed, tree_bytes
from pointworld_assets import ClipDataset
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps import STEPS, open_project
from pointworld_assets.steps.release import pin_release
from pointworld_assets.workspace.home import Home

WORK = DATA / "snapshots"


def build(source, restored=None):
    settings = {
        "source": source / "hub",
        "trajectories": source / "droid_raw",
        "split": "episode:0",
        "restored": restored,
    }
    project = open_project(Home.open(WORK / "home", **settings))
    pin_release(project)
    for asset in STEPS.assets:
        materialize(project, asset, "shard-000000", force=asset == "shard")
    return project


def change_one_clip(source):
    """All the scene arrays of one clip in 120."""
    shutil.move(WORK / "home" / FLOWS, WORK / "edited")
    with h5py.File(sorted((WORK / "edited").iterdir())[4], "r+") as file:
        for camera in (group for name, group in file["25:36"].items() if name.startswith("camera")):
            for dataset in (dataset for name, dataset in camera.items() if name.startswith("scene")):
                dataset[...] = dataset[()][:, ::-1]
    return build(source, WORK / "edited")


def commit(name):
    """One dataset per array, rewritten only where it differs: the layout that shares most."""
    with h5py.File(WORK / "versioned.h5", "a") as file, VersionedHDF5File(file).stage_version(name) as version:
        for sample in ClipDataset(WORK / "home/wds", split="train"):
            key = sample.pop("__key__")
            for field, array in sample.items():
                if field.endswith("initial_rgb"):
                    continue
                if f"{key}/{field}" not in version:
                    version.create_dataset(f"{key}/{field}", data=array, chunks=array.shape)
                elif (version[f"{key}/{field}"][()] != array).any():
                    version[f"{key}/{field}"][...] = array


def main():
    heading("Snapshots")
    clear(WORK)
    source = release("large-shard", 1, 10)
    project = build(source)
    print(f"120 clips, {tree_bytes(WORK / 'home/wds') / 1e6:.0f} MB")
    sizes = [0, 0]
    for name in ("first", "unchanged", "one-clip-changed"):
        project = change_one_clip(source) if name == "one-clip-changed" else project
        os.sync()
        seconds = [
            timed(lambda project=project, name=name: (create_snapshot(project, name, with_data=True), os.sync())),
            timed(lambda name=name: (commit(name), os.sync())),
        ]
        now = [tree_bytes(WORK / "home/snapshots"), (WORK / "versioned.h5").stat().st_size]
        for n, who in enumerate(("ours", "versioned-hdf5")):
            print(f"{name}, {who}: {seconds[n]:.2f} s, +{(now[n] - sizes[n]) / 1e6:.3f} MB", flush=True)
        sizes = now
    clear(WORK)


if __name__ == "__main__":
    main()
