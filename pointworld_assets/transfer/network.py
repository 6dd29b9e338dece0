"""HTTP: the one retry policy, signed addresses, and error messages."""

import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, partial
from typing import TypeVar

import httpx2
import socksio

from pointworld_assets.transfer.ranges import fetch_ranges
from pointworld_assets.transfer.remote import (
    ATTEMPTS,
    LONGEST_WAIT,
    Outage,
    Setback,
    Stat,
    answered,
    effort_spent,
    matches_hashes,
    with_retries,
)
from pointworld_assets.workspace.errors import (
    AllowanceError,
    NotFoundError,
    OfflineError,
    PointWorldError,
    TooLargeError,
    UnreachableError,
    UsageError,
    without_secrets,
)
from pointworld_assets.workspace.settings import Settings, require_host

T = TypeVar("T")

_TRANSIENT_STATUSES = {408, 425, 429}
_REFUSALS = {400, 401, 403, 416}
_OUTAGES = {500, 502, 503, 504}
_NO_HEAD = {405, 501}
_MOST_REFUSED_ADDRESSES = 3
_MOST_REDIRECTS = 10
_PROXIES = ("https_proxy", "http_proxy", "all_proxy")
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_NEW_TOKEN = "Renew it with `hf auth login`, or remove it with `hf auth logout` and by unsetting HF_TOKEN."


class _AddressRefusedError(httpx2.HTTPStatusError):
    """A signed address or a range was refused. The address may have expired, so a new one is worth asking for."""


class _RangesRefusedError(Exception):
    """Fresh addresses did not help."""


class Network:
    """`advice` is for a server that refuses access."""

    def __init__(
        self,
        settings: Settings,
        advice: str,
        headers: Mapping[str, str] | None = None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.warn = cache(warn)  # Each message is said once.
        self.settings = settings
        self._headers = dict(headers or {})
        self._advice = advice
        self._exhausted: AllowanceError | None = None
        try:
            for proxy in filter(None, map(os.environ.get, _proxy_names().split(", "))):
                require_host(proxy, "The proxy")
            self._client = httpx2.Client(
                timeout=settings.timeout_seconds,
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [_note_answer]},
            )
        except (ValueError, httpx2.InvalidURL, UsageError):
            raise UsageError(
                f"The proxy in {_proxy_names()} cannot work. Write http://HOST:PORT or socks5://HOST:PORT."
            ) from None

    def retry(self, url: str, call: Callable[[], T], outage: Outage | None = None) -> T:
        try:
            return with_retries(
                call, self.settings.retry_seconds, _is_transient, _asked_wait, partial(self._waits_out, outage, url)
            )
        except (httpx2.HTTPError, httpx2.InvalidURL, socksio.SOCKSError) as error:
            raise self._describe(error, url, effort_spent(outage)) from None  # The cause would quote a signature.

    def send(
        self, method: str, url: httpx2.URL | str, asked: Mapping[str, str], *, follow: bool, signs_in: bool = True
    ) -> httpx2.Response:
        """The caller reads or closes the answer. The Hub refuses a revoked token even where it needs none."""
        require_host(str(url), without_secrets(str(url)))

        def ask(own: Mapping[str, str]) -> httpx2.Response:
            request = self._client.build_request(method, url, headers={**asked, **own})
            return self._client.send(request, stream=True, follow_redirects=follow)

        headers = self._headers if signs_in else {}
        response = ask(headers)
        if response.status_code != 401 or "authorization" not in headers:
            return response
        response.read()
        without_token = {name: value for name, value in headers.items() if name != "authorization"}
        second = ask(without_token)
        if second.status_code in (401, 403):
            second.close()
            return response
        if not second.is_error:
            self._headers = without_token
            self.warn(f"The Hub refuses your token, so this goes on without one. {_NEW_TOKEN}")
        return second

    def get(self, url: str) -> httpx2.Response:
        """For an API's small answers."""

        def ask() -> httpx2.Response:
            with closing(self.send("GET", url, {}, follow=True)) as answer:
                answer.read()
            return answer.raise_for_status()

        return self.retry(url, ask)

    def stat(self, url: str) -> Stat | None:
        """By a GET, since a signed address may allow no HEAD."""

        def ask() -> Stat:
            with closing(self.send("GET", url, {"Accept-Encoding": "identity"}, follow=True)) as answer:
                if not answer.is_success:
                    answer.read()
                said = answer.raise_for_status().headers
                return Stat(int(said.get("Content-Length", 0)), said.get("ETag") or said.get("Last-Modified", ""))

        with suppress(NotFoundError):
            return self.retry(url, ask)
        return None

    def stream(self, url: str, size: int) -> Generator[bytes, None, None]:
        """A file whose size is known, over several connections, or over one if the server keeps refusing ranges."""
        if self._exhausted:
            raise self._exhausted
        address, position = Address(self, url), 0
        try:
            with closing(fetch_ranges(address.read, size, self.settings.connections)) as blocks:
                for block in blocks:
                    position += len(block)
                    yield block
        except _RangesRefusedError:
            self.warn(
                f"Downloads from {httpx2.URL(url).host} keep having their ranges refused, "
                "so they go on over one connection each. That is slower."
            )
            yield from fetch_ranges(address.read, size, 1, position)

    def fetch(self, url: str, limit: int) -> bytes:
        """A whole file, checked against the hash that a bucket sends with it."""

        def whole() -> bytes:
            address, content = Address(self, url), bytearray()
            for block in address.read():
                content += block
                if len(content) > limit:
                    raise TooLargeError(f"{url} is larger than the limit of {limit:,} bytes. Is it the right file?")
            if not matches_hashes(address.stated_hashes, bytes(content)):
                raise httpx2.ReadError("it was damaged in transit: it does not match x-goog-hash")
            return bytes(content)

        return self.retry(url, whole)

    def _waits_out(self, outage: Outage | None, url: str, setback: Setback) -> bool:
        error = setback.error
        if not outage or isinstance(error, _AddressRefusedError):
            return False
        host = _host(httpx2.URL(url))
        with suppress(RuntimeError):  # An error of our own has no request.
            host = _host(error.request.url) if isinstance(error, httpx2.HTTPError) else host

        def is_away() -> bool:
            return _response(error) is None or (setback.attempts >= ATTEMPTS and self._fails_too(answered.get(host)))

        return outage.waits_out(setback, host, is_away)

    def _fails_too(self, url: str | None) -> bool:
        """Whether an address that worked earlier has stopped working."""
        try:
            return bool(url) and self._client.head(str(url)).status_code in _OUTAGES
        except httpx2.TransportError:
            return True

    def _describe(self, error: Exception, url: str, effort: str) -> PointWorldError:
        response = _response(error)
        if response is None:
            cause = str(error) or type(error).__name__
            proxy = f" Is the proxy in {_proxy_names()} right?" if _proxy_names() else ""
            if _is_transient(error):
                kind = OfflineError if isinstance(error, _NO_CONNECTION) else UnreachableError
                return kind(f"{url} still failed after {effort} ({cause}). Run again later.{proxy}")
            return PointWorldError(f"{url} cannot be fetched ({cause}). Check the address.{proxy}")
        cause = ": ".join(filter(None, [f"HTTP {response.status_code}", _explanation(response)]))
        if response.status_code == 402:
            self._exhausted = AllowanceError(
                f"The download allowance is used up ({cause}). Run again once it is renewed."
            )
            return self._exhausted
        if isinstance(error, _AddressRefusedError):
            return UnreachableError(
                f"{response.url.host} refused {ATTEMPTS} fresh addresses for {url} ({cause}). Run again later."
            )
        if _is_transient(error):
            return UnreachableError(f"{url} still failed after {effort} ({cause}). Run again later.")
        if response.status_code in (404, 410):
            return NotFoundError(f"{url} does not exist ({cause}). Check the address.")
        if response.status_code == 401 and "authorization" in self._headers:
            return PointWorldError(f"{url} was refused ({cause}), with your token and without. {_NEW_TOKEN}")
        return PointWorldError(f"{url} was refused ({cause}). {self._advice}")


class Address:
    """One file. Its final address is asked for once, and used until it is refused.

    The Hub binds a signed address to the `Range` that asked for it, so a `Range` goes only to the final address.
    """

    def __init__(self, network: Network, url: str) -> None:
        self.stated_hashes = ""
        self._network = network
        self._url = url
        self._final: httpx2.URL | None = None
        self._answers = 0
        """How many requests the final address has served."""
        self._refused = 0
        """How many addresses refused a range while they were too new to have expired."""
        self._asking = threading.Lock()
        self._outage = Outage(network.settings.outage_seconds, network.warn)
        self._pause_ends = 0.0
        """A pause that the server asks of one range holds for all."""

    def read(
        self,
        start: int = 0,
        end: int | None = None,
        on_answer: Callable[[bool], None] = lambda honours_ranges: None,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Generator[bytes, None, None]:
        """From `start` to at least `end`. A cut connection resumes, and progress starts the count of attempts again.

        `on_answer` is told whether the server honours ranges. One that does not sends all that follows.
        """
        blocks: Iterator[bytes] | None = None

        def next_block() -> bytes:
            nonlocal blocks
            if blocks is None:
                time.sleep(max(0, self._pause_ends - time.monotonic()))
                blocks = self._read_once(start, end, on_answer) if is_wanted() else iter(())
            try:
                return next(blocks, b"")
            except Exception as error:
                blocks = None
                self._pause_ends = max(self._pause_ends, time.monotonic() + min(_asked_wait(error), LONGEST_WAIT))
                raise

        while block := self._network.retry(self._url, next_block, self._outage):
            self._outage.note_progress()
            start += len(block)
            yield block

    def _read_once(self, start: int, end: int | None, on_answer: Callable[[bool], None]) -> Iterator[bytes]:
        end = end if end and start < end else None
        if end and self._refused >= _MOST_REFUSED_ADDRESSES:
            raise _RangesRefusedError
        # The single connection tries once to resume by a range. After that it reads past what we already have.
        ranged = (start or end) and self._refused <= _MOST_REFUSED_ADDRESSES
        asked = {"Range": f"bytes={start}-{end - 1 if end else ''}"} if ranged else {}
        with closing(self._open(asked, start)) as response:
            if response.status_code == 416:
                return  # The cut came after the last byte.
            served = re.match(r"bytes (\d+)-(?:(\d+)/(\d+))?", response.headers.get("Content-Range", ""))
            on_answer(response.status_code == 206)
            if "Content-Encoding" not in response.headers:
                self.stated_hashes = response.headers.get("x-goog-hash", self.stated_hashes)
            # A server that ignores Range starts over, so drop what we already have.
            surplus = start - (int(served[1]) if served and response.status_code == 206 else 0)
            if surplus < 0:
                raise httpx2.RemoteProtocolError("the server sent another range than was asked for")
            for block in response.iter_bytes():
                if len(block) > surplus:
                    yield block[surplus:]
                surplus = max(0, surplus - len(block))
            if served and served[3] and int(served[2]) + 1 < min(end or int(served[3]), int(served[3])):
                raise httpx2.RemoteProtocolError("the server sent a shorter range than was asked for")

    def _open(self, asked: dict[str, str], start: int) -> httpx2.Response:
        with self._asking:  # One asks, however many ranges are waiting.
            response = None if self._final else self._resolve("HEAD" if asked else "GET")
            url = self._final
        if response is None:
            assert url
            response = self._send("GET", url, asked, follow=True)
        if response.is_success or _is_past_the_end(response, start):
            self._answers += 1
            return response
        with closing(response):
            response.read()
        if url and response.status_code in _REFUSALS and (asked or not self._is_own(url)):
            self._forget(url, ranged=bool(asked))
            raise _AddressRefusedError("refused", request=response.request, response=response)
        return response.raise_for_status()

    def _resolve(self, method: str) -> httpx2.Response | None:
        """Follow redirects as far as another host. Returns the answer, if it is an error or the file itself."""
        url, self._answers = httpx2.URL(self._url), 0
        for _ in range(_MOST_REDIRECTS):
            if not self._is_own(url):
                self._final = url
                return None
            response = self._send(method, url, {}, follow=False)
            if method == "HEAD" and (response.is_success or response.status_code in _NO_HEAD):
                response.read()
                self._final = url  # A mirror that serves the file itself.
                return None
            if not response.next_request:
                self._final = url if response.is_success else None
                return response
            response.close()
            url = response.next_request.url
        raise httpx2.TooManyRedirects("it redirects in a circle")

    def _forget(self, url: httpx2.URL, ranged: bool) -> None:
        with self._asking:
            if self._final is url:  # Else another range has met the same refusal.
                self._final = None
                self._refused += ranged and self._answers <= self._network.settings.connections

    def _send(self, method: str, url: httpx2.URL, asked: dict[str, str], follow: bool) -> httpx2.Response:
        asked = {"Accept-Encoding": "identity"} | asked
        return self._network.send(method, url, asked, follow=follow, signs_in=self._is_own(url))

    def _is_own(self, url: httpx2.URL) -> bool:
        own = httpx2.URL(self._url)
        return (url.scheme, url.netloc) == (own.scheme, own.netloc)


def _note_answer(response: httpx2.Response) -> None:
    host = _host(response.url)
    answered[host] = answered.get(host) if response.is_error else str(response.url)


def _host(url: httpx2.URL) -> str:
    return url.netloc.decode()


def _is_past_the_end(response: httpx2.Response, start: int) -> bool:
    size = re.fullmatch(r"bytes \*/(\d+)", response.headers.get("Content-Range", ""))
    return response.status_code == 416 and bool(size and int(size[1]) <= start)


def _asked_wait(error: BaseException | None) -> float:
    if (response := _response(error)) is None:
        return 0
    asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    if not asked and response.status_code == 429:
        asked = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return int(asked[1]) if asked else 0


def _explanation(response: httpx2.Response) -> str:
    said = response.headers.get("X-Error-Message") or re.sub(r"<[^>]*>", " ", response.text[:10_000])
    return " ".join(re.sub(r"\?\S+", "", said).split())[:400]  # A quoted address may carry a signature.


def _proxy_names() -> str:
    return ", ".join(name for name, value in os.environ.items() if value and name.lower() in _PROXIES)


def _response(error: BaseException | None) -> httpx2.Response | None:
    response = getattr(error, "response", None)
    return response if isinstance(response, httpx2.Response) else None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _AddressRefusedError):
        return True
    if (response := _response(error)) is not None:
        return response.status_code in _TRANSIENT_STATUSES or response.status_code >= 500
    return isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.UnsupportedProtocol)
