"""A shard's steps, in order."""

from typing import NamedTuple

from pointworld_assets.catalog.schemas import GATED_TABLES
from pointworld_assets.release.ids import shard_number
from pointworld_assets.training.layout import part_globs
from pointworld_assets.workspace.home import WDS, table_name


class Step(NamedTuple):
    asset: str
    reads: tuple[str, ...]
    code_version: int
    """Raise it when the step's results change: all that it made becomes stale."""


EXPORT = "training_shards"
STEPS = {
    "manifest": Step("manifest", (), 1),
    "cameras": Step("cameras", (), 1),
    "shard": Step("shard", (), 1),
    "scan": Step("alignment", ("shard",), 1),
    "alignment": Step("alignment", ("scan",), 1),
    "clips": Step("clips", ("scan", "alignment", "cameras"), 1),
    EXPORT: Step(EXPORT, ("shard", "clips"), 1),
}
GATED = ("clips", EXPORT)


def scan_name(shard_id: str) -> str:
    return f"scans/{shard_id}.json"


def sheet_name(shard_id: str) -> str:
    return f"scans/{shard_id}.png"


def owned_by(step: str, shard_id: str) -> list[str]:
    """Globs for a gated step's files, so that they can be withdrawn even if their receipt is lost."""
    if step == EXPORT:
        return part_globs(WDS, shard_id, shard_number(shard_id))
    if step == "clips":
        return [sheet_name(shard_id), *(table_name(table, shard_id) for table in GATED_TABLES)]
    return []
