"""The output folders that a home knows: those in `subsets/` and `mixtures/`, and those that it wrote or read."""

from collections.abc import Iterator
from pathlib import Path

from pointworld_assets.clips.folder import KINDS, MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.retired import Retired, survey_retired
from pointworld_assets.training.opening import moved_command
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import UPLOADS, Home, Receipt
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import format_bytes, some_of

BUCKET_ADDRESS = "bucket.json"
_NOTES = "elsewhere"


class BucketAddress(Record):
    address: str


class _Note(Record):
    """Lets the home find a folder."""

    folder: str
    kind: str
    command: list[str] | None = None


class _Held(Record):
    """What a noted folder held when the home last saw it, which tells whether its loss matters."""

    clips: dict[str, str | None]


class _RememberedBucket(Folder):
    """What the home remembers of a folder in a bucket, for `lineage` and the UI. It asks the bucket nothing."""

    uploads = True

    @property
    def address(self) -> str:
        place = BucketAddress.load_if_sound(self.bookkeeping / BUCKET_ADDRESS)
        return place.address if place else str(self.root)

    def why_lost(self, receipt: Receipt) -> str | None:
        return None


def note_folder(home: Home, folder: Folder, defined: bool = False) -> None:
    """A folder that a file in the home has `defined` is found through that file instead."""
    if not home.takes_notes:
        return
    with home.lock(_NOTES):
        earlier = _notes_on(home, folder)
        if not defined:
            # The real path, since a link may come to lead elsewhere.
            root = str(folder.root.resolve()).removeprefix(f"{home.root.resolve()}/")
            path = home.root / _NOTES / f"{digest_value(address_of(folder))}.json"
            _Note(folder=root, kind=folder.kind, command=folder.command).save(path)
            _Held(clips=folder.all_clips()).save(_held_path(path))
            earlier.discard(path)
        for path in earlier:
            _forget(path)


def forget_folder(home: Home, folder: Folder) -> None:
    """For one that was deleted on request, so that it is not taken for lost."""
    for path in _notes_on(home, folder) if home.takes_notes else ():
        _forget(path)


def is_same_folder(one: Folder, other: Folder) -> bool:
    return address_of(one) == address_of(other)


def follow_folder(home: Home, root: Path) -> Folder | None:
    """Note a folder that a command reads. If it holds what a lost one held, it takes that one's place."""
    folder = next((one for one in (Folder(root.resolve(), kind) for kind in KINDS) if one.receipts.is_dir()), None)
    if not folder or not home.takes_notes:
        return None
    if known := next((one for one in known_folders(home, folder.kind) if is_same_folder(one, folder)), None):
        return known
    clips = folder.all_clips()
    for path, lost, held in lost_folders(home):
        if held == clips and lost.kind == folder.kind:
            folder.command = lost.command and moved_command(lost.command, folder.address)
            _forget(path)
    note_folder(home, folder)
    return folder


def lost_folders(home: Home) -> Iterator[tuple[Path, Folder, dict[str, str | None]]]:
    """Each noted folder that was moved or deleted, with the path of its note and the clips that it held."""
    for path, folder in _notes(home):
        if not folder.receipts.is_dir() and (held := _Held.load_if_sound(_held_path(path))):
            yield path, folder, held.clips


def noted_folders(home: Home, *kinds: str) -> Iterator[Folder]:
    """They may have been deleted since."""
    return (folder for _, folder in _notes(home) if folder.kind in kinds)


def folders_in_home(home: Home, *kinds: str) -> Iterator[Folder]:
    folders = (Folder(root, kind) for kind in kinds for root in sorted(home.root.glob(f"{kind}s/*")))
    return (folder for folder in folders if folder.bookkeeping.is_dir())


def known_folders(home: Home, *kinds: str) -> list[Folder]:
    found = (*folders_in_home(home, *kinds), *noted_folders(home, *kinds))
    return list({folder.bookkeeping.resolve(): folder for folder in found}.values())


def make_definition_folders(home: Home) -> None:
    for name in (SUBSETS, MIXTURES):
        (home.root / name).mkdir(parents=True, exist_ok=True)


def retired_in_folders(home: Home) -> dict[str, Retired]:
    """By the address of each folder on disk that has retired some clips."""
    held = {folder.address: folder.all_retired_files() for folder in known_folders(home, *KINDS) if not folder.uploads}
    return {address: Retired.of(files) for address, files in held.items() if files}


def describe_retired(home: Home) -> list[str]:
    sentences = []
    if found := survey_retired(home):
        clips, size = sum(one.clips for one in found.values()), sum(one.bytes for one in found.values())
        sentences.append(
            f"retired/ holds {clips} clips of {some_of(list(found))} ({format_bytes(size)}). "
            "They come back with no download once the cause is undone."
        )
    for address, held in retired_in_folders(home).items():
        sentences.append(f"{address} keeps {format_bytes(held.bytes)} of retired clips. `evict --retired` frees that.")
    return sentences


def _notes(home: Home) -> Iterator[tuple[Path, Folder]]:
    for path in sorted(home.root.glob(f"{_NOTES}/*.json")):
        if note := _Note.load_if_sound(path):
            kind = _RememberedBucket if note.folder.startswith(f"{UPLOADS}/") else Folder
            yield path, kind(home.root / note.folder, note.kind, note.command)


def _notes_on(home: Home, folder: Folder) -> set[Path]:
    return {path for path, other in _notes(home) if is_same_folder(other, folder)}


def address_of(folder: Folder) -> str:
    """The same for every way to it. The chunks of a folder in a bucket each have a mirror, and share its address."""
    return folder.address if folder.uploads else str(folder.root.resolve())


def _held_path(note: Path) -> Path:
    return note.with_suffix(".clips")


def _forget(note: Path) -> None:
    note.unlink(missing_ok=True)
    _held_path(note).unlink(missing_ok=True)
