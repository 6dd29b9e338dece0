"""A shard's flows files: restored from the source, or found where NVIDIA's script has restored them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from pointworld_assets.droid.flows import is_whole_file
from pointworld_assets.droid.manifest import (
    CAMERAS,
    CONFIDENCE,
    DEPTH_REFUSAL,
    FLOWS,
    FLOWS_SUFFIX,
    MANIFEST_PATH,
    ShardEntry,
    is_depth,
)
from pointworld_assets.transfer.bucket_clients import EXTRAS
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.packages import Contents, Progress, Receiver, unpack, verified_blocks
from pointworld_assets.transfer.sources import BucketSource, FolderSource, Repository, Source
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.settings import Settings, scheme_of
from pointworld_assets.workspace.text import some_of

_PARTS = "package.tar.zst.part-[0-9][0-9][0-9][0-9]"
_SMALL_FILES = (MANIFEST_PATH, "LICENSE*", f"{CAMERAS}/{_PARTS}")
_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(\S+?))?/?")


def _refuse_depth(path: str) -> None:
    if is_depth(path):
        raise UsageError(DEPTH_REFUSAL)


_RELEASE = Repository(MANIFEST_PATH, _SMALL_FILES, (*_SMALL_FILES, f"{CONFIDENCE}/{_PARTS}"), _refuse_depth)


def open_source(address: str, settings: Settings, warn: Callable[[str], None]) -> Source:
    scheme = scheme_of(address)
    _refuse_depth(address if scheme else Path(address).name)
    if not scheme:
        return FolderSource(Path(address), _RELEASE)
    if scheme in EXTRAS:
        return BucketSource(BucketPath.parse(address, settings), _RELEASE, settings, warn)
    match = _HUB.fullmatch(address)
    if not match:
        raise UsageError(
            f"SOURCE cannot be {address!r}. Give hf://datasets/OWNER/NAME[@REVISION], s3://, gs:// or a folder."
        )
    from pointworld_assets.transfer.hub import HubSource

    return HubSource(match[1], match[2], settings, _RELEASE, warn=warn)


def restore_shard(source: Source, revision: str, entry: ShardEntry, receive: Receiver, progress: Progress) -> list[str]:
    """Hand a shard's flows files to `receive`. Returns the files that it passed over.

    Only at its end is the shard verified. A flows file that it lacks costs only that episode.
    """
    listed = set(entry.members)
    contents = Contents(listed.__contains__, entry.raw_member_bytes)
    origin = source.describe(f"{FLOWS}/{entry.shard_id}")
    found = unpack(verified_blocks(source, revision, entry.files, progress), origin, contents, receive)
    if listed and not found.expected:
        raise DamagedError(f"{origin} holds none of the episodes that the manifest lists for it. Check the source.")
    return found.passed_over


def find_restored(tree: Path, entry: ShardEntry) -> dict[str, Path]:
    """The shard's files by episode, checked against the manifest's members and total size."""
    if not tree.is_dir():
        raise UsageError(f"RESTORED is {tree}, which is not a folder. Check the setting.")
    # Flat or per shard, given as the flows folder or as one above it.
    roots = (tree, tree / FLOWS, tree / Path(FLOWS).name)
    levels = ("", entry.shard_id, f"{entry.shard_id}/{FLOWS}")
    folders = [root / level for root in roots for level in levels if (root / level).is_dir()]

    def find(name: str) -> Path | None:
        return next(filter(os.path.isfile, (folder / name for folder in folders)), None)

    found = {episode: path for episode in entry.episodes if (path := find(f"{episode}{FLOWS_SUFFIX}"))}
    way_out = "Restore the shard there again, or unset RESTORED to fetch it."
    if absent := [f"{episode}{FLOWS_SUFFIX}" for episode in entry.episodes if episode not in found]:
        raise PointWorldError(f"{tree} lacks {some_of(absent)} of {entry.shard_id}. {way_out}")
    others = [find(name.removeprefix(f"{FLOWS}/")) for name in entry.passed_over]
    size = sum(path.stat().st_size for path in (*found.values(), *others) if path)
    # People copy only the flows files. The total is then unknown, so each file is asked whether it is whole.
    lacks_only_others = None in others and size < entry.raw_member_bytes and all(map(is_whole_file, found.values()))
    if size != entry.raw_member_bytes and not lacks_only_others:
        raise PointWorldError(
            f"The files of {entry.shard_id} in {tree} have a total size of {size} bytes, but the manifest says "
            f"{entry.raw_member_bytes}: one is cut short or from another revision. {way_out}"
        )
    return found
