"""Changes to the store: create, delete, check and repair. Writers take turns under one lock."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pointworld_assets.clips.snapshot_store import (
    SNAPSHOTS,
    Blobs,
    BlobWriter,
    Snapshot,
    Version,
    list_versions,
    version_name,
)
from pointworld_assets.datasets.reader import FolderReader
from pointworld_assets.engine.integrity import Damage
from pointworld_assets.engine.project import Project
from pointworld_assets.snapshots.capture import capture, new_version
from pointworld_assets.snapshots.capture_folder import capture_folder
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import remove_durably
from pointworld_assets.workspace.home import Home

_UNSWEPT = "snapshots/unswept"
"""While it exists, there may be blobs that no version needs."""
_TO_REPAIR = "snapshots/to-repair"
_QUARANTINE = "snapshots/damaged"


def create_snapshot(
    project: Project,
    name: str,
    *,
    message: str = "",
    where: str | None = None,
    with_data: bool = False,
    compare: bool = False,
    folder: FolderReader | None = None,
) -> tuple[Version, dict[str, int]]:
    """Returns the version, and the counts of chunks written and reused."""

    def fill(writer: BlobWriter) -> Version:
        version = new_version(project, writer, name, message, where, with_data)
        return capture_folder(project, writer, version, folder) if folder else capture(project, writer, version)

    return add_snapshot(project.home, name, fill, compare)


def add_snapshot(
    home: Home, name: str, fill: Callable[[BlobWriter], Version], compare: bool = False
) -> tuple[Version, dict[str, int]]:
    path = version_name(name)
    with home.staging(SNAPSHOTS) as staging:
        if (home.root / path).exists():
            raise PointWorldError(
                f"A snapshot named {name} exists already, and is never overwritten. "
                "Choose another name; `import` takes --name."
            )
        earlier, _ = list_versions(home)
        left_by_a_kill = _mark(home, _UNSWEPT)
        writer = BlobWriter(staging, compare)
        try:
            version = fill(writer)
        except Exception:
            with suppress(DamagedError):
                _sweep(home)
            raise
        version.parent, version.time = earlier[-1].name if earlier else None, datetime.now(UTC)
        staging.write(path, version.to_bytes())  # Last: every blob that it names is synced and in place.
        staging.publish()
        if left_by_a_kill:
            with suppress(DamagedError):
                _sweep(home)
        else:
            (home.root / _UNSWEPT).unlink()
    return version, dict(writer.counts)


def delete_snapshot(home: Home, name: str) -> int:
    """Returns the bytes freed."""
    path = home.root / version_name(name)
    with home.staging(SNAPSHOTS):
        if not path.exists():
            raise PointWorldError(f"There is no snapshot named {name}. See `pointworld-assets snapshot list`.")
        list_versions(home)  # Refuses a store of a newer format before anything is deleted.
        _mark(home, _UNSWEPT)
        remove_durably(path)
        try:
            return _sweep(home)
        except DamagedError as error:
            raise DamagedError(f"{name} is deleted, but nothing was freed: {error}") from None


def check_store(home: Home, on_bytes: Callable[[int], None] = lambda count: None) -> list[Damage]:
    """Hashes every blob. A damaged one is set aside, so that no later snapshot reuses it."""
    if not (home.root / SNAPSHOTS).is_dir():
        return []
    with home.lock(SNAPSHOTS):
        blobs, (versions, damaged) = Blobs(home.root), list_versions(home)
        for sha256, path in blobs:
            on_bytes(path.stat().st_size)
            try:
                blobs.read(sha256)
            except DamagedError:
                (home.root / _QUARANTINE).mkdir(exist_ok=True)
                os.replace(path, home.root / _QUARANTINE / sha256)
        damages = [Damage(str(path), "altered", f"snapshot {path.stem}") for path in damaged]
        for sha256, names in _lost_blobs(home, versions).items():
            _mark(home, _TO_REPAIR)
            cause = "altered" if (home.root / _QUARANTINE / sha256).exists() else "missing"
            damages.append(Damage(str(blobs.path(sha256)), cause, f"snapshots {', '.join(names)}"))
    return damages


def repair_store(project: Project) -> list[str]:
    """Refill lost blobs from the home's data. Returns the snapshots that are still damaged."""
    home = project.home
    if not (home.root / _TO_REPAIR).exists():
        return []
    with home.staging(SNAPSHOTS) as staging:
        versions, _ = list_versions(home)
        tried: dict[str, Any] = {}
        while (lost := _lost_blobs(home, versions)) != tried:  # A mended listing may show more that is lost.
            tried, damaged_names = lost, {name for names in lost.values() for name in names}
            for where, with_data in {(v.where, v.with_data) for v in versions if v.name in damaged_names}:
                with suppress(PointWorldError):
                    writer = BlobWriter(staging, only=lost)
                    capture(project, writer, new_version(project, writer, "repair", "", where, with_data))
        for path in home.root.glob(f"{_QUARANTINE}/*"):
            if path.name not in lost:
                path.unlink()
        (home.root / _TO_REPAIR).unlink(missing_ok=True)
    return sorted({name for names in lost.values() for name in names})


def _lost_blobs(home: Home, versions: list[Version]) -> dict[str, list[str]]:
    present = {sha256 for sha256, _ in Blobs(home.root)}
    lost: dict[str, list[str]] = {}
    for version in versions:
        for sha256 in sorted({blob for blob in Snapshot(home, version).needed_blobs([]) if blob not in present}):
            lost.setdefault(sha256, []).append(version.name)
    return lost


def _sweep(home: Home) -> int:
    versions, damaged = list_versions(home)
    unreadable = list(map(str, damaged))
    needed = {blob for version in versions for blob in Snapshot(home, version).needed_blobs(unreadable)}
    if unreadable:
        raise DamagedError(f"{unreadable[0]} is damaged and may name any blob. Run `pointworld-assets verify`.")
    freed = 0
    for sha256, path in Blobs(home.root):
        if sha256 not in needed:
            freed += path.stat().st_size
            path.unlink()
    (home.root / _UNSWEPT).unlink()
    return freed


def _mark(home: Home, name: str) -> bool:
    """Returns whether the mark was there already."""
    path = home.root / name
    existed = path.exists()
    path.parent.mkdir(exist_ok=True)
    path.touch()
    return existed
