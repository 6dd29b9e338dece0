"""The one rule for retiring, and the home's `retired/`.

What a write takes out of use is renamed aside. A retired file goes once all its clips are in use again, or on request.
"""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.places import ClipFile, FlowsFile, TarFile
from pointworld_assets.clips.stored import RESTORE, SCAN, StoredShard, load_scan
from pointworld_assets.clips.waiting import STAGED_RECORD, checksum_in_name, delete_retired
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.training.index import index_name, part_tars
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import Outputs, move_file, remove_empty_folders, tree_size, write_atomic
from pointworld_assets.workspace.home import RETIRED, WDS, Home, Receipt
from pointworld_assets.workspace.records import Record

LONE_TARS = "mixture"
"""In `retired/`, the folder for mixtures that were written as one tar."""
_ORIGIN = "origin.json"
_UNPRUNED = ".unpruned"


def new_mark() -> str:
    """A name for files that are retired together. Later ones sort later."""
    return f"{time.time_ns():016x}"


def move_aside(path: Path, target: Path) -> None:
    """A tar's index is copied first, so that a kill parts no tar from its index."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tar" and (index := Path(index_name(path))).exists():
        write_atomic(Path(index_name(target)), index.read_bytes())
    move_file(path, target)


def needless(retired: Iterable[ClipFile], live: Iterable[ClipFile]) -> list[ClipFile]:
    """The retired files whose clips are all in use again, or in a retired file before them that stays.

    A flows file holds more than the tars of its clips, so only flows files stand in for it. One that cannot be read
    stays.
    """
    retired, found = list(retired), []
    holders: dict[tuple[str, str], list[ClipFile]] = defaultdict(list)

    def stands_in(other: ClipFile, file: ClipFile, clip: tuple[str, str]) -> bool:
        if isinstance(file, FlowsFile) and not isinstance(other, FlowsFile):
            return False
        return other not in retired or _reads(other, *clip)  # It may have been retired for its damage.

    for file in (*live, *retired) if retired else ():
        try:
            contents = file.contents()
        except (DamagedError, OSError):
            continue
        is_held = file in retired and all(holders[clip] for clip in contents)
        if is_held and all(any(stands_in(other, file, clip) for other in holders[clip]) for clip in contents):
            found.append(file)
        else:
            for clip in contents:
                holders[clip].append(file)
    return found


def _reads(file: ClipFile, clip_id: str, digest: str) -> bool:
    with suppress(DamagedError):
        return bool(file.read(clip_id, digest))
    return False


def retired_files(home: Home, shard_id: str, thorough: bool = False) -> list[ClipFile]:
    folder = home.root / RETIRED / shard_id
    tars = [TarFile(path, thorough) for path in sorted(folder.glob("*/*/*.tar"))]
    return [
        *tars,
        *(FlowsFile(path, checksum=checksum_in_name(path)) for path in sorted(folder.glob(f"*/*/*{FLOWS_SUFFIX}"))),
    ]


def retire_export(home: Home, shard_id: str, replaced: bool) -> None:
    """Move a shard's tars out of `wds/`. If new ones replace them, `prune_retired` is then due."""
    folder, mark = home.root / RETIRED / shard_id, new_mark()
    for tar in part_tars(home.root / WDS, shard_id):
        move_aside(tar, folder / mark / tar.parent.name / tar.name)
    if replaced and folder.is_dir():
        (folder / _UNPRUNED).touch()


def needs_pruning(shard: StoredShard) -> bool:
    return os.path.exists(f"{shard.home.root}/{RETIRED}/{shard.id}/{_UNPRUNED}")


def prune_retired(shard: StoredShard) -> None:
    """Delete the retired tars whose clips are back in `wds/`, which must be current."""
    folder = shard.home.root / RETIRED / shard.id
    if not folder.is_dir():
        return
    tars = [file for file in retired_files(shard.home, shard.id) if isinstance(file, TarFile)]
    live = [TarFile(tar) for tar in part_tars(shard.home.root / WDS, shard.id)]
    for file in needless(tars, live):
        delete_retired(file.path)
    (folder / str(shard.flows_version) / _ORIGIN).unlink(missing_ok=True)
    (folder / _UNPRUNED).unlink(missing_ok=True)
    remove_empty_folders(folder)


def empty_retired(home: Home, shard_id: str) -> int:
    """On request. Returns the bytes freed."""
    folder = home.root / RETIRED / shard_id
    with home.lock(shard_id):
        before = tree_size(folder)
        for file in retired_files(home, shard_id):
            delete_retired(file.path)
        records = f"*/{_ORIGIN}", f"*/{STAGED_RECORD}", "*/index/*.jsonl", _UNPRUNED
        for path in [path for name in records for path in folder.glob(name)]:
            path.unlink()
        remove_empty_folders(folder)
        return before - tree_size(folder)


# The flows files of a package that another has replaced.


class EarlierPackage(Record):
    """What was known of a package when a changed manifest replaced it. It serves again if the change is undone."""

    restored: Receipt
    scan: list[EpisodeScan]


def retire_flows(home: Home, shard_id: str, incoming: Outputs, version: str, listed: Collection[str]) -> None:
    """Move the flows files that those of another `version` would overwrite or leave unlisted."""
    restored, scan = home.receipt(shard_id, RESTORE), home.receipt(shard_id, SCAN)
    if not restored or restored.version == version or restored.void:
        return
    folder = home.root / RETIRED / shard_id
    if scan and scan.inputs.get("flows files") == restored.version:
        with suppress(DamagedError, FileNotFoundError):
            EarlierPackage(restored=restored, scan=load_scan(home, shard_id)).save(folder / restored.version / _ORIGIN)
    target = folder / new_mark() / "flows"
    for name, old in restored.outputs.items():
        is_replaced = incoming[name] != old if name in incoming else name not in listed
        if is_replaced and (path := home.root / name).exists():
            move_aside(path, target / path.name)


def earlier_package(shard: StoredShard) -> EarlierPackage | None:
    for path in sorted((shard.home.root / RETIRED / shard.id).glob(f"*/{_ORIGIN}")):
        origin = EarlierPackage.load_if_sound(path)
        if origin and origin.restored.inputs["manifest entry"] == shard.entry.digest:
            return origin
    return None


class Retired(NamedTuple):
    clips: int
    bytes: int

    @classmethod
    def of(cls, files: Collection[ClipFile]) -> "Retired":
        clip_ids = {clip_id for file in files for clip_id in file.clip_ids()}
        return cls(len(clip_ids), sum(file.path.stat().st_size for file in files))


def survey_retired(home: Home) -> dict[str, Retired]:
    """By shard."""
    held = {folder.name: retired_files(home, folder.name) for folder in sorted(home.root.glob(f"{RETIRED}/*"))}
    return {name: Retired.of(files) for name, files in held.items() if files}
