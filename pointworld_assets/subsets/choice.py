"""Where a subset is chosen: what is asked for, which of a shard's clips that takes, and why it lacks the others."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from pointworld_assets.droid.ids import episode_in, episode_of, parse_id
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Selection
from pointworld_assets.engine.status import describe_search
from pointworld_assets.fetching.route import JudgedShard
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.subsets.condition import Condition
from pointworld_assets.subsets.lists import read_list
from pointworld_assets.tables.sql import clips_where, count_gaps, describe_gaps, is_select, selected_ids
from pointworld_assets.training.index import SPLITS
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of

Listed = Path | str | Iterable[str]
"""A list's file, or the ids themselves."""
IN_PYTHON = "ids given in Python"
WITHHELD, FAILED = "withheld by the gate", "shard failed"
_BROKEN = "breaks the contract"


@dataclass
class Request:
    entries: list[str]
    """Clip ids and episode uuids in their published spelling, and whatever else was listed."""
    chosen_by: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    """What could not be searched, or was left out on the way."""
    condition: Condition | None = None
    meeting: set[str] | None = None
    """The clips that meet a condition which is not local, once that is decided."""
    excluded: set[str] = field(default_factory=set)
    gaps: dict[str, int] = field(default_factory=dict)
    """How many clips have no value in the user's tables that it was chosen by."""
    why_empty: str = ""

    @cached_property
    def _names(self) -> set[str]:
        return set(self.entries)

    @property
    def sql(self) -> str:
        return "\n".join(self.chosen_by.get(name, "") for name in ("find", "where"))

    def excludes(self, name: str) -> bool:
        return name in self.excluded or episode_in(name) in self.excluded

    def lists(self, clip_id: str) -> bool:
        return (clip_id in self._names or episode_in(clip_id) in self._names) and not self.excludes(clip_id)

    def command(self, layout: str, folder: object) -> list[str] | None:
        """The arguments that ask for it again. None if it has ids that were given in Python."""
        words = [self.chosen_by["list"]] if "list" in self.chosen_by else []
        words += [
            word for name in ("find", "where") if name in self.chosen_by for word in (f"--{name}", self.chosen_by[name])
        ]
        words += [word for listed in self.chosen_by.get("exclude", ()) for word in ("--exclude", listed)]
        words += ["--format", layout] if layout != "wds" else []
        return None if IN_PYTHON in words else ["subset", *words, "--out", str(folder)]

    def described(self) -> dict[str, object]:
        """For a README, which must not name local paths."""
        chosen = dict(self.chosen_by)
        if "list" in chosen:
            digest = digest_value(sorted(self.entries))
            chosen["list"] = f"{Path(chosen['list']).name}, {len(self.entries)} ids, digest {digest}"
        if "exclude" in chosen:
            chosen["exclude"] = ", ".join(Path(name).name for name in chosen["exclude"])
        return chosen


def make_request(
    project: Project,
    listed: Listed | None,
    find: str | None,
    where: str | None,
    exclude: Sequence[Listed],
    warn: Callable[[str], None],
) -> Request:
    """Also pins the release, if it is not pinned."""
    if (listed is None) == (find is None and where is None):
        raise UsageError("Give either a LIST, or --find or --where or both.")
    exclusions = list(map(request_list, exclude))
    if find is None:  # A wrong list or condition is told before anything is fetched.
        request = request_where(project, where or "") if listed is None else request_list(listed)
    pin_unless_pinned(project, warn)
    if find is not None:
        request = _request_found(project, find, where)
    for exclusion in exclusions:
        _exclude(project, request, exclusion)
    return request


def request_list(listed: Listed) -> Request:
    if isinstance(listed, Path) or (isinstance(listed, str) and not parse_id(listed)):
        notes: list[str] = []
        return Request(read_list(Path(listed), notes.append), {"list": str(Path(listed).absolute())}, notes)
    texts = [listed] if isinstance(listed, str) else map(str, listed)
    if not (entries := list(dict.fromkeys(str(parse_id(text) or text) for text in texts))):
        raise UsageError("The list of ids is empty.")
    return Request(entries, {"list": IN_PYTHON})


def request_where(project: Project, condition: str) -> Request:
    notes, tables = [describe_search(project)], project.tables
    if is_select(condition):
        entries = [str(parse_id(text) or text) for text in selected_ids(tables, condition)]
    else:
        rows = clips_where(tables, condition, "clip_id", "usable", "split")
        entries = [clip_id for clip_id, usable, split in rows if usable and split != "excluded"]
        if left_out := len(rows) - len(entries):
            notes.append(f"{left_out} more clips meet the condition, but are not usable or are excluded by the split.")
    notes += tables.notes
    gaps = count_gaps(tables, condition)
    why_empty = f"No usable clip in the catalog meets {condition!r}. {' '.join([*notes, *describe_gaps(gaps)])}"
    return Request(entries, {"where": condition}, notes, gaps=gaps, why_empty=why_empty)


def _request_found(project: Project, find: str, where: str | None) -> Request:
    found = Selection(find=find).matches(project)
    entries = [uuid for uuids in found.values() for uuid in uuids]
    condition = None if where is None else Condition(project, where)
    if where is not None:
        clips_where(project.tables, where, "clip_id", among=[])  # A mistake in it must not cost a download.
    notes = [*project.tables.notes, f"{len(entries)} episodes in {len(found)} shards meet {find!r}."]
    return Request(entries, {"find": find} | ({} if where is None else {"where": where}), notes, condition)


def _exclude(project: Project, request: Request, exclusion: Request) -> None:
    request.excluded |= set(exclusion.entries)
    kept = [entry for entry in request.entries if not request.excludes(entry)]
    name = Path(exclusion.chosen_by["list"]).name
    request.notes += [*exclusion.notes, f"Excluded all that {name} lists: {len(exclusion.entries)} ids."]
    known = project.manifest.shard_by_episode
    if unknown := [entry for entry in exclusion.entries if episode_in(entry) not in known]:
        request.notes.append(
            f"{len(unknown)} of those are not in the release, and exclude nothing: {some_of(unknown)}."
        )
    if request.entries and not kept:
        request.why_empty = f"{name} excludes all that was chosen."
    request.entries = kept
    request.chosen_by["exclude"] = [*request.chosen_by.get("exclude", ()), exclusion.chosen_by["list"]]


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


class Choice(NamedTuple):
    labels: dict[str, str]
    """The split of each clip that is taken."""
    absent: MissingIds
    passed_over: set[str]
    """Clips that do not meet the request's condition."""


def choose(
    judged: JudgedShard, wanted: list[str], request: Request, meeting: Collection[str] | None, most_missing: int
) -> Choice:
    """`wanted` are the request's entries for this shard. `meeting` are the clips that meet its condition, if any."""
    shard, refusal = judged.shard, judged.refusal
    by_id = {row["clip_id"]: row for row in judged.clips(set(map(episode_in, wanted)))}
    passed_over = set() if meeting is None or refusal else {name for name in by_id if name not in meeting}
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
                absent.add(name, _BROKEN if problem else "no such clip", problem)
        elif not row["usable"]:
            absent.add(name, _BROKEN if allows_export(row["verdict"], shard.settings) else WITHHELD, row["reason"])
        elif row["split"] not in SPLITS:
            absent.add(name, "excluded by the split")
        else:
            found.add(name)
    return Choice({name: row["split"] for name, row in by_id.items() if name in found}, absent, passed_over)


def spelled_out(entries: list[str], by_episode: Mapping[str, list[str]]) -> list[str]:
    """With each episode as its clips, where those are known."""
    return list(dict.fromkeys(name for entry in entries for name in by_episode.get(entry) or [entry]))
