"""A subset or a mixture is current only while all that its recipe read is, however it was written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from pointworld_assets import Dataset
from pointworld_assets.clips.folder import Folder
from pointworld_assets.clips.reading import stored_reading
from tests.shortcuts import save_review
from tests.shown import GREEN, GREY, Shown, measure
from tests.test_any_order import attempt, limits
from tests.test_automation import settle
from tests.world import DRAWER, EXPORTED, HOSTILE, JITTERY, PLAIN, S0, S1, SHARDS, SHORT, invoke, tar_keys

EARLY, LATE = "float(clip.start == 0)", "float(clip.start > 0)"
HIGH = ["subset", "--where", "score > 0.5", "--allow-overlap", "--out"]
BY_SCORE = "episode_uuid IN (SELECT episode_uuid FROM clips JOIN scored USING (clip_id) WHERE score > 0.5)"
FIRSTS = sorted(spec.clip_ids[0] for spec in (PLAIN, HOSTILE, JITTERY, SHORT))


def folders():
    return {Path(one["name"]).name: one for one in json.loads(invoke("status", "--json").stdout)["folders"]}


def states():
    return {name: one["state"] for name, one in folders().items()}


def advice(name):
    """The commands that its reason names, in order."""
    return [shlex.split(command) for command in re.findall(r"`pointworld-assets (.*?)`", folders()[name]["reason"])]


def run(*shards):
    Dataset().run(*shards)


@pytest.mark.parametrize("out", ["high", pytest.param("world/home/subsets/high", marks=pytest.mark.slow)])
def test_a_new_version_outdates_a_subset_and_its_copies_until_their_commands_are_run(world, out):
    measure(world, 1, EARLY), run("0-1"), world.cli(*HIGH, out)
    Path("mix.yaml").write_text(f"sources: [{{shards: '{out}/*/*.tar'}}]")
    world.cli("mix", "mix.yaml", "-o", "mixed"), world.cli("subset", "--from", "mixed", "--out", "copy")
    assert states() == dict.fromkeys(("high", "mixed", "copy"), "current") and sorted(tar_keys("copy")) == FIRSTS
    measure(world, 2, LATE)
    assert set(states().values()) == {"stale"} and "high, which is stale" in folders()["mixed"]["reason"]
    assert "is stale. Since it was chosen, the table scored has changed" in world.cli("status").stdout
    measure_again, choose_again = advice("high")
    assert measure_again == ["run", "0-1"] and "run 0-1" in world.cli(*choose_again, status=1).stderr

    run("0-1"), world.cli("subset", f"{out}/recipe.yaml", "--out", out)  # It lists its clips, so it chooses nothing.
    assert set(states().values()) == {"stale"} and sorted(tar_keys(out)) == FIRSTS
    for name in ("high", "mixed", "copy"):
        assert states()[name] == "stale"
        world.cli(*advice(name)[-1])
    assert set(states().values()) == {"current"}
    assert sorted(tar_keys("copy")) == sorted(set(EXPORTED) - set(FIRSTS))
    world.cli("evict", out), world.cli("evict", "--all")
    assert states() == {"mixed": "current", "copy": "current"}
    measure(world, 3, EARLY)
    assert states() == {"mixed": "stale", "copy": "stale"} and "cannot be chosen again" in folders()["mixed"]["reason"]


def test_each_folder_goes_by_what_its_own_recipe_read(world):
    world.build(S0)
    Path("ids.txt").write_text(PLAIN.uuid), Path("mix.yaml").write_text("sources: [{where: success, split: all}]")
    world.cli("subset", "ids.txt", "--out", "listed"), world.cli("mix", "mix.yaml", "-o", "mixed")
    world.cli("subset", "--where", "success", "--out", "searched")
    world.cli("subset", "ids.txt", "--where", "review IS NULL", "--out", "reviewed")
    world.cli("subset", "searched/recipe.yaml", "--out", "replayed")

    def stale():
        return {name for name, state in states().items() if state != "current"}

    world.cli("evict", "0"), world.build(S0)
    assert stale() == set()
    save_review(world.project().home, PLAIN.clip_ids[0], "review", "reject")
    assert stale() == {"reviewed"}
    world.build(S1)
    assert stale() == {"reviewed", "searched", "mixed"} and f"has gained {S1}" in folders()["mixed"]["reason"]
    Dataset().subset("searched/recipe.yaml", out="searched", choose_again=True), world.cli(*advice("mixed")[0])
    assert stale() == {"reviewed"} and JITTERY.clip_ids[0] in set(tar_keys("searched")) & set(tar_keys("mixed"))
    world.revise_first_shard(), world.build(S0)
    assert stale() == set(states()) and f"of {S0} have changed" in folders()["listed"]["reason"]
    world.cli("subset", "searched/recipe.yaml", "--out", "searched")
    assert "searched" in stale()


@pytest.mark.slow
def test_new_episodes_exports_values_and_instructions_outdate_what_would_find_them(world, annotated):
    world.republish(SHARDS[:1]), world.build()
    Path("mix.yaml").write_text(f"sources: [{{shards: '{world.home}/wds/*/*.tar'}}]")
    world.cli("subset", "--find", DRAWER, "--out", "found"), world.cli("mix", "mix.yaml", "-o", "mixed")
    assert "annotations" in stored_reading(Folder(Path("found"), "subset")).tables
    world.republish(SHARDS[:2]), world.cli("plan")
    assert states() == {"found": "stale", "mixed": "current"}
    world.build().cli("subset", "--where", "true", "--out", "all")
    assert states()["mixed"] == "stale"
    measure(world, 1, EARLY), run("0"), world.cli(*HIGH, "part", "--from", "all")
    world.cli("subset", "--find", BY_SCORE, "--out", "episodes")
    assert states()["part"] == states()["episodes"] == "current"
    run("1")
    assert (states()["part"], states()["episodes"], states()["all"]) == ("stale", "stale", "current")
    world.republish(SHARDS[:1]), world.cli("plan")
    assert states()["all"] == "stale"


@pytest.mark.slow
def test_a_file_that_lists_the_clips_it_gave_is_built_once_and_stays_current(built):
    settle(file := built.home / "subsets/a.yaml", "where: review IS NULL")
    shown = Shown()
    shown.follow("subsets"), settle(file, (built.home / "subsets/a/recipe.yaml").read_text())
    save_review(built.project().home, EXPORTED[0], "review", "reject")
    assert (shown.follow("subsets"), shown.follow("subsets"), states()) == (["a"], [], {"a": "current"})
    settle(built.home / "subsets/test.txt", PLAIN.uuid), shown.follow("subsets")
    settle(built.home / "subsets/train.yaml", "{where: 'true', exclude: test.txt}"), shown.follow("subsets")
    assert states() == dict.fromkeys(("a", "test", "train"), "current")


def test_a_folder_with_no_record_of_its_reading_goes_by_its_report(world):
    measure(world, 1, EARLY), run("0"), world.cli(*HIGH, "high")
    Path("mix.yaml").write_text("sources: [{shards: 'high/*/*.tar'}]"), world.cli("mix", "mix.yaml", "-o", "mixed")
    for folder in ("high", "mixed"):
        [record] = Path(folder).rglob("recipe.read.json")
        record.unlink()
    assert states() == {"high": "current", "mixed": "current"}
    measure(world, 2, LATE)
    assert states() == {"high": "stale", "mixed": "stale"}


def test_nothing_chooses_by_outdated_values_of_shards_that_matter(world):
    measure(world, 1, EARLY), run("0-1"), world.cli("subset", "--where", "true", "--out", "all")
    measure(world, 2, LATE), run("0")
    Path("mix.yaml").write_text("sources: [{where: score > 0.5}]")
    for command in (
        [*HIGH, "out"],
        [*HIGH, "out", "--from", "all"],
        ["subset", "--where", "true", "--limit", 2, "--balance", "score", "--out", "out"],
        ["subset", "--find", BY_SCORE, "--out", "out"],
        ["mix", "mix.yaml", "-o", "out"],
    ):
        said = world.cli(*command, status=1).stderr
        assert f"In {S1}, scored is not of version 2. Run `pointworld-assets run 1`" in said and not tar_keys("out")
    world.cli(*HIGH, "out", "--exclude", S1)
    world.cli(*HIGH, "out", "--where", f"shard_id = '{S0}'")
    assert sorted(tar_keys("out")) == sorted(PLAIN.clip_ids[1:] + HOSTILE.clip_ids[1:]) and states()["out"] == "current"


@pytest.mark.slow
def test_a_defined_subset_waits_for_current_values_and_a_build_by_hand_fails(world):
    measure(world, 1, EARLY), run("0-1"), measure(world, 2, LATE), run("0")
    settle(world.home / "subsets/high.sql", "score > 0.5")
    shown = Shown()
    assert shown.follow("subsets") == [] and "`pointworld-assets run 1`" in shown.last.skip_message
    assert "run 1`" in shown.mirror().note("subsets", "high", "missing") and shown.statuses("subsets") == {"high": GREY}
    job = shown.definitions.resolve_job_def("build_subsets")
    assert not job.execute_in_process(instance=shown.instance, partition_key="high", raise_on_error=False).success
    assert "run 1`" in shown.mirror().note("subsets", "high", "failed") and not tar_keys(world.home / "subsets/high")
    run("1")
    assert shown.follow("subsets") == ["high"] and shown.mirror().statuses("subsets") == {"high": GREEN}
    assert not set(FIRSTS) & set(tar_keys(world.home / "subsets/high"))


@pytest.mark.parametrize(
    "recipe",
    [
        "find: lab = 'Alpha'\nexclude: skip.csv",
        "find: lab = 'Alpha'\nexclude: [../subsets/skip.csv]",
        "list: skip.csv",
        "fnd: lab = 'Alpha'\nexclude: skip.csv",
    ],
)
@pytest.mark.parametrize("name", ["mine", "skip"])
def test_a_list_that_a_recipe_names_is_no_subset(world, recipe, name):
    world.cli("plan")
    settle(world.home / "subsets/skip.csv", SHORT.uuid), settle(world.home / f"subsets/{name}.yaml", recipe)
    settle(world.home / "subsets/other.csv", PLAIN.uuid)
    status = world.json("status", "--json")
    assert [one["name"] for one in status["folders"]] == sorted([name, "other"]) and not status["needs_a_person"]


class Currency(RuleBasedStateMachine):
    """A folder that is called current has the clips that its recipe would choose now."""

    def __init__(self, world):
        super().__init__()
        self.world, self.version = world, 1
        shutil.rmtree(world.root), shutil.copytree("start", world.root)
        measure(world, 1, EARLY)

    @rule(score=st.sampled_from([EARLY, LATE]))
    def raise_the_version(self, score):
        self.version += 1
        measure(self.world, self.version, score)

    @rule(shard_id=st.sampled_from([S0, S1]), evicts=st.booleans())
    def run(self, shard_id, evicts):
        run(shard_id)
        assert not evicts or attempt("evict", shard_id)

    @rule(clip_id=st.sampled_from(EXPORTED))
    def reject(self, clip_id):
        save_review(self.world.project().home, clip_id, "review", "reject")

    @rule(where=st.sampled_from(["score > 0.5", "review IS NULL"]), find=st.sampled_from([[], ["--find", "true"]]))
    def subset(self, where, find):
        attempt("subset", "--where", where, *find, "--exclude", "shard-000002", "--out", "world/chosen")

    @rule(source=st.sampled_from(["where: score > 0.5, split: all", "shards: 'world/chosen/*/*.tar'"]))
    def mix(self, source):
        Path("mix.yaml").write_text(f"sources: [{{{source}}}]")
        attempt("mix", "mix.yaml", "-o", "world/mixed")

    @rule(name=st.sampled_from(["chosen", "mixed"]), flags=st.sampled_from([[], ["--choose-again"]]))
    def write_again(self, name, flags):
        attempt("subset", f"world/{name}/recipe.yaml", *flags, "--out", f"world/{name}")

    @invariant()
    def current_means_that_nothing_would_change(self):
        for name in (name for name, state in states().items() if state == "current" and name != "again"):
            self.world.cli("subset", f"world/{name}/recipe.yaml", "--choose-again", "--out", "world/again")
            assert sorted(tar_keys("world/again")) == sorted(tar_keys(f"world/{name}"))
            self.world.cli("evict", "world/again")


@pytest.mark.slow
def test_in_any_order_a_current_folder_has_what_its_recipe_would_choose(world):
    measure(world, 1, EARLY), run("0"), shutil.copytree(world.root, "start")
    run_state_machine_as_test(lambda: Currency(world), settings=limits(5, steps=15))
