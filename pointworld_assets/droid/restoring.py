"""A shard's flows files: restored from the source, or found where NVIDIA's script has restored them."""

import re
import tarfile
from collections.abc import Callable, Collection
from pathlib import Path

from pointworld_assets.droid.manifest import (
    CAMERAS,
    CONFIDENCE,
    DEPTH_REFUSAL,
    FLOWS,
    FLOWS_SUFFIX,
    MANIFEST_PATH,
    ShardEntry,
    flows_name,
    is_depth,
)
from pointworld_assets.transfer.bucket_clients import EXTRAS
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.packages import Progress, unpack, verified_blocks
from pointworld_assets.transfer.sources import BucketSource, FolderSource, Repository, Source
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import Staging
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
        return BucketSource(BucketPath.parse(address, settings), _RELEASE, settings.connections)
    match = _HUB.fullmatch(address)
    if not match:
        raise UsageError(
            f"SOURCE cannot be {address!r}. Give hf://datasets/OWNER/NAME[@REVISION], s3://, gs:// or a folder."
        )
    from pointworld_assets.transfer.hub import HubSource

    return HubSource(match[1], match[2], settings, _RELEASE, warn=warn)


def restore_shard(
    source: Source,
    revision: str,
    entry: ShardEntry,
    staging: Staging,
    *,
    episodes: Collection[str] | None = None,
    progress: Progress | None = None,
    on_staged: Callable[[str], None] = lambda name: None,
) -> None:
    """Stage a shard's flows files, or only those of `episodes`. The whole shard is verified either way."""
    listed = set(entry.members)
    wanted = listed if episodes is None else {flows_name(episode) for episode in episodes}

    def destination(name: str) -> str | None:
        if name not in listed:
            raise tarfile.TarError(f"it holds {name!r}, which the manifest does not list")
        return name if name in wanted else None

    origin = source.describe(f"{FLOWS}/{entry.shard_id}")
    blocks = verified_blocks(source, revision, entry.files, progress)
    found = unpack(
        blocks,
        origin,
        staging,
        folder=FLOWS,
        most_bytes=entry.raw_member_bytes,
        destination=destination,
        on_staged=on_staged,
    )
    if absent := sorted(listed - found):
        raise DamagedError(f"{origin} lacks {some_of(absent)}, which the manifest lists. Check the source.")


def find_restored(tree: Path, entry: ShardEntry) -> dict[str, Path]:
    """The shard's files by episode, checked against the manifest's members and total size."""
    if not tree.is_dir():
        raise UsageError(f"RESTORED is {tree}, which is not a folder. Check the setting.")
    # Flat or per shard, given as the flows folder or as one above it.
    roots = (tree, tree / FLOWS, tree / Path(FLOWS).name)
    levels = ("", entry.shard_id, f"{entry.shard_id}/{FLOWS}")
    folders = [root / level for root in roots for level in levels if (root / level).is_dir()]
    found = {}
    for episode in entry.episodes:
        candidates = (folder / f"{episode}{FLOWS_SUFFIX}" for folder in folders)
        if path := next(filter(Path.is_file, candidates), None):
            found[episode] = path
    way_out = "Restore the shard there again, or unset RESTORED to fetch it."
    if absent := [f"{episode}{FLOWS_SUFFIX}" for episode in entry.episodes if episode not in found]:
        raise PointWorldError(f"{tree} lacks {some_of(absent)} of {entry.shard_id}. {way_out}")
    size = sum(path.stat().st_size for path in found.values())
    if size != entry.raw_member_bytes:
        raise PointWorldError(
            f"The files of {entry.shard_id} in {tree} have a total size of {size} bytes, but the manifest says "
            f"{entry.raw_member_bytes}: one is cut short or from another revision. {way_out}"
        )
    return found
