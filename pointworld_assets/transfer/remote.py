"""What files behind HTTP and in buckets have in common, such as the one retry policy."""

import base64
import hashlib
import io
import re
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential, wait_random

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_WAIT = 330  # The Hub's rate limit window is five minutes.
_LONGEST_OUTAGE_PAUSE = 5
_SHORTEST_OUTAGE_PAUSE = 0.2
_QUIET_SECONDS = 10

answered: dict[str, str | None] = {}
"""The hosts that have answered this process, each with an address that worked. Any other host may be mistyped."""


class Setback(NamedTuple):
    error: BaseException
    attempts: int
    since: float
    """When the first of those attempts began, by the monotonic clock."""


def with_retries(
    call: Callable[[], T],
    first_wait: float,
    is_transient: Callable[[BaseException], bool],
    asked_wait: Callable[[BaseException | None], float] = lambda error: 0,
    waits_out: Callable[[Setback], bool] = lambda setback: False,
) -> T:
    """`asked_wait` gives the pause that a server asked for. `waits_out` says whether to go on past `ATTEMPTS`."""
    backoff = wait_exponential(multiplier=first_wait, max=LONGEST_WAIT) + wait_random(0, first_wait)
    outage_pause = min(max(5 * first_wait, _SHORTEST_OUTAGE_PAUSE), _LONGEST_OUTAGE_PAUSE)

    def setback(state: RetryCallState) -> Setback:
        error = state.outcome and state.outcome.exception()
        assert error
        return Setback(error, state.attempt_number, state.start_time)

    def stop(state: RetryCallState) -> bool:
        return not waits_out(setback(state)) and state.attempt_number >= ATTEMPTS

    def wait(state: RetryCallState) -> float:
        pause = backoff(state) if state.attempt_number < ATTEMPTS else outage_pause
        return max(pause, min(asked_wait(setback(state).error), LONGEST_WAIT))

    return Retrying(retry=retry_if_exception(is_transient), stop=stop, wait=wait, reraise=True)(call)


class Outage:
    """Lets one download wait for its server. Its ranges share this, and so give up together."""

    def __init__(self, seconds: float, say: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._say = say
        self._has_begun = False
        self._since: float | None = None
        self._told_of: str | None = None

    def note_progress(self) -> None:
        host, self._told_of = self._told_of, None
        self._has_begun = True
        self._since = None
        if host:
            self._say(f"{time.strftime('%H:%M')} {host} answers again, and the download goes on from where it was.")

    def waits_out(self, setback: Setback, host: str, is_away: Callable[[], bool]) -> bool:
        """Before the first byte, the fault may be this file's alone. `is_away` says whether it is the host's."""
        if not (self._has_begun or self._since or (host in answered and is_away())):
            return False
        self._since = since = self._since or setback.since
        waited = time.monotonic() - since
        if waited >= self._seconds:
            answered.pop(host, None)  # Else every later download would wait as long.
            return False
        if not self._told_of and (setback.attempts >= ATTEMPTS or waited >= _QUIET_SECONDS):
            self._told_of = host
            self._say(f"{time.strftime('%H:%M')} {host} is away. The download waits for it, up to {self.limit}.")
        return True

    @property
    def was_announced(self) -> bool:
        return self._told_of is not None

    @property
    def limit(self) -> str:
        return f"{self._seconds / 60:.3g} minutes" if self._seconds >= 120 else f"{self._seconds:g} seconds"


def effort_spent(outage: Outage | None) -> str:
    """What was tried, for a request that has failed."""
    return f"a wait of {outage.limit}" if outage and outage.was_announced else f"{ATTEMPTS} attempts"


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
