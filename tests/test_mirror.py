"""Dagster shows what is on disk, and says what it does."""

import shutil
from pathlib import Path

import dagster as dg

from pointworld_assets.engine.selection import wanted_shards
from tests.test_assets import WHOLE, Dagster, checks, failure
from tests.test_automation import Daemon, settle
from tests.world import HOSTILE, JITTERY, PLAIN, S0, S1, S2, SHIFTED, tar_keys

GREEN, RED = "MATERIALIZED", "FAILED"


class Shown(Daemon):
    def mirror(self):
        self.tick("mirror_sensor")
        self.tick("mirror_sensor")
        assert self.last.skip_message == "The UI shows what is on disk."
        return self

    def statuses(self, asset):
        partitions = self.definitions.resolve_assets_def(asset).partitions_def
        keys = self.instance.get_dynamic_partitions(partitions.name)
        found = self.instance.get_status_by_partition(dg.AssetKey(asset), keys, partitions) or dict.fromkeys(keys)
        return {key: status and status.value for key, status in found.items()}

    def pane(self, asset, partition=None):
        wanted = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=partition and [partition])
        [record] = self.instance.fetch_materializations(wanted, limit=1).records
        return {label: item.value for label, item in record.asset_materialization.metadata.items()}

    def check(self, asset, name):
        key = dg.AssetCheckKey(dg.AssetKey(asset), name)
        partitions = self.definitions.resolve_assets_def(asset).partitions_def
        with dg._core.definitions.partitions.context.partition_loading_context(None, self.instance):
            state = self.instance.event_log_storage.get_asset_check_state([(key, partitions)])[key]
            return {
                p: status.value for status, subset in state.subsets.items() for p in subset.value.get_partition_keys()
            }

    def follow(self, kind):
        launched = self.tick(f"{kind}_sensor")
        for key in launched:
            job = self.definitions.resolve_job_def(f"build_{kind}")
            self.result = job.execute_in_process(instance=self.instance, partition_key=key, raise_on_error=False)
        return launched


def test_work_done_under_another_history_shows_with_its_metadata_checks_and_links(built):
    shown = Shown().mirror()
    assert shown.statuses("training_shards") == {S0: GREEN, S1: GREEN, S2: None}
    assert shown.statuses("alignment") == {S0: GREEN, S1: GREEN, S2: RED}
    pane = shown.pane("clips", S0)
    assert (pane["usable"], pane["used by training_shards"]) == (
        6,
        f"/assets/training_shards?view=partitions&partition={S0}",
    )
    label, why = next(iter(shown.pane("alignment", S2).items()))
    assert label == "blocked" and "1 of 4 clips misfit" in why and "MISFIT_SHARE=0.25" in why
    assert shown.check("alignment", "stride_fits") == {S0: "SUCCEEDED", S1: "SUCCEEDED", S2: "FAILED"}
    assert shown.pane("release")["shards"] == 3


def test_what_leaves_the_disk_is_withdrawn_and_shows_again_when_it_is_back(built):
    shown, good = Shown().mirror(), built.trajectory(PLAIN).read_bytes()
    built.trajectory(PLAIN).write_bytes(built.trajectory(JITTERY).read_bytes())
    assert not Dagster().run(*WHOLE, shard=S0).success
    built.edit_manifest(lambda manifest: manifest["shards"].pop(1)), built.cli("plan")
    shown.mirror()
    for asset in ("clips", "training_shards"):
        assert shown.statuses(asset) == {S0: RED, S1: RED, S2: None}
        for shard_id, cause in ((S0, "blocked by the gate"), (S1, "no longer in the release's manifest")):
            label, why = next(iter(shown.pane(asset, shard_id).items()))
            assert label == "withdrawn" and cause in why
    assert shown.check("clips", "clips_meet_contract") == {S0: "SKIPPED"}
    built.trajectory(PLAIN).write_bytes(good)
    built.build()
    assert shown.mirror().statuses("training_shards")[S0] == GREEN
    assert shown.check("clips", "clips_meet_contract") == {S0: "SUCCEEDED"}
    next(built.home.glob("wds/test/*.tar")).unlink()
    assert "is missing" in shown.mirror().pane("training_shards", S0)["withdrawn"]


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
    assert shown.mirror().statuses("subsets") == {key: RED}
    assert "does not exist" in shown.pane("subsets", key)["withdrawn"]
    assert list(shown.pane("snapshots").items())[:2] == [("withdrawn", "one was deleted"), ("snapshots", "two")]
    built.cli("snapshot", "delete", "two")
    assert list(shown.mirror().pane("snapshots")) == ["withdrawn"]


def test_every_file_in_subsets_is_built_or_named_with_the_cause(built):
    folder = built.home / "subsets"
    settle(folder / "pick & place.csv", f"clip_id\n{PLAIN.clip_ids[0]}\n{PLAIN.uuid}-1:12\n")
    settle(folder / "cups, bowls.txt", HOSTILE.uuid)
    settle(folder / "whole.sql", "-- the first of each\nSELECT lab, clip_id FROM clips WHERE start_frame = 5;\n")
    settle(folder / "nothing.txt", SHIFTED.uuid)
    for name in ("sheet.xlsx", "twice.txt", "twice.csv", "notes"):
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
    assert shown.mirror().statuses("subsets") == {"cups%2C bowls": RED, "nothing": RED, "pick & place": GREEN}
    assert "old clips" in shown.pane("subsets", "cups%2C bowls")["withdrawn"]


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
    assert [check.description[:12] for check in checks(result).values()] == [S2, S2]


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
    for config, wanted in (({"labs": ["Delta"], "shards": "1"}, {S0, S1, S2}), ({"top": 2, "forget": True}, {S2})):
        job.execute_in_process({"ops": {"choose": {"config": config}}})
        assert wanted_shards(world.project()) == wanted


def test_a_nights_runs_share_a_tag(world):
    world.cli("plan")
    daemon = Daemon()
    assert len(daemon.tick("nightly_backfill")) == 3
    assert len({request.tags["pointworld/night"] for request in daemon.last.run_requests}) == 1


def test_only_this_homes_runs_are_closed_as_killed(built, monkeypatch):
    daemon = Daemon()
    job, started = daemon.definitions.resolve_job_def("shards"), dg.DagsterRunStatus.STARTED
    ours = daemon.instance.create_run_for_job(job, status=started, tags={"dagster/partition": S0, **job.tags})
    daemon.queue(S1, status=started, tags={"pointworld/home": "/another/home"})
    daemon.instance.create_run_for_job(dg.job(name="theirs")(lambda: None), status=started)
    monkeypatch.setattr("pointworld_assets.orchestration.instance._LONGEST_START_SECONDS", -1)
    daemon.tick("shard_sensor")
    assert [run.run_id for run in daemon.instance.get_runs() if run.is_failure] == [ours.run_id]


def test_an_evicted_shard_the_instructions_and_a_search_in_the_ui(built, annotated):
    shown = Shown().mirror()
    built.cli("evict", S0)
    assert shown.mirror().statuses("training_shards")[S0] == RED and shown.statuses("clips")[S0] == GREEN
    assert "only its tables are kept" in shown.pane("training_shards", S0)["withdrawn"]

    built.cli("plan", "--all", "--forget")
    config = {"ops": {"choose": {"config": {"find": "instructions ILIKE '%wipe%'"}}}}
    shown.definitions.resolve_job_def("want_shards").execute_in_process(config, instance=shown.instance)
    assert wanted_shards(built.project()) == {S1}
    assert shown.mirror().pane("annotations")["episodes with an instruction"] == 3
