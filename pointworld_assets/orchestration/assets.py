"""The assets that are for the whole home."""

import time
from collections.abc import Callable
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.orchestration.metadata import Result, as_metadata, catalog_metadata, column_schema, result
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.snapshots.showing import show_snapshots, snapshots_version
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps import catalog as catalog_step
from pointworld_assets.steps import confidence as confidence_step
from pointworld_assets.steps import release as release_step
from pointworld_assets.steps.annotations import restore_annotations, show_annotations
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.confidence import restore_confidence, show_confidence
from pointworld_assets.steps.release import pin_release, show_release
from pointworld_assets.tables import instructions
from pointworld_assets.tables.own import OwnTable
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.text import for_markdown


class SnapshotConfig(dg.Config):
    name: str = Field("", description="The snapshot's name. If empty, the present time in UTC.")
    message: str = ""
    where: str | None = Field(None, description="A condition over the clips table that narrows it.")
    with_data: bool = Field(False, description="Store the clips themselves too.")


def home_assets(mount: Mount) -> list[dg.AssetsDefinition]:
    def asset(
        name: str, deps: list[str], group: str, kind: str, **options: Any
    ) -> Callable[[Any], dg.AssetsDefinition]:
        return mount.asset(name, deps=deps, group_name=mount.name(group), kinds={kind}, **options)

    @asset("release", [], "source", "huggingface", code_version=str(release_step.CODE_VERSION))
    def release(context: dg.AssetExecutionContext) -> Result:
        """Pins a revision, fetches the manifest and the camera package, and adds a partition per shard."""
        project = mount.project(context)
        with plain_failures(context):
            outcome = pin_release(project)
        mount.add_partitions(context.instance, SHARDS, project.manifest.entries)
        return result(outcome, as_metadata(show_release(project)))

    @asset("confidence", ["release"], "training", "hdf5", code_version=str(confidence_step.CODE_VERSION))
    def confidence(context: dg.AssetExecutionContext) -> Result:
        """Optional: the expert confidence file for the paper's filtered metric, placed in wds/test/."""
        with plain_failures(context):
            outcome = restore_confidence(mount.project(context))
        return result(outcome, as_metadata(show_confidence(outcome.receipt)))

    @asset("annotations", ["release"], "source", "json", code_version=str(instructions.CODE_VERSION))
    def annotations(context: dg.AssetExecutionContext) -> Result:
        """The DROID project's language instructions, for the table `inventory`. A search fetches them by itself."""
        with plain_failures(context):
            outcome = restore_annotations(mount.project(context))
        return result(outcome, as_metadata(show_annotations(outcome.receipt)))

    @asset(
        "catalog",
        ["clips"],
        "verified",
        "duckdb",
        code_version=str(catalog_step.CODE_VERSION),
        metadata={"dagster/column_schema": column_schema(TABLES["clips"])},
        description="Every table, over whatever shards are done. The metadata says what is blocked, and why.",
    )
    def catalog(context: dg.AssetExecutionContext) -> Result:
        with plain_failures(context):
            outcome = roll_up(mount.project(context))
        return result(outcome, catalog_metadata(mount, outcome.receipt))

    @asset("snapshots", ["catalog", *mount.own_assets], "versions", "parquet")
    def snapshots(context: dg.AssetExecutionContext, config: SnapshotConfig) -> Result:
        """Named, immutable versions of the catalog. To add one, give its name in the launchpad."""
        project, name = mount.project(context), config.name or time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        with plain_failures(context):
            _, counts = create_snapshot(
                project, name, message=config.message, where=config.where, with_data=config.with_data
            )
        shown = as_metadata(show_snapshots(project.home)) | counts
        return dg.MaterializeResult(data_version=dg.DataVersion(snapshots_version(project.home)), metadata=shown)

    return [release, annotations, confidence, catalog, snapshots]


def table_asset(mount: Mount, own: OwnTable) -> dg.AssetSpec:
    """It comes from outside, so nothing materializes it: the mirror reports its versions."""
    return dg.AssetSpec(
        mount.key(own.name),
        description=for_markdown(own.table.description),
        group_name=mount.name("own"),
        kinds={"parquet"},
        metadata={"dagster/column_schema": column_schema(own.table)},
    )
