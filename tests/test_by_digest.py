"""Real commands in random order, while packages are revised, folders move and processes die.

Three rules must hold, by the clips' bytes as `tarfile` and `h5py` read them:
no write deletes a last copy, no reader gives a misfit, and a folder holds what its table says.
"""

import json
import shutil
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pointworld_assets import ClipDataset, Dataset, Episode
from pointworld_assets.droid.fields import encode_field
from pointworld_assets.droid.flows import read_fields
from pointworld_assets.engine.shard import Shard
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.workspace.errors import PointWorldError
from tests.processes import killed_if_it_gets_to
from tests.test_any_order import limits, toggle
from tests.test_snapshots import recolour
from tests.test_splits import shared_frames
from tests.world import (
    BESIDE_SHIFTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SHARDS,
    SHIFTED,
    SPLIT,
    folder_samples,
    invoke,
    tar_samples,
)

REVISIONS = {
    "first": (SHARDS, None),
    "corrected": ([*SHARDS[:2], [replace(SHIFTED, shifted_start=None), BESIDE_SHIFTED]], recolour(PLAIN.clip_ids[2])),
    "spoiled": ([[replace(PLAIN, shifted_start=5), HOSTILE], *SHARDS[1:]], None),
}
SETTINGS = {
    "misfit_share": [0.5, 0],
    "max_stride": [4, 2],
    "split": [SPLIT, "episode:0"],
    "tar_size": ["1GB", "1.1MB"],
    "keep": ["tables", "training"],
    "trajectories": ["world/droid_raw", "none"],
}
REQUESTS = [
    ["--find", "true"],
    ["--find", "lab IN ('Alpha', 'Delta')", "--where", "start_frame > 0"],
    ["--find", "true", "--where", "start_frame >= (SELECT avg(start_frame) FROM clips)"],
    ["--find", "true", "--limit", 3],
    ["--find", "true", "--limit", 7, "--seed", 1],
    ["--find", "true", "--test", "start_frame = 0", "--val", "scene_id:0.5"],
    ["--where", "usable"],
    ["--where", "split = 'train'"],
    ["--where", "lab = 'Beta'", "--format", "h5"],
]
SPECS = ["sources: [{where: 'true', split: all}]", "{shuffle: 9, sources: [{where: 'start_frame = 5', split: all}]}"]
SUBSETS = st.sampled_from(["world/a", "world/b", "world/home/subsets/c"])
NAMES = st.sampled_from(["v1", "v2"])
KILLS = st.sampled_from([0, 0, 0]) | st.integers(1, 150)


def digest_of(fields):
    return tuple(sorted((name, len(content), zlib.crc32(content)) for name, content in fields.items()))


def in_tars(samples):
    """Each clip as its id, its digest and its joints."""
    return {(one.pop("__key__"), digest_of(one), one["joint_positions.npy"][-308:]) for one in samples}


def in_flows(path):
    with Episode(path) as episode:
        clips = {clip.id: [encode_field(*field) for field in read_fields(clip).items()] for clip in episode.clips}
    return in_tars(
        {"__key__": key, **{name: b"".join(pieces) for name, pieces in fields}} for key, fields in clips.items()
    )


def served(folder):
    """What readers give of a folder, by split, or None if they refuse it."""
    try:
        if not list(folder.glob("*.h5")):
            splits = ["train", "test", *(["val"] if list(folder.glob("val/*.tar")) else [])]
            return {split: ClipDataset(folder, split=split).clip_ids for split in splits}
        clips = Dataset(folder).table("clips")
        return {split: list(clips.clip_id[clips.split == split]) for split in ("train", "val", "test")}
    except PointWorldError:
        return None


def live_clips(folder):
    return in_tars(folder_samples(folder)).union(*map(in_flows, folder.glob("*.h5")))


class Datasets(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world = world
        shutil.rmtree(world.root)
        shutil.copytree("start", world.root)
        world.set(**{name: values[0] for name, values in SETTINGS.items()})
        self.misfits = set()
        """Each as its id and its joints."""
        self.snapshots = {}
        self.lost = set()
        """Folders that were moved, and that the home has not seen since."""

    @rule(change=st.sampled_from([(name, value) for name, values in SETTINGS.items() for value in values]))
    def change_a_setting(self, change):
        self.world.set(**dict([change]))

    @rule(revision=st.sampled_from(list(REVISIONS)))
    def revise_the_packages(self, revision):
        shutil.rmtree(self.world.hub)
        shutil.copytree(f"revisions/{revision}", self.world.hub)

    @rule(shard_id=st.sampled_from([S0, S1, S2]))
    def hide_or_restore_a_package(self, shard_id):
        toggle(self.world.part(shard_id))

    @rule(spec=st.sampled_from([PLAIN, JITTERY, SHIFTED]))
    def hide_or_restore_a_recording(self, spec):
        toggle(self.world.trajectory(spec))

    @rule(shards=st.sampled_from(["0", "2", "--all"]))
    def run(self, shards):
        self.write("run", shards)

    @rule(what=st.sampled_from(["--all", "--retired"]))
    def evict(self, what):
        folders = {folder: live_clips(folder) for folder in self.folders()}
        assert invoke("evict", what).exit_code == 0
        assert {folder: live_clips(folder) for folder in self.folders()} == folders

    @rule(request=st.sampled_from(REQUESTS), out=SUBSETS, through_a_link=st.booleans(), kill=KILLS)
    def subset(self, request, out, through_a_link, kill):
        place = self.link_to(out) if through_a_link else out
        if not self.write("subset", *request, "--workers", 1, "--out", place, kill=kill):
            return
        self.lost.discard(Path(out))
        project, rows = self.world.project(), read_rows(Path(out, "clips.parquet"))
        for row in rows:
            assert row["clip_digest"] == Shard(project, row["shard_id"]).digests[row["clip_id"]]
            assert row["split"] == project.fetch_split().label(row["clip_id"]) or "--test" in request
            assert row["split"] == "train" or "split = 'train'" not in request
        assert served(Path(out)) is not None and not shared_frames({row["clip_id"]: row["split"] for row in rows})
        if "--find" in request:  # A condition alone searches the catalog, which the command may have changed.
            assert invoke("subset", *request, "--workers", 1, "--out", "world/fresh").exit_code == 0
            assert live_clips(Path("world/fresh")) == live_clips(Path(out))
            shutil.rmtree("world/fresh")

    @rule(source=SUBSETS, out=SUBSETS, through_a_link=st.booleans(), kill=KILLS)
    def narrow(self, source, out, through_a_link, kill):
        place = self.link_to(out) if through_a_link else out
        if self.write("subset", "--from", source, "--where", "start_frame < 10", "--out", place, kill=kill):
            assert source != out and live_clips(Path(out)) <= live_clips(Path(source))
            self.lost -= {Path(source), Path(out)}

    @rule(source=SUBSETS | st.sampled_from(["world/mixed", "world/v1"]), out=SUBSETS, kill=KILLS)
    def follow_a_recipe(self, source, out, kill):
        recipe = Path(source, "recipe.yaml")
        gave = recipe.exists() and yaml.safe_load(recipe.read_text()).get("result")
        if self.write("subset", recipe, "--workers", 1, "--out", out, kill=kill):
            self.lost.discard(Path(out))
            assert source == out or not gave or json.loads(Path(out, "report.json").read_text())["id"] == gave["id"]

    @rule(folder=SUBSETS | st.sampled_from(["world/mixed", "world/v1"]))
    def evict_a_folder(self, folder):
        others = {other: live_clips(other) for other in self.folders() if other != Path(folder)}
        assert invoke("datasets").exit_code == 0
        if invoke("evict", folder).exit_code == 0:
            assert not Path(folder).exists()
            self.lost.discard(Path(folder))
        assert {other: live_clips(other) for other in others} == others

    @rule(spec=st.sampled_from(SPECS), out=st.sampled_from(["world/mixed", "world/x.tar"]), kill=KILLS)
    def mix(self, spec, out, kill):
        Path("mix.yaml").write_text(spec)
        self.write("mix", "mix.yaml", "-o", out, kill=kill)

    @rule(name=NAMES, source=SUBSETS | st.just("world/mixed"), with_data=st.booleans())
    def snapshot(self, name, source, with_data):
        if self.write("snapshot", "create", name, "--from", source, *(["--with-data"] if with_data else [])):
            self.snapshots[name] = live_clips(Path(source))

    @rule(name=NAMES, kill=KILLS)
    def checkout(self, name, kill):
        if self.write("snapshot", "checkout", name, "--out", f"world/{name}", kill=kill):
            left_out = json.loads(Path(f"world/{name}/report.json").read_text())["misfits"]
            assert live_clips(Path(f"world/{name}")) == {
                clip for clip in self.snapshots[name] if clip[0] not in left_out
            }

    @rule(source=st.sampled_from(["world/a", "world/b"]), is_read=st.booleans())
    def move_a_folder(self, source, is_read):
        target = Path("world/b" if source == "world/a" else "world/a")
        if Path(source).exists() and not target.exists():
            Path(source).rename(target)
            self.lost.add(target)
            if is_read and invoke("lineage", target).exit_code == 0:
                self.lost.discard(target)

    @invariant()
    def a_folder_that_opens_holds_its_table_and_no_misfit(self):
        self.note_the_gates_findings()
        for folder in (*self.folders(), self.world.home / "wds"):
            if (given := served(folder)) is None:
                continue
            clips = live_clips(folder)
            if folder not in self.lost:
                assert self.misfits.isdisjoint((clip_id, joints) for clip_id, _, joints in clips), folder
            if (folder / "clips.parquet").exists() and "tars" in json.loads((folder / "report.json").read_text()):
                rows = {(row["split"], row["clip_id"]) for row in read_rows(folder / "clips.parquet")}
                assert rows == {(split, clip_id) for split, clip_ids in given.items() for clip_id in clip_ids}
                assert {clip_id for _, clip_id in rows} == {clip[0] for clip in clips}

    def note_the_gates_findings(self):
        project = self.world.project()
        for shard in (Shard(project, shard_id) for shard_id in project.entries):
            for row in shard.table("alignment") if shard.verdict.has_rows else ():
                clip = row["clip_id"], shard.scanned_clips[row["clip_id"]].joints["joint_positions"]
                if row["verdict"] == "misfit":
                    self.misfits.add(clip)
                elif row["verdict"] != "unverified":
                    self.misfits.discard(clip)

    def write(self, *command, kill=0):
        """Returns whether it succeeded."""
        with self.losing_nothing():
            if kill:
                return killed_if_it_gets_to(kill, *command) == 0
            result = invoke(*command)
            note(f"{command}: {result.stderr}")
            return result.exit_code == 0

    @contextmanager
    def losing_nothing(self):
        before = self.all_copies()
        yield
        assert {clip[:2] for clip in before - self.all_copies()} == set()

    def all_copies(self):
        """In use or retired. The home's flows files are left out, since KEEP drops them."""
        flows = (path for folder in self.folders() for path in folder.rglob("*.h5"))
        return in_tars(tar_samples(*self.world.root.rglob("*.tar"))).union(*map(in_flows, flows))

    def folders(self):
        names = ("a", "b", "home/subsets/c", "mixed", "v1", "v2")
        return [Path("world", name) for name in names if Path("world", name).is_dir()]

    def link_to(self, folder):
        Path(folder).mkdir(exist_ok=True)
        Path("link").unlink(missing_ok=True)
        Path("link").symlink_to(folder)
        return "link"


@pytest.mark.parametrize("examples", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_no_last_copy_is_lost_no_misfit_is_read_and_every_folder_is_its_table(world, examples):
    for name, (shards, edit) in reversed(REVISIONS.items()):
        world.republish(shards, edit)
        shutil.copytree(world.hub, f"revisions/{name}")
    # The first folder has the misfit, which the gate has not seen yet.
    world.cli("subset", "--find", "true", "--out", "world/a", "--trajectories", "none")
    shutil.copytree(world.root, "start")
    run_state_machine_as_test(lambda: Datasets(world), settings=limits(examples))
