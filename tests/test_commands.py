"""Settings, `plan`, `status`, `query` and `demo`."""

import csv
import io
import os
import shutil

import pytest
import typer

from pointworld_assets import UsageError
from pointworld_assets.cli.app import app
from pointworld_assets.workspace.settings import Settings, load_settings
from tests.world import HOSTILE, HOSTILE_TASK, JITTERY, PLAIN, S0, S1, S2, SETTLED, World, split_file, tree


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    (tmp_path / "settings.toml").write_text('source = "mirror"\nmax_stride = 2\ndownloads = 2\n')
    os.environ.update(POINTWORLD_HOME=str(tmp_path), POINTWORLD_MAX_STRIDE="3", POINTWORLD_DOWNLOADS="3")
    settings = load_settings(downloads="9")
    assert (settings.source, settings.max_stride, settings.downloads) == (str(tmp_path / "mirror"), 3, 9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_settings_as_windows_saves_them(tmp_path, encoding):
    text = '# café\r\nKEEP = "Training"\r\nPOINTWORLD_DISK_BUDGET = "2 GB"\r\ntrajectories = " None "\r\n'
    (tmp_path / "settings.toml").write_bytes(text.encode(encoding))
    settings = load_settings(home=tmp_path)
    assert (settings.keep, settings.disk_budget, settings.trajectories) == ("training", 2 * 10**9, "none")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('splitt = "paper"', "Did you mean split"),
        ("keep = all", "not valid TOML"),
        ("misfit_share = 7", "MISFIT_SHARE in"),
    ],
)
def test_a_wrong_settings_file_is_named(tmp_path, text, cause):
    (tmp_path / "settings.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_settings(home=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run"], "Say which shards"),
        (["run", "99"], "Unknown shard shard-000099"),
        (["run", "0-999999"], "Unknown shard shard-000003"),
        (["run", "../x"], "is not a shard"),
        (["run", "--lab", "Nowhere"], "Alpha, Beta, Delta, Gamma"),
        (["run", "--episode", "nope"], "Unknown episode"),
        (["run", "0", "--split", "episode:2"], "from 0 to 1"),
        (["run", "0", "--split", "absent.json"], "not a file"),
        (["run", "0", "--trajectories", "absent"], "not a folder"),
        (["run", "0", "--trajectories", "ftp://bucket"], "https://"),
        (["--source", "absent", "plan"], "not a folder"),
        (["plan", "--source", "hf://models/a/b"], "hf://datasets/OWNER/NAME"),
        (["plan", "--save"], "Say which shards"),
        (["status", "--keep", "some"], "KEEP"),
        (["query", "SELECT nothing FROM clips"], "nothing"),
        (["query", "COPY clips TO 'x.csv'"], "only reads"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(built, arguments, cause):
    [line] = built.cli(*arguments, status=2).stderr.splitlines()
    assert cause in line


def test_an_rlds_folder_is_recognized(world, tmp_path):
    (tmp_path / "rlds/1.0.0").mkdir(parents=True)
    (tmp_path / "rlds/1.0.0/r2d2_faceblur-train.tfrecord-00000-of-02048").touch()
    assert "RLDS edition" in world.cli("run", "0", "--trajectories", tmp_path / "rlds", status=2).stderr


def test_plan_fetches_no_shard_and_ranks_by_test_clips(world, hub, tmp_path):
    world.set(split=split_file(tmp_path / "split.json", [*JITTERY.clip_ids, PLAIN.clip_ids[0]]))
    plan = world.json("plan", "--json", "--rank", "test-clips", "--top", "2")
    assert [(row["shard_id"], row["test_clips"], row["successes"]) for row in plan["shards"]] == [
        (S1, 3, 4),
        (S0, 1, 1),
    ]
    assert plan["fetch_bytes"] == world.part(S0).stat().st_size + world.part(S1).stat().st_size
    assert not hub.asked_for("/shard-")


@pytest.mark.parametrize(
    ("selection", "shards"),
    [
        (["2", "shard-000000"], [S0, S2]),
        (["1-2"], [S1, S2]),
        (["--lab", "beta"], [S0, S1]),
        (["--episode", JITTERY.uuid], [S1]),
        (["--all"], [S0, S1, S2]),
    ],
)
def test_selections(built, selection, shards):
    assert [row["shard_id"] for row in built.json("plan", "--json", *selection)["shards"]] == shards


def test_status_before_and_after(world, template):
    assert {shard["state"] for shard in world.json("status", "--json")["shards"]} == {"missing"}
    assert not world.home.exists()
    shutil.copytree(template.home, world.home)
    assert {shard["shard_id"]: shard["state"] for shard in world.json("status", "--json")["shards"]} == SETTLED
    assert "1 of 4 clips misfit" in world.cli("status").stdout


def test_query_keeps_text_as_text_in_every_format(built):
    sql = f"SELECT task, -1.5 AS number, 'nan'::DOUBLE AS odd FROM episodes WHERE episode_uuid = '{HOSTILE.uuid}'"
    assert built.json("query", sql, "--format", "json") == [{"task": HOSTILE_TASK, "number": -1.5, "odd": None}]
    [row] = csv.DictReader(io.StringIO(built.cli("query", sql, "--format", "csv").stdout))
    assert (row["task"], row["number"]) == ("'" + HOSTILE_TASK.replace("\x1b", r"\x1b"), "-1.5")
    assert r"\x1b[31m[red]café" in built.cli("query", sql).stdout


@pytest.mark.dagster
def test_a_home_with_an_awkward_name_works(world, tmp_path):
    world.set(home=tmp_path / "it's [a] *home* ?/lab=x")
    assert "Set HISTORY" in world.cli("run", "0", status=2).stderr
    world.cli("run", "0", "--history", tmp_path / "history")
    assert world.column("SELECT DISTINCT lab FROM clips ORDER BY 1") == ["Alpha", "Beta"]


@pytest.mark.slow
@pytest.mark.dagster
def test_the_demo_runs_as_meant_in_its_own_home_and_ignores_real_settings(tmp_path):
    world = World(tmp_path)
    world.set(source="hf://datasets/acme/real", split="paper")
    assert "synthetic" in world.cli("demo", "--no-ui").stderr
    assert os.listdir(tmp_path) == ["pointworld-demo"]
    assert sorted(world.states().values()) == ["blocked", "done", "done", "done"]
    assert set(world.column("SELECT verdict FROM alignment")) == {"fits", "jitter", "misfit", "unverified"}
    assert world.column("SELECT max(depth_error_mm) < 1 FROM views") == [True]


def test_synthetic_and_real_data_never_share_a_home(built):
    before = tree(built.home)
    built.edit_manifest(lambda manifest: manifest.pop("synthetic"))
    assert "its own home" in built.cli("plan", status=2).stderr
    assert "must not mix" in built.cli("demo", "--no-ui", status=2).stderr
    assert tree(built.home) == before
    built.activate().cli("run", "0", status=2)


def test_a_mistyped_variable_is_not_ignored(world):
    world.set(maxstride=3)
    assert "Did you mean POINTWORLD_MAX_STRIDE" in world.cli("status", status=2).stderr


def test_run_counts_all_of_wds_whatever_it_was_given(built):
    assert "In wds/: 5 train and 5 test clips" in built.cli("run", "1").stderr


def test_the_help_leads_with_every_command_and_ends_with_the_settings(world):
    commands, settings = world.cli("--help").stdout.split("Settings, which every command takes")
    assert all(f"\n  {name} " in commands for name in typer.main.get_command(app).commands)
    assert "--disk-budget" in settings and "--disk-budget" not in commands
    unattended = world.cli("ui", "--help").stdout
    for name in Settings.model_fields:
        flag = f"--{name.replace('_', '-')} VALUE"
        assert (flag in settings) != (flag in unattended), name
    assert "--backfill-cron" in unattended and "--redis-url" in world.cli("worker", "--help").stdout
