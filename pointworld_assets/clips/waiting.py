"""What a download has kept for a command. It waits in `retired/` until that command has used it.

Clips wait in tars, which `staged.py` writes. An episode waits as its flows file only where tars will not do.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pointworld_assets.clips.places import ClipFile, FlowsFile, TarFile
from pointworld_assets.clips.stored import RESTORE, StoredShard
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, ShardEntry, episode_of_file, flows_name
from pointworld_assets.training.index import index_name
from pointworld_assets.workspace.home import RETIRED, Home

UNMEASURED = "unmeasured"
"""The owner of the episodes that wait because a measurement failed on them."""
STAGED_RECORD = "staged.json"
_FETCHED = "fetched-"


def run_owner(entry: ShardEntry) -> str:
    """The owner of what waits for the shard's own steps. Another package's clips are not theirs to drop."""
    return f"run{entry.digest[:8]}"


def fetched_name(shard_id: str, owner: str, checksum: str, uuid: str) -> str:
    """`owner` stands for the command."""
    return f"{RETIRED}/{shard_id}/waiting/{_FETCHED}{owner}-{checksum}/{uuid}{FLOWS_SUFFIX}"


def staged_folder(shard_id: str, owner: str, mark: str) -> str:
    return f"{RETIRED}/{shard_id}/staged-{owner}-{mark}"


def fetched_files(home: Home, shard_id: str, owner: str = "*") -> list[Path]:
    return sorted(home.root.glob(f"{RETIRED}/{shard_id}/*/{_FETCHED}{owner}-*/*{FLOWS_SUFFIX}"))


def waiting_tars(home: Home, shard_id: str, owner: str = "*") -> list[TarFile]:
    """The newest first, since a second download replaces what was damaged."""
    paths = home.root.glob(f"{staged_folder(shard_id, owner, '*')}/*/*.tar")
    return [TarFile(path) for path in sorted(paths, key=lambda path: path.parts[-3][-16:], reverse=True)]


def waiting_places(home: Home, shard_id: str, owner: str) -> list[ClipFile]:
    return [*map(FlowsFile, fetched_files(home, shard_id, owner)), *waiting_tars(home, shard_id, owner)]


def waiting_originals(shard: StoredShard) -> Iterator[FlowsFile]:
    """The fetched files that the shard's receipt lists, so that its scan gives their digests."""
    restored = shard.receipts[RESTORE].outputs if shard.flows_version else {}
    for path in fetched_files(shard.home, shard.id):
        if restored.get(flows_name(episode_of_file(path.name)), (0, ""))[1] == checksum_in_name(path):
            yield FlowsFile(path, shard.digests, checksum_in_name(path))


def delete_retired(path: Path) -> int:
    """A tar or a flows file in the home's `retired/`, with what describes it. Returns its size."""
    size = path.stat().st_size
    if path.suffix == ".tar":
        (path.parents[1] / STAGED_RECORD).unlink(missing_ok=True)
    path.unlink()
    Path(index := index_name(path)).unlink(missing_ok=True)
    for folder in (Path(index).parent, *path.parents[:3]):
        with suppress(OSError):
            folder.rmdir()
    return size


def drop_waiting(home: Home, shard_id: str, owner: str) -> int:
    """Returns the bytes freed."""
    return sum(delete_retired(file.path) for file in waiting_places(home, shard_id, owner))


def checksum_in_name(path: Path) -> str | None:
    return path.parent.name.rpartition("-")[2] if path.parent.name.startswith(_FETCHED) else None
