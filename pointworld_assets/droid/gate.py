"""The gate: measures an episode's stride from the joints, and judges each clip against the recording."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.ids import FRAMES
from pointworld_assets.droid.recording import Recording

Grade = Literal["fits", "jitter", "dropped_frames", "misfit", "unverified"]
OFF_STRIDE: tuple[Grade, ...] = ("misfit", "dropped_frames")
"""No setting lets a clip with one of these verdicts through."""

# Neighbouring rows of a still arm differ by as little as 3e-6 rad.
TOLERANCE = np.float32(1e-6)


@dataclass(frozen=True)
class ClipJoints:
    start: int
    end: int
    joints: NDArray[np.float32] | None
    """(11, 7), or None if the clip has no such array."""


@dataclass(frozen=True)
class Judgement:
    verdict: Grade
    reason: str | None = None
    stride: int | None = None
    rows: list[int] | None = None
    bad_frames: int = 0
    idle_frames: int | None = None


def judge_episode(
    clips: Sequence[ClipJoints], timestamps: Sequence[int], recording: Recording, max_stride: int
) -> list[Judgement]:
    episode = _Episode(timestamps, recording)
    stride, doubt = episode.measure_stride([clip for clip in clips if not _malformed(clip)], max_stride)
    return [episode.judge(clip, stride, doubt) for clip in clips]


def expected_rows(
    clip: ClipJoints, clips: Sequence[ClipJoints], timestamps: Sequence[int], recording: Recording, max_stride: int
) -> list[int]:
    """Where the measured stride of an episode's `clips` puts the frames of one, whether it fits or not."""
    sound = [one for one in clips if not _malformed(one)]
    stride, _ = _Episode(timestamps, recording).measure_stride(sound, max_stride)
    return [stride * min(clip.start + t, clip.end - 1) for t in range(FRAMES)]


def _malformed(clip: ClipJoints) -> str | None:
    if clip.joints is None or clip.joints.shape != (FRAMES, 7):
        return "joint_positions is missing or is not 11 x 7 numbers"
    if not 0 < clip.end - clip.start <= FRAMES:
        return f"the range {clip.start}:{clip.end} is not 1 to {FRAMES} frames long"
    return None


def _equal(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Row by row. NaN equals nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray((np.abs(first - second) <= TOLERANCE).all(axis=-1))


class _Episode:
    def __init__(self, timestamps: Sequence[int], recording: Recording) -> None:
        self.times = np.array(timestamps, np.int64)
        self.joints = recording.joints
        self.clock = recording.clock

    def match(self, clip: ClipJoints, stride: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each real frame, the row that the stride predicts and the row it may be given, or -1."""
        assert clip.joints is not None
        frames = np.arange(clip.start, clip.end)
        joints, expected = clip.joints[: len(frames)], stride * frames
        rows = np.where(self._equals_row(joints, expected), expected, -1)
        for neighbour in (expected - 1, expected + 1):
            for t in np.flatnonzero((rows < 0) & self._equals_row(joints, neighbour)):
                if self._is_nearest(frames[t], neighbour[t]):
                    rows[t] = neighbour[t]
        return expected, rows

    def measure_stride(self, clips: list[ClipJoints], max_stride: int) -> tuple[int, str | None]:
        """The stride, and if it could not be settled, why."""
        matched: Counter[int] = Counter()
        contradicted: Counter[int] = Counter()
        for stride in range(1, max_stride + 1):
            for clip in clips:
                expected, rows = self.match(clip, stride)
                explained = (rows >= 0) | (self._rows_after_drop(clip, stride, rows) >= 0)
                matched[stride] += int(explained.sum())
                contradicted[stride] += int((~explained & (expected < len(self.joints))).sum())
        best = [stride for stride in range(1, max_stride + 1) if matched[stride] == max(matched.values(), default=0)]
        by_clock = self._clock_stride
        # A still arm must not pass at a smaller stride merely because the true one runs off the recording's end.
        if by_clock and (by_clock in best or (matched[by_clock] and not contradicted[by_clock])):
            return by_clock, None
        if len(best) == 1 or all(clip.end == 1 for clip in clips):  # Frame 0 is row 0 at any stride.
            return best[0], None
        clock_says = f"the clock says {by_clock}" if by_clock else "the clock cannot tell"
        return best[0], f"the joints single out no stride from 1 to {max_stride}, and {clock_says}"

    def judge(self, clip: ClipJoints, stride: int, doubt: str | None) -> Judgement:
        if problem := _malformed(clip) or doubt:
            return Judgement("misfit", problem, bad_frames=FRAMES)
        assert clip.joints is not None
        expected, rows = self.match(clip, stride)
        real = len(rows)
        padding_holds = _equal(clip.joints[real:], clip.joints[real - 1])
        late_rows = self._rows_after_drop(clip, stride, rows)
        bad = np.flatnonzero(~np.concatenate([(rows >= 0) | (late_rows >= 0), padding_holds]))
        if len(bad):
            t = int(bad[0])
            cause = (
                self._cause(clip.joints[t], int(expected[t]), clip.start + t)
                if t < real
                else "is padding but differs from the last"
            )
            reason = f"at stride {stride}, {len(bad)} of {FRAMES} frames do not fit; frame {t} {cause}"
            return Judgement("misfit", reason, bad_frames=len(bad))
        if len(late := np.flatnonzero(late_rows >= 0)):
            example = f"frame {late[0]} is row {late_rows[late[0]]}, not {expected[late[0]]}"
            reason = (
                f"the camera lost frames, so {len(late)} of {FRAMES} are off stride {stride}; by the clock, {example}"
            )
            return Judgement("dropped_frames", reason, bad_frames=len(late))
        padded = rows.tolist() + [int(rows[-1])] * (FRAMES - real)
        moved = [f"frame {t} is row {rows[t]}, not {expected[t]}" for t in np.flatnonzero(rows != expected)]
        if moved:
            return Judgement("jitter", "by the clock, " + "; ".join(moved), stride, padded)
        return Judgement("fits", None, stride, padded)

    def _rows_after_drop(self, clip: ClipJoints, stride: int, matched: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each frame that is not `matched`, the later row that it shows because the camera lost frames, or -1."""
        assert clip.joints is not None
        rows = np.full(len(matched), -1)
        for t in np.flatnonzero(matched < 0) if stride == self._clock_stride else ():
            frame = clip.start + int(t)
            if frame < len(self.times) and self._stays_late[frame]:
                twins = np.flatnonzero(_equal(self.joints, clip.joints[t]))
                rows[t] = next((row for row in twins[twins > stride * frame] if self._is_nearest(frame, row)), -1)
        return rows

    @cached_property
    def _stays_late(self) -> NDArray[np.bool_]:
        """By frame: whether the clock puts it and all later ones behind the stride. Lost frames are never made up."""
        assert self._clock_stride
        nearest = np.searchsorted((self.clock[:-1] + self.clock[1:]) / 2, self.times)
        late = (nearest > self._clock_stride * np.arange(len(self.times))) | (nearest == len(self.clock) - 1)
        return np.logical_and.accumulate(late[::-1])[::-1]

    def _cause(self, frame: NDArray[np.float32], row: int, number: int) -> str:
        if not np.isfinite(frame).all():
            return "holds NaN or infinity"
        if row >= len(self.joints):
            return f"needs row {row}, past the end of the recording's {len(self.joints)} rows"
        cause = f"is {np.abs(frame - self.joints[row]).max():.2g} rad from row {row}"
        twins = np.flatnonzero(_equal(self.joints, frame))
        if not len(twins):
            return f"{cause} and equals no row"
        if nearest := [int(twin) for twin in twins if self._is_nearest(number, int(twin))]:
            return f"{cause} and equals row {nearest[0]}, the nearest by the clock"
        twin = int(twins[np.abs(twins - row).argmin()])
        return f"{cause} and equals row {twin}" + (", which the clock does not pick" if abs(twin - row) == 1 else "")

    def _equals_row(self, joints: NDArray[np.float32], rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        inside = (rows >= 0) & (rows < len(self.joints))
        return inside & _equal(joints, self.joints[np.where(inside, rows, 0)])

    def _is_nearest(self, frame: int, row: int) -> bool:
        if frame >= len(self.times):
            return False
        gaps = np.abs(self.clock - self.times[frame])
        return bool(gaps[row] == gaps.min())

    @cached_property
    def _clock_stride(self) -> int | None:
        if len(self.times) < 2 or len(self.clock) < 2:
            return None
        frame_time, row_time = np.median(np.diff(self.times)), np.median(np.diff(self.clock))
        return round(float(frame_time / row_time)) if frame_time > 0 and row_time > 0 else None
