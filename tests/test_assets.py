"""The asset graph, and the gate by every route through Dagster."""

import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import dagster as dg
import pytest

from pointworld_assets import build_definitions
from pointworld_assets.orchestration.instance import open_instance
from pointworld_assets.steps import export
from pointworld_assets.workspace.home import Home
from tests.world import COMMAND, EMPTY, EXPORTED, HOSTILE, PLAIN, S0, S1, S2, SETTLED, SHIFTED, UNRECORDED

pytestmark = pytest.mark.dagster


class Dagster:
    def __init__(self):
        self.definitions = build_definitions()
        self.instance = open_instance(Home.open())
        self.run("release")

    def run(self, *assets, shard=None, checks=True):
        selection = dg.AssetSelection.assets(*assets)
        job = dg.define_asset_job("chosen", selection if checks else selection.without_checks())
        definitions = dg.Definitions(self.definitions.assets, jobs=[job], resources=self.definitions.resources)
        return definitions.resolve_job_def("chosen").execute_in_process(
            instance=self.instance, partition_key=shard, raise_on_error=False
        )


def materialized(result):
    return {event.asset_key.to_user_string() for event in result.get_asset_materialization_events()}


def checks(result):
    return {evaluation.check_name: evaluation for evaluation in result.get_asset_check_evaluations()}


def shown(result, asset):
    return {name: value.value for name, value in result.asset_materializations_for_node(asset)[0].metadata.items()}


def failure(result):
    return result.get_step_failure_events()[0].step_failure_data.error.message


WHOLE = ("manifest", "cameras", "shard", "alignment", "clips", "training_shards")


def test_the_graph_is_as_documented():
    definitions = build_definitions()
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    graph = {
        spec.key.to_user_string(): (
            sorted(dep.asset_key.to_user_string() for dep in spec.deps),
            bool(spec.partitions_def),
        )
        for spec in specs
    }
    assert graph == {
        "release": ([], False),
        "manifest": (["release"], True),
        "cameras": (["manifest"], True),
        "shard": (["manifest"], True),
        "alignment": (["shard"], True),
        "clips": (["alignment", "cameras", "shard"], True),
        "training_shards": (["clips"], True),
        "catalog": (["clips"], False),
        "confidence": (["release"], False),
        "annotations": (["release"], False),
        "subsets": (["alignment", "catalog", "clips", "shard", "training_shards"], True),
        "mixtures": (["catalog", "clips", "subsets", "training_shards"], True),
        "snapshots": (["catalog"], False),
    }
    assert all(spec.description and spec.kinds and spec.group_name != "default" for spec in specs)


def test_run_finishes_good_shards_blocks_the_bad_one_and_a_second_run_redoes_nothing(world):
    assert f"{S2}: blocked" in world.cli("run", "--all", status=1).stderr
    assert (world.states(), world.exported()) == (SETTLED, EXPORTED)
    instance = open_instance(Home.open())
    assert instance.get_materialized_partitions(dg.AssetKey("clips")) == {S0, S1}
    assert instance.get_latest_materialization_event(dg.AssetKey("catalog"))
    runs, before = len(instance.get_runs()), world.receipt_times()
    world.cli("run", "--all", status=1)
    assert (len(instance.get_runs()), world.receipt_times()) == (runs, before)


def test_a_failing_shard_does_not_stop_the_others(world):
    world.part(S0).unlink()
    assert "part-0000 is missing" in world.cli("run", "0-1", status=1).stderr
    assert world.states() == {S0: "failed", S1: "done", S2: "missing"}
    assert set(world.column("SELECT shard_id FROM clips")) == {S1}


def test_the_gate_holds_by_every_route(world):
    dagster = Dagster()
    same_run = dagster.run(*WHOLE, shard=S2)
    assert materialized(same_run) == {"manifest", "cameras", "shard"}
    gate = checks(same_run)["stride_fits"]
    assert (gate.passed, gate.partition) == (False, S2)
    assert (gate.metadata["fits"].value, gate.metadata["misfit"].value) == (3, 1)
    assert gate.metadata["strides measured"].value == "2 in 2 episodes"
    assert "equals row 14" in gate.metadata["worst clips"].value

    for assets in (["clips"], ["training_shards"]):  # As from the UI, or a backfill that splits runs.
        downstream_only = dagster.run(*assets, shard=S2)
        assert not materialized(downstream_only)
        assert "blocked by the gate" in failure(downstream_only)
    unchecked = dagster.run(*WHOLE, shard=S2, checks=False)
    assert not materialized(unchecked) & {"alignment", "clips", "training_shards"}

    assert dagster.run("catalog").success
    assert world.rows("SELECT * FROM clips") == world.exported() == []
    assert world.column("SELECT clip_id FROM alignment WHERE verdict = 'misfit'") == [SHIFTED.clip_ids[1]]


def test_a_verdict_that_is_missing_or_out_of_date_lets_nothing_through(built):
    dagster = Dagster()
    built.spoil_trajectory(PLAIN)
    (built.home / "receipts" / S1 / "alignment.json").unlink()
    for shard in (S0, S1):
        result = dagster.run("clips", "training_shards", shard=shard)
        assert not materialized(result)
        assert "needs a current alignment" in failure(result)


@pytest.mark.parametrize("receipts_lost", [False, True])
def test_a_shard_blocked_later_loses_its_rows_and_tars_at_once(built, receipts_lost):
    if receipts_lost:
        for step in ("clips", "training_shards"):
            (built.home / "receipts" / S0 / f"{step}.json").unlink()
    built.spoil_trajectory(PLAIN)
    assert not Dagster().run("alignment", shard=S0).success
    for table in ("episodes", "clips", "views"):
        assert set(built.column(f"SELECT shard_id FROM {table}")) == {S1}
    assert not set(built.exported()) & {*PLAIN.clip_ids, *HOSTILE.clip_ids}
    assert not (built.home / "wds/metadata_rank0.json").exists()


def test_a_newly_tolerated_misfit_leaves_the_tars_before_any_export_runs(built):
    built.set(misfit_share=0.5)
    built.spoil_trajectory(PLAIN)
    assert Dagster().run("alignment", shard=S0).success
    assert PLAIN.clip_ids[0] not in built.exported()


def test_a_partition_key_is_not_trusted_as_a_path(world):
    dagster = Dagster()
    dagster.instance.add_dynamic_partitions("shards", ["../x"])
    assert "has no shard '../x'" in failure(dagster.run("shard", shard="../x"))
    assert not (world.home / "x").exists()


def test_materializations_show_what_a_person_wants_and_keep_text_inert(built):
    dagster = Dagster()
    result = dagster.run(*WHOLE, shard=S0)
    assert all(check.passed for check in checks(result).values())
    assert built.project().manifest.entry(S0).parts[0].sha256 in shown(result, "shard")["checksums"]
    assert shown(result, "shard")["MB per second"] > 0
    clips = shown(result, "clips")
    assert clips["dagster/partition_row_count"] == 6
    assert clips["contact sheet"].startswith("![picture](data:image/png;base64,")
    assert "Unit: m." in {c.name: c.description for c in clips["dagster/column_schema"].columns}["gripper_path_m"]
    assert "bold" in clips["sample rows"]
    assert not any(live in clips["sample rows"] for live in ("<b>", "![x]", "://", "\x1b", "cmd|"))
    catalog = shown(dagster.run("catalog"), "catalog")
    assert catalog["coverage"].startswith("![picture]")
    assert "000002" in catalog["blocked shards"]


def test_without_trajectories_everything_is_exported_with_a_warning(world):
    world.set(trajectories="none")
    warning = checks(Dagster().run(*WHOLE, shard=S2))["trajectories_found"]
    assert (warning.passed, warning.severity) == (False, dg.AssetCheckSeverity.WARN)
    assert set(world.column("SELECT verdict FROM clips")) == {"unverified"}
    assert len(world.exported()) == 4


@pytest.mark.slow
def test_a_new_step_is_one_file_and_one_line_as_the_docs_say(built, tmp_path):
    checkout = Path(__file__).parents[1]
    module, line = re.findall(r"```\w+\n(.*?)```", (checkout / "docs/developing.md").read_text(), re.DOTALL)
    steps = shutil.copytree(checkout / "pointworld_assets", tmp_path / "pointworld_assets") / "steps"
    (steps / "barren.py").write_text(module)
    last = '        "export.ExportStep",\n'
    (steps / "__init__.py").write_text((steps / "__init__.py").read_text().replace(last, last + line))
    subprocess.run([*COMMAND, "run", "1"], check=True)
    assert built.project().home.receipt(S1, "barren").facts == {"episodes": [UNRECORDED.uuid, EMPTY.uuid]}
    assert open_instance(Home.open()).get_materialized_partitions(dg.AssetKey("barren")) == {S1}


def test_a_run_that_leaves_out_the_export_writes_only_the_flows_files(world):
    dagster = Dagster()
    with dagster.instance:
        dagster.instance.add_dynamic_partitions("shards", [S0, S1])
        assert dagster.run("manifest", "shard", shard=S0).success and not list(world.home.rglob("*.tar"))
        with mock.patch.object(export, "stage_tars", side_effect=AssertionError("the staged tars were not used")):
            assert dagster.run(*WHOLE, shard=S1).success
    assert world.flows(PLAIN).exists() and len(world.exported()) == 4
