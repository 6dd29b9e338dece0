"""The Dagster instance that keeps a home's history."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import dagster as dg
import yaml

from pointworld_assets.workspace.atomic import write_atomic
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import PREFIX, Settings

_HEADING = "# Written from the settings at every start: change those, not this file.\n"
_RUNS_BESIDE_DOWNLOADS = 2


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
    with home.lock("history"):
        if not folder.exists():
            # Dagster cannot open databases that it was killed while creating.
            fresh = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(fresh, ignore_errors=True)
            _connect(home.settings, fresh).dispose()
            fresh.rename(folder)
        os.environ["DAGSTER_HOME"] = str(folder)
        return _connect(home.settings, folder)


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
        raise UsageError('POSTGRES_URL needs the cluster extra. In the checkout: pip install ".[cluster]"') from None
    scheme, _, rest = settings.postgres_url.partition("://")
    if not scheme.startswith("postgres") or not rest:
        raise UsageError("POSTGRES_URL must look like postgresql://USER:PASSWORD@HOST/DATABASE.")
    os.environ[f"{PREFIX}POSTGRES_URL"] = f"postgresql+psycopg2://{rest}"
    if settings.redis_url:
        os.environ[f"{PREFIX}REDIS_URL"] = settings.redis_url
