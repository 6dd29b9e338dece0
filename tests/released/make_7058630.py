"""Writes `7058630.tar.xz`: synthetic homes and folders as that commit stores them.

Run it with that commit on PYTHONPATH, and SeaweedFS installed: python tests/released/make_7058630.py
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

from pointworld_assets import ClipLoader, Dataset
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_annotations, write_release

TABLES = ("manifest", "cameras", "alignment", "episodes", "clips", "views", "opening", "grades", "reviews")
SMALL = {"tracks": 5, "cameras": 1, "frames": 16}
KEPT, EVICTED, FOUND, UNFETCHED, FETCHED, SHIFTED, BESIDE = (
    EpisodeSpec("Alpha", 0, **SMALL),
    EpisodeSpec("Beta", 1, **SMALL),
    EpisodeSpec("Gamma", 2, instructions=("Open the drawer",), **SMALL),
    EpisodeSpec("Gamma", 3, **SMALL | {"frames": 11}),
    EpisodeSpec("Gamma", 4, **SMALL | {"frames": 11}),
    EpisodeSpec("Delta", 5, shifted_start=5, **SMALL),
    EpisodeSpec("Delta", 6, **SMALL | {"frames": 11}),
)
SHARDS = [[KEPT], [EVICTED], [FOUND, UNFETCHED, FETCHED], [SHIFTED, BESIDE]]
SUBSETS = {
    "drawers": ["--find", "instructions ILIKE '%drawer%'"],
    "first": ["--find", "instructions ILIKE '%drawer%'", "--where", "start_frame = 0", "--format", "h5"],
    "graded": ["--where", "grade > 1 AND review IS DISTINCT FROM 'reject' AND begins >= 0"],
}
IN_BUCKET = "s3://data/released"
SETTINGS = """\
source = "../hub"
trajectories = "../droid_raw"
annotations = "../annotations"
split = "episode:0"
keep = "training"
measurements = ["opening.py"]
"""
MEASUREMENT = """\
from pointworld_assets import measurement


@measurement(columns={"begins": "INTEGER"})
def opening(clip):
    return {"begins": clip.start}
"""


def cli(*arguments, status=0):
    result = subprocess.run([sys.executable, "-m", "pointworld_assets", *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


def fill():
    from pointworld_assets.user_tables.reviews import save_review
    from pointworld_assets.workspace.home import Home

    write_release(Path(), SHARDS)
    write_annotations(Path("annotations"), [FOUND])
    Path("home").mkdir()
    Path("home/settings.toml").write_text(SETTINGS), Path("home/opening.py").write_text(MEASUREMENT)
    cli("run", "0-1")
    Path("grades.csv").write_text(f"episode_uuid,grade\n{KEPT.uuid},2\n{EVICTED.uuid},3\n")
    cli("table", "add", "grades", "grades.csv")
    save_review(Home.open(), KEPT.clip_ids[0], "review", "reject")
    cli("snapshot", "create", "v1")
    cli("snapshot", "checkout", "v1", "--out", "checkout")
    Path("mix.yaml").write_text("sources: [{where: 'true', shuffle: 9}]")
    cli("mix", "mix.yaml", "-o", "mixed")
    cli("evict", "1")
    for name, choice in SUBSETS.items():
        cli("subset", *choice, "--out", name)
    cli("subset", *SUBSETS["drawers"], "--out", IN_BUCKET)
    cli("subset", "--find", f"episode_uuid = '{SHIFTED.uuid}'", "--out", "refused", status=1)
    Dataset().fetch(FETCHED.uuid)
    for shard in Path("hub").glob("droid/*/shard-*"):  # So that nothing can be fetched.
        shutil.rmtree(shard)


def observe():
    seen = {"root": str(Path.cwd()), "status": json.loads(cli("status", "--json")), "loaders": {}}
    seen["rows"] = {t: json.loads(cli("query", f"FROM {t} ORDER BY ALL", "--format", "json")) for t in TABLES}
    for folder in ("home/wds", "drawers", "mixed", "checkout", IN_BUCKET):
        loader = ClipLoader(folder, split="train", batch_size=1, seed=3, endless=True)
        batches = iter(loader)
        next(batches)
        seen["loaders"][folder] = [loader.state_dict(), [batch[0]["__key__"] for batch in islice(batches, 7)]]
    return seen


if __name__ == "__main__":
    from tests.s3 import NO_CLOUD, direct, s3_server

    here = Path(__file__).absolute().parent
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as store,
        s3_server(Path(store)) as port,
    ):
        os.chdir(folder)
        os.environ.update(NO_CLOUD, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", POINTWORLD_HOME="home")
        fill()
        Path("expected.json").write_text(json.dumps(observe()))
        direct(port).get(IN_BUCKET, "bucket", recursive=True)
        with tarfile.open(here / "7058630.tar.xz", "w:xz", preset=9) as archive:
            archive.add(".")
