"""Every folder has a recipe that makes it again."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from pointworld_assets import ClipDataset, Dataset, PointWorldError
from pointworld_assets.clips.known_folders import _Note, known_folders
from pointworld_assets.droid.ids import lab_of
from pointworld_assets.droid.scan import ShardScan
from tests.processes import killed
from tests.test_measurements import measure
from tests.test_released import opened, unpack
from tests.test_splits import by_clip, labels, report_of
from tests.world import (
    BESIDE_SHIFTED,
    DRAWER,
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S1,
    SPLIT,
    UNRECORDED,
    EpisodeSpec,
    data_files,
    flip_byte,
    tree,
    way_past,
)

MANY = [
    [EpisodeSpec(lab, 2 * n + k, tracks=5, cameras=1) for k, lab in enumerate(labs)]
    for n, labs in enumerate(["TT", "TA", "TT", "BB", "TT", "AB"])
]
GOOD = ["--find", "lab IN ('Alpha', 'Beta')"]


def mending_command(said):
    return shlex.split(re.search("To mend it, run `pointworld-assets (.*?)`", said)[1])


def write_a_mixture(world):
    sources = "[{where: \"lab = 'Alpha'\", split: all, nrepeats: 2}, {shards: 'other/*/*.tar'}]"
    Path("mix.yaml").write_text(f"{{stop: all, shuffle: 5, sources: {sources}}}")
    world.cli("mix", "mix.yaml", "--count", 9, "--skip", 1, "--seed", 3, "-o", "out")


def write_a_checkout(world):
    world.cli("snapshot", "create", "v1", "--from", "other"), world.cli("snapshot", "checkout", "v1", "--out", "out")


WRITERS = {
    "instructions": lambda world: world.cli("subset", "--find", DRAWER, "--limit", 3, "--out", "out"),
    "measurement": lambda world: world.cli("subset", *GOOD, "--test", "begins = 5", "--out", "out"),
    "python": lambda world: Dataset().subset(pd.DataFrame({"clip_id": EXPORTED[1:5]}), format="h5", out="out"),
    "from": lambda world: world.cli("subset", "--from", "other", "--where", "start_frame < 9", "--out", "out"),
    "mixture": write_a_mixture,
    "checkout": write_a_checkout,
}


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
def test_every_folders_recipe_alone_gives_its_id_in_a_new_home_with_other_settings(world, annotated, hub, kind):
    by_clip(world), measure(world), Dataset().run("0-1")
    world.cli("subset", "--where", "lab = 'Beta'", "--val", "success", "--out", "other")
    WRITERS[kind](world)
    Path("elsewhere").mkdir(), shutil.copy("out/recipe.yaml", "elsewhere"), hub.downloads()
    for name in ("split.json", "mix.yaml"):
        Path(name).unlink(missing_ok=True)
    if kind != "mixture":
        shutil.rmtree("other")
    world.set(home="new", split="episode:1", annotations="none", measurements="none", max_stride=2, tar_size="2MB")
    said = world.cli("subset", "elsewhere/recipe.yaml", "--out", "again").stderr
    assert "The recipe's max_stride of 4 is used" in said
    assert "The recipe's split, split.json, is used" in said or kind != "instructions"
    assert report_of("again")["id"] == report_of("out")["id"] and labels("again") == labels("out")
    assert tree("again/train") == tree("out/train")
    downloads = hub.downloads()
    assert downloads == sorted(set(downloads)) != []
    assert Dataset("third").subset("again/recipe.yaml", out="third time")["id"] == report_of("out")["id"]


def test_a_recipe_that_is_changed_chooses_afresh(built):
    built.cli("subset", "--where", "lab = 'Alpha'", "--limit", 2, "--val", "clip_id:0.3", "--out", "out")
    small = labels("out")
    built.cli("subset", "out/recipe.yaml", "--limit", 3, "--out", "grown")
    assert small.items() < labels("grown").items()
    recipe = Path("out/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("'Alpha'", "'Beta'"))
    assert built.json("status", "--json")["folders"][0]["state"] == "current"
    built.cli("subset", recipe, "--out", "out")
    assert set(map(lab_of, labels("out"))) == {"Beta"}


def test_growth_keeps_the_clips_although_the_catalog_has_grown(world):
    world.republish(MANY), world.build("shard-000005")
    world.cli("subset", "--where", "true", "--limit", 4, "--out", "v1"), world.build()
    world.cli("subset", "v1/recipe.yaml", "--limit", 6, "--out", "v2")
    world.cli("subset", "--where", "true", "--limit", 6, "--out", "afresh")
    assert labels("v1").items() < labels("v2").items() and not labels("v1").keys() < labels("afresh").keys()
    world.cli("subset", "v2/recipe.yaml", "--limit", 7, "--out", "v3")
    assert labels("v2").items() < labels("v3").items() and len(labels("v3")) == 7


def test_the_way_past_a_failed_shard_works_in_a_home_that_lacks_the_recipes_table(built):
    Dataset().add_table("scores", {"clip_id": EXPORTED, "err": [0.1, 0.9] * 5})
    built.cli("subset", *GOOD, "--where", "err < 0.5", "--out", "out")
    built.set(home="other"), flip_byte(built.part(S1))
    built.cli(*way_past(built.cli("subset", "out/recipe.yaml", "--out", "again", status=1).stderr))
    assert labels("again") == {
        one: split for one, split in labels("out").items() if one in PLAIN.clip_ids + HOSTILE.clip_ids
    }


def test_mended_clips_come_back_once_the_gate_clears_them(built):
    built.cli("subset", "--where", "true", "--out", "out"), shutil.copy(built.trajectory(JITTERY), "sound.h5")
    before = report_of("out")["id"]
    built.spoil_trajectory(JITTERY)
    assert f"it gave the id {before}" in built.cli("subset", "out/recipe.yaml", "--out", "out").stderr
    shutil.copy("sound.h5", built.trajectory(JITTERY)), built.cli("subset", "out/recipe.yaml", "--out", "out")
    assert report_of("out")["id"] == before


@pytest.mark.parametrize(
    "text", ["exclude: 7", "exclude: [1, 2]", "list: 5", "list: []", 'list: "a\\0"', "test: [a]", "val:"]
)
def test_a_mistake_in_a_recipe_is_told_in_plain_words(world, text):
    Path("mine.yaml").write_text(f"find: true\n{text}")
    said = world.cli("subset", "mine.yaml", "--out", "out", status=2).stderr
    assert text.partition(":")[0] in said and "union" not in said


@pytest.mark.parametrize("choice", [GOOD, ["--where", "true"]])
def test_the_mending_command_moves_no_clip(built, choice):
    built.cli("subset", *choice, "--split", "episode:1", "--out", "my set")
    built.set(split=SPLIT), built.spoil_trajectory(JITTERY)
    Path("my set").rename("moved"), built.cli("lineage", "moved")
    command = mending_command(built.cli("run", "1", status=1).stderr)
    with pytest.raises(PointWorldError) as refusal:
        ClipDataset("moved", split="test")
    assert mending_command(str(refusal.value)) == command and command[1].endswith("moved/recipe.yaml")
    built.cli(*command, status=int(choice == GOOD))
    assert labels("moved") == dict.fromkeys([*PLAIN.clip_ids, *HOSTILE.clip_ids], "test")


@pytest.mark.parametrize("recorded", ["episode:0", "a-file-that-is-gone.json"])
def test_an_earlier_releases_folder_is_mended_under_its_own_split(recorded):
    unpack("b98e6eb")
    world, report = opened("home"), Path("drawers/report.json")
    report.write_text(report.read_text().replace("episode:0", recorded))
    before = labels("drawers")
    world.set(split="episode:1")
    for path in Path("home/elsewhere").glob("*.json"):  # They name the place where the fixture was made.
        note = _Note.load(path)
        name = Path(note.folder).name
        _Note(folder=str(Path(name).absolute()), kind=note.kind, command=[*note.command[:-1], name]).save(path)
    [folder] = [one for one in known_folders(world.project().home, "subset") if one.root.name == "drawers"]
    world.cli(*folder.command)
    assert labels("drawers") == before != {}


@pytest.mark.slow
def test_a_recipe_survives_a_kill_and_somebody_elses_is_left_alone(built):
    command = ["subset", *GOOD, "--test", "lab = 'Beta'", "--out"]
    changes = killed(0, *command, "whole")
    killed(changes // 2, *command, "out")
    built.cli("subset", "out/recipe.yaml", "--out", "out")
    assert data_files("out") == data_files("whole")
    Path("out/.pointworld-subset/wrote-recipe").unlink(), Path("out/recipe.yaml").write_text("mine")
    built.cli("subset", *GOOD, "--out", "out"), built.cli("evict", "out")
    assert tree("out").keys() == {"recipe.yaml"} and Path("out/recipe.yaml").read_text() == "mine"


def test_a_recipe_says_when_it_cannot_give_its_dataset(built):
    built.cli("subset", "--where", "true", "--out", "out")
    assert (
        "TRAJECTORIES is none"
        in built.cli("subset", "out/recipe.yaml", "--out", "a", "--trajectories", "none", status=2).stderr
    )
    built.set(trajectories=built.raw), built.spoil_trajectory(JITTERY)
    assert "is not the dataset" in built.cli("subset", "out/recipe.yaml", "--out", "a", status=1).stderr
    assert set(labels("a")).isdisjoint(JITTERY.clip_ids)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("folder", ["out", "copy"])
def test_a_recipe_without_the_gate_lets_no_misfit_through_where_there_is_one(world, folder):
    world.cli("subset", "--find", "true", "--trajectories", "none", "--out", "out")
    world.cli("subset", "--from", "out", "--out", "copy")
    world.set(home="gated", trajectories=world.raw)
    world.cli("subset", f"{folder}/recipe.yaml", "--out", "again", status=1)
    assert sorted(labels("again")) == sorted([*EXPORTED, *UNRECORDED.clip_ids])


def test_a_stricter_recipe_leaves_the_homes_verdicts_alone(world):
    world.cli("subset", "--find", "true", "--out", "out", status=1)
    world.set(home="loose", misfit_share=0.5), world.build()
    before = world.exported()
    world.cli("subset", "out/recipe.yaml", "--out", "again", status=1)
    assert labels("again") == labels("out") and (world.exported(), set(world.states().values())) == (before, {"done"})


@pytest.mark.one_quick_case
@pytest.mark.parametrize("of_a_folder", [True, False])
def test_a_checkout_names_all_the_gate_settings_that_it_needs_before_any_download(world, hub, of_a_folder):
    world.set(misfit_share=0.5, allow_unverified="true"), world.build()
    world.cli("subset", "--where", "start_frame = 0", "--out", "out")
    world.cli("snapshot", "create", "v1", *(["--from", "out"] if of_a_folder else []))
    world.cli("snapshot", "export", "v1", "-o", "v1.gz"), hub.downloads()
    world.set(home="theirs", misfit_share=0, allow_unverified="false", max_stride=2)
    world.cli("snapshot", "import", "v1.gz")
    said = world.cli("snapshot", "checkout", "v1", "--out", "copy", status=1).stderr
    flags = said.rpartition("Add ")[2].split()
    assert (
        flags == ["--misfit-share", "0.25", "--max-stride", "3", "--allow-unverified", "true"] and not hub.downloads()
    )
    assert "the same as the snapshot's" in world.cli("snapshot", "checkout", "v1", "--out", "copy", *flags).stderr
    assert BESIDE_SHIFTED.clip_ids[0] in labels("copy")


def test_an_earlier_home_gets_the_new_columns_from_its_scans():
    unpack("b98e6eb")
    world = opened("home")
    scan = json.loads(Path("home/scans/shard-000001.json").read_text())
    stored = ShardScan.model_validate_json(json.dumps(scan))
    stored.episodes[0].attributes |= {"scene_id": 7, "building": " Hall ", "robot_serial": ""}
    Path("home/scans/shard-000001.json").write_bytes(stored.to_bytes())
    for table in ("clips", "episodes"):
        found = world.rows(f"SELECT DISTINCT scene_id, building, robot_serial FROM {table} WHERE shard_id = '{S1}'")
        assert found == [{"scene_id": "7", "building": "Hall", "robot_serial": None}]
