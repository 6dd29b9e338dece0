"""The subsets and mixtures that a file in the home defines, such as `subsets/NAME.csv`."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from pointworld_assets.clips.folder import DEFINITION, MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.reading import Reading
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.matching import make_request
from pointworld_assets.datasets.recipe import Recipe, is_recipe_file
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.datasets.versions import Versions
from pointworld_assets.datasets.writer import Writer
from pointworld_assets.datasets.written import failure_in, read_folder
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.failures import Attempt
from pointworld_assets.engine.history import report_of
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.mixture_writer import MixtureWriter
from pointworld_assets.mixtures.sources import find_streams
from pointworld_assets.mixtures.spec import MixSpec, read_spec
from pointworld_assets.mixtures.streams import TarStream
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.tables.sql import versions_read
from pointworld_assets.upgrade import reading_of
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.files import digest_file, digest_value, is_litter, stamp
from pointworld_assets.workspace.home import Inputs, Receipt, Store
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.text import encodable, for_terminal, read_user_file
from pointworld_assets.workspace.yaml_files import MOST_RECIPE_BYTES

DRAFT_PREFIX = ".draft-"
"""Of a recipe from the launchpad, while it is tried."""
_YAML = (".yaml", ".yml")
_SUFFIXES = {SUBSETS: (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".sql", *_YAML), MIXTURES: _YAML}
_TEMPORARY = re.compile(r"[.#].*|~\$.*|.*~", re.DOTALL)
_FILE = "its file"
_LONGEST_NAME = 200
_REMOTE_SECONDS = 900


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
        return digest_value(list(map(digest_file, (self.path, *self._named_files))))

    def names(self, other: Path) -> bool:
        """Whether it is a recipe that reads the other file. One with a mistake does if it has that file's name."""
        if self.kind != SUBSETS or not is_recipe_file(self.path) or is_recipe_file(other):
            return False
        if self._recipe:
            return any(map(other.samefile, self._named_files))
        with suppress(UsageError):
            whole_name = rb"(?<![\w.-])%s(?![\w.-])" % re.escape(os.fsencode(other.name))
            return bool(re.search(whole_name, read_user_file(self.path, MOST_RECIPE_BYTES)))
        return False

    @cached_property
    def _named_files(self) -> list[Path]:
        if not (recipe := self._recipe):
            return []
        named = [recipe.listed, *recipe.exclude, Path(recipe.split) if isinstance(recipe.split, str) else None]
        return [path for path in named if isinstance(path, Path) and path != self.path and path.is_file()]

    @cached_property
    def _recipe(self) -> Recipe | None:
        """None for a mixture, and for a file with a mistake, which its run will report."""
        with suppress(UsageError):
            return Recipe.of(self.path) if self.kind == SUBSETS else None
        return None

    @cached_property
    def _spec(self) -> MixSpec | None:
        """Likewise, for a mixture."""
        with suppress(UsageError):
            return read_spec(self.path) if self.kind == MIXTURES else None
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
    def reading(self) -> Reading:
        return reading_of(self.store, report_of(self.store))

    @property
    def why_changed(self) -> str | None:
        """The file or the settings. For `status` and the UI, which do not look at a mixture's tars."""
        if (receipt := self.receipt) and (changed := self.store.why_outdated(receipt, receipt.inputs | self._inputs)):
            return changed.replace(_FILE, self.path.name, 1)
        return None

    def why_values_outdated(self, versions: Versions) -> str | None:
        """A build would refuse, until the shards that this names are run."""
        with suppress(UsageError):  # The run will report it.
            if self._recipe:
                return versions.why_outdated_for(self._recipe.replay or self._recipe)
            if self._spec and not self._spec.expected:
                return versions.why_outdated_for_any(self._spec.conditions)
        return None

    @cached_property
    def inputs(self) -> Inputs:
        """What the folder is made from, besides the tables and shards that its `reading` has."""
        return self._inputs | ({"its tars": digest_value(self._source_tars())} if self.kind == MIXTURES else {})

    @property
    def _inputs(self) -> Inputs:
        project = self.project
        return {
            _FILE: self.digest,
            **{name.upper(): digest_value(value) for name, value in project.settings.shaping.items()},
            "the split's file": list(stamp(project.settings.split) or ()),
            "the release": project.pinned and project.pinned.revision,
            **self._shard_inputs,
        }

    @property
    def _shard_inputs(self) -> Inputs:
        """Whether the verdicts on a subset's shards are stale. A build may renew them."""
        shards = (Shard(self.project, name) for name in self.store.parts() if name in self.project.entries)
        judged = [shard for shard in shards if GATE in shard.receipts]
        return {"what its shards are judged by": digest_value(list(filter(None, (s.own_reason(GATE) for s in judged))))}

    @property
    def was_cut_short(self) -> bool:
        """Whether the build for its present inputs was terminated, or never began."""
        return not self.attempt.error if self.attempt else self._is_outdated

    @property
    def whole(self) -> bool:
        return not (self.edited or self.attempt or read_folder(self.store).problem)

    @property
    def is_built(self) -> bool:
        """From all that it draws on as that is now."""
        return not self._is_outdated and self.whole

    @cached_property
    def _is_outdated(self) -> bool:
        outdated = self.store.why_outdated(self.receipt, self.inputs)
        return bool(outdated or Versions(self.project).why_changed(self.reading))

    @property
    def launch_key(self) -> str:
        """It differs whenever another build could end otherwise. The catalog stands for all shards' verdicts."""
        catalog = self.project.home.receipt(CATALOG, CATALOG)
        sql = next((parsed.sql for parsed in (self._recipe, self._spec) if parsed), "")
        return digest_value(
            [self.inputs, catalog and catalog.version, versions_read(self.project.tables, sql), self.damage]
        )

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

    def writer(self) -> Writer:
        if self.kind == MIXTURES:
            return MixtureWriter(Mixture(self.project, self.path))
        return Subset(self.project, self._own_recipe())

    def build(self) -> None:
        home, name, folder = self.project.home, self._attempt_name, self.store.root
        with home.lock(name):
            attempt = Attempt(
                goal=self.digest, count=self.attempt.count + 1 if self.attempt else 1, time=datetime.now(UTC)
            )
            home.save_record(RELEASE, name, attempt)
            try:
                inputs = self.inputs
                if failure := failure_in(self.writer().write(folder, defined=True)):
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
    causes = {path: _why_no_definition(kind, path) for path in files if not path.name.startswith(DRAFT_PREFIX)}
    found = {path: Definition(project, kind, path) for path, cause in causes.items() if not cause}
    for path, file in found.items():
        # A list that a recipe or a setting reads is no subset, unless it has been built as one, such as a test set.
        readers = [other for other in found.values() if other.names(path)]
        is_built = was_defined(file.store) and all(reader.name != file.name for reader in readers)
        if (readers or str(path) == project.settings.split) and not is_built:
            del causes[path]
    names = Counter(path.stem for path, cause in causes.items() if not cause)
    for path in (path for path, cause in causes.items() if not cause and names[path.stem] > 1):
        causes[path] = f"another file is also named {path.stem}; keep one"
    passed_over = [for_terminal(f"{kind}/{path.name} is not built: {why}.") for path, why in causes.items() if why]
    return [found[path] for path, cause in causes.items() if not cause], passed_over


def was_defined(store: Store) -> bool:
    return DEFINITION in store.steps(DEFINITION)


def why_no_name(name: str) -> str | None:
    """For a definition that is yet to be saved."""
    if not name or name != name.strip() or "/" in name or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        return f"give 1 to {_LONGEST_NAME} bytes of plain text, with no / and no space at either end"
    return "it is that of a hidden or temporary file" if _TEMPORARY.fullmatch(name) else None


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
