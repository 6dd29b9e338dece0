"""What the UI should show of each asset and partition, from the state that `status` prints."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from pointworld_assets.clips.snapshot_store import SNAPSHOTS, VERSIONS
from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import AssetState, Status
from pointworld_assets.engine.step import Finding, Step
from pointworld_assets.orchestration.folder_assets import folder_findings, folder_metadata, partition_of
from pointworld_assets.orchestration.metadata import (
    Metadata,
    as_metadata,
    home_metadata,
    neighbours,
    shard_metadata,
    user_table_metadata,
)
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.overview import FolderStatus
from pointworld_assets.snapshots.contents import show_snapshots, snapshots_version
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.text import some_of

_CURRENT = AssetState("current")


@dataclass
class DiskState:
    asset: str
    partition: str | None
    state: AssetState
    version: str | None = None
    """The data version, if it is current."""
    metadata: Callable[[], Metadata] = dict
    findings: Callable[[], list[Finding]] = list
    found: datetime | None = None
    """When the findings were made."""
    live: dict[str, str] = field(default_factory=dict)
    """Metadata that can change while the version does not."""
    is_busy: Callable[[], bool] = bool
    """Whether somebody is working on it."""


def of_shards(mount: Mount, project: Project, states: list[Status], partitions: Collection[str]) -> Iterator[DiskState]:
    known = {status.shard.id: status for status in states}
    for shard_id in sorted(partitions):
        for name in (name for name in mount.steps.assets if name in project.steps.assets):
            if shard_id in known:
                yield _of_step(mount, known[shard_id], project.steps[name])
            else:
                yield DiskState(
                    name, shard_id, AssetState("lost", f"{shard_id} is no longer in the release's manifest")
                )


def _of_step(mount: Mount, status: Status, step: Step[Any]) -> DiskState:
    shard, state = status.shard, status.of_asset(step.name)
    if state.state == "evicted":
        way_back = "" if shard.settings.keep == "tables" else " So does Materialize."
        cause = "Nothing is broken: `evict`, KEEP=tables or a subset asked for that."
        state = state._replace(reason=f"{shard.id} is evicted: {state.reason}.{way_back} {cause}")
    shown = DiskState(step.name, shard.id, state, is_busy=partial(shard.home.is_locked, shard.id))
    shown.metadata, receipt = partial(neighbours, mount, step.name, shard.id), shard.receipts.get(step.name)
    if receipt and state == _CURRENT:
        shown.version, shown.metadata = receipt.version, partial(shard_metadata, mount, shard, step)
    if receipt and (state == _CURRENT or (state.state == "blocked" and step.name == GATE)):
        shown.findings, shown.found = partial(step.findings, shard), receipt.time
    return shown


def of_folder(folder: FolderStatus) -> DiskState:
    kind, written = folder.kind, folder.written
    shown = DiskState(kind, partition_of(folder.name), folder.state, is_busy=folder.is_busy)
    if folder.state == _CURRENT:
        shown.version, shown.metadata = written.version, partial(folder_metadata, kind, folder.store, written)
    if folder.state == _CURRENT or written.problem:
        shown.findings = partial(folder_findings, kind, written)
    return shown


def of_home(mount: Mount, project: Project, overview: dict[str, str]) -> Iterator[DiskState]:
    home = project.home
    for name in HOME_STEPS:
        receipt = home.receipt(name, name)
        shown = DiskState(name, None, AssetState("missing", "it has no receipt"), is_busy=partial(home.is_locked, name))
        if receipt and (reason := home.why_unsound(receipt)):
            shown.state = AssetState("lost", reason)
        elif receipt:
            shown.state, shown.version = _CURRENT, receipt.version
            shown.metadata = partial(home_metadata, mount, project, name, receipt)
        shown.live = overview if name == CATALOG else {}
        yield shown


def of_user_tables(mount: Mount, project: Project) -> Iterator[DiskState]:
    for own in filter(None, (project.tables.own.get(known.name) for known in mount.tables)):
        yield DiskState(own.name, None, _CURRENT, own.version, partial(user_table_metadata, project.home, own))


def of_snapshots(project: Project, shown_before: Callable[[], list[str]]) -> DiskState:
    home = project.home

    def metadata() -> Metadata:
        gone = [name for name in shown_before() if not (home.root / VERSIONS / f"{name}.json").exists()]
        return ({"withdrawn": f"{some_of(gone)} was deleted"} if gone else {}) | as_metadata(show_snapshots(home))

    if not any(home.root.glob(f"{VERSIONS}/[!.]*.json")):
        return DiskState(SNAPSHOTS, None, AssetState("missing", "every snapshot was deleted"))
    busy = partial(home.is_locked, SNAPSHOTS)
    return DiskState(SNAPSHOTS, None, _CURRENT, snapshots_version(home), metadata, is_busy=busy)
