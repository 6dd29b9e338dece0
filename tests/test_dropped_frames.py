"""A camera that lost frames costs the clips after that, and not its shard."""

from dataclasses import replace
from pathlib import Path

import pytest

from pointworld_assets import BlockedError, Dataset
from tests.test_assets import WHOLE, Dagster, checks
from tests.test_measurements import measure
from tests.test_route import clip_files
from tests.world import HOSTILE, PLAIN, S0, EpisodeSpec, tar_keys

DROPPING = EpisodeSpec("Gamma", 20, frames=26, dropped_at=17, tracks=150)
LATE = DROPPING.clip_ids[2:]
SOUND = sorted(PLAIN.clip_ids + DROPPING.clip_ids[:2])


@pytest.fixture
def world(world):
    world.republish([[PLAIN, DROPPING]])
    return world


def test_they_warn_and_the_other_clips_are_exported(world):
    assert "2 clips are off the stride since a camera lost frames" in world.cli("run", "0").stderr
    assert (world.states(), world.exported()) == ({S0: "done"}, SOUND)
    assert world.column("SELECT clip_id FROM clips WHERE verdict = 'dropped_frames' AND NOT usable") == LATE
    assert world.json("status", "--json")["shards"][0]["verdicts"]["dropped_frames"] == 2
    assert "must not be used" in world.cli("preview", LATE[0], "-o", "late.png").stderr


def test_their_check_warns_in_dagster_and_the_blocking_one_passes(world):
    world.cli("plan")
    found = checks(Dagster().run(*WHOLE, shard=S0))
    assert (found["stride_fits"].passed, found["video_is_whole"].passed) == (True, False)
    assert world.exported() == SOUND


@pytest.mark.one_quick_case
@pytest.mark.parametrize("settings", [{}, {"trajectories": "none"}, {"allow_unverified": True, "misfit_share": 1}])
def test_no_setting_and_no_lost_recording_lets_them_out(world, settings):
    measure(world), world.cli("run", "0")
    world.trajectory(DROPPING).unlink(), world.set(**settings)
    world.cli("run", "0")
    assert world.column("SELECT clip_id FROM alignment WHERE verdict = 'dropped_frames'") == LATE
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    world.cli("mix", "mix.yaml", "-o", "mixed"), world.cli("subset", "--find", "true", "--out", "out", status=1)
    world.cli("snapshot", "create", "v1"), world.cli("snapshot", "checkout", "v1", "--with-misfits", "--out", "v1")
    for held in (
        *map(tar_keys, (world.home / "wds", "mixed", "out", "v1")),
        world.column("SELECT clip_id FROM opening"),
    ):
        assert set(PLAIN.clip_ids) <= set(held) <= set(SOUND)
    unverified = DROPPING.clip_ids[:2] if set(DROPPING.clip_ids) & set(world.exported()) else []
    assert [clip.id for clip in Dataset().episode(DROPPING.uuid).clips] == unverified
    with pytest.raises(BlockedError):
        Dataset().clip(LATE[0])


def test_a_subset_counts_them_and_keeps_no_flows_file_for_them(world):
    report = world.json("subset", "--find", "true", "--out", "out", "--json", status=1)
    assert [item["id"] for item in report["missing"]] == LATE and report["taken_out"]["gate"] == 2
    assert (sorted(tar_keys("out")), clip_files(world)) == (SOUND, [])


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("quota", "missing"),
    [(["--limit", 6], []), (["--per-episode", 2], []), (["--per-shard", 6], []), (["--per-episode", 3], LATE)],
)
def test_they_are_not_missing_where_a_quota_had_no_room_for_them(world, quota, missing):
    report = world.json("subset", "--find", "true", *quota, "--out", "out", "--json", status=len(missing[:1]))
    assert [item["id"] for item in report["missing"]] == missing and report["taken_out"]["gate"] == 2


def test_over_half_of_a_shard_blocks_its_run_and_a_subset_still_takes_the_rest(world):
    world.republish([[HOSTILE, replace(DROPPING, dropped_at=2)]])
    said = world.cli("run", "0", status=1).stderr
    assert "4 of 6 clips are off the stride" in said and "misfit" not in said.lower()
    assert (world.states(), world.exported()) == ({S0: "blocked"}, [])
    world.cli("subset", "--find", f"shard_id = '{S0}'", "--out", "out", status=1)
    assert tar_keys("out") == HOSTILE.clip_ids


def test_clips_that_were_handed_out_unverified_are_refused_once_they_are_known(world):
    world.set(trajectories="none")
    world.cli("run", "0"), world.cli("snapshot", "create", "v1"), world.cli("subset", "--where", "true", "--out", "out")
    world.set(trajectories=world.raw)
    assert "holds 2 clips that the gate has refused since" in world.cli("run", "0").stderr
    world.cli("snapshot", "checkout", "v1", "--out", "v1")
    world.cli("subset", "--from", "out", "--out", "copy", status=1)
    assert world.exported() == sorted(tar_keys("v1")) == sorted(tar_keys("copy")) == SOUND


def test_a_recording_that_turns_them_into_misfits_withholds_the_shard_before_it_is_run(world):
    world.cli("run", "0")
    world.spoil_trajectory(DROPPING, row=2 * 25 + 2)
    with pytest.raises(BlockedError, match="now misfit"):
        Dataset().episode(PLAIN.uuid)
