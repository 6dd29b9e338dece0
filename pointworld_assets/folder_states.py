"""The one answer to "is this subset or mixture current?", whether a command wrote it or a file defines it."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.folder import MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.known_folders import address_of, folders_in_home, noted_folders
from pointworld_assets.clips.reading import Reading
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.versions import Versions
from pointworld_assets.datasets.written import FolderState, read_folder
from pointworld_assets.defined import Definition, survey_definitions, was_defined
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import AssetState, Status, doubtful_shards, held_in, why_refused
from pointworld_assets.upgrade import reading_of
from pointworld_assets.workspace.text import for_shell, some_of

_PASSED_ON = ("stale", "blocked", "failed")


class NamedFolder(NamedTuple):
    kind: str
    name: str
    store: Folder
    definition: Definition | None


class FolderStatus(NamedTuple):
    kind: str
    name: str
    store: Folder
    definition: Definition | None
    written: FolderState
    state: AssetState

    def is_busy(self) -> bool:
        locks = self.store.bookkeeping.glob("locks/*")
        is_building = self.definition and self.definition.is_being_built
        return is_building or any(self.store.is_locked(lock.name) for lock in locks)


def named_folders(project: Project, kind: str) -> list[NamedFolder]:
    """The folders that files define, by name, and those that commands wrote, by name or path."""
    home, one = project.home, kind.removesuffix("s")
    by_hand = [*(store for store in folders_in_home(home, one) if not was_defined(store)), *noted_folders(home, one)]
    found = {}
    for store in by_hand:
        name = store.root.name if store.root.parent == home.root / kind else store.address
        found[name] = NamedFolder(kind, name, store, None)
    for file in survey_definitions(project, kind)[0]:
        found[file.name] = NamedFolder(kind, file.name, file.store, file)
    return list(found.values())


def survey_folders(project: Project, states: list[Status]) -> list[FolderStatus]:
    folders = [folder for kind in (SUBSETS, MIXTURES) for folder in named_folders(project, kind)]
    return list(map(_Survey(project, states, folders).status, folders)) if folders else []


def command_to_choose_again(store: Folder) -> str:
    if not store.command:
        return "its command"
    *arguments, output_flag, address = store.command
    return f"`pointworld-assets {for_shell([*arguments, '--choose-again', output_flag, address])}`"


class _Survey:
    def __init__(self, project: Project, states: list[Status], folders: list[NamedFolder]) -> None:
        shards = [status.shard for status in states]
        self._versions = Versions(project, shards)
        self._doubtful = doubtful_shards(shards)
        self._unjudged = [shard for shard in shards if GATE in shard.receipts and shard.own_reason(GATE)]
        self._by_address = {address_of(folder.store): folder for folder in folders}
        self._found: dict[tuple[str, str], FolderStatus] = {}

    def status(self, folder: NamedFolder, copied_to: Collection[str] = ()) -> FolderStatus:
        """`copied_to` are the folders whose states wait for this one's. Two may have been copied from each other."""
        key = folder.kind, folder.name
        if key not in self._found:
            written = read_folder(folder.store)
            self._found[key] = FolderStatus(*folder, written, self._state(folder, written, copied_to))
        return self._found[key]

    def _state(self, folder: NamedFolder, written: FolderState, copied_to: Collection[str]) -> AssetState:
        store, definition = folder.store, folder.definition
        if refused := why_refused(store, self._doubtful):
            return AssetState("blocked", refused)
        if definition and (attempt := definition.attempt):
            if definition.is_being_built:
                return AssetState("stale", "It is being built.")
            old = "" if written.problem else " The folder still holds its old clips."
            return AssetState("failed", f"{attempt.error or 'Its build was interrupted.'}{old}")
        if not store.bookkeeping.is_dir():
            outdated = definition and definition.why_values_outdated(self._versions)
            return AssetState("missing", f"{written.problem}. {outdated or ''}".strip())
        if written.problem:
            return AssetState("failed" if written.report else "lost", written.problem)
        if waiting := [shard.id for shard, _ in held_in(store, self._unjudged)]:
            return AssetState("stale", f"It has clips of {some_of(waiting)}, which the gate must judge again.")
        reading = reading_of(store, written.report)
        if definition and (changed := definition.why_changed):
            changed = f"Since it was built, {changed}."
        elif not (changed := self._why_changed(reading, {*copied_to, address_of(store)})):
            return AssetState("current")
        if definition:
            return AssetState("stale", f"{changed} The folder still holds its old clips.")
        if gone := [one for one in reading.folders if not self._is_there(one) and not Path(one).is_dir()]:
            return AssetState("stale", f"{changed} It cannot be chosen again without {some_of(gone)}.")
        return AssetState("stale", f"{changed} To choose its clips again, run {command_to_choose_again(store)}.")

    def _why_changed(self, reading: Reading, copied_to: Collection[str]) -> str | None:
        if changed := self._versions.why_changed(reading):
            return changed
        for address, then in reading.folders.items():
            if address in copied_to:
                continue
            if not self._is_there(address):
                if then.reading and self._why_changed(then.reading, {*copied_to, address}):
                    return f"It copies from {address}, which would be stale."
                continue
            source = self.status(self._by_address[address], copied_to)
            if source.state.state in _PASSED_ON:
                return f"It copies from {address}, which is {source.state.state}. Mend that first."
            if then.id and source.written.report.get("id") not in (None, then.id):
                return f"It copies from {address}, which has other clips now."
        return None

    def _is_there(self, address: str) -> bool:
        return address in self._by_address and self._by_address[address].store.bookkeeping.is_dir()
