"""The inventory, DROID's instructions, and choosing episodes before fetching them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from pointworld_assets import Dataset
from pointworld_assets.clips.folder import Folder
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.demo.replica import write_annotations, write_package
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.workspace.files import StagedFile, tree_size
from tests.world import (
    DRAWER,
    EMPTY,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHORT,
    SPLIT,
    folder_samples,
    split_file,
    tar_keys,
    tree,
)

PINNED = "bcb840c3b496533e0adf548a54b51f2f00057837"


def parts(hub):
    return sorted({request.path.split("/")[-2] for request in hub.asked_for("flows-fs-optimized/shard-")})


def inventory(world, columns):
    rows = world.json("query", f"SELECT episode_uuid, {columns} FROM inventory", "--format", "json")
    return {row.pop("episode_uuid"): row for row in rows}


@pytest.mark.slow
def test_finding_pricing_and_fetching_within_a_tenth_of_the_release(world, hub):
    specs = [EpisodeSpec("Lab", n, frames=11, tracks=7000) for n in range(72)]
    drawers = {4: 1, 5: 1, 40: 13}
    specs = [replace(spec, instructions=("open the drawer" if spec.number in drawers else "wipe",)) for spec in specs]
    world.republish([specs[n : n + 3] for n in range(0, 72, 3)])
    write_annotations(world.root, specs)
    budget, needed = tree_size(world.hub) // 10, ["shard-000001", "shard-000013"]
    world.set(annotations=world.root, disk_budget=budget, split="episode:0")

    plan = world.json("plan", "--find", DRAWER, "--json")
    price = world.json("subset", "--find", DRAWER, "--out", "drawers", "--dry-run", "--json")
    assert {row["shard_id"]: row["matches"] for row in plan["shards"]} == dict(zip(needed, [2, 1], strict=True))
    assert any("DISK_BUDGET" in note for note in plan["notes"])
    assert price["fetch_bytes"] == sum(world.part(shard_id).stat().st_size for shard_id in needed)
    assert price["fits"] and not parts(hub) and not Path("drawers").exists()

    sizes, write = [], StagedFile.write

    def measured(file, content):
        write(file, content)
        sizes.append(tree_size(world.home) + tree_size("drawers"))

    with mock.patch.object(StagedFile, "write", measured):
        world.cli("subset", "--find", DRAWER, "--out", "drawers")
    assert tar_keys("drawers") == [clip_id for n in drawers for clip_id in specs[n].clip_ids]
    assert parts(hub) == needed
    assert tree_size("drawers") < max(sizes) <= budget
    assert tree_size("drawers") == pytest.approx(price["keep_bytes"], rel=0.15)

    hub.requests.clear()
    assert not world.json("subset", "--find", "true", "--dry-run", "--json")["fits"]
    assert "disk budget" in world.cli("subset", "--find", "true", "--out", "drawers", status=1).stderr
    assert tree_size(world.home) + tree_size("drawers") <= budget and len(parts(hub)) <= 1
    assert set(tar_keys("drawers")) >= set(specs[40].clip_ids)


def test_the_budget_holds_when_the_estimate_is_too_low(world):
    large = EpisodeSpec("Lab", 0, frames=41, tracks=3000)
    world.republish([[large, *(EpisodeSpec("Lab", n, frames=0) for n in range(1, 20))]])
    world.set(disk_budget="3MB")
    arguments = ["subset", "--find", f"episode_uuid = '{large.uuid}'", "--out", "one"]
    assert world.json(*arguments, "--dry-run", "--json")["fits"]
    assert "disk budget" in world.cli(*arguments, status=1).stderr
    assert tree_size(world.home) + tree_size("one") < 3e6


def test_the_inventory_knows_every_episode_before_any_shard_is_fetched(world, hub, annotated):
    world.set(split=split_file(world.root / "split.json", PLAIN.clip_ids[:2]))
    rows = inventory(world, "* EXCLUDE episode_uuid")
    assert len(rows) == 8 and not parts(hub)
    assert rows[PLAIN.uuid] == {
        "shard_id": S0,
        "lab": "Alpha",
        "date": "2023-06-01",
        "success": True,
        "scene_path": f"gs://gresearch/robotics/droid_raw/1.0.1/{PLAIN.folder}/",
        "episode_path": PLAIN.folder,
        "final_loss": Dataset().calibration(PLAIN.uuid).final_loss,
        "instructions": "Open the drawer; Pull it out",
        "test_clips": 2,
        "has_test_clips": True,
        "state": "missing",
    }
    assert [rows[HOSTILE.uuid][name] for name in ("success", "instructions", "test_clips")] == [False, None, 0]
    world.build()
    assert dict(map(dict.values, world.rows("SELECT DISTINCT shard_id, state FROM inventory"))) == SETTLED
    world.set(split=SPLIT)
    rows = inventory(world, "test_clips, has_test_clips")
    assert [list(rows[spec.uuid].values()) for spec in (PLAIN, HOSTILE)] == [[None, True], [0, False]]
    world.set(split="episode:x")
    assert "SPLIT cannot be" in world.cli("query", "SELECT test_clips FROM inventory", status=2).stderr


def test_untidy_instructions(world, annotated):
    one, two, three = (f"language_instruction{n}" for n in (1, 2, 3))
    document = {
        PLAIN.uuid.lower(): {three: "last\n", one: " open  the\tdrawer ", two: ""},
        JITTERY.uuid.upper(): {one: "same", two: "same", three: None},
        JITTERY.uuid: {one: "other \ud83d"},
        SHORT.uuid: {one: "", two: " \n"},
        HOSTILE.uuid: {},
        EMPTY.uuid: None,
        "Other+0+2020-01-01-00h-00m-00s": {one: "drawer"},
    }
    annotated.write_text(json.dumps(document), encoding="utf-8-sig")
    said = {
        uuid: row["instructions"]
        for uuid, row in inventory(world, "instructions").items()
        if row["instructions"] is not None
    }
    assert said == {PLAIN.uuid: "open the drawer; last", JITTERY.uuid: "same; other ?"}
    assert "2 of 8 episodes have an instruction" in world.cli("plan", "--find", DRAWER).stderr
    for content, cause in (("[1]", "does not have the form"), ('{"a": ', "is not JSON")):
        annotated.write_text(content)
        assert cause in world.cli("plan", "--find", DRAWER, status=1).stderr
    world.set(annotations="None")
    assert "ANNOTATIONS is none" in world.cli("plan", "--find", DRAWER, status=1).stderr


@pytest.mark.one_quick_case
@pytest.mark.parametrize("setting", ["", "acme/notes", "hf://datasets/acme/notes@main", "URL", "URL/" + FILE])
def test_instructions_are_fetched_once_and_only_when_needed(built, annotated, serve, setting):
    server = serve(annotated.parent)
    server.commit, os.environ["HF_ENDPOINT"] = PINNED, server.url
    built.set(annotations=setting.replace("URL", server.url))
    built.cli("plan", "--find", "lab = 'Alpha' AND scene_path <> 'instructions'")
    built.cli("query", "SELECT clip_id FROM clips WHERE task <> 'instructions'")
    built.cli("run", "2", status=1)  # It has no tars to put instructions beside.
    assert not server.requests
    for _ in range(2):
        assert [row["shard_id"] for row in built.json("plan", "--find", DRAWER, "--json")["shards"]] == [S0, S1]
    [request] = server.asked_for(FILE)
    assert setting or request.path == f"/KarlP/droid/resolve/{PINNED}/{FILE}"
    assert "URL" in setting or built.project().home.receipt("annotations", "annotations").facts["revision"] == PINNED


def test_instructions_out_of_reach(built):
    assert "Set ANNOTATIONS" in built.cli("plan", "--find", DRAWER, status=1).stderr
    result = built.cli("query", "SELECT * FROM inventory")
    assert PLAIN.uuid in result.stdout and "instructions is empty" in result.stderr


def test_ranking_by_matches_and_running_what_is_found(world, annotated):
    find = f"lab = 'Gamma' OR {DRAWER}"
    result = world.cli("plan", "--find", find, "--rank", "matches", "--top", 1)
    assert S1 in result.stdout and S0 not in result.stdout and "little download" in result.stderr
    assert [row["shard_id"] for row in world.json("plan", "0", "2", "--find", find, "--json")["shards"]] == [S0]
    assert "--find" in world.cli("plan", "--rank", "matches", status=2).stderr
    assert "subset --where" in world.cli("plan", "--find", "grasps > 0", status=2).stderr
    world.cli("run", "--find", "instructions LIKE 'Open%'")
    assert world.states() == {S0: "done", S1: "missing", S2: "missing"}


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    "where",
    [
        "start_frame > 0",
        "split = 'test'",
        "clip_id IN (SELECT clip_id FROM views WHERE track_count > 170)",
        "instructions LIKE 'C%'",
    ],
)
def test_find_with_where_gives_what_where_gives_after_a_run(world, hub, annotated, where):
    world.cli("subset", "--find", DRAWER, "--where", "no_such_column", "--out", "early", status=2)
    assert not parts(hub)
    world.cli("subset", "--find", DRAWER, "--out", "early")
    hub.requests.clear()
    world.cli("subset", "--find", DRAWER, "--where", where, "--out", "early")
    assert not parts(hub) and not list(world.home.glob("retired/*/*"))
    world.build().cli("subset", "--where", f"{DRAWER} AND {where}", "--out", "late")
    assert 0 < len(tar_keys("late")) < len(PLAIN.clip_ids + JITTERY.clip_ids)
    assert folder_samples("early") == folder_samples("late")
    assert Path("early/clips.parquet").read_bytes() == Path("late/clips.parquet").read_bytes()


def test_find_stands_behind_the_gate(world):
    world.cli("subset", "--find", "lab = 'Delta'", "--where", "start_frame = 0", "--out", "out", status=1)
    assert not tar_keys("out") and world.states()[S2] == "blocked"


def test_excluding_clips_and_episodes(built, annotated):
    Path("bad.csv").write_text(f"clip_id;why\n{PLAIN.uuid}_flows-5:16;blurred\n{JITTERY.uuid};dark\ntypo;x\n")
    expected = [clip_id for clip_id in PLAIN.clip_ids if not clip_id.endswith("-5:16")]
    for number, choice in enumerate((["--find", DRAWER], ["--where", "lab = 'Alpha'"])):
        built.cli("subset", *choice, "--out", number)
        assert "typo" in built.cli("subset", *choice, "--exclude", "bad.csv", "--out", number).stderr
        assert tar_keys(str(number)) == expected
    assert "excludes all" in built.cli("subset", "bad.csv", "--exclude", "bad.csv", "--out", "x", status=1).stderr


def test_one_command_gives_the_evaluation_set(world):
    name = "expert_confidence-seed=42.h5"
    arguments = ["subset", "--find", "test_clips > 0", "--where", "split = 'test'", "--confidence", "--out", "eval"]
    world.set(split=split_file(world.root / "split.json", PLAIN.clip_ids[:2]))
    assert "is missing" in world.cli(*arguments, status=1).stderr and not tar_keys("eval")
    write_package(world.hub, CONFIDENCE, [(f"{CONFIDENCE}/{name}", b"scores")])
    world.cli("plan")
    assert "not the paper's" in world.cli(*arguments).stderr
    assert tar_keys("eval", "test") == tar_keys("eval") == PLAIN.clip_ids[:2]
    assert Path("eval/test", name).read_bytes() == b"scores" and not (world.home / "wds/test" / name).exists()


def test_a_subset_explains_itself(world, annotated):
    world.cli("subset", "--find", DRAWER, "--where", "task <> '\n# <b>'", "--out", "drawers")
    readme, report = Path("drawers/README.md").read_text(), json.loads(Path("drawers/report.json").read_text())
    for fact in (
        DRAWER,
        report["revision"],
        report["content_digest"],
        f"SPLIT: {SPLIT}",
        "clips: 7",
        "LICENSE.txt",
        "Citation",
    ):
        assert fact in readme
    assert "\n# <b>" not in readme
    expected = Dataset().clip(JITTERY.clip_ids[1])
    rows, joints = expected.trajectory_rows, expected.joint_positions
    shutil.rmtree(world.home)
    before, dataset = tree("drawers"), Dataset("drawers")
    frame = dataset.table("clips").set_index("clip_id")
    assert list(frame.index) == PLAIN.clip_ids + JITTERY.clip_ids
    assert list(frame.loc[expected.id, ["task", "instructions"]]) == [JITTERY.task, "Close the Drawer"]
    assert dataset.episodes() == list(dataset.table("episodes").episode_uuid) == [PLAIN.uuid, JITTERY.uuid]
    clip = dataset.clip(expected.id)
    assert (clip.trajectory_rows, clip.instructions) == (rows, ["Close the Drawer"])
    assert (clip.joint_positions == joints).all() and tree("drawers") == before


def test_a_readme_of_the_users_own_stays(built):
    built.cli("subset", "--where", "true", "--out", "out")
    Folder(Path("out").absolute(), "subset").withdraw("report", "report")
    Path("out/README.md").write_text("mine")
    assert "left as it is" in built.cli("subset", "--where", "true", "--out", "out").stderr
    assert Path("out/README.md").read_text() == "mine"


def test_snapshot_show(built, annotated):
    built.cli("plan", "--find", DRAWER)
    built.cli("snapshot", "create", "v1", "--where", DRAWER, "-m", "\x1b[31mred")
    shown = built.cli("snapshot", "show", "v1").stdout
    assert all(fact in shown for fact in (DRAWER, "clips: 7", "id: ", "synthetic", "Citation"))
    assert "\x1b" not in shown
    assert Dataset(at="v1").clip(PLAIN.clip_ids[0]).instructions == list(PLAIN.instructions)
