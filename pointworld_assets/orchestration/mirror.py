"""Brings Dagster's view in line with the disk, whoever did the work.

Dagster cannot forget one partition. So what has left the disk gets a materialization that says "withdrawn" and why,
which its pane then leads with, and a failed run, which makes it count as not materialized.
Such runs execute nothing.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData

from pointworld_assets.clips.known_folders import MIXTURES, SUBSETS
from pointworld_assets.defined import COMPLETE
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.folder_assets import folders_by_partition
from pointworld_assets.orchestration.metadata import Metadata, check_result
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.on_disk import (
    DiskState,
    of_folders,
    of_home,
    of_shards,
    of_snapshots,
    of_user_tables,
)
from pointworld_assets.snapshots.upkeep import SNAPSHOTS
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import for_markdown, for_terminal

VERSION_TAG = "dagster/data_version"
_NOTE = "note-"
_MOST_SECONDS = 20
_MATERIALIZED, _FAILED, _IN_PROGRESS = "MATERIALIZED", "FAILED", "IN_PROGRESS"


class _ShownState(NamedTuple):
    status: str | None = None
    version: str | None = None


class Mirror:
    def __init__(self, mount: Mount, instance: dg.DagsterInstance, definitions: Callable[[], dg.Definitions]) -> None:
        self._mount = mount
        self._instance = instance
        self._definitions = definitions
        self._jobs: dict[tuple[str, bool], dg.JobDefinition] = {}
        self.mended = self.waiting = 0

    def mend(self, project: Project) -> None:
        """Stops after a while, with `waiting` set, so that a tick ends in time."""
        mount, instance, deadline = self._mount, self._instance, time.monotonic() + _MOST_SECONDS
        mount.add_partitions(instance, SHARDS, project.manifest.entries)
        keys = {SHARDS: instance.get_dynamic_partitions(mount.name(SHARDS))}
        folders = {kind: folders_by_partition(project, kind) for kind in (SUBSETS, MIXTURES)}
        for kind, found in folders.items():
            mount.add_partitions(instance, kind, found)
            for key in set(instance.get_dynamic_partitions(mount.name(kind))) - found.keys():
                instance.delete_dynamic_partition(mount.name(kind), key)
            keys[kind] = list(found)
        # Dagster first and the disk after it, so that work which ends in between is not taken for undone.
        kinds = dict.fromkeys(mount.steps.assets, SHARDS) | {kind: kind for kind in folders}
        seen = {asset: self._seen_by_partition(asset, kind, keys[kind]) for asset, kind in kinds.items()}
        unpartitioned = (*HOME_STEPS, SNAPSHOTS, *(own.name for own in mount.tables))
        seen |= {asset: {None: self._seen_whole(asset)} for asset in unpartitioned}
        if dropped := [
            own.name for own in mount.tables if own.name not in project.tables.own and seen[own.name][None].version
        ]:
            instance.wipe_assets(list(map(mount.key, dropped)))
        self._load_checks()
        states = chain(
            of_home(mount, project),
            of_user_tables(mount, project),
            [of_snapshots(project, self._snapshots_shown)],
            *(of_folders(project, kind, found) for kind, found in folders.items()),
            of_shards(mount, project, keys[SHARDS]),
        )
        for state in states:
            repairs = self._repairs(state, seen[state.asset].get(state.partition, _ShownState()))
            if repairs and (time.monotonic() > deadline or state.is_busy()):
                self.waiting += 1
            elif repairs:
                self._make(repairs, state)

    def _make(self, repairs: list[Callable[[DiskState], None]], state: DiskState) -> None:
        try:
            for repair in repairs:
                repair(state)
            self.mended += 1
        except (DamagedError, OSError):  # One damaged table must not hold up the others.
            self.waiting += 1

    def _repairs(self, state: DiskState, seen: _ShownState) -> list[Callable[[DiskState], None]]:
        if seen.status == _IN_PROGRESS:
            return []
        repairs: list[Callable[[DiskState], None]] = []
        checks = self._checks.get((state.asset, state.partition), [])
        if state.version and seen != (_MATERIALIZED, state.version):
            repairs += [self._materialize, self._evaluate]
        elif not state.version and (seen.version or state.is_verdict):
            if seen.version != _note_version(state):
                repairs += [self._note, self._fail, self._evaluate]
            elif seen.status != _FAILED:
                repairs.append(self._fail)
        if self._evaluate not in repairs and (state.version or state.is_verdict):
            stands = [check.is_current and check.latest_execution_status.value != "PLANNED" for check in checks]
            repairs += [self._evaluate] if not all(stands) and state.findings() else []
        if state.behind_blocked_gate and any(map(self._shows_as_failed, checks)):
            repairs.append(self._skip_checks)
        return repairs

    def _materialize(self, state: DiskState) -> None:
        shown = state.metadata()
        self._report(state, f"{state.version}", shown | {"work": "found on disk"}, shown.get("withdrawn"))

    def _note(self, state: DiskState) -> None:
        label = "blocked" if state.is_verdict and state.asset in self._mount.steps else "withdrawn"
        reason = for_terminal(state.reason)
        self._report(
            state, _note_version(state), {label: reason, **state.metadata()}, reason if label == "withdrawn" else None
        )

    def _report(self, state: DiskState, version: str, shown: Metadata, withdrawn: str | None) -> None:
        key, description = self._mount.key(state.asset), withdrawn and for_markdown(f"withdrawn: {withdrawn}")
        event = dg.AssetMaterialization(key, description, shown, state.partition, {VERSION_TAG: version})
        self._instance.report_runless_asset_event(event)

    def _evaluate(self, state: DiskState) -> None:
        key = self._mount.key(state.asset)
        for finding in state.findings():
            result = check_result(finding, state.partition)
            wanted = dg.AssetRecordsFilter(key, asset_partitions=[f"{state.partition}"])
            [latest] = self._instance.fetch_materializations(wanted, limit=1).records
            target = AssetCheckEvaluationTargetMaterializationData(
                storage_id=latest.storage_id, run_id=latest.run_id, timestamp=latest.timestamp
            )
            evaluation = dg.AssetCheckEvaluation(
                asset_key=key,
                check_name=finding.check.name,
                passed=result.passed,
                metadata=result.metadata,
                target_materialization_data=target,
                severity=result.severity,
                description=result.description,
                partition=state.partition,
            )
            run, kind = self._run_for_checks, dg.DagsterEventType.ASSET_CHECK_EVALUATION.value
            self._instance.report_dagster_event(
                dg.DagsterEvent(kind, run.job_name, event_specific_data=evaluation), run.run_id
            )

    @cached_property
    def _run_for_checks(self) -> dg.DagsterRun:
        """For this tick's check results. Without a run, Dagster stores just one for each partition, ever."""
        job = dg.GraphDefinition(self._mount.name("found_on_disk"), node_defs=[]).to_job()
        return self._instance.create_run_for_job(job, status=dg.DagsterRunStatus.SUCCESS, tags=self._mount.tags)

    def _fail(self, state: DiskState) -> None:
        run = self._add_run(state, checks=False, status=dg.DagsterRunStatus.NOT_STARTED)
        self._instance.report_run_failed(run, for_terminal(f"{state.asset} is not on disk: {state.reason}"))

    def _skip_checks(self, state: DiskState) -> None:
        """A check that a successful run planned and did not evaluate shows as skipped."""
        self._add_run(state, checks=True, status=dg.DagsterRunStatus.SUCCESS)

    def _add_run(self, state: DiskState, checks: bool, status: dg.DagsterRunStatus) -> dg.DagsterRun:
        if (state.asset, checks) not in self._jobs:
            key, whole = self._mount.key(state.asset), self._definitions()
            chosen = (
                dg.AssetSelection.checks_for_assets(key) if checks else dg.AssetSelection.assets(key).without_checks()
            )
            job = dg.define_asset_job(self._mount.name("checks_skipped" if checks else "not_on_disk"), chosen)
            alone = dg.Definitions(whole.assets, jobs=[job], resources=whole.resources)
            self._jobs[state.asset, checks] = alone.resolve_job_def(job.name)
        # A range, so that it is not listed among the runs that worked on the partition.
        tags = {f"dagster/asset_partition_range_{end}": state.partition for end in ("start", "end") if state.partition}
        tags |= {"dagster/max_retries": "0", **self._mount.tags}
        return self._instance.create_run_for_job(self._jobs[state.asset, checks], status=status, tags=tags)

    def _seen_by_partition(self, asset: str, kind: str, keys: Sequence[str]) -> dict[str | None, _ShownState]:
        key, log = self._mount.key(asset), self._instance.event_log_storage
        statuses = self._instance.get_status_by_partition(key, keys, self._mount.partitions(kind)) or {}
        tags = log.get_latest_tags_by_partition(key, dg.DagsterEventType.ASSET_MATERIALIZATION, [VERSION_TAG])
        versions = {partition: found[VERSION_TAG] for partition, found in tags.items()}
        return {p: _ShownState(status and status.value, versions.get(p)) for p, status in statuses.items()}

    def _seen_whole(self, asset: str) -> _ShownState:
        key = self._mount.key(asset)
        records = self._instance.fetch_materializations(key, limit=1).records
        made = records[0].asset_materialization if records else None
        seen = _ShownState(_MATERIALIZED, (made.tags or {}).get(VERSION_TAG)) if made else _ShownState()
        planned = self._instance.get_latest_planned_materialization_info(key)
        if not planned or (records and planned.storage_id < records[0].storage_id):
            return seen
        run = self._instance.get_run_by_id(planned.run_id)
        if run and not run.is_finished:
            return seen._replace(status=_IN_PROGRESS)
        return seen._replace(status=_FAILED) if run and run.is_failure else seen

    def _load_checks(self) -> None:
        checks = {name: step.checks for name, step in self._mount.steps.items()} | {SUBSETS: (COMPLETE,)}
        assets = {dg.AssetCheckKey(self._mount.key(asset), c.name): asset for asset, own in checks.items() for c in own}
        self._checks: dict[tuple[str, str | None], list[Any]] = defaultdict(list)
        for info in self._instance.event_log_storage.get_asset_check_partition_info(list(assets)):
            self._checks[assets[info.check_key], info.partition_key].append(info)

    def _shows_as_failed(self, check: Any) -> bool:
        planned = check.latest_execution_status.value == "PLANNED"
        return planned and bool((run := self._instance.get_run_by_id(check.latest_planned_run_id)) and run.is_failure)

    def _snapshots_shown(self) -> list[str]:
        event = self._instance.get_latest_materialization_event(self._mount.key(SNAPSHOTS))
        listed = (
            event.asset_materialization.metadata.get("snapshots") if event and event.asset_materialization else None
        )
        return str(listed.value).split(", ") if listed else []


def _note_version(state: DiskState) -> str:
    return _NOTE + digest_value(state.reason)
