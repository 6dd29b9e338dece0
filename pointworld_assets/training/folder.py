"""Opens a split of a training folder, on disk or in a bucket, and refuses one that is not whole."""

import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import zstandard

from pointworld_assets.training.bucket_index import BucketIndex, IndexSummary
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.layout import METADATA_GLOB, stated_count
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.background import side_by_side
from pointworld_assets.workspace.errors import DamagedError, NotFoundError, UsageError
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import some_of

CLAIM = ".pointworld-claim.json"
"""In a bucket, the first object that we write."""
WHOLE = ".pointworld-whole.json.zst"
"""And the last."""
UNFINISHED_MARK = ".pointworld-unfinished-"
"""With a chunk's number: that chunk has changed the folder, and has not ended."""
CHUNK_MARK = ".pointworld-chunk-"
"""With `NUMBER-of-COUNT-CHOICE`: that chunk is written, and the folder still lacks others."""


class CompletionMarker(Record):
    tars: dict[str, IndexSummary]
    """By name, so that a reader starts with one request."""


def open_split(folder: Path | BucketPath, split: str) -> list[TarIndex]:
    if isinstance(folder, BucketPath):
        return _in_bucket(folder, split)
    if not (folder / split).is_dir():
        raise _no_training_folder(folder, f"{split}/")
    require_finished(folder, os.listdir(folder))
    indexes = [TarIndex(tar) for tar in sorted((folder / split).glob("[!.]*.tar"))]
    return _counted(folder, split, indexes, {path: path.read_bytes() for path in folder.glob(METADATA_GLOB)})


def require_finished(folder: Path | BucketPath, names: Collection[str]) -> None:
    """`names` are those at the top of the folder. Chunks that were copied together bring all their marks."""
    unfinished = [name for name in names if name.startswith(UNFINISHED_MARK)]
    if unfinished or (CLAIM in names and WHOLE not in names):
        anyway = f" To use it as it is, delete {some_of(unfinished)} there." * (CLAIM not in names)
        raise DamagedError(
            f"{folder} is not whole: it is being written, or that failed or was interrupted. "
            f"Run its command again.{anyway}"
        )
    chunks = [found.groups() for name in names if (found := re.fullmatch(rf"{CHUNK_MARK}\d+-of-(\d+)-(\w+)", name))]
    if len(set(chunks)) > 1:
        raise DamagedError(f"{folder} is not whole: its chunks chose from different clips. Run them again.")
    if chunks and len(chunks) < int(chunks[0][0]):
        warnings.warn(f"{folder} holds only {len(chunks)} of a subset's {chunks[0][0]} chunks.", stacklevel=2)


def _in_bucket(folder: BucketPath, split: str) -> list[TarIndex]:
    with suppress(NotFoundError):
        tars = (folder / WHOLE).read(check=partial(_read_whole, folder)).tars
        if not tars:
            raise _no_training_folder(folder, "tars")
        return [BucketIndex(folder / name, tars[name]) for name in sorted(tars) if name.startswith(f"{split}/")]
    # Another program copied it there.
    names = folder.listing()
    require_finished(folder, names.keys() - {WHOLE})
    places = [folder / name for name in names if re.fullmatch(rf"{split}/[^./][^/]*\.tar", name)]
    metadata = [folder / name for name in names if fnmatchcase(name, METADATA_GLOB)]
    if not places and not metadata:
        raise _no_training_folder(folder, f"{split}/")
    indexes = list[TarIndex](side_by_side(BucketIndex, places))
    return _counted(folder, split, indexes, dict(zip(metadata, side_by_side(BucketPath.read, metadata), strict=True)))


def _read_whole(folder: BucketPath, content: bytes) -> CompletionMarker:
    try:
        return CompletionMarker.from_bytes(zstandard.decompress(content), str(folder / WHOLE))
    except zstandard.ZstdError:
        raise DamagedError(f"{folder / WHOLE} is damaged. Run the command that wrote the folder again.") from None


def _counted(folder: object, split: str, indexes: list[TarIndex], metadata: Mapping[Any, bytes]) -> list[TarIndex]:
    stated, held = sum(stated_count(content, split, path) for path, content in metadata.items()), sum(map(len, indexes))
    if stated != held:
        raise DamagedError(
            f"{folder} should have {stated} {split} samples, but its tars hold {held}. "
            "A file is missing, or the folder is being written."
        )
    return indexes


def _no_training_folder(folder: object, lacks: str) -> UsageError:
    return UsageError(f"{folder} is not a training folder: it has no {lacks}. Give wds/, a subset or a mixture.")
