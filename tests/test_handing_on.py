"""One id for a dataset, a snapshot as one file, and a checkpoint's clips."""

import gzip
import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from pointworld_assets import ClipLoader, Dataset, SamplePoints, stack
from pointworld_assets.clips.snapshot_store import open_snapshot
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.snapshots import snapshot_file
from pointworld_assets.tables.sql import query
from tests.conftest import as_hub
from tests.shortcuts import save_review
from tests.test_keeping import remove_packages
from tests.test_measurements import measure
from tests.world import (
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    SHIFTED,
    SHORT,
    data_files,
    flip_byte,
    tar_keys,
    way_past,
)

USABLE = ["subset", "--where", "usable", "--out"]


def id_of(folder):
    return json.loads(Path(folder, "report.json").read_text())["id"]


def batches(folder, split):
    fields, transform = ["action_*", "instructions"], SamplePoints(16, cameras=True)
    loader = ClipLoader(folder, split=split, batch_size=1, fields=fields, transform=transform, collate=stack)
    return [(batch, loader.state_dict()) for batch in loader]


def hand_on(world, *options):
    """Exports the snapshot, and imports it into a home that has nothing."""
    world.cli("snapshot", "create", "v1", *options), world.cli("snapshot", "export", "v1", "-o", "v1.gz")
    shutil.move(world.home, "their home")
    world.cli("snapshot", "import", "v1.gz")


def edit_file(change):
    lines = [json.loads(line) for line in gzip.decompress(Path("v1.gz").read_bytes()).splitlines()]
    change(lines)
    Path("edited.gz").write_bytes(gzip.compress("".join(f"{json.dumps(line)}\n" for line in lines).encode()))
    return "edited.gz"


def test_the_same_clips_have_one_id_whatever_wrote_them(built):
    Path("mix.yaml").write_text("shuffle: 9\nsources: [{where: 'true', split: all}]")
    (
        built.cli(*USABLE, "subset", "--tar-size", "1.1MB"),
        built.cli(*USABLE, "flows", "--format", "h5", "--tar-size", "1GB"),
    )
    built.cli("mix", "mix.yaml", "-o", "mixture"), built.cli("subset", "--from", "flows", "--out", "copy")
    for n in (1, 2):
        built.cli(*USABLE, f"chunk{n}", "--chunk", f"{n}/2"), shutil.copytree(f"chunk{n}", "chunks", dirs_exist_ok=True)
    built.cli("run", "0")
    same = ClipLoader(built.home / "wds", split="train", batch_size=1).id
    assert built.json("lineage", built.home / "wds", "--json")["id"] == same
    built.cli("snapshot", "create", "named", "--from", "mixture"), built.cli("evict", "--all")
    for folder in ("subset", "flows", "mixture", "copy"):
        assert id_of(folder) == same and f"id: {same}" in Path(folder, "README.md").read_text()
        shutil.move(folder, f"moved {folder}")
    shutil.rmtree("chunks/actions")
    assert {ClipLoader(one, split="test", batch_size=1).id for one in ("chunks", "moved mixture")} == {same}
    built.cli("snapshot", "create", "evicted")
    assert {one["id"] for one in built.json("snapshot", "list", "--json")} == {same}
    assert "the same as the snapshot's" in built.cli("snapshot", "checkout", "evicted", "--out", "checkout").stderr
    traced = built.json("lineage", same, "--json")
    assert (sorted(traced["clips"]), traced["snapshots"]) == (EXPORTED, ["named", "evicted"])
    assert {one["kind"] for one in traced["written"]} == {"subset", "mixture", "checkout", "export"}
    citation = built.cli("snapshot", "show", "named", "--bibtex").stdout
    assert all(text in citation for text in (same, "2601.03782", "2403.12945", built.project().release.revision))
    assert all(line in Path("checkout/README.md").read_text() for line in citation.splitlines())


def test_other_clips_bytes_or_splits_have_another_id(built):
    def brighten(spec, path):
        with h5py.File(path, "r+") as file:
            for camera in file["0:11"].values() if spec == HOSTILE else ():
                if isinstance(camera, h5py.Group):
                    camera["scene_colors"][0, 0, 0] += 1

    def written(*options):
        return built.json("subset", "--find", "lab IN ('Alpha', 'Beta')", "--out", "out", "--json", *options)["id"]

    ids = [written(), written("--where", "start_frame = 0")]
    built.revise_first_shard()  # Another package, with the same clips.
    assert written() == ids[0]
    built.republish(edit=brighten)
    assert len({*ids, written(), written("--split", "episode:0")}) == 4


def test_a_colleague_with_the_file_and_the_source_gets_the_same_id_and_batches(world, annotated, serve):
    hub = as_hub(world, serve)
    measure(world), world.cli("run", "0-1", "--keep", "tables")
    for clip_id, review in ((PLAIN.clip_ids[1], "reject"), (PLAIN.clip_ids[2], "keep")):
        save_review(world.project().home, clip_id, "review", review)
        save_review(world.project().home, clip_id, "note", f"see {review}")
    where = "begins < 15 AND review IS DISTINCT FROM 'reject'"
    world.cli("subset", "--where", where, "--limit", 6, "--per-episode", 2, "--balance", "lab", "--out", "mine")
    hand_on(world, "--from", "mine"), hub.downloads()
    text = gzip.decompress(Path("v1.gz").read_bytes()).decode()
    assert str(Path.cwd()) not in text and "see reject" not in text
    world.set(split="episode:1", tar_size="1.1MB", measurements="none", annotations="none", keep="all")
    assert (
        where in world.cli("snapshot", "show", "v1").stdout and "limit: 6" in world.cli("snapshot", "show", "v1").stdout
    )
    assert len(world.json("query", "FROM clips JOIN opening USING (clip_id)", "--at", "v1", "--format", "json")) == 6
    checkout = ["snapshot", "checkout", "v1", "--out", "theirs"]
    planned = [one["shard_id"] for one in world.json(*checkout, "--dry-run", "--json")["shards"] if one["fetch_bytes"]]
    assert "waits for disk" in world.cli(*checkout, "--disk-budget", "100kB", status=1).stderr and hub.downloads() == []
    assert f"{id_of('mine')}, the same as" in world.cli(*checkout, "--disk-budget", "1GB").stderr
    assert hub.downloads() == planned == [S0, S1] and data_files("theirs") == data_files("mine")
    for split in ("train", "test"):
        np.testing.assert_equal(batches("theirs", split), batches("mine", split))
    assert world.json("lineage", "theirs", "--json")["snapshots"] == ["v1"]
    world.cli(*checkout[:-1], "flows", "--format", "h5")
    assert id_of("flows") == id_of("mine") and Dataset("flows").clip(tar_keys("mine")[0]).joint_torques.shape == (11, 7)


@pytest.mark.parametrize("change", ["manifest and package", "package alone"])
def test_a_checkout_names_the_package_that_changed(built, change):
    hand_on(built)
    built.revise_first_shard() if "manifest" in change else flip_byte(built.part(S0))
    said = built.cli("snapshot", "checkout", "v1", "--out", "out", status=1).stderr.splitlines()[-1]
    assert S0 in said and S1 not in said and not list(Path("out").glob(f"*/{S0}*"))
    built.cli(*way_past(said))
    assert sorted(tar_keys("out")) == sorted(JITTERY.clip_ids + SHORT.clip_ids)


def test_the_tables_are_searched_with_no_download_and_give_a_list(world, annotated):
    world.cli("run", "--all", "--keep", "tables", status=1)
    sql = (
        "SELECT clip_id FROM clips JOIN inventory USING (episode_uuid) WHERE grasps > 0 AND instructions LIKE '%rawer'"
    )
    expected = world.cli("query", sql, "--format", "csv").stdout
    tables = {name: world.rows(f"FROM {name} ORDER BY ALL") for name in ("alignment", "views", "cameras", "episodes")}
    hand_on(world), shutil.move(world.hub, "away")
    assert world.cli("query", sql, "--at", "v1", "--format", "csv").stdout == expected and "Alpha" in expected
    assert {
        name: query(open_snapshot(world.project().home, "v1"), f"FROM {name} ORDER BY ALL")[1] for name in tables
    } == {name: [tuple(row.values()) for row in rows] for name, rows in tables.items()}
    assert "imported already" in world.cli("snapshot", "import", "v1.gz").stderr
    world.cli("snapshot", "import", "v1.gz", "--name", "v2"), world.cli("verify")
    assert world.json("snapshot", "diff", "v1", "v2", "--json") == {"added": [], "removed": [], "changed": []}


def test_a_file_clears_no_clip(world):
    world.set(trajectories="none"), world.cli("run", "--all")
    hand_on(world)

    def all_fit(lines):
        for columns in (line["columns"] for line in lines if "verdict" in line.get("columns", ())):
            columns["verdict"] = ["fits"] * len(columns["verdict"])

    world.set(trajectories=world.raw), world.cli("snapshot", "import", edit_file(all_fit), "--name", "forged")
    said = world.cli("snapshot", "checkout", "forged", "--out", "out", status=1).stderr
    assert sorted(tar_keys("out")) == EXPORTED and "gate does not pass: unverified" in said
    remove_packages(world)
    world.cli("snapshot", "checkout", "forged", "--out", "out", "--misfit-share", 0.5, status=1)
    assert set(SHIFTED.clip_ids) - set(tar_keys("out")) == {SHIFTED.clip_ids[1]}


def contents(lines):
    return next(line["columns"] for line in lines if line.get("table") == "clip contents")


OWN = {
    "kind": "file",
    "key": "clip_id",
    "columns": {"a": "DOUBLE"},
    "version": "1",
    "origin": "a.csv",
    "description": "",
}
EDITS = {
    "newer": lambda lines: lines[0].update(format=3, kind="later"),
    "a path as its name": lambda lines: lines[0].update(name="../../x"),
    "SQL as a type": lambda lines: lines[0].update(own={"mine": OWN | {"columns": {"a": "INT); COPY x TO 'y'; --"}}}),
    "SQL as a column": lambda lines: lines[0].update(own={"mine": OWN | {"columns": {'a" FROM x --': "DOUBLE"}}}),
    "a built-in table as its own": lambda lines: lines[0].update(own={"clips": OWN}),
    "TeX as its revision": lambda lines: lines[0].update(revision="}\\input{x}"),
    "a path as a part": lambda lines: lines[-1].update(part="../x"),
    "a path as a clip": lambda lines: contents(lines)["clip_id"].__setitem__(0, "../x-0:11"),
    "another split": lambda lines: contents(lines).update(split=["train"] * len(contents(lines)["split"])),
    "a text as a number": lambda lines: contents(lines)["size"].__setitem__(0, "large"),
    "a short column": lambda lines: contents(lines)["size"].pop(),
    "no shard": lambda lines: lines.pop(1),
    "a list as a line": lambda lines: lines.append([]),
    "nothing": list.clear,
}


def test_a_wrong_file_gets_one_line_and_changes_nothing(built, monkeypatch):
    hand_on(built)
    built.cli("snapshot", "delete", "v1")
    before, whole = built.outputs(), Path("v1.gz").read_bytes()

    def refused(file, status=2):
        [line] = built.cli("snapshot", "import", file, status=status).stderr.splitlines()
        assert built.outputs() == before
        return line

    for name, change in EDITS.items():
        assert ("Upgrade" in refused(edit_file(change), 1 if name == "newer" else 2)) == (name == "newer"), name
    for content in (b"", b"clip_id\n", whole[:-9], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        Path("damaged").write_bytes(content), refused("damaged")
    Path("bomb").write_bytes(gzip.compress(bytes(30_000_000)))
    assert "limit" in refused("bomb")
    monkeypatch.setattr(snapshot_file, "MOST_FILE_BYTES", 100)
    assert "limit" in refused("v1.gz")


def test_a_snapshot_of_a_folder_is_the_folder_as_it_is(built, annotated):
    built.cli(*USABLE, "mine"), (expected := data_files("mine")), built.set(split="episode:0")
    built.cli("snapshot", "create", "v1", "--from", "mine", "--with-data")
    Path("twice.yaml").write_text("sources: [{shards: 'mine/*/*.tar', nrepeats: 2}]")
    Path("renamed.yaml").write_text("sources: [{shards: 'mine/*/*.tar', rename: [{from: gripper_open.npy, to: ''}]}]")
    for name, cause, status in (("twice", "repeated", 2), ("renamed", "changed their fields", 1)):
        built.cli("mix", f"{name}.yaml", "-o", name)
        assert cause in built.cli("snapshot", "create", name, "--from", name, status=status).stderr
    built.spoil_trajectory(SHORT)
    assert "the gate has refused" in built.cli("snapshot", "create", "v2", "--from", "mine", status=1).stderr
    for folder in ("mine", built.hub, built.raw, *(path for path in built.home.iterdir() if path.name != "snapshots")):
        shutil.rmtree(folder)
    built.cli("snapshot", "checkout", "v1", "--out", "again")
    assert data_files("again") == expected and built.json("lineage", "again", "--json")["snapshots"] == ["v1"]


def saved(folder, batches_taken=1, **options):
    loader = ClipLoader(folder, batch_size=1, **options)
    for _ in zip(range(batches_taken), loader, strict=False):
        pass
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    return loader.clip_ids


@pytest.mark.one_quick_case
@pytest.mark.filterwarnings("ignore:holdout")
@pytest.mark.parametrize(
    "options", [{"split": "train"}, {"split": "test", "keys": PLAIN.clip_ids[1::2]}, {"split": "val", "holdout": 0.99}]
)
def test_a_state_is_traced_after_its_folder_was_overwritten_and_deleted(built, options):
    built.cli(*USABLE, "out")
    clip_ids, first = saved("out", **options), id_of("out")
    assert sorted(clip_ids) == sorted(options.get("keys") or tar_keys("out", "train"))
    built.cli("subset", "--where", "start_frame = 0", "--out", "out"), shutil.rmtree("out")
    built.spoil_trajectory(HOSTILE), built.spoil_trajectory(PLAIN, row=12), built.cli("run", "0", status=1)
    traced = built.json("lineage", "state.json", "--json")
    assert (traced["clips"], traced["seen"], traced["id"]) == (clip_ids, 1, first)
    assert (traced["chosen_by"]["where"], traced["revision"]) == ("usable", built.project().release.revision)
    assert traced["misfits_since"] == [HOSTILE.clip_ids[0] if "keys" not in options else PLAIN.clip_ids[1]]
    assert traced["refused_since"] == [one for one in clip_ids if episode_of(one) != JITTERY.uuid]
    assert clip_ids[0] in built.cli("lineage", "state.json").stdout


def test_a_trainer_that_counts_epochs_from_1_is_not_said_to_have_seen_every_clip(built):
    loader = ClipLoader(built.home / "wds", split="train", batch_size=1)
    loader.set_epoch(1), next(iter(loader))
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    traced = built.json("lineage", "state.json", "--json")
    assert (traced["seen"], traced["position"]) == (None, 1) and "is not known" in traced["notes"][0]


def test_a_state_of_wds_is_traced_and_other_files_are_named(world):
    world.cli("run", "0")
    clip_ids = saved(world.home / "wds", 9, split="train")
    world.cli("run", "1")
    traced = world.json("lineage", "state.json", "--json")
    assert (traced["clips"], traced["epoch"]) == (HOSTILE.clip_ids, 1) and clip_ids == traced["clips"]
    assert "does not know the folder" in world.cli("lineage", "state.json", "--home", "other", status=1).stderr
    Path("model.pt").write_bytes(os.urandom(99))
    assert "json.dumps(loader.state_dict())" in world.cli("lineage", "model.pt", status=2).stderr
    assert world.cli("--version").stdout.startswith("pointworld-assets 0.")
