"""The Dagster instance that keeps a home's history, and which of its runs are still alive.

Dagster would show a killed run as started for ever. So a run holds a lock in the home while it lives, which works alike
for the command line, the daemon and other machines.
"""

import os
import re
import shutil
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dagster as dg
import yaml

from pointworld_assets.orchestration.mount import HOME_TAG
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import write_atomic
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import PREFIX, Settings

_HEADING = "# Written from the settings at every start: change those, not this file.\n"
_RUNS_BESIDE_DOWNLOADS = 2
PARTITION_TAG = "dagster/partition"
_Status = dg.DagsterRunStatus
_BEGUN = [_Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_LONGEST_START_SECONDS = 300
_SECOND_LOOK_SECONDS = 1


def history_folder(home: Home) -> Path:
    folder = Path(home.settings.history or home.root / "dagster")
    # Dagster reads the path as a glob and as a URL, and would quietly fall back to its defaults, telemetry included.
    if odd := re.search(r"\?|\[.*\]|%[0-9A-Fa-f]{2}", str(folder)):
        raise UsageError(
            f"Dagster cannot keep its history in {folder}, because of {odd[0]!r}. Set HISTORY to another folder."
        )
    return folder


def instance_config(settings: Settings, folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {
        "telemetry": {"enabled": False},
        "nux": {"enabled": False},
        "concurrency": {
            "runs": {"max_concurrent_runs": settings.downloads + _RUNS_BESIDE_DOWNLOADS},
            # By run: slots held by single steps would leak when a process is killed.
            "pools": {"granularity": "run", "default_limit": settings.downloads},
        },
        # Only a run whose process died is retried at once. Failed steps are the schedule's business.
        "run_retries": {"enabled": True, "max_retries": 2, "retry_on_asset_or_op_failure": False},
        "compute_logs": {"module": "dagster.core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
        "retention": {"sensor": {"purge_after_days": {"skipped": 1}}},
    }
    # The URLs hold passwords, so the file only names their variables.
    if settings.postgres_url:
        config["storage"] = {"postgres": {"postgres_url": {"env": f"{PREFIX}POSTGRES_URL"}}}
    else:
        module = "pointworld_assets.orchestration.event_log"
        config["event_log_storage"] = {"module": module, "class": "EventLog", "config": {"base_dir": str(folder)}}
    if settings.redis_url:
        redis = {"env": f"{PREFIX}REDIS_URL"}
        config["run_launcher"] = {
            "module": "dagster_celery.launcher",
            "class": "CeleryRunLauncher",
            "config": {"broker": redis, "backend": redis, "default_queue": "dagster"},
        }
    return config


def open_instance(home: Home) -> dg.DagsterInstance:
    """Also sets the environment, so that child processes open the same instance."""
    folder = history_folder(home)
    _export_cluster(home.settings)
    with home.lock("history"), history_errors(home):
        if not folder.exists():
            # Dagster cannot open databases that it was killed while creating.
            fresh = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(fresh, ignore_errors=True)
            _connect(home.settings, fresh).dispose()
            fresh.rename(folder)
        _share_databases(folder)
        os.environ["DAGSTER_HOME"] = str(folder)
        instance = _connect(home.settings, folder)
        instance.get_asset_keys(limit=1)  # Damage shows here, and not in the middle of a run.
        return instance


@contextmanager
def history_errors(home: Home) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, sqlite3.Error):
            cause = cause.__cause__ or cause.__context__
        if not cause:
            raise
        raise PointWorldError(
            f"Dagster's history in {history_folder(home)} cannot be used: {cause}. If its disk is full, "
            "free some space; if it is damaged, delete that folder, which loses no data; or set HISTORY to another."
        ) from None


def _share_databases(folder: Path) -> None:
    """SQLite withholds the group's right to write, whatever the umask. Give it where the folder has it."""
    if folder.stat().st_mode & stat.S_IWGRP:
        for path in (*folder.glob("*.db*"), *folder.glob("*/*.db*")):
            with suppress(OSError):  # It is another user's, or has just gone.
                path.chmod(path.stat().st_mode | stat.S_IWGRP)


def _connect(settings: Settings, folder: Path) -> dg.DagsterInstance:
    path = folder / "dagster.yaml"
    content = (_HEADING + yaml.safe_dump(instance_config(settings, folder))).encode()
    present = path.read_bytes() if path.exists() else None
    if present is not None and not present.startswith(_HEADING.encode()):
        raise UsageError(
            f"{path} was not written by pointworld-assets, which needs its own there. It is left as it is: "
            "set HISTORY to another folder, or move that file away."
        )
    if present != content:
        write_atomic(path, content)
    return dg.DagsterInstance.from_config(str(folder))


def _export_cluster(settings: Settings) -> None:
    if settings.redis_url and not settings.postgres_url:
        raise UsageError("REDIS_URL needs POSTGRES_URL too: machines cannot share Dagster's SQLite files.")
    if not settings.postgres_url:
        return
    try:
        import dagster_celery  # noqa: F401
        import dagster_postgres  # noqa: F401
    except ImportError:
        raise UsageError(
            'POSTGRES_URL needs the cluster extra. Run: pip install "pointworld-assets[cluster]"'
        ) from None
    scheme, _, rest = settings.postgres_url.partition("://")
    if not scheme.startswith("postgres") or not rest:
        raise UsageError("POSTGRES_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE.")
    os.environ[f"{PREFIX}POSTGRES_URL"] = f"postgresql+psycopg2://{rest}"
    if settings.redis_url:
        os.environ[f"{PREFIX}REDIS_URL"] = settings.redis_url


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
