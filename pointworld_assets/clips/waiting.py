"""Episodes that a command has fetched. They wait in `retired/` until it has used them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pointworld_assets.clips.places import FlowsFile
from pointworld_assets.clips.stored import RESTORE, StoredShard
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, episode_of_file, flows_name
from pointworld_assets.workspace.home import RETIRED, Home

UNMEASURED = "unmeasured"
"""The owner of the episodes that wait because a measurement failed on them."""
_FETCHED = "fetched-"


def fetched_name(shard_id: str, owner: str, checksum: str, uuid: str) -> str:
    """`owner` stands for the command."""
    return f"{RETIRED}/{shard_id}/waiting/{_FETCHED}{owner}-{checksum}/{uuid}{FLOWS_SUFFIX}"


def fetched_files(home: Home, shard_id: str, owner: str = "*") -> list[Path]:
    return sorted(home.root.glob(f"{RETIRED}/{shard_id}/*/{_FETCHED}{owner}-*/*{FLOWS_SUFFIX}"))


def waiting_originals(shard: StoredShard) -> Iterator[FlowsFile]:
    """The fetched files that the shard's receipt lists, so that its scan gives their digests."""
    restored = shard.receipts[RESTORE].outputs if shard.flows_version else {}
    for path in fetched_files(shard.home, shard.id):
        if restored.get(flows_name(episode_of_file(path.name)), (0, ""))[1] == checksum_in_name(path):
            yield FlowsFile(path, shard.digests, checksum_in_name(path))


def drop_fetched(files: Iterable[Path]) -> None:
    for path in files:
        path.unlink()
        with suppress(OSError):
            for folder in path.parents[:3]:
                folder.rmdir()


def checksum_in_name(path: Path) -> str | None:
    return path.parent.name.rpartition("-")[2] if path.parent.name.startswith(_FETCHED) else None
