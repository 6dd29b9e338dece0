"""The one retry policy, and downloads that resume."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential_jitter

from pointworld_assets.workspace.errors import NotFoundError, PointWorldError, UnreachableError
from pointworld_assets.workspace.settings import Settings

T = TypeVar("T")

ATTEMPTS = 6
_LONGEST_WAIT = 330  # The Hub's rate limit window is five minutes.
_TRANSIENT_STATUSES = {408, 425, 429}


class Network:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.client = httpx2.Client(follow_redirects=True)

    def retry(self, url: str, call: Callable[[], T]) -> T:
        try:
            return Retrying(
                retry=retry_if_exception(_is_transient),
                stop=stop_after_attempt(ATTEMPTS),
                wait=self._wait,
                reraise=True,
            )(call)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise _describe(error, url) from error

    def stream(self, url: str, headers: Mapping[str, str] | None = None) -> Iterator[bytes]:
        """The file's bytes. A cut connection resumes, and any progress starts the count of attempts again."""
        offset = 0
        blocks: Iterator[bytes] | None = None

        def next_block() -> bytes:
            nonlocal blocks
            blocks = blocks or self._stream_from(url, headers or {}, offset)
            try:
                return next(blocks, b"")
            except httpx2.HTTPError:
                blocks = None
                raise

        while block := self.retry(url, next_block):
            offset += len(block)
            yield block

    def _stream_from(self, url: str, headers: Mapping[str, str], offset: int) -> Iterator[bytes]:
        headers = {**headers, "Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        with self.client.stream("GET", url, headers=headers, timeout=self._settings.timeout_seconds) as response:
            if offset and response.status_code == 416:
                return  # The cut came after the last byte.
            response.raise_for_status()
            # A server that ignores Range starts over, so drop what we already have.
            served = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            surplus = offset - (int(served[1]) if served and response.status_code == 206 else 0)
            if surplus < 0:
                raise httpx2.RemoteProtocolError("the server sent another range than was asked for")
            pending = bytearray()
            try:
                for block in response.iter_bytes():
                    pending += block[surplus:]
                    surplus = max(0, surplus - len(block))
                    if len(pending) >= 1 << 20:
                        yield bytes(pending)
                        pending.clear()
            except httpx2.TransportError:
                if pending:
                    yield bytes(pending)
                raise
            if pending:
                yield bytes(pending)

    def _wait(self, state: RetryCallState) -> float:
        first = self._settings.retry_seconds
        backoff = wait_exponential_jitter(multiplier=first, max=_LONGEST_WAIT, jitter=first)(state)
        response = _response(state.outcome.exception() if state.outcome else None)
        if response is None:
            return backoff
        asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
        if not asked and response.status_code == 429:
            asked = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        return max(backoff, min(int(asked[1]), _LONGEST_WAIT)) if asked else backoff


def read_at_most(blocks: Iterator[bytes], limit: int, origin: str) -> bytes:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > limit:
            raise PointWorldError(f"{origin} is larger than the limit of {limit:,} bytes. Is it the right file?")
    return bytes(content)


def _response(error: BaseException | None) -> httpx2.Response | None:
    response = getattr(error, "response", None)
    return response if isinstance(response, httpx2.Response) else None


def _is_transient(error: BaseException) -> bool:
    if (response := _response(error)) is not None:
        return response.status_code in _TRANSIENT_STATUSES or response.status_code >= 500
    return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.UnsupportedProtocol)


def _describe(error: Exception, url: str) -> PointWorldError:
    response = _response(error)
    cause = f"HTTP {response.status_code}" if response is not None else str(error) or type(error).__name__
    if _is_transient(error):
        return UnreachableError(f"{url} still failed after {ATTEMPTS} attempts ({cause}). Run again later.")
    if response is not None and response.status_code in (404, 410):
        return NotFoundError(f"{url} does not exist ({cause}). Check the address.")
    return PointWorldError(f"{url} was refused ({cause}). Check the address, and for the Hub HF_TOKEN.")
