"""The public way to read a home, a snapshot or a subset, and to fill a home."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointworld_assets import running
from pointworld_assets.clips.folder import Layout
from pointworld_assets.clips.snapshot_store import list_versions, open_snapshot
from pointworld_assets.datasets.fetched import fetch_episode
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.datasets.recipe import Listed, Recipe
from pointworld_assets.datasets.report import describe_missing
from pointworld_assets.droid.calibration import Calibration, read_calibration
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import episode_in, parse_clip_id
from pointworld_assets.engine.access import open_episode
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Names, Selection
from pointworld_assets.engine.status import describe_notes, describe_refused
from pointworld_assets.holdings import DATASET_KEYS, list_datasets
from pointworld_assets.lineage import trace
from pointworld_assets.making import is_mixture_recipe, last_lines, subset_writer, why_not_as_recipe
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.mixtures.mixture_writer import MixtureWriter
from pointworld_assets.snapshots.contents import open_stored_episode, stored_calibration
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps import open_project
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables.schemas import INVENTORY
from pointworld_assets.tables.sql import declared_tables, query_frame, why_empty
from pointworld_assets.tables.sql_text import names_in
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.upgrade import open_home
from pointworld_assets.user_tables.added import add_table
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.text import ProgressLine

if TYPE_CHECKING:
    import pandas as pd


class Dataset:
    """What a home holds now or held at a snapshot, or what a subset, a mixture or a checkout holds.

    `home` defaults to `POINTWORLD_HOME`, and is made by the first fetch. `at` is a snapshot's name, or a date or time.
    Any setting can be given by its name in lower case.
    """

    def __init__(self, home: Path | str | None = None, *, at: str | None = None, **settings: object) -> None:
        self._home = open_home(home, **settings)
        self._progress = ProgressLine()
        self._project = self._open()
        self._snapshot = None if at is None else open_snapshot(self._home, at)
        self._folder = FolderReader(self._home.root, self._own_home()) if FolderReader.is_at(self._home.root) else None

    def episodes(self) -> list[str]:
        """The uuids of the episodes in the catalog."""
        self._require_home()
        return sorted(row["episode_uuid"] for row in self._tables.all_rows("episodes"))

    def episode(self, uuid: str) -> Episode:
        """Open an episode of a shard that passed the gate. The clips that the gate withholds are left out."""
        shard_id = self.shard_of(uuid := self._tables.spelled(uuid))
        if self._folder:
            return self._folder.episode(uuid)
        if self._snapshot:
            return open_stored_episode(self._project, self._snapshot, shard_id, uuid)
        return open_episode(self._project, uuid)

    def clip(self, clip_id: str) -> Clip:
        uuid, key = parse_clip_id(clip_id)
        return self.episode(uuid).clip(key)

    def calibration(self, uuid: str) -> Calibration:
        """For any episode of the release, restored or not; at a snapshot, for its own episodes."""
        uuid = self._tables.spelled(uuid)
        if self._snapshot:
            return stored_calibration(self._snapshot, self.shard_of(uuid), self.episode(uuid))
        self.shard_of(uuid)
        try:
            return read_calibration(self._home.root, uuid)
        except FileNotFoundError:
            raise PointWorldError(f"{uuid} has no cameras file in {self._home.root}.") from None

    def shard_of(self, uuid: str) -> str:
        self._require_home()
        if (uuid := self._tables.spelled(uuid)) not in self._shards:
            holder = "folder" if self._folder else "release"
            raise PointWorldError(f"The {holder} has no episode {uuid!r}. The `manifest` table lists them.")
        return self._shards[uuid]

    def table(self, name: str) -> "pd.DataFrame":
        if name not in (known := declared_tables(self._tables)):
            raise UsageError(f"There is no table {name!r}. The tables are {', '.join(known)}.")
        return self.query(f'SELECT * FROM "{name}"')

    def query(self, sql: str) -> "pd.DataFrame":
        fixed = self._folder or self._snapshot
        if not fixed and INVENTORY.name in names_in(sql) and not self._home.table_files("manifest"):
            self._pinned()
        self._require_home()
        tables = fixed or self._open().tables  # Afresh: runs may have ended since the last query.
        frame = query_frame(tables, sql)
        for note in tables.notes:
            self._progress.say(note)
        if empty := why_empty(tables, sql):
            warnings.warn(empty, stacklevel=2)
        return frame

    def fetch(self, uuid: str) -> Episode:
        """Download one episode, if it is not on disk, judge it and open it. That takes reading its whole shard."""
        project = self._pinned()
        return fetch_episode(project, episode_in(project.tables.spelled(uuid)))

    def run(
        self,
        shards: Names = (),
        *,
        find: str | None = None,
        lab: Names = (),
        episode: Names = (),
        all: bool = False,
        recheck: bool = False,
        confidence: bool = False,
    ) -> dict[str, str]:
        """As the command `run`, one shard at a time. Returns the state that each chosen shard ends in."""
        selection = Selection(shards, lab, episode, all, find)
        if not (selection or confidence):
            raise UsageError('Say which shards: such as 7 or "0-9", or find=, lab=, episode= or all=True.')

        def report(result: running.ShardResult) -> None:
            self._progress.say(": ".join(filter(None, [result.status.shard.id, result.state, result.detail])))

        project = self._to_fill(load=True)
        executor = running.Executor(project)
        results, everything = running.run(
            project, selection.shard_ids, executor, report, workers=1, recheck=recheck, confidence=confidence
        )
        refused = describe_refused(project, (status.shard for status in everything))
        for note in (*describe_notes(result.status for result in results), *refused):
            self._progress.say(note)
        return {result.status.shard.id: result.state for result in results}

    def subset(
        self,
        ids: Listed | None = None,
        *,
        out: Path | str | None = None,
        find: str | list[str] | None = None,
        where: str | list[str] | None = None,
        exclude: Listed | None = None,
        test: str | None = None,
        val: str | None = None,
        allow_overlap: bool | None = None,
        format: Layout | None = None,
        confidence: bool = False,
        choose_again: bool = False,
        dry_run: bool = False,
        limit: int | None = None,
        per_episode: int | None = None,
        per_shard: int | None = None,
        balance: str | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """As the command `subset`. `ids` and `exclude` are ids, a frame of them or a file. Returns the report."""
        if format not in (None, "wds", "h5") or not (out or dry_run):
            raise UsageError("Give out=, the folder to write, and a format of 'wds' or 'h5'.")
        options = {"limit": limit, "per_episode": per_episode, "per_shard": per_shard, "balance": balance, "seed": seed}
        options |= {"test": test, "val": val, "allow_overlap": allow_overlap, "confidence": confidence or None}
        options |= {"format": format, "source": self._folder.address if self._folder else None}
        place = place_at(out, self._home.settings) if out else None
        if is_mixture_recipe(ids):
            if find or where or exclude is not None or any(value is not None for value in options.values()):
                raise UsageError(f"{ids} is a mixture's recipe, which takes no options.")
            mixing = MixtureWriter(Mixture(self._to_fill(), Path(str(ids)), choose_again))
            return mixing.plan(place).as_report() if dry_run or not place else mixing.write(place)
        recipe = Recipe.of(ids, find, where, [] if exclude is None else [exclude], choose_again, **options)
        home = (self._own_home() or self._project).home if self._folder else self._to_fill().home
        work = subset_writer(home, self._progress, recipe)
        if dry_run or not place:
            return work.plan(place).as_report()
        report = work.write(place)
        self._progress.say(f"Found {report['found']} of {report['expected']} clips.")
        for note in last_lines(report):
            self._progress.say(note)
        if report["missing"]:
            message = describe_missing(report)
            if failed := report["failed_shards"]:
                message += f" To go on without their shards, add {failed} to exclude=."
            warnings.warn(message, stacklevel=2)
        if difference := why_not_as_recipe(report, ids, str(out)):
            warnings.warn(difference, stacklevel=2)
        return report

    def add_table(self, name: str, table: "pd.DataFrame | Mapping[str, Any] | Path | str") -> None:
        """As `table add`, from a frame, a dict of columns or a file. Conditions can then name its columns."""
        project = self._pinned()
        for line in add_table(project.home, project.tables, name, table, self._progress.say).describe():
            self._progress.say(line)

    def snapshot(
        self,
        name: str,
        *,
        folder: Path | str | None = None,
        where: str | None = None,
        message: str = "",
        with_data: bool = False,
    ) -> str | None:
        """As `snapshot create`: of the home, or of an output `folder`. Returns its id."""
        if folder and where is not None:
            raise UsageError("A folder is taken as it is. To narrow it, first call Dataset(folder).subset(where=...).")
        project = self._pinned()
        source = FolderReader(place_at(folder, project.settings), project) if folder else None
        version, _ = create_snapshot(project, name, message=message, where=where, with_data=with_data, folder=source)
        return version.id

    def datasets(self) -> "pd.DataFrame":
        """As the command `datasets`: a row for each subset, mixture and checkout that the home knows."""
        import pandas as pd

        return pd.DataFrame(list_datasets(self._to_fill()), columns=DATASET_KEYS)

    def snapshots(self) -> "pd.DataFrame":
        """As `snapshot list`."""
        import pandas as pd

        keys = ["name", "id", "time", "clips", "with_data", "parent", "revision", "where", "message"]
        return pd.DataFrame([dict(version) for version in list_versions(self._home)[0]], columns=keys)

    def lineage(self, what: Path | str) -> dict[str, Any]:
        """As the command `lineage`: of a clip, an episode, a shard, a folder, a dataset's id or a loader's state."""
        return trace(self._to_fill(), str(what))

    @property
    def _tables(self) -> Tables:
        return self._folder or self._snapshot or self._project.tables

    @cached_property
    def _shards(self) -> dict[str, str]:
        if not (self._snapshot or self._folder):
            return self._project.manifest.shard_by_episode
        return {row["episode_uuid"]: row["shard_id"] for row in self._tables.all_rows("manifest")}

    def _open(self, load: bool = False) -> Project:
        return open_project(self._home, self._progress, load=load)

    def _own_home(self) -> Project | None:
        """For an output folder: the home that the settings name. Reading the folder needs none."""
        with suppress(PointWorldError):
            return open_project(listener=self._progress)
        return None

    def _require_home(self) -> None:
        if not self._home.root.is_dir():
            raise UsageError(
                f"{self._home.root} does not exist. Give the home that `run` filled, or call fetch or run."
            )

    def _to_fill(self, load: bool = False) -> Project:
        if self._snapshot or self._folder:
            raise UsageError("A snapshot or an output folder is only read. For that, open the home itself.")
        self._project = self._open(load)
        vars(self).pop("_shards", None)
        return self._project

    def _pinned(self) -> Project:
        pin_unless_pinned(self._to_fill(), self._progress.say)
        return self._project
