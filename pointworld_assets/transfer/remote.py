"""What files behind HTTP and in buckets have in common, such as the one retry policy."""

import base64
import hashlib
import io
import re
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential, wait_random

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_WAIT = 330  # The Hub's rate limit window is five minutes.


def with_retries(
    call: Callable[[], T],
    first_wait: float,
    is_transient: Callable[[BaseException], bool],
    asked_wait: Callable[[BaseException | None], float] = lambda error: 0,
) -> T:
    """`asked_wait` gives the pause that a server asked for."""
    backoff = wait_exponential(multiplier=first_wait, max=LONGEST_WAIT) + wait_random(0, first_wait)

    def wait(state: RetryCallState) -> float:
        return max(backoff(state), min(asked_wait(state.outcome.exception() if state.outcome else None), LONGEST_WAIT))

    return Retrying(retry=retry_if_exception(is_transient), stop=stop_after_attempt(ATTEMPTS), wait=wait, reraise=True)(
        call
    )


class Stat(NamedTuple):
    size: int
    tag: str
    """Changes when the file is replaced."""
    hashes: str = ""
    """As in `x-goog-hash`."""


def matches_hashes(stated: str, content: bytes) -> bool:
    import google_crc32c

    hashes: dict[str, str] = dict(re.findall(r"(crc32c|md5)=([A-Za-z0-9+/=]+)", stated))
    if "md5" in hashes:
        return base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode() == hashes["md5"]
    crc: int = google_crc32c.value(content)
    return not hashes or base64.b64encode(crc.to_bytes(4, "big")).decode() == hashes["crc32c"]


class RemoteReader(io.RawIOBase):
    """A file over a stream of blocks. Seeking forward reads on, and seeking back starts the stream again."""

    def __init__(self, stream: Callable[[], Generator[bytes, None, None]]) -> None:
        self._stream = stream
        self._blocks = stream()
        self._rest = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        position += self._position if whence == io.SEEK_CUR else 0
        if position < self._position:
            self._blocks.close()
            self._blocks, self._rest, self._position = self._stream(), memoryview(b""), 0
        while self._position < position and self._take(position - self._position):
            pass
        return self._position

    def close(self) -> None:
        self._blocks.close()
        super().close()

    def _take(self, most: int) -> memoryview:
        rest = self._rest or memoryview(next(self._blocks, b""))
        piece, self._rest = rest[:most], rest[most:]
        self._position += len(piece)
        return piece
