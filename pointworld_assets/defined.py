"""What the folders of subsets and mixtures hold now, and those that a file defines, such as `subsets/NAME.csv`."""

import json
import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.folder import DEFINITION, MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.choice import FAILED
from pointworld_assets.datasets.matching import make_request
from pointworld_assets.datasets.recipe import Recipe
from pointworld_assets.datasets.report import count_reasons
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.failures import Attempt
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Check, Finding, Rows, Shown, warning
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.mixture_writer import MixtureWriter
from pointworld_assets.mixtures.sources import find_streams
from pointworld_assets.mixtures.spec import read_spec
from pointworld_assets.mixtures.streams import TarStream
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.training.index import TRAINER_SPLITS
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.files import digest_bytes, digest_file, digest_value, is_litter, stamp
from pointworld_assets.workspace.home import Inputs, Receipt, Store
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import encodable, for_terminal, format_bytes

_YAML = (".yaml", ".yml")
_SUFFIXES = {SUBSETS: (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".sql", *_YAML), MIXTURES: _YAML}
_TEMPORARY = re.compile(r"[.#].*|~\$.*|.*~", re.DOTALL)
_FILE, _VERDICTS = "its file", "the verdict on its shards"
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
    problem = _failure_in(report)
    if not problem and report.get("found") == 0:
        problem = f"none of its {report['expected']} ids was found ({count_reasons(report)})"
    return FolderState(problem, report, digest_bytes(content))


def _failure_in(report: dict[str, Any]) -> str | None:
    return next((item["detail"] for item in report.get("missing", ()) if item["reason"] == FAILED), None)


def show_subset(report: dict[str, Any]) -> Shown:
    revisions = {shard.get("revision") or report["revision"] for shard in report["shards"] if shard["found"]}
    labs = report.get("labs", {})
    splits = next(iter(labs.values()), TRAINER_SPLITS)
    return {
        "id": report.get("id"),
        "revision": ", ".join(sorted(revisions)),
        "expected": report["expected"],
        "found": report["found"],
        "size": format_bytes(report["bytes"]),
        "labs": Rows(["lab", *splits], ([lab, *counts.values()] for lab, counts in labs.items())),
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
        named = (self._recipe.listed, *self._recipe.exclude) if self._recipe else ()
        lists = (path for path in named if isinstance(path, Path) and path != self.path and path.is_file())
        return digest_value(list(map(digest_file, (self.path, *lists))))

    @cached_property
    def _recipe(self) -> Recipe | None:
        """None for a mixture, and for a file with a mistake, which its run will report."""
        with suppress(UsageError):
            return Recipe.of(self.path) if self.kind == SUBSETS else None
        return None

    @property
    def reads_catalog(self) -> bool:
        return self.kind == MIXTURES or bool(self._recipe and self._recipe.searches_catalog and not self._recipe.replay)

    @property
    def receipt(self) -> Receipt | None:
        """What the folder was last built from."""
        return self.store.receipt(DEFINITION, DEFINITION)

    @property
    def edited(self) -> bool:
        """Whether the folder was built from another content of the file."""
        return bool(self.receipt and self.receipt.inputs[_FILE] != self.digest)

    @property
    def tables_changed(self) -> bool:
        """Whether the folder was chosen by another version of one of the user's tables."""
        then = self.receipt.inputs if self.receipt else {}
        return any(then.get(name, edition) != edition for name, edition in self._table_inputs.items())

    @property
    def why_stale(self) -> str | None:
        """For `status` and the UI, which do not look at a mixture's tars."""
        if (receipt := self.receipt) and (changed := self.store.why_outdated(receipt, receipt.inputs | self._inputs)):
            return f"{changed}, and the folder still holds its old clips".replace(_FILE, self.path.name, 1)
        own = self.project.tables.own
        notes = (self.project.tables.outdated_rows(own[name]) for name in self.tables if name in own)
        return next((f"it reads outdated values. {note.rstrip('.')}" for note in notes if note), None)

    @cached_property
    def inputs(self) -> Inputs:
        """All that the folder is made from."""
        return self._inputs | ({"its tars": digest_value(self._source_tars())} if self.kind == MIXTURES else {})

    @property
    def _inputs(self) -> Inputs:
        project = self.project
        catalog = project.home.receipt(CATALOG, CATALOG) if self.reads_catalog else None
        return {
            _FILE: self.digest,
            **{name.upper(): digest_value(value) for name, value in project.settings.shaping.items()},
            "the split's file": list(stamp(project.settings.split) or ()),
            "the release": project.pinned and project.pinned.revision,
            **({"the catalog": catalog.version} if catalog else {}),
            **self._table_inputs,
            **self._shard_inputs,
        }

    @property
    def _table_inputs(self) -> Inputs:
        return {f"the table {name}": edition for name, edition in self.tables.items()}

    @property
    def _shard_inputs(self) -> Inputs:
        """The verdicts on a subset's shards, and whether they are stale. A build may renew them."""
        shards = (Shard(self.project, name) for name in self.store.parts() if name in self.project.entries)
        judged = [shard for shard in shards if GATE in shard.receipts]
        return {
            _VERDICTS: digest_value([shard.receipts[GATE].version for shard in judged]),
            "what its shards are judged by": digest_value(list(filter(None, (s.own_reason(GATE) for s in judged)))),
        }

    @property
    def was_cut_short(self) -> bool:
        """Whether the build for its present inputs was terminated, or never began."""
        return not self.attempt.error if self.attempt else bool(self.store.why_outdated(self.receipt, self.inputs))

    @property
    def whole(self) -> bool:
        return not (self.edited or self.attempt or read_folder(self.store).problem)

    @property
    def is_built(self) -> bool:
        """From all that it draws on as that is now."""
        return not self.store.why_outdated(self.receipt, self.inputs) and self.whole

    @property
    def launch_key(self) -> str:
        """It differs whenever another build could end otherwise. The catalog stands for all shards' verdicts."""
        catalog = self.project.home.receipt(CATALOG, CATALOG)
        return digest_value([self.inputs | {_VERDICTS: catalog and catalog.version}, self.damage])

    @property
    def attempt(self) -> Attempt | None:
        """The last build of this content of the file, unless it succeeded."""
        attempt = Attempt.load_if_sound(self.project.home.receipt_path(RELEASE, self._attempt_name))
        return attempt if attempt and attempt.goal == self.digest else None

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
    def tables(self) -> dict[str, str]:
        """The versions of the tables that its conditions read."""
        try:
            if self.kind == MIXTURES:
                return versions_read(self.project.tables, read_spec(self.path).sql)
            return versions_read(self.project.tables, self._recipe.sql) if self._recipe else {}
        except UsageError:  # The run will report it.
            return {}

    def missing_input(self) -> str | None:
        """What a build would lack now that running shards may bring."""
        try:
            if self.kind == SUBSETS:
                request, _ = make_request(self.project, self._own_recipe())
                return None if request.entries else request.why_empty
            self._find_tars(remote=False, with_catalog=True)
        except UsageError:
            return None  # Its run will say what is wrong with the file.
        except PointWorldError as error:
            return str(error)
        return None

    def build(self) -> None:
        home, name, folder = self.project.home, self._attempt_name, self.store.root
        with home.lock(name):
            attempt = Attempt(
                goal=self.digest, count=self.attempt.count + 1 if self.attempt else 1, time=datetime.now(UTC)
            )
            home.save_record(RELEASE, name, attempt)
            try:
                inputs = self.inputs
                if self.kind == MIXTURES:
                    report = MixtureWriter(Mixture(self.project, self.path)).write(folder, defined=True)
                else:
                    report = Subset(self.project, self._own_recipe()).write(folder, defined=True)
                if failure := _failure_in(report):
                    raise PointWorldError(failure)
            except Exception as error:
                with suppress(OSError):  # The disk may be full; the first error is the one to tell.
                    home.save_record(RELEASE, name, attempt.model_copy(update={"error": explain(error)}))
                raise
            with self.store.staging(DEFINITION) as staging:
                self.store.publish(DEFINITION, DEFINITION, staging, inputs | self._shard_inputs)
            Path(home.receipt_path(RELEASE, name)).unlink()

    def _own_recipe(self) -> Recipe:
        recipe = Recipe.of(self.path)
        if recipe.source and not recipe.replay:
            raise UsageError(f"{self.path} has `from`, which only the command `subset` takes.")
        return recipe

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
        streams, spec = [], read_spec(self.path)
        for source in spec.sources:
            names = [name for name in source.shards or () if bool(scheme_of(name)) == remote]
            if names or (source.where and with_catalog):
                chosen = source.model_copy(update={"shards": names})
                streams += find_streams(self.project, spec, chosen).streams
        return [stamp(stream.tar) if isinstance(stream, TarStream) else stream.identity() for stream in streams]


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
    return DEFINITION in store.steps(DEFINITION)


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
