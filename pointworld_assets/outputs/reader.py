"""Reads a subset, a mixture or a checkout by itself, with no home."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pointworld_assets.clips.known_folders import CHECKOUT, KINDS, MIXTURE, SUBSET, Folder, packages_in
from pointworld_assets.clips.places import FlowsFiles, StoredEpisode, StoredFields
from pointworld_assets.droid.fields import by_camera
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import date_of, episode_of, episode_path
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.outputs.description import CLIPS_FILE, REPORT_FILE, Provenance, Report, read_report
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import ANNOTATIONS, STORED_INVENTORY, TABLES, Row
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.decode import stem
from pointworld_assets.training.index import SPLITS, StoredSample, TarIndex, part_tars
from pointworld_assets.training.opening import folder_id, open_split, require_finished
from pointworld_assets.training.tars import Payload, digest_payloads, stored_payloads
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import tree_size


class FolderReader(Tables):
    """Its tables are all cut from `clips.parquet`."""

    emptiness = "an output folder has only clips, episodes, alignment and inventory"

    def __init__(self, folder: Path | BucketPath) -> None:
        super().__init__()
        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory()
        self.address = str(folder.absolute() if isinstance(folder, Path) else folder)
        if isinstance(folder, Path) and not self.is_at(folder):
            raise UsageError(f"{folder} is not the folder of a subset, a mixture or a checkout.")
        self._names = sorted(os.listdir(folder) if isinstance(folder, Path) else folder.listing(deep=False))
        require_finished(folder, self._names)
        if CLIPS_FILE not in self._names or REPORT_FILE not in self._names:
            raise UsageError(f"{folder} has no {CLIPS_FILE}. Run the command that wrote it again, which adds that.")
        self._clips_file = self._on_disk(CLIPS_FILE)
        self.rows = {row["clip_id"]: row for row in read_rows(self._clips_file)}
        self.as_flows = any(name.endswith(FLOWS_SUFFIX) for name in self._names)
        self._by_episode: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows.values():
            self._by_episode[row["episode_uuid"]].append(row)
        self._samples = lru_cache(64)(self._samples_of)
        self._flows = lru_cache(1)(lambda uuid: FlowsFiles({uuid: self._on_disk(uuid + FLOWS_SUFFIX, "flows.h5")}))

    @staticmethod
    def is_at(folder: Path) -> bool:
        copied = (folder / CLIPS_FILE).exists() and (folder / REPORT_FILE).exists()
        return copied or any(Folder(folder, kind).bookkeeping.is_dir() for kind in KINDS)

    def files(self, table: str) -> list[Path]:
        if table == "clips":
            return [self._clips_file]
        episodes = (
            rows[0]
            | {
                "clip_count": len(rows),
                "date": date_of(uuid),
                "episode_path": episode_path(rows[0].get("scene_path") or ""),
                "uuid": uuid.lower(),
                "texts": rows[0]["instruction_list"] or None,
            }
            for uuid, rows in self._by_episode.items()
        )
        declared = {"manifest": TABLES["manifest"], "episodes": TABLES["episodes"], "inventory": STORED_INVENTORY}
        if not (schema := (declared | {"alignment": TABLES["alignment"], "annotations": ANNOTATIONS}).get(table)):
            return []
        if not (path := Path(self._scratch.name, table)).exists():
            path.write_bytes(encode_table(schema, self.rows.values() if table == "alignment" else episodes))
        return [path]

    def test_clips_of(self, uuid: str) -> int:
        return sum(row["split"] == "test" for row in self._by_episode[uuid])

    @cached_property
    def instructions(self) -> dict[str, list[str]]:
        return {uuid.lower(): rows[0]["instruction_list"] for uuid, rows in self._by_episode.items()}

    @cached_property
    def report(self) -> Report:
        return read_report(self._on_disk(REPORT_FILE), f"{self._folder}/{REPORT_FILE}")

    @property
    def content_digest(self) -> str:
        return str(self.report.get("content_digest"))

    @property
    def provenance(self) -> Provenance:
        """Earlier releases put only the revision in the report."""
        stated = self.report.get("provenance")
        return Provenance(**stated) if stated else Provenance(self.report.get("revision", "unknown"), {}, False)

    @property
    def size(self) -> int:
        folder = self._folder
        return tree_size(folder) if isinstance(folder, Path) else sum(stat.size for stat in folder.listing().values())

    def licences(self) -> dict[str, bytes]:
        return {name: self._on_disk(name).read_bytes() for name in self._names if name.startswith("LICENSE")}

    def package_of(self, shard_id: str) -> dict[str, str]:
        """As a subset's receipt names it, if the folder's own receipts are at hand and tell."""
        for kind in (SUBSET, CHECKOUT) if isinstance(self._folder, Path) else ():
            for package in packages_in(Folder(Path(self.address), kind).receipt(shard_id, kind)):
                return {"manifest entry": package}
        return {}

    def episode(self, uuid: str) -> Episode:
        rows = self._by_episode[uuid]
        if self.as_flows:
            episode = Episode(self.flows_file([rows[0]["clip_id"]]), uuid=uuid)
        else:
            clips = {
                r["clip_id"]: StoredFields([m.field for m in self._sample(r["clip_id"]).members], {}) for r in rows
            }
            attributes = {"current_task": rows[0]["task"] or "", "success": rows[0]["success"]}
            episode = StoredEpisode(uuid, attributes, clips, self.read)
        episode.records = _FolderRecords(self)
        return episode

    def read(self, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        if self.as_flows:
            return self._flows(episode_of(clip_id)).read(clip_id, fields)
        return stored_payloads(self._sample(clip_id), fields)

    def flows_file(self, clip_ids: list[str]) -> Path:
        """Of clips of one episode."""
        return self._flows(uuid := episode_of(clip_ids[0])).paths[uuid]

    @property
    def id(self) -> str | None:
        return self.report.get("id") if self.as_flows else folder_id(self._folder, {})

    def contents_of(self, clip_id: str) -> Row:
        """As a snapshot lists it."""
        if self.as_flows:
            payloads = self.read(clip_id)
            sizes, digest = {p.field: p.size for p in payloads}, digest_payloads(payloads)
        else:
            sample = self._sample(clip_id)
            sizes, digest = {m.field: m.size for m in sample.members}, sample.digest
        serials = [group.split("_")[1] for group in by_camera(dict.fromkeys(map(stem, sizes)))]
        row = {"clip_id": clip_id, "split": self.rows[clip_id]["split"], "clip_digest": digest}
        return row | {"size": sum(sizes.values()), "cameras": serials}

    def actions(self, clip_id: str) -> ClipActions:
        if not self.as_flows:
            index, number = self._locate(clip_id)
            if (action_file := index.action_file()) is not None:
                return ClipActions.read(action_file, number, index[number].key)
        instructions = self.rows[clip_id]["instruction_list"] if any(self.instructions.values()) else None
        cause = "holds flows files" if self.as_flows else "lacks them until its own command is run again"
        return ClipActions(instructions, why_none=f"the folder that it was read from {cause}")

    def _sample(self, clip_id: str) -> StoredSample:
        index, number = self._locate(clip_id)
        return index[number]

    def _locate(self, clip_id: str) -> tuple[TarIndex, int]:
        if not (found := self._samples(self.rows[clip_id]["shard_id"] if self._has_parts else "").get(clip_id)):
            raise DamagedError(f"{self._folder} lacks {clip_id}. Run the command that wrote it again.")
        return found

    @cached_property
    def _has_parts(self) -> bool:
        """Whether a shard's tars can be found by their names, so that no other index need be read."""
        return isinstance(self._folder, Path) and not part_tars(self._folder, MIXTURE)

    def _samples_of(self, shard_id: str) -> dict[str, tuple[TarIndex, int]]:
        if shard_id and isinstance(self._folder, Path):
            indexes = list(map(TarIndex, part_tars(self._folder, shard_id)))
        else:
            indexes = [index for split in SPLITS for index in open_split(self._folder, split)]
        return {key: (index, number) for index in indexes for number, key in enumerate(index.keys())}

    def _on_disk(self, name: str, copy: str = "") -> Path:
        """An object is fetched to a temporary file of its name, or of the name `copy`."""
        if isinstance(self._folder, Path):
            return self._folder / name
        (path := Path(self._scratch.name, copy or name)).unlink(missing_ok=True)
        path.write_bytes((self._folder / name).read())
        return path


class _FolderRecords:
    def __init__(self, folder: FolderReader) -> None:
        self._folder = folder

    def trajectory_rows(self, clip_id: str) -> list[int] | None:
        rows: list[int] | None = self._folder.rows[clip_id]["trajectory_rows"]
        return rows

    def instructions(self, uuid: str) -> list[str]:
        return list(self._folder.instructions[uuid.lower()])

    def actions(self, clip: Clip, rows: list[int]) -> dict[str, Any]:
        if not (found := self._folder.actions(clip.id)).commands:
            raise UsageError(f"{clip.id} has no actions here: {found.why_none}. Or open the clip through its home.")
        return {name: found.command(name) for name in found.commands}
