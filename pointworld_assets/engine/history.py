"""The home's memory of each version of a training folder: its keys and how they were chosen, but not its bytes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pointworld_assets.clips.folder import Folder
from pointworld_assets.training.identity import id_of_sums, sum_of_tar
from pointworld_assets.training.index import SPLITS, TRAINER_SPLITS, TarIndex
from pointworld_assets.training.opening import REPORT_FILE, open_split
from pointworld_assets.upgrade import upgraded_report
from pointworld_assets.workspace.errors import DamagedError, PointWorldError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import WDS, Home
from pointworld_assets.workspace.records import Record

_SCOPE = "folders"


class _Tar(Record):
    """It is named by the digest of its index, so that versions share it."""

    keys: list[str]


class FolderVersion(Record):
    id: str | None
    folder: str
    kind: str
    command: list[str] | None
    origin: dict[str, str]
    """How its clips were chosen."""
    revision: str | None
    tars: dict[str, list[str]]
    """By split, the digests of their indexes, in the loader's order."""
    time: datetime

    def keys(self, home: Home, split: str) -> list[str]:
        tars = [_Tar.load(home.receipt_path(_SCOPE, f"tar.{digest}")) for digest in self.tars.get(split, ())]
        if None in tars:
            raise DamagedError(f"A record of {self.folder} has been deleted from {home.receipts / _SCOPE}.")
        return [key for tar in tars if tar for key in tar.keys]


def read_report(path: Path, origin: str = "") -> dict[str, Any]:
    try:
        return upgraded_report(json.loads(path.read_bytes()))
    except (ValueError, TypeError, AttributeError):
        raise DamagedError(f"{origin or path} is damaged. Run the command that wrote it again.") from None


def report_of(folder: Folder) -> dict[str, Any]:
    """Empty if it has none that can be read."""
    with suppress(DamagedError, OSError):
        return read_report(folder.root / REPORT_FILE)
    return {}


def remember(home: Home, folder: Folder, indexes: list[TarIndex], report: Mapping[str, Any]) -> None:
    """A command that has no home, or may only read it, leaves no record."""
    if not (indexes and home.root.is_dir() and home.writable):
        return
    tars = {split: [index.digest for index in indexes if index.split == split] for split in SPLITS}
    tars = {split: digests for split, digests in tars.items() if digests or split in TRAINER_SPLITS}
    version = FolderVersion(
        id=report.get("id") or id_of_sums(map(sum_of_tar, indexes)),
        folder=folder.address,
        kind=folder.kind,
        command=folder.command,
        origin=report.get("origin", {}),
        revision=(report.get("provenance") or report).get("revision"),
        tars=tars,
        time=datetime.now(UTC),
    )
    name = "version." + digest_value([tars, version.folder, version.origin])
    with home.lock(_SCOPE):
        for index in indexes:
            if not _Tar.load_if_sound(home.receipt_path(_SCOPE, f"tar.{index.digest}")):
                home.save_record(_SCOPE, f"tar.{index.digest}", _Tar(keys=index.keys()))
        if not FolderVersion.load_if_sound(home.receipt_path(_SCOPE, name)):
            home.save_record(_SCOPE, name, version)


def remember_as_it_is(home: Home, folder: Folder) -> None:
    """For a finished folder on disk that this home may not have written."""
    with suppress(PointWorldError, OSError):
        report = read_report(folder.root / REPORT_FILE)
        remember(home, folder, _indexes(folder.root), report)


def remember_export(home: Home, revision: str) -> str | None:
    """Returns the id of `wds/`, unless that is empty or being written."""
    with suppress(PointWorldError, FileNotFoundError):
        if indexes := _indexes(home.root / WDS):
            report = {"id": id_of_sums(map(sum_of_tar, indexes)), "revision": revision}
            remember(home, Folder(home.root / WDS, "export"), indexes, report)
            return report["id"]
    return None


def folder_versions(home: Home) -> Iterator[FolderVersion]:
    return filter(None, map(FolderVersion.load_if_sound, home.receipts.glob(f"{_SCOPE}/version.*.json")))


def _indexes(folder: Path) -> list[TarIndex]:
    return [index for split in SPLITS for index in open_split(folder, split, leaves_out_refused=True)]
