"""A home together with its release, split and sources, each loaded when first needed."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.droid.manifest import MANIFEST_PATH, MOST_MANIFEST_BYTES, Manifest, parse_manifest
from pointworld_assets.droid.pinned import Release, load_release
from pointworld_assets.droid.source import open_source
from pointworld_assets.droid.trajectories import Trajectories
from pointworld_assets.engine.graph import Graph
from pointworld_assets.outputs.description import CLIPS_FILE, Provenance
from pointworld_assets.tables.reading import HomeTables
from pointworld_assets.tables.splits import Split, load_split, split_on_disk
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.progress import Listener
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.settings import SHAPING_SETTINGS
from pointworld_assets.workspace.store import Inputs, Receipt
from pointworld_assets.workspace.text import read_user_file


class Outcome(NamedTuple):
    receipt: Receipt
    reused: bool


class Project:
    """A view for one command, run or tick. Make a new one to see later changes to the release or the settings."""

    def __init__(self, home: Home, steps: Graph, listener: Listener | None = None, run_id: str | None = None) -> None:
        self.home = home
        self.steps = steps
        self.gate = next(step for step in steps.values() if step.is_gate)
        self.download = next(step for step in steps.values() if step.downloads)
        self.settings = home.settings
        self.trajectories = Trajectories(home)
        self.listener = listener or Listener()
        self.run_id = run_id

    @cached_property
    def source(self) -> Source:
        return open_source(self.settings.source, self.settings, self.listener.say)

    @cached_property
    def pinned(self) -> Release | None:
        return load_release(self.home)

    @property
    def release(self) -> Release:
        if not self.pinned:
            raise PointWorldError(
                f"{self.home.root} has no release yet. Run `pointworld-assets plan` or `run`, or materialize `release`."
            )
        return self.pinned

    @cached_property
    def manifest(self) -> Manifest:
        return self.release.manifest

    @cached_property
    def split_on_disk(self) -> Split | None:
        return split_on_disk(self.home)

    @cached_property
    def tables(self) -> HomeTables:
        from pointworld_assets.engine.status import shard_state

        return HomeTables(self.home, partial(shard_state, self))

    def fetch_split(self) -> Split:
        self.split_on_disk = self.split_on_disk or load_split(self.home)
        return self.split_on_disk

    def pinned_origin(self) -> tuple[Source, str]:
        """The source and the pinned revision, provided that this is one of its own."""
        if self.source.identity != self.release.source:
            raise PointWorldError("SOURCE changed since the release was pinned. Materialize `release` first.")
        return self.source, self.release.revision

    def beside(self, home: Home) -> "Project":
        """The same release and split, with another home."""
        other = Project(home, self.steps, self.listener)
        other.pinned, other.split_on_disk = self.pinned, self.split_on_disk
        return other

    def look_ahead(self) -> bool:
        """Judge shards by a folder source's present manifest, pinned or not. False if no manifest is at hand."""
        if path := self.manifest_changed():
            self.manifest = parse_manifest(read_user_file(path, MOST_MANIFEST_BYTES), path)
        return bool(path or self.pinned)

    def manifest_changed(self) -> Path | None:
        """A folder source's manifest, if it is not the pinned one."""
        path = Path(self.settings.source, MANIFEST_PATH)
        is_new = (
            abilities_of(self.settings.source).on_disk
            and path.is_file()
            and not (self.pinned and self.pinned.has_manifest(path))
        )
        return path if is_new else None

    def forget_release(self) -> None:
        for name in ("pinned", "manifest", "tables"):
            vars(self).pop(name, None)

    def disconnect(self) -> None:
        """Before a fork, since a connection cannot be shared."""
        vars(self).pop("source", None)
        self.trajectories = Trajectories(self.home)

    def provenance(self, revisions: Iterable[str] = ()) -> Provenance:
        """For an output folder whose shards came from these revisions."""
        settings = self.settings.model_dump(mode="json", include=SHAPING_SETTINGS)
        return Provenance(", ".join(sorted(set(revisions))) or self.release.revision, settings, self.manifest.synthetic)

    def licences(self) -> dict[str, bytes]:
        names = (name for name in self.release.receipt.outputs if name.startswith("release/LICENSE"))
        return {Path(name).name: (self.home.root / name).read_bytes() for name in names}

    def fetch_instructions(self) -> list[str]:
        """For an output folder. Returns notes. Whoever reads a copy of the release may be offline, so must ask."""
        try:
            if self.settings.was_given("annotations") or not self.settings.was_given("source"):
                self.tables.prepare(["instructions"])
        except PointWorldError as error:
            return [f"{CLIPS_FILE} has no instructions. {error}"]
        return []

    def progress(self, label: str) -> Callable[[int, int], None]:
        return partial(self.listener.progress, label)

    def publish(
        self, scope: str, step: str, staging: Staging, inputs: Inputs, facts: Model | None = None, **options: Any
    ) -> Receipt:
        return self.home.publish(scope, step, staging, inputs, facts, run_id=self.run_id, **options)
