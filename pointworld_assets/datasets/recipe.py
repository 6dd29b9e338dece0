"""A subset's recipe, which is what it is asked to hold: from the command line, from Python or from a file."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, model_validator

from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.condition import Condition
from pointworld_assets.datasets.lists import read_list
from pointworld_assets.datasets.quota import ANY_VALUE, Quota, as_value
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.droid.ids import SHARD, episode_in, parse_id, scene_in
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import describe_search
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables import sql
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import MOST_SPEC_BYTES, read_text, read_yaml, some_of

Listed = Path | str | Iterable[str]
"""A list's file, or the ids themselves."""
IN_PYTHON = "ids given in Python"


class _RequestFile(Quota):
    listed: str | None = Field(None, alias="list")
    find: str | bool | None = None
    where: str | bool | None = None
    exclude: list[str] | str = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _spelled_as_flags(cls, document: dict[Any, Any]) -> dict[str, Any]:
        return {str(key).replace("-", "_"): value for key, value in document.items()}


@dataclass
class Arguments:
    """A request as it was given."""

    listed: Listed | None = None
    find: str | None = None
    where: str | None = None
    exclude: list[Listed] = field(default_factory=list)
    quota: Quota = field(default_factory=Quota)

    @classmethod
    def of(
        cls,
        listed: Listed | None,
        find: str | None = None,
        where: str | None = None,
        exclude: Iterable[Listed] = (),
        **quota: Any,
    ) -> "Arguments":
        """`listed` may also be a `.sql` file with a condition, or a `.yaml` file with a whole request."""
        if (listed is None) == (find is None and where is None):
            raise UsageError("Give either a LIST, or --find or --where or both.")
        exclude = list(exclude)
        if any(_suffix(one) in (".sql", ".yaml", ".yml") for one in exclude):
            raise UsageError("--exclude takes a list of ids. Put a condition's opposite in --where.")
        quota, suffix = {name: value for name, value in quota.items() if value is not None}, _suffix(listed)
        if suffix == ".sql":
            listed, where = None, read_text(Path(str(listed)), MOST_SPEC_BYTES)
        elif suffix in (".yaml", ".yml"):
            folder, saved = Path(str(listed)).parent, read_yaml(Path(str(listed)), _RequestFile)
            searches = saved.find is not None or saved.where is not None
            if searches == (saved.listed is not None):
                raise UsageError(f"{listed} must give either a list of ids, or find or where or both.")
            listed = folder / saved.listed if saved.listed else None
            find, where = (None if text is None else str(text) for text in (saved.find, saved.where))
            names = [saved.exclude] if isinstance(saved.exclude, str) else saved.exclude
            exclude = [*(name if re.fullmatch(SHARD, name) else folder / name for name in names), *exclude]
            quota = saved.model_dump(include=set(Quota.model_fields)) | quota
        try:
            return cls(listed, find, where, exclude, Quota(**quota))
        except ValidationError as error:
            raise UsageError(f"The quota is wrong: {explain(error)}.") from None

    @property
    def needs_measurements(self) -> bool:
        """Whether it may have to measure clips, for which the user's code must be loaded."""
        return bool((self.find and self.where) or self.quota.balance)

    @property
    def sql(self) -> str:
        return "\n".join([self.find or "", self.where or "", *filter(None, [self.quota.balance])])


@dataclass
class Request:
    entries: list[str]
    """Clip ids and episode uuids in their published spelling, and whatever else was listed."""
    chosen_by: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    """What could not be searched, or was left out on the way."""
    sql: str = "\n"
    quota: Quota = field(default_factory=Quota)
    values: dict[str, str] | None = None
    """By entry or episode, the value in the balanced column, if that is known before any download."""
    condition: Condition | None = None
    excluded: set[str] = field(default_factory=set)
    excluded_shards: set[str] = field(default_factory=set)
    """Their entries stay in `entries`, so that a quota ranks the other shards as it did."""
    gaps: dict[str, int] = field(default_factory=dict)
    """How many clips have no value in the user's tables that it was chosen by."""
    taken_out: dict[str, int] = field(default_factory=dict)
    """The matches in the catalog that are not among the entries, by cause."""
    why_empty: str = ""

    @cached_property
    def _names(self) -> set[str]:
        return set(self.entries)

    def excludes(self, name: str) -> bool:
        return name in self.excluded or episode_in(name) in self.excluded

    def lists(self, clip_id: str) -> bool:
        return (clip_id in self._names or episode_in(clip_id) in self._names) and not self.excludes(clip_id)

    def value_of(self, name: str) -> str:
        return self.values.get(name) or self.values.get(episode_in(name), ANY_VALUE) if self.values else ANY_VALUE

    def command(self, layout: str) -> list[str] | None:
        """The arguments that ask for it again, up to its folder. None if it has ids that were given in Python."""
        words = []
        for name, given in (self.chosen_by | ({} if layout == "wds" else {"format": layout})).items():
            for value in given if isinstance(given, list) else [given]:
                words += [str(value)] if name == "list" else [f"--{name.replace('_', '-')}", str(value)]
        return None if IN_PYTHON in words else ["subset", *words, "--out"]

    def described(self) -> dict[str, object]:
        """For a README, which must not name local paths."""
        chosen = dict(self.chosen_by)
        if "list" in chosen:
            digest = digest_value(sorted(self.entries))
            chosen["list"] = f"{Path(chosen['list']).name}, {len(self.entries)} ids, digest {digest}"
        if "exclude" in chosen:
            chosen["exclude"] = ", ".join(Path(name).name for name in chosen["exclude"])
        if "from" in chosen:
            chosen["from"] = Path(chosen["from"]).name
        return chosen


def make_request(project: Project, arguments: Arguments) -> Request:
    """Also pins the release, if it is not pinned."""
    # A wrong list or condition is told before anything is fetched.
    lists = _read_lists(arguments)
    if arguments.where is not None:
        sql.clips_where(project.tables, arguments.where, "clip_id", among={})
    pin_unless_pinned(project, project.listener.say)
    by_catalog = arguments.listed is None and arguments.find is None
    with _current_clips(project) if by_catalog else nullcontext() as among:
        request = search(project.tables, arguments, lists, among)
    if by_catalog:
        request.notes.insert(0, describe_search(project))
        request.why_empty += f" {request.notes[0]}"
    where = None if by_catalog else arguments.where
    if column := arguments.quota.balance if request.values is None else None:
        request.condition = Condition(project, where or "true", column)
    elif where is not None:
        request.condition = Condition(project, where)
    return request


@contextmanager
def _current_clips(project: Project) -> Iterator[sql.Candidates | None]:
    """The catalog's clips under the present SPLIT and ALLOW_UNVERIFIED. None if its tables have just those."""
    stored = {path.stem: path for path in project.home.table_files("clips")}
    shards = (Shard(project, shard_id) for shard_id in stored if shard_id in project.entries)
    stale = [shard.id for shard in shards if shard.verdict.has_rows and shard.own_reason("clips")]

    def rows_of(shard: Shard) -> list[Row]:
        return clip_rows(shard, shard.entry.episodes, shard.table(GATE), project.fetch_split())

    with sql.as_candidates((shard_id, rows_of(Shard(project, shard_id))) for shard_id in stale) as renewed:
        yield stored | renewed if renewed else None


def search(
    tables: Tables, arguments: Arguments, lists: list[Request] | None = None, among: sql.Candidates | None = None
) -> Request:
    """The entries that a list, `find`, or `where` alone gives. `lists` are its list and exclusions, if read."""
    find, where, balance = arguments.find, arguments.where, arguments.quota.balance
    lists = lists or _read_lists(arguments)
    for one in lists:
        one.entries = list(dict.fromkeys(map(tables.spelled, one.entries)))
    if arguments.listed is not None:
        request = lists.pop(0)
    elif find is None:
        request = _in_catalog(tables, where or "", among)
    else:
        entries = [uuid for uuids in sql.episodes_where(tables, find).values() for uuid in uuids]
        request = Request(entries, {"find": find} | ({} if where is None else {"where": where}))
        request.why_empty = f"No episode meets {find!r}."
    request.notes += tables.notes
    request.why_empty = " ".join([request.why_empty, *request.notes, *sql.describe_gaps(request.gaps)])
    for exclusion in lists:
        _exclude(tables, request, exclusion)
    request.sql, request.quota = arguments.sql, arguments.quota
    request.chosen_by |= arguments.quota.given
    if balance and (values := sql.values_by_episode(tables, balance)) is not None:
        request.values = {uuid: as_value(value) for uuid, value in values.items()}
    elif balance and arguments.listed is None and find is None:
        request.values = {
            one: as_value(value) for one, value in sql.clips_where(tables, "true", "clip_id", balance, among=among)
        }
    return request


def _suffix(listed: Listed | None) -> str | None:
    return Path(listed).suffix.lower() if isinstance(listed, Path | str) else None


def _read_lists(arguments: Arguments) -> list[Request]:
    """Its list, if it has one, and then its exclusions."""
    lists = [] if arguments.listed is None else [_read(arguments.listed)]
    return lists + [_read_exclusion(listed) for listed in arguments.exclude]


def _read_exclusion(listed: Listed) -> Request:
    if isinstance(listed, Path | str) and re.fullmatch(SHARD, str(listed)) and not Path(listed).is_file():
        return Request([str(listed)], {"list": str(listed)})
    return _read(listed)


def _read(listed: Listed) -> Request:
    names_an_id = isinstance(listed, str) and (parse_id(listed) or (scene_in(listed) and not Path(listed).is_file()))
    if isinstance(listed, Path | str) and not names_an_id:
        notes: list[str] = []
        return Request(read_list(Path(listed), notes.append), {"list": str(Path(listed).absolute())}, notes)
    if not (entries := [listed] if isinstance(listed, str) else list(map(str, listed))):  # type: ignore[arg-type]
        raise UsageError("The list of ids is empty.")
    return Request(entries, {"list": IN_PYTHON})


def _in_catalog(tables: Tables, condition: str, among: sql.Candidates | None) -> Request:
    request = Request([], {"where": condition}, gaps=sql.count_gaps(tables, condition, among))
    place = tables.address if isinstance(tables, FolderReader) else "the catalog"
    request.why_empty = f"No usable clip in {place} meets {condition!r}."
    if sql.is_select(condition):
        request.entries = sql.selected_ids(tables, condition, among)
        return request
    rows = sql.clips_where(tables, condition, "clip_id", "usable", "split", among=among)
    request.entries = [clip_id for clip_id, usable, split in rows if usable and split != "excluded"]
    unusable = sum(not usable for _, usable, _ in rows)
    request.taken_out = {"gate": unusable, "split": len(rows) - len(request.entries) - unusable}
    if left_out := len(rows) - len(request.entries):
        request.notes.append(
            f"{left_out} more clips meet the condition, but are not usable or are excluded by the split."
        )
    return request


def _exclude(tables: Tables, request: Request, exclusion: Request) -> None:
    shard_ids = {entry for entry in exclusion.entries if re.fullmatch(SHARD, entry)}
    ids = [entry for entry in exclusion.entries if entry not in shard_ids]
    request.excluded_shards |= shard_ids
    request.excluded |= set(ids)
    kept = [entry for entry in request.entries if not request.excludes(entry)]
    name = Path(exclusion.chosen_by["list"]).name
    said = (
        f"Excluded all that {name} lists: {len(exclusion.entries)} ids."
        if ids
        else f"Left out {some_of(sorted(shard_ids))}."
    )
    request.notes += [*exclusion.notes, said]
    unknown = [entry for entry in ids if not tables.spelled.knows(entry)]
    if shard_ids:
        unknown += sorted(shard_ids - {row["shard_id"] for row in tables.all_rows("manifest")})
    if unknown:
        place = "the folder" if isinstance(tables, FolderReader) else "the release"
        request.notes.append(f"{len(unknown)} of those are not in {place}, and exclude nothing: {some_of(unknown)}.")
    if request.entries and not kept:
        request.why_empty = f"{name} excludes all that was chosen."
    request.entries = kept
    request.chosen_by["exclude"] = [*request.chosen_by.get("exclude", ()), exclusion.chosen_by["list"]]
