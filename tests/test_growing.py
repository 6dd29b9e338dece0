"""Growing a dataset: what costs no download, how conditions combine, and edited measurements."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pointworld_assets import Dataset, PointWorldError
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import open_project
from pointworld_assets.tables.conditions import clips_where
from pointworld_assets.tables.foresight import may_meet
from tests.test_measurements import measure
from tests.test_recipes import GOOD, MANY
from tests.test_splits import labels
from tests.world import (
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SHORT,
)


def test_a_shard_that_cannot_match_by_the_scores_is_not_downloaded(world, hub):
    world.republish(MANY)
    scored = [clip_id for spec in MANY[3] for clip_id in spec.clip_ids]
    world.cli("subset", "--find", "shard_id = 'shard-000003'", "--out", "first"), hub.downloads()
    Dataset().add_table("scores", {"clip_id": scored, "err": [0.05, 0.5] * 3})
    request = ["subset", "--find", "true", "--where", "err < 0.1", "--limit", 30]
    assert world.json(*request, "--dry-run", "--json")["worst_fetch_bytes"] == 0
    assert "Left out 10 episodes with no clip that can meet" in world.cli(*request, "--out", "out").stderr
    assert (sorted(labels("out")), hub.downloads()) == (sorted(scored[::2]), [])


@pytest.mark.one_quick_case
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


@pytest.mark.slow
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
