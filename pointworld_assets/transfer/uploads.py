"""Uploads in parts. The clients' own would start over when one part fails."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.errors import PointWorldError

Call = Callable[[Callable[[Any], Any]], Any]
"""Makes one request with the store's client, and retries it."""

PART_BYTES = 32 << 20
"""R2 wants parts of one size, and GCS multiples of 256 KiB."""
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8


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
