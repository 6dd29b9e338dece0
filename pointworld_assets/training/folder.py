"""Opens a split of a training folder, on disk or in a bucket, and refuses one that is not whole."""

import re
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

CLAIM = ".pointworld-claim.json"
"""In a bucket, the first object that we write."""
WHOLE = ".pointworld-whole.json.zst"
"""And the last."""


class Whole(Record):
    tars: dict[str, IndexSummary]
    """By name, so that a reader starts with one request."""


def open_split(folder: Path | BucketPath, split: str) -> list[TarIndex]:
    if isinstance(folder, BucketPath):
        return _in_bucket(folder, split)
    if not (folder / split).is_dir():
        raise _no_training_folder(folder, f"{split}/")
    indexes = [TarIndex(tar) for tar in sorted((folder / split).glob("[!.]*.tar"))]
    return _counted(folder, split, indexes, {path: path.read_bytes() for path in folder.glob(METADATA_GLOB)})


def require_whole(folder: BucketPath, names: Collection[str]) -> None:
    if CLAIM in names and WHOLE not in names:
        raise DamagedError(
            f"{folder} is not whole: it is being written, or that was interrupted. Run its command again."
        )


def _in_bucket(folder: BucketPath, split: str) -> list[TarIndex]:
    with suppress(NotFoundError):
        tars = (folder / WHOLE).read(check=partial(_read_whole, folder)).tars
        if not tars:
            raise _no_training_folder(folder, "tars")
        return [BucketIndex(folder / name, tars[name]) for name in sorted(tars) if name.startswith(f"{split}/")]
    # Another program copied it there.
    names = folder.listing()
    require_whole(folder, names.keys() - {WHOLE})
    places = [folder / name for name in names if re.fullmatch(rf"{split}/[^./][^/]*\.tar", name)]
    metadata = [folder / name for name in names if fnmatchcase(name, METADATA_GLOB)]
    if not places and not metadata:
        raise _no_training_folder(folder, f"{split}/")
    indexes = list[TarIndex](side_by_side(BucketIndex, places))
    return _counted(folder, split, indexes, dict(zip(metadata, side_by_side(BucketPath.read, metadata), strict=True)))


def _read_whole(folder: BucketPath, content: bytes) -> Whole:
    try:
        return Whole.from_bytes(zstandard.decompress(content), str(folder / WHOLE))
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
