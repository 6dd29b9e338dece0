"""Where a release comes from: the Hub at one commit, or a folder laid out like the repository."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from pointworld_assets.release.manifest import DEPTH_REFUSAL, MANIFEST_PATH, RemoteFile, is_depth
from pointworld_assets.workspace.digests import digest_file, digest_value
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import CAMERAS
from pointworld_assets.workspace.settings import Settings

CONFIDENCE = "droid/confidence"
SMALL_FILES = (MANIFEST_PATH, "LICENSE*", f"{CAMERAS}/package.tar.zst.part-[0-9][0-9][0-9][0-9]")
LISTED_FILES = (*SMALL_FILES, f"{CONFIDENCE}/package.tar.zst.part-[0-9][0-9][0-9][0-9]")
_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(\S+?))?/?")


class Source(ABC):
    identity: str
    """What a receipt calls this source. Folders all have one name, because they may move."""

    @abstractmethod
    def latest_revision(self) -> str: ...

    @abstractmethod
    def listing(self, revision: str) -> list[RemoteFile]:
        """The files that match `LISTED_FILES`."""

    @abstractmethod
    def describe(self, path: str) -> str: ...

    @abstractmethod
    def _stream(self, path: str, revision: str) -> Iterator[bytes]: ...

    def stream(self, path: str, revision: str) -> Iterator[bytes]:
        if is_depth(path):
            raise UsageError(DEPTH_REFUSAL)
        return self._stream(path, revision)


class FolderSource(Source):
    identity = "folder"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest_revision(self) -> str:
        if not self.folder.is_dir():
            raise UsageError(f"SOURCE is {self.folder}, which is not a folder. Check the setting.")
        if not (self.folder / MANIFEST_PATH).is_file():
            raise PointWorldError(f"{self.folder} has no {MANIFEST_PATH}. SOURCE must be the folder above droid/.")
        small = [(file.path, digest_file(self.folder / file.path)) for file in self._matching(SMALL_FILES)]
        return "folder-" + digest_value([small, [(file.path, file.size) for file in self.listing("")]])[:16]

    def listing(self, revision: str) -> list[RemoteFile]:
        return self._matching(LISTED_FILES)

    def describe(self, path: str) -> str:
        return str(self.folder / path)

    def _matching(self, patterns: tuple[str, ...]) -> list[RemoteFile]:
        return [
            RemoteFile(path=path.relative_to(self.folder).as_posix(), size=path.stat().st_size)
            for pattern in patterns
            for path in sorted(self.folder.glob(pattern))
            if path.is_file()
        ]

    def _stream(self, path: str, revision: str) -> Iterator[bytes]:
        try:
            file = (self.folder / path).open("rb", buffering=0)
        except FileNotFoundError:
            raise PointWorldError(f"{self.folder / path} is missing. Copy it there and run again.") from None
        with file:
            while block := file.read(1 << 20):
                yield block


def open_source(address: str, settings: Settings) -> Source:
    if is_depth(address if "://" in address else Path(address).name):
        raise UsageError(DEPTH_REFUSAL)
    if "://" not in address:
        return FolderSource(Path(address))
    match = _HUB.fullmatch(address)
    if not match:
        raise UsageError(f"SOURCE cannot be {address!r}. Give hf://datasets/OWNER/NAME[@REVISION] or a folder.")
    from pointworld_assets.release.hub import HubSource

    return HubSource(match[1], match[2], settings)
