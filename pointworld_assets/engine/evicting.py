"""Gives back the space of shards, and says what undoing that would cost."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pointworld_assets.clips.folder import FETCHED, KINDS, REPORT, SUBSET, Folder
from pointworld_assets.clips.known_folders import known_folders
from pointworld_assets.clips.removal import evict
from pointworld_assets.clips.retired import empty_retired
from pointworld_assets.clips.stored import EVICTION, EXPORT, note_asked_back
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.home import RETIRED


@dataclass
class FreedSpace:
    shard_ids: list[str] = field(default_factory=list)
    bytes: int = 0
    download: int = 0
    """What fetching it again would take."""


def evict_shards(project: Project, shard_ids: Iterable[str]) -> FreedSpace:
    freed = FreedSpace()
    for shard_id in shard_ids:
        with project.home.lock(shard_id):
            note_asked_back(project.home, shard_id, False)
            shard = Shard(project, shard_id)
            if size := evict(shard) + _evict_fetched(project, shard_id):
                freed.shard_ids.append(shard_id)
                freed.bytes += size
                freed.download += 0 if shard.restored and shard.restored.adopted else shard.entry.packed_bytes
    return freed


def _evict_fetched(project: Project, shard_id: str) -> int:
    fetched = Folder(project.home.root / FETCHED, SUBSET)
    if shard_id not in fetched.scopes():
        return 0
    size = fetched.evict_part(shard_id)
    with suppress(OSError):  # The disk may still be full.
        fetched.withdraw(REPORT, REPORT)
    return size


def evict_retired(project: Project, shard_ids: list[str] | None) -> FreedSpace:
    """In the home and in the folders on disk that it knows: of these shards, or all."""
    home, entries, sizes = project.home, project.manifest.entries, Counter[str]()
    for name in (folder.name for folder in home.root.glob(f"{RETIRED}/*/")):
        if shard_ids is None or name in shard_ids:
            sizes[name] += empty_retired(home, name)
    for folder in known_folders(home, *KINDS):
        if folder.writable and not folder.uploads:
            sizes.update(folder.empty_retired(shard_ids))
    names = sorted(+sizes)
    return FreedSpace(names, sizes.total(), sum(entries[name].packed_bytes for name in names if name in entries))


def finish_evictions(project: Project) -> None:
    """An eviction that was killed would leave `wds/` with counts that do not match its tars."""
    home = project.home
    for shard_id in (path.parent.name for path in home.receipts.glob(f"*/{EVICTION}.json")):
        if shard_id in project.manifest.entries and os.path.exists(home.receipt_path(shard_id, EXPORT)):
            with home.lock_if_free(shard_id) as free:
                if free and (shard := Shard(project, shard_id)).evicted:
                    evict(shard)
