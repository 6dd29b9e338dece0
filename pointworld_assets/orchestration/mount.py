"""One home's place in a Dagster project: its steps, its definitions' names, and how they fail."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.project import Graph, Project
from pointworld_assets.engine.step import Asset
from pointworld_assets.steps import open_project
from pointworld_assets.tables.column_sources import column_sources
from pointworld_assets.tables.schemas import Table
from pointworld_assets.tables.user_table import UserTable, user_tables
from pointworld_assets.upgrade import open_home
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import Listener, for_terminal

HOME_TAG = "pointworld/home"
SHARDS = "shards"
ATTENDED_TAG = "pointworld/attended"
FROM_DISK_TAG = "pointworld/no_download"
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

    def project(self, context: dg.AssetExecutionContext | dg.OpExecutionContext) -> Project:
        project: Project = getattr(context.resources, self.name("project")).project
        return project

    def asset(
        self, name: str, declared: Asset, deps: Iterable[str], code: Callable[..., object], **options: Any
    ) -> Callable[[Any], dg.AssetsDefinition]:
        options |= self.spec_options(name, declared, deps, code) | {"required_resource_keys": {self.name("project")}}
        return lambda function: dg.asset(function, key=self.key(name), **options)

    def spec_options(
        self, name: str, declared: Asset, deps: Iterable[str], code: Callable[..., object]
    ) -> dict[str, Any]:
        """`code` is the function that does the asset's work."""
        source = inspect.unwrap(code).__code__
        reference = dg.LocalFileCodeReference(file_path=source.co_filename, line_number=source.co_firstlineno)
        metadata: dict[str, Any] = {
            "dagster/code_references": dg.CodeReferencesMetadataValue(code_references=[reference])
        }
        if declared.table:
            metadata["dagster/column_schema"] = column_schema(declared.table)
            metadata["dagster/column_lineage"] = self._column_lineage(name, declared.table)
        return {
            "deps": list(map(self.key, deps)),
            "description": declared.description,
            "group_name": self.name(declared.group),
            "kinds": {declared.kind},
            "metadata": metadata,
        }

    def _column_lineage(self, asset: str, table: Table) -> dg.TableColumnLineage:
        sources = column_sources(asset, table, is_measurement=asset in self.steps and self.steps[asset].is_measurement)
        return dg.TableColumnLineage(
            {name: [dg.TableColumnDep(self.key(one.asset), one.column) for one in own] for name, own in sources.items()}
        )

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

    def link(self, asset: str, partition: str, to_events: bool = False) -> dg.UrlMetadataValue:
        """Only its events show a note on a partition that was never materialized."""
        view = "events&partitions[]" if to_events else "partitions&partition"
        return dg.MetadataValue.url(f"/assets/{'/'.join(self.key(asset).path)}?view={view}={quote(partition)}")

    def new_partitions(
        self, instance: dg.DagsterInstance, kind: str, keys: Iterable[str]
    ) -> list[dg.AddDynamicPartitionsRequest]:
        """For a sensor to return. It is empty if Dagster has them all."""
        new = sorted(set(keys) - set(instance.get_dynamic_partitions(self.name(kind))))
        return [self.partitions(kind).build_add_request(new)] if new else []

    def add_partitions(self, instance: dg.DagsterInstance, kind: str, keys: Iterable[str]) -> None:
        for request in self.new_partitions(instance, kind, keys):
            instance.add_dynamic_partitions(request.partitions_def_name, request.partition_keys)


def column_schema(table: Table) -> dg.TableSchema:
    return dg.TableSchema([dg.TableColumn(c.name, c.type, c.explained) for c in table.columns])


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
