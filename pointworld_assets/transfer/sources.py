"""Where a release comes from: the Hub at one commit, or a folder laid out like the repository."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from pointworld_assets.workspace.digests import digest_file, digest_value
from pointworld_assets.workspace.errors import NotFoundError, PointWorldError, UsageError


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
        """Those of `expected.listed_files` that exist."""

    @abstractmethod
    def describe(self, path: str) -> str: ...

    @abstractmethod
    def _stream(self, file: RemoteFile, revision: str) -> Generator[bytes, None, None]: ...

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
            raise PointWorldError(f"{self.folder / file.path} is missing. Copy it there and run again.") from None
        with opened:
            while block := opened.read(1 << 20):
                yield block
