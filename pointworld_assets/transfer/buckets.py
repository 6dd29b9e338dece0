"""An object, or a folder of objects, in an object store."""

import re
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from pointworld_assets.transfer.bucket_clients import (
    EXTRAS,
    client,
    describe,
    has_expired,
    is_silence,
    is_transient,
    require_extra,
)
from pointworld_assets.transfer.remote import (
    Outage,
    Setback,
    Stat,
    answered,
    effort_spent,
    matches_hashes,
    with_retries,
)
from pointworld_assets.workspace.errors import DamagedError, NotFoundError, PointWorldError, TooLargeError, UsageError
from pointworld_assets.workspace.settings import Settings, load_settings, scheme_of
from pointworld_assets.workspace.workers import side_by_side

T = TypeVar("T")

_PIECE_BYTES = 8 << 20
Call = Callable[[Callable[[Any], Any]], Any]
"""Makes one request with the store's client, and retries it."""

PART_BYTES = 32 << 20
"""R2 wants parts of one size, and GCS multiples of 256 KiB."""
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8


@dataclass(frozen=True)
class BucketPath:
    """It holds no connection, so it can be forked and pickled."""

    scheme: str
    path: str
    """The bucket's name and the key."""
    retry_seconds: float
    timeout_seconds: float
    outage: Outage | None = field(default=None, compare=False)
    """Only a download of one object has one."""

    @classmethod
    def parse(cls, address: str, settings: Settings) -> Self:
        scheme, path = scheme_of(address) or "", address.partition(":")[2].strip("/")
        if scheme not in EXTRAS or not path:
            raise UsageError(
                f"{address} is not a bucket address that is known here. Give s3://BUCKET/... or gs://BUCKET/..."
            )
        if re.match(r"[^/]*[@:]", path):
            raise UsageError(f"A {scheme}:// address cannot hold credentials or a port. Put them in the environment.")
        require_extra(scheme, address)
        return cls(scheme, path, settings.retry_seconds, settings.timeout_seconds)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or self.path)

    def for_download(self, settings: Settings, say: Callable[[str], None]) -> Self:
        return replace(self, outage=Outage(settings.outage_seconds, say))

    def stat(self) -> Stat | None:
        with suppress(NotFoundError):
            info = self._call(lambda store: store.info(self.path))
            return _stat(info) if info["type"] == "file" else None
        return None

    def listing(self, deep: bool = True) -> dict[str, Stat]:
        """The objects in this folder, and if `deep` in those below, by their names from here."""

        def ask(store: Any) -> list[dict[str, Any]]:
            return list(store.find(f"{self.path}/", detail=True).values() if deep else store.ls(self.path, detail=True))

        with suppress(NotFoundError):
            files = (info for info in self._call(ask) if info["type"] == "file" and not info["name"].endswith("/"))
            named = {info["name"].removeprefix(f"{self.path}/"): info for info in files if info["name"] != self.path}
            return {name: _stat(named[name]) for name in sorted(named)}
        return {}

    def read(self, start: int | None = None, end: int | None = None, check: Callable[[bytes], T] = bytes) -> T:  # type: ignore[assignment]
        """`check` turns the bytes into the result. If it finds damage they are fetched again, a few times."""

        def checked() -> T:
            # One request: s3fs would first ask for the size of a whole object.
            single = {"max_concurrency": 1} if self.scheme == "s3" else {}
            content = self._call(lambda store: store.cat_file(self.path, start=start, end=end, **single))
            if self.outage:
                self.outage.note_progress()
            return check(content)

        return with_retries(checked, 0, lambda error: isinstance(error, DamagedError))

    def fetch(self, limit: int) -> bytes:
        """A whole object, checked against the hash that the store has for it."""
        if not (stat := self.stat()):
            raise NotFoundError(f"{self} does not exist. Check the address.")
        if stat.size > limit:
            raise TooLargeError(f"{self} is larger than the limit of {limit:,} bytes. Is it the right file?")

        def check(content: bytes) -> bytes:
            if not matches_hashes(stat.hashes, content):
                raise DamagedError(f"{self} was damaged in transit. Run again later.")
            return content

        return self.read(check=check)

    def blocks(self, start: int, end: int) -> Generator[bytes, None, None]:
        return (self.read(first, min(first + _PIECE_BYTES, end)) for first in range(start, end, _PIECE_BYTES))

    def write(self, content: bytes) -> None:
        self._call(lambda store: store.pipe_file(self.path, content))

    def upload(self, file: Path) -> None:
        """It appears whole or not at all. A large file goes in parts, and each part is retried by itself."""
        upload(self._call, self.scheme, self.path, file)

    def copy_to(self, target: "BucketPath") -> None:
        self._call(lambda store: store.cp_file(self.path, target.path))

    def delete(self) -> None:
        with suppress(NotFoundError):
            self._call(lambda store: store.rm_file(self.path))

    def _call(self, request: Callable[[Any], T]) -> T:
        def ask() -> T:
            return request(client(self.scheme, self.timeout_seconds))

        try:
            answer = with_retries(ask, self.retry_seconds, is_transient, waits_out=self._waits_out)
        except Exception as error:
            raise describe(error, self.scheme, str(self), effort_spent(self.outage)) from None
        answered.setdefault(self._bucket, None)
        return answer

    def _waits_out(self, setback: Setback) -> bool:
        if not self.outage or has_expired(setback.error):
            return False
        return self.outage.waits_out(setback, self._bucket, lambda: is_silence(setback.error))

    @property
    def _bucket(self) -> str:
        return f"{self.scheme}://{self.path.partition('/')[0]}"


def place_at(place: Path | str, settings: Settings | None = None) -> Path | BucketPath:
    """A folder that a person names: on disk, or in a bucket."""
    return BucketPath.parse(str(place), settings or load_settings()) if scheme_of(place) else Path(place)


def _stat(info: dict[str, Any]) -> Stat:
    stated = {"md5": info.get("md5Hash"), "crc32c": info.get("crc32c")}
    hashes = (
        "" if info.get("contentEncoding") else ",".join(f"{kind}={value}" for kind, value in stated.items() if value)
    )
    return Stat(int(info["size"]), str(info.get("ETag") or hashes or info.get("generation")), hashes)


def upload(call: Call, scheme: str, path: str, file: Path) -> None:
    bucket, _, key = path.partition("/")
    if file.stat().st_size <= PART_BYTES:
        call(lambda store: store.pipe_file(path, file.read_bytes()))
    else:
        (_to_s3 if scheme == "s3" else _to_gcs)(call, bucket, key, file)


def _to_s3(call: Call, bucket: str, key: str, file: Path) -> None:
    def ask(method: str, **arguments: object) -> Any:
        return call(lambda store: store.call_s3(method, Bucket=bucket, Key=key, **arguments))

    size, session = file.stat().st_size, ask("create_multipart_upload")["UploadId"]
    length = max(PART_BYTES, -(-size // _MOST_PARTS))

    def send(offset: int) -> dict[str, object]:
        number = offset // length + 1
        answer = ask("upload_part", UploadId=session, PartNumber=number, Body=_read(file, offset, length))
        return {"PartNumber": number, "ETag": answer["ETag"]}

    try:
        parts = side_by_side(send, range(0, size, length), _PARTS_AT_ONCE)
        ask("complete_multipart_upload", UploadId=session, MultipartUpload={"Parts": parts})
    except PointWorldError:
        with suppress(PointWorldError):  # Parts that stay behind are billed.
            ask("abort_multipart_upload", UploadId=session)
        raise


def _to_gcs(call: Call, bucket: str, key: str, file: Path) -> None:
    from fsspec.asyn import sync
    from gcsfs.core import initiate_upload, upload_chunk

    def ask(request: Any, *arguments: object) -> Any:
        return call(lambda store: sync(store.loop, request, store, *arguments))

    size, session = file.stat().st_size, ask(initiate_upload, bucket, key)
    for offset in range(0, size, PART_BYTES):
        ask(upload_chunk, session, _read(file, offset, PART_BYTES), offset, size, "application/octet-stream")


def _read(file: Path, offset: int, length: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(length)
