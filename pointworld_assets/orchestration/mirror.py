"""Brings Dagster's view in line with the disk, whoever did the work.

A partition is green if it is current, red if it is blocked, failed or lost, and else grey, as if never materialized.
Dagster cannot forget one partition, and a pane shows only materializations. So a partition that is not green gets one
that is a note, and is then taken out of Dagster's cache of what is materialized. The runs made here execute nothing
and log no event, so they set off no alert.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.storage.partition_status_cache import get_and_update_asset_status_cache_value

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.clips.snapshot_store import SNAPSHOTS
from pointworld_assets.defined import COMPLETE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import survey
from pointworld_assets.orchestration.folder_assets import folders_by_partition
from pointworld_assets.orchestration.metadata import NEEDS_A_PERSON, check_result, overview_metadata
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.on_disk import (
    DiskState,
    of_folder,
    of_home,
    of_shards,
    of_snapshots,
    of_user_tables,
)
from pointworld_assets.overview import survey_folders
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import for_markdown, for_terminal

VERSION_TAG = "dagster/data_version"
_NOTE = "note-"
_GREY = ("stale", "missing", "evicted")
_MOST_SECONDS = 20
_MATERIALIZED, _FAILED, _IN_PROGRESS = "MATERIALIZED", "FAILED", "IN_PROGRESS"


class _ShownState(NamedTuple):
    status: str | None = None
    version: str | None = None
    text: Mapping[str, object] = MappingProxyType({})


class Mirror:
    def __init__(self, mount: Mount, instance: dg.DagsterInstance, definitions: Callable[[], dg.Definitions]) -> None:
        self._mount = mount
        self._instance = instance
        self._definitions = definitions
        self._jobs: dict[tuple[str, str], dg.JobDefinition] = {}
        self._kinds = dict.fromkeys(mount.steps.assets, SHARDS) | {SUBSETS: SUBSETS, MIXTURES: MIXTURES}
        self._can_be_grey = instance.event_log_storage.can_write_asset_status_cache()
        self.mended = self.waiting = 0

    def mend(self, project: Project) -> None:
        """Stops after a while, with `waiting` set, so that a tick ends in time."""
        mount, instance, deadline = self._mount, self._instance, time.monotonic() + _MOST_SECONDS
        mount.add_partitions(instance, SHARDS, project.manifest.entries)
        keys = {SHARDS: instance.get_dynamic_partitions(mount.name(SHARDS))}
        for kind in (SUBSETS, MIXTURES):
            keys[kind] = list(folders_by_partition(project, kind))
            mount.add_partitions(instance, kind, keys[kind])
            for key in set(instance.get_dynamic_partitions(mount.name(kind))) - set(keys[kind]):
                instance.delete_dynamic_partition(mount.name(kind), key)
        # Dagster first and the disk after it, so that work which ends in between is not taken for undone.
        seen = {asset: self._seen_by_partition(asset, keys[kind]) for asset, kind in self._kinds.items()}
        unpartitioned = (*HOME_STEPS, SNAPSHOTS, *(own.name for own in mount.tables))
        seen |= {asset: {None: self._seen_whole(asset)} for asset in unpartitioned}
        if dropped := [
            own.name for own in mount.tables if own.name not in project.tables.own and seen[own.name][None].version
        ]:
            instance.wipe_assets(list(map(mount.key, dropped)))
        self._load_checks()
        shards = survey(project)
        folders = survey_folders(project, shards)
        states = chain(
            of_home(mount, project, overview_metadata(project, shards, folders)),
            of_user_tables(mount, project),
            [of_snapshots(project, self._snapshots_shown)],
            (state for state in map(of_folder, folders) if state.partition in keys[state.asset]),
            of_shards(mount, project, shards, keys[SHARDS]),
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
        is_untouched = state.state.state == "missing" and not seen.version and not state.live.get(NEEDS_A_PERSON)
        if seen.status == _IN_PROGRESS or is_untouched:
            return []
        is_grey = state.state.state in _GREY and state.partition and self._can_be_grey
        status = _MATERIALIZED if state.version else None if is_grey else _FAILED
        is_told = seen.version == _version(state) and all(seen.text.get(k, "") == v for k, v in state.live.items())
        repairs: list[Callable[[DiskState], None]] = []
        if status != _FAILED and (not is_told or seen.status != status):
            repairs.append(self._supersede_failed_run)
        if not is_told or (state.version and seen.status != status):
            repairs += [self._report, self._evaluate]
        if not state.version and (not is_told or seen.status != status):
            repairs += [self._forget] if is_grey else [self._forget, self._fail]
        checks = self._checks.get((state.asset, state.partition), [])
        stands = all(check.is_current and check.latest_execution_status.value != "PLANNED" for check in checks)
        if self._evaluate not in repairs and not stands and state.findings():
            repairs.append(self._evaluate)
        is_withheld = state.state.state == "blocked" and state.asset in self._mount.steps.behind_gate
        if is_withheld and any(map(self._shows_as_failed, checks)):
            repairs.append(self._skip_checks)
        return repairs

    def _report(self, state: DiskState) -> None:
        live = {label: text for label, text in state.live.items() if text}
        label = "withdrawn" if state.version or state.state.state in ("lost", "missing") else state.state.state
        if state.version:
            shown = live | state.metadata() | {"work": "found on disk"}
        else:
            shown = {label: for_terminal(state.state.reason)} | live | state.metadata()
        description = for_markdown(f"{label}: {shown[label]}") if label in shown else None
        key, tags = self._mount.key(state.asset), {VERSION_TAG: _version(state)}
        self._instance.report_runless_asset_event(
            dg.AssetMaterialization(key, description, shown, state.partition, tags)
        )

    def _forget(self, state: DiskState) -> None:
        """Dagster rebuilds this cache when partitions are added. The next tick then does this again."""
        if not (state.partition and self._can_be_grey):
            return
        key, partitions = self._mount.key(state.asset), self._mount.partitions(self._kinds[state.asset])
        if cached := get_and_update_asset_status_cache_value(self._instance, key, partitions):
            one = partitions.subset_with_partition_keys([state.partition])
            materialized = cached.deserialize_materialized_partition_subsets(partitions) - one
            failed = cached.deserialize_failed_partition_subsets(partitions) - one
            changed = cached._replace(
                serialized_materialized_partition_subset=materialized.serialize(),
                serialized_failed_partition_subset=failed.serialize(),
            )
            self._instance.update_asset_cached_status_data(key, changed)

    def _evaluate(self, state: DiskState) -> None:
        key = self._mount.key(state.asset)
        for finding in state.findings():
            result = check_result(finding, state.partition, state.found)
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
        self._add_run("not_on_disk", state, dg.DagsterRunStatus.FAILURE)

    def _supersede_failed_run(self, state: DiskState) -> None:
        """A pane names the last run that planned its partition, if that failed."""
        planned = self._instance.get_latest_planned_materialization_info(self._mount.key(state.asset), state.partition)
        if planned and (run := self._instance.get_run_by_id(planned.run_id)) and run.is_failure:
            self._add_run("found_on_disk", state, dg.DagsterRunStatus.SUCCESS)

    def _skip_checks(self, state: DiskState) -> None:
        """A check that a successful run planned and did not evaluate shows as skipped."""
        self._add_run("checks_skipped", state, dg.DagsterRunStatus.SUCCESS, checks=True)

    def _add_run(self, name: str, state: DiskState, status: dg.DagsterRunStatus, checks: bool = False) -> None:
        if (state.asset, name) not in self._jobs:
            key, whole = self._mount.key(state.asset), self._definitions()
            chosen = (
                dg.AssetSelection.checks_for_assets(key) if checks else dg.AssetSelection.assets(key).without_checks()
            )
            job = dg.define_asset_job(self._mount.name(name), chosen)
            alone = dg.Definitions(whole.assets, jobs=[job], resources=whole.resources)
            self._jobs[state.asset, name] = alone.resolve_job_def(job.name)
        # A range, so that it is not listed among the runs that worked on the partition.
        tags = {f"dagster/asset_partition_range_{end}": state.partition for end in ("start", "end") if state.partition}
        tags |= {"dagster/max_retries": "0", **self._mount.tags}
        self._instance.create_run_for_job(self._jobs[state.asset, name], status=status, tags=tags)

    def _seen_by_partition(self, asset: str, keys: Sequence[str]) -> dict[str | None, _ShownState]:
        key, log = self._mount.key(asset), self._instance.event_log_storage
        statuses = self._instance.get_status_by_partition(key, keys, self._mount.partitions(self._kinds[asset])) or {}
        tags = log.get_latest_tags_by_partition(key, dg.DagsterEventType.ASSET_MATERIALIZATION, [VERSION_TAG])
        versions = {partition: found[VERSION_TAG] for partition, found in tags.items()}
        return {p: _ShownState(status and status.value, versions.get(p)) for p, status in statuses.items()}

    def _seen_whole(self, asset: str) -> _ShownState:
        key = self._mount.key(asset)
        records = self._instance.fetch_materializations(key, limit=1).records
        made = records[0].asset_materialization if records else None
        text = {label: item.value for label, item in made.metadata.items()} if made else {}
        seen = _ShownState(_MATERIALIZED, (made.tags or {}).get(VERSION_TAG), text) if made else _ShownState()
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
        with suppress(NotImplementedError):  # As on Dagster+, where checks are then reported only with their asset.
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


def _version(state: DiskState) -> str:
    return state.version or _NOTE + digest_value(list(state.state))
