"""One home's place in a Dagster project: its steps, and the names that its definitions go by."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from pointworld_assets.engine.display import Asset
from pointworld_assets.engine.project import Graph, Project
from pointworld_assets.steps import open_project
from pointworld_assets.tables.own import OwnTable, own_tables
from pointworld_assets.tables.schemas import Table
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.progress import Listener
from pointworld_assets.workspace.settings import Settings

HOME_TAG = "pointworld/home"
SHARDS = "shards"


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
        """They mark a run as this home's."""
        return {HOME_TAG: str(self.settings.home)}

    @cached_property
    def tables(self) -> list[OwnTable]:
        """The user's tables that no step makes, as they were when the definitions were built."""
        return [own for own in own_tables(Home(self.settings)).values() if own.kind != "measurement"]

    @property
    def own_assets(self) -> list[str]:
        return [
            *(name for name in self.steps.assets if self.steps[name].is_measurement),
            *(own.name for own in self.tables),
        ]

    def open(self, home: Path | str | None = None) -> Project:
        """With the settings and the measurements as they are now. A new measurement waits for a reload."""
        return open_project(Home.open(home or self.settings.home, **self.flags), load=True, only=self.steps.assets)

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
