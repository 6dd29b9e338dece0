"""The release at a source: which of its files are ours, and restoring a shard from them."""

import re
import tarfile
from collections.abc import Callable, Collection
from pathlib import Path

from pointworld_assets.droid.manifest import (
    CAMERAS,
    CONFIDENCE,
    DEPTH_REFUSAL,
    FLOWS,
    MANIFEST_PATH,
    ShardEntry,
    flows_name,
    is_depth,
)
from pointworld_assets.transfer.bucket_clients import EXTRAS
from pointworld_assets.transfer.bucket_source import BucketSource
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.transfer.packages import Progress, unpack, verified_blocks
from pointworld_assets.transfer.sources import FolderSource, Repository, Source
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.errors import DamagedError, UsageError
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
