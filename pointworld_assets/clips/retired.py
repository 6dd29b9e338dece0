"""Reads `retired/<shard>/<edition>/`, which holds clips that were taken out of use.

The edition says which bytes these are: the version of the flows files that an export was made from, or the digest of
the manifest entry that a subset was made for.
"""

import tarfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.places import clips_in_flows
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, ShardEntry
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.training.index import TarIndex
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import tree_size
from pointworld_assets.workspace.home import RETIRED, Home, Receipt
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import format_bytes, some_of

ORIGIN = "origin.json"
UNMEASURED = "unmeasured"
"""The owner of the episodes that wait because a measurement failed on them."""
_FETCHED = "fetched-"


class Origin(Record):
    """What was known of an edition when a changed manifest replaced it. It serves again if the change is undone."""

    restored: Receipt
    scan: list[EpisodeScan]


def retired_files(home: Home, shard_id: str, edition: str) -> dict[Path, str | None]:
    """The retired files, each with its digest if its folder's name has one."""
    folder = home.root / RETIRED / shard_id
    paths = sorted(path for name in ("*.tar", f"*{FLOWS_SUFFIX}") for path in folder.glob(f"{edition}/*/{name}"))
    return {
        path: path.parent.name.rpartition("-")[2] if path.parent.name.startswith(_FETCHED) else None for path in paths
    }


def fetched_name(entry: ShardEntry, owner: str, digest: str, uuid: str) -> str:
    """Where a fetched episode waits until the command that `owner` stands for has used it."""
    return f"{RETIRED}/{entry.shard_id}/{entry.digest}/{_FETCHED}{owner}-{digest}/{uuid}{FLOWS_SUFFIX}"


def fetched_files(home: Home, shard_id: str, owner: str, edition: str = "*") -> list[Path]:
    return sorted(home.root.glob(f"{RETIRED}/{shard_id}/{edition}/{_FETCHED}{owner}-*/*{FLOWS_SUFFIX}"))


def retired_origin(shard: StoredShard) -> Origin | None:
    for path in sorted((shard.home.root / RETIRED / shard.id).glob(f"*/{ORIGIN}")):
        origin = Origin.load_if_sound(path)
        if origin and origin.restored.inputs["manifest entry"] == shard.entry.digest:
            return origin
    return None


class Retired(NamedTuple):
    clips: int
    bytes: int


def survey_retired(home: Home) -> dict[str, Retired]:
    """By shard."""
    found = {}
    for folder in sorted(home.root.glob(f"{RETIRED}/*")):
        if files := retired_files(home, folder.name, "*"):
            clip_ids = set()
            for path in files:
                with suppress(PointWorldError, OSError, tarfile.TarError):
                    clip_ids |= clips_in_file(path)
            found[folder.name] = Retired(len(clip_ids), tree_size(folder))
    return found


def describe_retired(home: Home) -> str | None:
    if not (found := survey_retired(home)):
        return None
    clips, size = sum(one.clips for one in found.values()), sum(one.bytes for one in found.values())
    return (
        f"retired/ holds {clips} clips of {some_of(list(found))} ({format_bytes(size)}). "
        "They come back with no download once the cause is undone."
    )


def clips_in_file(path: Path) -> set[str]:
    if path.suffix != ".tar":
        return clips_in_flows(path)
    try:
        return {sample.key for sample in TarIndex(path).samples()}
    except DamagedError:
        with tarfile.open(path) as archive:
            return {name.partition(".")[0] for name in archive.getnames()}
