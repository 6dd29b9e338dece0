"""What assets are given: the project, and errors turned into Dagster's terms."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import dagster as dg

from pointworld_assets.droid.flows import Clip
from pointworld_assets.engine.access import usable_clips
from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.mount import HOME_TAG, Mount
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.progress import Listener
from pointworld_assets.workspace.text import for_terminal, format_bytes

ATTENDED_TAG = "pointworld/attended"
_LOG_SECONDS = 30
_DISK_WAIT_SECONDS = 60
_MOST_DISK_WAITS = 24 * 60


class ProjectResource(Project):
    """What our assets work on, and what a lab's own assets read clips through."""

    def clips(self, shard_id: str) -> Iterator[Clip]:
        """A shard's usable clips. It fails the step if the gate has not passed the shard."""
        with plain_failures():
            return usable_clips(self, shard_id)


def project_resource(mount: Mount) -> dg.ResourceDefinition:
    description = "The home folder, with the settings as they are when the run starts."

    @dg.resource(config_schema={"home": str}, description=description)
    def project(context: dg.InitResourceContext) -> Iterator[Project]:
        with plain_failures():
            opened = mount.open(context.resource_config["home"])
        run, listener = context.run, mount.listener or _RunLog(context)
        in_one_process = run and (not mount.guest or run.tags.get(HOME_TAG) == str(opened.home.root))
        with opened.home.running(run.run_id) if run and in_one_process else nullcontext():
            yield ProjectResource(opened.home, opened.steps, opened.state_of, listener, run.run_id if run else None)

    return project.configured({"home": str(mount.settings.home)}, description=description)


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


class _RunLog(Listener):
    def __init__(self, context: dg.InitResourceContext) -> None:
        assert context.log
        self._log = context.log
        self._logged = time.monotonic()

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            self._log.info(f"{label}: {format_bytes(done)} of {format_bytes(total)}")

    def say(self, message: str) -> None:
        self._log.warning(for_terminal(message))
