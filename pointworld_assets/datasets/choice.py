"""Where a subset is chosen: which of a shard's clips a request takes, and why it lacks the others."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from pydantic import Field
from typing_extensions import TypedDict

from pointworld_assets.datasets.holdouts import Labels
from pointworld_assets.datasets.quota import ANY_VALUE
from pointworld_assets.datasets.request import Request
from pointworld_assets.datasets.rules import Rules, ShardClips
from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.tables.rows import gated_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import leaking_clips
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.records import Model

WITHHELD, FAILED, BROKEN = "withheld by the gate", "shard failed", "breaks the contract"
NOT_IN_SPLIT, UNKNOWN, NO_SUCH_CLIP = "excluded by the split", "unknown episode", "no such clip"
MOST_LISTED_MISSING = 600_000
"""More than the release has clips."""
Values = Mapping[str, str | None]
"""Clips, each with its value in the balanced column. None if it has none."""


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
    overlapping: int = 0
    """How many share frames with a clip that is held out."""
    kept_overlapping: int = 0
    """How many of those were asked for all the same, and are taken."""
    lacking_value: int = 0
    """How many have no value in a column that the splits or the balance go by."""
    no_value: dict[str, int] = Field(default_factory=dict)
    revision: str | None = None
    share_to_pass: float | None = None
    """The MISFIT_SHARE that would lift the shard's block."""
    recipe: dict[str, Any] | None = None
    """All that chose its clips. A machine that lacks the shard's tables trusts a part with the same."""


class Sifted(NamedTuple):
    """Clips that may be used, by what the recipe makes of them."""

    offered: dict[str, str]
    """Those that a quota may take, each with its value in the balanced column."""
    passed_over: int
    overlapping: int
    lacking_value: int
    allowed_to_overlap: set[str]

    def account(self, taken: Collection[str], **more: Any) -> Account:
        counts = {name: getattr(self, name) for name in ("passed_over", "overlapping", "lacking_value")}
        kept = len(self.allowed_to_overlap.intersection(taken))
        return Account(over_quota=len(self.offered) - len(taken), kept_overlapping=kept, **counts, **more)


def sift(clip_ids: Collection[str], labels: Labels, request: Request, matching: Values | None) -> Sifted:
    """`labels` are of all the clips of their episodes, since a held-out clip counts even if it is not chosen.

    `matching` are the clips that meet the request's condition, if it has one.
    """
    values = {one: ANY_VALUE if matching is None else matching[one] for one in clip_ids if _meets(one, matching)}
    valued = {one: value for one, value in values.items() if value is not None and labels[one]}
    overlapping = leaking_clips(labels) & valued.keys()
    allowed = set(filter(request.may_overlap, overlapping))
    leaking = overlapping - allowed
    offered = {one: request.value_of(one) or value for one, value in valued.items() if one not in leaking}
    return Sifted(offered, len(clip_ids) - len(values), len(leaking), len(values) - len(valued), allowed)


class Choice(NamedTuple):
    labels: dict[str, str]
    """The split of each clip that is taken."""
    absent: MissingIds
    sifted: Sifted


def choose(
    clips: ShardClips,
    wanted: list[str],
    request: Request,
    matching: Values | None,
    most_missing: int = 0,
    drawn: Collection[str] | None = None,
) -> Choice:
    """`wanted` are the request's entries for this shard. `drawn` are the clips that its limit has taken, if known."""
    judged, refusal = clips.judged, clips.judged.refusal
    by_id = {row["clip_id"]: row for row in clips.rows}
    problems = {episode.uuid: episode.problem for episode in judged.shard.scan}
    settings = judged.shard.settings.model_copy(update={"allow_unverified": request.recipe.allow_unverified})
    found, absent = [], MissingIds(most_missing)
    for name in spelled_out(wanted, {uuid: list(ids) for uuid, ids in groupby(by_id, episode_of)}):
        row = by_id.get(name)
        if request.excludes(name):
            continue
        if refusal and (row or episode_in(name) not in problems or not judged.alignment):
            absent.add(name, WITHHELD, refusal)
        elif not row:
            problem = problems.get(episode_in(name))
            if problem or not request.recipe.find or name != episode_in(name):  # A match may have no clips.
                absent.add(name, BROKEN if problem else NO_SUCH_CLIP, problem)
        elif not _meets(name, matching) or (row["usable"] and row["split"] != "excluded"):
            found.append(name)
        elif not row["usable"]:
            absent.add(name, BROKEN if allows_export(row["verdict"], settings) else WITHHELD, row["reason"])
        else:
            absent.add(name, NOT_IN_SPLIT)
    sifted = sift(found, {name: row["split"] for name, row in by_id.items()}, request, matching)
    if drawn is None:
        has_caps = request.quota.given and not request.quota.limit
        drawn = request.quota.within_caps(sifted.offered) if has_caps else sifted.offered
    taken = sifted.offered.keys() & drawn
    return Choice({name: by_id[name]["split"] for name in by_id if name in taken}, absent, sifted)


def foresee(rules: Rules, request: Request, shard_id: str, outline: EpisodeScan, alignment: list[Row]) -> Labels:
    """Given three arguments, it is a `Labeller`. It names every clip that the request may take after the gate."""
    fitting = [row | {"verdict": "fits"} for row in alignment]
    rows = gated_rows(shard_id, [outline], fitting, [], rules.split, rules.settings)["clips"]
    labels: Labels = {row["clip_id"]: row["split"] for row in rows}
    with suppress(PointWorldError):  # A split may go by what is not measured yet.
        labels = rules.splits.labels({shard_id: rows})
    left_out = {one for one in leaking_clips(labels) if not request.may_overlap(one)}
    left_out |= {one for one, label in labels.items() if label == "excluded"}
    withheld = {row["clip_id"] for row in alignment if not allows_export(row["verdict"], rules.settings)}
    dropped = left_out if rules.splits.go_by_ids else set()
    kept = (one for one in labels if request.lists(one) and one not in dropped)
    return {one: None if one in withheld or one in left_out else labels[one] for one in kept}


def _meets(clip_id: str, matching: Values | None) -> bool:
    return matching is None or clip_id in matching


def spelled_out(entries: list[str], by_episode: Mapping[str, list[str]]) -> list[str]:
    """With each episode as its clips, where those are known."""
    return list(dict.fromkeys(name for entry in entries for name in by_episode.get(entry) or [entry]))
