"""Reads a subset's folder by itself, with no home."""

import tempfile
from collections import Counter
from pathlib import Path

from pointworld_assets.clips.folders import SUBSET, folder_store
from pointworld_assets.clips.places import Tars
from pointworld_assets.clips.stored_episode import StoredEpisode, StoredFields
from pointworld_assets.curation.description import CLIPS_FILE
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.reading import Tables
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.layout import part_tars
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.text import some_of


class SubsetFolder(Tables):
    """Its tables are all cut from `clips.parquet`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        if not (folder / CLIPS_FILE).exists():
            raise UsageError(
                f"{folder} is a subset with no {CLIPS_FILE}. Run its `subset` command again, which adds it."
            )
        self.rows = {row["clip_id"]: row for row in read_rows(folder / CLIPS_FILE)}
        self._scratch = tempfile.TemporaryDirectory()

    @staticmethod
    def is_at(folder: Path) -> bool:
        copied = (folder / CLIPS_FILE).exists() and (folder / "report.json").exists()
        return copied or folder_store(folder, SUBSET).bookkeeping.is_dir()

    def files(self, table: str) -> list[Path]:
        if table == "clips":
            return [self._folder / CLIPS_FILE]
        if table not in ("manifest", "episodes", "alignment"):
            return []
        key, counts = "clip_id" if table == "alignment" else "episode_uuid", Counter(map(episode_of, self.rows))
        rows = {row[key]: row | {"clip_count": counts[row["episode_uuid"]]} for row in self.rows.values()}
        path = Path(self._scratch.name, table)
        path.write_bytes(encode_table(table, rows.values()))
        return [path]

    def episode(self, uuid: str) -> Episode:
        rows = [row for row in self.rows.values() if row["episode_uuid"] == uuid]
        if (flows := self._folder / f"{uuid}{FLOWS_SUFFIX}").exists():
            episode = Episode(flows)
        else:
            tars = Tars(part_tars(self._folder, rows[0]["shard_id"]))
            if lost := [row["clip_id"] for row in rows if not tars.holds(row["clip_id"])]:
                raise DamagedError(f"{self._folder} lacks {some_of(lost)}. Run its `subset` command again.")
            clips = {
                r["clip_id"]: StoredFields([m.field for m in tars.samples[r["clip_id"]].members], {}) for r in rows
            }
            episode = StoredEpisode(
                uuid, {"current_task": rows[0]["task"] or "", "success": rows[0]["success"]}, clips, tars.read
            )
        episode.records = _FolderRecords(self.rows)
        return episode


class _FolderRecords:
    def __init__(self, rows: dict[str, Row]) -> None:
        self.rows = rows

    def trajectory_rows(self, clip_id: str) -> list[int] | None:
        rows: list[int] | None = self.rows[clip_id]["trajectory_rows"]
        return rows

    def instructions(self, uuid: str) -> list[str]:
        return next(list(row["instruction_list"]) for row in self.rows.values() if row["episode_uuid"] == uuid)

    def trajectory_file(self, scene_path: str) -> str:
        raise UsageError("A subset's folder holds no recordings. For actions, open the clip through its home.")
