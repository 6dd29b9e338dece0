"""Damage to a folder or to its bookkeeping loses nothing, and lets nothing through."""

import shlex
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from pointworld_assets import BlockedError, DamagedError, Dataset, PointWorldError
from pointworld_assets.workspace.home import Store
from tests.test_datasets import EVERYTHING, MISFIT, OF_S0
from tests.test_handing_on import id_of
from tests.test_keeping import remove_packages
from tests.test_outputs import USABLE, loaded
from tests.test_route import LARGE
from tests.world import (
    BESIDE_SHIFTED,
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SHARDS,
    SHIFTED,
    data_files,
    flip_byte,
    folder_samples,
    tar_keys,
)


def subset_of(world, ids, *options, out="out", status=0):
    Path("list.txt").write_text("\n".join(ids))
    return world.cli("subset", "list.txt", "--out", out, *options, status=status)


def test_flows_files_whose_receipt_is_damaged_are_used_and_retired(world):
    subset_of(world, [PLAIN.uuid, HOSTILE.uuid], "--format", "h5")
    remove_packages(world)
    Path(f"out/.pointworld-subset/receipts/{S0}/subset.json").write_text("{")
    subset_of(world, PLAIN.clip_ids[:1], "--format", "h5")
    assert [path.name for path in Path("out").glob("*.h5")] == [f"{PLAIN.uuid}_flows.h5"]
    subset_of(world, [PLAIN.uuid, HOSTILE.uuid], "--format", "h5")
    assert sorted(Dataset("out").table("clips").clip_id) == OF_S0


def test_somebody_elses_flows_file_is_not_overwritten(world):
    subset_of(world, [PLAIN.uuid], "--format", "h5")
    Path(f"out/{HOSTILE.uuid}_flows.h5").write_text("mine")
    subset_of(world, [PLAIN.uuid, HOSTILE.uuid], "--format", "h5")
    assert b"mine" in [path.read_bytes() for path in Path("out").rglob("*.h5")]


def test_a_stray_flows_file_does_not_hide_a_folders_tars(world):
    subset_of(world, [PLAIN.uuid])
    Path("out/notes_flows.h5").write_text("mine")
    assert Dataset("out").clip(PLAIN.clip_ids[0]).id == PLAIN.clip_ids[0]


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("{")])
def test_the_table_is_written_anew_though_the_reports_receipt_is_lost(world, lose):
    subset_of(world, PLAIN.clip_ids[:1])
    old_table = Path("out/clips.parquet").read_bytes()
    lose(Path("out/.pointworld-subset/receipts/report/report.json"))
    subset_of(world, PLAIN.clip_ids[1:2])
    assert list(Dataset("out").table("clips").clip_id) == tar_keys("out") == PLAIN.clip_ids[1:2]
    Path("out/clips.parquet").write_bytes(old_table)
    with pytest.raises(DamagedError, match="not the same"):
        Dataset("out")


def test_a_damaged_tar_is_not_kept_in_place_of_its_sound_twin(built):
    subset_of(built, [PLAIN.uuid])
    sound = data_files("out")
    flip_byte(next(Path("out").glob("*/*.tar")))
    subset_of(built, [PLAIN.uuid], "--tar-size", "900MB")
    assert data_files("out") == sound


def test_a_flows_file_with_other_clips_than_its_table_lists_is_refused(world):
    subset_of(world, [SHIFTED.uuid], "--format", "h5", "--trajectories", "none", out="old")
    subset_of(world.activate(), [SHIFTED.uuid], "--format", "h5", "--misfit-share", "0.9", status=1)
    assert len(Dataset("out").episode(SHIFTED.uuid).clip_keys) == len(SHIFTED.clip_ids) - 1
    shutil.copy(f"old/{SHIFTED.uuid}_flows.h5", "out")
    with pytest.raises(DamagedError, match="does not hold the clips"):
        Dataset("out").episode(SHIFTED.uuid)


def test_a_damaged_record_of_misfits_clears_no_old_copy(world):
    subset_of(world, [SHIFTED.uuid], "--trajectories", "none", out="old")
    shutil.copytree("old", "unmarked")
    world.activate().cli("run", S2, status=1)
    world.republish([*SHARDS[:2], [replace(SHIFTED, shifted_start=None), BESIDE_SHIFTED]])
    world.cli("run", S2)
    (world.home / f"receipts/{S2}/misfits.known.json").write_text("{")
    for _ in ("as it is", "and after a new verdict"):
        shutil.rmtree("copy", ignore_errors=True), shutil.copytree("unmarked", "copy")
        world.cli("subset", "--from", "copy", "--out", "out", status=1)
        assert tar_keys("out") and MISFIT not in tar_keys("out")
        world.cli("run", S2, "--max-stride", "5")
    assert MISFIT in world.exported()


def test_a_revised_task_reaches_a_folder_of_flows_files(world):
    subset_of(world, [PLAIN.uuid], "--format", "h5")
    before = Dataset("out").episode(PLAIN.uuid).task
    world.revise_first_shard()
    world.cli("run", S0)
    subset_of(world, [PLAIN.uuid], "--format", "h5")
    assert {Dataset("out").episode(PLAIN.uuid).task} == set(Dataset("out").table("clips").task) != {before}


def test_a_new_home_cuts_a_folders_tars_anew_with_no_download(world):
    world.republish(LARGE)
    subset_of(world, uuids := [episode.uuid for episode in LARGE[0]])
    before = id_of("out"), len(list(Path("out").glob("*/*.tar")))
    world.part(S0).write_bytes(bytes(world.part(S0).stat().st_size))
    subset_of(world, uuids, "--home", "other", "--tar-size", "2.5MB")
    assert id_of("out") == before[0] and len(list(Path("out").glob("*/*.tar"))) > before[1]


def test_a_chunk_that_finishes_does_not_hold_up_one_that_publishes(world, monkeypatch):
    """Publishing holds a part's lock and then takes the report's, so finishing must not take them the other way."""
    lock, held = Store.lock, []

    @contextmanager
    def checked(store, scope):
        assert not (scope.startswith("shard-") and (store.root, "report") in held)
        held.append((store.root, scope))
        with lock(store, scope):
            yield
        held.pop()

    subset_of(world, [PLAIN.uuid, JITTERY.uuid])
    monkeypatch.setattr(Store, "lock", checked)
    subset_of(world, [PLAIN.uuid])
    assert sorted(tar_keys("out")) == sorted(PLAIN.clip_ids)


def test_a_folder_of_flows_files_is_checked_against_its_table_and_mended(built):
    subset_of(built, [PLAIN.uuid, HOSTILE.uuid], "--format", "h5")
    subset_of(built, [PLAIN.uuid], "--format", "h5", out="new")
    shutil.copytree("new", "out", dirs_exist_ok=True)
    Path(f"new/{PLAIN.uuid}_flows.h5").unlink()
    for folder in ("out", "new"):
        assert "is missing or is of another" in built.cli("subset", "--from", folder, "--out", "x", status=1).stderr
        subset_of(built, [PLAIN.uuid], "--format", "h5", out=folder)
        assert Dataset(folder).episodes() == [PLAIN.uuid]


def test_the_gate_marks_flows_files_whose_receipt_is_damaged(built):
    built.cli(*USABLE, "out", "--format", "h5")
    Path(f"out/.pointworld-subset/receipts/{S1}/subset.json").write_text("{")
    built.spoil_trajectory(JITTERY), built.cli("run", S1, status=1)
    with pytest.raises(BlockedError):
        Dataset("out")


def test_the_home_refuses_a_misfit_in_a_copy_with_no_hidden_files(built):
    built.cli(*USABLE, "out")
    shutil.copytree("out", "bare", ignore=shutil.ignore_patterns(".*"))
    assert len(Dataset("bare").table("clips")) == len(EXPORTED)
    built.spoil_trajectory(JITTERY), built.cli("run", S1, status=1)
    with pytest.raises(BlockedError, match="subset --from"):
        Dataset("bare")


def test_samples_that_a_mixture_changed_never_pass_for_the_clips(built):
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all, rename: [{from: joint_positions.npy, to: ''}]}]")
    built.cli("mix", "mix.yaml", "-o", "mixed")
    built.cli("subset", "--from", "mixed", "--out", "first")
    for command, has_joints in (("subset --from first --out", False), (shlex.join(USABLE), True)) * 2:
        built.cli(*shlex.split(command), "out")
        assert {"joint_positions.npy" in sample for sample in folder_samples("out")} == {has_joints}


def test_a_corrected_package_clears_no_old_misfit_whose_joints_were_renamed(world):
    world.set(trajectories="none"), world.cli("run", S2)
    Path("a.yaml").write_text(
        "sources: [{where: 'true', split: all, rename: [{from: joint_positions.npy, to: j.npy}]}]"
    )
    Path("b.yaml").write_text("sources: [{shards: lone.tar}]")
    world.cli("mix", "a.yaml", "-o", "lone.tar"), world.cli("mix", "b.yaml", "-o", "second")
    shutil.copytree("second", "copy")
    world.activate().cli("run", S2, status=1)
    world.republish([*SHARDS[:2], [replace(SHIFTED, shifted_start=None), BESIDE_SHIFTED]])
    world.cli("run", S2)
    assert MISFIT in world.cli("mix", "b.yaml", "-o", "third", status=1).stderr
    world.cli("subset", "--from", "copy", "--out", "out", status=1)
    assert tar_keys("out") and MISFIT not in tar_keys("out")


def test_tars_that_lost_their_indexes_cost_no_download(world):
    subset_of(world, [PLAIN.uuid])
    before = data_files("out")
    remove_packages(world), shutil.rmtree("out/index")
    subset_of(world, [PLAIN.uuid])
    assert data_files("out") == before


def test_a_dry_run_refuses_the_folder_that_the_work_refuses(built):
    built.cli(*USABLE, "out")
    Path("mix.yaml").write_text(EVERYTHING)
    assert "not a mixture's" in built.cli("mix", "mix.yaml", "-o", "out", "--dry-run", status=2).stderr


def test_the_loader_refuses_a_folder_that_was_turned_into_flows_files(built):
    built.cli(*USABLE, "out"), built.cli(*USABLE, "out", "--format", "h5")
    with pytest.raises(PointWorldError, match="not a training folder"):
        loaded("out")
