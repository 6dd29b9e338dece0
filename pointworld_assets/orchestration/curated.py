"""The assets downstream of the catalog: subsets, mixtures and snapshots."""

import json
import time
from typing import Any

import dagster as dg
from pydantic import Field

from pointworld_assets.clips.folders import MIXTURES, SUBSETS
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.assets import shards_job
from pointworld_assets.orchestration.automation import Tick, skip
from pointworld_assets.orchestration.liveness import PARTITION_TAG, unfinished_runs
from pointworld_assets.orchestration.metadata import markdown_table
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.text import format_bytes

PARTITIONS = {kind: dg.DynamicPartitionsDefinition(name=kind) for kind in (SUBSETS, MIXTURES)}
_RETRY_SECONDS = 3600


@dg.asset(deps=["catalog"], partitions_def=PARTITIONS[SUBSETS], group_name="training", kinds={"webdataset"})
def subsets(context: dg.AssetExecutionContext, project: dg.ResourceParam[Project]) -> dg.MaterializeResult[Any]:
    """The clips that a list or a `.sql` condition in subsets/ names, as a training folder beside it."""
    from pointworld_assets.curation.named import build_named
    from pointworld_assets.curation.subset_shard import FAILED

    with plain_failures():
        report = build_named(project, SUBSETS, context.partition_key)
        if failed := next((item for item in report["missing"] if item["reason"] == FAILED), None):
            raise PointWorldError(failed["detail"])
    if report["missing"]:
        context.log.warning(f"{len(report['missing'])} of {report['expected']} ids are missing.")
    return dg.MaterializeResult(
        metadata={
            **{name: report[name] for name in ("revision", "expected", "found")},
            "size": format_bytes(report["bytes"]),
            "missing": markdown_table(["id", "reason", "detail"], (item.values() for item in report["missing"])),
        }
    )


@dg.asset(deps=["catalog"], partitions_def=PARTITIONS[MIXTURES], group_name="training", kinds={"webdataset"})
def mixtures(context: dg.AssetExecutionContext, project: dg.ResourceParam[Project]) -> dg.MaterializeResult[Any]:
    """The weighted mixture that a YAML file in mixtures/ describes, as a training folder beside it."""
    from pointworld_assets.curation.named import build_named

    with plain_failures():
        report = build_named(project, MIXTURES, context.partition_key)
    names = ["source", "asked", "achieved", "written", "unread"]
    shares = markdown_table(names, ([source[name] for name in names] for source in report["sources"]))
    return dg.MaterializeResult(
        metadata={name: report[name] for name in ("written", "seed", "stopped")} | {"shares": shares}
    )


class SnapshotConfig(dg.Config):
    name: str = Field("", description="The snapshot's name. If empty, the present time in UTC.")
    message: str = ""
    where: str | None = Field(None, description="A condition over the clips table that narrows it.")
    with_data: bool = Field(False, description="Store the clips themselves too.")


@dg.asset(deps=["catalog"], group_name="versions", kinds={"parquet"})
def snapshots(config: SnapshotConfig, project: dg.ResourceParam[Project]) -> dg.MaterializeResult[Any]:
    """A named, immutable version of the catalog. Give its name in the launchpad."""
    from pointworld_assets.snapshots.upkeep import create_snapshot

    name = config.name or time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    with plain_failures():
        version, counts = create_snapshot(
            project, name, message=config.message, where=config.where, with_data=config.with_data
        )
    shown = version.model_dump(include={"name", "message", "parent", "revision", "where", "with_data", "clips"})
    return dg.MaterializeResult(data_version=dg.DataVersion(name), metadata=shown | counts)


JOBS = {
    SUBSETS: dg.define_asset_job(f"build_{SUBSETS}", [subsets], description="Build one subset."),
    MIXTURES: dg.define_asset_job(f"build_{MIXTURES}", [mixtures], description="Build one mixture."),
}


def folder_tick(kind: str) -> Tick:
    def tick(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        from pointworld_assets.curation.named import survey_named

        runs = unfinished_runs(context.instance)
        under_way = {run.tags.get(PARTITION_TAG) for run in runs if run.job_name == JOBS[kind].name}
        shards_busy = any(run.job_name == shards_job.name for run in runs)
        launched, requests = json.loads(context.cursor or "{}"), []
        for named in survey_named(project, kind):
            digest, goal, when = launched.get(named.name, (None, None, 0))
            overdue = not named.whole and time.time() - when > _RETRY_SECONDS
            # While shards are landing, follow edits of lists but not every change of the catalog.
            waits = shards_busy and (named.reads_catalog or named.digest == digest)
            if named.name not in under_way and not waits and (named.goal != goal or overdue):
                launched[named.name] = (named.digest, named.goal, time.time())
                requests.append(
                    dg.RunRequest(run_key=digest_value([named.name, time.time()]), partition_key=named.name)
                )
        if not requests:
            return skip(f"Nothing in {kind}/ is new or changed.")
        added = {str(request.partition_key) for request in requests} - set(
            context.instance.get_dynamic_partitions(kind)
        )
        additions = [PARTITIONS[kind].build_add_request(sorted(added))] if added else []
        return dg.SensorResult(requests, cursor=json.dumps(launched), dynamic_partitions_requests=additions)

    tick.__name__ = f"{kind}_sensor"
    tick.__doc__ = f"Builds each file in the home's {kind}/ folder, and again when it or the catalog changes."
    return tick
