"""Packages, restored in one pass: stream the parts, hash, decompress and unpack to staging."""

import hashlib
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, cast

import zstandard

from pointworld_assets.transfer.sources import LFS_POINTER, RemoteFile, Source
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.workers import read_ahead

Progress = Callable[[int, int], None]
"""Told the bytes done and the bytes in all."""

_BLOCK = 1 << 20
_MOST_HEADER_BYTES = 1 << 16
_MOST_FOLDER_MEMBERS = 100
_MOST_TRAILING_BYTES = 1 << 24
_LONGEST_WINDOW = 1 << 31


def verified_blocks(
    source: Source, revision: str, files: list[RemoteFile], progress: Progress | None = None
) -> Generator[bytes, None, None]:
    """The files' bytes in order. Raises after a file whose size or checksum is wrong."""
    done, total = 0, sum(file.size for file in files)
    for file in files:
        digest, size = hashlib.sha256(), 0
        with closing(source.stream(file, revision)) as blocks:
            for block in blocks:
                if not size and block.startswith(LFS_POINTER):
                    raise DamagedError(
                        f"{source.describe(file.path)} is a Git LFS pointer, not the file. Run `git lfs pull` there."
                    )
                size += len(block)
                if size > file.size:
                    break
                digest.update(block)
                done += len(block)
                if progress:
                    progress(done, total)
                yield block
        if size != file.size:
            cause = f"it has {'over ' if size > file.size else ''}{min(size, file.size)} bytes, not {file.size}"
        elif file.sha256 and digest.hexdigest() != file.sha256:
            cause = f"its sha256 checksum is {digest.hexdigest()}, not {file.sha256}"
        else:
            continue
        raise DamagedError(f"{source.describe(file.path)} is damaged: {cause}. Fetch it anew and run again.")


def unpack(
    blocks: Generator[bytes, None, None],
    origin: str,
    staging: Staging,
    *,
    folder: str,
    most_bytes: int,
    destination: Callable[[str], str | None],
    on_staged: Callable[[str], None] = lambda name: None,
) -> set[str]:
    """Stage each file in `folder` at its `destination`, or skip it on None. Returns all their names."""
    with closing(read_ahead(blocks)) as ahead:  # The next blocks are fetched and hashed while one is decompressed.
        packed = _Packed(ahead)
        try:
            names = _unpack_members(_Decompressed(packed), staging, folder, most_bytes, destination, on_staged)
        except (zstandard.ZstdError, tarfile.TarError, RecursionError) as error:
            packed.drain()  # A wrong checksum is the better explanation, if there is one.
            raise DamagedError(f"{origin} is damaged or unsafe: {error}. Fetch it anew and run again.") from None
        packed.drain()
    return names


class _Packed:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks

    def read(self, _size: int = -1) -> bytes:
        return next(self._blocks, b"")

    def drain(self) -> None:
        while self.read():
            pass


class _Decompressed:
    """The tar stream. `tarfile` reads the headers from it, and contents bypass `tarfile` to save two copies."""

    def __init__(self, packed: _Packed) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_LONGEST_WINDOW)
        self._reader = decompressor.stream_reader(cast(Any, packed), read_across_frames=True, closefd=False)
        self._buffer = memoryview(bytearray(_BLOCK))
        self.tell = self._reader.tell

    def read(self, size: int) -> bytes:
        if size > _MOST_HEADER_BYTES:
            raise tarfile.TarError(f"it has a header of {size} bytes")
        return b"".join(bytes(block) for block in self.blocks(size))

    def seek(self, position: int) -> None:
        self.read(position - self.tell())

    def blocks(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            count = self._reader.readinto(self._buffer[:size])
            if not count:
                raise tarfile.TarError("it ends too early")
            size -= count
            yield self._buffer[:count]

    def finish(self) -> None:
        """Read on to the frame's own checksum."""
        end = self.tell() + _MOST_TRAILING_BYTES
        while self._reader.readinto(self._buffer):
            if self.tell() > end:
                raise tarfile.TarError("it goes on after the end of its tar")


def _unpack_members(
    stream: _Decompressed,
    staging: Staging,
    folder: str,
    most_bytes: int,
    destination: Callable[[str], str | None],
    on_staged: Callable[[str], None],
) -> set[str]:
    names: set[str] = set()
    total = folders = 0
    with tarfile.open(fileobj=cast(Any, stream), mode="r:") as archive:
        for member in archive:
            name = member.name.removeprefix("./")
            if member.isdir() and (name in ("", ".") or f"{folder}/".startswith(f"{name}/")):
                folders += 1
                if folders > _MOST_FOLDER_MEMBERS:
                    raise tarfile.TarError(f"it repeats the folder {name!r}")
                continue
            if not member.isreg() or member.issparse():
                raise tarfile.TarError(f"its member {name!r} is a link, device or folder, not a plain file")
            if name.rpartition("/")[0] != folder or name.endswith(("/", "/.", "/..")):
                raise tarfile.TarError(f"its member {name!r} lies outside {folder}/")
            if name in names:
                raise tarfile.TarError(f"it holds {name!r} twice")
            names.add(name)
            total += member.size
            if total > most_bytes:
                raise tarfile.TarError(f"it unpacks to more than the stated size of {most_bytes} bytes")
            if target := destination(name):
                with staging.open(target) as file:
                    for block in stream.blocks(member.size):
                        file.write(block)
                on_staged(target)
            else:
                for _ in stream.blocks(member.size):
                    pass
    stream.finish()
    return names
