"""Properties of the gate, on recordings made here the way the release's generator reads them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pointworld_assets.droid.gate import ClipJoints, judge_episode
from pointworld_assets.droid.judging import blocking_verdict
from pointworld_assets.droid.recording import Recording
from pointworld_assets.workspace.settings import Settings

FRAMES = 31
STARTS = range(0, 21, 5)
seeds, strides, frames = st.integers(0, 2**32), st.integers(1, 4), st.integers(1, FRAMES - 2)


@dataclass
class Take:
    joints: np.ndarray
    clock: np.ndarray
    rows: np.ndarray
    times: np.ndarray

    def clip(self, start, end=None):
        end = end or start + 11
        return ClipJoints(start, end, self.joints[self.rows[np.minimum(np.arange(start, start + 11), end - 1)]].copy())

    def judge(self, clips=None, max_stride=4):
        clips = clips or [self.clip(start) for start in STARTS]
        return judge_episode(
            clips, self.times.tolist(), Recording(self.joints, self.clock, np.ones(len(self.clock), bool)), max_stride
        )


def take(seed, stride, step=0.02):
    rng = np.random.default_rng(seed)
    count = stride * FRAMES + 30
    joints = np.cumsum(step * rng.uniform(1, 2, (count, 7)), axis=0).astype(np.float32)
    clock = 1_690_000_000_000 + np.cumsum(rng.integers(64, 79, count))
    rows = stride * np.arange(FRAMES)
    return Take(joints, clock, rows, clock[rows] - rng.integers(0, 30, FRAMES))


def verdicts(judgements):
    return [judgement.verdict for judgement in judgements]


def where_frame(frame, verdict):
    return [verdict if start <= frame < start + 11 else "fits" for start in STARTS]


@given(seeds, strides, st.sampled_from([0.02, 3e-6, 0.0]))
def test_any_stride_is_measured_for_a_moving_creeping_or_still_arm(seed, stride, step):
    for start, judged in zip(STARTS, take(seed, stride, step).judge(), strict=True):
        assert (judged.verdict, judged.stride) == ("fits", stride)
        assert judged.rows == [stride * (start + t) for t in range(11)]


@given(seeds, strides, frames, st.sampled_from([-1, 1]), st.booleans())
def test_a_row_one_away_is_jitter_only_if_the_clock_picks_it(seed, stride, frame, side, clock_agrees):
    episode = take(seed, stride)
    episode.rows[frame] += side
    if clock_agrees:
        episode.times[frame] = episode.clock[episode.rows[frame]] - 20 * side
    judged = episode.judge()
    assert verdicts(judged) == where_frame(frame, "jitter" if clock_agrees else "misfit")
    if clock_agrees:
        assert [one.rows for one in judged] == [episode.rows[start : start + 11].tolist() for start in STARTS]


@given(seeds, strides, frames)
def test_a_row_two_away_misfits_even_if_the_clock_picks_it(seed, stride, frame):
    episode = take(seed, stride)
    episode.rows[frame] += 2
    episode.times[frame] = episode.clock[episode.rows[frame]]
    assert verdicts(episode.judge()) == where_frame(frame, "misfit")


@given(seeds, strides, st.sampled_from(STARTS), st.integers(1, 9), st.sampled_from([0.02, 3e-6]))
def test_a_shifted_clip_misfits_alone_and_the_reason_names_its_row(seed, stride, start, shift, step):
    episode = take(seed, stride, step)
    clips = {other: episode.clip(other) for other in STARTS}
    clips[start] = ClipJoints(start, start + 11, episode.joints[episode.rows[start : start + 11] + shift])
    judged = dict(zip(STARTS, episode.judge(list(clips.values())), strict=True))
    assert [other for other, one in judged.items() if one.verdict != "fits"] == [start]
    assert (judged[start].verdict, judged[start].stride, judged[start].rows) == ("misfit", None, None)
    assert f"equals row {stride * start + shift}" in judged[start].reason
    assert "nearest" not in judged[start].reason


def with_lost_frames(seed, stride, first, lost, step=0.02):
    episode = take(seed, stride, step)
    episode.rows[first:] += lost
    episode.times = episode.clock[episode.rows] - 10
    return episode


@given(seeds, strides, st.integers(1, FRAMES - 1), st.integers(2, 9), st.sampled_from([0.02, 3e-6]))
def test_after_a_camera_lost_frames_the_clips_have_a_verdict_of_their_own(seed, stride, first, lost, step):
    judged = with_lost_frames(seed, stride, first, lost, step).judge()
    assert verdicts(judged) == ["dropped_frames" if start + 11 > first else "fits" for start in STARTS]
    assert (judged[-1].stride, judged[-1].rows) == (None, None)
    frame = max(first, STARTS[-1])
    assert f"is row {stride * frame + lost}, not {stride * frame}" in judged[-1].reason


@given(seeds, st.integers(1, 14), st.integers(15, FRAMES - 1))
def test_jitter_after_lost_frames_is_no_misfit(seed, first, frame):
    episode = with_lost_frames(seed, 2, first, 2)
    episode.rows[frame] -= 1
    episode.times[frame] = episode.clock[episode.rows[frame]]
    assert verdicts(episode.judge())[1:] == ["dropped_frames"] * 4


@given(seeds, st.integers(1, 14), st.sampled_from([-4, -3, 1, 2]), st.integers(0, 10))
def test_lost_frames_excuse_no_frame_that_the_clock_does_not_pick(seed, first, shift, t):
    episode = with_lost_frames(seed, 2, first, 2)
    clips = [episode.clip(start) for start in STARTS]
    clips[-1].joints[t] = episode.joints[episode.rows[STARTS[-1] + t] + shift]
    assert verdicts(episode.judge(clips))[-2:] == ["dropped_frames", "misfit"]


def test_frames_that_run_ahead_of_the_stride_misfit():
    assert verdicts(with_lost_frames(1, 3, 26, -2).judge()) == ["fits"] * 4 + ["misfit"]


@given(seeds, strides, st.integers(2, 10), st.booleans())
def test_padding_must_repeat_the_last_real_frame(seed, stride, length, honest):
    episode = take(seed, stride)
    clip = episode.clip(0, length) if honest else ClipJoints(0, length, episode.clip(0).joints)
    [judged] = episode.judge([clip])
    assert judged.verdict == ("fits" if honest else "misfit")
    assert judged.rows == ([stride * min(t, length - 1) for t in range(11)] if honest else None)


@given(seeds, strides, frames, st.integers(0, 6), st.sampled_from([np.nan, np.inf]))
def test_nan_misfits_even_where_the_recording_has_it_too(seed, stride, frame, joint, value):
    episode = take(seed, stride)
    episode.joints[episode.rows[frame], joint] = value
    judged = episode.judge()
    assert verdicts(judged) == where_frame(frame, "misfit")
    assert all("NaN" in one.reason for one in judged if one.verdict == "misfit")


@given(seeds, strides, st.sampled_from([0.02, 0.0]))
def test_rows_past_the_end_misfit_for_a_still_arm_too(seed, stride, step):
    episode = take(seed, stride, step)
    clips = [episode.clip(start) for start in STARTS]
    episode.joints, episode.clock = episode.joints[: stride * 28], episode.clock[: stride * 28]
    judged = episode.judge(clips)
    assert verdicts(judged) == ["fits"] * 4 + ["misfit"]
    assert "past the end" in judged[-1].reason


@pytest.mark.parametrize("step", [0.02, 0.0])
def test_a_stride_beyond_the_setting_misfits(step):
    episode = take(1, 5, step)
    assert set(verdicts(episode.judge())) == {"misfit"}
    assert {one.stride for one in episode.judge(max_stride=5)} == {5}


def test_an_episode_has_one_stride():
    episode = take(1, 2)
    odd = ClipJoints(0, 11, episode.joints[0:33:3])
    assert verdicts(episode.judge([odd, episode.clip(5), episode.clip(10)])) == ["misfit", "fits", "fits"]


def test_a_still_arm_without_a_clock_is_not_assumed_to_fit():
    episode = take(1, 2, 0.0)
    episode.times = episode.times[:0]
    assert set(verdicts(episode.judge())) == {"misfit"}


def test_clips_without_joints_or_with_an_impossible_range_misfit():
    episode = take(1, 2)
    clips = [ClipJoints(0, 11, None), ClipJoints(5, 30, episode.clip(5).joints), episode.clip(10)]
    assert verdicts(episode.judge(clips)) == ["misfit", "misfit", "fits"]


@pytest.mark.parametrize(
    ("counts", "settings", "blocked"),
    [
        ({}, {}, None),
        ({"fits": 99, "misfit": 1}, {}, "misfit"),
        ({"fits": 71, "misfit": 29}, {"misfit_share": 0.29}, None),
        ({"fits": 70, "misfit": 30}, {"misfit_share": 0.29}, "misfit"),
        ({"jitter": 2, "unverified": 2}, {}, None),
        ({"fits": 2, "unverified": 3}, {}, "unverified"),
        ({"fits": 2, "unverified": 3}, {"allow_unverified": True}, "unverified"),
        ({"unverified": 3}, {"trajectories": "none"}, None),
        ({"fits": 2, "dropped_frames": 2}, {}, None),
        ({"fits": 2, "dropped_frames": 3}, {"misfit_share": 1}, "dropped_frames"),
        ({"misfit": 1, "dropped_frames": 3}, {}, "misfit"),
    ],
)
def test_when_a_shard_is_blocked(counts, settings, blocked):
    assert blocking_verdict(Counter(counts), Settings(**settings)) == blocked
