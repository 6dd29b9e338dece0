"""Retires and deletes the clips in a home.

A clip is deleted only on request, or when the same bytes stay in the home. Whatever else takes one out of use moves it
to `retired/`.
"""

import os
import tarfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import SUBSET, Folder, folders_in_home, packages_in
from pointworld_assets.clips.places import Tars
from pointworld_assets.clips.retired import ORIGIN, Origin, clips_in_file, retired_files
from pointworld_assets.clips.stored import (
    EXPORT,
    RESTORE,
    SCAN,
    StoredShard,
    load_scan,
    note_eviction,
    note_flows,
    restored_flows,
)
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.training.index import StoredSample, TarIndex, index_name, metadata_name, part_globs, part_tars
from pointworld_assets.training.tars import IndexedTar, stored_payloads
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import (
    Meter,
    Outputs,
    digest_value,
    move_file,
    remove_empty_folders,
    stamp,
    tree_size,
    write_atomic,
)
from pointworld_assets.workspace.home import RETIRED, WDS, Home

_UNPRUNED = ".unpruned"
_UNREADABLE = (DamagedError, OSError, tarfile.TarError)


def retire(home: Home, shard_id: str, edition: str, files: Iterable[Path], owner: str = "") -> list[Path]:
    """Move tars, with their indexes, and flows files. Returns where they went."""
    folder, moved = home.root / RETIRED / shard_id / edition, []
    for path in files:
        mark = owner + digest_value(stamp(path))[:8]  # A file of the same name may have gone there before.
        is_tar = path.suffix == ".tar"
        target = folder / path.parent.name / f"{mark}-{path.name}" if is_tar else folder / mark / path.name
        target.parent.mkdir(parents=True, exist_ok=True)
        index = Path(index_name(path))
        if is_tar and index.exists():  # Copied first, so that a kill parts no tar from its index.
            write_atomic(Path(index_name(target)), index.read_bytes())
        move_file(path, target)
        moved.append(target)
    return moved


def retire_samples(home: Home, shard_id: str, edition: str, samples: Mapping[str, StoredSample], owner: str) -> None:
    """Copy samples, by their clip ids, out of a tar that is about to go."""
    _write_tar(home, home.root / RETIRED / shard_id / edition / "mixed" / owner, samples)


def retire_export(home: Home, shard_id: str, replaced: bool) -> None:
    """Move a shard's tars out of `wds/`. If new ones replace them, `prune_retired` is then due."""
    export, restored = home.receipt(shard_id, EXPORT), home.receipt(shard_id, RESTORE)
    edition = export.inputs["flows files"] if export else restored.version if restored else "unknown"
    retire(home, shard_id, edition, part_tars(home.root / WDS, shard_id))
    if replaced and (home.root / RETIRED / shard_id).is_dir():
        (home.root / RETIRED / shard_id / _UNPRUNED).touch()


def retire_flows(home: Home, shard_id: str, incoming: Outputs, version: str, listed: Collection[str]) -> None:
    """Move the flows files that those of another `version` would overwrite or leave unlisted."""
    restored, scan = home.receipt(shard_id, RESTORE), home.receipt(shard_id, SCAN)
    if not restored or restored.version == version or restored.void:
        return
    if scan and scan.inputs.get("flows files") == restored.version:
        with suppress(DamagedError, FileNotFoundError):
            origin = Origin(restored=restored, scan=load_scan(home, shard_id))
            origin.save(home.root / RETIRED / shard_id / restored.version / ORIGIN)
    changed = (n for n, old in restored.outputs.items() if (incoming[n] != old if n in incoming else n not in listed))
    retire(home, shard_id, restored.version, filter(Path.exists, (home.root / name for name in changed)))


def drop_flows(shard: StoredShard) -> None:
    """On request: `KEEP` says so."""
    if paths := restored_flows(shard.home, shard.receipts.get(RESTORE)):
        note_flows(shard.home, shard.id, dropped=True, synced=False)
        for path in paths:
            os.unlink(path)


def drop_fetched(files: list[Path], meter: Meter) -> None:
    """Delete flows files that a command fetched for itself, and has used."""
    meter.keep(-sum(path.stat().st_size for path in files))
    for path in files:
        path.unlink()
        with suppress(OSError):
            for folder in path.parents[:3]:
                folder.rmdir()


def evict(shard: StoredShard) -> int:
    """On request: delete its flows files and tars. The caller holds its lock. Returns the bytes freed.

    It needs no free space, since a full disk is a reason to evict.
    """
    home, globs = shard.home, part_globs(WDS, shard.id, shard_number(shard.id))
    tars = part_tars(home.root / WDS, shard.id)
    exported = bool(tars) or EXPORT in shard.receipts  # Else a metadata file of that name is another program's.
    files = [
        *map(Path, restored_flows(home, shard.receipts.get(RESTORE))),
        *(p for g in globs if exported for p in home.root.glob(g)),
    ]
    if not files and not exported:
        return 0
    freed = sum(path.stat().st_size for path in files)
    note_eviction(home, shard.id, True)
    for path in files:
        path.unlink()
    with suppress(OSError):
        note_flows(home, shard.id, dropped=True, synced=False)
    home.forget(shard.id, EXPORT)  # Its receipt goes last, and so marks an eviction that was interrupted.
    return freed


def evict_part(folder: Folder, shard_id: str) -> int:
    """On request: delete a shard's files in a folder. Returns the bytes freed."""
    with folder.lock(shard_id):
        files = folder.files(shard_id)
        freed = sum(path.stat().st_size for path in files)
        for path in files:
            path.unlink()
        folder.forget(shard_id, folder.kind)
    return freed


def empty_retired(home: Home, shard_id: str) -> int:
    """On request. Returns the bytes freed."""
    folder = home.root / RETIRED / shard_id
    with home.lock(shard_id):
        before = tree_size(folder)
        bookkeeping = (f"*/{ORIGIN}", "*/index/*.tar.jsonl", "*/metadata_rank*.json", _UNPRUNED)
        for path in [
            *retired_files(home, shard_id, "*"),
            *(path for name in bookkeeping for path in folder.glob(name)),
        ]:
            path.unlink()
        remove_empty_folders(folder)
        return before - tree_size(folder)


def needs_pruning(shard: StoredShard) -> bool:
    return os.path.exists(f"{shard.home.root}/{RETIRED}/{shard.id}/{_UNPRUNED}")


def prune_retired(shard: StoredShard) -> None:
    """Delete the retired clips that are back in use. Those of an earlier manifest entry stay."""
    home, folder = shard.home, shard.home.root / RETIRED / shard.id
    if not folder.is_dir():
        return
    exported = ClipSource(shard).exported_samples()
    subsets = (
        one for one in folders_in_home(home, SUBSET) if shard.entry.digest in packages_in(one.receipt(shard.id, SUBSET))
    )
    in_subsets = Tars(tar for one in subsets for tar in one.files(shard.id) if tar.suffix == ".tar").samples

    def tars(edition: str) -> list[Path]:  # A flows file holds more than the tars of its clips.
        return [path for path in retired_files(home, shard.id, edition) if path.suffix == ".tar"]

    prune(home, tars(shard.entry.digest), {*exported, *in_subsets}.__contains__)
    if shard.flows_version:
        prune(home, tars(shard.flows_version), exported.__contains__)
        for name in (ORIGIN, metadata_name("", shard_number(shard.id))):
            (folder / shard.flows_version / name).unlink(missing_ok=True)
    (folder / _UNPRUNED).unlink(missing_ok=True)
    remove_empty_folders(folder)


def holds_only(path: Path, needless: Callable[[str], bool]) -> bool:
    try:
        return all(map(needless, clips_in_file(path)))
    except _UNREADABLE:
        return False


def prune(home: Home, files: Iterable[Path], needless: Callable[[str], bool]) -> None:
    """Delete clips from retired files. A file that cannot be read or rewritten stays as it is."""
    for path in files:
        with suppress(*_UNREADABLE):
            clip_ids = clips_in_file(path)
            kept = {clip_id for clip_id in clip_ids if not needless(clip_id)}
            if kept == clip_ids or (kept and path.suffix != ".tar"):
                continue
            if kept:
                samples = {sample.key: sample for sample in TarIndex(path).samples() if sample.key in kept}
                _write_tar(home, path.with_name(path.name.partition("-")[0]), samples)
            path.unlink()
            Path(index_name(path)).unlink(missing_ok=True)


def _write_tar(home: Home, prefix: Path, samples: Mapping[str, StoredSample]) -> None:
    """Takes no shard's lock, since the gate may hold that and be waiting for the caller."""
    with home.staging(RETIRED) as staging:
        tar = IndexedTar(staging, f"{prefix.relative_to(home.root)}-{digest_value(sorted(samples))[:8]}.tar")
        for key, sample in samples.items():
            tar.add(key, stored_payloads(sample))
        tar.finish()
        staging.publish()
