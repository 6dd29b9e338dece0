"""The names in a training folder. A folder is made of parts, such as shards, that are written independently."""

import json
import operator
from pathlib import Path

from pointworld_assets.workspace.errors import DamagedError

SPLITS = ("train", "test")
METADATA_GLOB = "metadata_rank*.json"


def tar_name(folder: str, split: str, part: str, number: int) -> str:
    return str(Path(folder, split, f"{part}-{split}-{number:05d}.tar"))


def index_name(tar: Path | str) -> str:
    """Indexes have their own folder beside `train/` and `test/`, out of the way of tools that list tars."""
    return str(Path(tar).parent.parent / "index" / f"{Path(tar).name}.jsonl")


def metadata_name(folder: str, rank: int) -> str:
    return str(Path(folder, f"metadata_rank{rank}.json"))


def part_globs(folder: str, part: str, rank: int) -> list[str]:
    """All the files that a part may have."""
    tars = _tar_globs(folder, part)
    return [*tars, *map(index_name, tars), metadata_name(folder, rank)]


def part_tars(folder: Path, part: str) -> list[Path]:
    return sorted(tar for pattern in _tar_globs("", part) for tar in folder.glob(pattern))


def _tar_globs(folder: str, part: str) -> list[str]:
    return [str(Path(folder, split, f"{part}-{split}-{'[0-9]' * 5}.tar")) for split in SPLITS]


def stated_count(metadata: bytes, split: str, origin: object) -> int:
    """A part's samples in a split, as NVIDIA's trainer counts them."""
    try:
        return operator.index(json.loads(metadata)[split]["processed_count"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{origin} is damaged: it has no processed_count for {split}.") from error
