"""The assets from `release` to `catalog`. Those of a shard are generated from its steps."""

import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.engine.graph import Graph
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.orchestration.metadata import Metadata, as_metadata, check_result, column_schema, shard_metadata
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.steps import STEPS
from pointworld_assets.steps import catalog as catalog_step
from pointworld_assets.steps import confidence as confidence_step
from pointworld_assets.steps import release as release_step
from pointworld_assets.steps.catalog import roll_up, show_catalog
from pointworld_assets.steps.confidence import ConfidenceFacts, restore_confidence
from pointworld_assets.steps.release import pin_release, show_release
from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.errors import BlockedError, PointWorldError

# Partitioned checks are a preview API, which is why Dagster is pinned exactly.
warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)

SHARDS = dg.DynamicPartitionsDefinition(name="shards")
Result = dg.MaterializeResult[Any]


class ShardConfig(dg.Config):
    force: bool = Field(False, description="Redo the work even if its receipt is current, and trust no cache.")


def result(
    outcome: Outcome,
    shown: Metadata,
    checks: list[dg.AssetCheckResult] | None = None,
    key: dg.AssetKey | None = None,
) -> Result:
    return dg.MaterializeResult(
        asset_key=key,
        data_version=dg.DataVersion(outcome.receipt.version),
        metadata=shown | {"work": "already current" if outcome.reused else "done in this run"},
        check_results=checks,
    )


def new_partitions(instance: dg.DagsterInstance, project: Project) -> list[str]:
    return sorted(project.manifest.entries.keys() - set(instance.get_dynamic_partitions(str(SHARDS.name))))


@dg.asset(group_name="source", kinds={"huggingface"}, code_version=str(release_step.CODE_VERSION))
def release(context: dg.AssetExecutionContext, project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    """Pins a revision, fetches the manifest and the camera package, and adds a partition per shard."""
    with plain_failures():
        outcome = pin_release(project)
    context.instance.add_dynamic_partitions(str(SHARDS.name), new_partitions(context.instance, project))
    return result(outcome, as_metadata(show_release(project)))


@dg.asset(deps=[release], group_name="training", kinds={"hdf5"}, code_version=str(confidence_step.CODE_VERSION))
def confidence(project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    """Optional: the expert confidence file for the paper's filtered metric, placed in wds/test/."""
    with plain_failures():
        outcome = restore_confidence(project)
    return result(outcome, outcome.receipt.facts_as(ConfidenceFacts).stored() | {"bytes": outcome.receipt.size})


def shard_asset(steps: Graph, name: str) -> dg.AssetsDefinition:
    step = steps[name]
    assert step.asset
    spec = dg.AssetSpec(
        name,
        deps=steps.parents(name),
        description=step.asset.description,
        group_name=step.asset.group,
        kinds={step.asset.kind},
        partitions_def=SHARDS,
        code_version=".".join(str(part.code_version) for part in steps.steps_of(name)),
        metadata={"dagster/column_schema": column_schema(step.asset.table)} if step.asset.table else None,
        skippable=True,
    )

    @dg.multi_asset(
        name=name,
        specs=[spec],
        # A check does not inherit the partitions: without them, the last shard's result would stand for all.
        check_specs=[
            dg.AssetCheckSpec(c.name, asset=name, description=c.description, blocking=c.blocking, partitions_def=SHARDS)
            for c in step.checks
        ],
        can_subset=True,
        pool="downloads" if step.downloads else None,
    )
    def take_step(
        context: dg.AssetExecutionContext, config: ShardConfig, project: dg.ResourceParam[Project]
    ) -> Iterator[Any]:
        shard_id, chosen = context.partition_key, {key.name for key in context.selected_asset_check_keys}
        with plain_failures(context):
            outcome = materialize(project, name, shard_id, force=config.force) if context.selected_asset_keys else None
            shard = Shard(project, shard_id)
            shard.require_ready(name)
            if not outcome and (reason := shard.why_outdated(name)):
                raise PointWorldError(f"{name} of {shard_id} is not current ({reason}). Materialize it first.")
            findings = step.findings(shard)
            blocking = [finding.check.name for finding in findings if finding.check.blocking and not finding.passed]
            if not chosen.issuperset(blocking):
                raise BlockedError(f"{shard.verdict.shard_refusal}.")
            checks = [check_result(finding) for finding in findings if finding.check.name in chosen]
            shown = shard_metadata(shard, step)
        if outcome and not blocking:
            yield result(outcome, shown, checks, spec.key)
        else:
            yield from checks

    return take_step


SHARD_ASSETS = [shard_asset(STEPS, name) for name in STEPS.assets]


@dg.asset(
    deps=["clips"],
    group_name="verified",
    kinds={"duckdb"},
    code_version=str(catalog_step.CODE_VERSION),
    metadata={"dagster/column_schema": column_schema(TABLES["clips"])},
    description="Every table, over whatever shards are done.\n\n"
    + "\n\n".join(
        f"### {table.name}\n\n{table.description}\n\n"
        + "\n".join(f"- `{c.name}`: {c.explained}" for c in table.columns)
        for table in TABLES.values()
    ),
)
def catalog(project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    with plain_failures():
        outcome = roll_up(project)
    return result(outcome, as_metadata(show_catalog(outcome.receipt)))


release_job = dg.define_asset_job("pin_release", [release], description="Pin the source's present revision.")
shards_job = dg.define_asset_job("shards", SHARD_ASSETS, description="A shard, from its package to its training tars.")
catalog_job = dg.define_asset_job("refresh_catalog", [catalog], description="Roll up whatever shards are done.")
confidence_job = dg.define_asset_job("restore_confidence", [confidence], description="Fetch the confidence file.")
