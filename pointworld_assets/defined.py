"""What the folders of subsets and mixtures hold now, and those that a file defines, such as `subsets/NAME.csv`."""

import json
import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from pointworld_assets.clips.known_folders import MIXTURES, SUBSETS, Folder
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.step import Check, Finding, Rows, Shown, warning
from pointworld_assets.mixtures import mixture_writer
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.mixture_writer import MixtureWriter
from pointworld_assets.mixtures.spec import read_spec
from pointworld_assets.mixtures.streams import TarStream, find_streams
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.subsets import part
from pointworld_assets.subsets.choice import FAILED
from pointworld_assets.subsets.part import SubsetFacts
from pointworld_assets.subsets.report import count_reasons
from pointworld_assets.subsets.request import Arguments, Request, make_request
from pointworld_assets.subsets.subset_writer import HomeSubset
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.files import digest_bytes, digest_file, digest_value, is_litter, stamp
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import encodable, for_terminal, format_bytes

_YAML = (".yaml", ".yml")
_SUFFIXES = {SUBSETS: (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".sql", *_YAML), MIXTURES: _YAML}
_TEMPORARY = re.compile(r"[.#].*|~\$.*|.*~", re.DOTALL)
_BUILT_FROM = "definition.json"
_REMOTE_SECONDS = 900


class FolderState(NamedTuple):
    problem: str | None
    """Why the folder is not whole."""
    report: dict[str, Any]
    version: str = ""


def read_folder(store: Store) -> FolderState:
    if not store.bookkeeping.is_dir():
        return FolderState(f"{store.root} does not exist", {})
    for receipt in store.all_receipts():
        if damage := store.why_unsound(receipt):
            return FolderState(damage, {})
    try:
        content = (store.root / "report.json").read_bytes()
        report = json.loads(content)
    except (OSError, ValueError):
        return FolderState("it was interrupted, or the gate has refused some of its clips", {})
    lacking = report.get("missing", ())
    problem = next((item["detail"] for item in lacking if item["reason"] == FAILED), None)
    if not problem and report.get("found") == 0:
        problem = f"none of its {report['expected']} ids was found ({count_reasons(report)})"
    return FolderState(problem, report, digest_bytes(content))


def show_subset(report: dict[str, Any]) -> Shown:
    revisions = {shard.get("revision") or report["revision"] for shard in report["shards"] if shard["found"]}
    return {
        "id": report.get("id"),
        "revision": ", ".join(sorted(revisions)),
        "expected": report["expected"],
        "found": report["found"],
        "size": format_bytes(report["bytes"]),
        "labs": Rows(
            ["lab", "train", "test"], ([lab, *counts.values()] for lab, counts in report.get("labs", {}).items())
        ),
        "notes": " ".join(report.get("notes", ())) or "none",
        "missing": Rows(["id", "reason", "detail"], (item.values() for item in report["missing"])),
        "shards": Rows(["shard", "clips"], ([shard["shard_id"], shard["found"]] for shard in report["shards"])),
    }


def show_mixture(report: dict[str, Any]) -> Shown:
    names = ["source", "asked", "achieved", "written", "unread"]
    shares = Rows(names, ([source[name] for name in names] for source in report["sources"]))
    return {name: report.get(name) for name in ("id", "written", "seed", "stopped")} | {
        "shares": shares,
        "notes": " ".join(report.get("notes", ())) or "none",
    }


COMPLETE = Check("subset_is_complete", "Warns of ids that the subset asks for and lacks.")


def subset_finding(report: dict[str, Any]) -> Finding:
    examples = ([item["id"], item["detail"] or item["reason"]] for item in report["missing"])
    meaning = f"of {report['expected']} ids are missing ({count_reasons(report)})"
    return warning(COMPLETE, report["expected"] - report["found"], meaning, examples)


class _RemoteTars(Record):
    definition: str
    found: str
    time: float


class _BuiltFrom(Record):
    digest: str
    tables: dict[str, str] = Field(default_factory=dict)
    goal: str | None = None
    inputs: dict[str, str] = Field(default_factory=dict)


class BuildAttempt(Record):
    """Written before a build and removed after it, so that a kill counts as a failure too."""

    digest: str
    error: str | None = None


@dataclass
class Definition:
    project: Project
    kind: str
    path: Path

    def __post_init__(self) -> None:
        self.name = self.path.stem
        self.store = Folder(self.path.parent / self.name, self.kind.removesuffix("s"))

    @cached_property
    def digest(self) -> str:
        """Of the file, and of the lists that a request in it names."""
        named = (self._arguments.listed, *self._arguments.exclude) if self._arguments else ()
        lists = (path for path in named if isinstance(path, Path) and path != self.path and path.is_file())
        return digest_value(list(map(digest_file, (self.path, *lists))))

    @cached_property
    def _arguments(self) -> Arguments | None:
        """None for a mixture, and for a file with a mistake, which its run will report."""
        with suppress(UsageError):
            return Arguments.of(self.path) if self.kind == SUBSETS else None
        return None

    @property
    def reads_catalog(self) -> bool:
        return self.kind == MIXTURES or bool(self._arguments and self._arguments.where and not self._arguments.find)

    @property
    def edited(self) -> bool:
        """Whether the folder was built from another content of the file."""
        return bool(self._built and self._built.digest != self.digest)

    @property
    def tables_changed(self) -> bool:
        """Whether the folder was chosen by another version of one of the user's tables."""
        then = self._built.tables if self._built else {}
        return any(self.tables.get(name, edition) != edition for name, edition in then.items())

    @property
    def why_stale(self) -> str | None:
        then = self._built.inputs if self._built else {}
        changed = [name for name, now in self._inputs.items() if then.get(name, now) != now]
        if self.edited or self.tables_changed or changed:
            what = self.path.name if self.edited else "a table that it reads" if self.tables_changed else changed[0]
            return f"{what} changed, and the folder still holds its old clips"
        own = self.project.tables.own
        notes = (self.project.tables.outdated_rows(own[name]) for name in self.tables if name in own)
        return next((f"it reads outdated values. {note.rstrip('.')}" for note in notes if note), None)

    @property
    def _inputs(self) -> dict[str, str]:
        """Besides the file and the user's tables."""
        catalog = self.project.home.receipt(CATALOG, CATALOG) if self.reads_catalog else None
        inputs = {name.upper(): digest_value(value) for name, value in sorted(self.project.settings.shaping.items())}
        return inputs | ({"the catalog": catalog.version} if catalog else {})

    @property
    def was_cut_short(self) -> bool:
        """Whether the build for its present goal was terminated, or never began."""
        return not self.attempt.error if self.attempt else not (self._built and self._built.goal == self.goal)

    @property
    def _built(self) -> _BuiltFrom | None:
        return _BuiltFrom.load_if_sound(self.store.bookkeeping / _BUILT_FROM)

    @property
    def whole(self) -> bool:
        return not (self.edited or self.attempt or read_folder(self.store).problem)

    @property
    def is_built(self) -> bool:
        """From all that it draws on as that is now."""
        return bool(self._built and self._built.goal == self.goal and self.whole)

    @property
    def attempt(self) -> BuildAttempt | None:
        """The last build of this content of the file, unless it succeeded."""
        attempt = BuildAttempt.load_if_sound(self.project.home.receipt_path(RELEASE, self._attempt_name))
        return attempt if attempt and attempt.digest == self.digest else None

    @property
    def is_being_built(self) -> bool:
        return self.project.home.is_locked(self._attempt_name)

    @property
    def _attempt_name(self) -> str:
        return f"build.{digest_value([self.kind, self.name])}"

    @cached_property
    def damage(self) -> list[str]:
        """A mark for each of the folder's receipts that is damaged, or whose files are."""
        return [str(receipt and receipt.time) for receipt in filter(self.store.why_unsound, self.store.all_receipts())]

    @cached_property
    def goal(self) -> str:
        """Changes with the file, what it draws on, the settings and any damage."""
        project, catalog = self.project, self.project.home.receipt(CATALOG, CATALOG)
        shared = [
            catalog and catalog.version,
            project.pinned and project.pinned.revision,
            project.settings.shaping,
            stamp(project.settings.split),
            [part.CODE_VERSION, mixture_writer.CODE_VERSION, *(step.code_version for step in STEPS.values())],
        ]
        outside = self._source_tars() if self.kind == MIXTURES else self._replaced_trajectory()
        return digest_value([self.digest, shared, self.damage, outside, *self.tables.items()])

    @cached_property
    def tables(self) -> dict[str, str]:
        """The versions of the tables that its conditions read."""
        try:
            if self.kind == MIXTURES:
                return versions_read(self.project.tables, read_spec(self.path).sql)
            return versions_read(self.project.tables, self._arguments.sql) if self._arguments else {}
        except UsageError:  # The run will report it.
            return {}

    def missing_input(self) -> str | None:
        """What a build would lack now that running shards may bring."""
        try:
            if self.kind == SUBSETS:
                return None if (request := self._request()).entries else request.why_empty
            self._find_tars(remote=False, with_catalog=True)
        except UsageError:
            return None  # Its run will say what is wrong with the file.
        except PointWorldError as error:
            return str(error)
        return None

    def build(self) -> None:
        home, name, folder = self.project.home, self._attempt_name, self.store.root
        with home.lock(name):
            home.save_record(RELEASE, name, BuildAttempt(digest=self.digest))
            try:
                built = _BuiltFrom(digest=self.digest, tables=self.tables, goal=self.goal, inputs=self._inputs)
                if self.kind == MIXTURES:
                    MixtureWriter(self.project, Mixture(self.project, self.path)).write(folder, defined=True)
                else:
                    HomeSubset(self.project, self._request()).write(folder, defined=True)
            except Exception as error:
                with suppress(OSError):  # The disk may be full; the first error is the one to tell.
                    home.save_record(RELEASE, name, BuildAttempt(digest=self.digest, error=explain(error)))
                raise
            built.save(self.store.bookkeeping / _BUILT_FROM)
            Path(home.receipt_path(RELEASE, name)).unlink()

    def _request(self) -> Request:
        return make_request(self.project, Arguments.of(self.path))

    def _source_tars(self) -> object:
        try:
            return [self._find_tars(remote=False), self._remote_tars()]
        except PointWorldError as error:  # The run will report it.
            return str(error)

    def _remote_tars(self) -> str | None:
        """Looking costs a request for each tar, and a sensor ticks every few seconds."""
        if not any(scheme_of(name) for source in read_spec(self.path).sources for name in source.shards or ()):
            return None
        path = Path(self.project.home.receipt_path(RELEASE, f"remote-tars.{digest_value(self.name)}"))
        seen = _RemoteTars.load_if_sound(path)
        if not seen or seen.definition != self.digest or abs(time.time() - seen.time) > _REMOTE_SECONDS:
            try:
                found = digest_value(self._find_tars(remote=True))
            except PointWorldError as error:
                found = str(error)
            seen = _RemoteTars(definition=self.digest, found=found, time=time.time())
            seen.save(path)
        return seen.found

    def _find_tars(self, remote: bool, with_catalog: bool = False) -> list[object]:
        """What tells whether the mixture's local tars, or its remote ones, have changed."""
        streams = []
        for source in read_spec(self.path).sources:
            names = [name for name in source.shards or () if bool(scheme_of(name)) == remote]
            if names or (source.where and with_catalog):
                chosen = source.model_copy(update={"shards": names})
                streams += find_streams(self.project, chosen, self.path.parent).streams
        return [stamp(stream.tar) if isinstance(stream, TarStream) else stream.identity() for stream in streams]

    def _replaced_trajectory(self) -> object:
        receipts = filter(None, self.store.parts().values())
        seen = {name: then for r in receipts for name, then in r.facts_as(SubsetFacts).trajectories.items()}
        replaced = self.project.trajectories.first_replaced(seen)
        return replaced and self.project.trajectories.identify(replaced)


def survey_definitions(project: Project, kind: str) -> tuple[list[Definition], list[str]]:
    """The definitions, and a sentence for each other file that says why it is none."""
    files = sorted(
        path for path in project.home.root.glob(f"{kind}/*") if not (os.path.isdir(path) or is_litter(path.name))
    )
    causes = {path: _why_no_definition(kind, path) for path in files}
    names = Counter(path.stem for path, cause in causes.items() if not cause)
    for path in (path for path, cause in causes.items() if not cause and names[path.stem] > 1):
        causes[path] = f"another file is also named {path.stem}; keep one"
    passed_over = [for_terminal(f"{kind}/{path.name} is not built: {why}.") for path, why in causes.items() if why]
    return [Definition(project, kind, path) for path, cause in causes.items() if not cause], passed_over


def was_defined(store: Store) -> bool:
    return (store.bookkeeping / _BUILT_FROM).exists()


def _why_no_definition(kind: str, path: Path) -> str | None:
    if _TEMPORARY.fullmatch(path.name):
        return "its name is that of a hidden or temporary file"
    if encodable(path.name) != path.name:
        return "its name is not UTF-8; rename it"
    if not os.path.isfile(path):
        return "it is a link to nothing, or no plain file"
    if path.suffix.lower() in _SUFFIXES[kind]:
        return None if os.access(path, os.R_OK) else "this user may not read it"
    if kind == SUBSETS and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        return "it is a spreadsheet; save it as CSV"
    return f"its name must end in one of {' '.join(_SUFFIXES[kind])}"
