"""Writing past the page cache, for large files that are not read again soon.

It saves the kernel allocating and filling a page per 4 KiB, and leaves the cache to the flows files being read.
"""

import errno
import fcntl
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pointworld_assets.workspace.digests import Bytes

_DIRECT = getattr(os, "O_DIRECT", 0)
_BUFFER_BYTES = 8 << 20


class UncachedFile:
    """Fills one aligned buffer while the other is written. Where direct writes are refused, it makes plain ones."""

    def __init__(self, path: Path) -> None:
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
