"""Output folders: of subsets, mixtures and checkouts. Each belongs to the kind of command that first wrote into it."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import Field

from pointworld_assets.clips.bucket_folder import BucketFolder, Mirrored
from pointworld_assets.droid.ids import shard_number
from pointworld_assets.droid.manifest import FLOWS_SUFFIX, ShardEntry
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
FETCHED = f"{SUBSETS}/fetched-episodes"
"""The subset that holds what `Dataset.fetch` and the viewer fetched."""
_ELSEWHERE = "elsewhere"


class FolderFacts(Model):
    """What the receipts of every kind of folder say."""

    clips: dict[str, str] | list[str]
    packages: list[str] = Field(default_factory=list)
    """The digests of the manifest entries whose clips it holds unchanged."""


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


@contextmanager
def peek_at_folder(folder: Path | BucketPath | None, kind: str) -> Iterator[Store]:
    """For a dry run: the folder as it is, with nothing claimed or written."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(folder, BucketPath):
            remote = BucketFolder(Path(scratch), kind, folder)
            remote.refresh()
            yield remote
        else:
            yield folder_store(folder.absolute() if folder else Path(scratch), kind)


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


def part_files(folder: Store, part: str, kind: str) -> dict[Path, str | None]:
    """The tars or flows files of a shard in a subset or a checkout, or of a mixture, with their digests."""
    outputs = receipt.outputs if (receipt := folder.receipt(part, kind)) else {}
    flows = {folder.root / name: digest for name, (_, digest) in outputs.items() if name.endswith(FLOWS_SUFFIX)}
    return dict.fromkeys(part_tars(folder.root, part)) | {path: flows[path] for path in flows if path.exists()}


def files_in_folders(home: Home, entry: ShardEntry, also: Iterable[Store] = ()) -> Iterator[dict[Path, str | None]]:
    """For each folder that the home knows, its files with clips of this very package."""
    for folder in {store.root: store for store in (*also, *folders_anywhere(home, SUBSET))}.values():
        receipt = folder.receipt(entry.shard_id, SUBSET)
        if not receipt or receipt.inputs["manifest entry"] == entry.digest:
            yield part_files(folder, entry.shard_id, SUBSET)
    for kind, part in ((CHECKOUT, entry.shard_id), (MIXTURE, MIXTURE)):
        for folder in folders_anywhere(home, kind):
            if (receipt := folder.receipt(part, kind)) and entry.digest in receipt.facts.get("packages", ()):
                yield part_files(folder, part, kind)


def folder_store(folder: Path, kind: str) -> Store:
    return Store(folder, folder / f".pointworld-{kind}")
