"""Clips that wait in tars until the gate has spoken.

They are written as the part is expected to be. If it turns out so, these very files become its tars. If not, they are
one more place that holds the clips.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.clip_source import Copies
from pointworld_assets.clips.folder import part_inputs
from pointworld_assets.clips.places import FlowsFile, TarFile
from pointworld_assets.clips.retired import new_mark
from pointworld_assets.clips.waiting import STAGED_RECORD, delete_retired, fetched_name, staged_folder, waiting_places
from pointworld_assets.droid.flows import Episode, copy_clips
from pointworld_assets.droid.ids import episode_of, key_of
from pointworld_assets.training.identity import Labelled
from pointworld_assets.training.index import rank_of
from pointworld_assets.training.tars import LEAST_TAR_BYTES, Payload, SplitTars, digest_payloads, stage_metadata
from pointworld_assets.workspace.files import Staging, digest_bytes, stamp
from pointworld_assets.workspace.home import Home, Inputs
from pointworld_assets.workspace.records import Record


class _StagedFile(NamedTuple):
    size: int
    modified: int
    digest: str


class _StagedRecord(Record):
    inputs: Inputs
    """Those of the part that these tars make."""
    counts: Counter[str]
    files: dict[str, _StagedFile]


class StagedTars(SplitTars):
    """Writes one set of waiting tars. `staging` is the home's, and must be durable."""

    def __init__(self, staging: Staging, shard_id: str, owner: str, tar_size: int) -> None:
        super().__init__(staging, staged_folder(shard_id, owner, new_mark()), shard_id, tar_size)
        self._rows: list[Labelled] = []

    def add(self, split: str, key: str, payloads: Sequence[Payload]) -> None:
        super().add(split, key, payloads)
        self._rows.append((split, key, digest_payloads(payloads)))

    def __exit__(self, error_type: object, *_: object) -> None:
        super().__exit__(error_type)
        if error_type or not self._rows:
            return
        self._staging.sync()
        files = {}
        for name, (size, digest) in self._staging.outputs.items():
            if name.startswith(f"{self._folder}/"):
                modified = self._staging.staged(name).stat().st_mtime_ns
                files[name.removeprefix(f"{self._folder}/")] = _StagedFile(size, modified, digest)
        record = _StagedRecord(inputs=part_inputs(self._rows, "wds", self._tar_size), counts=self.counts, files=files)
        self._staging.write(f"{self._folder}/{STAGED_RECORD}", record.to_bytes())


class ReadyTars(NamedTuple):
    """Waiting tars that are just what a part needs, and that nothing has touched since they were written."""

    shard_id: str
    folder: Path
    record: _StagedRecord

    @classmethod
    def find(cls, home: Home, shard_id: str, owner: str, rows: Iterable[Labelled], tar_size: int) -> "ReadyTars | None":
        paths = sorted(home.root.glob(f"{staged_folder(shard_id, owner, '*')}/{STAGED_RECORD}"))
        inputs = part_inputs(rows, "wds", tar_size) if paths else None
        for path in paths:
            if (record := _StagedRecord.load_if_sound(path)) and record.inputs == inputs:
                files = record.files.items()
                fits = all(file.size <= tar_size for name, file in files if name.endswith(".tar"))
                if fits and all(stamp(path.parent / name) == (file.size, file.modified) for name, file in files):
                    return cls(shard_id, path.parent, record)
        return None

    @property
    def bytes_to_add(self) -> int:
        return LEAST_TAR_BYTES * sum(map(self._is_too_small, self.record.files))

    def stage(self, staging: Staging, folder: str) -> bool:
        """As hard links, so that the clips stay where they are if the part is not published.

        False if the filesystem cannot do that, or a file has changed. The caller then writes all the files.
        """
        if not all(self._stage_file(staging, name, str(Path(folder, name))) for name in self.record.files):
            return False
        stage_metadata(staging, folder, rank_of(self.shard_id), self.record.counts)
        return True

    def _stage_file(self, staging: Staging, name: str, target: str) -> bool:
        path, digest = self.folder / name, self.record.files[name].digest
        if name.endswith(".tar") and not self._is_too_small(name):
            return staging.link(target, path, digest)
        if not path.exists() or digest_bytes(content := path.read_bytes()) != digest:
            return False
        staging.write(target, content.ljust(LEAST_TAR_BYTES, b"\0") if self._is_too_small(name) else content)
        return True

    def _is_too_small(self, name: str) -> bool:
        return name.endswith(".tar") and self.record.files[name].size < LEAST_TAR_BYTES


def thin_waiting(home: Home, shard_id: str, owner: str, rows: list[Labelled], but: Collection[str]) -> None:
    """Replace the owner's waiting files with some that hold only these clips. `but` is as for `waiting_places`."""
    old = waiting_places(home, shard_id, owner, but)
    tars = Copies({clip_id: digest for _, clip_id, digest in rows}, (file for file in old if isinstance(file, TarFile)))
    absent = set(tars.missing(tars.digests))
    with home.staging(shard_id, "what-waits") as staging:
        with StagedTars(staging, shard_id, owner, int(home.settings.tar_size)) as staged:
            for split, clip_id, _ in (row for row in rows if row[1] not in absent):
                staged.add(split, clip_id, tars.read(clip_id))
        for file in (file for file in old if isinstance(file, FlowsFile)):
            if keys := {key_of(clip_id) for clip_id in absent if episode_of(clip_id) == file.uuid}:
                with Episode(file.path, uuid=file.uuid) as episode, staging.path(file.uuid) as path:
                    copy_clips(episode, path, keys, None, None)
                name = fetched_name(shard_id, owner, staging.outputs[file.uuid][1], file.uuid)
                staging.rename(file.uuid, name)
                old = [other for other in old if other.path != home.root / name]
        staging.publish()
    for replaced in old:
        delete_retired(replaced.path)
