"""The assets that are for the whole home."""

import time

import dagster as dg
from pydantic import Field

from pointworld_assets.engine.display import Asset
from pointworld_assets.orchestration.metadata import Result, as_metadata, home_metadata, result
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.snapshots.showing import show_snapshots, snapshots_version
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.tables.own import OwnTable
from pointworld_assets.workspace.text import for_markdown


class SnapshotConfig(dg.Config):
    name: str = Field("", description="The snapshot's name. If empty, the present time in UTC.")
    message: str = ""
    where: str | None = Field(None, description="A condition over the clips table that narrows it.")
    with_data: bool = Field(False, description="Store the clips themselves too.")


def home_asset(mount: Mount, name: str) -> dg.AssetsDefinition:
    step = HOME_STEPS[name]

    @mount.asset(name, step.asset, filter(None, [step.asset.after]), code_version=str(step.code_version))
    def build(context: dg.AssetExecutionContext) -> Result:
        project = mount.project(context)
        with plain_failures(context):
            outcome = step.build(project)
        mount.add_partitions(context.instance, SHARDS, project.manifest.entries if project.pinned else ())
        return result(outcome, home_metadata(mount, project, name, outcome.receipt))

    return build


def snapshots_asset(mount: Mount) -> dg.AssetsDefinition:
    declared = Asset(
        "Named, immutable versions of the catalog. To add one, name it in the launchpad.", "versions", "parquet"
    )

    @mount.asset("snapshots", declared, ["catalog", *mount.own_assets])
    def snapshots(context: dg.AssetExecutionContext, config: SnapshotConfig) -> Result:
        project, name = mount.project(context), config.name or time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        with plain_failures(context):
            _, counts = create_snapshot(
                project, name, message=config.message, where=config.where, with_data=config.with_data
            )
        shown = as_metadata(show_snapshots(project.home)) | counts
        return dg.MaterializeResult(data_version=dg.DataVersion(snapshots_version(project.home)), metadata=shown)

    return snapshots


def table_asset(mount: Mount, own: OwnTable) -> dg.AssetSpec:
    """It comes from outside, so nothing materializes it: the mirror reports its versions."""
    declared = Asset(for_markdown(own.table.description), "own", "parquet", own.table)
    return dg.AssetSpec(mount.key(own.name), **mount.spec_options(declared))
