"""Clips that wait in tars until the gate has spoken.

They are written as the part is expected to be. If it turns out so, these very files become its tars. If not, they are
one more place that holds the clips.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.clip_source import Copies
from pointworld_assets.clips.folder import part_inputs
from pointworld_assets.clips.places import FlowsFile, TarFile
from pointworld_assets.clips.retired import new_mark
from pointworld_assets.clips.waiting import STAGED_RECORD, delete_retired, fetched_name, staged_folder, waiting_places
from pointworld_assets.droid.flows import Episode, copy_clips
from pointworld_assets.droid.ids import episode_in, episode_of, key_of
from pointworld_assets.training.identity import Labelled
from pointworld_assets.training.index import rank_of
from pointworld_assets.training.tars import LEAST_TAR_BYTES, Payload, SplitTars, digest_payloads, stage_metadata
from pointworld_assets.workspace.files import Outputs, Staging, digest_bytes, stamp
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


def thin_waiting(home: Home, shard_id: str, owner: str, rows: list[Labelled], but: Collection[str]) -> int:
    """Of the owner's waiting clips, keep these rows, and the clips and episodes in `but`. Returns the bytes freed."""
    names, episodes = set(but), set(map(episode_in, but))

    def is_spared(clip_id: str) -> bool:
        return clip_id in names or episode_of(clip_id) in names

    files = waiting_places(home, shard_id, owner)
    flows = [file for file in files if isinstance(file, FlowsFile) and file.uuid not in episodes]
    tars = [file for file in files if isinstance(file, TarFile) and not _holds_only(file, is_spared)]
    spare = [("train", *clip) for tar in tars if any(map(is_spared, tar.clip_ids())) for clip in sorted(tar.contents())]
    spare = [row for row in spare if is_spared(row[1])]
    written: Outputs = {}
    if rows or spare:  # Else it needs no free space.
        with home.staging(shard_id, "what-waits") as staging:
            for kept in (rows, spare):
                with StagedTars(staging, shard_id, owner, int(home.settings.tar_size)) as staged:
                    _copy(kept, tars, staged)
            for file in flows:
                _cut(file, rows, staging, partial(fetched_name, shard_id, owner))
            staging.publish()
            written = staging.outputs
    paths = [file.path for file in flows] + [tar.path for tar in tars]
    replaced = (path for path in paths if str(path.relative_to(home.root)) not in written)
    return max(0, sum(map(delete_retired, replaced)) - sum(size for size, _ in written.values()))


def _holds_only(tar: TarFile, is_spared: Callable[[str], bool]) -> bool:
    return bool(clip_ids := tar.clip_ids()) and all(map(is_spared, clip_ids))


def _copy(rows: Sequence[Labelled], tars: list[TarFile], staged: StagedTars) -> None:
    """Those of the rows that the tars hold."""
    copies = Copies({clip_id: digest for _, clip_id, digest in rows}, tars)
    for split, clip_id, _ in rows:
        if not copies.missing([clip_id]):
            staged.add(split, clip_id, copies.read(clip_id))


def _cut(file: FlowsFile, rows: list[Labelled], staging: Staging, name_of: Callable[[str, str], str]) -> None:
    """Stage the file with only its clips among the rows, if it has any. `name_of` takes a checksum and a uuid."""
    if keys := {key_of(clip_id) for _, clip_id, _ in rows if episode_of(clip_id) == file.uuid}:
        with Episode(file.path, uuid=file.uuid) as episode, staging.path(file.uuid) as path:
            copy_clips(episode, path, keys, None, None)
        size, checksum = staging.outputs.pop(file.uuid)
        staging.rename(file.uuid, name := name_of(checksum, file.uuid))
        staging.outputs[name] = size, checksum
