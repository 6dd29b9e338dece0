"""Writes `b98e6eb.tar.xz`: a synthetic home, folders, snapshots and an exported file as that commit stores them.

Run it with that commit on PYTHONPATH: python tests/released/make_b98e6eb.py
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import h5py

from pointworld_assets import ClipLoader
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_annotations, write_release
from pointworld_assets.droid.recording import CLOCK, JOINTS

TABLES = ("manifest", "cameras", "alignment", "episodes", "clips", "views")
SMALL = {"tracks": 5, "cameras": 1, "frames": 16}
KEPT = EpisodeSpec("Alpha", 0, **SMALL)
FOUND = EpisodeSpec("Beta", 1, instructions=("Open the drawer",), **SMALL)
UNRECORDED = EpisodeSpec("Gamma", 2, has_trajectory=False, **SMALL)
RECORDED = EpisodeSpec("Gamma", 3, **SMALL | {"frames": 11})
SHIFTED = EpisodeSpec("Delta", 4, shifted_start=5, **SMALL)
DROPPING = EpisodeSpec("Delta", 5, **SMALL)
SHARDS = [[KEPT], [FOUND], [UNRECORDED, RECORDED], [SHIFTED], [DROPPING]]
WRITERS = {
    "drawers": ["subset", "--find", "instructions ILIKE '%drawer%'", "--limit", "2", "--out"],
    "narrow": ["subset", "--from", "drawers", "--where", "start_frame = 0", "--out"],
    "recorded": ["subset", "--find", f"episode_uuid = '{RECORDED.uuid}'", "--out"],
    "mixed": ["mix", "mix.yaml", "-o"],
    "checkout": ["snapshot", "checkout", "v1", "--out"],
    "imported": ["snapshot", "checkout", "back", "--out"],
}
SETTINGS = """\
source = "../hub"
trajectories = "../droid_raw"
annotations = "../annotations"
split = "episode:0"
keep = "training"
"""


def cli(*arguments, status=0):
    result = subprocess.run([sys.executable, "-m", "pointworld_assets", *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


def drop_frames(spec, path):
    """From frame 12 on, the camera's frames are two rows later."""
    if spec == DROPPING:
        rows = [2 * frame + (2 if frame >= 12 else 0) for frame in range(spec.frames)]
        with h5py.File(path, "r+") as flows, h5py.File(f"droid_raw/{spec.folder}/trajectory.h5") as recording:
            flows.attrs["canonical_timestamps"] = json.dumps(recording[CLOCK][rows].tolist())
            flows["5:16/joint_positions"][:] = recording[JOINTS][rows[5:]]


def fill():
    write_release(Path(), SHARDS, drop_frames)
    write_annotations(Path("annotations"), [FOUND])
    Path("home").mkdir()
    Path("home/settings.toml").write_text(SETTINGS)
    Path("mix.yaml").write_text("sources: [{where: 'true', shuffle: 9}]")
    cli("run", "0", "3", "4", status=1)
    cli("snapshot", "create", "v1", "--with-data")
    cli("snapshot", "export", "v1", "-o", "v1.jsonl.gz")
    cli("snapshot", "import", "v1.jsonl.gz", "--name", "back")
    for name, command in WRITERS.items():
        cli(*command, name)
    for shard in Path("hub").glob("droid/*/shard-*"):  # So that nothing can be fetched.
        shutil.rmtree(shard)


def observe():
    seen = {"root": str(Path.cwd()), "status": json.loads(cli("status", "--json")), "loaders": {}}
    seen["rows"] = {t: json.loads(cli("query", f"FROM {t} ORDER BY ALL", "--format", "json")) for t in TABLES}
    seen["ids"] = {name: json.loads(Path(name, "report.json").read_text())["id"] for name in WRITERS}
    for folder in ("home/wds", *WRITERS):
        loader = ClipLoader(folder, split="train", batch_size=1, seed=3, endless=True)
        batches = iter(loader)
        next(batches)
        seen["loaders"][folder] = [loader.state_dict(), [batch[0]["__key__"] for batch in islice(batches, 7)]]
    return seen


if __name__ == "__main__":
    here = Path(__file__).absolute().parent
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["POINTWORLD_HOME"] = "home"
        fill()
        Path("expected.json").write_text(json.dumps(observe()))
        with tarfile.open(here / "b98e6eb.tar.xz", "w:xz", preset=9) as archive:
            archive.add(".")
