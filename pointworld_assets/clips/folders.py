"""Output folders: of subsets, mixtures and checkouts. Each belongs to the kind of command that first wrote into it."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pointworld_assets.clips.bucket_folder import BucketFolder, Mirrored
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.training.layout import part_globs, part_tars
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import UPLOADS, Home
from pointworld_assets.workspace.records import Model, Record
from pointworld_assets.workspace.store import Receipt, Store

Layout = Literal["wds", "h5"]
SUBSETS, MIXTURES = "subsets", "mixtures"
SUBSET, MIXTURE, CHECKOUT = "subset", "mixture", "checkout"
REPORT = "report"
_ELSEWHERE = "elsewhere"


class FolderFacts(Model):
    """What the receipts of every kind of folder say."""

    clips: dict[str, str] | list[str]


class _Elsewhere(Record):
    """Lets `lineage` and the UI find a folder that a command wrote."""

    folder: str
    kind: str


def claim_folder(home: Home, folder: Path | BucketPath, kind: str, defined: bool = False, chunk: int = 0) -> Store:
    """`defined` says that a file beside it in the home defines it. Call `finish_folder` once it is whole."""
    if isinstance(folder, BucketPath):
        mirrors = home.root / UPLOADS if home.writable else Path(tempfile.gettempdir(), f"pointworld-{os.getuid()}")
        remote = BucketFolder(mirrors / f"{digest_value(str(folder))[:16]}-{chunk}", kind, folder)
        remote.claim()
        remote.sweep()
        return remote
    folder = folder.absolute()
    store = folder_store(folder, kind)
    # One listing, since another machine's chunk may be claiming the folder at this moment.
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} exists and is not a folder. Choose a new or empty folder.")
    if names and store.bookkeeping.name not in names:
        raise UsageError(f"{folder} is not empty and is not a {kind}'s folder. Choose a new or empty folder.")
    home.refuse_as_output(folder)
    store.bookkeeping.mkdir(parents=True, exist_ok=True)
    store.sweep()
    _note_folder(home, store, kind, defined)
    return store


def finish_folder(home: Home, store: Store, kind: str) -> None:
    if isinstance(store, BucketFolder):
        store.seal()
        _note_folder(home, store, kind)


def _note_folder(home: Home, store: Store, kind: str, defined: bool = False) -> None:
    if home.receipts.is_dir() and home.writable:
        note = home.root / _ELSEWHERE / f"{digest_value(store.address.removeprefix(f'{home.root}/'))}.json"
        with home.lock(_ELSEWHERE):
            if defined:
                note.unlink(missing_ok=True)
            else:
                _Elsewhere(folder=str(store.root).removeprefix(f"{home.root}/"), kind=kind).save(note)


def make_definition_folders(home: Home) -> None:
    for name in (SUBSETS, MIXTURES):
        (home.root / name).mkdir(parents=True, exist_ok=True)


def folders_in_home(home: Home, kind: str) -> Iterator[Store]:
    stores = (folder_store(folder, kind) for folder in sorted(home.root.glob(f"{kind}s/*")))
    return (store for store in stores if store.bookkeeping.is_dir())


def folders_anywhere(home: Home, kind: str) -> Iterator[Store]:
    yield from {store.root: store for store in (*folders_in_home(home, kind), *noted_folders(home, kind))}.values()


def noted_folders(home: Home, kind: str) -> Iterator[Store]:
    """Those that commands wrote. They may have been deleted since."""
    for path in sorted(home.root.glob(f"{_ELSEWHERE}/*.json")):
        if (noted := _Elsewhere.load_if_sound(path)) and noted.kind == kind:
            store = folder_store(home.root / noted.folder, kind)
            yield Mirrored(store.root, store.bookkeeping) if noted.folder.startswith(f"{UPLOADS}/") else store


def keeper_of(home: Home, subset: Store) -> Home:
    """Where a subset's verdicts and retired clips go. For a user who may only read the home, that is beside it."""
    return home if home.writable else Home(home.settings.model_copy(update={"home": subset.bookkeeping / "home"}))


def clips_in(receipt: Receipt | None) -> set[str]:
    return set(receipt.facts_as(FolderFacts).clips if receipt else ())


def subset_globs(shard_id: str) -> list[str]:
    return part_globs("", shard_id, shard_number(shard_id))


def subset_files(subset: Store, shard_id: str, entry_digest: str | None = None) -> list[Path]:
    """A shard's tars or flows files in a subset. With a digest, only if they were made for that manifest entry."""
    receipt = subset.receipt(shard_id, SUBSET)
    if entry_digest and receipt and receipt.inputs["manifest entry"] != entry_digest:
        return []
    flows = [subset.root / name for name in (receipt.outputs if receipt else ()) if name.endswith(FLOWS_SUFFIX)]
    return [*part_tars(subset.root, shard_id), *filter(Path.exists, flows)]


def folder_store(folder: Path, kind: str) -> Store:
    return Store(folder, folder / f".pointworld-{kind}")
