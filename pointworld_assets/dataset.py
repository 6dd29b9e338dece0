"""The public reader for a home folder."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pointworld_assets.clips.snapshot_listings import open_snapshot
from pointworld_assets.droid.calibration import Calibration, cameras_name, read_calibration
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import parse_clip_id
from pointworld_assets.engine.access import gated_source
from pointworld_assets.snapshots.reading import open_episode, stored_calibration
from pointworld_assets.steps import open_project
from pointworld_assets.tables.parquet import read_rows
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.tables.sql import query_frame
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home

if TYPE_CHECKING:
    import pandas as pd


class Dataset:
    """What a home holds now, or held at a snapshot.

    `home` defaults to `POINTWORLD_HOME`. `at` is a snapshot's name, or a date or time.
    """

    def __init__(self, home: Path | str | None = None, *, at: str | None = None) -> None:
        self._home = Home.open(home)
        if not self._home.root.is_dir():
            raise UsageError(f"{self._home.root} does not exist. Give the home folder that `run` filled.")
        self._project = open_project(self._home)
        self._snapshot = None if at is None else open_snapshot(self._home, at)
        self._files = (self._snapshot or self._home).table_files

    def episodes(self) -> list[str]:
        """The uuids of the episodes in the catalog."""
        return sorted(row["episode_uuid"] for path in self._files("episodes") for row in read_rows(path))

    def episode(self, uuid: str) -> Episode:
        """Open an episode of a shard that passed the gate. Its misfit clips, if any are tolerated, are left out."""
        if self._snapshot:
            return open_episode(self._project, self._snapshot, self.shard_of(uuid), uuid)
        source, verdict = gated_source(self._project, uuid)
        return source.episode(uuid, hidden=verdict.misfits)

    def clip(self, clip_id: str) -> Clip:
        uuid, key = parse_clip_id(clip_id)
        return self.episode(uuid).clip(key)

    def calibration(self, uuid: str) -> Calibration:
        """For any episode of the release, restored or not; at a snapshot, for its own episodes."""
        if self._snapshot:
            return stored_calibration(self._snapshot, self.shard_of(uuid), self.episode(uuid))
        self.shard_of(uuid)
        try:
            return read_calibration(self._home.root / cameras_name(uuid))
        except FileNotFoundError:
            raise PointWorldError(f"{uuid} has no cameras file in {self._home.root}.") from None

    def shard_of(self, uuid: str) -> str:
        if uuid not in self._shards:
            raise PointWorldError(f"The release has no episode {uuid!r}. The `manifest` table lists them.")
        return self._shards[uuid]

    @cached_property
    def _shards(self) -> dict[str, str]:
        if not self._snapshot:
            return self._project.manifest.shard_by_episode
        return {row["episode_uuid"]: row["shard_id"] for path in self._files("manifest") for row in read_rows(path)}

    def table(self, name: str) -> "pd.DataFrame":
        if name not in TABLES:
            raise UsageError(f"There is no table {name!r}. The tables are {', '.join(TABLES)}.")
        return self.query(f"SELECT * FROM {name}")

    def query(self, sql: str) -> "pd.DataFrame":
        return query_frame(self._files, sql)
