"""The long-running processes: the UI with its daemon, and a cluster worker."""

import os
import signal
import socket
import sys
from typing import NoReturn

from pointworld_assets.clips.known_folders import make_definition_folders
from pointworld_assets.orchestration.build import standalone_definitions
from pointworld_assets.orchestration.instance import fail_dead_runs, history_folder, open_instance
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.ports import HOST, require_free_port
from pointworld_assets.workspace.settings import export_flags


def serve_ui(home: Home, port: int) -> NoReturn:
    """Become `dagster dev`, so that signals reach it directly."""
    require_free_port(port)
    standalone_definitions()  # A wrong setting is told here, not as a failed code location.
    with open_instance(home) as instance:
        fail_dead_runs(instance, home)
    make_definition_folders(home)
    _leave_working_folder(home)
    link = f"http://{HOST}:{port}/assets/catalog?view=events"
    print(
        f"The UI is starting. Ctrl-C stops it. What is done, and what is blocked and why: {link}",
        file=sys.stderr,
        flush=True,
    )
    arguments = ["-m", "pointworld_assets.definitions", "--host", HOST, "--port", str(port), "--log-level", "warning"]
    # A script's background job inherits SIGINT as ignored, and Dagster would then ignore SIGTERM as well.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execv(
        sys.executable,
        [sys.executable, "-W", "ignore", "-m", "dagster", "dev", *arguments, "--code-server-log-level", "warning"],
    )


def serve_worker(home: Home, concurrency: int) -> None:
    if not home.settings.redis_url:
        raise UsageError("A worker needs POSTGRES_URL and REDIS_URL, with the same values as `ui`.")
    with open_instance(home) as instance:
        app = instance.run_launcher.celery  # type: ignore[attr-defined]
    from dagster_celery.tasks import create_execute_job_task

    _leave_working_folder(home)
    create_execute_job_task(app)
    # A worker takes no run ahead of time, which another might start sooner and which a kill would strand.
    app.conf.update(worker_prefetch_multiplier=1, worker_disable_prefetch=True, broker_connection_retry_on_startup=True)
    name = f"pointworld-{os.getpid()}@{socket.gethostname()}"
    app.worker_main(
        ["worker", f"--concurrency={concurrency}", f"--hostname={name}", "--loglevel=WARNING", "--without-mingle"]
    )


def _leave_working_folder(home: Home) -> None:
    """Dagster reads files from the working folder, so leave it, with the settings that depend on it made absolute."""
    export_flags({"home": home.root})
    os.chdir(history_folder(home))
