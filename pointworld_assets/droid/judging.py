"""Runs the gate over scanned episodes, and says what its verdicts mean for a shard and for a clip."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.droid.gate import Grade, Judgement, judge_episode
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.droid.recording import Recording, read_recording
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.droid.trajectories import SeenFile, Trajectories, trajectory_name
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.settings import Settings

NO_RECORDINGS = "clips are unverified: their trajectories are missing or unreadable"
_WORST_CLIPS = 10
_SEVERITY: tuple[Grade, ...] = ("misfit", "unverified", "jitter", "fits")
_FOUND_EARLIER = "found earlier, and its trajectory cannot be read now: "


class DoubtfulClip(NamedTuple):
    clip_id: str
    verdict: str
    reason: str | None


class GateFacts(Model):
    blocked: str | None
    by_lab: dict[str, dict[str, int]]
    verdicts: dict[str, int]
    strides: dict[str, int]
    worst: list[DoubtfulClip]
    trajectories_at: str
    trajectories: dict[str, SeenFile | None]
    """Each file that was looked for, by name."""
    unread: list[str]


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
    known_misfits: Mapping[str, str],
) -> Alignment:
    """Judge by the trajectories that are on disk. Only a recording clears a known misfit."""
    names = trajectory_names(source, episodes)
    # Before reading, so that a file replaced meanwhile shows as changed.
    seen = {name: source.identify(name) for name in names.values()}
    judged: dict[str, Judgement] = {}
    unread = []
    for episode in (episode for episode in episodes if episode.clips):
        name = names.get(episode.uuid)
        try:
            recording = _read(source, name)
        except DamagedError as error:
            unread += [name] if name else []
            verdicts = [_without_recording(str(error), known_misfits.get(clip.id)) for clip in episode.clips]
        else:
            clips = [clip.for_gate() for clip in episode.clips]
            verdicts = judge_episode(clips, episode.timestamps, recording, settings.max_stride)
        for clip, verdict in zip(episode.clips, verdicts, strict=True):
            # Joints that cannot be read are no evidence against the shard. The clip is not usable in any case.
            blind = clip.unreadable and "joint_positions" not in clip.joints
            judged[clip.id] = Judgement("unverified", clip.problem) if blind else verdict
    counts = Counter(one.verdict for one in judged.values())
    strides = Counter({episode_of(clip_id): one.stride for clip_id, one in judged.items() if one.stride}.values())
    by_lab: dict[str, Counter[str]] = {}
    for clip_id, one in judged.items():
        by_lab.setdefault(lab_of(clip_id), Counter())[one.verdict] += 1
    facts = GateFacts(
        blocked=why_blocked(counts.elements(), settings),
        by_lab=dict(by_lab),
        verdicts={verdict: counts[verdict] for verdict in reversed(_SEVERITY)},
        strides={str(stride): count for stride, count in sorted(strides.items())},
        worst=_worst(judged),
        trajectories_at=source.address,
        trajectories=seen,
        unread=unread,
    )
    return Alignment([_row(shard_id, clip_id, one) for clip_id, one in judged.items()], facts)


def why_blocked(verdicts: Iterable[str], settings: Settings) -> str | None:
    """Why `stride_fits` fails for a shard with these verdicts, or None if it passes."""
    counts = Counter(verdicts)
    total = counts.total()
    if counts["misfit"] and counts["misfit"] / total > settings.misfit_share:
        return f"{counts['misfit']} of {total} clips misfit the robot's recording"
    if settings.trajectories != "none" and 2 * counts["unverified"] > total:
        return f"{counts['unverified']} of {total} {NO_RECORDINGS}"
    return None


def allows_export(verdict: str, settings: Settings) -> bool:
    if verdict == "unverified":
        return settings.allow_unverified or settings.trajectories == "none"
    return verdict in ("fits", "jitter")


def _read(source: Trajectories, name: str | None) -> Recording:
    if not name:
        raise DamagedError("TRAJECTORIES is none" if source.disabled else "scene_path names no raw folder")
    try:
        return read_recording(source.local_path(name))
    except DamagedError as error:
        if source.remote:  # It may have come garbled, so ask again next time.
            Path(source.local_path(name)).unlink(missing_ok=True)
        raise DamagedError(f"{error} ({name})") from error


def _without_recording(cause: str, known_misfit: str | None) -> Judgement:
    if known_misfit:
        return Judgement("misfit", _FOUND_EARLIER + known_misfit.removeprefix(_FOUND_EARLIER))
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
    }
