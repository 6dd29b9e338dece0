"""Where a subset is chosen: which of a shard's clips a request takes, and why it lacks the others."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import Field
from typing_extensions import TypedDict

from pointworld_assets.datasets.recipe import Request
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.training.index import SPLITS
from pointworld_assets.workspace.records import Model

WITHHELD, FAILED, BROKEN = "withheld by the gate", "shard failed", "breaks the contract"
NOT_IN_SPLIT, UNKNOWN, NO_SUCH_CLIP = "excluded by the split", "unknown episode", "no such clip"
MOST_LISTED_MISSING = 600_000
"""More than the release has clips."""


class Missing(TypedDict):
    id: str
    reason: str
    detail: str | None


class MissingIds:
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


class Account(Model):
    """What a subset's report says of one shard, besides its clips."""

    missing: list[Missing] = Field(default_factory=list)
    unlisted: dict[str, int] = Field(default_factory=dict)
    passed_over: int = 0
    """How many clips of its episodes do not meet the condition."""
    over_quota: int = 0
    no_value: dict[str, int] = Field(default_factory=dict)
    revision: str | None = None
    share_to_pass: float | None = None
    """The MISFIT_SHARE that would lift the shard's block."""
    recipe: dict[str, Any] | None = None
    """All that chose its clips. A machine that lacks the shard's tables trusts a part with the same."""


class Choice(NamedTuple):
    labels: dict[str, str]
    """The split of each clip that is taken."""
    absent: MissingIds
    passed_over: set[str]
    """Clips that do not meet the request's condition."""
    over_quota: set[str]


def choose(
    judged: JudgedShard,
    wanted: list[str],
    request: Request,
    matching: Collection[str] | None,
    most_missing: int = 0,
    drawn: Collection[str] | None = None,
) -> Choice:
    """`wanted` are the request's entries for this shard. `matching` are the clips that meet its condition, if any.

    `drawn` are the clips that its limit has taken, once that is known.
    """
    shard, refusal = judged.shard, judged.refusal
    by_id = {row["clip_id"]: row for row in judged.clips(set(map(episode_in, wanted)))}
    passed_over = set() if matching is None or refusal else {name for name in by_id if name not in matching}
    problems = {episode.uuid: episode.problem for episode in shard.scan}
    found, absent = set(), MissingIds(most_missing)
    for name in spelled_out(wanted, {uuid: list(ids) for uuid, ids in groupby(by_id, episode_of)}):
        row = by_id.get(name)
        if name in passed_over or request.excludes(name):
            continue
        if refusal and (row or episode_in(name) not in problems or not judged.alignment):
            absent.add(name, WITHHELD, refusal)
        elif not row:
            problem = problems.get(episode_in(name))
            if problem or "find" not in request.chosen_by:  # Nobody asked for a clip of an episode that has none.
                absent.add(name, BROKEN if problem else NO_SUCH_CLIP, problem)
        elif not row["usable"]:
            absent.add(name, BROKEN if allows_export(row["verdict"], shard.settings) else WITHHELD, row["reason"])
        elif row["split"] not in SPLITS:
            absent.add(name, NOT_IN_SPLIT)
        else:
            found.add(name)
    if drawn is None:
        drawn = request.quota.within_caps(found) if request.quota.given and not request.quota.limit else found
    taken = found.intersection(drawn)
    return Choice({name: by_id[name]["split"] for name in by_id if name in taken}, absent, passed_over, found - taken)


def spelled_out(entries: list[str], by_episode: Mapping[str, list[str]]) -> list[str]:
    """With each episode as its clips, where those are known."""
    return list(dict.fromkeys(name for entry in entries for name in by_episode.get(entry) or [entry]))
