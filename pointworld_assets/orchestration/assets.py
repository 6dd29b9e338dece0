"""The assets and checks that are generated from the steps, and those of snapshots and of the user's tables."""

import time
from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import save_wanted, wanted_shards
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.engine.step import Asset, Step
from pointworld_assets.orchestration.metadata import (
    Result,
    as_metadata,
    check_result,
    home_metadata,
    overall_result,
    overview_metadata,
    result,
    shard_metadata,
)
from pointworld_assets.orchestration.mount import ATTENDED_TAG, FROM_DISK_TAG, SHARDS, Mount, plain_failures
from pointworld_assets.overview import survey_folders
from pointworld_assets.snapshots.contents import show_snapshots, snapshots_version
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.tables.user_table import UserTable
from pointworld_assets.workspace.errors import BlockedError, PointWorldError, UsageError
from pointworld_assets.workspace.text import for_markdown

_VERDICT_TAG = "pointworld/verdict"
_AUTOMATIC_TAGS = {ATTENDED_TAG, "dagster/sensor_name", "dagster/schedule_name"}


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
        mount.add_partitions(context.instance, SHARDS, project.entries)
        shown = home_metadata(mount, project, name, outcome.receipt)
        if name == CATALOG:
            overview = overview_metadata(project, states := survey(project), survey_folders(project, states))
            shown = {label: text for label, text in overview.items() if text} | shown
        return result(outcome, shown)

    return build


def snapshots_asset(mount: Mount) -> dg.AssetsDefinition:
    declared = Asset(
        "Named, immutable versions of the catalog. To add one, name it in the launchpad.", "versions", "parquet"
    )

    @mount.asset("snapshots", declared, ["catalog", *mount.user_assets])
    def snapshots(context: dg.AssetExecutionContext, config: SnapshotConfig) -> Result:
        project, name = mount.project(context), config.name or time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        with plain_failures(context):
            _, counts = create_snapshot(
                project, name, message=config.message, where=config.where, with_data=config.with_data
            )
        shown = as_metadata(show_snapshots(project.home)) | counts
        if not config.name:
            made = (
                f"No name was given, so this made the snapshot {name}. To name one, choose Open launchpad beside "
                f"Materialize, and fill in `name`. `pointworld-assets snapshot delete {name}` removes this one."
            )
            context.log.warning(made)
            shown = {"made": made} | shown
        return dg.MaterializeResult(data_version=dg.DataVersion(snapshots_version(project.home)), metadata=shown)

    return snapshots


def table_asset(mount: Mount, own: UserTable) -> dg.AssetSpec:
    """An added table comes from outside, so nothing materializes it: the mirror reports its versions."""
    declared = Asset(for_markdown(own.table.description), "own", "parquet", own.table)
    return dg.AssetSpec(mount.key(own.name), **mount.spec_options(declared))


class ShardConfig(dg.Config):
    force: bool = Field(False, description="Redo the work even if its receipt is current, and trust no cache.")


def shard_asset(mount: Mount, name: str) -> dg.AssetsDefinition:
    step, key, partitions = mount.steps[name], mount.key(name), mount.partitions()
    assert step.asset
    spec = dg.AssetSpec(
        key,
        **mount.spec_options(step.asset, mount.steps.parents(name)),
        partitions_def=partitions,
        code_version=".".join(str(part.code_version) for part in mount.steps.steps_of(name)),
        skippable=True,
    )

    @dg.multi_asset(
        name=mount.name(name),
        specs=[spec],
        # A check does not inherit the partitions: without them, the last shard's result would stand for all.
        check_specs=[
            dg.AssetCheckSpec(
                c.name, asset=key, description=c.description, blocking=c.blocking, partitions_def=partitions
            )
            for c in step.checks
        ],
        can_subset=True,
        pool=mount.name("downloads") if step.name == RESTORE else None,
        op_tags={"dagster/priority": "1"} if step.is_measurement else None,  # Before the export drops the flows files.
        required_resource_keys={mount.name("project")},
    )
    def take_step(context: dg.AssetExecutionContext, config: ShardConfig) -> Iterator[Any]:
        chosen = {key.name for key in context.selected_asset_check_keys}
        with plain_failures(context):
            # A measurement's code may have changed since the definitions were built.
            step = mount.project(context).steps.get(name)
            if not step or not step.asset:
                context.log.warning(f"{name} is skipped: it has left MEASUREMENTS. Reload the definitions.")
            elif context.has_partition_key:
                yield from _for_one_shard(mount, context, step, chosen, config.force)
            elif context.selected_asset_keys:
                raise UsageError(f"Choose the shards to materialize {name} for.")
            else:
                yield from _over_all_shards(mount.project(context), step, chosen)

    return take_step


def _for_one_shard(
    mount: Mount, context: dg.AssetExecutionContext, step: Step[Any], chosen: set[str], force: bool
) -> Iterator[Any]:
    project, shard_id, outcome = mount.project(context), context.partition_key, None
    if not step.is_due(Shard(project, shard_id)):
        context.log.warning(
            f"{step.name} is skipped: the settings do not ask for it (KEEP is {project.settings.keep})."
        )
        return
    before = Shard(project, shard_id)
    if FROM_DISK_TAG in context.run.tags and step.name in before.todo.keys() - set(before.todo_without_download):
        # An earlier step has changed what this one needs.
        context.log.warning(f"{step.name} is skipped: it would need a download, which nobody has asked for.")
        return
    if context.selected_asset_keys:
        by_hand = _AUTOMATIC_TAGS.isdisjoint(context.run.tags)
        if step.name == RESTORE and by_hand and project.manifest.entry(shard_id).shard_id not in wanted_shards(project):
            save_wanted(project, [shard_id])  # So that the schedule finishes it after a failure.
        project.exports = mount.key(EXPORT) in context.job_def.asset_layer.selected_asset_keys
        outcome = materialize(project, step.name, shard_id, force=force)
    shard = Shard(project, shard_id)
    shard.require_ready(step.name)
    if not outcome and (reason := shard.why_outdated(step.name)):
        raise PointWorldError(f"{step.name} of {shard_id} is not current ({reason}). Materialize it first.")
    found = None if outcome and not outcome.reused else shard.receipts[step.name].time
    checks = [check_result(one, shard_id, found) for one in step.findings(shard) if one.check.name in chosen]
    if step.name == GATE and shard.verdict.blocked:
        context.instance.add_run_tags(context.run.run_id, {_VERDICT_TAG: shard.verdict.block_notice})
        yield from checks
        raise BlockedError(shard.verdict.explanation)
    if outcome:
        yield result(outcome, shard_metadata(mount, shard, step), checks, mount.key(step.name))
    else:
        yield from checks


def _over_all_shards(project: Project, step: Step[Any], chosen: set[str]) -> Iterator[dg.AssetCheckResult]:
    shards = (Shard(project, shard_id) for shard_id in project.manifest.entries)
    found = {shard.id: step.findings(shard) for shard in shards if step.name in shard.receipts}
    return (overall_result(check, found, SHARDS) for check in step.checks if check.name in chosen)
