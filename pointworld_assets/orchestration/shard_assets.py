"""A shard's assets and checks, generated from its steps."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.clips.stored import GATE, RESTORE
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import save_wanted, wanted_shards
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Step
from pointworld_assets.orchestration.metadata import check_result, overall_result, result, shard_metadata
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.resources import ATTENDED_TAG, plain_failures
from pointworld_assets.workspace.errors import BlockedError, PointWorldError, UsageError

_VERDICT_TAG = "pointworld/verdict"
_AUTOMATIC_TAGS = {ATTENDED_TAG, "dagster/sensor_name", "dagster/schedule_name"}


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
    if context.selected_asset_keys:
        by_hand = _AUTOMATIC_TAGS.isdisjoint(context.run.tags)
        if step.name == RESTORE and by_hand and project.manifest.entry(shard_id).shard_id not in wanted_shards(project):
            save_wanted(project, [shard_id])  # So that the schedule finishes it after a failure.
        outcome = materialize(project, step.name, shard_id, force=force)
    shard = Shard(project, shard_id)
    shard.require_ready(step.name)
    if not outcome and (reason := shard.why_outdated(step.name)):
        raise PointWorldError(f"{step.name} of {shard_id} is not current ({reason}). Materialize it first.")
    checks = [check_result(finding, shard_id) for finding in step.findings(shard) if finding.check.name in chosen]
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
