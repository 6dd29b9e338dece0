"""What `status` and the UI say of the home beyond its shards: its folders, and what needs a person."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.folder import MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.known_folders import folders_in_home, noted_folders
from pointworld_assets.clips.stored import GATE
from pointworld_assets.defined import Definition, FolderState, read_folder, survey_definitions, was_defined
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.failures import download_hold
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import spell_ranges, wanted_shards
from pointworld_assets.engine.status import AssetState, Status, doubtful_shards, held_in, why_refused
from pointworld_assets.transfer.sources import abilities_of, has_settled
from pointworld_assets.user_tables.loading import why_unloadable
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import stamp
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import for_terminal, some_of

_DAEMON = "daemon.problems"
_SILENT_TICKS = 4
_LONGEST_TICK_SECONDS = 120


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


def named_folders(project: Project, kind: str) -> dict[str, tuple[Folder, Definition | None]]:
    """The folders that files define, by name, and those that commands wrote, by name or path."""
    home, one = project.home, kind.removesuffix("s")
    by_hand = [*noted_folders(home, one), *(store for store in folders_in_home(home, one) if not was_defined(store))]
    found: dict[str, tuple[Folder, Definition | None]] = {
        store.root.name if store.root.parent == home.root / kind else store.address: (store, None) for store in by_hand
    }
    return found | {file.name: (file.store, file) for file in survey_definitions(project, kind)[0]}


def survey_folders(project: Project, states: list[Status]) -> list[FolderStatus]:
    named = [(kind, *one) for kind in (SUBSETS, MIXTURES) for one in named_folders(project, kind).items()]
    doubtful, found = doubtful_shards(status.shard for status in states if named), []
    unjudged = [s.shard for s in states if named and GATE in s.shard.receipts and s.shard.own_reason(GATE)]
    for kind, name, (store, definition) in named:
        written = read_folder(store)
        refused = why_refused(store, doubtful)
        state = AssetState("blocked", refused) if refused else _state_of(store, definition, written)
        if state.state == "current" and (waiting := [shard.id for shard, _ in held_in(store, unjudged)]):
            state = AssetState("stale", f"it has clips of {some_of(waiting)}, which the gate must judge again")
        found.append(FolderStatus(kind, name, store, definition, written, state))
    return found


def _state_of(store: Folder, definition: Definition | None, written: FolderState) -> AssetState:
    if definition and (attempt := definition.attempt):
        if definition.is_being_built:
            return AssetState("stale", "it is being built")
        old = "" if written.problem else " The folder still holds its old clips."
        return AssetState("failed", f"{attempt.error or 'Its build was interrupted.'}{old}")
    if written.problem:
        return AssetState(
            "failed" if written.report else "lost" if store.bookkeeping.is_dir() else "missing", written.problem
        )
    stale = definition and definition.why_stale
    return AssetState("stale", stale) if stale else AssetState("current")


def describe_wanted(project: Project) -> str:
    try:
        return spell_ranges(wanted_shards(project) & project.entries.keys())
    except DamagedError as error:
        return str(error)


def needs_a_person(project: Project, states: list[Status], folders: list[FolderStatus]) -> list[str]:
    """A sentence for each thing that the sensors cannot mend. Failed and blocked shards have lists of their own."""
    hold = download_hold(project)
    unloadable = list(filter(None, map(why_unloadable, project.settings.measurements)))
    sentences = [
        *(unloadable or _daemon_problems(project.home)),
        *([hold.message] if hold else []),
        *_broken_parts(project, states),
        *(
            f"{folder.kind}/{folder.name} failed: {folder.state.reason}"
            for folder in folders
            if folder.definition and folder.state.state == "failed"
        ),
        *(sentence for kind in (SUBSETS, MIXTURES) for sentence in survey_definitions(project, kind)[1]),
    ]
    return list(map(for_terminal, sentences))


def _broken_parts(project: Project, states: list[Status]) -> Iterator[str]:
    """In a folder source. A part that is absent or still growing may be on its way."""
    if project.settings.restored or not abilities_of(project.settings.source).on_disk:
        return
    for shard in (status.shard for status in states if not status.shard.flows_version):
        for file in shard.entry.files:
            path = Path(project.settings.source, file.path)
            if os.path.islink(path) and not stamp(path):
                yield f"{shard.id} waits for {path}, which is a link to nothing."
            elif (found := stamp(path)) and found[0] < file.size and has_settled(path):
                yield f"{shard.id} waits for {path}, which has {found[0]:,} of {file.size:,} bytes. Copy it again."


class _DaemonProblems(Record):
    sentences: list[str]
    until: float
    """They are no longer told once the daemon has stopped."""


def note_daemon_problems(home: Home, sentences: list[str]) -> None:
    """What only the daemon can know, since it runs the user's code."""
    if sentences:
        until = time.time() + _SILENT_TICKS * home.settings.sensor_seconds + _LONGEST_TICK_SECONDS
        home.save_record(RELEASE, _DAEMON, _DaemonProblems(sentences=sentences, until=until))
    else:
        Path(home.receipt_path(RELEASE, _DAEMON)).unlink(missing_ok=True)


def _daemon_problems(home: Home) -> list[str]:
    noted = _DaemonProblems.load_if_sound(home.receipt_path(RELEASE, _DAEMON))
    return noted.sentences if noted and noted.until > time.time() else []
