"""What the UI should show of each asset and partition, from the receipts alone."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pointworld_assets.clips.known_folders import Folder
from pointworld_assets.clips.snapshot_store import VERSIONS
from pointworld_assets.clips.stored import GATE
from pointworld_assets.defined import Definition, FolderState, read_folder
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import doubtful_shards, why_refused
from pointworld_assets.engine.step import Finding, Step
from pointworld_assets.orchestration.folder_assets import folder_findings, folder_metadata
from pointworld_assets.orchestration.metadata import (
    Metadata,
    as_metadata,
    home_metadata,
    neighbours,
    shard_metadata,
    user_table_metadata,
)
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.snapshots.contents import show_snapshots, snapshots_version
from pointworld_assets.snapshots.upkeep import SNAPSHOTS
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.text import some_of


@dataclass
class DiskState:
    asset: str
    partition: str | None
    version: str | None
    """None if it is not on disk."""
    reason: str = ""
    """Why it is not."""
    metadata: Callable[[], Metadata] = dict
    findings: Callable[[], list[Finding]] = list
    is_verdict: bool = False
    """The UI shows it as blocked, even if it never was materialized."""
    behind_blocked_gate: bool = False
    """The asset's checks cannot run."""
    is_busy: Callable[[], bool] = bool
    """Whether somebody is working on it."""


def of_shards(mount: Mount, project: Project, partitions: Collection[str]) -> Iterator[DiskState]:
    for shard_id in sorted(partitions):
        shard = Shard(project, shard_id) if shard_id in project.manifest.entries else None
        for name in (name for name in mount.steps.assets if name in project.steps):
            if shard:
                yield _of_step(mount, shard, project.steps[name])
            else:
                yield DiskState(name, shard_id, None, f"{shard_id} is no longer in the release's manifest")


def _of_step(mount: Mount, shard: Shard, step: Step[Any]) -> DiskState:
    reason, blocked = shard.why_absent(step.name), bool(shard.verdict.blocked)
    state = DiskState(step.name, shard.id, None, reason or "", is_busy=partial(shard.home.is_locked, shard.id))
    state.is_verdict, state.behind_blocked_gate = (
        blocked and step.name == GATE,
        blocked and step.name in mount.steps.behind_gate,
    )
    state.metadata = partial(neighbours, mount, step.name, shard.id)
    if not reason:
        state.version, state.metadata = shard.receipts[step.name].version, partial(shard_metadata, mount, shard, step)
    if not reason or (state.is_verdict and step.name in shard.receipts):
        state.findings = partial(step.findings, shard)
    return state


def of_folders(
    project: Project, kind: str, folders: Mapping[str, tuple[Folder, Definition | None]]
) -> Iterator[DiskState]:
    doubtful = doubtful_shards(Shard(project, one) for one in (project.manifest.entries if folders else ()))
    for key, (store, definition) in folders.items():
        written = read_folder(store)
        if not written.problem and definition and definition.edited:
            written = FolderState(f"{definition.path.name} changed, and the folder still holds its old clips", {})
        if refused := why_refused(store, doubtful):
            written = FolderState(refused, written.report)
        state = DiskState(kind, key, None, written.problem or "", findings=partial(folder_findings, kind, written))
        state.is_verdict = bool(written.problem and written.report)
        state.is_busy = partial(_is_being_written, store)
        if not written.problem:
            state.version, state.metadata = written.version, partial(folder_metadata, kind, store, written)
        yield state


def _is_being_written(store: Store) -> bool:
    return any(store.is_locked(lock.name) for lock in store.bookkeeping.glob("locks/*"))


def of_home(mount: Mount, project: Project) -> Iterator[DiskState]:
    home = project.home
    for name in HOME_STEPS:
        receipt = home.receipt(name, name)
        reason = home.why_outdated(receipt, receipt.inputs) if receipt else "its receipt is gone"
        state = DiskState(name, None, None, reason or "", is_busy=partial(home.is_locked, name))
        if receipt and not reason:
            state.version, state.metadata = receipt.version, partial(home_metadata, mount, project, name, receipt)
        yield state


def of_user_tables(mount: Mount, project: Project) -> Iterator[DiskState]:
    for own in filter(None, (project.tables.own.get(known.name) for known in mount.tables)):
        yield DiskState(own.name, None, own.version, metadata=partial(user_table_metadata, project.home, own))


def of_snapshots(project: Project, shown_before: Callable[[], list[str]]) -> DiskState:
    home = project.home

    def deleted() -> str:
        gone = [name for name in shown_before() if not (home.root / VERSIONS / f"{name}.json").exists()]
        return f"{some_of(gone)} was deleted" if gone else ""

    def metadata() -> Metadata:
        return ({"withdrawn": gone} if (gone := deleted()) else {}) | as_metadata(show_snapshots(home))

    if not any(home.root.glob(f"{VERSIONS}/[!.]*.json")):
        return DiskState(SNAPSHOTS, None, None, "every snapshot was deleted")
    return DiskState(
        SNAPSHOTS, None, snapshots_version(home), metadata=metadata, is_busy=partial(home.is_locked, SNAPSHOTS)
    )
