"""Which of a shard's clips a subset takes, and why it lacks the others."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import NamedTuple

from typing_extensions import TypedDict

from pointworld_assets.curation.request import Request
from pointworld_assets.droid.alignment import lets_through
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.fetching.route import Judged
from pointworld_assets.training.layout import SPLITS

WITHHELD, FAILED = "withheld by the gate", "shard failed"
_BROKEN = "breaks the contract"


class Missing(TypedDict):
    id: str
    reason: str
    detail: str | None


class Absences:
    """What is missing. Past `most`, it is only counted."""

    def __init__(self, most: int) -> None:
        self.listed: list[Missing] = []
        self.unlisted: Counter[str] = Counter()
        self._most = most

    def __len__(self) -> int:
        return len(self.listed) + self.unlisted.total()

    def add(self, entry: str, reason: str, detail: str | None = None) -> None:
        if len(self.listed) < self._most:
            self.listed.append(Missing(id=entry, reason=reason, detail=detail))
        else:
            self.unlisted[reason] += 1


class Choice(NamedTuple):
    labels: dict[str, str]
    """The split of each clip that is taken."""
    absent: Absences
    passed_over: set[str]
    """Clips that do not meet the request's condition."""


def choose(
    judged: Judged, wanted: list[str], request: Request, meeting: Collection[str] | None, most_missing: int
) -> Choice:
    """`wanted` are the request's entries for this shard. `meeting` are the clips that meet its condition, if any."""
    shard, refusal = judged.shard, judged.refusal
    by_id = {row["clip_id"]: row for row in judged.clips(set(map(episode_in, wanted)))}
    passed_over = set() if meeting is None or refusal else {name for name in by_id if name not in meeting}
    problems = {episode.uuid: episode.problem for episode in shard.scan}
    found, absent = set(), Absences(most_missing)
    for name in spelled_out(wanted, {uuid: list(ids) for uuid, ids in groupby(by_id, episode_of)}):
        row = by_id.get(name)
        if name in passed_over or request.excludes(name):
            continue
        if refusal and (row or episode_in(name) not in problems or not judged.alignment):
            absent.add(name, WITHHELD, refusal)
        elif not row:
            problem = problems.get(episode_in(name))
            if problem or "find" not in request.chosen_by:  # Nobody asked for a clip of an episode that has none.
                absent.add(name, _BROKEN if problem else "no such clip", problem)
        elif not row["usable"]:
            absent.add(name, _BROKEN if lets_through(row["verdict"], shard.settings) else WITHHELD, row["reason"])
        elif row["split"] not in SPLITS:
            absent.add(name, "excluded by the split")
        else:
            found.add(name)
    return Choice({name: row["split"] for name, row in by_id.items() if name in found}, absent, passed_over)


def spelled_out(entries: list[str], by_episode: Mapping[str, list[str]]) -> list[str]:
    """With each episode as its clips, where those are known."""
    return list(dict.fromkeys(name for entry in entries for name in by_episode.get(entry) or [entry]))
