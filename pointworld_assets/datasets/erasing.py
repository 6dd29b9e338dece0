"""Deletes an output folder on request: the files that we wrote, and no other."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from pointworld_assets.clips.folder import REPORT
from pointworld_assets.clips.known_folders import forget_folder
from pointworld_assets.datasets.folder import OutputFolder
from pointworld_assets.engine.history import remember_as_it_is
from pointworld_assets.training.index import ACTIONS, INDEX, SPLITS, part_globs
from pointworld_assets.workspace.files import is_litter, remove_empty_folders
from pointworld_assets.workspace.home import Home

_HIDDEN = ".pointworld-"


def erase(home: Home, folder: OutputFolder) -> tuple[int, list[str]]:
    """Returns the bytes freed, and the files that stay. It needs no free space, and can be run again after a kill."""
    with folder.alone():
        if not folder.uploads:
            with suppress(OSError):  # `lineage` knows it from now on by this alone.
                remember_as_it_is(home, folder)
        folder.close_to_readers()
        sizes = folder.listing()
        ours = _written_by_us(folder, sizes)
        # The receipts say which files are ours, so they go after them.
        for name in sorted(
            ours, key=lambda name: (name.startswith(_HIDDEN), not name.startswith(folder.bookkeeping.name))
        ):
            folder.erase(name)
        forget_folder(home, folder)
    folder.remove_bookkeeping()
    for name in (*SPLITS, INDEX, ACTIONS):
        remove_empty_folders(folder.root / name)
    with suppress(OSError):
        folder.root.rmdir()
    left = [name for name in sizes if name not in ours and not is_litter(Path(name).name)]
    return sum(sizes[name] for name in ours), sorted(left)


def _written_by_us(folder: OutputFolder, sizes: dict[str, int]) -> set[str]:
    """A description of another size than its receipt says has been edited, and is somebody's work."""
    ours = {name for name in sizes if name.startswith(_HIDDEN)} | {folder.recipe_name}
    for receipt in filter(None, folder.all_receipts(but=REPORT)):
        ours.update(receipt.outputs)
    if described := folder.receipt(REPORT, REPORT):
        ours.update(name for name, (size, _) in described.outputs.items() if sizes.get(name) == size)
    # The files of a part whose receipt is damaged are known by their names.
    globs = [glob for part, sound in folder.parts().items() if not sound for glob in part_globs("", part)]
    ours.update(name for name in sizes if any(fnmatchcase(name, glob) for glob in globs))
    return ours & sizes.keys()
