"""The assets and checks that are generated from the steps, and those of snapshots and of the user's tables."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import dagster as dg
from dagster._core.definitions.source_asset import SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION
from pydantic import Field

from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE, note_asked_back
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import save_wanted, wanted_shards
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import survey
from pointworld_assets.engine.step import Asset, Step
from pointworld_assets.folder_states import survey_folders
from pointworld_assets.orchestration.automation import RETRY_SECONDS
from pointworld_assets.orchestration.metadata import (
    Result,
    as_metadata,
    check_result,
    home_metadata,
    overall_result,
    result,
    shard_metadata,
)
from pointworld_assets.orchestration.mount import ATTENDED_TAG, FROM_DISK_TAG, SHARDS, Mount, plain_failures
from pointworld_assets.problems import UNATTENDED, needs_a_person, note_problems, noting_problems, problems_finding
from pointworld_assets.snapshots.contents import show_snapshots, snapshots_version
from pointworld_assets.snapshots.upkeep import create_snapshot
from pointworld_assets.steps.catalog import CATALOG
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.tables.user_table import UserTable
from pointworld_assets.user_tables.added import add_table
from pointworld_assets.user_tables.reviews import save_reviews
from pointworld_assets.workspace.errors import BlockedError, PointWorldError, UsageError
from pointworld_assets.workspace.text import for_markdown

_VERDICT_TAG = "pointworld/verdict"
_SENSOR_TAG = "dagster/sensor_name"
_AUTOMATIC_TAGS = {ATTENDED_TAG, _SENSOR_TAG, "dagster/schedule_name"}


class SnapshotConfig(dg.Config):
    name: str = Field("", description="The snapshot's name. If empty, the present time in UTC.")
    message: str = ""
    where: str | None = Field(None, description="A condition over the clips table that narrows it.")
    with_data: bool = Field(False, description="Store the clips themselves too.")


def home_asset(mount: Mount, name: str) -> dg.AssetsDefinition:
    step = HOME_STEPS[name]

    @mount.asset(name, step.asset, filter(None, [step.asset.after]), step.build, code_version=str(step.code_version))
    def build(context: dg.AssetExecutionContext) -> Result:
        project = mount.project(context)
        # Nothing but the sensor's next try will tell whether the cause has gone.
        is_for_a_sensor = _SENSOR_TAG in context.run.tags
        noting = noting_problems(project.home, name, RETRY_SECONDS) if is_for_a_sensor else nullcontext()
        with plain_failures(context), noting:
            outcome = step.build(project)
        note_problems(project.home, name, [])
        mount.add_partitions(context.instance, SHARDS, project.entries)
        return result(outcome, home_metadata(mount, project, name, outcome.receipt))

    return build


def problems_check(mount: Mount) -> dg.AssetChecksDefinition:
    @dg.asset_check(
        asset=mount.key(CATALOG),
        name=UNATTENDED.name,
        description=UNATTENDED.description,
        required_resource_keys={mount.name("project")},
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        project = mount.project(context.op_execution_context)
        with plain_failures():
            states = survey(project)
            return check_result(problems_finding(needs_a_person(project, states, survey_folders(project, states))))

    return check


def snapshots_asset(mount: Mount) -> dg.AssetsDefinition:
    declared = Asset(
        "Named, immutable versions of the catalog. To add one, name it in the launchpad.", "versions", "parquet"
    )

    @mount.asset("snapshots", declared, ["catalog", *mount.user_assets], create_snapshot)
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
    code = save_reviews if own.kind == "reviews" else add_table
    return dg.AssetSpec(mount.key(own.name), **mount.spec_options(own.name, declared, (), code))


class ShardConfig(dg.Config):
    force: bool = Field(False, description="Redo the work even if its receipt is current, and trust no cache.")


def shard_asset(mount: Mount, name: str) -> dg.AssetsDefinition:
    step, key, partitions = mount.steps[name], mount.key(name), mount.partitions()
    assert step.asset
    spec = dg.AssetSpec(
        key,
        **mount.spec_options(name, step.asset, mount.steps.parents(name), step.source_code),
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
        if step.name == RESTORE and by_hand:
            _leave_to_the_schedule(before)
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
    if outcome and outcome.reused and shard.is_evicted(step.name):
        context.log.warning(f"{shard_id} is evicted, and was not fetched: {_why_not_fetched(shard)}")
        # With this mark, Dagster goes on to the later steps and logs no materialization.
        yield dg.MaterializeResult(metadata={SYSTEM_METADATA_KEY_SOURCE_ASSET_OBSERVATION: True})
    elif outcome:
        yield result(outcome, shard_metadata(mount, shard, step), checks, mount.key(step.name))
    else:
        yield from checks


def _leave_to_the_schedule(shard: Shard) -> None:
    """It then finishes a download that was launched by hand and fails."""
    if shard.id not in wanted_shards(shard.project):
        save_wanted(shard.project, [shard.id])
    if shard.why_build(RESTORE):
        note_asked_back(shard.home, shard.id, True)


def _why_not_fetched(shard: Shard) -> str:
    if shard.held_by_gate:
        return f"its clips could not be used. {shard.verdict.explanation} `force: true` fetches it all the same."
    return f"KEEP is {shard.settings.keep}, and {shard.eviction_notice}."


def _over_all_shards(project: Project, step: Step[Any], chosen: set[str]) -> Iterator[dg.AssetCheckResult]:
    shards = (Shard(project, shard_id) for shard_id in project.manifest.entries)
    found = {shard.id: step.findings(shard) for shard in shards if step.name in shard.receipts}
    return (overall_result(check, found, SHARDS) for check in step.checks if check.name in chosen)
