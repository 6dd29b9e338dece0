"""An output folder in a bucket.

It is worked on through a mirror on disk, which holds the receipts and the other small files. Tars and flows files
leave the disk as soon as they are written. They wait in the bucket under their digests, so that a failure replaces
nothing and a second try uploads nothing twice. Retired clips stay in the bucket.
"""

import fnmatch
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

import zstandard

from pointworld_assets.clips.folder import REPORT
from pointworld_assets.clips.known_folders import BUCKET_ADDRESS, BucketAddress
from pointworld_assets.clips.places import Digests, FlowsFile, TarFile
from pointworld_assets.datasets.chunks import Chunk
from pointworld_assets.datasets.description import Description
from pointworld_assets.datasets.folder import ROWS, OutputFolder
from pointworld_assets.engine.project import Project
from pointworld_assets.training.index import ACTIONS, METADATA_GLOB, Member, StoredSample, TarIndex, index_name
from pointworld_assets.training.opening import (
    CLAIM,
    REFUSED_MARK,
    REPORT_FILE,
    WHOLE,
    BucketSample,
    CompletionMarker,
    IndexSummary,
)
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import DamagedError, NotFoundError, UsageError
from pointworld_assets.workspace.files import Staging, digest_file, digest_value, is_litter
from pointworld_assets.workspace.home import Receipt
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import some_of
from pointworld_assets.workspace.workers import side_by_side

_LARGE = (".tar", ".h5")
_HELD_BACK = (METADATA_GLOB, REPORT_FILE)
"""Trainers take these files to mean that the folder is complete, so they appear only then."""


def _leaves_the_disk(name: str) -> bool:
    return name.endswith(_LARGE) or name.startswith(f"{ACTIONS}/")


class _Claim(Record):
    kind: str


class BucketFolder(OutputFolder):
    uploads = True

    def __init__(self, project: Project, mirror: Path, kind: str, chunk: Chunk, bucket: BucketPath) -> None:
        super().__init__(project, mirror, kind, chunk)
        self.bucket = bucket
        self._sizes: dict[str, int] = {}
        self._sealed = self._is_claimed = False
        self.scratch = tempfile.TemporaryDirectory()

    @property
    def address(self) -> str:
        return str(self.bucket)

    def refresh(self) -> None:
        """The bucket is the truth: another machine may have written to it."""
        self._sizes = {name: stat.size for name, stat in self.bucket.listing().items()}
        self._sealed = True
        kept = tuple(f"{self.bookkeeping.name}/{folder}/" for folder in ("receipts", ROWS))
        for path in [path for folder in kept for path in (self.root / folder).rglob("*") if path.is_file()]:
            path.unlink()
        for path in self.root.glob(f"{REFUSED_MARK}*"):
            path.unlink()

        def copy(name: str) -> None:
            with suppress(NotFoundError):
                self.download(name)

        side_by_side(copy, [n for n in self._sizes if n.startswith((*kept, REFUSED_MARK)) and ".." not in n.split("/")])

    def _describe(self, description: Description, clip_ids: Collection[str], whole: bool) -> None:
        """No lock reaches across machines here, so only the command that completes the folder describes it."""
        if whole:
            super()._describe(description, clip_ids, whole)
            self._mark_whole(description.report["id"])

    def ask_the_gate(self) -> None:
        super().ask_the_gate()
        self._sizes = {name: size for name, size in self._sizes.items() if not name.startswith(REFUSED_MARK)}
        self._sizes |= {path.name: path.stat().st_size for path in self.root.glob(f"{REFUSED_MARK}*")}

    def holds(self, name: str) -> bool:
        return self._object(name) in self._sizes

    def why_lost(self, receipt: Receipt) -> str | None:
        lost = (name for name, (size, _) in receipt.outputs.items() if self._sizes.get(self._object(name)) != size)
        return next((f"{name} is missing or has the wrong size" for name in lost), None)

    def delete(self, name: str) -> None:
        if self.holds(name):
            self._delete_object(self._object(name))
        super().delete(name)

    def on_disk(self, name: str) -> Path:
        return self.download(name)

    def download(self, name: str, target: Path | None = None) -> Path:
        """To the mirror, unless it has another `target`."""
        path, stored = target or self.root / name, self._object(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines((self.bucket / stored).blocks(0, self._sizes.get(stored, 0)))
        return path

    def upload_staged(self, file: Path, digest: str) -> None:
        size, name = file.stat().st_size, self._staged_name(digest)
        if self._sizes.get(name) != size:
            (self.bucket / name).upload(file)
            self._sizes[name] = size

    def put(self, name: str, file: Path | None, size: int, digest: str) -> None:
        """Without a file, it was uploaded while it was staged."""
        if file:
            (self.bucket / self._object(name)).write(file.read_bytes())
        else:
            (self.bucket / self._staged_name(digest)).copy_to(self.bucket / name)
        self._sizes[self._object(name)] = size

    def delete_staged(self, digests: Collection[str]) -> None:
        side_by_side(self._delete_object, set(map(self._staged_name, digests)) & self._sizes.keys())

    def require_usable(self) -> None:
        claim = _Claim(kind=self.kind).to_bytes()
        names = [name for name in self.bucket.listing() if not is_litter(Path(name).name)]
        if names and (CLAIM not in names or (self.bucket / CLAIM).read() != claim):
            raise UsageError(
                f"{self.bucket} holds other objects ({some_of(names)}) and is not a {self.kind}'s folder. "
                "Choose a new or empty prefix."
            )
        self._is_claimed = bool(names)

    def is_ours(self) -> bool:
        return CLAIM in self._sizes and (self.bucket / CLAIM).read() == _Claim(kind=self.kind).to_bytes()

    def close_to_readers(self) -> None:
        self._delete_object(WHOLE)
        super().close_to_readers()

    def listing(self) -> dict[str, int]:
        return dict(self._sizes)

    def erase(self, name: str) -> None:
        self._delete_object(name)

    def remove_bookkeeping(self) -> None:
        shutil.rmtree(self.root)

    def _create(self) -> None:
        if not self._is_claimed:
            (self.bucket / CLAIM).write(_Claim(kind=self.kind).to_bytes())
        BucketAddress(address=self.address).save(self.bookkeeping / BUCKET_ADDRESS)

    def _indexes(self, tars: list[str]) -> list[TarIndex]:
        self._mirror_small_files()
        return super()._indexes(tars)

    def _mirror_small_files(self) -> list[str]:
        """Check that the folder is whole. Returns the names of all its files."""
        self._sizes = {name: stat.size for name, stat in self.bucket.listing().items()}
        receipts = self.all_receipts(but=REPORT)
        for receipt in receipts:
            if damage := self.why_unsound(receipt):
                raise DamagedError(f"{self.bucket} is not whole: {damage}. Run the command again.")
        files = {name: digest for r in receipts if r for name, (_, digest) in r.outputs.items()}
        side_by_side(lambda name: self._download_checked(name, files[name]), filterfalse(_leaves_the_disk, files))
        return sorted(files)

    def _mark_whole(self, dataset_id: str) -> None:
        files = [*self._mirror_small_files(), REPORT_FILE]
        tars = {name: IndexSummary.of(self.root / name) for name in files if name.endswith(".tar")}
        side_by_side(self._delete_object, self._matching(self._staged_name("*")))
        for pattern in _HELD_BACK:
            side_by_side(
                lambda name: (self.bucket / name).write((self.root / name).read_bytes()), fnmatch.filter(files, pattern)
            )
        (self.bucket / WHOLE).write(zstandard.compress(CompletionMarker(tars=tars, id=dataset_id).to_bytes()))

    def _begin_change(self) -> None:
        if self._sealed:
            super()._begin_change()
            side_by_side(self._delete_object, [name for pattern in _HELD_BACK for name in self._matching(pattern)])
            self._sealed = False

    def _mark(self, name: str, content: bytes = b"") -> None:
        (self.bucket / name).write(content)
        self._sizes[name] = len(content)

    def _tar(self, name: str, thorough: bool) -> TarFile:
        return _TarInBucket(self, name, self._sizes[name])

    def _flows(self, name: str, digests: Digests | None, checksum: str | None) -> FlowsFile:
        return _FlowsInBucket(self, name, digests, checksum)

    def _move(self, targets: dict[str, str]) -> None:
        """The store copies them by itself. The old names go when the part is published or withdrawn."""

        def copy(name: str) -> None:
            (self.bucket / name).copy_to(self.bucket / targets[name])
            self._sizes[targets[name]] = self._sizes[name]

        targets |= {index_name(name): index_name(target) for name, target in targets.items() if name.endswith(".tar")}
        side_by_side(copy, filter(self.holds, targets))

    def _staging(self, folder: Path) -> Staging:
        return _Upload(self, folder)

    def _matching(self, pattern: str) -> list[str]:
        return fnmatch.filter(self._sizes, pattern)

    def _object(self, name: str) -> str:
        held = any(fnmatch.fnmatchcase(name, pattern) for pattern in _HELD_BACK)
        return f"{self.bookkeeping.name}/held/{name}" if held else name

    def _staged_name(self, digest: str) -> str:
        return f"{self.bookkeeping.name}/waiting/{digest}"

    def _delete_object(self, name: str) -> None:
        (self.bucket / name).delete()
        self._sizes.pop(name, None)

    def _download_checked(self, name: str, digest: str) -> None:
        path = self.root / name
        if not (path.exists() and digest_file(path) == digest) and digest_file(self.download(name)) != digest:
            self.delete(name)
            raise DamagedError(f"{self.bucket / name} was damaged. Run the command again, which replaces it.")


class _Upload(Staging):
    def __init__(self, folder: BucketFolder, staging: Path) -> None:
        super().__init__(folder.root, staging)
        self._target = folder
        self._sent: dict[str, str] = {}
        self.durable = False

    def _finish(self, name: str, size: int, digest: str) -> None:
        super()._finish(name, size, digest)
        if _leaves_the_disk(name):
            self._target.upload_staged(self.staged(name), digest)
            self.discard(name)
            (self.root / name).unlink(missing_ok=True)  # The mirror may have read the earlier one.
            self._sent[name] = digest

    def publish(self) -> None:
        for name in [*self._sent, *self._staged]:
            self._target.put(name, self.staged(name) if name in self._staged else None, *self.outputs[name])
        super().publish()

    def __exit__(self, error_type: object = None, *rest: object) -> None:
        super().__exit__()
        if not error_type:
            self._target.delete_staged(self._sent.values())


class _TarInBucket(TarFile):
    def __init__(self, folder: BucketFolder, name: str, size: int) -> None:
        super().__init__(folder.root / name)
        self._folder = folder
        self._name = name
        self.size = size

    @cached_property
    def index(self) -> TarIndex:
        self._folder.download(index_name(self._name))
        return _MirroredIndex(self.path, self._folder.bucket / self._name)


class _MirroredIndex(TarIndex):
    """It lies in the mirror, and its samples are read from the bucket."""

    def __init__(self, path: Path, tar: BucketPath) -> None:
        super().__init__(path)
        self._place = tar

    def _sample(self, key: str, members: list[Member]) -> StoredSample:
        return BucketSample(str(self._place), key, members, self._place)


class _FlowsInBucket(FlowsFile):
    """Each worker has one such file on disk at a time."""

    def __init__(self, folder: BucketFolder, name: str, digests: Digests | None, checksum: str | None) -> None:
        super().__init__(folder.root / name, digests)
        self._folder = folder
        self._name = name
        self._expected = checksum

    def checked_path(self) -> Path:
        scratch = Path(self._folder.scratch.name, str(os.getpid()))
        scratch.mkdir(exist_ok=True)
        path = scratch / digest_value([self._name, self._expected])
        if not path.exists():
            for earlier in scratch.iterdir():
                earlier.unlink()
            self._folder.download(self._name, path)
            if self._expected and digest_file(path) != self._expected:
                path.unlink()
                raise DamagedError(f"{self._folder.bucket / self._name} has changed since it was written.")
        return path
