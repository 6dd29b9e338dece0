"""Flows files that NVIDIA's script restored earlier, used where they are."""

from pathlib import Path

from pointworld_assets.droid.manifest import FLOWS, FLOWS_SUFFIX, ShardEntry
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.text import some_of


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
