"""One home's place in a Dagster project: its steps, and the names that its definitions go by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import dagster as dg

from pointworld_assets.engine.graph import Graph
from pointworld_assets.engine.project import Listener, Project
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.settings import Settings

HOME_TAG = "pointworld/home"
SHARDS = "shards"


@dataclass(frozen=True)
class Mount:
    settings: Settings
    """As they were when the definitions were built."""
    steps: Graph
    listener: Listener | None = None

    def name(self, name: str) -> str:
        """Of a job, an op, a sensor, a pool, the resource or a set of partitions."""
        return name

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey(asset)

    def partitions(self, kind: str = SHARDS) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.name(kind))

    @property
    def tags(self) -> dict[str, str]:
        """They mark a run as this home's."""
        return {HOME_TAG: str(self.settings.home)}

    def open(self) -> Project:
        """With the settings as they are now."""
        return Project(Home.open(self.settings.home), self.steps)

    def project(self, context: dg.AssetExecutionContext | dg.OpExecutionContext) -> Project:
        project: Project = getattr(context.resources, self.name("project"))
        return project

    def asset(self, name: str, *, deps: Iterable[str] = (), **options: Any) -> Callable[[Any], dg.AssetsDefinition]:
        options |= {"deps": list(map(self.key, deps)), "required_resource_keys": {self.name("project")}}
        return lambda function: dg.asset(function, key=self.key(name), **options)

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
