"""What needs a person: `status` and the catalog's page lead with it, a problem a line."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.defined import survey_definitions
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.failures import download_hold
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import Status
from pointworld_assets.engine.step import Check, Finding
from pointworld_assets.folder_states import FolderStatus
from pointworld_assets.transfer.sources import abilities_of, has_settled
from pointworld_assets.user_tables.loading import why_unloadable
from pointworld_assets.workspace.errors import PointWorldError, explain
from pointworld_assets.workspace.files import stamp
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import for_terminal, some_of

UNATTENDED = Check("nothing_needs_a_person", "Warns of what stops the work, and what the sensors cannot mend.")
_LABEL = "needs a person"
_NOTED = "daemon.problems."
_SILENT_TICKS = 8
_SLACK_SECONDS = 120


class _Noted(Record):
    sentences: list[str]
    until: float
    """They are no longer told once the daemon has stopped."""


def needs_a_person(project: Project, states: list[Status], folders: list[FolderStatus]) -> list[str]:
    """A sentence for each thing that the sensors cannot mend. Failed and blocked shards have lists of their own."""
    hold = download_hold(project)
    sentences = [
        *noted_problems(project.home),
        *filter(None, map(why_unloadable, project.settings.measurements)),
        *([hold.message] if hold else []),
        *_broken_parts(project, states),
        *(
            f"{folder.kind}/{folder.name} failed: {folder.state.reason}"
            for folder in folders
            if folder.definition and folder.state.state == "failed"
        ),
        *(sentence for kind in (SUBSETS, MIXTURES) for sentence in survey_definitions(project, kind)[1]),
    ]
    return list(dict.fromkeys(map(for_terminal, sentences)))


def show_problems(problems: list[str]) -> dict[str, str]:
    return {_LABEL if number == 1 else f"{_LABEL} ({number})": text for number, text in enumerate(problems, 1)}


def problems_finding(problems: list[str]) -> Finding:
    return Finding(UNATTENDED, not problems, some_of(problems, 1) or "Passed.", {**show_problems(problems)})


def note_problems(home: Home, topic: str, sentences: list[str], asked_again_in: float = 0) -> None:
    """For what only the daemon meets. They replace the topic's earlier ones."""
    path = Path(home.receipt_path(RELEASE, _NOTED + topic))
    with suppress(OSError):  # The disk may be full, and the tick still says why.
        if sentences:
            silence = _SILENT_TICKS * home.settings.sensor_seconds + _SLACK_SECONDS + asked_again_in
            path.parent.mkdir(parents=True, exist_ok=True)
            _Noted(sentences=sentences, until=time.time() + silence).save(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def noting_problems(home: Home, topic: str, asked_again_in: float = 0) -> Iterator[None]:
    """The error that ends the block is the topic's problem. Without one, the topic has none."""
    try:
        yield
    except (PointWorldError, OSError) as error:
        note_problems(home, topic, [explain(error)], asked_again_in)
        raise
    note_problems(home, topic, [])


def noted_problems(home: Home) -> list[str]:
    noted = filter(None, map(_Noted.load_if_sound, sorted(home.receipts.glob(f"{RELEASE}/{_NOTED}*.json"))))
    return list(dict.fromkeys(sentence for one in noted if one.until > time.time() for sentence in one.sentences))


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
