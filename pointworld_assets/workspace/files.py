"""Hashing files, and the one way to write them: to a staging name, synced, then renamed.

Receipts use XXH3-128, which finds damage at many times the speed of SHA-256. That is kept for what outside parties
check: package parts and snapshot blobs.
"""

import ctypes
import errno
import fcntl
import json
import mmap
import os
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128

from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.text import format_bytes

Bytes = bytes | bytearray | memoryview
_DIRECT = getattr(os, "O_DIRECT", 0)
_BUFFER_BYTES = 4 << 20
Outputs = dict[str, tuple[int, str]]
"""Size and digest by path, relative to the root."""


_LITTER = {
    ".DS_Store",
    ".Spotlight-V100",
    ".Trashes",
    ".fseventsd",
    ".directory",
    "Thumbs.db",
    "desktop.ini",
    "lost+found",
}
_SYNC_THREADS = 4
_MOST_SINGLE_SYNCS = 1000
"""Past so many files, syncing their whole filesystem once costs less."""
_SYNCFS = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)


def digest_bytes(content: Bytes) -> str:
    return xxh3_128(content).hexdigest()


def digest_value(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path | str) -> str:
    digest = xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_litter(name: str) -> bool:
    """What a file manager or a filesystem leaves in any folder, unasked."""
    return name in _LITTER or name.startswith("._")


def names_in(folder: Path) -> list[str]:
    """In order, and without litter."""
    return sorted(name for name in os.listdir(folder) if not is_litter(name))


def stamp(path: Path | str) -> tuple[int, int] | None:
    """Size and modification time, or None without the file: a cheap sign that it changed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def tree_size(folder: Path | str, but: tuple[str, ...] = ()) -> int:
    """`but` leaves out the files whose names end so."""
    total = 0
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += tree_size(entry.path, but)
            elif not entry.name.endswith(but):
                with suppress(FileNotFoundError):
                    total += entry.stat().st_size
    return total


class UncachedFile:
    """Fills one aligned buffer while the other is written. Where direct writes are refused, it makes plain ones."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, _DIRECT)
        self._filling, self._other = _aligned_buffer(), _aligned_buffer()
        self._used = 0
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def write(self, content: Bytes) -> int:
        rest = memoryview(content)
        while len(rest) >= (room := _BUFFER_BYTES - self._used):
            self._filling[self._used :], rest = rest[:room], rest[room:]
            self._wait()
            self._writing = self._writer.submit(self._write_all, self._filling)
            self._filling, self._other, self._used = self._other, self._filling, 0
        self._filling[self._used : self._used + len(rest)] = rest
        self._used += len(rest)
        return len(content)

    def close(self) -> None:
        try:
            self._wait()
            self._write_all(self._filling[: self._used])
        finally:
            self._writer.shutdown()
            os.close(self._descriptor)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write_all(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except OSError as error:
                # A direct write must be whole blocks, which the last is not; some filesystems take none.
                if error.errno != errno.EINVAL or not fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & _DIRECT:
                    raise
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)


def _aligned_buffer() -> memoryview:
    memory = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # The kernel then pins a few pages per write, not thousands.
    return memoryview(memory)


class StagedFile:
    """A file being written, hashed as it goes. An error names its target."""

    def __init__(self, path: str, target: str, cached: bool) -> None:
        self._file = open(path, "wb") if cached else UncachedFile(path)  # noqa: SIM115 - `Staging.open` closes it
        self._target = target
        self.digest = xxh3_128()
        self.size = 0

    def write(self, content: Bytes) -> None:
        self.digest.update(content)
        try:
            self.size += self._file.write(content)
        except OSError as error:
            raise self._naming_target(error) from error

    def close(self) -> None:
        try:
            self._file.close()
        except OSError as error:
            raise self._naming_target(error) from error

    def _naming_target(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror, self._target)


class Staging:
    """Files bound for `root`, held in `folder` until `publish`. The caller must own `folder`."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.root = root
        self.folder = folder
        self.outputs: Outputs = {}
        self.durable = True
        """If false, files are published unsynced, and a crash of the machine may leave them wrong."""
        self._staged: dict[str, str] = {}
        """As text, since a release has tens of thousands of small files."""
        self._syncs: deque[Future[None]] = deque()
        self._has_unsynced = False
        self._last: str | None = None
        # Each file is synced while the next is produced. The last needs no thread, and most stagings have just one.
        self._syncer = ThreadPoolExecutor(_SYNC_THREADS)

    def __enter__(self) -> "Staging":
        clear_staging(self.folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(error.errno, f"cannot write here ({error.strerror})", str(self.root)) from error
        return self

    def __exit__(self, *_: object) -> None:
        self._syncer.shutdown(cancel_futures=True)
        clear_staging(self.folder)

    @contextmanager
    def open(self, name: str, cached: bool = True) -> Iterator[StagedFile]:
        file = StagedFile(self._reserve(name), f"{self.root}/{name}", cached)
        try:
            yield file
        finally:
            file.close()
        self._finish(name, file.size, file.digest.hexdigest())

    def write(self, name: str, content: Bytes) -> None:
        with self.open(name) as file:
            file.write(content)

    @contextmanager
    def path(self, name: str) -> Iterator[Path]:
        """A path to fill, for libraries that open their own files."""
        path = Path(self._reserve(name))
        yield path
        self._finish(name, path.stat().st_size, digest_file(path))

    def link(self, name: str, path: Path, digest: str) -> bool:
        """Stage a file that has this digest without copying it. False if the filesystem cannot."""
        try:
            os.link(path, self._reserve(name))
        except OSError:
            del self._staged[name]
            return False
        self._finish(name, path.stat().st_size, digest)
        return True

    def staged(self, name: str) -> Path:
        return Path(self._staged[name])

    def rename(self, name: str, new_name: str) -> None:
        self._staged[new_name] = self._staged.pop(name)

    def discard(self, name: str) -> None:
        """Delete a staged file. Its size and digest stay in `outputs`."""
        self.sync()
        os.unlink(self._staged.pop(name))

    def sync(self) -> None:
        if self._last:
            _sync(self._last)
            self._last = None
        while self._syncs:
            self._syncs.popleft().result()
        if self._has_unsynced:
            _sync_filesystem(self.folder)
            self._has_unsynced = False

    def publish(self) -> None:
        """Move what is staged into place, in the order it was opened."""
        self.sync()
        folders = [self.root / name for name in set(map(os.path.dirname, self._staged))]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for name, path in self._staged.items():
            move_file(path, f"{self.root}/{name}")
        self._staged.clear()
        for folder in folders:
            _sync(folder)

    def _reserve(self, name: str) -> str:
        self._begin_syncing()
        if name in self._staged:  # It may be a link, and writing to that would change the original.
            self.sync()
            self.staged(name).unlink(missing_ok=True)
        # No glob for tars or tables matches it, and a second writer of a lone file cannot publish it.
        return self._staged.setdefault(name, f"{self.folder}/{os.urandom(8).hex()}.partial")

    def _finish(self, name: str, size: int, digest: str) -> None:
        self.outputs[name] = (size, digest)
        self._begin_syncing()
        if self.durable and len(self.outputs) > _MOST_SINGLE_SYNCS and _SYNCFS:
            self._has_unsynced = True
        elif self.durable:
            self._last = self._staged[name]

    def _begin_syncing(self) -> None:
        if self._last:
            self._syncs.append(self._syncer.submit(_sync, self._last))
            self._last = None


def clear_staging(folder: Path) -> None:
    """Remove staged files and nothing else: the folder stays if somebody put their own there."""
    with suppress(OSError):
        for path in list(folder.glob("[0-9a-f]" * 16 + ".partial")):
            path.unlink(missing_ok=True)
        folder.rmdir()


def staging_beside(path: Path) -> Staging:
    """Staging for a lone file. Its name is fixed, so the next write clears what a kill left."""
    return Staging(path.parent, path.with_name(f".{path.name}.partial"))


def write_atomic(path: Path, content: Bytes) -> None:
    with staging_beside(path) as staging:
        staging.write(path.name, content)
        staging.publish()


def remove_durably(path: Path) -> None:
    path.unlink()
    _sync(path.parent)


def remove_empty_folders(folder: Path) -> None:
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def boot_id() -> str | None:
    """While it stays the same, files that were not synced read as they were written."""
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else None


def free_space(folder: Path) -> int:
    """On the disk that the folder is on, or would be made on."""
    return shutil.disk_usage(_nearest(folder)).free


def disk_of(folder: Path) -> int:
    return _nearest(folder).stat().st_dev


def _nearest(folder: Path) -> Path:
    return next(filter(Path.exists, (folder, *folder.absolute().parents)))


def require_free_space(folder: Path, needed: int, purpose: str) -> None:
    free = free_space(folder)
    if free < needed:
        raise PointWorldError(
            f"Not enough disk space for {purpose}: it needs {format_bytes(needed)} and {format_bytes(free)} "
            "is free. Free some space, or choose a folder on a larger disk."
        )


def move_file(path: Path | str, target: Path | str) -> None:
    try:
        os.replace(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The target's folder is a link to another disk.
        with staging_beside(Path(target)) as staging:
            with staging.path(Path(target).name) as copy:
                shutil.copyfile(path, copy)
            staging.publish()
        os.unlink(path)


def _sync_filesystem(folder: Path) -> None:
    assert _SYNCFS
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if _SYNCFS(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(descriptor)


def _sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
