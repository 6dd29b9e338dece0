"""Actions and instructions beside the tars."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from pointworld_assets import ClipDataset, ClipLoader, DamagedError, Dataset, UsageError, stack
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.droid.fields import COMMANDS
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.recording import SKIPPED
from pointworld_assets.training.side_fields import COLUMNS as ALL_COLUMNS
from tests.test_keeping import remove_packages
from tests.world import EXPORTED, HOSTILE, JITTERY, PLAIN, S0, SHARDS, SHORT, UNRECORDED, flip_byte, tree

SPECS = {spec.uuid: spec for shard in SHARDS for spec in shard}
FIELDS = ["action_*", "instructions"]
COLUMNS = ["lab", "task", "scene_id", "idle_frames"]
WRITERS = {
    "subset": ["subset", "--find", "lab IN ('Alpha', 'Beta')", "--out"],
    "mixture": ["mix", "mix.yaml", "-o"],
    "checkout": ["snapshot", "checkout", "v1", "--out"],
}


def samples(folder, fields=FIELDS):
    both = (sample for split in ("train", "test") for sample in ClipDataset(folder, split=split, fields=fields))
    return {sample["__key__"]: sample for sample in both}


def rows_of(clip_id):
    """From how the synthetic episode was made, and not from the gate."""
    spec, (start, end) = SPECS[episode_of(clip_id)], map(int, clip_id.rpartition("-")[2].split(":"))
    frames = np.minimum(np.arange(start, start + 11), end - 1)
    return spec.stride * frames - (frames == spec.jitter_frame)


def recorded(world, clip_id):
    with h5py.File(world.trajectory(SPECS[episode_of(clip_id)])) as file:
        return {name: file["action"][name][()] for name in COMMANDS} | {"sent": ~file[SKIPPED][()]}


def assert_actions_as_recorded(world, folder):
    for clip_id, sample in samples(folder, ["action_*", "commands_*", *COLUMNS]).items():
        rows, spec = rows_of(clip_id), SPECS[episode_of(clip_id)]
        for name, array in (arrays := recorded(world, clip_id)).items():
            np.testing.assert_array_equal(sample[f"action_{name}"], array[rows], strict=True)
            sent = array[rows[0] : rows[-1] + 1][arrays["sent"][rows[0] : rows[-1] + 1]]
            np.testing.assert_array_equal(sample[f"commands_{name}"][sample["commands_sent"]], sent, strict=True)
        assert (sample["lab"], sample["task"], sample["scene_id"]) == (spec.lab, spec.task, str(spec.scene_id))
        assert (sample["idle_frames"] == 0) == arrays["sent"][rows[0] : rows[-1] + 1].all()


def assert_as_recorded(world, folder, clip_ids=EXPORTED):
    found = samples(folder)
    assert sorted(found) == sorted(clip_ids)
    for clip_id, sample in found.items():
        said = list(SPECS[episode_of(clip_id)].instructions)
        assert (sample["instructions"], sample["has_instructions"]) == (said, bool(said))
    assert_actions_as_recorded(world, folder)


@pytest.fixture
def ready(world, annotated):
    Path("mix.yaml").write_text("shuffle: 9\nsources: [{where: 'true', split: all}]")
    world.cli("run", "0-1"), world.cli("snapshot", "create", "v1")
    return world


@pytest.mark.one_quick_case
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def test_each_kind_of_folder_has_the_recordings_rows_and_needs_no_home(ready, kind, place, request):
    out = request.getfixturevalue("s3").address("out") if place == "bucket" else "out"
    ready.cli(*WRITERS[kind], out), shutil.move(ready.home / "wds", "wds"), shutil.rmtree(ready.home)
    ready.cli("subset", "--from", out, "--where", "lab = 'Alpha'", "--out", "narrow")
    Path("again.yaml").write_text(f"sources: [{{shards: '{out}/{{train,test}}/*.tar'}}]")
    ready.cli("mix", "again.yaml", "-o", "again")
    for folder in (out, "wds", "again"):
        assert_as_recorded(ready, folder)
    assert_as_recorded(ready, "narrow", PLAIN.clip_ids + JITTERY.clip_ids)
    clip_id, rows = JITTERY.clip_ids[1], rows_of(JITTERY.clip_ids[1])
    between = {name: array[rows[0] : rows[-1] + 1] for name, array in recorded(ready, clip_id).items()}
    np.testing.assert_equal(Dataset("narrow").clip(clip_id).actions, between)


def test_they_come_only_when_named_and_change_no_state(ready):
    wds = ready.home / "wds"
    loader = ClipLoader(
        wds, split="train", batch_size=2, fields=["action_gripper_position", "instructions"], collate=stack
    )
    batch = next(iter(loader))
    assert (batch["action_gripper_position"].shape, len(batch["instructions"])) == ((2, 11), 2)
    names = [set(samples(wds, fields)[PLAIN.clip_ids[0]]) for fields in (None, ["*"], ["*position*"])]
    assert not [name for of_one in names for name in of_one if name.startswith(("action", "instr", "has_"))]
    with pytest.raises(UsageError, match="The actions are action_cartesian_position"):
        samples(wds, ["action_speed"])
    shutil.rmtree(wds / "actions")
    ClipLoader(wds, split="train", batch_size=2).load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="Run the command that wrote the folder again"):
        samples(wds)


@pytest.mark.parametrize("kind", ["run", *WRITERS])
def test_instructions_that_come_later_rewrite_no_tar(built, annotated, kind):
    Path("mix.yaml").write_text("sources: [{where: 'true', split: all}]")
    command, out = (["run", "0-1"], built.home / "wds") if kind == "run" else ([*WRITERS[kind], "out"], Path("out"))
    built.cli("snapshot", "create", "v1"), built.cli(*command, "--annotations", "none"), remove_packages(built)
    with pytest.raises(UsageError, match="Set ANNOTATIONS"):
        samples(out)
    tars = {path: path.stat().st_ino for path in out.glob("*/*.tar")}
    built.cli(*command, "--annotations", annotated)
    assert_as_recorded(built, out)
    assert {path: path.stat().st_ino for path in out.glob("*/*.tar")} == tars


def test_a_clip_without_a_recording_is_an_error_or_is_masked(world):
    said = world.cli("subset", "--find", "lab <> 'Delta'", "--allow-unverified", "true", "--out", "out").stderr
    assert "1 clips have no actions" in said
    with pytest.raises(UsageError, match=r"it is unverified.*has_actions"):
        samples("out", ["action_joint_velocity"])
    found = samples("out", ["action_*", "has_actions"])
    assert [key for key, sample in found.items() if not sample["action_joint_position"].any()] == UNRECORDED.clip_ids
    batch = stack([found[UNRECORDED.clip_ids[0]], found[PLAIN.clip_ids[2]]])
    assert batch["action_sent"].sum(axis=1).tolist() == [0, 11]
    assert (
        [array.any() for array in batch["action_cartesian_position"]] == batch["has_actions"].tolist() == [False, True]
    )


def test_replaced_commands_are_noticed_and_an_outage_replaces_nothing(ready, annotated):
    command = [*WRITERS["checkout"], "out"]
    (
        ready.cli(*command),
        (before := tree("out/actions")),
        annotated.write_text(annotated.read_text().replace("Wipe", "Dust")),
    )
    ready.cli("snapshot", "create", "v2"), ready.cli(*command, "--trajectories", "none")
    assert tree("out/actions") == before
    assert (
        f"{len(EXPORTED)} clips have no actions"
        in ready.cli(*WRITERS["checkout"], "late", "--trajectories", "none").stderr
    )
    ready.cli(*WRITERS["checkout"], "late", "--trajectories", ready.raw)
    assert tree("late/actions") == before
    with h5py.File(ready.trajectory(HOSTILE), "r+") as file:
        file["action/joint_velocity"][...] = 7
    ready.cli("run", "0")
    assert (samples(ready.home / "wds")[HOSTILE.clip_ids[0]]["action_joint_velocity"] == 7).all()


def test_a_rerun_that_knows_less_takes_nothing_away(ready):
    ready.cli(*WRITERS["subset"], "out"), ready.cli(*(copy := ["subset", "--from", "out", "--out", "copy"]))
    shutil.rmtree("out/actions"), ready.cli(*copy), ready.cli("run", "0-1", "--annotations", "none")
    assert_as_recorded(ready, "copy"), assert_as_recorded(ready, ready.home / "wds")
    assert "the folder that it was read from lacks them" in ready.cli(*copy[:-1], "second").stderr


@pytest.mark.parametrize("damage", [flip_byte, os.unlink])
def test_damage_is_found_and_mended_with_no_download(ready, damage):
    ready.cli("run", "0", "--keep", "training"), remove_packages(ready)
    damage(ready.home / f"wds/actions/{S0}-test-00000.tar.jsonl")
    with pytest.raises(DamagedError if damage is flip_byte else UsageError, match="actions"):
        samples(ready.home / "wds")
    ready.cli("verify", status=1), ready.cli("run", "0")
    assert_as_recorded(ready, ready.home / "wds")


def test_they_go_with_their_tars(ready):
    ready.cli(*WRITERS["subset"], ready.home / "subsets/mine")
    ready.spoil_trajectory(PLAIN), ready.cli("run", "0", status=1), ready.cli("evict", "1")
    assert {path.name[:12] for path in ready.home.glob("subsets/mine/actions/*")} == {"shard-000001"}
    assert not list(ready.home.glob("wds/actions/*"))


def test_commands_that_were_never_sent_are_masked_and_a_subset_can_leave_their_clips_out(built):
    """The first 16 rows are not sent, and a frame of PLAIN lasts two."""
    found = samples(built.home / "wds", ["action_sent", "commands_sent", "has_actions", "idle_frames"])
    first, second, third = (found[clip_id] for clip_id in PLAIN.clip_ids[:3])
    assert first["action_sent"].tolist() == [False] * 8 + [True] * 3
    assert second["commands_sent"].sum(axis=1).tolist() == [0, 0, 0, 2, 2, 2, 2, 2, 2, 2, 1]
    assert [(one["idle_frames"], one["has_actions"]) for one in (first, second, third)] == [
        (8, False),
        (3, False),
        (0, True),
    ]
    built.cli("subset", "--find", "lab IN ('Alpha', 'Beta')", "--where", "idle_frames = 0", "--out", "out")
    assert set(samples("out", [])) == {key for key, sample in found.items() if sample["has_actions"]} != set()


def test_each_frame_has_all_its_commands_in_one_shape(built):
    found = samples(built.home / "wds", ["commands_joint_position"])
    assert stack(list(found.values()))["commands_joint_position"].shape == (len(EXPORTED), 11, 6, 7)

    def lengths(clip_id):
        return found[clip_id]["commands_joint_position"].any(axis=-1).sum(axis=1).tolist()

    assert lengths(JITTERY.clip_ids[1]) == [3, 2, 4, 3, 3, 3, 3, 3, 3, 3, 1]  # Frame 7 came a row early.
    assert lengths(SHORT.clip_ids[0]) == [2, 2, 2, 2, 2, 2, 2, 1, 0, 0, 0]
    late = found[JITTERY.clip_ids[1]]["commands_joint_position"]
    np.testing.assert_array_equal(late[2, :4], recorded(built, JITTERY.clip_ids[1])["joint_position"][20:24])


def test_a_frame_with_more_commands_than_fit_is_refused(world):
    world.republish([[slow := EpisodeSpec("Slow", 9, frames=11, stride=7, tracks=20)]])
    world.cli("run", "0", "--max-stride", "7")
    with pytest.raises(UsageError, match="lasts 7 commands"):
        samples(world.home / "wds", ["commands_*"])
    assert samples(world.home / "wds", ["action_*"])[slow.clip_ids[0]]["action_sent"].sum() == 8


def replaced(name, change):
    def edit(file):
        array = file[name][()]
        del file[name]
        if change:
            file[name] = change(array)

    return edit


FAULTS = {
    "absent": replaced("action/target_cartesian_position", None),
    "begins late": replaced("action/target_gripper_position", lambda array: array[3:]),
    "not a number": replaced("action/joint_velocity", lambda array: array * np.nan),
    "another shape": replaced("action/gripper_position", lambda array: array[:, None]),
    "too few flags": replaced(SKIPPED, lambda array: array[1:]),
}
HARMLESS = {
    "float32": replaced("action/joint_position", lambda array: array.astype(np.float32)),
    "a further command": lambda file: file.copy("action/joint_position", "action/elbow"),
    "no flags": replaced(SKIPPED, None),
}


@pytest.mark.one_quick_case
@pytest.mark.parametrize("oddity", [*FAULTS, *HARMLESS])
def test_under_the_mask_every_sample_has_the_same_fields(world, oddity):
    with h5py.File(world.trajectory(PLAIN), "r+") as file:
        (FAULTS | HARMLESS)[oddity](file)
    found = samples(world.build().home / "wds", ["action_*", "commands_*", "has_actions"])
    batch = stack([found[PLAIN.clip_ids[2]], found[JITTERY.clip_ids[2]]])
    assert batch.pop("has_actions").tolist() == [oddity in HARMLESS, True]
    assert batch["action_sent"].sum(axis=1).tolist() == [11 if oddity in HARMLESS else 0, 11]
    assert len(batch.pop("__key__")) == 2 and len(batch) == 2 * (len(COMMANDS) + 1)
    assert all(np.isfinite(array).all() and array.dtype.name in ("float64", "bool") for array in batch.values())
    assert batch["action_cartesian_position"][0].any()


def test_the_frames_that_fill_up_a_short_clip_were_not_sent(world):
    with h5py.File(world.trajectory(SHORT), "r+") as file:
        file[SKIPPED][...] = False
    sample = samples(world.build().home / "wds", ["action_joint_velocity", "has_actions"])[SHORT.clip_ids[0]]
    assert (sample["action_sent"].tolist(), sample["has_actions"]) == ([True] * 8 + [False] * 3, True)


def test_without_the_mask_a_lacking_command_names_the_way_out(world):
    with h5py.File(world.trajectory(PLAIN), "r+") as file:
        FAULTS["absent"](file)
    wds = world.build().home / "wds"
    with pytest.raises(UsageError, match="Add the field has_actions"):
        stack(list(samples(wds, ["action_*"]).values()))
    with pytest.raises(UsageError, match="Add the field has_actions"):
        samples(wds, ["action_target_*", "action_target_cartesian_position"])


def test_columns_are_those_of_the_table_and_the_ids_own_need_no_action_file(built):
    wds, names = built.home / "wds", ", ".join(ALL_COLUMNS)
    rows = built.rows(f"SELECT {names} FROM clips JOIN (SELECT clip_id, stride FROM alignment) USING (clip_id)")
    found = samples(wds, ALL_COLUMNS)
    assert [row | {"__key__": row["clip_id"]} for row in rows if row["clip_id"] in found] == [
        found[row["clip_id"]] for row in rows if row["clip_id"] in EXPORTED
    ]
    batch = stack([found[PLAIN.clip_ids[0]], found[HOSTILE.clip_ids[0]]])
    assert (batch["lab"], batch["success"].tolist()) == (["Alpha", "Beta"], [True, False])
    shutil.rmtree(wds / "actions")
    assert samples(wds, ["lab", "start_frame"])[PLAIN.clip_ids[1]].items() >= {("lab", "Alpha"), ("start_frame", 5)}
    with pytest.raises(UsageError, match="Run the command that wrote the folder again"):
        samples(wds, ["scene_id"])
    with pytest.raises(UsageError, match="the columns clip_id, episode_uuid, lab"):
        samples(wds, ["labs"])
