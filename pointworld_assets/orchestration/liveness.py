"""Tells live runs from those whose process was killed, which Dagster would show as started for ever.

A run holds a lock in the home while it lives. That works alike for the command line, the daemon and other machines.
"""

import time

import dagster as dg

from pointworld_assets.orchestration.mount import HOME_TAG
from pointworld_assets.workspace.home import Home

PARTITION_TAG = "dagster/partition"
_Status = dg.DagsterRunStatus
_BEGUN = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_LONGEST_START_SECONDS = 300
_SECOND_LOOK_SECONDS = 1


def unfinished_runs(instance: dg.DagsterInstance, home: Home | None = None) -> list[dg.DagsterRun]:
    """With `home`, less those that are marked as another home's."""
    runs = (r.dagster_run for r in instance.get_run_records(dg.RunsFilter(statuses=[_Status.QUEUED, *_BEGUN])))
    return [run for run in runs if not home or run.tags.get(HOME_TAG, str(home.root)) == str(home.root)]


def fail_dead_runs(instance: dg.DagsterInstance, home: Home, message: str = "The run's process was killed.") -> None:
    def dead() -> set[str]:
        records, locks = instance.get_run_records(dg.RunsFilter(statuses=_BEGUN)), home.run_locks()
        overdue = {record.dagster_run.run_id for record in records if _should_have_begun(record, home)}
        return {run_id for run_id in overdue | locks.keys() if not locks.get(run_id)}

    if suspects := dead():
        time.sleep(_SECOND_LOOK_SECONDS)  # A live run is without its lock for a moment at each end.
        for run_id in suspects & dead():
            if (run := instance.get_run_by_id(run_id)) and run.status in _BEGUN:
                instance.report_run_failed(run, message)
            home.forget_run(run_id)


def _should_have_begun(record: dg.RunRecord, home: Home) -> bool:
    if record.dagster_run.tags.get(HOME_TAG) != str(home.root):
        return False  # Somebody else's, which would never take our lock.
    if home.settings.redis_url and record.dagster_run.status == _Status.STARTING:
        return False  # It is waiting for a free worker.
    return time.time() - record.update_timestamp.timestamp() > _LONGEST_START_SECONDS
