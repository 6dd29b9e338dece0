"""One home's place in a Dagster project: its steps, its definitions' names, and the resource that assets are given."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from pointworld_assets.droid.flows import Clip
from pointworld_assets.engine.access import usable_clips
from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.project import Graph, Project
from pointworld_assets.engine.step import Asset
from pointworld_assets.overview import note_daemon_problems
from pointworld_assets.steps import open_project
from pointworld_assets.steps.measurement import load_steps
from pointworld_assets.tables.schemas import Table
from pointworld_assets.tables.user_table import UserTable, user_tables
from pointworld_assets.upgrade import open_home
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import Listener, for_terminal, format_bytes

HOME_TAG = "pointworld/home"
SHARDS = "shards"
ATTENDED_TAG = "pointworld/attended"
FROM_DISK_TAG = "pointworld/no_download"
_LOG_SECONDS = 30
_DISK_WAIT_SECONDS = 60
_MOST_DISK_WAITS = 24 * 60


@dataclass(frozen=True)
class Mount:
    settings: Settings
    """As they were when the definitions were built."""
    steps: Graph
    listener: Listener | None = None
    prefix: tuple[str, ...] = ()
    flags: Mapping[str, object] = field(default_factory=dict)
    """Settings that were given in Python."""
    guest: bool = False
    """The project is a lab's, whose runs may take each step in a process of its own."""

    def name(self, name: str) -> str:
        """Of a job, an op, a sensor, a pool, the resource or a set of partitions."""
        return "_".join([*self.prefix, name])

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, asset])

    def partitions(self, kind: str = SHARDS) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.name(kind))

    @property
    def tags(self) -> dict[str, str]:
        """The tags that mark a run as this home's."""
        return {HOME_TAG: str(self.settings.home)}

    @cached_property
    def tables(self) -> list[UserTable]:
        """The user's tables that no step makes, as they were when the definitions were built."""
        return [own for own in user_tables(Home(self.settings)).values() if own.kind != "measurement"]

    @property
    def user_assets(self) -> list[str]:
        return [
            *(name for name in self.steps.assets if self.steps[name].is_measurement),
            *(own.name for own in self.tables),
        ]

    def open(self, home: Path | str | None = None) -> Project:
        """With the settings and the measurements as they are now. A new measurement waits for a reload."""
        return open_project(open_home(home or self.settings.home, **self.flags), load=True, only=self.steps.assets)

    def open_to_look(self) -> Project:
        """Also if the user's code cannot be loaded. It tells `status` of that, and of what waits for a reload."""
        home, reload = open_home(self.settings.home, **self.flags), "Deployment, then Reload"
        try:
            new = [name for name in load_steps(home) if name not in self.steps.assets]
            problems = [f"The measurement {name} waits until the UI reloads its definitions: {reload}." for name in new]
            project = self.open()
        except UsageError as error:
            problems, project = [str(error)], open_project(home)
        note_daemon_problems(home, problems)
        return project

    def project(self, context: dg.AssetExecutionContext | dg.OpExecutionContext) -> Project:
        project: Project = getattr(context.resources, self.name("project"))
        return project

    def asset(
        self, name: str, declared: Asset, deps: Iterable[str], **options: Any
    ) -> Callable[[Any], dg.AssetsDefinition]:
        options |= self.spec_options(declared, deps) | {"required_resource_keys": {self.name("project")}}
        return lambda function: dg.asset(function, key=self.key(name), **options)

    def spec_options(self, declared: Asset, deps: Iterable[str] = ()) -> dict[str, Any]:
        return {
            "deps": list(map(self.key, deps)),
            "description": declared.description,
            "group_name": self.name(declared.group),
            "kinds": {declared.kind},
            "metadata": {"dagster/column_schema": column_schema(declared.table)} if declared.table else None,
        }

    def job(self, name: str, assets: Iterable[str], description: str) -> Any:
        selection = list(map(self.key, assets))
        return dg.define_asset_job(
            self.name(name),
            selection,
            description=description,
            tags=self.tags,
            # The default executor starts a process per step, at seconds apiece.
            executor_def=dg.in_process_executor,
        )

    def link(self, asset: str, partition: str) -> dg.UrlMetadataValue:
        path = "/".join(self.key(asset).path)
        return dg.MetadataValue.url(f"/assets/{path}?view=partitions&partition={quote(partition)}")

    def add_partitions(self, instance: dg.DagsterInstance, kind: str, keys: Iterable[str]) -> list[str]:
        """Returns those that were new."""
        if added := sorted(set(keys) - set(instance.get_dynamic_partitions(self.name(kind)))):
            instance.add_dynamic_partitions(self.name(kind), added)
        return added


def column_schema(table: Table) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(c.name, c.type, c.explained) for c in table.columns])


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
