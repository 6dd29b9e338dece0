"""The public way to read a home, a snapshot or a subset, and to fill a home."""

import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointworld_assets import running
from pointworld_assets.clips.folder import Layout
from pointworld_assets.clips.snapshot_store import open_snapshot
from pointworld_assets.datasets.fetched import fetch_episode
from pointworld_assets.datasets.narrowing import FolderSubset
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.datasets.recipe import Arguments, Listed, make_request
from pointworld_assets.datasets.report import describe_missing, summary_lines
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.droid.calibration import Calibration, cameras_name, read_calibration
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import episode_in, parse_clip_id
from pointworld_assets.engine.access import open_episode
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import Names, Selection
from pointworld_assets.engine.status import describe_notes, describe_refused
from pointworld_assets.snapshots.contents import open_stored_episode, stored_calibration
from pointworld_assets.steps import open_project
from pointworld_assets.steps.release import pin_unless_pinned
from pointworld_assets.tables.schemas import INVENTORY
from pointworld_assets.tables.sql import declared_tables, names_in, query_frame, why_empty
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.upgrade import open_home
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
            return read_calibration(self._home.root / cameras_name(uuid))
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
        find: str | None = None,
        where: str | None = None,
        exclude: Listed | None = None,
        format: Layout = "wds",
        confidence: bool = False,
        dry_run: bool = False,
        limit: int | None = None,
        per_episode: int | None = None,
        per_shard: int | None = None,
        balance: str | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """As the command `subset`. `ids` and `exclude` are ids, or a list's file. Returns the report."""
        if format not in ("wds", "h5") or not (out or dry_run):
            raise UsageError("Give out=, the folder to write, and a format of 'wds' or 'h5'.")
        quota = {"limit": limit, "per_episode": per_episode, "per_shard": per_shard, "balance": balance, "seed": seed}
        arguments = Arguments.of(ids, find, where, [] if exclude is None else [exclude], **quota)
        place = place_at(out, self._home.settings) if out else None
        work: FolderSubset | Subset
        if self._folder:
            work = FolderSubset(self._own_home() or self._project, self._folder, arguments, format)
        else:
            project = self._to_fill(load=arguments.needs_measurements)
            work = Subset(project, make_request(project, arguments), format, confidence=confidence)
        if dry_run or not place:
            return work.plan(place).as_report()
        report = work.write(place)
        self._progress.say(f"Found {report['found']} of {report['expected']} clips.")
        for note in (*summary_lines(report), *report["notes"]):
            self._progress.say(note)
        if report["missing"]:
            message = describe_missing(report)
            if failed := report["failed_shards"]:
                message += f" To go on without their shards, add {failed} to exclude=."
            warnings.warn(message, stacklevel=2)
        return report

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
            raise UsageError("A snapshot or an output folder is only read. To fetch, open the home itself.")
        self._project = self._open(load)
        vars(self).pop("_shards", None)
        return self._project

    def _pinned(self) -> Project:
        pin_unless_pinned(self._to_fill(), self._progress.say)
        return self._project
