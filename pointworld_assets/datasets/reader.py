"""Reads a subset, a mixture or a checkout by itself, with no home."""

import os
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pointworld_assets.clips.folder import KINDS, SUBSET, Folder
from pointworld_assets.clips.places import Digests, FlowsFile, Place
from pointworld_assets.clips.stored_episode import StoredEpisode, StoredFields, is_whole_clip, serials_in
from pointworld_assets.datasets.description import CLIPS_FILE, Provenance, Report
from pointworld_assets.datasets.folder import ROWS
from pointworld_assets.droid.flows import Clip, Episode
from pointworld_assets.droid.ids import date_of, episode_of, episode_path
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.engine.history import read_report
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import follow
from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import ANNOTATIONS, FOLDER_CLIPS, STORED_INVENTORY, TABLES, Row
from pointworld_assets.tables.sql import tables_read
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import UserTable
from pointworld_assets.training.actions import ClipActions, Gap
from pointworld_assets.training.identity import id_of_samples
from pointworld_assets.training.index import MIXTURE, SPLITS, StoredSample, TarIndex
from pointworld_assets.training.opening import (
    CHUNK_MARK,
    REPORT_FILE,
    folder_id,
    open_split,
    refused_marks,
    require_finished,
)
from pointworld_assets.training.tars import Payload, digest_payloads, stored_payloads
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import BlockedError, DamagedError, UsageError
from pointworld_assets.workspace.files import Outputs, digest_file
from pointworld_assets.workspace.text import some_of

_FROM_ITS_ROWS = {
    "manifest": TABLES["manifest"],
    "episodes": TABLES["episodes"],
    "alignment": TABLES["alignment"],
    "inventory": STORED_INVENTORY,
    "annotations": ANNOTATIONS,
}
_ITS_TABLES = ("clips", *_FROM_ITS_ROWS)


class FolderReader(Tables):
    """Its tables are all cut from `clips.parquet`.

    `project` is the home that follows it and may mark it. A caller that `leaves_out_refused` reads `marked` itself.
    """

    emptiness = "an output folder has only clips, episodes, alignment and inventory"

    def __init__(
        self, folder: Path | BucketPath, project: Project | None = None, leaves_out_refused: bool = False
    ) -> None:
        super().__init__()
        self.place = folder
        self._scratch = tempfile.TemporaryDirectory()
        self._home_tables: Tables | None = None
        self.address = str(folder.absolute() if isinstance(folder, Path) else folder)
        if isinstance(folder, Path) and not self.is_at(folder):
            raise UsageError(f"{folder} is not the folder of a subset, a mixture or a checkout.")
        if isinstance(folder, Path) and project:
            follow(project, folder)
        self._names = sorted(os.listdir(folder) if isinstance(folder, Path) else folder.listing(deep=False))
        require_finished(folder, self._names, leaves_out_refused)
        self.marked = {clip_id for mark in refused_marks(folder, self._names) for clip_id in mark.clips}
        if CLIPS_FILE not in self._names or REPORT_FILE not in self._names:
            raise UsageError(f"{folder} has no {CLIPS_FILE}. Run the command that wrote it again, which adds that.")
        self.as_flows = self.report.get("output") == "h5"
        self._clips_file = self._join_chunks() or self._on_disk(CLIPS_FILE)
        self.rows = {row["clip_id"]: row for row in read_rows(self._clips_file)}
        self._by_episode: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows.values():
            row["instruction_list"] = row["instruction_list"] or []
            self._by_episode[row["episode_uuid"]].append(row)
        self._samples = lru_cache(64)(self._samples_of)
        self._flows_path = lru_cache(1)(lambda uuid: self._on_disk(uuid + FLOWS_SUFFIX, "flows.h5"))
        self._checked: set[str] = set()
        self._require_its_rows()
        if isinstance(folder, Path) and project and project.pinned:
            self._ask_the_gate(project, folder, leaves_out_refused)

    @staticmethod
    def is_at(folder: Path) -> bool:
        copied = (folder / CLIPS_FILE).exists() and (folder / REPORT_FILE).exists()
        return copied or any(Folder(folder, kind).bookkeeping.is_dir() for kind in KINDS)

    def join_home(self, project: Project, sql: str) -> None:
        """From now on, the tables that it lacks are the home's. It raises if the SQL needs them and there is none."""
        if project.pinned:
            self._home_tables = project.tables
            self.notes = project.tables.notes
        elif lacking := [name for name in tables_read(self, sql) if name not in _ITS_TABLES]:
            raise UsageError(
                f"{self.address} has no table {lacking[0]}, and {project.home.root} is no home that could have it. "
                "Name yours with --home."
            )

    def replace_rows(self, rows: Iterable[Row]) -> None:
        """From now on, its tables have these rows for the clips that it holds."""
        if not (changed := [row for row in rows if self.rows.get(row["clip_id"], row) != row]):
            return
        for row in changed:
            self.rows[row["clip_id"]].update(row)
        self._clips_file = Path(self._scratch.name, "relabelled.parquet")
        self._clips_file.write_bytes(encode_table(FOLDER_CLIPS, self.rows.values()))

    @property
    def own(self) -> Mapping[str, UserTable]:
        return self._home_tables.own if self._home_tables else {}

    def borrows(self, table: str) -> bool:
        return self._home_tables is not None and table not in _ITS_TABLES

    def files(self, table: str) -> list[Path]:
        if table == "clips":
            return [self._clips_file]
        if not (schema := _FROM_ITS_ROWS.get(table)):
            return self._home_tables.files(table) if self._home_tables else []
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
        return read_report(self._on_disk(REPORT_FILE), f"{self.place}/{REPORT_FILE}")

    @property
    def provenance(self) -> Provenance:
        return Provenance(**self.report["provenance"])

    @property
    def is_mixture(self) -> bool:
        return "sources" in self.report

    def licences(self) -> dict[str, bytes]:
        return {name: self._on_disk(name).read_bytes() for name in self._names if name.startswith("LICENSE")}

    def episode(self, uuid: str) -> Episode:
        rows = self._by_episode[uuid]
        if self.as_flows:
            episode = Episode(self._checked_flows(uuid), uuid=uuid)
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
            return _FlowsInFolder(self, episode_of(clip_id)).read(
                clip_id, self.rows[clip_id].get("clip_digest"), fields
            )
        return stored_payloads(self._sample(clip_id), fields)

    @property
    def id(self) -> str | None:
        if self.as_flows:
            return id_of_samples((row["split"], clip_id, self.digest_of(clip_id)) for clip_id, row in self.rows.items())
        return folder_id(self.place, {})

    def digest_of(self, clip_id: str) -> str | None:
        """As the gate knows it. A mixture that has changed a clip's fields may not know it."""
        if self.rows[clip_id].get("clip_digest") or self.is_mixture:
            return self.rows[clip_id].get("clip_digest")
        if self.as_flows:
            return digest_payloads(self.read(clip_id))
        sample = self._sample(clip_id)
        return sample.digest if is_whole_clip([member.field for member in sample.members]) else None

    def held_digest(self, clip_id: str) -> str | None:
        """Of the bytes that the folder holds."""
        return self.digest_of(clip_id) if self.as_flows else self._sample(clip_id).digest

    def row_with_size(self, clip_id: str) -> Row:
        if self.as_flows:
            uuid = episode_of(clip_id)
            size = self._file_sizes[uuid + FLOWS_SUFFIX] // len(self._by_episode[uuid])
        else:
            size = sum(member.size + 2 * tarfile.BLOCKSIZE for member in self._sample(clip_id).members)
        return self.rows[clip_id] | {"size": size, "clip_digest": self.digest_of(clip_id)}

    def places(self, digests: Digests) -> Iterator[Place]:
        """Where its table says that these clips are."""
        if self.as_flows:
            yield from (_FlowsInFolder(self, uuid, digests) for uuid in dict.fromkeys(map(episode_of, digests)))
        else:
            yield _TarsInFolder(self)

    def contents_of(self, clip_id: str) -> Row:
        """As a snapshot lists it: by the bytes that the folder holds."""
        if self.as_flows:
            payloads = self.read(clip_id)
            sizes, digest = {p.field: p.size for p in payloads}, digest_payloads(payloads)
        else:
            sample = self._sample(clip_id)
            sizes, digest = {m.field: m.size for m in sample.members}, sample.digest
        row = {"clip_id": clip_id, "split": self.rows[clip_id]["split"], "clip_digest": digest}
        return row | {"size": sum(sizes.values()), "cameras": serials_in(sizes)}

    def keys(self) -> list[str]:
        """Of its samples, as they lie in its tars: one split after the other."""
        return [key for index in self._indexes for key in index.keys()]  # noqa: SIM118 - it is no mapping

    def actions(self, clip_id: str) -> ClipActions:
        if not self.as_flows:
            index, number = self._locate(clip_id)
            if (action_file := index.action_file()) is not None:
                return ClipActions.read(action_file, number, index[number].key)
        instructions = self.rows[clip_id]["instruction_list"] if any(self.instructions.values()) else None
        return ClipActions(instructions, why_none=Gap.NOT_IN_SOURCE)

    def _sample(self, clip_id: str) -> StoredSample:
        index, number = self._locate(clip_id)
        return index[number]

    def _locate(self, clip_id: str) -> tuple[TarIndex, int]:
        part = MIXTURE if MIXTURE in self._indexes_by_part else self.rows[clip_id]["shard_id"]
        if not (found := self._samples(part).get(clip_id)):
            raise DamagedError(f"{self.place} lacks {clip_id}. Run the command that wrote it again.")
        return found

    @cached_property
    def _indexes(self) -> list[TarIndex]:
        return [index for split in SPLITS for index in open_split(self.place, split, leaves_out_refused=True)]

    @cached_property
    def _indexes_by_part(self) -> dict[str, list[TarIndex]]:
        by_part = defaultdict(list)
        for index in self._indexes:
            by_part[Path(index.tar).name.rsplit("-", 2)[0]].append(index)
        return dict(by_part)

    def _samples_of(self, part: str) -> dict[str, tuple[TarIndex, int]]:
        indexes = self._indexes_by_part.get(part, [])
        return {key: (index, number) for index in indexes for number, key in enumerate(index.keys())}

    @cached_property
    def _file_sizes(self) -> dict[str, int]:
        if isinstance(self.place, Path):
            return {name: (self.place / name).stat().st_size for name in self._names}
        return {name: stat.size for name, stat in self.place.listing(deep=False).items()}

    def _join_chunks(self) -> Path | None:
        """Chunks that were copied together have the table of only one. Each has brought its parts' rows."""
        if not any(name.startswith(CHUNK_MARK) for name in self._names) or "tars" in self.report:
            return None
        if not isinstance(self.place, Path):
            return None
        folder, rows = Folder(self.place, SUBSET), []
        for part in folder.parts():
            if self.as_flows or folder.live_files(part):
                rows += read_rows(folder.bookkeeping / ROWS / f"{part}.parquet")
        (path := Path(self._scratch.name, CLIPS_FILE)).write_bytes(encode_table(FOLDER_CLIPS, rows))
        return path

    def _require_its_rows(self) -> None:
        """Its files must hold the clips of its table, and no others. A mixture may also hold other data."""
        if self.as_flows:
            uuids = {name.removesuffix(FLOWS_SUFFIX) for name in self._names if name.endswith(FLOWS_SUFFIX)}
            if odd := sorted(uuid + FLOWS_SUFFIX for uuid in uuids ^ self._by_episode.keys()):
                raise DamagedError(
                    f"{self.place} is not what its {CLIPS_FILE} lists: {some_of(odd)} is missing or is of another "
                    "version. Run its command again, or copy it anew, as with `rsync --delete`."
                )
        if self.as_flows or self.is_mixture or not self.rows:
            return
        held = sum(map(len, self._indexes))
        # In a bucket, the keys would cost a request for each tar.
        if held != len(self.rows) or (isinstance(self.place, Path) and set(self.keys()) != self.rows.keys()):
            raise DamagedError(
                f"{self.place} holds {held} clips, but its {CLIPS_FILE} lists {len(self.rows)}, not the same. "
                "If it was copied together from chunks, copy their hidden files too. "
                "Else run the command that wrote it again."
            )

    def _ask_the_gate(self, project: Project, root: Path, leaves_out_refused: bool) -> None:
        """In place of a mark, for a folder that is somebody else's or was copied without its hidden files."""
        folders = [folder for kind in KINDS if (folder := Folder(root, kind)).receipts.is_dir()]
        if leaves_out_refused or any(folder.writable for folder in folders):
            return
        if any(part and part.facts.get("with_misfits") for folder in folders for part in folder.parts().values()):
            return
        count = 0
        for shard_id, clip_ids in project.by_shard(self.rows).items():
            if shard_id:
                digests = {clip_id: self.rows[clip_id].get("clip_digest") for clip_id in clip_ids}
                count += len(Shard(project, shard_id).verdict.refused(digests))
        if count:
            raise BlockedError(
                f"{root} holds {count} clips that the gate has refused since. "
                "Copy its other clips, with `pointworld-assets subset --from`."
            )

    def _checked_flows(self, uuid: str) -> Path:
        """It must hold the episode's clips as the table has them, and no others. A receipt spares decoding them."""
        path, listed = (
            self._flows_path(uuid),
            {row["clip_id"]: row.get("clip_digest") for row in self._by_episode[uuid]},
        )
        if uuid not in self._checked:
            file = _FlowsInFolder(self, uuid)
            unproved = {} if self._is_as_written(path) else {one: digest for one, digest in listed.items() if digest}
            if set(file.clip_ids()) != listed.keys() or not all(map(file.holds, unproved, unproved.values())):
                raise DamagedError(
                    f"{self.place}/{uuid}{FLOWS_SUFFIX} does not hold the clips that {CLIPS_FILE} lists. "
                    "Delete it, and run the command that wrote it again."
                )
            self._checked.add(uuid)
        return path

    def _is_as_written(self, path: Path) -> bool:
        return path.name in self._written and path.exists() and digest_file(path) == self._written[path.name][1]

    @cached_property
    def _written(self) -> Outputs:
        folders = [Folder(self.place, kind) for kind in KINDS] if isinstance(self.place, Path) else []
        receipts = (receipt for folder in folders for receipt in folder.parts().values() if receipt)
        return {name: file for receipt in receipts for name, file in receipt.outputs.items()}

    def _on_disk(self, name: str, copy: str = "") -> Path:
        """An object is fetched to a temporary file of its name, or of the name `copy`."""
        if isinstance(self.place, Path):
            return self.place / name
        (path := Path(self._scratch.name, copy or name)).unlink(missing_ok=True)
        path.write_bytes((self.place / name).read())
        return path


class _TarsInFolder:
    """Its samples are checked against their indexes."""

    def __init__(self, folder: FolderReader) -> None:
        self._folder = folder

    def holds(self, clip_id: str, digest: str | None) -> bool:
        return clip_id in self._folder.rows

    def read(self, clip_id: str, digest: str | None, fields: Collection[str] | None = None) -> list[Payload]:
        return self._folder.read(clip_id, fields)


class _FlowsInFolder(FlowsFile):
    def __init__(self, folder: FolderReader, uuid: str, digests: Digests | None = None) -> None:
        super().__init__(Path(uuid + FLOWS_SUFFIX), digests)
        self._folder = folder

    def checked_path(self) -> Path:
        return self._folder._flows_path(self.uuid)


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
        return found.arrays()
