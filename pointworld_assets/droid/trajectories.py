"""Where raw DROID's `trajectory.h5` files are: in a folder, or behind a URL or in a bucket and then cached."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pointworld_assets.droid.calibration import read_calibration
from pointworld_assets.droid.ids import episode_path
from pointworld_assets.droid.recording import Recording, read_recording
from pointworld_assets.transfer.bucket_clients import EXTRAS
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.errors import (
    DamagedError,
    NotFoundError,
    OfflineError,
    PointWorldError,
    RecordingError,
    RepeatingError,
    TooLargeError,
    UsageError,
    without_secrets,
)
from pointworld_assets.workspace.files import digest_file, digest_value, stamp
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import scheme_of
from pointworld_assets.workspace.workers import start_all

MOST_TRAJECTORY_BYTES = 500_000_000
USUAL_TRAJECTORY_BYTES = 1_350_000
_FETCH_THREADS = 8
_RLDS_PATTERNS = ("*.tfrecord*", "[0-9]*/*.tfrecord*", "droid*/[0-9]*/*.tfrecord*")


def trajectory_name(scene_path: str) -> str | None:
    """`<lab>/<outcome>/<date>/<folder>/trajectory.h5`, or None if `scene_path` has no such tail."""
    folder = episode_path(scene_path) or ""
    unsafe = (part in ("", ".", "..") or not part.isprintable() or len(part) > 200 for part in folder.split("/"))
    return None if any(unsafe) else f"{folder}/trajectory.h5"


def stated_trajectory(root: Path, uuid: str) -> str | None:
    """As the episode's cameras file has it. The gate goes by the flows file."""
    with suppress(DamagedError, FileNotFoundError):
        return trajectory_name(read_calibration(root, uuid, with_poses=False).scene_path)
    return None


class SeenFile(NamedTuple):
    size: int
    modified: int
    digest: str


@dataclass
class _Room:
    """The disk space that some downloads share."""

    admit: Callable[[int], None] = lambda size: None
    """Takes a new file's size, and raises unless there is room for it."""
    settle: Callable[[int], None] = lambda size: None
    """Takes that size again, once the file is in place."""
    downloads: list[Future[None]] = field(default_factory=list)
    is_open: bool = True


class Trajectories:
    def __init__(self, home: Home, say: Callable[[str], None] = lambda message: None) -> None:
        self._home = home
        self._say = say
        self._room = _Room()
        self._too_large: set[str] = set()
        self._url = home.settings.trajectories.rstrip("/")
        self.address = without_secrets(self._url)
        self._on_web = scheme_of(self._url) in ("http", "https")
        self.disabled = self.address == "none"
        self.remote = bool(scheme_of(self._url))
        self.identity = self.address if self.remote or self.disabled else "folder"
        self._cache = f"trajectories/{digest_value(self._url)[:8]}"
        self._begun: dict[str, Future[None]] = {}
        self.touched: dict[str, SeenFile] = {}
        """The files that `first_replaced` found with a new time and the same content."""

    def validate(self) -> None:
        if self.remote and not self._on_web:
            if scheme_of(self._url) not in EXTRAS:
                raise UsageError(
                    f"TRAJECTORIES cannot be {self.address}. Give https://, s3://, gs://, a folder or none."
                )
            BucketPath.parse(self._url, self._home.settings)
        if self.remote or self.disabled:
            return
        folder = Path(self.address)
        if not folder.is_dir():
            raise UsageError(f"TRAJECTORIES is {folder}, which is not a folder. Give a folder, a URL or none.")
        has_rlds = any(any(folder.glob(pattern)) for pattern in _RLDS_PATTERNS)
        if has_rlds and not any(folder.glob("*/*/*/*/trajectory.h5")):
            raise UsageError(
                f"TRAJECTORIES is {folder}, which holds the RLDS edition of DROID (*.tfrecord). That edition has no "
                "trajectory.h5. Give a copy of raw DROID, or unset TRAJECTORIES to use the public bucket."
            )

    def cache_name(self, name: str) -> str:
        return f"{self._cache}/{name}"

    def local_path(self, name: str) -> str:
        if self.remote:
            return f"{self._home.root}/{self.cache_name(name)}"
        path = f"{self.address}/{name}"
        # On Windows, gsutil saves each ":" as "$1".
        if ":" in name and not os.path.exists(path):
            renamed = f"{self.address}/{name.replace(':', '$1')}"
            return renamed if os.path.exists(renamed) else path
        return path

    def read(self, name: str) -> Recording:
        if name in self._too_large:
            raise DamagedError(f"the trajectory is larger than the limit of {MOST_TRAJECTORY_BYTES:,} bytes ({name})")
        try:
            return read_recording(self.local_path(name))
        except DamagedError as error:
            raise DamagedError(f"{error} ({name})") from error

    def forget(self, names: Iterable[str]) -> None:
        """For unreadable files. A server's may have come garbled, so it is asked again next time."""
        for name in names if self.remote else ():
            Path(self.local_path(name)).unlink(missing_ok=True)

    def first_replaced(self, seen: Mapping[str, SeenFile | None]) -> str | None:
        """A file that appeared, vanished or changed since it was `seen`. A server's files are taken to be fixed."""
        for name, then in seen.items() if self.identity == "folder" else ():
            if then and self._has_stamp(name, (then.size, then.modified)):
                continue
            now = self.identify(name)
            if (now and now.digest) != (then and then.digest):
                return name
            if now:
                self.touched[name] = now
        return None

    def _has_stamp(self, name: str, expected: tuple[int, int]) -> bool:
        # The plain path first: this runs for every episode in every `status`.
        return stamp(f"{self.address}/{name}") == expected or stamp(self.local_path(name)) == expected

    def identify(self, name: str) -> SeenFile | None:
        path = self.local_path(name)
        try:
            return SeenFile(*found, digest_file(path)) if (found := stamp(path)) else None
        except OSError:
            return None

    @contextmanager
    def admitted_by(self, admit: Callable[[int], None], settle: Callable[[int], None]) -> Iterator[None]:
        """Under a budget, the downloads that begin in this block must be admitted, and write nothing after its end."""
        if not self._home.settings.disk_budget:
            yield
            return
        outer, self._room = self._room, _Room(admit, settle)
        try:
            yield
            pending = [download for download in self._room.downloads if not download.cancelled()]
            with suppress(PointWorldError, OSError):  # Whoever needs the file is told.
                _wait_for(pending, len(pending))
        finally:
            self._room.is_open = False
            for download in self._room.downloads:
                download.cancel()
            unfinished = {one for one in self._room.downloads if one.cancelled() or not one.done()}
            self._begun = {name: download for name, download in self._begun.items() if download not in unfinished}
            self._room = outer

    def begin_fetching(self, scope: str, names: Iterable[str], refresh: bool = False) -> None:
        """Start bringing remote files into the cache. `fetch` tells how that went."""
        if not self.remote:
            return
        needed = [n for n in names if n not in self._begun and (refresh or not os.path.exists(self.local_path(n)))]
        jobs = [partial(self._download, self._fetcher, self._room, scope, name) for name in needed]
        downloads = start_all(jobs, _FETCH_THREADS)
        self._begun.update(zip(needed, downloads, strict=True))
        self._room.downloads += downloads

    def fetch(self, scope: str, names: list[str], refresh: bool = False) -> None:
        """Bring remote files into the cache. Those that do not exist stay absent; any other failure raises."""
        if all(name in self._begun and self._begun[name].done() and self._begun[name].exception() for name in names):
            for name in names:  # The network may have been away when they were begun.
                del self._begun[name]
        self.begin_fetching(scope, names, refresh)
        futures = [self._begun.pop(name) for name in names if name in self._begun]
        try:
            _wait_for(futures, len(names))
        finally:
            for future in futures:
                future.cancel()

    @cached_property
    def _fetcher(self) -> Callable[[str], bytes]:
        settings = self._home.settings
        if not self._on_web:
            bucket, say = BucketPath.parse(self._url, settings), cache(self._say)
            return lambda name: (bucket / name).for_download(settings, say).fetch(MOST_TRAJECTORY_BYTES)
        from pointworld_assets.transfer.network import Network

        advice = "Check TRAJECTORIES: it must be readable without signing in. Or give a local copy."
        network = Network(settings, advice, warn=self._say)
        return lambda name: network.fetch(f"{self._url}/{quote(name)}", MOST_TRAJECTORY_BYTES)

    def _download(self, fetcher: Callable[[str], bytes], room: _Room, scope: str, name: str) -> None:
        try:
            content = fetcher(name)
        except (NotFoundError, TooLargeError) as error:
            if isinstance(error, TooLargeError):
                self._too_large.add(name)
            Path(self.local_path(name)).unlink(missing_ok=True)
            return
        # Not the shard's own lock, which the download that runs meanwhile holds.
        with self._home.staging(f"{scope}-trajectories") as staging:
            if not room.is_open:
                raise RecordingError(f"The download of {name} was given up.")
            added = 0 if os.path.exists(self.local_path(name)) else len(content)  # A copy is counted already.
            room.admit(added)
            staging.write(self.cache_name(name), content)
            staging.publish()
            room.settle(added)


def _wait_for(downloads: list[Future[None]], wanted: int) -> None:
    """If the first few all fail, the server is at fault and not a recording. Of one alone, that is seldom known."""
    failures: list[PointWorldError] = []
    for number, download in enumerate(downloads, 1):
        try:
            download.result()
        except (RepeatingError, UsageError):
            raise
        except PointWorldError as error:
            failures.append(error)
            is_sample = number == min(wanted, _FETCH_THREADS) and (number > 1 or isinstance(error, OfflineError))
            if is_sample and len(failures) == number:
                raise
    if failures:
        raise RecordingError(str(failures[0]))
