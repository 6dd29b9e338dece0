"""Deletes an output folder on request: the files that we wrote, and no other."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from pointworld_assets.clips.known_folders import forget_folder
from pointworld_assets.datasets.folder import OutputFolder
from pointworld_assets.engine.history import remember_as_it_is
from pointworld_assets.training.index import ACTIONS, INDEX, SPLITS, part_globs
from pointworld_assets.training.opening import CHUNK_MARK, CLAIM, REFUSED_MARK, UNFINISHED_MARK, WHOLE
from pointworld_assets.workspace.files import digest_file, is_litter
from pointworld_assets.workspace.home import Home

_SUBFOLDERS = (*SPLITS, INDEX, ACTIONS)
_MARKS = (UNFINISHED_MARK, CHUNK_MARK, REFUSED_MARK, CLAIM, WHOLE)
_MOST_HASHED_BYTES = 10_000_000


def erase(home: Home, folder: OutputFolder) -> tuple[int, list[str]]:
    """Returns the bytes freed, and the files that stay. It needs no free space, and can be run again after a kill."""
    with folder.alone():
        if not folder.uploads:
            with suppress(OSError):  # `lineage` knows it from now on by this alone.
                remember_as_it_is(home, folder)
        folder.close_to_readers()
        sizes = folder.listing()
        files = _written_by_us(folder, sizes)
        # The receipts say which files are ours, and the marks keep readers out, so those go last.
        records = [name for name in sizes if name.startswith(f"{folder.bookkeeping.name}/")]
        ours = dict.fromkeys([*sorted(files), *records, *(name for name in sizes if name.startswith(_MARKS))])
        for name in ours:
            folder.erase(name)
        forget_folder(home, folder)
    folder.remove_bookkeeping()
    for path in (*(folder.root / name for name in _SUBFOLDERS), folder.root):
        with suppress(OSError):
            path.rmdir()
    left = [name for name in sizes if name not in ours and not is_litter(Path(name).name)]
    return sum(sizes[name] for name in ours), sorted(left)


def _written_by_us(folder: OutputFolder, sizes: dict[str, int]) -> set[str]:
    """A file that differs from its receipt is somebody's work by now. Large ones are told by their size alone."""

    def is_as_written(name: str, size: int, digest: str) -> bool:
        if sizes.get(name) != size:
            return False
        return folder.uploads or size > _MOST_HASHED_BYTES or digest_file(folder.root / name) == digest

    ours = {folder.recipe_name}
    for receipt in filter(None, folder.all_receipts()):
        ours.update(name for name, file in receipt.outputs.items() if receipt.void or is_as_written(name, *file))
    # The files of a part whose receipt is damaged are known by their names.
    globs = [glob for part, sound in folder.parts().items() if not sound for glob in part_globs("", part)]
    ours.update(name for name in sizes if any(fnmatchcase(name, glob) for glob in globs))
    return ours & sizes.keys()
