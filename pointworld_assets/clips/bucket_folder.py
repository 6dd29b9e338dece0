"""An output folder in a bucket.

It is worked on through a mirror on disk, which holds the receipts and the other small files. Tars and flows files
leave the disk as soon as they are written. They wait in the bucket under their digests, so that a failure replaces
nothing and a second try uploads nothing twice.
"""

import fnmatch
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import zstandard

from pointworld_assets.training.bucket_index import IndexSummary
from pointworld_assets.training.folder import CLAIM, WHOLE, Whole
from pointworld_assets.training.layout import METADATA_GLOB
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.digests import digest_file
from pointworld_assets.workspace.errors import DamagedError, NotFoundError, UsageError
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.store import Receipt, Store
from pointworld_assets.workspace.text import some_of

_PLACE = "bucket.json"
_LARGE = (".tar", ".h5")
_MARKS_OF_WHOLENESS = (METADATA_GLOB, "report.json")
"""Other programs go by these, so they are held back until the folder is whole."""


class _Claim(Record):
    kind: str


class _Place(Record):
    address: str


class BucketFolder(Store):
    def __init__(self, mirror: Path, kind: str, bucket: BucketPath) -> None:
        super().__init__(mirror, mirror / f".pointworld-{kind}")
        self.bucket = bucket
        self._kind = kind
        self._sizes: dict[str, int] = {}
        self._sealed = False

    @property
    def address(self) -> str:
        return str(self.bucket)

    def claim(self) -> None:
        claim, names = _Claim(kind=self._kind).to_bytes(), self.bucket.listing()
        if names and (CLAIM not in names or (self.bucket / CLAIM).read() != claim):
            raise UsageError(
                f"{self.bucket} holds other objects ({some_of(list(names))}) and is not a {self._kind}'s folder. "
                "Choose a new or empty prefix."
            )
        if not names:
            (self.bucket / CLAIM).write(claim)
        _Place(address=self.address).save(self.bookkeeping / _PLACE)
        self.refresh()

    def refresh(self) -> None:
        """The bucket is the truth: another machine may have written to it."""
        self._sizes = {name: stat.size for name, stat in self.bucket.listing().items()}
        self._sealed = True
        kept = tuple(f"{self.bookkeeping.name}/{folder}/" for folder in ("receipts", "rows"))
        for path in [path for folder in kept for path in (self.root / folder).rglob("*") if path.is_file()]:
            path.unlink()

        def copy(name: str) -> None:
            with suppress(NotFoundError):
                self._copy_to_mirror(name)

        side_by_side(copy, [name for name in self._sizes if name.startswith(kept) and ".." not in name.split("/")])

    def seal(self) -> None:
        """Mark it whole, last of all."""
        self._sizes = {name: stat.size for name, stat in self.bucket.listing().items()}
        receipts = [self.receipt(scope, step) for scope in self.scopes() for step in self.steps(scope)]
        for receipt in receipts:
            if harm := self.why_outdated(receipt, receipt.inputs if receipt else {}):
                raise DamagedError(f"{self.bucket} is not whole: {harm}. Run the command again.")
        files = {name: digest for r in receipts if r for name, (_, digest) in r.outputs.items()}
        small = [name for name in files if not name.endswith(_LARGE)]
        side_by_side(lambda name: self._bring(name, files[name]), small)
        tars = {name: IndexSummary.of(self.root / name) for name in sorted(files) if name.endswith(".tar")}
        side_by_side(self._delete_object, [name for name in self._sizes if name.startswith(self._waiting(""))])
        for pattern in _MARKS_OF_WHOLENESS:
            side_by_side(
                lambda name: (self.bucket / name).write((self.root / name).read_bytes()), fnmatch.filter(small, pattern)
            )
        (self.bucket / WHOLE).write(zstandard.compress(Whole(tars=tars).to_bytes()))

    def bring_back(self, receipt: Receipt) -> None:
        """Put a receipt's files in the mirror, as far as they are sound."""
        for name, (_, digest) in receipt.outputs.items():
            with suppress(NotFoundError, DamagedError):
                self._bring(name, digest)

    def holds(self, name: str) -> bool:
        return self._object(name) in self._sizes

    def why_lost(self, receipt: Receipt) -> str | None:
        lost = (name for name, (size, _) in receipt.outputs.items() if self._sizes.get(self._object(name)) != size)
        return next((f"{name} is missing or has the wrong size" for name in lost), None)

    def delete(self, name: str) -> None:
        if self.holds(name):
            self._unseal()
            self._delete_object(self._object(name))
        super().delete(name)

    def send_ahead(self, file: Path, digest: str) -> None:
        size, name = file.stat().st_size, self._waiting(digest)
        if self._sizes.get(name) != size:
            (self.bucket / name).upload(file)
            self._sizes[name] = size

    def put(self, name: str, file: Path | None, size: int, digest: str) -> None:
        """Without a file, it was sent ahead."""
        self._unseal()
        if file:
            (self.bucket / self._object(name)).write(file.read_bytes())
        else:
            (self.bucket / self._waiting(digest)).copy_to(self.bucket / name)
        self._sizes[self._object(name)] = size

    def publish(self, scope: str, step: str, staging: Staging, *arguments: Any, **options: Any) -> Receipt:
        receipt = super().publish(scope, step, staging, *arguments, **options)
        waiting = {self._waiting(digest) for _, digest in receipt.outputs.values()}
        side_by_side(self._delete_object, waiting & self._sizes.keys())
        return receipt

    def _staging(self, folder: Path) -> Staging:
        return _Upload(self, folder)

    def _matching(self, pattern: str) -> list[str]:
        return fnmatch.filter(self._sizes, pattern)

    def _unseal(self) -> None:
        if self._sealed:
            self._delete_object(WHOLE)
            side_by_side(self._delete_object, [name for marks in _MARKS_OF_WHOLENESS for name in self._matching(marks)])
            self._sealed = False

    def _object(self, name: str) -> str:
        held = any(fnmatchcase(name, pattern) for pattern in _MARKS_OF_WHOLENESS)
        return f"{self.bookkeeping.name}/held/{name}" if held else name

    def _waiting(self, digest: str) -> str:
        return f"{self.bookkeeping.name}/waiting/{digest}"

    def _delete_object(self, name: str) -> None:
        (self.bucket / name).delete()
        self._sizes.pop(name, None)

    def _bring(self, name: str, digest: str) -> None:
        path = self.root / name
        if not path.exists() or digest_file(path) != digest:
            self._copy_to_mirror(name)
            if digest_file(path) != digest:
                path.unlink()
                self._delete_object(self._object(name))
                raise DamagedError(f"{self.bucket / name} was damaged. Run the command again, which replaces it.")

    def _copy_to_mirror(self, name: str) -> None:
        path, stored = self.root / name, self._object(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines((self.bucket / stored).blocks(0, self._sizes.get(stored, 0)))


class _Upload(Staging):
    def __init__(self, folder: BucketFolder, staging: Path) -> None:
        super().__init__(folder.root, staging)
        self._target = folder
        self._sent: list[str] = []
        self.durable = False

    def _finish(self, name: str, size: int, digest: str) -> None:
        super()._finish(name, size, digest)
        if name.endswith(_LARGE):
            self._target.send_ahead(self.staged(name), digest)
            self.discard(name)
            self._sent.append(name)

    def publish(self) -> None:
        for name in [*self._sent, *self._staged]:
            self._target.put(name, self._staged.get(name), *self.outputs[name])
        self._sent.clear()
        super().publish()


class Mirrored(Store):
    """What the home remembers of a folder in a bucket, for `lineage` and the UI. It asks the bucket nothing."""

    @property
    def address(self) -> str:
        place = _Place.load_if_sound(self.bookkeeping / _PLACE)
        return place.address if place else str(self.root)

    def why_lost(self, receipt: Receipt) -> str | None:
        return None
