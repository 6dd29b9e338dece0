"""Reads a subset, a mixture or a checkout by itself, with no home."""

import os
import tempfile
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from pointworld_assets.clips.known_folders import KINDS, MIXTURE, Folder
from pointworld_assets.clips.places import StoredEpisode, StoredFields, Tars
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.outputs.description import CLIPS_FILE, REPORT_FILE
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.training.index import part_tars
from pointworld_assets.training.opening import require_finished
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.text import some_of


class FolderReader(Tables):
    """Its tables are all cut from `clips.parquet`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        require_finished(folder, os.listdir(folder))
        if not (folder / CLIPS_FILE).exists():
            raise UsageError(f"{folder} has no {CLIPS_FILE}. Run the command that wrote it again, which adds that.")
        self.rows = {row["clip_id"]: row for row in read_rows(folder / CLIPS_FILE)}
        self._by_episode: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows.values():
            self._by_episode[row["episode_uuid"]].append(row)
        self._is_mixture = bool(part_tars(folder, MIXTURE))
        self._tars = lru_cache(64)(lambda part: Tars(part_tars(folder, part)))
        self._scratch = tempfile.TemporaryDirectory()

    @staticmethod
    def is_at(folder: Path) -> bool:
        copied = (folder / CLIPS_FILE).exists() and (folder / REPORT_FILE).exists()
        return copied or any(Folder(folder, kind).bookkeeping.is_dir() for kind in KINDS)

    def files(self, table: str) -> list[Path]:
        if table == "clips":
            return [self._folder / CLIPS_FILE]
        if table not in ("manifest", "episodes", "alignment"):
            return []
        episodes = (rows[0] | {"clip_count": len(rows)} for rows in self._by_episode.values())
        path = Path(self._scratch.name, table)
        path.write_bytes(encode_table(table, self.rows.values() if table == "alignment" else episodes))
        return [path]

    def episode(self, uuid: str) -> Episode:
        rows = self._by_episode[uuid]
        if (flows := self._folder / f"{uuid}{FLOWS_SUFFIX}").exists():
            episode = Episode(flows)
        else:
            tars, clip_ids = (
                self._tars(MIXTURE if self._is_mixture else rows[0]["shard_id"]),
                [r["clip_id"] for r in rows],
            )
            if lost := [clip_id for clip_id in clip_ids if not tars.holds(clip_id)]:
                raise DamagedError(f"{self._folder} lacks {some_of(lost)}. Run the command that wrote it again.")
            clips = {one: StoredFields([member.field for member in tars.samples[one].members], {}) for one in clip_ids}
            attributes = {"current_task": rows[0]["task"] or "", "success": rows[0]["success"]}
            episode = StoredEpisode(uuid, attributes, clips, tars.read)
        episode.records = _EpisodeRecords(rows)
        return episode


class _EpisodeRecords:
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def trajectory_rows(self, clip_id: str) -> list[int] | None:
        return next((row["trajectory_rows"] for row in self._rows if row["clip_id"] == clip_id), None)

    def instructions(self, uuid: str) -> list[str]:
        return list(self._rows[0]["instruction_list"])

    def trajectory_file(self, scene_path: str) -> str:
        raise UsageError("An output folder holds no recordings. For actions, open the clip through its home.")
