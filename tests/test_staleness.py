"""A change redoes just what depends on it. Also the disk: its budget, adopted trees and dropped files."""

import os
import shutil

import pytest

from pointworld_assets import PointWorldError
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps import STEPS
from pointworld_assets.workspace.errors import NewerFormatError
from tests.test_route import LARGE
from tests.world import (
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHARDS,
    SHORT,
    UNRECORDED,
    split_file,
    tar_keys,
    tree,
)

EXPORT = "training_shards"


def redone(world):
    before = world.receipt_times()
    return world.build().redone_since(before)


def test_a_new_part_makes_only_its_shard_stale_all_the_way_down(built):
    built.revise_first_shard()
    assert [shard["state"] for shard in built.json("status", "--json")["shards"]] == ["stale", "done", "blocked"]
    assert redone(built) == {(S0, step) for step in STEPS if step != "cameras"}
    assert "revised" in built.column("SELECT task FROM clips")


def test_a_replaced_trajectory_redoes_the_gate_and_stops_if_the_verdicts_hold(built):
    os.utime(built.trajectory(PLAIN))
    assert built.states() == SETTLED
    built.spoil_trajectory(PLAIN, row=1)  # A row that no frame uses.
    assert built.todo(S0) == ["alignment", "clips", EXPORT]
    assert redone(built) == {(S0, "alignment")}


def test_a_blocked_shard_waits_until_its_trajectory_is_mended(built):
    good = built.trajectory(PLAIN).read_bytes()
    built.spoil_trajectory(PLAIN)
    assert (built.build().states()[S0], built.todo(S0)) == ("blocked", [])
    built.trajectory(PLAIN).write_bytes(good)
    assert built.states()[S0] == "stale"
    assert built.build().exported() == EXPORTED


def test_a_trajectory_that_turns_up_is_noticed(built):
    built.trajectory(UNRECORDED).parent.mkdir(parents=True)
    built.trajectory(UNRECORDED).write_bytes(b"")
    assert built.states() == SETTLED | {S1: "stale"}


def test_a_changed_split_redoes_the_labels_and_tars_of_the_shards_that_it_touches(built, tmp_path):
    built.set(split=split_file(tmp_path / "split.json", PLAIN.clip_ids[:1]))
    built.build()
    split_file(tmp_path / "split.json", [PLAIN.clip_ids[0], JITTERY.clip_ids[0]])
    assert redone(built) == {(S1, "clips"), (S1, EXPORT)}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"max_stride": 6}, {(shard, "alignment") for shard in SETTLED}),
        ({"misfit_share": 0.3}, {(shard, "alignment") for shard in SETTLED} | {(S2, "clips"), (S2, EXPORT)}),
        ({"allow_unverified": True}, {(S1, "clips"), (S1, EXPORT)}),
        ({"tar_size": "2MB"}, {(S0, EXPORT), (S1, EXPORT)}),
        ({"downloads": 9, "backfill_cap": 1}, set()),
    ],
)
def test_a_changed_setting_redoes_just_what_it_shapes(built, setting, expected):
    built.set(**setting)
    assert redone(built) == expected


def test_a_new_code_version_is_stale_transitively_and_redone_exactly(built, monkeypatch):
    monkeypatch.setattr(STEPS["clips"], "code_version", 99)
    assert (built.todo(S0), built.todo(S2)) == (["clips", EXPORT], [])
    assert redone(built) == {(S0, "clips"), (S1, "clips")}


def test_a_shard_that_leaves_the_manifest_leaves_the_catalog_and_loses_no_data(built):
    built.edit_manifest(lambda manifest: manifest["shards"].pop(0))
    built.build()
    assert set(built.column("SELECT shard_id FROM clips")) == {S1}
    assert sorted(built.exported() + tar_keys(next(built.home.glob("retired/*/*")))) == EXPORTED
    assert built.flows(PLAIN).exists()


def test_retiring_is_finished_after_a_kill(built, monkeypatch):
    built.edit_manifest(lambda manifest: manifest["shards"].pop(0))
    with monkeypatch.context() as patch:
        patch.setattr("pointworld_assets.steps.release._retire", lambda *_: None)
        built.cli("plan")
    built.cli("run", "1")
    assert set(built.column("SELECT shard_id FROM clips")) == {S1}


def test_an_episode_that_moves_to_an_earlier_shard_keeps_its_file(built):
    built.republish([[*SHARDS[0], SHORT], [spec for spec in SHARDS[1] if spec != SHORT], SHARDS[2]])
    assert (built.build().states(), built.exported()) == (SETTLED, EXPORTED)


def test_a_copied_trajectory_is_hashed_only_until_the_next_run(built, monkeypatch):
    os.utime(built.trajectory(PLAIN))
    built.cli("run", "0")
    monkeypatch.setattr("pointworld_assets.droid.trajectories.digest_file", lambda path: pytest.fail(path))
    assert built.states() == SETTLED


def test_an_unmounted_trajectories_disk_blocks_but_costs_no_download(world, hub, template):
    world.set(keep="training"), world.build(), hub.requests.clear()
    world.raw.rename(world.root / "unmounted"), world.raw.mkdir()
    assert (set(world.build().states().values()), world.exported()) == ({"blocked"}, [])
    (world.root / "unmounted").replace(world.raw)
    assert tree(world.build().home / "wds") == tree(template.home / "wds")
    assert (hub.asked_for("/shard-"), [path.name for path in world.home.glob("retired/*")]) == ([], [S2])


def test_a_receipt_of_a_newer_format_is_refused(built):
    path = built.home / "receipts" / S0 / "clips.json"
    path.write_text(path.read_text().replace('"format":2', '"format":3'))
    with pytest.raises(NewerFormatError, match=r"format version 3.*Upgrade"):
        built.states()


@pytest.mark.slow
@pytest.mark.dagster
def test_the_home_can_be_moved(world):
    world.cli("run", "0")
    before, world.home = world.receipt_times(), world.home.rename(world.root / "moved")
    world.set(home=world.home)
    world.cli("run", "0-1"), world.cli("verify")
    assert {shard for shard, _ in world.redone_since(before)} == {S1}
    assert not (world.root / "home").exists()


@pytest.mark.dagster
def test_shards_past_the_disk_budget_wait_and_say_so(world):
    world.republish(LARGE), world.cli("plan")
    sizes = [entry.raw_member_bytes for entry in world.project().manifest.shards]
    world.set(disk_budget=2 * sizes[0] + sizes[1])
    assert f"{S1}: waiting: {S1} waits for disk" in world.cli("run", "0-1", status=1).stderr
    with pytest.raises(PointWorldError, match="waits for disk"):  # As when launched from the UI.
        materialize(world.project(), "shard", S1)
    assert world.states() == {S0: "done", S1: "missing", S2: "missing"}
    world.cli("run", "0-1", "--disk-budget", "1GB")


@pytest.fixture(params=["flat", "per shard", "above"])
def restored(request, template, world):
    root = world.root / "restored"
    for number, specs in enumerate(SHARDS):
        folder = root / {"flat": "", "per shard": f"shard-{number:06d}", "above": FLOWS}[request.param]
        folder.mkdir(parents=True, exist_ok=True)
        for spec in specs:
            os.chmod(shutil.copy(template.flows(spec), folder), 0o444)
    world.set(restored=root)
    return root


@pytest.mark.one_quick_case
def test_a_restored_tree_is_used_in_place_with_no_download_copy_or_write(world, hub, restored, template):
    world.set(keep="training")
    before = {path: path.stat().st_mtime_ns for path in (restored, *restored.rglob("*"))}
    assert world.build().states() == SETTLED
    assert tree(world.home / "wds") == tree(template.home / "wds")
    assert not hub.asked_for("/shard-")
    assert not list(world.home.rglob("*_flows.h5"))
    assert {path: path.stat().st_mtime_ns for path in (restored, *restored.rglob("*"))} == before


@pytest.mark.one_quick_case
def test_a_restored_tree_is_checked_against_the_manifest(world, restored):
    world.build()
    path = next(restored.rglob(f"{HOSTILE.uuid}*"))
    path.chmod(0o644), os.truncate(path, 100)
    assert world.states()[S0] == "stale"
    with pytest.raises(PointWorldError, match="total size"):
        world.build()
    path.unlink()
    with pytest.raises(PointWorldError, match=r"lacks Beta"):
        world.build()


def test_adopting_the_homes_own_flows_folder_deletes_nothing(built):
    built.set(restored=built.home / FLOWS)
    before = built.outputs()
    materialize(built.project(), "shard", S0, force=True)
    assert (built.outputs(), built.states()) == (before, SETTLED)


def test_keep_training_holds_one_copy_and_a_new_split_needs_no_download(world, hub, template):
    world.set(keep="training", split="episode:0")
    assert world.build().states() == SETTLED
    assert not any(world.flows(spec).exists() for spec in (PLAIN, HOSTILE, JITTERY, SHORT))
    world.cli("verify")
    hub.requests.clear()
    world.set(split="episode:0.5", max_stride=5)
    assert tree(world.build().home / "wds") == tree(template.home / "wds")
    assert not hub.asked_for("/shard-")


def test_dropped_flows_files_come_back_when_work_needs_them(built):
    built.set(keep="training")
    assert built.states()[S1] == "stale"
    built.build().set(allow_unverified=True)
    assert set(built.build().exported()) == {*EXPORTED, *UNRECORDED.clip_ids}
    assert not built.flows(JITTERY).exists()
    built.set(keep="all")
    assert redone(built) == {(S0, "shard"), (S1, "shard")}
