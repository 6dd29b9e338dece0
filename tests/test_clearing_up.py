"""Comparing, listing and evicting datasets, from the command line and from Python."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from pointworld_assets import ClipDataset, Dataset, PointWorldError, UsageError
from tests.processes import killed
from tests.test_recipes import GOOD
from tests.test_released import opened, unpack
from tests.test_splits import report_of
from tests.world import (
    HOSTILE,
    JITTERY,
    S0,
    S1,
    SHORT,
    flip_byte,
    tree,
)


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


@pytest.mark.slow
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
    assert (
        [line for line in lines if "fetches" in line]
        == [line for line in lines if f"(evicted): {S0} to {S1}." in line]
        != []
    )
    assert not any(S0 in line or S1 in line for line in lines if not line.startswith(("Only catalogued", "Wanted")))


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
