"""Opens the output folder at a place, on disk or in a bucket."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pointworld_assets.datasets.bucket import BucketFolder
from pointworld_assets.datasets.chunks import ALL_CHUNKS, Chunk
from pointworld_assets.datasets.folder import OutputFolder
from pointworld_assets.engine.project import Project
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import UPLOADS

Destination = Path | BucketPath


def output_folder(project: Project, place: Destination, kind: str, chunk: Chunk = ALL_CHUNKS) -> OutputFolder:
    """Nothing is written until it is claimed."""
    if isinstance(place, Path):
        return OutputFolder(project, place.absolute(), kind, chunk)
    home = project.home
    mirrors = home.root / UPLOADS if home.writable else Path(tempfile.gettempdir(), f"pointworld-{os.getuid()}")
    return BucketFolder(project, mirrors / f"{digest_value(str(place))[:16]}-{chunk.number}", kind, chunk, place)


@contextmanager
def peek_at_folder(project: Project, place: Destination | None, kind: str) -> Iterator[OutputFolder]:
    """For a dry run: the folder as it is. Without a place, it is an empty one in the home."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(place, BucketPath):
            folder: OutputFolder = BucketFolder(project, Path(scratch), kind, ALL_CHUNKS, place)
        else:
            folder = output_folder(project, place or project.home.root / f"{kind}s/.{Path(scratch).name}", kind)
        folder.refresh()
        folder.parts()  # Older ones may teach the home the digests that the plan needs.
        yield folder


def real_address(place: Destination) -> str:
    """The same for every way to a folder, through links or `..` too."""
    return str(place.resolve() if isinstance(place, Path) else place)
