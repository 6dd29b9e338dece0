"""Runs the gate over scanned episodes: finds their trajectories and gathers the verdicts."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pointworld_assets.catalog.gate import ClipJoints, Judgement, judge_episode
from pointworld_assets.catalog.scan import EpisodeScan
from pointworld_assets.catalog.tables import Row
from pointworld_assets.catalog.verdicts import why_blocked
from pointworld_assets.release.ids import lab_of
from pointworld_assets.release.recording import read_recording
from pointworld_assets.release.trajectories import Trajectories, trajectory_name
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import Home

_WORST_CLIPS = 10
_SEVERITY = ("misfit", "unverified", "jitter", "fits")


@dataclass(frozen=True)
class Alignment:
    judgements: dict[str, Judgement]
    rows: list[Row]
    trajectories: dict[str, tuple[int, int, str] | None]
    """Size, modification time and digest of each file that was looked for, by name."""
    unread: list[str]
    blocked: str | None

    def summary(self) -> dict[str, Any]:
        doubtful = [(clip, judged) for clip, judged in self.judgements.items() if judged.verdict != "fits"]
        doubtful.sort(key=lambda item: (_SEVERITY.index(item[1].verdict), -item[1].bad_frames))
        verdicts = Counter(row["verdict"] for row in self.rows)
        strides = {row["episode_uuid"]: row["stride"] for row in self.rows if row["stride"]}
        by_lab: dict[str, Counter[str]] = {}
        for row in self.rows:
            by_lab.setdefault(lab_of(row["episode_uuid"]), Counter())[row["verdict"]] += 1
        return {
            "blocked": self.blocked,
            "by_lab": by_lab,
            "verdicts": {verdict: verdicts[verdict] for verdict in reversed(_SEVERITY)},
            "strides": {str(stride): count for stride, count in sorted(Counter(strides.values()).items())},
            "worst": [[clip, judged.verdict, judged.reason] for clip, judged in doubtful[:_WORST_CLIPS]],
        }


def align(home: Home, shard_id: str, episodes: list[EpisodeScan], refresh: bool = False) -> Alignment:
    source = Trajectories(home)
    source.validate()
    episodes = [episode for episode in episodes if episode.clips]
    names = {e.uuid: name for e in episodes if not source.disabled and (name := trajectory_name(e.scene_path))}
    source.fetch(shard_id, sorted(set(names.values())), refresh)
    # Before reading, so that a file replaced meanwhile shows as changed.
    seen = {name: source.identify(name) for name in names.values()}
    judgements, rows, unread = {}, [], []
    for episode in episodes:
        name = names.get(episode.uuid)
        try:
            if not name:
                raise DamagedError("TRAJECTORIES is none" if source.disabled else "scene_path names no raw folder")
            recording = read_recording(source.local_path(name))
        except DamagedError as error:
            verdicts = [Judgement("unverified", f"{error} ({name})" if name else str(error))] * len(episode.clips)
            unread += [name] if name else []
            if name and source.remote:  # It may have come garbled, so ask again next time.
                Path(source.local_path(name)).unlink(missing_ok=True)
        else:
            clips = [ClipJoints(clip.start, clip.end, clip.joint_array("joint_positions")) for clip in episode.clips]
            verdicts = judge_episode(clips, episode.timestamps, recording, home.settings.max_stride)
        for clip, judged in zip(episode.clips, verdicts, strict=True):
            judgements[clip.id] = judged
            rows.append(
                {
                    "clip_id": clip.id,
                    "episode_uuid": episode.uuid,
                    "shard_id": shard_id,
                    "verdict": judged.verdict,
                    "stride": judged.stride,
                    "trajectory_rows": judged.rows,
                    "reason": judged.reason,
                }
            )
    return Alignment(
        judgements, rows, seen, unread, why_blocked((j.verdict for j in judgements.values()), home.settings)
    )
