"""Dagster shows what is on disk, and says what it does."""

import os
import shutil
from pathlib import Path

import dagster as dg
import pytest

from pointworld_assets.engine.selection import wanted_shards
from pointworld_assets.orchestration.event_log import EventLog
from tests.shown import GREEN, GREY, RED, Shown, measure, problems
from tests.test_assets import WHOLE, Dagster, checks, failure
from tests.test_automation import Daemon, settle
from tests.world import HOSTILE, JITTERY, PLAIN, S0, S1, S2, SHIFTED, tar_keys


def test_work_done_under_another_history_shows_with_its_metadata_checks_and_links(built):
    shown = Shown().mirror()
    assert shown.statuses("training_shards") == {S0: GREEN, S1: GREEN, S2: GREY}
    assert shown.statuses("alignment") == {S0: GREEN, S1: GREEN, S2: RED}
    pane = shown.pane("clips", S0)
    assert (pane["usable"], pane["used by training_shards"]) == (
        6,
        f"/assets/training_shards?view=partitions&partition={S0}",
    )
    why = shown.note("alignment", S2, "blocked")
    assert "1 of 4 clips misfit" in why and "MISFIT_SHARE=0.25" in why
    assert shown.check("alignment", "stride_fits") == {S0: "SUCCEEDED", S1: "SUCCEEDED", S2: "FAILED"}
    assert shown.pane("release")["shards"] == 3 and shown.pane("catalog")[f"blocked: {S2}"] in why
    assert not (shown.made("alignment", S2) or shown.events("clips", S2) or shown.instance.get_runs())
    assert not shown.alerts() and all("(Found on 20" in one for one in shown.last_result("alignment", "stride_fits"))


def test_what_leaves_the_disk_is_withdrawn_and_shows_again_when_it_is_back(built):
    shown, good = Shown().mirror(), built.trajectory(PLAIN).read_bytes()
    built.trajectory(PLAIN).write_bytes(built.trajectory(JITTERY).read_bytes())
    assert not Dagster().run(*WHOLE, shard=S0).success
    built.edit_manifest(lambda manifest: manifest["shards"].pop(1)), built.cli("plan")
    shown.mirror()
    for asset in ("clips", "training_shards"):
        assert shown.statuses(asset) == {S0: RED, S1: RED, S2: GREY}
        assert "blocked by the gate" in shown.note(asset, S0, "blocked")
        assert "no longer in the release's manifest" in shown.note(asset, S1, "lost")
        assert len(shown.made(asset)) == 2  # A lab's assets downstream would fire on another.
    assert "EXECUTION_FAILED" not in shown.check("clips", "clips_meet_contract").values()
    built.trajectory(PLAIN).write_bytes(good)
    built.build()
    assert shown.mirror().statuses("training_shards")[S0] == GREEN
    assert shown.check("alignment", "stride_fits")[S0] == "SUCCEEDED" and "state" not in shown.pane("clips", S0)
    next(built.home.glob("wds/test/*.tar")).unlink()
    assert "is missing" in shown.mirror().note("training_shards", S0, "lost") and not shown.made_up()


def test_a_partition_names_the_revision_that_its_data_came_from(world, hub):
    first = world.build(S0).project().release.revision
    hub.commit = "b" * 40
    world.set(tar_size="5MB"), world.build(S0, S1)
    world.cli("subset", "--where", f"shard_id = '{S0}'", "--out", world.home / "subsets/old")
    shown = Shown().mirror()
    assert (
        {shown.pane(asset, S0)["revision"] for asset in WHOLE} == {first} == {shown.pane("subsets", "old")["revision"]}
    )
    assert {shown.pane(asset, S1)["revision"] for asset in WHOLE} == {hub.commit}


def test_what_commands_made_shows_until_it_is_deleted(built, tmp_path):
    Path("mix.yaml").write_text("sources: [{where: 'true'}]")
    built.cli("subset", "--where", "true", "--out", "a,b"), built.cli("mix", "mix.yaml", "-o", "mixed")
    built.cli("snapshot", "create", "one"), built.cli("snapshot", "create", "two")
    shown, key = Shown().mirror(), f"{tmp_path}/a%2Cb"
    assert (shown.statuses("subsets"), shown.statuses("mixtures")) == ({key: GREEN}, {f"{tmp_path}/mixed": GREEN})
    assert shown.pane("snapshots")["snapshots"] == "one, two"
    shutil.rmtree("a,b"), built.cli("snapshot", "delete", "one")
    assert shown.mirror().statuses("subsets") == {key: GREY}
    assert "does not exist" in shown.note("subsets", key, "missing")
    assert shown.pane("snapshots")["snapshots"] == "two"
    built.cli("snapshot", "delete", "two")
    assert not shown.mirror().events("snapshots") and not shown.made_up()
    for receipt in built.home.glob("receipts/catalog/catalog.json"):
        receipt.write_text("{")
    assert len(shown.mirror().made("catalog")) == len(shown.made_up()) == 1


@pytest.mark.slow
def test_every_file_in_subsets_is_built_or_named_with_the_cause(built):
    folder = built.home / "subsets"
    settle(folder / "pick & place.csv", f"clip_id\n{PLAIN.clip_ids[0]}\n{PLAIN.uuid}-1:12\n")
    settle(folder / "cups, bowls.txt", HOSTILE.uuid)
    settle(folder / "whole.sql", "-- the first of each\nSELECT lab, clip_id FROM clips WHERE start_frame = 5;\n")
    settle(folder / "nothing.txt", SHIFTED.uuid)
    (folder / "link.txt").symlink_to("nowhere")
    for name in ("sheet.xlsx", "twice.txt", "twice.csv", "notes", os.fsdecode(b"caf\xe9.txt")):
        settle(folder / name, PLAIN.uuid)
    shown = Shown()
    assert shown.follow("subsets") == ["cups%2C bowls", "nothing", "pick & place", "whole"]
    assert tar_keys(folder / "cups, bowls") == HOSTILE.clip_ids
    assert sorted(tar_keys(folder / "whole")) == sorted(spec.clip_ids[1] for spec in (PLAIN, HOSTILE, JITTERY))
    assert shown.follow("subsets") == []
    for said in (
        "sheet.xlsx is not built: it is a spreadsheet",
        "also named twice",
        "notes is not",
        "link.txt is not built: it is a link to nothing",
        "its name is not UTF-8",
        "nothing.txt is not whole",
    ):
        assert said in shown.last.skip_message
    assert "sheet.xlsx" in built.cli("status").stderr
    statuses = {"cups%2C bowls": GREEN, "nothing": RED, "pick & place": GREEN, "whole": GREEN}
    assert shown.mirror().statuses("subsets") == statuses
    assert [shown.check("subsets", "subset_is_complete")[key] for key in ("pick & place", "whole")] == [
        "FAILED",
        "SUCCEEDED",
    ]

    (folder / "whole.sql").unlink()
    settle(folder / "cups, bowls.txt", PLAIN.uuid)
    assert shown.tick("subsets_sensor") == ["cups%2C bowls"]  # Its run is cancelled.
    assert shown.mirror().statuses("subsets") == {"cups%2C bowls": GREY, "nothing": RED, "pick & place": GREEN}
    assert "old clips" in shown.note("subsets", "cups%2C bowls", "stale")


def test_a_new_definition_waits_only_for_what_it_needs_and_says_so(world):
    world.build(S0)
    shown = Shown()
    shown.queue(S1)
    settle(world.home / "subsets/here.sql", "NOT success")
    settle(world.home / "subsets/later.sql", f"shard_id = '{S1}'")
    settle(world.home / "mixtures/all.yaml", "sources: [{where: 'true'}]")
    assert (shown.follow("subsets"), shown.follow("mixtures"), shown.follow("subsets")) == (["here"], ["all"], [])
    assert f"later.sql waits for {S1}: No usable clip" in shown.last.skip_message


def test_a_blocked_run_leads_with_the_reason_and_every_result_names_its_shard(world):
    result = Dagster().run(*WHOLE, shard=S2)
    assert f"{S2} is blocked by the gate: 1 of 4 clips misfit" in failure(result)
    assert "MISFIT_SHARE=0.25 lets the other clips through" in failure(result)
    assert [check.description[:12] for check in checks(result).values()] == [S2] * 3


def test_execute_all_judges_from_what_is_stored(built):
    dagster = Dagster()
    job = dagster.definitions.resolve_implicit_global_asset_job_def()
    keys = {key for asset in dagster.definitions.assets for key in asset.check_keys}
    result = job.get_subset(asset_selection=set(), asset_check_selection=keys).execute_in_process(
        instance=dagster.instance
    )
    found = checks(result)
    assert f"Over the 3 shards that have a stored result: 1 did not pass ({S2})" in found["stride_fits"].description
    assert found["clips_meet_contract"].passed and found["subset_is_complete"].passed


def test_shards_become_wanted_from_the_ui(world, hub):
    dagster = Dagster()
    dagster.run("manifest", shard=S1)
    hub.fail(f"{S0}/package", 404)
    assert not dagster.run(*WHOLE, shard=S0).success
    assert wanted_shards(world.project()) == {S0}
    job = dagster.definitions.resolve_job_def("want_shards")
    for config, wanted in (
        ({"all": True, "dry_run": True}, {S0}),
        ({"labs": ["Delta"], "shards": "1"}, {S0, S1, S2}),
        ({"top": 2, "forget": True}, {S2}),
        ({"shards": 0}, {S0, S2}),
        ({"shards": [0, 1], "labs": "Delta", "forget": True}, set()),
    ):
        job.execute_in_process({"ops": {"choose": {"config": config}}})
        assert wanted_shards(world.project()) == wanted


def test_a_nights_runs_share_a_tag(world):
    world.cli("plan")
    daemon = Daemon()
    assert len(daemon.tick("nightly_backfill")) == 3
    assert len({request.tags["pointworld/night"] for request in daemon.last.run_requests}) == 1


@pytest.mark.slow
def test_only_this_homes_runs_are_closed_as_killed(built, monkeypatch):
    daemon = Daemon()
    job, started = daemon.definitions.resolve_job_def("shards"), dg.DagsterRunStatus.STARTED
    ours = daemon.instance.create_run_for_job(job, status=started, tags={"dagster/partition": S0, **job.tags})
    daemon.queue(S1, status=started, tags={"pointworld/home": "/another/home"})
    daemon.instance.create_run_for_job(dg.job(name="theirs")(lambda: None), status=started)
    monkeypatch.setattr("pointworld_assets.orchestration.instance._LONGEST_START_SECONDS", -1)
    daemon.tick("shard_sensor")
    assert [run.run_id for run in daemon.instance.get_runs() if run.is_failure] == [ours.run_id]


@pytest.mark.slow
def test_an_evicted_shard_the_instructions_and_a_search_in_the_ui(built, annotated):
    shown = Shown().mirror()
    built.cli("evict", S0)
    assert shown.mirror().statuses("training_shards")[S0] == GREY and shown.statuses("clips")[S0] == GREEN
    said = shown.note("training_shards", S0, "evicted")
    assert f"`pointworld-assets run {S0}`" in said and "Materialize" in said
    assert shown.pane("catalog")["evicted, so kept as tables only"] == S0 and not shown.alerts()
    assert Dagster().run("training_shards", shard=S0).success
    assert shown.mirror().statuses("shard")[S0] == shown.statuses("training_shards")[S0] == GREEN

    built.cli("plan", "--all", "--forget")
    config = {"ops": {"choose": {"config": {"find": "instructions ILIKE '%wipe%'"}}}}
    shown.definitions.resolve_job_def("want_shards").execute_in_process(config, instance=shown.instance)
    assert wanted_shards(built.project()) == {S1}
    assert shown.mirror().pane("annotations")["episodes with an instruction"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["training", "tables"])
@pytest.mark.parametrize("evict_first", [False, True])
def test_a_shard_that_is_blocked_and_evicted_has_no_green_files(built, keep, evict_first):
    shown = Shown().mirror()
    built.set(keep=keep), built.spoil_trajectory(PLAIN)
    if evict_first:
        built.cli("evict", S0)
    built.cli("run", S0, "--keep", "tables" if evict_first else keep, status=1), built.cli("evict", S0)
    assert (shown.mirror().statuses("shard")[S0], shown.statuses("alignment")[S0]) == (GREY, RED)


@pytest.mark.slow
def test_an_outage_of_the_trajectories_shows_while_it_lasts_and_is_then_forgotten(built):
    built.cli("subset", "--where", "true", "--out", built.home / "subsets/all")
    shown, away = Shown().mirror(), built.raw.with_name("away")
    results = shown.last_result("alignment", "stride_fits")
    built.raw.rename(away)
    assert shown.tick("shard_sensor") == [S0, S1, S2]
    shown.launch("shards", succeeds=False), shown.tick("catalog_sensor"), shown.launch("refresh_catalog")
    assert set(shown.mirror().statuses("alignment").values()) == {RED} and GREEN not in shown.statuses("clips").values()
    assert "not a folder" in shown.note("alignment", S0, "failed") and f"blocked: {S2}" in shown.pane("catalog")
    assert shown.last_result("alignment", "stride_fits") == results and shown.statuses("subsets") == {"all": GREY}
    away.rename(built.raw)
    assert shown.mirror().statuses("training_shards") == {S0: GREEN, S1: GREEN, S2: GREY}
    built.spoil_trajectory(PLAIN)
    assert shown.tick("shard_sensor") == [S0]
    shown.launch("shards", succeeds=False)
    assert built.states()[S0] == "blocked" and shown.mirror().statuses("training_shards")[S0] == RED


@pytest.mark.slow
def test_a_rebuild_that_fails_is_red_with_its_reason_until_one_succeeds(world):
    measure(world, 1, 0), world.cli("run", "0")
    settle(world.home / "subsets/low.sql", "score < 1")
    settle(world.home / "mixtures/low.yaml", "sources: [{where: 'score < 1'}]")
    shown, kinds = Shown(), ("subsets", "mixtures")
    assert [shown.follow(kind) for kind in kinds] == [["low"]] * 2 and shown.mirror()
    measure(world, 2, 5)
    assert shown.mirror().statuses("scored")[S0] == GREY
    assert all("scored is not of version 2" in shown.note(kind, "low", "stale") for kind in kinds)
    world.cli("run", "0")
    for kind in kinds:
        shown.follow(kind)
        assert shown.mirror().statuses(kind) == {"low": RED} and "old clips" in shown.note(kind, "low", "failed")
        assert f"{kind}/low failed" in world.cli("status").stderr and f"{kind}/low failed" in problems(shown)
        assert shown.follow(kind) == []
    measure(world, 3, "1 / 0"), world.cli("run", "0", status=1)
    assert shown.mirror().statuses("scored")[S0] == RED and "division by zero" in shown.note("scored", S0, "failed")
    measure(world, 4, 0), world.cli("run", "0")
    assert [shown.mirror().statuses(kind) for kind in kinds] == [{"low": GREEN}] * 2
    assert "needs a person" not in shown.pane("catalog")


@pytest.mark.slow
def test_a_terminated_rebuild_is_tried_again_once(built):
    settle(built.home / "subsets/all.sql", "true")
    shown = Shown()
    assert (shown.follow("subsets"), shown.follow("subsets")) == (["all"], [])
    built.set(split="episode:0")
    assert [shown.tick("subsets_sensor") for _ in range(3)] == [["all"], ["all"], []]  # None of them is run.
    assert "tried again in 60 minutes" in shown.last.skip_message
    assert shown.mirror().statuses("subsets") == {"all": GREY} and "SPLIT changed" in shown.note(
        "subsets", "all", "stale"
    )
    settle(built.home / "subsets/new.sql", "success")
    assert [shown.tick("subsets_sensor") for _ in range(3)] == [["new"], ["new"], []]


@pytest.mark.slow
def test_work_that_needs_no_download_is_done_for_shards_that_are_not_wanted(world, hub):
    world.cli("run", "0-1"), world.cli("evict", "1"), hub.downloads(), measure(world, 1, 0)
    shown = Shown()
    assert shown.tick("shard_sensor") == [S0]
    shown.launch("shards")
    assert shown.mirror().statuses("scored") == {S0: GREEN, S1: GREY, S2: GREY}
    settle(world.home / "subsets/low.sql", "score < 1"), shown.follow("subsets")
    assert "have no value in scored yet" in shown.pane("subsets", "low")["notes"]
    world.spoil_trajectory(JITTERY)
    assert shown.tick("shard_sensor") == [S1]
    shown.launch("shards", succeeds=False)
    assert world.states()[S1] == "blocked" and not hub.asked_for("/shard-")


def test_wanting_one_shard_of_a_folder_says_that_the_others_no_longer_are(world):
    assert "The other 2 were wanted" in world.cli("plan", "0", "--save").stderr
    assert world.cli("plan", "1", "--save").stderr.endswith("2 shards are now wanted: 0-1.\n")


@pytest.mark.slow
def test_the_catalog_and_status_name_what_needs_a_person(world):
    measure(world, 1, 0), world.cli("run", "0")
    shown, code = Shown(), world.root / "scored.py"

    def told(*words):
        page, printed = problems(shown.mirror()), world.cli("status").stderr
        return all(word in page and word in printed for word in words)

    os.truncate(world.part(S1), 10), os.utime(world.part(S1), (0, 0))
    world.part(S2).unlink(), world.part(S2).symlink_to("nowhere")
    assert told(f"{world.part(S1)}, which has 10 of", f"{world.part(S2)}, which is a link to nothing")
    sound = code.read_text()
    for text, words in (
        (sound + "def (", ["scored.py, line 7: SyntaxError"]),
        (sound + "import absent", ["scored.py", "absent"]),
        (sound + sound.replace("score", "late"), ["The measurement lated waits until the UI reloads"]),
    ):
        code.write_text(text)
        assert told(*words)
    assert (
        shown.pane("catalog")["wanted shards"] == f"{S0} to {S2}" and world.json("status", "--json")["wanted"] == "0-2"
    )


def test_an_unnamed_snapshot_says_what_it_is_and_counts_what_a_checkout_gives(built):
    result = Dagster().run("snapshots")
    shown = {
        label: item.value for label, item in result.asset_materializations_for_node("snapshots")[0].metadata.items()
    }
    built.cli("snapshot", "checkout", shown["name"], "--out", "out")
    assert shown["name"] in shown["made"] and "launchpad" in shown["made"]
    assert shown["clips"] == len(tar_keys("out")) < len(built.rows("FROM clips"))


def test_storage_like_that_of_dagster_plus_is_mirrored_as_far_as_it_allows(built, monkeypatch):
    def unsupported(*arguments):
        raise NotImplementedError

    monkeypatch.setattr(EventLog, "get_asset_check_partition_info", unsupported)
    monkeypatch.setattr(EventLog, "can_write_asset_status_cache", lambda self: False)
    shown = Shown().mirror()
    built.cli("evict", S0), built.spoil_trajectory(JITTERY)
    real = Dagster().run("alignment", shard=S1).run_id
    assert shown.mirror().statuses("training_shards") == {S0: RED, S1: RED, S2: GREY}
    assert [alert.run_id for alert in shown.alerts()] == [real]
    logs = ["\n".join(entry.message for entry in shown.instance.all_logs(run.run_id)) for run in shown.made_up()]
    assert any("is evicted" in log for log in logs) and all("executed nothing" in log for log in logs)
    assert any(f"{S1} is blocked by the gate" in log and f"the run {real}" in log for log in logs)
