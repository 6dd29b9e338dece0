"""A home together with its release, split and sources, each loaded when first needed."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.stored import GATE
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import (
    MANIFEST_PATH,
    MOST_MANIFEST_BYTES,
    Manifest,
    Release,
    ShardEntry,
    load_release,
    parse_manifest,
)
from pointworld_assets.droid.restoring import open_source
from pointworld_assets.droid.trajectories import Trajectories
from pointworld_assets.tables.splits import Split, load_split, split_on_disk
from pointworld_assets.tables.table_sets import HomeTables
from pointworld_assets.transfer.sources import Source, abilities_of
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.home import Home, Inputs, Receipt
from pointworld_assets.workspace.records import Model
from pointworld_assets.workspace.text import Listener, read_user_file


class Graph(dict[str, Any]):
    """The steps of a shard by name, in order, and the assets that they make up. `step.py` says what a step is."""

    def __init__(self, steps: Iterable[Any]) -> None:
        super().__init__((step.name, step) for step in steps)
        self.behind_gate: set[str] = set()
        """The steps that read the gate's result, directly or through others."""
        for step in self.values():
            if any(name == GATE or name in self.behind_gate for name in step.reads):
                self.behind_gate.add(step.name)

    @property
    def assets(self) -> list[str]:
        return [name for name, step in self.items() if step.asset]

    def asset_of(self, name: str) -> str:
        return next(later for later in dropwhile(name.__ne__, self) if self[later].asset)

    def steps_of(self, asset: str) -> list[Any]:
        return [s for n, s in self.items() if n == asset or (not s.is_measurement and self.asset_of(n) == asset)]

    def parents(self, asset: str) -> list[str]:
        steps = self.steps_of(asset)
        read = {self.asset_of(name) for step in steps for name in step.reads} - {asset}
        return sorted(read) or [step.asset.after for step in steps if step.asset and step.asset.after]


class Outcome(NamedTuple):
    receipt: Receipt
    reused: bool


class Project:
    """A view for one command, run or tick. Make a new one to see later changes to the release or the settings."""

    def __init__(
        self,
        home: Home,
        steps: Graph,
        state_of: Callable[["Project", str], str],
        listener: Listener | None = None,
        run_id: str | None = None,
    ) -> None:
        """`state_of` gives a shard's state, for the table `inventory`."""
        self.home = home
        self.steps = steps
        self.state_of = state_of
        self.settings = home.settings
        self.listener = listener or Listener()
        self.trajectories = Trajectories(home, self._say)
        self.run_id = run_id
        self.keeps_labels = False
        """Whether the catalog's clips stay in the splits that they have, whatever SPLIT is now."""
        self.exports = True
        """False in a run that leaves out the export. Whoever keeps the flows files then needs no tars."""
        self._instruction_notes: list[str] = []

    @cached_property
    def source(self) -> Source:
        return open_source(self.settings.source, self.settings, self._say)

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

    @property
    def entries(self) -> dict[str, ShardEntry]:
        """The manifest's, by shard. A home with no release has none."""
        return self.manifest.entries if self.pinned else {}

    @property
    def shard_ids(self) -> dict[str, str]:
        """By episode."""
        return self.manifest.shard_by_episode if self.pinned else {}

    @cached_property
    def split_on_disk(self) -> Split | None:
        return split_on_disk(self.home)

    @cached_property
    def tables(self) -> HomeTables:
        return HomeTables(self.home, partial(self.state_of, self))

    def fetch_split(self) -> Split:
        self.split_on_disk = self.split_on_disk or load_split(self.home)
        return self.split_on_disk

    def pinned_origin(self) -> tuple[Source, str]:
        """The source and the pinned revision, provided that this is one of its own."""
        if self.source.identity != self.release.source:
            raise PointWorldError("SOURCE changed since the release was pinned. Materialize `release` first.")
        return self.source, self.release.revision

    def renewed(self) -> "Project":
        """The same release and split, with the tables as they are now."""
        other = Project(self.home, self.steps, self.state_of, self.listener)
        other.pinned, other.split_on_disk = self.pinned, self.split_on_disk
        return other

    def for_dataset(self, **settings: object) -> "Project":
        """The same home under these settings, for work that must leave the catalog's splits as they are."""
        home = Home(self.settings.model_copy(update=settings))
        other = Project(home, self.steps, self.state_of, self.listener, self.run_id)
        other.keeps_labels = True
        if self.pinned:
            other.pinned = self.pinned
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
        self.trajectories = Trajectories(self.home, self._say)

    def shards_of(self, clip_ids: Iterable[str]) -> list[str]:
        """In order. A clip of no episode of the release has none."""
        return sorted({self.shard_ids[uuid] for uuid in map(episode_of, clip_ids) if uuid in self.shard_ids})

    def by_shard(self, clip_ids: Iterable[str]) -> dict[str | None, list[str]]:
        """In their own order. Those of no episode of the release are under None."""
        grouped: dict[str | None, list[str]] = {}
        shard_ids = self.shard_ids
        for clip_id in clip_ids:
            grouped.setdefault(shard_ids.get(episode_of(clip_id)), []).append(clip_id)
        return grouped

    def licences(self) -> dict[str, bytes]:
        names = (name for name in self.release.receipt.outputs if name.startswith("release/LICENSE"))
        return {Path(name).name: (self.home.root / name).read_bytes() for name in names}

    def fetch_instructions(self) -> list[str]:
        """For a training folder. Returns notes. Whoever reads a copy of the release may be offline, so must ask."""
        asked = self.settings.was_given("annotations") or not self.settings.was_given("source")
        try:
            if asked and not self._instruction_notes:
                self.tables.prepare(["instructions"])
        except PointWorldError as error:
            self._instruction_notes = [f"The clips are written without instructions. {error}"]
        return self._instruction_notes

    def _say(self, message: str) -> None:
        """A worker changes the listener after the connections were made."""
        self.listener.say(message)

    def progress(self, label: str) -> Callable[[int, int], None]:
        return partial(self.listener.progress, label)

    def publish(
        self, scope: str, step: str, staging: Staging, inputs: Inputs, facts: Model | None = None, **options: Any
    ) -> Receipt:
        return self.home.publish(scope, step, staging, inputs, facts, run_id=self.run_id, **options)
