"""Reads WebDataset tars that have no index: other tools' tars, plain or compressed."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from pointworld_assets.training.tars import Payload
from pointworld_assets.workspace.errors import DamagedError

MOST_MEMBER_BYTES = 2_000_000_000
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_BLOCK = 1 << 20


def foreign_samples(
    tar: Path | str, remote: "io.BufferedReader[Any] | None" = None
) -> Iterator[tuple[str, Callable[[], list[Payload]]]]:
    """By WebDataset's rule, except that a field that comes again starts a new sample and is no error."""
    key, fields = "", dict[str, bytes | tuple[int, int]]()
    for name, content in _members(tar, remote):
        folder, slash, base = name.rpartition("/")
        stem, _, field = base.partition(".")
        if not stem or not field or (name.startswith("__") and name.split("/")[0].endswith("__")):
            continue
        if fields and (folder + slash + stem != key or field.lower() in map(str.lower, fields)):
            yield key, partial(_read_foreign, tar, key, fields)
            fields = {}
        key, fields[field] = folder + slash + stem, content
    if fields:
        yield key, partial(_read_foreign, tar, key, fields)


def _members(tar: Path | str, remote: "io.BufferedReader[Any] | None") -> Iterator[tuple[str, bytes | tuple[int, int]]]:
    """Each file's name, with its offset and size, or with its bytes where the tar cannot seek."""
    try:
        with remote or open(tar, "rb") as raw:
            opening = raw.peek(tarfile.BLOCKSIZE)
            decompress = next((d for magic, d in _DECOMPRESSORS.items() if opening.startswith(magic)), None)
            compressed = decompress and opening[257:262] != b"ustar"
            file = decompress(raw) if decompress and compressed else raw
            # Only its end has the checksum, and a mixture may stop before that.
            while compressed and file.read(_BLOCK):
                pass
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    if member.size > MOST_MEMBER_BYTES:
                        raise tarfile.TarError(f"{member.name!r} is over the limit of {MOST_MEMBER_BYTES:,} bytes")
                    if not member.isreg():
                        continue
                    if (compressed or remote or member.issparse()) and (content := archive.extractfile(member)):
                        yield member.name, content.read()
                    else:
                        yield member.name, (member.offset_data, member.size)
                _require_end(file, archive.offset)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise DamagedError(f"{tar} is not a readable tar: {error}.") from None


def _require_end(file: IO[bytes], offset: int) -> None:
    """tarfile takes a damaged or absent header for the end, and does not look past the end."""
    file.seek(offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.TarError(f"it is damaged or cut short at byte {offset}")
    while block := file.read(_BLOCK):
        if block.strip(b"\0"):
            raise tarfile.TarError(f"more follows its end at byte {offset}. If `cat` joined tars, list them one by one")


def _read_foreign(tar: Path | str, key: str, fields: dict[str, bytes | tuple[int, int]]) -> list[Payload]:
    if all(isinstance(place, bytes) for place in fields.values()):
        return [Payload(field, [content]) for field, content in fields.items() if isinstance(content, bytes)]
    payloads = []
    with open(tar, "rb", buffering=0) as file:
        for field, place in fields.items():
            content = place if isinstance(place, bytes) else os.pread(file.fileno(), place[1], place[0])
            if not isinstance(place, bytes) and len(content) != place[1]:
                raise DamagedError(f"{tar} is cut short in {key}, field {field}.")
            payloads.append(Payload(field, [content]))
    return payloads
