"""Deletes a shard's flows files and tars. That happens only on request: by `evict`, or by `KEEP`."""

import os
from contextlib import suppress
from pathlib import Path

from pointworld_assets.clips.stored import EXPORT, RESTORE, StoredShard, note_eviction, note_flows, restored_flows
from pointworld_assets.clips.waiting import drop_waiting, run_owner, waiting_places
from pointworld_assets.training.index import part_globs, part_tars
from pointworld_assets.workspace.home import WDS


def drop_flows(shard: StoredShard) -> None:
    if paths := restored_flows(shard.home, shard.receipts.get(RESTORE)):
        note_flows(shard.home, shard.id, dropped=True, synced=False)
        for path in paths:
            os.unlink(path)


def evict(shard: StoredShard) -> int:
    """The caller holds its lock. Returns the bytes freed.

    It needs no free space, since a full disk is a reason to evict.
    """
    home, globs = shard.home, part_globs(WDS, shard.id)
    tars = part_tars(home.root / WDS, shard.id)
    exported = bool(tars) or EXPORT in shard.receipts  # Else a metadata file of that name is another program's.
    files = [
        *map(Path, restored_flows(home, shard.receipts.get(RESTORE))),
        *(p for g in globs if exported for p in home.root.glob(g)),
    ]
    if not files and not exported and not waiting_places(home, shard.id, run_owner(shard.entry)):
        return 0
    freed = sum(path.stat().st_size for path in files)
    note_eviction(home, shard.id, True)
    freed += drop_waiting(home, shard.id, run_owner(shard.entry))
    for path in files:
        path.unlink()
    with suppress(OSError):
        note_flows(home, shard.id, dropped=True, synced=False)
    home.forget(shard.id, EXPORT)  # Its receipt goes last, and so marks an eviction that was interrupted.
    return freed
