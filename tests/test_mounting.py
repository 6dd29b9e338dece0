"""Our definitions inside a lab's own Dagster project."""

import os
import runpy

import dagster as dg
import pytest

from pointworld_assets import UsageError, build_definitions
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.workspace.home import Home
from tests.test_assets import failure, materialized, shown
from tests.test_measurements import EXAMPLES
from tests.world import S0, S1, S2, tar_keys


def lab_job():
    return runpy.run_path(str(EXAMPLES / "lab_project.py"))["defs"].resolve_job_def("analyse")


@pytest.fixture
def lab(world):
    world.home.mkdir()
    os.environ["LAB_DATA"] = str(world.home)
    world.set(home=world.root / "not-this-one")
    return runpy.run_path(str(EXAMPLES / "lab_project.py"))["defs"]


def test_the_example_merges_and_a_blocked_shard_stops_the_labs_asset(lab, world):
    dg.Definitions.validate_loadable(lab)
    instance, job = dg.DagsterInstance.ephemeral(), lab.resolve_job_def("analyse")
    assert job.executor_def.name == "multiprocess"
    lab.resolve_job_def("pw_pin_release").execute_in_process(instance=instance)
    for shard_id in (S0, S2):
        lab.resolve_job_def("pw_shards").execute_in_process(
            instance=instance, partition_key=shard_id, raise_on_error=False
        )
    assert shown(job.execute_in_process(instance=instance, partition_key=S0), "open_gripper")["clips"] == 6
    assert "open_gripper" not in materialized(
        job.execute_in_process(instance=instance, partition_key=S2, raise_on_error=False)
    )

    for shard_id, said in ((S2, "blocked by the gate"), (S1, "is not current")):  # With none of our steps in its run.
        alone = job.execute_in_process(
            instance=instance,
            partition_key=shard_id,
            asset_selection=[dg.AssetKey("open_gripper")],
            raise_on_error=False,
        )
        assert said in failure(alone)
    assert not (world.root / "not-this-one").exists()


@pytest.mark.slow
def test_our_steps_run_under_the_labs_executor(lab, world):
    world.set(home=world.home)
    world.build(S0)
    job = dg.build_reconstructable_job(__name__, "lab_job", reconstructor_working_directory=str(EXAMPLES.parent))
    with dg.instance_for_test(overrides={"telemetry": {"enabled": False}}) as instance:
        instance.add_dynamic_partitions("pw_shards", [S0])
        with dg.execute_job(job, instance, tags={"dagster/partition": S0}) as result:
            assert result.success and {"pw/alignment", "open_gripper"} <= materialized(result)
    assert not world.project().home.run_locks()


def test_two_homes_side_by_side(world):
    homes = {"a": world.root / "a", "b": world.root / "b"}
    parts = [
        build_definitions(key_prefix=["lab", name], home=home, misfit_share=0.5 * (name == "b"))
        for name, home in homes.items()
    ]
    both, instance = dg.Definitions.merge(*parts), open_instance(Home.open(world.root / "history"))
    dg.Definitions.validate_loadable(both)
    named = [*parts[0].jobs, *parts[0].sensors, *parts[0].schedules]
    pools = {asset.op.pool for asset in parts[0].assets} - {None}
    assert all(name.startswith("lab_a_") for name in [*(d.name for d in named), *parts[0].resources, *pools])
    for name in homes:
        both.resolve_job_def(f"lab_{name}_pin_release").execute_in_process(instance=instance)
        with dg.build_sensor_context(instance_ref=instance.get_ref(), definitions=both) as context:
            request = both.resolve_sensor_def(f"lab_{name}_shard_sensor").evaluate_tick(context).run_requests[-1]
            result = both.resolve_job_def(f"lab_{name}_shards").execute_in_process(
                instance=instance, partition_key=S2, tags={"dagster/run_key": request.run_key}, raise_on_error=False
            )
            assert request.partition_key == S2 and result.success == (name == "b")
            both.resolve_sensor_def(f"lab_{name}_mirror_sensor").evaluate_tick(context)
    assert tar_keys(homes["b"] / "wds") and not tar_keys(homes["a"] / "wds") and not world.home.exists()


def test_without_sensors_and_with_a_wrong_prefix(world):
    quiet = build_definitions(key_prefix="pw", sensors=False)
    assert not quiet.sensors and not quiet.schedules and not quiet.executor
    with pytest.raises(UsageError, match="key_prefix"):
        build_definitions(key_prefix="my lab")
