"""A user's measurement, as a step like ours."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pointworld_assets import Dataset, UsageError, build_definitions, measurement
from pointworld_assets.droid.ids import clip_order
from pointworld_assets.steps import STEPS
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.tables.user_table import UserTable, require_no_clash
from tests.shown import GREEN, GREY, Shown
from tests.test_automation import Daemon, settle
from tests.world import COMMAND, EXPORTED, HOSTILE, JITTERY, PLAIN, S0, S1, S2, SETTLED, SHORT, python, tar_keys, tree

EXAMPLES = Path(__file__).parents[1] / "examples"
CODE = """\
from pathlib import Path
from pointworld_assets import measurement

Path(__file__).with_suffix(".loaded").touch()

@measurement(columns={columns}, version={version})
def {name}(clip):
    return {body}
"""


def measure(world, body='{"begins": clip.start}', version=1, name="opening", columns=None):
    path = world.root / "mine.py"
    path.write_text(CODE.format(body=body, version=version, name=name, columns=columns or {"begins": "INTEGER"}))
    world.set(measurements=path)
    return path


def run(*shards):
    return Dataset().run(shards, all=not shards)


@pytest.mark.slow
@pytest.mark.dagster
def test_the_example_is_an_asset_and_a_table_that_conditions_can_name(world):
    world.set(measurements=EXAMPLES / "travel.py")
    world.cli("run", "--all", status=1)
    rows = world.rows("SELECT * FROM travel")
    assert sorted(row["clip_id"] for row in rows) == EXPORTED
    assert all((row["travel_m"] > 0.01) == bool(row["moved_points"]) for row in rows)
    middle = sorted(row["travel_m"] for row in rows)[len(rows) // 2]
    world.cli("subset", "--where", f"travel_m >= {middle} AND lab <> 'x'", "--out", "far")
    assert sorted(tar_keys("far")) == sorted(row["clip_id"] for row in rows if row["travel_m"] >= middle) != EXPORTED
    assert "version 1 of travel.py" in world.cli("lineage", "far").stdout
    shown = Shown().mirror()
    assert shown.statuses("travel") == {S0: GREEN, S1: GREEN, S2: GREY}
    pane = shown.pane("travel", S0)
    assert [column.name for column in pane["dagster/column_schema"].columns] == ["clip_id", "travel_m", "moved_points"]
    assert pane["dagster/partition_row_count"] == 6 and "sample rows" in pane


def test_examples_are_short():
    assert all(len(path.read_text().splitlines()) < 60 for path in EXAMPLES.glob("*.py"))


def test_raising_the_version_redoes_the_table_and_the_subset_that_used_it_and_nothing_else(built):
    measure(built)
    run()
    settle(built.home / "subsets/late.sql", "begins > 0")
    settle(built.home / "subsets/alpha.sql", "lab = 'Alpha'")
    shown = Shown()
    assert shown.follow("subsets") == ["alpha", "late"] and not shown.tick("subsets_sensor")
    before, alpha = built.receipt_times(), tree(built.home / "subsets/alpha")

    measure(built, '{"begins": clip.start - 5}', version=2)
    assert built.json("status", "--json")["shards"][0]["todo"] == ["opening"]
    assert shown.tick("shard_sensor") == [S0, S1]
    assert {key.path[-1] for request in shown.last.run_requests for key in request.asset_selection} == {"opening"}
    shown.launch("shards")
    roll_up(built.project())
    assert shown.follow("subsets") == ["late"]
    assert built.redone_since(before) == {(S0, "opening"), (S1, "opening")}
    assert tree(built.home / "subsets/alpha") == alpha
    late = built.home / "subsets/late"
    assert sorted(tar_keys(late)) == [c for c in EXPORTED if clip_order(c)[1] > 5]
    assert "version 2 of mine.py" in built.cli("lineage", late).stdout

    measure(built, version=3)
    run()  # With no daemon.
    assert sorted(tar_keys(late)) == [c for c in EXPORTED if clip_order(c)[1] > 0]
    assert tree(built.home / "subsets/alpha") == alpha


@pytest.mark.parametrize("keep", ["training", "tables"])
def test_it_runs_before_the_clips_are_dropped_and_plan_prices_a_new_one(world, hub, keep):
    body = '{"begins": int(clip.joint_velocities.size + sum(c.scene_flows.size for c in clip.cameras.values()))}'
    world.set(keep=keep)
    measure(world, body)
    run(0)
    first = world.rows("SELECT * FROM opening")
    assert len(first) == 6 and len(hub.asked_for(S0)) == 1 and not world.flows(PLAIN).exists()

    measure(world, body, version=2)
    plan = world.json("plan", "0", "--json")
    needs_download = keep == "tables"
    assert bool(plan["fetch_bytes"]) == any("opening needs clips" in note for note in plan["notes"]) == needs_download
    assert run(0) == {S0: "done"}
    assert world.rows("SELECT * FROM opening") == first
    assert len(hub.asked_for(S0)) == 1 + needs_download and not world.flows(PLAIN).exists()


@pytest.mark.parametrize("still_set", [True, False])
def test_a_blocked_shard_loses_its_rows(built, still_set):
    measure(built)
    run()
    built.set(**{} if still_set else {"measurements": "none"})
    built.spoil_trajectory(PLAIN)
    assert run(0) == {S0: "blocked"}
    assert sorted(built.column("SELECT clip_id FROM opening")) == sorted(JITTERY.clip_ids + SHORT.clip_ids)
    assert not (built.home / f"tables/opening/{S0}.parquet").exists()


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ("1 / 0", "line 8): ZeroDivisionError"),
        ("__import__('sys').exit(0)", "line 8): SystemExit"),
        ("None", "line 6): it returned None, not a dict"),
        ("{'other': 1}", "the keys ['other'], not ['begins']"),
        ("{'begins': 1.5}", "1.5 for begins, which is no INTEGER"),
        ("{'begins': True}", "True for begins"),
        ("{'begins': clip.gripper_positions}", "for begins"),
        ("{'begins': 2**40}", "too large"),
    ],
)
def test_a_fault_fails_that_partition_alone_and_names_its_place(world, wrong, said):
    path = measure(world, f"({wrong}) if clip.id == {PLAIN.clip_ids[1]!r} else {{'begins': 0}}")
    assert run(0, 1) == {S0: "failed", S1: "done"}
    detail = world.json("status", "--json")["shards"][0]["detail"]
    assert f"opening failed on {PLAIN.clip_ids[1]} ({path}" in detail and said in detail
    assert world.exported() == EXPORTED


@pytest.mark.slow
@pytest.mark.dagster
def test_under_dagster_too_the_export_does_not_wait_for_it(world):
    measure(world, "1 / 0")
    assert "ZeroDivisionError" in world.cli("run", "0", status=1).stderr
    assert world.exported() == sorted(PLAIN.clip_ids + HOSTILE.clip_ids)
    daemon = Daemon()
    assert S0 not in daemon.tick("shard_sensor")
    world.set(tar_size="2MB")
    assert S0 in daemon.tick("shard_sensor")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"name": "clips"}, "needs another name"),
        ({"name": "context"}, "needs another name"),
        ({"columns": {"lab": "VARCHAR"}}, "cannot have the column lab"),
        ({"columns": {"final_loss": "DOUBLE"}}, "cannot have the column final_loss"),
        ({"columns": {"a": "DOUBLE); DROP"}}, "cannot be of type"),
        ({"body": "("}, "SyntaxError"),
    ],
)
def test_a_wrong_declaration_is_refused_before_any_work(world, changes, said):
    measure(world, **changes)
    assert said in world.cli("run", "0", status=2).stderr
    assert not (world.home / "droid").exists()


def test_no_name_of_a_definition_can_be_taken(world):
    definitions = build_definitions()
    names = {spec.key.path[-1] for spec in definitions.resolve_all_asset_specs()} | {
        job.name for job in definitions.jobs
    }
    for name in names | STEPS.keys():
        with pytest.raises(UsageError, match="another name"):
            require_no_clash(UserTable(name=name, kind="file", columns={}, version="", origin=""), [])
    with pytest.raises(UsageError, match="must name its columns"):
        measurement(len)


@pytest.mark.slow
def test_commands_that_only_read_load_no_code(built):
    loaded = measure(built).with_suffix(".loaded")
    run()
    loaded.unlink()
    for arguments in (["status"], ["query", "FROM opening"], ["subset", "--where", "begins = 0", "--out", "out"]):
        subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    assert not loaded.exists()


def test_clips_with_no_value_are_counted_and_a_search_measures_what_it_fetches(world):
    measure(world)
    run(0)
    file = os.environ["POINTWORLD_MEASUREMENTS"]
    world.set(measurements="none")
    assert run(1) == {S1: "done"}
    report = world.json("subset", "--where", "begins = 0", "--out", "out", "--json")
    assert report["no_value"] == {"opening": len(JITTERY.clip_ids + SHORT.clip_ids)}
    world.set(measurements=file)
    report = world.json("subset", "--find", "lab = 'Alpha'", "--where", "begins = 0", "--out", "found", "--json")
    assert sorted(tar_keys("found")) == [PLAIN.clip_ids[0], JITTERY.clip_ids[0]] and not report["no_value"]


def test_a_module_a_list_in_the_settings_file_and_dropping(built, monkeypatch):
    monkeypatch.syspath_prepend(measure(built).parent)
    del os.environ["POINTWORLD_MEASUREMENTS"]
    shutil.copy(EXAMPLES / "travel.py", built.home / "a,b.py")
    (built.home / "settings.toml").write_text('measurements = ["mine", "a,b.py"]')
    run()
    assert {t["name"]: t["rows"] for t in built.json("table", "list", "--json")} == dict.fromkeys(
        ["opening", "travel"], len(EXPORTED)
    )
    assert "out of MEASUREMENTS" in built.cli("table", "drop", "travel", status=2).stderr
    built.cli("table", "drop", "travel", "--measurements", "mine")
    assert not list(built.home.rglob("travel*")) and built.states() == SETTLED
    built.cli("verify")


def test_snapshots_keep_it_and_diff_sees_it(built):
    measure(built)
    run()
    built.cli("snapshot", "create", "one")
    measure(built, f'{{"begins": clip.start + (clip.id == {PLAIN.clip_ids[0]!r})}}', version=2)
    run(0)
    assert "earlier version" in built.cli("snapshot", "create", "two", status=1).stderr
    run(1)
    built.cli("snapshot", "create", "two")
    assert built.cli("snapshot", "diff", "one", "two").stdout.splitlines()[:-1] == [
        f"~ {PLAIN.clip_ids[0]}: opening.begins"
    ]
    built.cli("snapshot", "create", "few", "--where", "begins = 1")
    assert Dataset(at="few").table("opening").values.tolist() == [[PLAIN.clip_ids[0], 1]]
    assert 1 not in set(Dataset(at="one").table("opening").begins)


@pytest.mark.slow
def test_a_file_imports_what_lies_beside_it_as_python_does(built):
    settle(built.root / "parts/limits.py", "LEAST = 0")
    path = measure(built, "{'begins': limits.LEAST}")
    path.write_text(f"from parts import limits\n{path.read_text()}")
    program = """
import sys
from pointworld_assets import Dataset
sys.path.insert(0, sys.argv[1])
from parts import limits
limits.LEAST = 5
Dataset().run("0")
"""
    assert python(program, built.root).returncode == 0
    assert built.column("SELECT DISTINCT begins FROM opening") == [5]
    measure(built, "{'begins': __import__('parts.limits').limits.LEAST}", version=2)
    subprocess.run([*COMMAND, "subset", "--find", "lab = 'Alpha'", "--where", "begins = 0", "--out", "out"], check=True)


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("old", "new", "warns"),
    [
        ("clip.start", "clip.end", True),
        ("@measurement", "LEAST = 1\n@measurement", True),
        ("@measurement", "\n\n# A comment.\n@measurement", False),
    ],
)
def test_an_edit_without_a_new_version_is_warned_of(built, old, new, warns):
    path = measure(built)
    run(0)
    path.write_text(path.read_text().replace(old, new))
    said = [
        built.cli("status").stdout,
        built.cli("run", "0").stderr,
        Shown().mirror().pane("catalog")["left out or warned about"],
    ]
    assert ["6 clips have opening from before its code was edited" in text for text in said] == [warns] * 3
    measure(built, version=5)
    assert "was edited" not in built.cli("run", "0").stderr


def test_the_advice_for_outdated_rows_of_a_measurement_that_has_left_works(built):
    measure(built), run()
    measure(built, version=2), built.cli("plan"), built.set(measurements="none")
    assert "table drop opening" in built.cli("snapshot", "create", "one", status=1).stderr
    assert "back in MEASUREMENTS" in built.cli("query", "FROM opening").stderr
    built.cli("table", "drop", "opening"), built.cli("snapshot", "create", "one")


@pytest.mark.one_quick_case
@pytest.mark.parametrize("name", ["record", "learned", "outputs", "order"])
def test_it_may_print_and_have_any_free_name(world, name):
    path = measure(world, 'print("measuring") or {"begins": clip.start}', name=name)
    path.write_text(f"print('loading')\n{path.read_text()}")
    assert world.json("plan", "0", "--json")["shards"]
    assert (
        world.json("subset", "--find", "lab = 'Alpha'", "--where", "begins = 0", "--out", "out", "--json")["found"] == 2
    )


def test_whatever_reads_outdated_values_says_so_before_any_run(built):
    measure(built), run()
    reading = (["query", "FROM opening"], ["subset", "--where", "begins = 0", "--out", "out"])
    measure(built, '{"begins": 1}')
    for command in (*reading, ["snapshot", "create", "edited", "--from", "out"]):
        assert "from before its code was edited" in built.cli(*command).stderr
    measure(built, '{"begins": 1}', version=2)
    assert "opening is not of version 2" in built.cli(*reading[0]).stderr
    assert "opening is not of version 2" in built.cli(*reading[1], status=1).stderr
    assert "earlier version" in built.cli("snapshot", "create", "early", status=1).stderr
    run(), built.cli("snapshot", "create", "late", "--from", "out")
    shown = built.cli("snapshot", "show", "late").stdout
    assert "table opening: version 1" in shown and "table opening, as stored since: version 2" in shown
    assert (
        "# Snapshot edited"
        in built.cli("snapshot", "show", json.loads(Path("out/report.json").read_text())["id"]).stdout
    )


POOLED = """\
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pointworld_assets import measurement

print("loading")

def double(number):
    return 2 * number

@measurement(columns={"twice": "INTEGER"})
def pooled(clip):
    with ProcessPoolExecutor(1, multiprocessing.get_context("METHOD")) as pool:
        return {"twice": pool.submit(double, clip.end).result()}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("method", "file"), [("spawn", "json.py"), ("forkserver", "my measure.v2.py")])
@pytest.mark.parametrize("command", [["run", "0"], ["subset", "--find", "lab = 'Beta'", "--out", "out", "--json"]])
def test_a_measurement_may_use_a_pool_of_fresh_processes(world, method, file, command):
    (path := world.root / "code" / file).parent.mkdir()
    path.write_text(POOLED.replace("METHOD", method))
    world.set(measurements=path)
    result = subprocess.run([*COMMAND, *command], capture_output=True, text=True)
    assert result.returncode == 0 and "loading" not in result.stdout, result.stderr
    rows = world.rows(f"SELECT twice, end_frame FROM pooled JOIN clips USING (clip_id) WHERE shard_id = '{S0}'")
    assert [row["twice"] for row in rows] == [2 * row["end_frame"] for row in rows] and len(rows) == 6
