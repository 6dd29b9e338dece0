"""Runs the gate over scanned episodes, and says what its verdicts mean for a shard and for a clip."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pointworld_assets.droid.fields import count_idle_frames
from pointworld_assets.droid.gate import Grade, Judgement, judge_episode
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.droid.recording import Recording
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.droid.trajectories import SeenFile, Trajectories, trajectory_name
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.settings import Settings

_BLOCKING: dict[Grade, str] = {
    "misfit": "clips misfit the robot's recording",
    "unverified": "clips are unverified: their trajectories are missing or unreadable",
    "dropped_frames": "clips are off the stride, since a camera lost frames",
}
_WORST_CLIPS = 10
_SEVERITY: tuple[Grade, ...] = ("misfit", "dropped_frames", "unverified", "jitter", "fits")
_FOUND_EARLIER = "found earlier, and its trajectory cannot be read now: "


class DoubtfulClip(NamedTuple):
    clip_id: str
    verdict: str
    reason: str | None


class GateFacts(Model):
    blocked: str | None
    blocked_by: Grade | None = None
    """The verdict that too many of its clips have."""
    by_lab: dict[str, dict[str, int]]
    verdicts: Counter[str]
    strides: dict[str, int]
    worst: list[DoubtfulClip]
    trajectories_at: str
    trajectories: dict[str, SeenFile | None]
    """Each file that was looked for, by name."""
    unread: list[str]

    @property
    def least_misfit_share(self) -> float:
        """The least MISFIT_SHARE, in three decimals, with which its misfits do not block the shard."""
        return math.ceil(1000 * self.verdicts["misfit"] / max(self.verdicts.total(), 1)) / 1000

    @property
    def doubts_all(self) -> bool:
        """A misfit casts doubt on all of a shard. Other blocks stop a run, but say nothing of the other episodes."""
        return bool(self.blocked) and self.blocked_by not in ("unverified", "dropped_frames")


class Alignment(NamedTuple):
    rows: list[dict[str, Any]]
    facts: GateFacts


def trajectory_names(source: Trajectories, episodes: list[EpisodeScan]) -> dict[str, str]:
    named = ((episode.uuid, trajectory_name(episode.scene_path)) for episode in episodes if episode.clips)
    return {uuid: name for uuid, name in named if name and not source.disabled}


def align(
    source: Trajectories,
    shard_id: str,
    episodes: list[EpisodeScan],
    settings: Settings,
    off_stride: Mapping[str, Judgement],
) -> Alignment:
    """Judge by the trajectories that are on disk. Only a recording clears a clip that is known to be `off_stride`."""
    names = trajectory_names(source, episodes)
    # Before reading, so that a file replaced meanwhile shows as changed.
    seen = {name: source.identify(name) for name in names.values()}
    judged: dict[str, Judgement] = {}
    unread, blind = [], 0
    for episode in (episode for episode in episodes if episode.clips):
        name = names.get(episode.uuid)
        try:
            recording = _read(source, name)
        except DamagedError as error:
            unread += [name] if name else []
            known = (off_stride.get(clip.id) or off_stride.get(episode.uuid) for clip in episode.clips)
            verdicts = [_without_recording(str(error), one) for one in known]
        else:
            clips = [clip.for_gate() for clip in episode.clips]
            verdicts = judge_episode(clips, episode.timestamps, recording, settings.max_stride)
            verdicts = [_with_idle_frames(one, recording) for one in verdicts]
        for clip, verdict in zip(episode.clips, verdicts, strict=True):
            # A clip with no joints to compare is no evidence against the shard. It is not usable in any case.
            is_blind = bool(clip.problem) and "joint_positions" not in clip.joints
            judged[clip.id] = Judgement("unverified", clip.problem) if is_blind else verdict
            blind += is_blind
    counts = Counter(one.verdict for one in judged.values())
    strides = Counter({episode_of(clip_id): one.stride for clip_id, one in judged.items() if one.stride}.values())
    by_lab: dict[str, Counter[str]] = {}
    for clip_id, one in judged.items():
        by_lab.setdefault(lab_of(clip_id), Counter())[one.verdict] += 1
    cause = blocking_verdict(counts, settings, blind)
    facts = GateFacts(
        blocked=cause and f"{counts[cause]} of {counts.total()} {_BLOCKING[cause]}",
        blocked_by=cause,
        by_lab=dict(by_lab),
        verdicts=Counter({verdict: counts[verdict] for verdict in reversed(_SEVERITY)}),
        strides={str(stride): count for stride, count in sorted(strides.items())},
        worst=_worst(judged),
        trajectories_at=source.address,
        trajectories=seen,
        unread=unread,
    )
    return Alignment([_row(shard_id, clip_id, one) for clip_id, one in judged.items()], facts)


def blocking_verdict(counts: Counter[Grade], settings: Settings, blind: int = 0) -> Grade | None:
    """The verdict for which `stride_fits` fails on a shard with so many clips of each, or None if it passes.

    `blind` of the unverified clips lack joints, and say nothing of the recordings.
    """
    total = counts.total()
    if counts["misfit"] and counts["misfit"] / total > settings.misfit_share:
        return "misfit"
    if settings.trajectories != "none" and 2 * (counts["unverified"] - blind) > total:
        return "unverified"
    return "dropped_frames" if 2 * counts["dropped_frames"] > total else None


def allows_export(verdict: str, settings: Settings) -> bool:
    if verdict == "unverified":
        return settings.allow_unverified or settings.trajectories == "none"
    return verdict in ("fits", "jitter")


def _read(source: Trajectories, name: str | None) -> Recording:
    if not name:
        raise DamagedError("TRAJECTORIES is none" if source.disabled else "scene_path names no raw folder")
    return source.read(name)


def _with_idle_frames(judged: Judgement, recording: Recording) -> Judgement:
    return replace(judged, idle_frames=count_idle_frames(judged.rows, recording.sent)) if judged.rows else judged


def _without_recording(cause: str, known: Judgement | None) -> Judgement:
    if known:
        return Judgement(known.verdict, _FOUND_EARLIER + str(known.reason).removeprefix(_FOUND_EARLIER))
    return Judgement("unverified", cause)


def _worst(judged: dict[str, Judgement]) -> list[DoubtfulClip]:
    doubtful = [(clip_id, one) for clip_id, one in judged.items() if one.verdict != "fits"]
    doubtful.sort(key=lambda item: (_SEVERITY.index(item[1].verdict), -item[1].bad_frames))
    return [DoubtfulClip(clip_id, one.verdict, one.reason) for clip_id, one in doubtful[:_WORST_CLIPS]]


def _row(shard_id: str, clip_id: str, judged: Judgement) -> dict[str, Any]:
    return {
        "clip_id": clip_id,
        "episode_uuid": episode_of(clip_id),
        "shard_id": shard_id,
        "verdict": judged.verdict,
        "stride": judged.stride,
        "trajectory_rows": judged.rows,
        "reason": judged.reason,
        "idle_frames": judged.idle_frames,
    }
