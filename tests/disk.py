"""How much a home and its output folders take, measured apart from the budget's own books."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from pointworld_assets.workspace.files import StagedFile

SMALL_FILES = 200_000
"""Reports, tables and scans are written whatever the budget."""
_BOOKKEEPING = {"receipts", "locks", "dagster", "release", "elsewhere"}


def stored_bytes(world, *folders):
    paths = (path for root in (world.home, *map(Path, folders)) for path in root.rglob("*"))
    return sum(path.stat().st_size for path in paths if _BOOKKEEPING.isdisjoint(path.parts) and path.is_file())


@contextmanager
def watch_disk(world, *folders):
    """Gives the sizes after each large file that this process writes."""
    sizes, close = [stored_bytes(world, *folders)], StagedFile.close

    def closing(file):
        close(file)
        if file.size > 50_000:
            sizes.append(stored_bytes(world, *folders))

    with mock.patch.object(StagedFile, "close", closing):
        yield sizes
    sizes.append(stored_bytes(world, *folders))


@contextmanager
def watch_writes():
    """Gives the size of each file that this process writes."""
    sizes, close = [], StagedFile.close

    def closing(file):
        close(file)
        sizes.append(file.size)

    with mock.patch.object(StagedFile, "close", closing):
        yield sizes
