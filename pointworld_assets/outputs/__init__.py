"""The one output folder, on disk or in a bucket. A command claims it, writes its parts and finishes it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pointworld_assets.clips.known_folders import MIXTURE, SUBSET, folders_in_home
from pointworld_assets.outputs.bucket import BucketFolder
from pointworld_assets.outputs.folder import ALL_CHUNKS, Chunk, OutputFolder
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import UPLOADS, Home

Destination = Path | BucketPath


def output_folder(home: Home, place: Destination, kind: str, chunk: Chunk = ALL_CHUNKS) -> OutputFolder:
    """Nothing is written until it is claimed."""
    if isinstance(place, Path):
        return OutputFolder(home, place.absolute(), kind, chunk)
    mirrors = home.root / UPLOADS if home.writable else Path(tempfile.gettempdir(), f"pointworld-{os.getuid()}")
    return BucketFolder(home, mirrors / f"{digest_value(str(place))[:16]}-{chunk.number}", kind, chunk, place)


@contextmanager
def peek_at_folder(home: Home, place: Destination | None, kind: str) -> Iterator[OutputFolder]:
    """For a dry run: the folder as it is. Without a place, it is an empty one in the home."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(place, BucketPath):
            folder: OutputFolder = BucketFolder(home, Path(scratch), kind, ALL_CHUNKS, place)
        else:
            folder = output_folder(home, place or home.root / f"{kind}s/.{Path(scratch).name}", kind)
        folder.refresh()
        yield folder


def retire_refused(home: Home, shard_id: str, refused: set[str]) -> None:
    """Take refused clips out of the home's subsets and mixtures. The sensors build the rest again."""
    for found in folders_in_home(home, SUBSET, MIXTURE):
        folder, part = OutputFolder(home, found.root, found.kind), found.part_of(shard_id)
        if part in folder.scopes():
            with folder.lock(part):
                receipt = folder.receipt(part, folder.kind)
                if (receipt.void or refused & folder.clips(shard_id)) if receipt else folder.files(part):
                    folder.remove_part(part)
