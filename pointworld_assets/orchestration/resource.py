"""The resource that our assets work on, and that a lab's own assets read clips through."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import dagster as dg
from pydantic import Field, PrivateAttr

from pointworld_assets.droid.flows import Clip
from pointworld_assets.engine.access import usable_clips
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.mount import HOME_TAG, Mount, plain_failures
from pointworld_assets.workspace.text import Listener, for_terminal, format_bytes

_LOG_SECONDS = 30


class PointWorldResource(dg.ConfigurableResource["PointWorldResource"]):
    """A home, with the settings as they are when the run starts. `build_definitions` provides it."""

    home: str = Field(description="The home's folder.")
    _project: Project = PrivateAttr()

    @property
    def project(self) -> Project:
        return self._project

    def clips(self, shard_id: str) -> Iterator[Clip]:
        """A shard's usable clips. It fails the step if the gate has not passed the shard."""
        with plain_failures():
            return usable_clips(self._project, shard_id)


def resource_of(mount: Mount) -> PointWorldResource:
    # Dagster makes a resource anew from its config, which must not hold the mount's settings: some are secrets.
    class Home(PointWorldResource):
        """The home folder, with the settings as they are when the run starts."""

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator["Home"]:
            with plain_failures():
                self._project = project = mount.open(self.home)
            run = context.run
            project.listener = mount.listener or _RunLog(context)
            project.run_id = run.run_id if run else None
            in_one_process = run and (not mount.guest or run.tags.get(HOME_TAG) == str(project.home.root))
            with project.home.running(run.run_id) if run and in_one_process else nullcontext():
                yield self

    return Home(home=str(mount.settings.home))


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
