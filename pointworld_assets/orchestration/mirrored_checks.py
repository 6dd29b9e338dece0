"""The mirror's part for checks: it reports the results that are stored on disk, where Dagster lacks them."""

from collections import defaultdict
from contextlib import suppress

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus, AssetCheckPartitionInfo
from dagster._core.storage.event_log import SqlEventLogStorage
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable

from pointworld_assets.orchestration.metadata import check_result
from pointworld_assets.orchestration.on_disk import DiskState

_Status = AssetCheckExecutionRecordStatus


class MirroredChecks:
    def __init__(self, instance: dg.DagsterInstance, keys: list[dg.AssetCheckKey]) -> None:
        self._instance = instance
        self._shown: dict[tuple[dg.AssetKey, str | None], list[AssetCheckPartitionInfo]] = defaultdict(list)
        with suppress(NotImplementedError):  # As on Dagster+, where checks are then reported only with their asset.
            for info in instance.event_log_storage.get_asset_check_partition_info(keys):
                self._shown[info.check_key.asset_key, info.partition_key].append(info)

    def are_in_line(self, key: dg.AssetKey, state: DiskState) -> bool:
        shown = self._shown[key, state.partition]
        if any(one.latest_execution_status == _Status.PLANNED for one in shown):
            return False
        return all(one.is_current for one in shown) or not state.findings()

    def bring_in_line(self, key: dg.AssetKey, state: DiskState, was_found: bool) -> None:
        """`was_found` says that it has just been reported as materialized, which clears its results."""
        # A check that never ran, since the gate or an error stopped its run, would show as failed.
        self._forget(key, state.partition, execution_status=_Status.PLANNED.value)
        shown = self._shown[key, state.partition]
        results = {one.check_key.name: one.latest_execution_status for one in shown if one.is_current}
        for finding in state.findings():
            is_shown = results.get(finding.check.name) == (_Status.SUCCEEDED if finding.passed else _Status.FAILED)
            if was_found or not is_shown or not state.partition:
                self._report(key, state.partition, check_result(finding, state.partition, state.found))

    def _report(self, key: dg.AssetKey, partition: str | None, result: dg.AssetCheckResult) -> None:
        made = dg.AssetRecordsFilter(key, asset_partitions=[partition] if partition else None)
        targets = (
            AssetCheckEvaluationTargetMaterializationData(
                storage_id=r.storage_id, run_id=r.run_id, timestamp=r.timestamp
            )
            for r in self._instance.fetch_materializations(made, limit=1).records
        )
        stated = {
            name: getattr(result, name) for name in ("check_name", "passed", "metadata", "severity", "description")
        }
        if partition:  # Dagster has room for just one result of a partition that comes from no run.
            self._forget(key, partition, check_name=result.check_name, run_id="")
        self._instance.report_runless_asset_event(
            dg.AssetCheckEvaluation(key, **stated, target_materialization_data=next(targets, None), partition=partition)
        )

    def _forget(self, key: dg.AssetKey, partition: str | None, **columns: object) -> None:
        """From Dagster's index of checks. The events stay in its log."""
        if isinstance(log := self._instance.event_log_storage, SqlEventLogStorage):
            rows = AssetCheckExecutionsTable.delete().filter_by(
                asset_key=key.to_string(), partition=partition, **columns
            )
            with log.index_connection() as connection:
                connection.execute(rows)
