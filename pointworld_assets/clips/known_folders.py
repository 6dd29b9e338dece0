"""Finds and reads the folders that `subset`, `mix` and `snapshot checkout` wrote. `outputs/` writes them."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from pointworld_assets.clips.places import Place, places_of
from pointworld_assets.droid.ids import SHARD
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.training.index import part_tars
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import UPLOADS, Home, Receipt, Store
from pointworld_assets.workspace.records import Model, Record

Layout = Literal["wds", "h5"]
SUBSETS, MIXTURES = "subsets", "mixtures"
KINDS = SUBSET, MIXTURE, CHECKOUT = "subset", "mixture", "checkout"
REPORT = "report"
FETCHED = f"{SUBSETS}/fetched-episodes"
"""The subset that holds what `Dataset.fetch` and the viewer fetched."""
BUCKET_ADDRESS = "bucket.json"
_NOTES = "elsewhere"
_SET_ASIDE = "retired."


class PartFacts(Model):
    """What the receipt of a part says in every kind of folder."""

    clips: dict[str, str] | list[str]
    packages: list[str] = Field(default_factory=list)
    """The digests of the manifest entries whose clips it holds unchanged."""


class BucketAddress(Record):
    address: str


class _Note(Record):
    """Lets the home find a folder that a command wrote."""

    folder: str
    kind: str
    command: list[str] | None = None


class Folder(Store):
    """A folder is made of parts, each with a receipt. A part is one shard's clips, or a whole mixture."""

    uploads = False
    """Whether its tars leave the disk as they are written."""

    def __init__(self, root: Path, kind: str, command: list[str] | None = None) -> None:
        super().__init__(root, root / f".pointworld-{kind}")
        self.kind = kind
        self.command = command
        """The arguments that write it again."""

    @property
    def disk_path(self) -> Path | None:
        """Where its tars take up room, unless they are uploaded."""
        return None if self.uploads else self.root

    def parts(self) -> dict[str, Receipt | None]:
        """A damaged receipt is None."""
        names = (scope for scope in self.scopes() if re.fullmatch(f"{SHARD}|{MIXTURE}", scope))
        return {name: self.receipt(name, self.kind) for name in names if self.kind in self.steps(name)}

    def part_of(self, shard_id: str) -> str:
        return MIXTURE if self.kind == MIXTURE else shard_id

    def clips(self, shard_id: str) -> set[str]:
        """Of the part that holds this shard's clips."""
        return clips_in(self.receipt(self.part_of(shard_id), self.kind))

    def size_of(self, part: str) -> int:
        return receipt.size if (receipt := self.receipt(part, self.kind)) else 0

    def files(self, part: str) -> dict[Path, str | None]:
        """The part's tars or flows files, with their digests as far as those are known."""
        receipt = self.receipt(part, self.kind)
        return (self.files_in(receipt) if receipt else {}) | dict.fromkeys(part_tars(self.root, part))

    def files_in(self, receipt: Receipt) -> dict[Path, str | None]:
        named = (name for name in receipt.outputs if name.endswith((".tar", FLOWS_SUFFIX)))
        return {self.root / name: receipt.outputs[name][1] for name in named if (self.root / name).exists()}

    def set_aside(self, part: str) -> dict[str, Receipt]:
        """Earlier versions of the part that are still inside the folder, by the names of their records."""
        paths = sorted((self.receipts / part).glob(f"{_SET_ASIDE}*.json"))
        return {path.stem: receipt for path in paths if (receipt := Receipt.load_if_sound(path))}

    def places(self, shard_id: str, packages: Collection[str], thorough: bool = False) -> Iterator[Place]:
        """Where it holds clips of the shard that came from one of these packages."""
        part = self.part_of(shard_id)
        receipt = self.receipt(part, self.kind)
        if any(map(packages.__contains__, packages_in(receipt))) or (not receipt and self.kind == SUBSET):
            yield from places_of(self.files(part), thorough)
        for earlier in self.set_aside(part).values():
            if any(map(packages.__contains__, packages_in(earlier))):
                yield from places_of(self.files_in(earlier), thorough)


class _RememberedBucket(Folder):
    """What the home remembers of a folder in a bucket, for `lineage` and the UI. It asks the bucket nothing."""

    uploads = True

    @property
    def address(self) -> str:
        place = BucketAddress.load_if_sound(self.bookkeeping / BUCKET_ADDRESS)
        return place.address if place else str(self.root)

    def why_lost(self, receipt: Receipt) -> str | None:
        return None


def clips_in(receipt: Receipt | None) -> set[str]:
    return set(receipt.facts_as(PartFacts).clips if receipt else ())


def packages_in(receipt: Receipt | None) -> list[str]:
    if receipt and "manifest entry" in receipt.inputs:  # A subset names its package among its inputs.
        return [receipt.inputs["manifest entry"]]
    return list(receipt.facts.get("packages", ()) if receipt else ())


def set_aside_name(mark: str) -> str:
    return _SET_ASIDE + mark


def note_folder(home: Home, folder: Folder, defined: bool = False) -> None:
    """A folder that a file in the home has `defined` is found through that file instead."""
    if home.receipts.is_dir() and home.writable:
        path = home.root / _NOTES / f"{digest_value(folder.address.removeprefix(f'{home.root}/'))}.json"
        note = _Note(folder=str(folder.root).removeprefix(f"{home.root}/"), kind=folder.kind, command=folder.command)
        with home.lock(_NOTES):
            path.unlink(missing_ok=True) if defined else note.save(path)


def noted_folders(home: Home, *kinds: str) -> Iterator[Folder]:
    """The folders that commands wrote. They may have been deleted since."""
    for path in sorted(home.root.glob(f"{_NOTES}/*.json")):
        if (note := _Note.load_if_sound(path)) and note.kind in kinds:
            in_bucket = note.folder.startswith(f"{UPLOADS}/")
            yield (_RememberedBucket if in_bucket else Folder)(home.root / note.folder, note.kind, note.command)


def folders_in_home(home: Home, *kinds: str) -> Iterator[Folder]:
    folders = (Folder(root, kind) for kind in kinds for root in sorted(home.root.glob(f"{kind}s/*")))
    return (folder for folder in folders if folder.bookkeeping.is_dir())


def known_folders(home: Home, *kinds: str) -> list[Folder]:
    found = (*folders_in_home(home, *kinds), *noted_folders(home, *kinds))
    return list({folder.bookkeeping: folder for folder in found}.values())


def make_definition_folders(home: Home) -> None:
    for name in (SUBSETS, MIXTURES):
        (home.root / name).mkdir(parents=True, exist_ok=True)


def writable_home(home: Home, folder: Store) -> Home:
    """Where a command's verdicts and retired clips go. For a user who may only read the home, that is its folder."""
    return home if home.writable else Home(home.settings.model_copy(update={"home": folder.bookkeeping / "home"}))
