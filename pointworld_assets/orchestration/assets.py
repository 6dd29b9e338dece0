"""The assets from `release` to `catalog`. The work is in the pipeline layer."""

import warnings
from collections.abc import Iterator
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.catalog.schemas import TABLES
from pointworld_assets.orchestration import metadata
from pointworld_assets.orchestration.checks import CHECKS, GATE, check_results
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.pipeline import pinning, rollup
from pointworld_assets.pipeline.graph import EXPORT, STEPS
from pointworld_assets.pipeline.materialize import current_receipt, materialize
from pointworld_assets.pipeline.project import Outcome, Project
from pointworld_assets.workspace.errors import BlockedError

# Partitioned checks are a preview API, which is why Dagster is pinned exactly.
warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)

SHARDS = dg.DynamicPartitionsDefinition(name="shards")
Result = dg.MaterializeResult[Any]


class ShardConfig(dg.Config):
    force: bool = Field(False, description="Redo the work even if its receipt is current, and trust no cache.")


def result(
    outcome: Outcome,
    shown: metadata.Metadata,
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


@dg.asset(group_name="source", kinds={"huggingface"}, code_version=str(pinning.CODE_VERSION))
def release(context: dg.AssetExecutionContext, project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    """Pins a revision, fetches the manifest and the camera package, and adds a partition per shard."""
    with plain_failures():
        outcome = pinning.pin_release(project)
    context.instance.add_dynamic_partitions(str(SHARDS.name), new_partitions(context.instance, project))
    return result(outcome, metadata.for_release(project))


@dg.asset(deps=[release], group_name="training", kinds={"hdf5"}, code_version=str(pinning.CODE_VERSION))
def confidence(project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    """Optional: the expert confidence file for the paper's filtered metric, placed in wds/test/."""
    with plain_failures():
        outcome = pinning.restore_confidence(project)
    return result(outcome, outcome.receipt.facts | {"bytes": outcome.receipt.size})


def _shard_asset(name: str, deps: list[str], group: str, kind: str, description: str) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        name,
        deps=deps,
        description=description,
        group_name=group,
        kinds={kind},
        partitions_def=SHARDS,
        code_version=".".join(str(step.code_version) for step in STEPS.values() if step.asset == name),
        metadata={"dagster/column_schema": metadata.column_schema(name)} if name in TABLES else None,
        skippable=True,
    )

    @dg.multi_asset(
        name=name,
        specs=[spec],
        # A check does not inherit the partitions: without them, the last shard's result would stand for all.
        check_specs=[
            dg.AssetCheckSpec(check, asset=name, description=text, blocking=check == GATE, partitions_def=SHARDS)
            for check, text in CHECKS.get(name, {}).items()
        ],
        can_subset=True,
        pool="downloads" if name == "shard" else None,
    )
    def shard_asset(
        context: dg.AssetExecutionContext, config: ShardConfig, project: dg.ResourceParam[Project]
    ) -> Iterator[Any]:
        shard_id, chosen = context.partition_key, {key.name for key in context.selected_asset_check_keys}
        with plain_failures(context):
            if context.selected_asset_keys:
                outcome = materialize(project, name, shard_id, force=config.force)
            else:
                outcome = Outcome(current_receipt(project, name, shard_id), reused=True)
            facts = outcome.receipt.facts
            checks = [check for check in check_results(project, name, facts) if check.check_name in chosen]
            if facts.get("blocked") and GATE not in chosen:
                raise BlockedError(f"{shard_id} is blocked by the gate: {facts['blocked']}.")
            shown = metadata.for_shard_asset(project, name, shard_id, outcome.receipt)
        if context.selected_asset_keys and not facts.get("blocked"):
            yield result(outcome, shown, checks, spec.key)
        else:
            yield from checks

    return shard_asset


SHARD_ASSETS = [
    _shard_asset("manifest", ["release"], "source", "json", "The shard's episodes, sizes and checksums."),
    _shard_asset("cameras", ["manifest"], "source", "parquet", "The calibration of the shard's episodes."),
    _shard_asset("shard", ["manifest"], "source", "hdf5", "The shard's flows files, restored and checksummed."),
    _shard_asset(
        "alignment",
        ["shard"],
        "verified",
        "parquet",
        "The trajectory row of each clip frame. A shard that fails `stride_fits` yields nothing downstream.",
    ),
    _shard_asset(
        "clips", ["alignment", "shard", "cameras"], "verified", "parquet", "The tables `episodes`, `clips` and `views`."
    ),
    _shard_asset(EXPORT, ["clips"], "training", "webdataset", "The usable clips as indexed WebDataset tars in wds/."),
]


@dg.asset(
    deps=["clips"],
    group_name="verified",
    kinds={"duckdb"},
    code_version=str(rollup.CODE_VERSION),
    metadata={"dagster/column_schema": metadata.column_schema("clips")},
    description="Every table, over whatever shards are done.\n\n"
    + "\n\n".join(
        f"### {table.name}\n\n{table.description}\n\n"
        + "\n".join(f"- `{c.name}`: {c.explained}" for c in table.columns)
        for table in TABLES.values()
    ),
)
def catalog(project: dg.ResourceParam[Project]) -> dg.MaterializeResult:  # type: ignore[type-arg]
    with plain_failures():
        outcome = rollup.roll_up(project)
    return result(outcome, metadata.for_catalog(project, outcome.receipt))


release_job = dg.define_asset_job("pin_release", [release], description="Pin the source's present revision.")
shards_job = dg.define_asset_job("shards", SHARD_ASSETS, description="A shard, from its package to its training tars.")
catalog_job = dg.define_asset_job("refresh_catalog", [catalog], description="Roll up whatever shards are done.")
confidence_job = dg.define_asset_job("restore_confidence", [confidence], description="Fetch the confidence file.")
