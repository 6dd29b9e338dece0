"""A copy of a repository in an object store."""

from collections.abc import Callable, Generator
from fnmatch import fnmatchcase
from pathlib import Path

from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.ranges import fetch_ranges
from pointworld_assets.transfer.remote import Stat
from pointworld_assets.transfer.sources import RemoteFile, Repository, Source
from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import NotFoundError, PointWorldError


class BucketSource(Source):
    def __init__(self, folder: BucketPath, expected: Repository, connections: int) -> None:
        self.identity = str(folder)
        self.expected = expected
        self._folder = folder
        self._connections = connections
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
        part = self._folder / file.path
        if not (stat := part.stat()):
            raise PointWorldError(f"{part} is missing. Copy it there and run again.")

        def read(start: int, end: int | None, on_answer: Callable[[bool], None]) -> Generator[bytes, None, None]:
            on_answer(True)
            return part.blocks(start, stat.size if end is None else end)

        return fetch_ranges(read, stat.size, self._connections)
