"""Packages, restored in one pass: stream the parts, hash, decompress and hand on each file."""

import hashlib
import tarfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, cast

import zstandard

from pointworld_assets.transfer.sources import LFS_POINTER, RemoteFile, Source
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import Staging
from pointworld_assets.workspace.text import encodable
from pointworld_assets.workspace.workers import read_ahead

Progress = Callable[[int, int], None]
"""Told the bytes done and the bytes in all."""
Receiver = Callable[[str, int, Iterator[memoryview]], None]
"""Takes a file's name, its size and all its blocks. A block is valid until the next is asked for."""

_BLOCK = 1 << 20
_MOST_HEADER_BYTES = 1 << 16
_MOST_OTHER_MEMBERS = 200_000
_MOST_NAME_LENGTH = 255
_MOST_OTHER_BYTES = 1 << 30
_MOST_TRAILING_BYTES = 1 << 24
_LONGEST_WINDOW = 1 << 31


class Contents(NamedTuple):
    """What a package is expected to hold. Any other file in it is passed over."""

    expects: Callable[[str], object]
    most_bytes: int
    """Of the expected files together."""
    destination: Callable[[str], str | None] = lambda name: name
    """The name under which an expected file is received, or None if it is not wanted."""


class Unpacked(NamedTuple):
    expected: set[str]
    passed_over: list[str]


def leads_out(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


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


def stage_file(staging: Staging, name: str, size: int, blocks: Iterator[memoryview]) -> None:
    """With a staging, it is a `Receiver`."""
    with staging.open(name) as file:
        for block in blocks:
            file.write(block)


def unpack(blocks: Generator[bytes, None, None], origin: str, contents: Contents, receive: Receiver) -> Unpacked:
    """Returns the names of the files that it holds."""
    with closing(read_ahead(blocks)) as ahead:  # The next blocks are fetched and hashed while one is decompressed.
        packed = _Packed(ahead)
        try:
            names = _unpack_members(_Decompressed(packed), contents, receive)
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


def _unpack_members(stream: _Decompressed, contents: Contents, receive: Receiver) -> Unpacked:
    found = Unpacked(set(), [])
    expected_bytes = other_bytes = other_members = 0
    with tarfile.open(fileobj=cast(Any, stream), mode="r:") as archive:
        for member in archive:
            name, target = _safe_name(member), None
            size = member.size if member.isreg() else 0
            if member.isreg() and contents.expects(name):
                if name in found.expected:
                    raise tarfile.TarError(f"it holds {name!r} twice")
                found.expected.add(name)
                expected_bytes += size
                target = contents.destination(name)
            else:
                other_members += 1
                other_bytes += size
                if member.isreg():
                    found.passed_over.append(encodable(name[:_MOST_NAME_LENGTH]))
            if expected_bytes > contents.most_bytes or other_bytes > contents.most_bytes + _MOST_OTHER_BYTES:
                raise tarfile.TarError(f"it unpacks to more than the stated size of {contents.most_bytes} bytes")
            if other_members > _MOST_OTHER_MEMBERS:
                raise tarfile.TarError(f"it has over {_MOST_OTHER_MEMBERS:,} members that are not expected")
            if target:
                receive(target, size, stream.blocks(size))
            else:
                for _ in stream.blocks(size):
                    pass
    stream.finish()
    return found


def _safe_name(member: tarfile.TarInfo) -> str:
    name = member.name.removeprefix("./")
    if leads_out(name):
        raise tarfile.TarError(f"its member {name!r} lies outside the release")
    if not (member.isreg() or member.isdir()) or member.issparse():
        raise tarfile.TarError(f"its member {name!r} is a link, device or sparse file, not a plain file")
    return name
