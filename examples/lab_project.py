"""A lab's own Dagster project, with a pointworld-assets home mounted in it.

    LAB_DATA=pointworld-demo dagster dev -f examples/lab_project.py

The lab has an asset `cameras`, a resource `project` and an executor of its own. None of them clashes.
"""

import os

import dagster as dg

from pointworld_assets import build_definitions


class Project(dg.ConfigurableResource):
    name: str


@dg.asset
def cameras(project: Project) -> list[str]:
    """The lab's own cameras, which have nothing to do with the dataset's."""
    return [f"{project.name}-left", f"{project.name}-right"]


@dg.asset(
    deps=[dg.AssetKey(["pw", "clips"])],
    partitions_def=dg.DynamicPartitionsDefinition(name="pw_shards"),
    required_resource_keys={"pw_project"},
)
def open_gripper(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
    """The share of a shard's frames in which the gripper is open. A blocked shard never gets here."""
    clips = context.resources.pw_project.clips(context.partition_key)
    shares = [float(clip.gripper_open.mean()) for clip in clips]
    return dg.MaterializeResult(metadata={"clips": len(shares), "open": sum(shares) / max(len(shares), 1)})


lab = dg.Definitions(
    assets=[cameras, open_gripper],
    jobs=[dg.define_asset_job("analyse", dg.AssetSelection.assets(open_gripper).upstream(depth=3))],
    resources={"project": Project(name="bench")},
    executor=dg.multiprocess_executor.configured({"max_concurrent": 2}),
)

defs = dg.Definitions.merge(lab, build_definitions(key_prefix="pw", home=os.environ.get("LAB_DATA", "pointworld-data")))
