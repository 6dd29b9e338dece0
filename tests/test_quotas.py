"""A quota gives the set that was asked for, and downloads only what that needs."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from pointworld_assets import Dataset, PointWorldError
from pointworld_assets.datasets.quota import Quota
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.droid.ids import episode_of, lab_of
from tests.drawing import drawn
from tests.test_automation import Daemon, settle
from tests.test_measurements import measure
from tests.test_outputs import WRITERS
from tests.test_subsets import data, subset
from tests.world import DRAWER, EXPORTED, HOSTILE, JITTERY, PLAIN, S0, S1, S2, SHORT, EpisodeSpec, tar_keys

LABS = ["Big"] * 12 + ["Middle"] * 5 + ["Small"] * 2 + ["Tiny"]
_labs = iter(random.Random(0).choices(LABS, k=24 * 5))
UNEVEN = [
    [EpisodeSpec(next(_labs), 5 * shard + n, frames=26, tracks=20, cameras=1) for n in range(5)] for shard in range(24)
]
MIXED = [[EpisodeSpec(lab, 3 * shard + n, tracks=20) for n, lab in enumerate("AAB")] for shard in range(4)]
GOOD = "lab IN ('Alpha', 'Beta')"


def take(world, *options, out="out", find="true", status=0):
    return world.json("subset", "--find", find, *options, "--out", out, "--json", status=status)


@pytest.mark.slow
def test_a_balanced_tenth_downloads_at_most_a_quarter_and_is_the_same_in_any_home(world, hub):
    world.republish(UNEVEN)
    limit = sum(len(spec.clip_ids) for shard in UNEVEN for spec in shard) // 10
    quota = ["--limit", limit, "--balance", "lab"]
    take(world, *quota)
    assert 0 < len(hub.downloads()) <= len(UNEVEN) // 4
    assert Counter(map(lab_of, tar_keys("out"))) == dict.fromkeys(LABS, limit // 4)
    world.set(home="used", keep="training"), world.build(S0, S1, S2, "shard-000023")
    take(world, *quota, "--workers", 1, out="again")
    assert data("again") == data("out")


SHARD_CONTENTS = st.lists(st.tuples(st.sampled_from("AAABBC"), st.integers(0, 6)), min_size=1, max_size=5)
SHARD_IDS = [f"shard-{number}" for number in range(8)]
CAPS = st.none() | st.integers(1, 8)


def on_rows(shards, quota, **options):
    """Each shard is a list of episodes, as a lab and how many of its clips pass the gate."""
    episodes = {
        s: {f"{lab}+0+{s}.{e}": (lab if quota.balance else "", n) for e, (lab, n) in enumerate(shard)}
        for s, shard in zip(SHARD_IDS, shards, strict=False)
    }
    return drawn(episodes, quota, **options)


@seed(23)
@settings(max_examples=300, deadline=None, database=None)
@given(
    st.lists(SHARD_CONTENTS, min_size=1, max_size=8),
    st.builds(
        Quota,
        limit=st.integers(1, 60),
        per_episode=CAPS,
        per_shard=CAPS,
        balance=st.sampled_from([None, "lab"]),
        seed=st.integers(0, 3),
    ),
    st.integers(1, 20),
    st.integers(0, 8),
    st.integers(1, 6),
    st.permutations(SHARD_IDS),
    st.sets(st.sampled_from(SHARD_IDS), max_size=3),
)
def test_caps_balance_growth_and_resuming_hold_with_any_workers(shards, quota, more, killed_at, workers, ends, known):
    chosen = on_rows(shards, quota).draw.chosen
    crew = {"workers": workers, "seconds": lambda shard_id: 1 + ends.index(shard_id), "catalogued": known}
    together = on_rows(shards, quota, **crew)
    assert together.draw.chosen == chosen and together.written.items() <= chosen.items()
    assert len(set(together.downloads)) == len(together.downloads) and known.isdisjoint(together.downloads)
    failing = {ends[0]} - known
    assert (
        on_rows(shards, quota, failing=failing, **crew).draw.chosen
        == on_rows(shards, quota, failing=failing).draw.chosen
    )
    clips = [clip for of_shard in chosen.values() for clip in of_shard]
    within = [[(lab, min(n, quota.per_episode or n)) for lab, n in shard] for shard in shards]
    available = sum(min(sum(n for _, n in shard), quota.per_shard or 99) for shard in within)
    assert len(set(clips)) == len(clips) == min(quota.limit, available)
    assert max(Counter(map(episode_of, clips)).values(), default=0) <= (quota.per_episode or 99)
    assert max(map(len, chosen.values())) <= (quota.per_shard or 99)
    if quota.balance and not quota.per_shard:
        counts = Counter(map(lab_of, clips))
        for lab in "ABC":
            has = sum(n for shard in within for one, n in shard if one == lab)
            assert counts[lab] >= min(has, max(counts.values(), default=0) - 1)
    larger = on_rows(shards, quota.model_copy(update={"limit": quota.limit + more})).draw.chosen
    assert all(larger[shard_id][: len(taken)] == taken for shard_id, taken in chosen.items())
    # What a killed run wrote must be part of the final set as it is.
    killed = on_rows(shards, quota, stop_after=killed_at, **crew).draw
    assert all(chosen[one] == killed.chosen[one] for one in filter(killed.is_settled, killed.chosen))


def test_a_higher_limit_keeps_the_clips_and_a_lower_one_downloads_nothing(world, hub):
    world.republish(MIXED)
    take(world, "--limit", 12)
    first, used = set(tar_keys("out")), hub.downloads()
    assert (len(first), len(used)) == (12, 2)
    take(world, "--limit", 20)
    assert first < set(tar_keys("out")) and len(hub.downloads()) == 2  # The one that was used in part, and a new one.
    assert take(world, "--limit", 12)["retired"] == 8
    assert (set(tar_keys("out")), hub.downloads()) == (first, [])
    take(world, "--limit", 12, "--seed", 1, out="other")
    assert set(tar_keys("other")) != first


def test_a_run_that_is_stopped_resumes_to_the_same_set(world, hub, monkeypatch):
    world.republish(MIXED)
    quota, offer, offered = ["--limit", 15, "--per-episode", 2, "--balance", "lab"], Subset._judge, set()

    def stop_at_the_third(self, shard_id):
        if len(offered) == 2 and shard_id not in offered:
            raise PointWorldError("Stopped.")
        offered.add(shard_id)
        return offer(self, shard_id)

    with monkeypatch.context() as patch:
        patch.setattr(Subset, "_judge", stop_at_the_third)
        world.cli("subset", "--find", "true", *quota, "--workers", 1, "--out", "out", status=1)
    take(world, *quota)
    assert max(Counter(hub.downloads()).values()) == 1
    take(world, *quota, "--home", "new", out="whole")
    assert data("out") == data("whole")


def test_another_shard_is_taken_when_the_gate_or_the_condition_leaves_it_short(world, hub):
    world.republish(MIXED)
    take(world, "--limit", 3, out="first")
    [best] = hub.downloads()
    world.set(home="new")
    world.spoil_trajectory(MIXED[int(best[-1])][0])
    report = take(world, "--limit", 4, "--where", "start_frame = 0")
    assert (report["found"], report["missing"], len(hub.downloads())) == (4, [], 3)
    assert report["taken_out"] == {"gate": 9, "split": 0, "condition": 12, "quota": 2}


def test_caps_alone_download_every_shard(world, hub):
    report = take(world, "--per-episode", 1, find=GOOD)
    assert sorted(map(episode_of, tar_keys("out"))) == sorted(spec.uuid for spec in (PLAIN, HOSTILE, JITTERY, SHORT))
    assert report["taken_out"]["quota"] == len(EXPORTED) - 4 and hub.downloads() == [S0, S1]
    assert [shard["found"] for shard in take(world, "--per-shard", 1, find=GOOD)["shards"]] == [1, 1]


def test_a_set_that_is_short_of_matches_says_so_and_succeeds(world):
    said = world.cli("subset", "--find", GOOD, "--limit", 100, "--balance", "LAB", "--out", "out").stderr
    assert f"only {len(EXPORTED)} of 100 clips" in said and "the others fill up: Beta (3)" in said


@pytest.mark.one_quick_case
@pytest.mark.parametrize("choice", [["--where", "usable"], ["--find", GOOD], ["--find", GOOD, "--where", "usable"]])
@pytest.mark.parametrize("column", ["split", "begins"])
def test_a_column_of_the_clips_can_be_balanced(built, choice, column):
    measure(built, '{"begins": min(clip.start, 1)}'), Dataset().run("0-1")
    built.cli("subset", *choice, "--limit", 4, "--balance", column, "--out", "out")
    values = {row["clip_id"]: row[column] for row in built.rows("SELECT * FROM clips JOIN opening USING (clip_id)")}
    assert list(Counter(values[clip_id] for clip_id in tar_keys("out")).values()) == [2, 2]


def test_a_limit_works_on_a_list_a_comparison_and_from_python(world):
    assert subset(world, EXPORTED, "--limit", 3, out="listed")["found"] == 3
    report = take(world, "--where", "start_frame > (SELECT min(start_frame) FROM clips)", "--limit", 2, find=GOOD)
    assert report["found"] == 2 and not any(clip_id.endswith("-0:11") for clip_id in tar_keys("out"))
    assert Dataset().subset(EXPORTED, out="python", limit=3)["found"] == 3
    assert tar_keys("python") == tar_keys("listed")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--balance", "lab"], "give a limit too"),
        (["--limit", 3, "--balance", "labb"], "labb"),
        (["--limit", 3, "--balance", "lab; DROP"], "balance"),
        (["--limit", 3, "--chunk", "1/2"], "Catalog the shards first"),
    ],
)
def test_a_wrong_quota_costs_no_download(world, hub, options, cause):
    assert cause in world.cli("subset", "--find", "true", *options, "--out", "out", status=2).stderr
    assert not hub.downloads()


def test_chunks_of_a_catalogued_choice_make_the_same_set(built):
    take(built, "--limit", 8, find=GOOD, out="whole")
    for chunk in ("1/2", "2/2"):
        take(built, "--limit", 8, "--chunk", chunk, find=GOOD)
    assert tar_keys("out") == tar_keys("whole")


def test_a_dry_run_gives_the_expected_download_the_worst_case_and_the_words(world, annotated, hub):
    plan = world.json("subset", "--find", "instructions ILIKE '%raw%'", "--limit", 2, "--dry-run", "--json")
    sizes = [world.project().manifest.entry(one).packed_bytes for one in (S0, S1)]
    assert plan["fetch_bytes"] in sizes and plan["worst_fetch_bytes"] == sum(sizes) and not hub.downloads()
    assert plan["commonest_instructions"] == {"open the drawer": 1, "pull it out": 1, "close the drawer": 1}
    assert plan["commonest_words"] == {"drawer": 2}


def test_the_summary_is_in_the_readme_too_and_warns_of_what_is_empty(world, annotated):
    said = world.cli("subset", "--find", GOOD, "--where", "start_frame > 5", "--out", "out").stderr
    for line in ("4 episodes, with 10 clips", "7 by the condition", "train and test share no frame, episode or scene"):
        assert line in said and line in Path("out/README.md").read_text()
    assert "no clip from Beta" in said and S0 not in said
    said = world.cli("subset", "--find", DRAWER, "--where", "split = 'test'", "--out", "tests").stderr
    assert "Warning: the set has no t" not in said and "have an instruction" not in said


@pytest.mark.dagster
def test_a_file_in_the_home_holds_a_request(built):
    settle(request := built.home / "subsets/few.yaml", f'find: "{GOOD}"\nlimit: 4\nper-episode: 2\nbalance: lab\n')
    daemon, folder = Daemon(), built.home / "subsets/few"
    assert daemon.tick("subsets_sensor") == ["few"]
    daemon.launch("build_subsets")
    assert Counter(map(lab_of, tar_keys(folder))) == {"Alpha": 2, "Beta": 2} and not daemon.tick("subsets_sensor")
    assert "subsets/few" in built.cli("lineage", tar_keys(folder)[0]).stdout
    built.cli("subset", request, "--out", "out")
    assert tar_keys("out") == tar_keys(folder)
    request.write_text("find: true\nlimmit: 4\n")
    assert "limmit" in built.cli("subset", request, "--out", "out", status=2).stderr


@pytest.mark.parametrize("layout", ["wds", "h5"])
def test_a_folder_is_queried_and_narrowed_with_no_home(built, annotated, layout):
    choice = ["--find", DRAWER, "--where", "start_frame > 0", "--limit", 3, "--format", layout]
    built.cli("subset", "--where", "usable", "--format", layout, "--out", "all")
    shutil.rmtree(built.home), shutil.rmtree(built.hub)
    for flag in ("--from", "--home"):
        rows = built.json("query", flag, "all", "--format", "json", f"SELECT clip_id FROM clips WHERE {DRAWER}")
        assert sorted(row["clip_id"] for row in rows) == sorted(PLAIN.clip_ids + JITTERY.clip_ids)
    built.cli("subset", "--from", "all", *choice, "--out", "few")
    held = list(Dataset("few").table("clips")["clip_id"])
    assert len(held) == 3 and set(held) < {*PLAIN.clip_ids[1:], *JITTERY.clip_ids[1:]}
    assert (Dataset("few").clip(held[0]).joint_positions == Dataset("all").clip(held[0]).joint_positions).all()
    assert not built.home.exists()
    assert "another place" in built.cli("subset", "--from", "all", "--out", "all", status=2).stderr


def test_a_condition_means_the_same_in_every_command(built):
    Path("pick.sql").write_text(select := "SELECT clip_id FROM clips WHERE usable ORDER BY clip_id LIMIT 2;")
    Path("mix.yaml").write_text(json.dumps({"sources": [{"where": select, "split": "all"}]}))
    built.cli("subset", "pick.sql", "--out", "picked"), built.cli("mix", "mix.yaml", "-o", "mixed")
    built.cli("snapshot", "create", "two", "--where", select), built.cli("snapshot", "checkout", "two", "--out", "two")
    assert [sorted(tar_keys(one)) for one in ("picked", "mixed", "two")] == [EXPORTED[:2]] * 3
    assert built.rows("PIVOT (SELECT lab FROM clips WHERE usable) ON lab USING count(*)") == [{"Alpha": 7, "Beta": 3}]
    built.cli("query", "PIVOT clips ON lab USING count(*); COPY clips TO 'x.csv'", status=2)
    assert not Path("x.csv").exists()


@pytest.mark.parametrize(
    "name",
    [
        PLAIN.uuid.replace("Alpha", "alpha"),
        PLAIN.uuid.replace("Alpha", "ALPHA"),
        f"gs://gresearch/robotics/droid_raw/1.0.1/{PLAIN.folder}",
        f"/nfs/data/r2d2-data-full/{PLAIN.folder}/trajectory.h5",
    ],
)
def test_ids_as_people_have_them_name_their_episode(built, name):
    subset(built, [name])
    assert tar_keys("out") == PLAIN.clip_ids
    built.cli("subset", "--where", "usable", "--exclude", "list.txt", "--out", "rest")
    assert sorted(tar_keys("rest") + PLAIN.clip_ids) == EXPORTED


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
def test_a_folder_knows_its_scene_paths_and_test_clips(built, kind):
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    Path("scenes.txt").write_text(f"gs://bucket/{PLAIN.folder}/")
    built.cli("snapshot", "create", "v1"), built.cli(*WRITERS[kind], "all")
    built.cli("subset", "--from", "all", "--find", "has_test_clips", "--exclude", "scenes.txt", "--out", "out")
    assert tar_keys("out") == SHORT.clip_ids


def test_the_labs_letter_case_never_matters(built):
    lower = PLAIN.clip_ids[0].replace("Alpha", "alpha")
    assert Dataset().clip(lower).id == built.json("lineage", lower, "--json")["clip_id"] == PLAIN.clip_ids[0]
    Path("grades.csv").write_text(f"clip_id,grade\n{lower},1\n"), built.cli("table", "add", "grades", "grades.csv")
    built.cli("subset", "--where", "grade = 1", "--out", "out")
    assert tar_keys("out") == PLAIN.clip_ids[:1]


def test_a_header_that_begins_with_a_number_sign_is_read(built):
    subset(built, ["#,clip_id,nearest", f"1,{PLAIN.clip_ids[0]},{JITTERY.clip_ids[0]}"])
    assert tar_keys("out") == PLAIN.clip_ids[:1]
