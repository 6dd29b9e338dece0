"""Every folder has a recipe that makes it again, and datasets can be grown, compared, listed and cleared away."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pointworld_assets import ClipDataset, Dataset, PointWorldError, UsageError
from pointworld_assets.clips.known_folders import _Note, known_folders
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.droid.scan import ShardScan
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import open_project
from pointworld_assets.tables.foresight import may_meet
from pointworld_assets.tables.sql import clips_where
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
    S0,
    S1,
    S2,
    SHORT,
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


# A recipe is complete.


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


# Growing


def test_a_shard_that_cannot_match_by_the_scores_is_not_downloaded(world, hub):
    world.republish(MANY)
    scored = [clip_id for spec in MANY[3] for clip_id in spec.clip_ids]
    world.cli("subset", "--find", "shard_id = 'shard-000003'", "--out", "first"), hub.downloads()
    Dataset().add_table("scores", {"clip_id": scored, "err": [0.05, 0.5] * 3})
    request = ["subset", "--find", "true", "--where", "err < 0.1", "--limit", 30]
    assert world.json(*request, "--dry-run", "--json")["worst_fetch_bytes"] == 0
    assert "Left out 10 episodes with no clip that can meet" in world.cli(*request, "--out", "out").stderr
    assert (sorted(labels("out")), hub.downloads()) == (sorted(scored[::2]), [])


@pytest.mark.parametrize(
    "options",
    [
        ["--where", "lab <> 'T'", "--balance", "lab", "--limit", 30],
        ["--where", "grasps >= 0 AND NOT (lab = 'T' OR releases > 9)"],
        ["--test", "lab IN ('A', 'B')", "--where", "split = 'test'"],
    ],
)
def test_a_shard_that_cannot_match_by_its_labs_is_not_downloaded(world, hub, options):
    world.republish(MANY)
    world.cli("subset", "--find", "true", *options, "--out", "out")
    assert hub.downloads() == [S1, "shard-000003", "shard-000005"] and len(labels("out")) == 15


ATOMS = st.sampled_from(
    [
        "lab = 'Alpha'",
        "err < 0.5",
        "err IS NULL",
        "coalesce(err, 1) > 0.4",
        "start_frame = 5",
        "success",
        "clip_id LIKE '%-0:11'",
        "err * 10 > start_frame",
        "date > DATE '2023-01-01'",
        "review IS DISTINCT FROM 'reject'",
        "clip_id IN (SELECT clip_id FROM scores WHERE err > 0.2)",
        "clip_id IN (SELECT clip_id FROM scores WHERE clip_id LIKE '%:16')",
        "episode_uuid IN (SELECT episode_uuid FROM episodes WHERE clip_count > 2)",
        "list_contains(list_transform([1, 5], lambda x: x + 0), start_frame)",
        "CASE WHEN lab = 'Beta' THEN err > 0 ELSE NULL END",
    ]
)
CONDITIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("NOT ({})".format, inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["AND", "OR"]), inner)
    ),
    max_leaves=4,
)


def test_no_episode_that_has_a_match_is_ever_ruled_out(built):
    Dataset().add_table("scores", {"clip_id": EXPORTED[::2], "err": [0.1, 0.9, None, 0.3, 0.6]})
    project = built.project()

    @settings(max_examples=40)
    @given(CONDITIONS)
    def check(condition):
        matching = {uuid for (uuid,) in clips_where(project.tables, condition, "episode_uuid")}
        assert matching <= may_meet(project.tables, condition, project.shard_ids)

    check()


def test_conditions_and_lists_narrow_each_other(built):
    def chosen(*arguments):
        built.cli("subset", *arguments, "--out", "out")
        return sorted(labels("out"))

    Path("list.txt").write_text("\n".join([PLAIN.uuid, *HOSTILE.clip_ids]))
    Path("some.sql").write_text("SELECT lab, clip_id FROM clips WHERE lab = 'Alpha';")
    Path("some.yaml").write_text("{list: list.txt, where: start_frame > 0}")
    second = sorted([PLAIN.clip_ids[1], JITTERY.clip_ids[1]])
    assert chosen("--where", "lab = 'Alpha' -- a comment", "--where", "start_frame = 5 OR false") == second
    assert chosen("some.sql", "--where", "start_frame = 5") == second
    assert chosen("list.txt", "--where", "start_frame = 5") == [PLAIN.clip_ids[1], HOSTILE.clip_ids[1]]
    assert chosen("list.txt", "--find", "lab = 'Beta'") == HOSTILE.clip_ids
    assert chosen("--find", "lab = 'Beta'", "--find", "SELECT clip_id FROM clips WHERE success") == SHORT.clip_ids
    assert chosen("some.yaml", "--where", "start_frame < 9", "--find", "success") == [PLAIN.clip_ids[1]]
    built.cli("snapshot", "create", "v1", "--where", "lab = 'Alpha'", "--where", "start_frame = 5")
    assert built.json("snapshot", "list", "--json")[0]["clips"] == 2
    plan = built.json("plan", "--find", f"shard_id <> '{S0}'", "--find", f"shard_id <> '{S2}'", "--json")
    assert [shard["shard_id"] for shard in plan["shards"]] == [S1]
    built.cli("subset", "--where", "true) OR (true", "--where", "false", "--out", "out", status=2)


@pytest.mark.parametrize(
    "arguments",
    [
        ["subset", "--find", "true", "--limit", 1, "--limit=2", "--out", "out"],
        ["subset", "--find", "true", "--test", "none", "--test", "true", "--out", "out"],
        ["snapshot", "create", "v1", "-m", "a", "--message", "b"],
        ["--home", "a", "--home", "b", "status"],
    ],
)
def test_an_option_with_two_values_is_refused(world, arguments):
    assert "takes one value" in world.cli(*arguments, status=2).stderr


def test_what_lacks_the_balanced_column_is_left_out_and_counted(built):
    Dataset().add_table("kinds", {"episode_uuid": [PLAIN.uuid, HOSTILE.uuid], "kind": ["a", "b"]})
    Dataset().add_table("bins", {"clip_id": [*PLAIN.clip_ids[:2], *HOSTILE.clip_ids], "bin": [1, 1, 2, 2]})
    built.cli("subset", *GOOD, "--out", "all")
    for choice, column, count in [
        (GOOD, "kind", "Left out 2 episodes with no value in kind"),
        (["--where", "true"], "kind", "4 with no value"),
        (["--from", "all"], "kind", "4 with no value"),
        (GOOD, "bin", "2 with no value"),
    ]:
        assert count in built.cli("subset", *choice, "--balance", column, "--limit", 4, "--out", "out").stderr
        assert sorted(map(lab_of, labels("out"))) == ["Alpha", "Alpha", "Beta", "Beta"]
        assert set(map(episode_of, labels("out"))) == {PLAIN.uuid, HOSTILE.uuid}


@pytest.mark.parametrize("way_on", ["raise", "confirm"])
def test_an_edited_measurement_stops_until_its_version_is_raised_or_its_values_are_confirmed(world, hub, way_on):
    measure(world), world.cli("run", "0"), hub.downloads()
    measure(world, '{"begins": clip.start + 100}')
    for command in (["run", "1"], ["subset", *GOOD, "--out", "out"]):
        said = world.cli(*command, status=1).stderr
        assert "raise its version" in said and "table confirm opening" in said and not hub.downloads()
    assert max(world.column("SELECT begins FROM opening")) < 100
    if way_on == "raise":
        measure(world, '{"begins": clip.start + 100}', version=2)
    else:
        assert "The 6 stored values" in world.cli("table", "confirm", "opening").stderr
    assert "was edited" not in world.cli("run", "0-1").stderr
    assert sum(value < 100 for value in world.column("SELECT begins FROM opening")) == (0 if way_on == "raise" else 6)
    world.cli("verify")


def test_the_step_itself_refuses_to_mix_two_definitions(world):
    world.build(), measure(world), world.cli("run", "0"), measure(world, '{"begins": 1}')
    with pytest.raises(PointWorldError, match="table confirm"):
        materialize(open_project(load=True), "opening", S1)
    world.cli("table", "confirm", "opening")
    assert world.states()[S1] == "stale"


# Comparing and clearing up


def test_diff_leads_with_the_recipe_and_what_the_sets_are_made_of(built):
    built.cli("subset", "--where", "lab = 'Alpha'", "--out", "a")
    built.cli("subset", "--where", "true", "--val", f"episode_uuid = '{JITTERY.uuid}'", "--out", "b")
    lines = [" ".join(line.split()) for line in built.cli("snapshot", "diff", "a", "b").stdout.splitlines()]
    assert lines[:2] == ["The recipe changed:", "where: lab = 'Alpha' -> true"]
    assert lines[3:7] == ["before after", "labs 1 2", "scenes 2 4", "episodes 2 4"]
    assert "3 clips moved from train to val." in lines and lines[-1] == "3 added, 0 removed, 3 changed"
    built.cli("snapshot", "create", "v1", "--from", "b")
    assert built.cli("snapshot", "diff", "b", "v1").stdout == "0 added, 0 removed, 0 changed\n"
    assert built.json("snapshot", "diff", "v1", "a", "--json")["removed"] == [*HOSTILE.clip_ids, *SHORT.clip_ids]


def test_datasets_lists_every_folder_and_evict_deletes_only_what_we_wrote(world):
    world.cli("subset", *GOOD, "--out", "all"), world.cli("subset", *GOOD, "--limit", 6, "--out", "0-9")
    world.cli("subset", *GOOD, "--limit", 2, "--out", "0-9")
    Path("mix.yaml").write_text("sources: [{shards: '0-9/*/*.tar'}]"), world.cli("mix", "mix.yaml", "-o", "mixed")
    listed = {Path(one["path"]).name: one for one in world.json("datasets", "--json")}
    assert {name: (one["clips"], one["last_copies"]) for name, one in listed.items()} == {
        "all": (10, 4),
        "0-9": (2, 0),
        "mixed": (2, 0),
    }
    assert listed["all"]["id"] == report_of("all")["id"] and listed["0-9"]["recipe"]["limit"] == "2"
    assert listed["all"]["bytes"] == pytest.approx(sum(p.stat().st_size for p in Path("all").rglob("*.tar")), rel=0.05)
    assert re.search(r"/all .* 4 clips .*split: episode:0.5", world.cli("datasets").stdout)

    world.cli("evict", "./0-9", "mixed")
    assert not Path("0-9").exists() and not Path("mixed").exists()
    Path("all/train/notes.txt").write_text("mine"), Path("all/README.md").write_text("my own words")
    said = world.cli("evict", "all").stderr
    assert "last copy of 10 clips" in said and tree("all").keys() == {"train/notes.txt", "README.md"}
    assert (
        world.json("datasets", "--json") == []
        and len(world.json("lineage", listed["all"]["id"], "--json")["clips"]) == 10
    )


def test_evict_keeps_changed_files_and_reaches_tars_on_another_disk(built):
    built.cli("subset", "--where", "true", "--out", "out")
    shutil.move("out/train", "disk"), Path("out/train").symlink_to("../disk"), Path("disk/empty").mkdir()
    changed = ["README.md", f"test/{S0}-test-00000.tar"]
    for name in changed:
        flip_byte(f"out/{name}")
    Path("out/.pointworld-notes.txt").write_text("mine")
    built.cli("evict", "out")
    assert tree("out").keys() == {*changed, ".pointworld-notes.txt"} and list(Path("disk").iterdir()) == [
        Path("disk/empty")
    ]


def test_an_earlier_releases_folder_knows_its_copies():
    unpack("b98e6eb")
    world = opened("home")
    shutil.copytree("recorded", "copy"), world.cli("lineage", "recorded"), world.cli("lineage", "copy")
    assert [one["last_copies"] for one in world.json("datasets", "--json")] == [0, 0]


def test_evict_leaves_alone_what_is_no_dataset_or_would_come_back(built):
    (built.home / "subsets").mkdir(exist_ok=True), (built.home / "subsets/mine.sql").write_text("true")
    built.cli("subset", "--where", "true", "--out", built.home / "subsets/mine")
    before = built.outputs()
    for place in (built.home, built.home / "wds", built.home / "subsets/mine", "absent/folder"):
        built.cli("evict", place, status=2)
    built.cli("evict", built.home / "subsets/mine", "0", status=2)
    assert built.outputs() == before


def test_a_killed_evict_leaves_a_folder_that_readers_refuse_and_is_finished_by_the_next(built):
    built.cli("subset", "--where", "true", "--out", "out"), shutil.copytree("out", "before")
    changes = killed(0, "evict", "out")
    for point in (changes // 4, changes // 2, changes * 3 // 4):
        shutil.copytree("before", "out")
        killed(point, "evict", "out")
        with pytest.raises(PointWorldError):
            ClipDataset("out", split="train")
        built.cli("evict", "out")
        assert not Path("out").exists()


def test_status_has_one_line_for_all_shards_that_are_only_catalogued(world):
    world.cli("subset", *GOOD, "--out", "out")
    lines = world.cli("status").stdout.splitlines()
    assert [line for line in lines if "fetches" in line] == [line for line in lines if "(evicted): 0-1." in line] != []
    assert not any(S0 in line or S1 in line for line in lines)


def test_the_scoring_loop_needs_no_shell(world):
    dataset = Dataset()
    first = dataset.subset(find=["true", "lab IN ('Alpha', 'Beta')"], test="lab = 'Beta'", out="first")
    clips = Dataset("first").table("clips")
    scores = pd.DataFrame({"err": clips.start_frame.to_numpy() / 10}, index=list(clips.clip_id))
    dataset.add_table("scores", scores)
    dataset.add_table("named", scores.rename_axis("clip_id").rename(columns={"err": "other"}))
    worst = dataset.query("SELECT * FROM scores JOIN named USING (clip_id) WHERE err > 0.7 AND other = err")
    assert dataset.subset(worst, out="worst")["found"] == len(worst) == 3
    assert dataset.subset("first/recipe.yaml", exclude=worst, out="second")["found"] == first["found"] - 3
    dataset_id = dataset.snapshot("v2", folder="second")
    assert list(dataset.snapshots().id) == [dataset_id] == list(dataset.datasets().query("clips == 7").id)
    assert dataset.lineage(dataset_id)["snapshots"] == ["v2"] and dataset.lineage(Path("second"))["clips"] == 7
    assert dataset.subset("first/recipe.yaml", exclude=worst[:0], out="third")["id"] == first["id"]
    with pytest.raises(UsageError, match="no column or index"):
        dataset.subset(worst[["err"]], out="none")
