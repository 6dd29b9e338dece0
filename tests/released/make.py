"""Writes `format-1.tar.xz`: synthetic homes as commit 749e6d6 stores them, and what it says of them.

Run it with that commit on PYTHONPATH: python tests/released/make.py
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

from pointworld_assets import ClipLoader
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_release

TABLES = ("manifest", "cameras", "alignment", "episodes", "clips", "views")
SMALL = {"tracks": 5, "cameras": 1}
SHARDS = [
    [EpisodeSpec("Alpha", 0, frames=16, **SMALL), EpisodeSpec("Beta", 1, frames=21, **SMALL)],
    [EpisodeSpec("Delta", 2, frames=16, shifted_start=5, **SMALL)],
    [EpisodeSpec("Gamma", 3, frames=11, **SMALL)],
    [EpisodeSpec("Delta", 4, frames=16, shifted_start=5, **SMALL)],
]


def cli(home, *arguments, status=0):
    command = [sys.executable, "-m", "pointworld_assets", "--home", home, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


def new_home(name, trajectories, keep):
    Path(name).mkdir()
    settings = f'source = "../hub"\ntrajectories = "../{trajectories}"\nsplit = "episode:0.5"\nkeep = "{keep}"\n'
    Path(name, "settings.toml").write_text(settings)


def fill():
    write_release(Path(), SHARDS)
    shutil.copytree("droid_raw", "raw_less_one")
    new_home("all", "droid_raw", "all")
    cli("all", "run", "0-1", status=1)
    cli("all", "plan", "0-1", "--save")
    for folder in ("all/subsets", "all/mixtures"):
        Path(folder).mkdir()
    Path("all/subsets/picked.txt").write_text(f"{SHARDS[0][0].clip_ids[0]}\n{SHARDS[2][0].uuid}\n")
    cli("all", "subset", "all/subsets/picked.txt", "--out", "all/subsets/picked")
    Path("misfit.txt").write_text(SHARDS[3][0].uuid)
    cli("all", "subset", "misfit.txt", "--out", "refused", status=1)
    Path("all/mixtures/twice.yaml").write_text("sources: [{where: 'true', nrepeats: 2, shuffle: 9}]")
    cli("all", "mix", "all/mixtures/twice.yaml", "-o", "all/mixtures/twice")
    cli("all", "snapshot", "create", "with-data", "--with-data")

    new_home("training", "raw_less_one", "training")
    cli("training", "run", "0", "2")
    shutil.rmtree("raw_less_one/Gamma")
    cli("training", "run", "2", status=1)
    cli("training", "snapshot", "create", "without-data")
    for shard in Path("hub").glob("droid/*/shard-*"):  # So that nothing can be fetched.
        shutil.rmtree(shard)


def observe():
    loader = ClipLoader("all/wds", split="train", batch_size=1, seed=3, endless=True)
    batches = iter(loader)
    next(batches)
    seen = {"state": loader.state_dict(), "rest": [batch[0]["__key__"] for batch in islice(batches, 7)]}
    for home in ("all", "training"):
        rows = {t: json.loads(cli(home, "query", f"FROM {t} ORDER BY ALL", "--format", "json")) for t in TABLES}
        seen[home] = {"status": json.loads(cli(home, "status", "--json")), "rows": rows}
    return seen


if __name__ == "__main__":
    here = Path(__file__).absolute().parent
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        fill()
        Path("expected.json").write_text(json.dumps(observe()))
        with tarfile.open(here / "format-1.tar.xz", "w:xz", preset=9) as archive:
            archive.add(".")
