"""What the UI should show of each asset and partition, from the state that `status` prints."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.clips.snapshot_store import SNAPSHOTS, VERSIONS
from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import describe_wanted
from pointworld_assets.engine.status import AssetState, Status, survey
from pointworld_assets.engine.step import Finding, Step
from pointworld_assets.folder_states import FolderStatus, survey_folders
from pointworld_assets.orchestration.folder_assets import folder_findings, folder_metadata, partition_of
from pointworld_assets.orchestration.metadata import (
    STATE,
    Metadata,
    as_metadata,
    home_metadata,
    neighbours,
    shard_metadata,
    user_table_metadata,
)
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.problems import needs_a_person, noted_problems, problems_finding, show_problems
from pointworld_assets.snapshots.contents import show_snapshots, snapshots_version
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import for_terminal

_CURRENT, _MISSING = AssetState("current"), AssetState("missing")


@dataclass
class DiskState:
    asset: str
    partition: str | None
    state: AssetState | None
    """None if it cannot be known."""
    version: str | None = None
    """The data version, if it is current."""
    metadata: Callable[[], Metadata] = dict
    findings: Callable[[], list[Finding]] = list
    found: datetime | None = None
    """When the findings were made."""
    note: dict[str, str] = field(default_factory=dict)
    """What can change while the version does not. By default it is the reason for its state."""
    is_quiet: bool = False
    """If it was never materialized, it stays missing and gets no note."""
    was_deleted: bool = False
    """It has no partitions and is gone on request, so Dagster may forget it."""
    run_id: str | None = None
    """The run that brought it into this state."""
    is_busy: Callable[[], bool] = bool
    """Whether somebody is working on it."""

    def __post_init__(self) -> None:
        if self.state and self.state.reason:
            self.note = {STATE: for_terminal(f"{self.state.state}: {self.state.reason}")}


def of_project(mount: Mount, project: Project, partitions: Mapping[str, Collection[str]]) -> Iterator[DiskState]:
    """`partitions` are those that Dagster has, by asset."""
    states = {status.shard.id: status for status in survey(project)}
    folders = survey_folders(project, list(states.values()))
    yield from _of_home(mount, project, needs_a_person(project, list(states.values()), folders))
    yield from (_of_folder(one) for one in folders if partition_of(one.name) in partitions[one.kind])
    for kind in (SUBSETS, MIXTURES):
        keys = {partition_of(one.name) for one in folders if one.kind == kind}
        yield from (of_no_folder(kind, key) for key in partitions[kind] if key not in keys)
    for shard_id in sorted(partitions[GATE]):
        for name in (name for name in mount.steps.assets if name in project.steps.assets):
            if shard_id in states:
                yield _of_step(mount, states[shard_id], project.steps[name])
            else:
                gone = AssetState("lost", f"{shard_id} is no longer in the release's manifest")
                yield DiskState(name, shard_id, gone, is_quiet=True)


def of_no_folder(kind: str, key: str) -> DiskState:
    return DiskState(kind, key, AssetState("missing", "nothing defines it"), is_quiet=True)


def of_problems(mount: Mount) -> DiskState:
    """For a home that has no release, or cannot be opened."""
    problems = noted_problems(Home(mount.settings))
    note = show_problems(problems) or {STATE: "There is no release yet."}
    return DiskState(
        CATALOG, None, None, findings=lambda: [problems_finding(problems)], note=note, is_quiet=not problems
    )


def _of_step(mount: Mount, status: Status, step: Step[Any]) -> DiskState:
    shard, state = status.shard, status.of_asset(step.name)
    if state.state == "evicted":
        way_back = "" if shard.settings.keep == "tables" or shard.held_by_gate else " So does Materialize."
        cause = "Nothing is broken: `evict`, KEEP=tables or a subset asked for that."
        state = state._replace(reason=f"{state.reason}.{way_back} {cause}")
    shown = DiskState(step.name, shard.id, state, is_busy=partial(shard.home.is_locked, shard.id))
    shown.is_quiet = state.state in ("missing", "evicted") or (state.state == "blocked" and step.name != GATE)
    shown.metadata = partial(neighbours, mount, step.name, shard.id)
    if state.state == "blocked" and GATE in shard.receipts:
        shown.run_id = shard.receipts[GATE].run_id
    if not (receipt := shard.receipts.get(step.name)):
        return shown
    if state == _CURRENT:
        shown.version, shown.metadata = receipt.version, partial(shard_metadata, mount, shard, step)
        shown.note = {STATE: remark} if (remark := step.remark(shard)) else {}
    if state == _CURRENT or (state.state == "blocked" and step.name == GATE):
        shown.findings, shown.found = partial(step.findings, shard), receipt.time
    return shown


def _of_folder(folder: FolderStatus) -> DiskState:
    kind, written = folder.kind, folder.written
    shown = DiskState(kind, partition_of(folder.name), folder.state, is_busy=folder.is_busy)
    if folder.state == _CURRENT:
        shown.version, shown.metadata = written.version, partial(folder_metadata, kind, folder.store, written)
    if folder.state == _CURRENT or written.problem:
        shown.findings = partial(folder_findings, kind, written)
    return shown


def _of_home(mount: Mount, project: Project, problems: list[str]) -> Iterator[DiskState]:
    home = project.home
    for name in HOME_STEPS:
        if not (receipt := home.receipt(name, name)):
            shown = DiskState(name, None, AssetState("missing", "it has not been made"), is_quiet=name != CATALOG)
        elif reason := home.why_unsound(receipt):
            shown = DiskState(name, None, AssetState("lost", reason))
        else:
            metadata = partial(home_metadata, mount, project, name, receipt)
            shown = DiskState(name, None, _CURRENT, receipt.version, metadata)
        if name == CATALOG:
            shown.note = show_problems(problems) | shown.note | {"wanted shards": describe_wanted(project)}
            shown.findings = lambda: [problems_finding(problems)]
        shown.is_busy = partial(home.is_locked, name)
        yield shown
    for name in (table.name for table in mount.tables):
        if own := project.tables.own.get(name):
            yield DiskState(name, None, _CURRENT, own.version, partial(user_table_metadata, home, own))
        else:
            yield DiskState(name, None, _MISSING, was_deleted=True)
    if any(home.root.glob(f"{VERSIONS}/[!.]*.json")):
        shown = DiskState(SNAPSHOTS, None, _CURRENT, snapshots_version(home), lambda: as_metadata(show_snapshots(home)))
    else:
        shown = DiskState(SNAPSHOTS, None, _MISSING, was_deleted=True)
    shown.is_busy = partial(home.is_locked, SNAPSHOTS)
    yield shown
