"""Tells live runs from those whose process was killed, which Dagster would show as started for ever.

A run holds a lock in the home while it lives. That works alike for the command line, the daemon and other machines.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from pointworld_assets.workspace.home import Home

PARTITION_TAG = "dagster/partition"
_Status = dg.DagsterRunStatus
_BEGUN = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_LONGEST_START_SECONDS = 300
_SECOND_LOOK_SECONDS = 1


@contextmanager
def alive(home: Home, run_id: str) -> Iterator[None]:
    with home.lock(_scope(run_id)):
        try:
            yield
        finally:
            home.lock_path(_scope(run_id)).unlink(missing_ok=True)


def unfinished_runs(instance: dg.DagsterInstance) -> list[dg.DagsterRun]:
    records = instance.get_run_records(dg.RunsFilter(statuses=[_Status.QUEUED, *_BEGUN]))
    return [record.dagster_run for record in records]


def fail_dead_runs(instance: dg.DagsterInstance, home: Home) -> None:
    def dead() -> dict[str, dg.DagsterRun]:
        records = instance.get_run_records(dg.RunsFilter(statuses=_BEGUN))
        return {record.dagster_run.run_id: record.dagster_run for record in records if _seems_dead(record, home)}

    if suspects := dead():
        time.sleep(_SECOND_LOOK_SECONDS)  # A live run is without its lock for a moment at each end.
        for run_id, run in dead().items():
            if run_id in suspects:
                instance.report_run_failed(run, "The run's process was killed.")
                home.lock_path(_scope(run_id)).unlink(missing_ok=True)


def _seems_dead(record: dg.RunRecord, home: Home) -> bool:
    scope = _scope(record.dagster_run.run_id)
    if home.lock_path(scope).exists():
        return not home.is_locked(scope)
    if home.settings.redis_url and record.dagster_run.status == _Status.STARTING:
        return False  # It is waiting for a free worker.
    return time.time() - record.update_timestamp.timestamp() > _LONGEST_START_SECONDS


def _scope(run_id: str) -> str:
    return f"run-{run_id}"
