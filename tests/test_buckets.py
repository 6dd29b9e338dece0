"""Object stores, against a real S3 server."""

import json
import multiprocessing
import os
import shutil
import signal
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from pointworld_assets import ClipDataset, ClipLoader, DamagedError, PointWorldError, SamplePoints, UsageError, stack
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.opening import WHOLE
from pointworld_assets.workspace.files import tree_size
from tests.folders import numbered_folder
from tests.s3 import KEY, SECRET
from tests.services import running
from tests.shown import GREEN, Shown
from tests.test_automation import Daemon
from tests.test_subsets import data
from tests.world import COMMAND, EXPORTED, PLAIN, S0, S1, S2, SETTLED, SHORT, flip_byte, tree

pytestmark = pytest.mark.slow
ALL = ["--find", "lab IN ('Alpha', 'Beta')"]
NAMING_THE_SOURCES = {"README.md": "differs", "recipe.yaml": "differs"}


def read(loader, most=None):
    return [
        [(sample["__key__"], sample.get("number", np.zeros(1)).tolist()) for sample in batch]
        for batch in islice(loader, most)
    ]


def test_from_a_bucket_to_a_bucket_with_a_kill_and_a_loader_resumed_from_a_local_state(world, s3):
    world.set(tar_size="1MiB", source=s3.upload(world.hub, "hub"), trajectories=s3.upload(world.raw, "raw"))
    out, arguments = s3.address("out"), ["subset", *ALL, "--workers", "1", "--out"]

    def kill_in_the_second_shard(method, path):
        if method == "PUT" and f"{S1}-train" in path:
            os.killpg(process.pid, signal.SIGKILL)

    s3.on_request = kill_in_the_second_shard
    with running([*COMMAND, *arguments, out]) as process:
        assert process.wait() == -signal.SIGKILL
    s3.on_request = lambda method, path: None
    assert not {"report.json", "metadata_rank0.json"} & s3.tree("out").keys()
    with pytest.raises(DamagedError, match="not whole"):
        ClipDataset(out, split="train")

    s3.requests.clear()
    report = world.json(*arguments, out, "--json", "--home", "another-machine")
    assert [shard["skipped"] for shard in report["shards"]] == [True, False]
    assert not [r for r in s3.requests if r.method == "PUT" and r.size > 10**6] and not s3.asked_for(f"{S0}/package")
    assert [r.path.rpartition("/")[2] for r in s3.requests if r.method != "GET"][-2:] == ["report.json", WHOLE]
    assert not list(Path("another-machine").rglob("*.tar")) and not [
        name for name in s3.tree("out") if "/waiting/" in name
    ]

    world.cli(*arguments, "local", "--home", "local-home", "--source", world.hub, "--trajectories", world.raw)
    remote, local = data(s3.tree("out")), data(tree("local"))
    for name in ("README.md", "recipe.yaml"):  # They name the source's revision.
        assert remote.pop(name) != local.pop(name)
    assert remote == local

    options = {"split": "train", "batch_size": 1, "endless": True, "transform": SamplePoints(16), "collate": stack}
    first, second = ClipLoader("local", **options), ClipLoader(out, **options)
    batches = iter(first)
    list(islice(batches, 3))
    second.load_state_dict(first.state_dict())
    for expected, got in islice(zip(batches, second, strict=True), 9):
        np.testing.assert_equal(got, expected)
    assert out in world.json("lineage", PLAIN.clip_ids[0], "--json", "--home", "another-machine")["subsets"]


def test_a_run_retries_checks_and_shows_no_credentials_and_the_sensor_sees_parts_arrive(world, s3, template):
    late = world.part(S1).rename("late")
    world.set(source=s3.upload(world.hub, "hub"), trajectories=s3.upload(world.raw, "raw"))
    daemon = Daemon()
    assert daemon.tick("release_sensor") == [None]
    daemon.launch("pin_release")
    assert daemon.tick("shard_sensor") == [S0, S2]
    s3.store.put_file(late, f"{s3.prefix}/hub/{FLOWS}/{S1}/package.tar.zst.part-0000")
    assert S1 in daemon.tick("shard_sensor")

    s3.fail(f"{S0}/package", None, "garble")
    assert "is damaged" in world.cli("run", "0", status=1).stderr
    s3.fail(f"{S0}/package", 503, None, "cut", 500)
    s3.fail("trajectory.h5", 503)
    world.cli("run", "--all", status=1)
    assert world.states() == SETTLED and tree(world.home / "wds") == tree(template.home / "wds")

    os.environ["AWS_SECRET_ACCESS_KEY"] = f"wrong-{SECRET}"
    said = world.cli("run", "--all", "--recheck", status=1).stderr
    assert "AWS_SECRET_ACCESS_KEY" in said and said.count("\n") == 1
    stored = b"".join(path.read_bytes() for path in world.home.rglob("*") if path.is_file()) + said.encode()
    assert SECRET.encode() not in stored and KEY.encode() not in stored


def test_other_peoples_objects_are_refused_and_left(built, s3):
    s3.store.pipe_file(f"{s3.prefix}/theirs/deep/notes.txt", b"mine")
    assert "holds other objects" in built.cli("subset", *ALL, "--out", s3.address("theirs"), status=2).stderr
    built.cli("subset", *ALL, "--out", s3.address("the"))
    built.cli("snapshot", "create", "one")
    built.cli("snapshot", "checkout", "one", "--out", s3.address("the"), status=2)
    assert list(s3.tree("theirs")) == ["deep/notes.txt"]
    assert Shown().mirror().statuses("subsets") == {s3.address("the"): GREEN}
    assert built.json("lineage", s3.address("the"), "--json")["clips"] == len(EXPORTED)


def test_chunks_share_a_prefix_and_what_leaves_the_folder_is_retired(world, s3):
    out = s3.address("out")
    assert "once the other chunks" in world.cli("subset", *ALL, "--out", out, "--chunk", "1/2").stderr
    assert WHOLE not in s3.tree("out")
    world.cli("subset", *ALL, "--out", out, "--chunk", "2/2")
    world.cli("subset", *ALL, "--out", "local")
    assert data(s3.tree("out")) == data(tree("local"))
    shutil.rmtree("local")
    opened = ClipDataset(out, split="test")

    world.spoil_trajectory(PLAIN)
    world.cli("subset", *ALL, "--out", out, status=1)
    assert not [name for name in data(s3.tree("out")) if S0 in name]
    assert [sample["__key__"] for sample in ClipDataset(out, split="test")] == SHORT.clip_ids
    assert len([name for name in s3.tree("out") if "/retired/" in name and name.endswith(".tar")]) == 2
    with pytest.raises(DamagedError, match="withdrawn or replaced"):
        opened[0]


def test_checkouts_and_mixtures_equal_local_ones_and_few_tars_are_on_disk(built, s3, serve):
    built.set(tar_size="1MiB")
    built.build().cli("snapshot", "create", "one")
    staged = []
    s3.on_request = lambda method, path: staged.append(tree_size(built.home / "uploads"))
    for out in ("copy", s3.address("copy")):
        built.cli("snapshot", "checkout", "one", "--out", out)
    assert data(s3.tree("copy")) == data(tree("copy")) and 2**20 <= max(staged) < 3 * 2**20 < tree_size("copy")
    built.cli("snapshot", "checkout", "one", "--format", "h5", "--out", s3.address("flows"))
    assert f"{PLAIN.uuid}_flows.h5" in s3.tree("flows")

    names = "train/shard-00000{0..1}-train-00000.tar"
    plain = s3.upload("copy/train", "plain/tars") + names.removeprefix("train")
    mixed = {}
    for number, shards in enumerate(
        [f"copy/{names}", f"{s3.address('copy')}/{names}", f"{s3.address('copy')}/train/*.tar", plain]
    ):
        Path("mix.yaml").write_text(json.dumps({"sources": [{"shards": shards, "shuffle": 3}]}))
        built.cli("mix", "mix.yaml", "-o", s3.address(f"mixed{number}"))
        mixed[shards] = data(s3.tree(f"mixed{number}")) | NAMING_THE_SOURCES
    built.cli("mix", "mix.yaml", "-o", "mixed")
    assert all(files == data(tree("mixed")) | NAMING_THE_SOURCES for files in mixed.values())
    for output in (s3.address("one/mixed.tar"), "one/mixed.tar"):
        built.cli("mix", "mix.yaml", "-o", output)
    assert s3.tree("one") == tree("one")


def test_the_loader_reads_by_ranges_side_by_side_and_checks_and_retries(world, s3, tmp_path):
    local = numbered_folder(tmp_path / "numbered", 60, per_tar=3)
    copied = s3.upload(local, "copied")
    Path("mix.yaml").write_text("sources: [{shards: numbered/train/*.tar}]")
    world.cli("mix", "mix.yaml", "-o", s3.address("ours"))
    expected, s3.delay, s3.most_in_flight = read(ClipLoader(local, split="train", batch_size=4)), 0.05, 0
    loader = ClipLoader(copied, split="train", batch_size=4)
    assert s3.most_in_flight > 4
    s3.most_in_flight = 0
    s3.fail(".tar.jsonl", "garble", 500), s3.fail("-00000.tar", "garble", "cut", 503)
    assert read(loader) == expected and s3.most_in_flight > 4

    s3.requests.clear()
    dataset = ClipDataset(s3.address("ours"), split="train", keys=["k7", "k9"])
    assert len(s3.requests) == 1
    assert dataset[1]["label"] == "text" and len(s3.requests) == 3
    assert ClipDataset(s3.address("ours"), split="train", fields=["label"])[0].keys() == {"__key__", "label"}
    assert s3.requests[-1].size == len("text")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert [sample["__key__"] for sample in pool.map_async(dataset.load, [0, 1]).get(120)] == ["k7", "k9"]
    assert dataset[0]["__key__"] == "k7"

    tar = next(local.glob("train/*.tar"))
    flip_byte(tar, TarIndex(tar)[0].members[0].offset + 130)
    with pytest.raises(DamagedError, match="field number"):
        list(ClipDataset(s3.upload(local, "copied"), split="train"))
    s3.store.rm_file(f"{s3.prefix}/copied/train/{tar.name}")
    with pytest.raises(DamagedError, match="should have 60"):
        ClipDataset(copied, split="train")
    with pytest.raises(UsageError, match="not a training folder"):
        ClipDataset(s3.address("nothing"), split="train")
    s3.fail("ours", *[500] * 9)
    with pytest.raises(PointWorldError, match="6 attempts"):
        dataset[0]


def test_a_recipe_in_a_bucket_makes_its_dataset_again_and_evict_empties_the_prefix(built, s3):
    made = built.json("subset", "--where", "true", "--val", "lab = 'Beta'", "--out", s3.address("set"), "--json")
    assert built.json("subset", s3.address("set/recipe.yaml"), "--out", "again", "--json")["id"] == made["id"]
    assert len(ClipDataset(s3.address("set"), split="val")) == made["audit"]["splits"]["val"]["clips"]
    assert [one["id"] for one in built.json("datasets", "--json")] == [made["id"]] * 2
    built.cli("evict", s3.address("set"))
    left = [name for name in s3.store.find(f"{s3.prefix}/set/") if s3.store.size(name)]  # It lists empty folders too.
    assert not left and len(built.json("datasets", "--json")) == 1
