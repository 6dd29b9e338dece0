"""Where a release comes from: the Hub at one commit, or a folder or a bucket laid out like the repository."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.ranges import fetch_ranges
from pointworld_assets.transfer.remote import Stat
from pointworld_assets.workspace.errors import NotFoundError, UsageError
from pointworld_assets.workspace.files import digest_file, digest_value, stamp
from pointworld_assets.workspace.settings import Settings, scheme_of
from pointworld_assets.workspace.workers import side_by_side


class RemoteFile(BaseModel):
    """A file at the source, with what it must measure."""

    path: str
    size: int
    sha256: str | None = None


class Repository(NamedTuple):
    """What a source is expected to hold. Files are given as globs."""

    manifest: str
    small_files: tuple[str, ...]
    """A folder's revision is a digest of these."""
    listed_files: tuple[str, ...]
    require_allowed: Callable[[str], None]
    """Raises for a path that must never be fetched."""


class Abilities(NamedTuple):
    """What a kind of source can do. It is known without opening one, which may take a network."""

    on_disk: bool = False
    """Looking at the source's files takes no request."""
    own_copy: bool = False
    """The user has copied the shards that they want there, and parts may still be arriving."""
    rate_limited: bool = False


FOLDER = Abilities(on_disk=True, own_copy=True)
BUCKET = Abilities(own_copy=True)
HUB = Abilities(rate_limited=True)
# Some copiers give a file its full size first and its content after.
SETTLE_SECONDS = 2
LFS_POINTER = b"version https://git-lfs"


def abilities_of(address: str) -> Abilities:
    return {None: FOLDER, "hf": HUB}.get(scheme_of(address), BUCKET)


def has_settled(path: Path | str, least_bytes: int = 0) -> bool:
    size, modified = stamp(path) or (-1, 0)
    return size >= least_bytes and abs(time.time() - modified / 1e9) >= SETTLE_SECONDS


class AbsentFolderError(UsageError):
    """SOURCE is mistyped, or its disk is not mounted."""


class Source(ABC):
    identity: str
    """What a receipt calls this source. Folders all have one name, because they may move."""
    expected: Repository

    @abstractmethod
    def latest_revision(self) -> str: ...

    @abstractmethod
    def listing(self, revision: str) -> list[RemoteFile]:
        """The files of `expected.listed_files` that exist."""

    @abstractmethod
    def describe(self, path: str) -> str: ...

    @abstractmethod
    def _stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]: ...

    def has_arrived(self, file: RemoteFile) -> bool:
        """Whether a part is there in full. A commit on the Hub is whole."""
        return True

    def stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]:
        self.expected.require_allowed(file.path)
        return self._stream(file, revision)


class FolderSource(Source):
    identity = "folder"

    def __init__(self, folder: Path, expected: Repository) -> None:
        self.folder = folder
        self.expected = expected

    def latest_revision(self) -> str:
        if not self.folder.is_dir():
            raise AbsentFolderError(f"SOURCE is {self.folder}, which is not a folder. Check the setting.")
        manifest = self.expected.manifest
        if not (self.folder / manifest).is_file():
            top = Path(manifest).parts[0]
            raise NotFoundError(f"{self.folder} has no {manifest}. SOURCE must be the folder above {top}/.")
        small = [
            (file.path, digest_file(self.folder / file.path)) for file in self._matching(self.expected.small_files)
        ]
        return "folder-" + digest_value([small, [(file.path, file.size) for file in self.listing("")]])[:16]

    def listing(self, revision: str) -> list[RemoteFile]:
        return self._matching(self.expected.listed_files)

    def describe(self, path: str) -> str:
        return str(self.folder / path)

    def has_arrived(self, file: RemoteFile) -> bool:
        if has_settled(self.folder / file.path, file.size):
            return True
        # A Git LFS pointer never grows, and its run says what to do.
        with suppress(OSError), (self.folder / file.path).open("rb") as opened:
            return opened.read(len(LFS_POINTER)) == LFS_POINTER
        return False

    def _matching(self, patterns: tuple[str, ...]) -> list[RemoteFile]:
        return [
            RemoteFile(path=path.relative_to(self.folder).as_posix(), size=path.stat().st_size)
            for pattern in patterns
            for path in sorted(self.folder.glob(pattern))
            if path.is_file()
        ]

    def _stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]:
        try:
            opened = (self.folder / file.path).open("rb", buffering=0)
        except FileNotFoundError:
            raise NotFoundError(f"{self.folder / file.path} is missing. Copy it there and run again.") from None
        with opened:
            while block := opened.read(1 << 20):
                yield block


class BucketSource(Source):
    def __init__(
        self, folder: BucketPath, expected: Repository, settings: Settings, warn: Callable[[str], None]
    ) -> None:
        self.identity = str(folder)
        self.expected = expected
        self._folder = folder
        self._settings = settings
        self._warn = warn
        self._listings: dict[str, dict[str, Stat]] = {}

    def latest_revision(self) -> str:
        files = self._matching(self.expected.listed_files)
        if (manifest := self.expected.manifest) not in files:
            top = Path(manifest).parts[0]
            raise NotFoundError(f"{self._folder} has no {manifest}. SOURCE must be the folder above {top}/.")
        return "bucket-" + digest_value(files)[:16]

    def listing(self, revision: str) -> list[RemoteFile]:
        return [
            RemoteFile(path=path, size=stat.size) for path, stat in self._matching(self.expected.listed_files).items()
        ]

    def describe(self, path: str) -> str:
        return str(self._folder / path)

    def has_arrived(self, file: RemoteFile) -> bool:
        """An object appears whole or not at all. One listing serves all packages."""
        packages = Path(file.path).parents[1].as_posix()
        if packages not in self._listings:
            self._listings[packages] = (self._folder / packages).listing()
        return file.path.removeprefix(f"{packages}/") in self._listings[packages]

    def _matching(self, patterns: tuple[str, ...]) -> dict[str, Stat]:
        def matches(pattern: str) -> dict[str, Stat]:
            folder, slash, names = pattern.rpartition("/")
            listed = (self._folder / folder if folder else self._folder).listing(deep=False)
            return {folder + slash + name: stat for name, stat in listed.items() if fnmatchcase(name, names)}

        return {path: stat for found in side_by_side(matches, patterns) for path, stat in found.items()}

    def _stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]:
        part = (self._folder / file.path).for_download(self._settings, self._warn)
        if not (stat := part.stat()):
            raise NotFoundError(f"{part} is missing. Copy it there and run again.")

        def read(
            start: int, end: int | None, on_answer: Callable[[bool], None], is_wanted: Callable[[], bool]
        ) -> Generator[bytes, None, None]:
            on_answer(True)
            return part.blocks(start, stat.size if end is None else end)

        return fetch_ranges(read, stat.size, self._settings.connections)
