"""Which shards a person means, and which are wanted unattended."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from pointworld_assets.clips.stored import RESTORE, note_asked_back
from pointworld_assets.droid.ids import find_id, lab_of, shard_number
from pointworld_assets.droid.manifest import DEPTH_REFUSAL, Release
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.transfer.sources import abilities_of
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.records import Record

_RANGE = re.compile(r"(?:shard-)?([0-9]{1,6})(?:-(?:shard-)?([0-9]{1,6}))?", re.IGNORECASE)
WANTED = "wanted.json"
Names = int | str | Iterable[int | str] | None


class Wanted(Record):
    shards: list[str]


class Selection:
    """Shards as a person names them. The ways add up, and `find` narrows them."""

    def __init__(
        self, shards: Names, labs: Names = (), episodes: Names = (), everything: bool = False, find: str | None = None
    ) -> None:
        self.find = find
        self._ranges = parse_ranges(_texts(shards))
        self._labs = _texts(labs)
        self._episodes = _texts(episodes)
        self._everything = everything

    def __bool__(self) -> bool:
        return self._names_some or self._everything or self.find is not None

    @property
    def _names_some(self) -> bool:
        return bool(self._ranges or self._labs or self._episodes)

    def shard_ids(self, project: Project) -> list[str]:
        if self.find is not None:
            return list(self.matches(project))
        return self._named(project)

    def matches(self, project: Project) -> dict[str, list[str]]:
        """The episodes that `find` matches, by shard. There is at least one."""
        from pointworld_assets.tables.conditions import episodes_where

        assert self.find is not None
        named = set(self._named(project))
        found = {
            shard_id: uuids
            for shard_id, uuids in episodes_where(project.tables, self.find).items()
            if shard_id in named
        }
        if not found:
            raise PointWorldError(f"No episode meets {self.find!r}. {' '.join(project.tables.notes)}".strip())
        return found

    def _named(self, project: Project) -> list[str]:
        episodes = [project.tables.spelled(text) for text in self._episodes]
        named = select_shards(project.release, self._ranges, self._labs, episodes)
        return named if self._names_some and not self._everything else list(project.manifest.entries) if self else []


def _texts(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, int | str) else list(map(str, () if names is None else names))


def names_a_shard(text: str) -> bool:
    return bool(re.fullmatch(r"(shard-)?[0-9]{1,6}", text))


def names_a_folder(text: str) -> bool:
    """What reads as shards is taken for shards, so a folder named 7 is `./7`."""
    is_shards = all(map(_RANGE.fullmatch, text.replace(",", " ").split()))
    return not is_shards and ("/" in text or os.path.lexists(text))


def parse_ranges(words: Iterable[str]) -> list[range]:
    """`shard-000007`, `7` and `0-9`, apart or joined by commas."""
    ranges = []
    for word in (word for text in words for word in text.replace(",", " ").split()):
        if "depth" in word.lower():
            raise UsageError(DEPTH_REFUSAL)
        match = _RANGE.fullmatch(word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UsageError(f"{word!r} is not a shard. Write shard-000007, 7 or a rising range such as 0-9.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def shards_named(words: Iterable[str]) -> list[str]:
    return list(_shards_in(parse_ranges(words)))


def _shards_in(ranges: Iterable[range]) -> Iterator[str]:
    return (f"shard-{number:06d}" for numbers in ranges for number in numbers)


def spell_ranges(shard_ids: Iterable[str]) -> str:
    """As commands take them: `0-9, 12`."""
    runs = _runs_of(shard_ids)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs) or "none"


def name_ranges(shard_ids: Iterable[str]) -> str:
    """For people, who would take a bare 0 for a count: `shard-000000 to shard-000009, shard-000012`."""
    named = (list(_shards_in([run])) for run in _runs_of(shard_ids))
    return ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else run[0] for run in named) or "none"


def _runs_of(shard_ids: Iterable[str]) -> list[range]:
    numbers = enumerate(sorted(map(shard_number, shard_ids)))
    runs = ([number for _, number in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def select_shards(release: Release, ranges: list[range], labs: Sequence[str], episodes: Sequence[str]) -> list[str]:
    """Every shard that any of the arguments names."""
    entries = release.manifest.entries
    chosen = set()
    for shard_id in _shards_in(ranges):
        if shard_id not in entries:
            known = f"{min(entries)} to {max(entries)}" if entries else "none"
            raise UsageError(f"Unknown shard {shard_id}: the release has {known}.")
        chosen.add(shard_id)
    for lab in labs:
        holding = {
            s for episode, s in release.manifest.shard_by_episode.items() if lab_of(episode).lower() == lab.lower()
        }
        if not holding:
            known = ", ".join(sorted(set(map(lab_of, release.manifest.shard_by_episode))))
            raise UsageError(f"Unknown lab {lab!r}: the release has {known}.")
        chosen |= holding
    for text in episodes:
        parsed = find_id(text)
        if not parsed or parsed.episode not in release.manifest.shard_by_episode:
            raise UsageError(f"Unknown episode {text!r}. The `manifest` table lists them.")
        chosen.add(release.shard_of(parsed.episode))
    return sorted(chosen)


def wanted_shards(project: Project) -> set[str]:
    """The shards saved by `plan --save`. Before that, all of a folder or a bucket, and none of the Hub."""
    saved = Wanted.load(project.home.root / WANTED)
    if saved:
        return set(saved.shards)
    return set(project.manifest.entries) if abilities_of(project.settings.source).own_copy else set()


def wanted_by_default(project: Project) -> set[str]:
    """Those that are wanted only since no list is saved yet."""
    return set() if (project.home.root / WANTED).exists() else wanted_shards(project)


def describe_wanted(project: Project, spell: Callable[[Iterable[str]], str] = name_ranges) -> str:
    try:
        return spell(wanted_shards(project) & project.entries.keys())
    except DamagedError as error:
        return str(error)


def save_wanted(project: Project, shard_ids: Iterable[str], wanted: bool = True) -> set[str]:
    path = project.home.root / WANTED
    with project.home.lock("wanted"):
        if wanted:
            saved = Wanted.load_if_sound(path)
            shards = {*shard_ids, *(saved.shards if saved else ())}
        else:
            shards = wanted_shards(project) - set(shard_ids)
        Wanted(shards=sorted(shards)).save(path)
    return shards


def change_wanted(project: Project, shard_ids: list[str], wanted: bool) -> str:
    """Saves the change, and says what it did. An evicted shard that is wanted anew will be fetched again."""
    shards = [Shard(project, shard_id) for shard_id in shard_ids]
    for shard in shards:
        note_asked_back(project.home, shard.id, wanted and RESTORE in shard.todo)
    before = wanted_by_default(project) if wanted else set()
    now = save_wanted(project, shard_ids, wanted)
    said = f"{len(now)} shards are now wanted: {spell_ranges(now)}."
    if wanted and (blocked := [shard.id for shard in shards if shard.evicted and shard.held_by_gate]):
        said += f" Blocked, so not fetched again: {name_ranges(blocked)}."
    if dropped := before - now:
        said += f" The other {len(dropped)} were wanted while no list was saved, and are not now."
        said += " `pointworld-assets plan --all --save` wants them all again."
    return said
