"""The digest that receipts use.

XXH3-128 finds damage at many times the speed of SHA-256, which is kept for what outside parties
check: package parts and snapshot blobs.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

Bytes = bytes | bytearray | memoryview


def digest_bytes(content: Bytes) -> str:
    return xxh3_128(content).hexdigest()


def digest_value(value: object) -> str:
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path | str) -> str:
    digest = xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def stamp(path: Path | str) -> tuple[int, int] | None:
    """Size and modification time, or None without the file: a cheap sign that it changed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def tree_size(folder: Path | str, but: tuple[str, ...] = ()) -> int:
    """`but` leaves out the files whose names end so."""
    total = 0
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += tree_size(entry.path, but)
            elif not entry.name.endswith(but):
                with suppress(FileNotFoundError):
                    total += entry.stat().st_size
    return total
