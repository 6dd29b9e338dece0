"""A small synthetic release with a home beside it, and ways to act on both."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import h5py
from typer.testing import CliRunner

from pointworld_assets import running
from pointworld_assets.cli.app import app
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_release
from pointworld_assets.droid.manifest import FLOWS, MANIFEST_PATH, flows_name
from pointworld_assets.droid.recording import JOINTS
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.steps import STEPS, open_project
from pointworld_assets.tables.sql import query
from pointworld_assets.workspace.errors import BlockedError, PointWorldError

HOSTILE_TASK = '=cmd|"/c calc"!A1 <b>bold</b> ![x](http://localhost/x.png) \x1b[31m[red]café'
PLAIN = EpisodeSpec("Alpha", 0, frames=26, tracks=150, instructions=("Open the drawer", "Pull it out"))
HOSTILE = EpisodeSpec("Beta", 1, HOSTILE_TASK, frames=16, tracks=150, success=False)
JITTERY = EpisodeSpec("Alpha", 2, jitter_frame=7, stride=3, tracks=150, instructions=("Close the Drawer",))
SHORT = EpisodeSpec("Beta", 3, frames=8, cameras=1, tracks=150, instructions=("Wipe the table",))
UNRECORDED = EpisodeSpec("Gamma", 4, frames=11, has_trajectory=False, tracks=150)
EMPTY = EpisodeSpec("Gamma", 5, frames=0)
SHIFTED = EpisodeSpec("Delta", 6, shifted_start=5, tracks=150)
BESIDE_SHIFTED = EpisodeSpec("Delta", 7, frames=11, tracks=150)
SHARDS = [[PLAIN, HOSTILE], [JITTERY, SHORT, UNRECORDED, EMPTY], [SHIFTED, BESIDE_SHIFTED]]
DRAWER = "instructions ILIKE '%drawer%'"
S0, S1, S2 = (f"shard-{number:06d}" for number in range(3))
EXPORTED = sorted(clip for spec in (PLAIN, HOSTILE, JITTERY, SHORT) for clip in spec.clip_ids)
SETTLED = {S0: "done", S1: "done", S2: "blocked"}
DESCRIPTION = ("README.md", "LICENSE", "clips.parquet", "report.json", "recipe.yaml")
ASSETS = STEPS.assets
COMMAND = [sys.executable, "-m", "pointworld_assets"]
# The test half holds PLAIN and SHORT, and the train half HOSTILE and JITTERY.
SPLIT = "episode:0.5"


class World:
    def __init__(self, root):
        self.root = Path(root)
        self.hub, self.raw, self.home = (self.root / name for name in ("hub", "droid_raw", "home"))

    def activate(self):
        self.set(home=self.home, source=self.hub, trajectories=self.raw, split=SPLIT, retry_seconds=0)
        return self

    def set(self, **settings):
        os.environ.update({f"POINTWORLD_{name.upper()}": str(value) for name, value in settings.items()})

    def project(self):
        return open_project()

    def cli(self, *arguments, status=0):
        result = invoke(*arguments)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self.cli(*arguments, status=status).stdout)

    def build(self, *shard_ids):
        """`run`, without Dagster. A shard that fails raises its error, and one that is blocked does not."""
        project, errors = self.project(), []

        def noting_errors(*arguments, **options):
            try:
                return materialize(*arguments, **options)
            except (PointWorldError, OSError) as error:
                errors.append(error)
                raise

        with mock.patch.object(running, "materialize", noting_errors):
            running.run(project, lambda p: list(shard_ids or p.manifest.entries), running.Executor(project), id)
        for error in errors:
            if not isinstance(error, BlockedError):
                raise error
        return self

    def states(self):
        return {status.shard.id: status.state for status in survey(self.project())}

    def todo(self, shard_id):
        return list(Shard(self.project(), shard_id).todo)

    def rows(self, sql):
        names, rows = query(self.project().tables, sql)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def column(self, sql):
        return [next(iter(row.values())) for row in self.rows(sql)]

    def exported(self):
        return sorted(tar_keys(self.home / "wds"))

    def outputs(self):
        """Every file of the home but its bookkeeping."""
        skipped = ("dagster", "locks", "receipts")
        return {name: digest for name, digest in tree(self.home).items() if name.split("/")[0] not in skipped}

    def receipt_times(self):
        return {(s.shard.id, step): r.time for s in survey(self.project()) for step, r in s.shard.receipts.items()}

    def redone_since(self, before):
        return {key for key, when in self.receipt_times().items() if before.get(key) != when}

    def part(self, shard_id):
        return self.hub / FLOWS / shard_id / "package.tar.zst.part-0000"

    def flows(self, spec):
        return self.home / flows_name(spec.uuid)

    def trajectory(self, spec):
        return self.raw / spec.folder / "trajectory.h5"

    def spoil_trajectory(self, spec, row=6):
        with h5py.File(self.trajectory(spec), "r+") as file:
            file[JOINTS][row] += 0.5

    def republish(self, shards=SHARDS, edit=None):
        """Write the release again. Trajectories that exist stay as they are."""
        fresh = self.root / "fresh"
        write_release(fresh, shards, edit)
        shutil.rmtree(self.hub, ignore_errors=True)
        (fresh / "hub").rename(self.hub)
        for path in (fresh / "droid_raw").rglob("trajectory.h5"):
            target = self.raw / path.relative_to(fresh / "droid_raw")
            if not target.exists():
                target.parent.mkdir(parents=True)
                path.rename(target)
        shutil.rmtree(fresh)
        for path in self.hub.rglob("*"):
            os.utime(path, (time.time() - 60,) * 2)

    def revise_first_shard(self):
        self.republish([[replace(PLAIN, task="revised"), HOSTILE], *SHARDS[1:]])

    def edit_manifest(self, change):
        path = self.hub / MANIFEST_PATH
        manifest = json.loads(path.read_text())
        change(manifest)
        path.write_text(json.dumps(manifest))


def invoke(*arguments):
    """It may fail, but not crash. Forking this process is slow, so a test that is about workers asks for them."""
    defaults = {"subset": {"workers": 1}, "run": {"workers": 1}}
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, default_map=defaults)


def way_past(said):
    """The arguments of the command that a message gives, as a shell reads them."""
    [command] = re.findall(r"To go on without .*, run `pointworld-assets (.*)`", said)
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"], text=True).split("\0")[:-1]


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def without_actions(files):
    """What an earlier release wrote."""
    return {name: digest for name, digest in files.items() if "actions" not in Path(name).parts}


def data_files(folder):
    """What an output folder has in common with `wds/`."""
    return {name: digest for name, digest in tree(folder).items() if not name.startswith((".", *DESCRIPTION))}


def tar_samples(*tars):
    """Consecutive members with one key, read with `tarfile` alone."""
    samples = []
    for tar in tars:
        with tarfile.open(tar) as archive:
            for member in archive:
                key, field = member.name.split(".", 1)
                if not samples or samples[-1]["__key__"] != key:
                    samples.append({"__key__": key})
                samples[-1][field] = archive.extractfile(member).read()
    return samples


def folder_samples(folder, split="*"):
    return tar_samples(*sorted(Path(folder).glob(f"{split}/*.tar")))


def tar_keys(folder, split="*"):
    return [sample["__key__"] for sample in folder_samples(folder, split)]


def flip_byte(path, position=None):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    Path(path).write_bytes(content)


def split_file(path, test, **more):
    path.write_text(
        json.dumps({"schema_version": "wds_manifest.v1", "domain": "droid", "test_clip_keys": test, **more})
    )
    return path


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)


def wait_until(condition, seconds=600):
    """The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
