"""What assets are given: the project, and errors turned into Dagster's terms."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.project import Listener, Project
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.text import for_terminal, format_bytes

ATTENDED_TAG = "pointworld/attended"
_LOG_SECONDS = 30
_DISK_WAIT_SECONDS = 60
_MOST_DISK_WAITS = 24 * 60


def project_resource(mount: Mount) -> dg.ResourceDefinition:
    @dg.resource(description="The home folder, with the settings as they are when the run starts.")
    def project(context: dg.InitResourceContext) -> Iterator[Project]:
        assert context.run is not None
        with plain_failures():
            home = mount.open().home
        with home.running(context.run.run_id):
            yield Project(home, mount.steps, mount.listener or _logging_listener(context), context.run.run_id)

    return project


@contextmanager
def plain_failures(context: dg.AssetExecutionContext | dg.OpExecutionContext | None = None) -> Iterator[None]:
    try:
        yield
    except (PointWorldError, OSError) as error:
        message = for_terminal(explain(error))
        if isinstance(error, OverBudgetError) and context and ATTENDED_TAG not in context.run.tags:
            context.log.warning(message)
            raise dg.RetryRequested(_MOST_DISK_WAITS, _DISK_WAIT_SECONDS) from error
        if context:
            context.log.error(message)
        raise dg.Failure(message, {"wrong setting": isinstance(error, UsageError)}, allow_retries=False) from None


def _logging_listener(context: dg.InitResourceContext) -> Listener:
    last = time.monotonic()

    def log(label: str, done: int, total: int) -> None:
        nonlocal last
        if context.log and time.monotonic() - last > _LOG_SECONDS:
            last = time.monotonic()
            context.log.info(f"{label}: {format_bytes(done)} of {format_bytes(total)}")

    return log
