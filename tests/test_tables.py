"""What the tables say, the two warning checks, and the public reader."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import pointworld_assets as pw
from pointworld_assets.droid.scan import ClipScan
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.shard import Shard
from pointworld_assets.orchestration.metadata import check_result
from pointworld_assets.steps import STEPS
from pointworld_assets.tables.schemas import INVENTORY, TABLES
from tests.world import (
    EMPTY,
    EXPORTED,
    HOSTILE,
    HOSTILE_TASK,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SHIFTED,
    SHORT,
    UNRECORDED,
    flip_byte,
    python,
    split_file,
)

CAMERA = "camera_20000001_ext"


def warnings_of(world, shard_id):
    results = map(check_result, STEPS["clips"].findings(Shard(world.project(), shard_id)))
    return {result.check_name: result.metadata["examples"].value for result in results if not result.passed}


def rewrite(group, name, change):
    value = change(group[name][()])
    del group[name]
    if value is not None:
        group[name] = value


def spoil(world, change):
    def edit(spec, path):
        if spec == PLAIN:
            with h5py.File(path, "r+") as file:
                change(file["5:16"])

    world.republish([[PLAIN]], edit)
    return world.build()


def test_measurements_agree_with_plain_numpy_on_the_file(built):
    for row in built.rows(f"SELECT * FROM clips JOIN views USING (clip_id) WHERE episode_uuid = '{PLAIN.uuid}'"):
        with h5py.File(built.flows(PLAIN)) as file:
            clip = file[f"{row['start_frame']}:{row['end_frame']}"]
            view = clip[f"camera_{row['camera_serial']}_ext"]
            valid = view["scene_visibility"][()] & view["scene_depth_valid_mask"][()]
            flows = view["scene_flows"][()].astype(float)[:, valid[0] & valid[-1]]
            changes = np.diff(clip["gripper_open"][:, 0].astype(int))
            path = np.linalg.norm(np.diff(clip["gripper_pose"][:, :3], axis=0), axis=1).sum()
        assert (row["grasps"], row["releases"]) == ((changes < 0).sum(), (changes > 0).sum())
        assert row["gripper_path_m"] == pytest.approx(path, abs=1e-5)
        assert (row["track_count"], row["valid_fraction"]) == (valid.shape[1], valid.mean())
        assert row["moving_fraction"] == (np.linalg.norm(flows[-1] - flows[0], axis=1) > 0.01).mean()
        assert row["depth_error_mm"] < 1
    assert built.column("SELECT min(n) FROM (SELECT sum(grasps) n FROM clips UNION SELECT sum(releases) FROM clips)")[0]
    assert warnings_of(built, S0) == {}


def test_each_table_has_its_rows_its_declared_columns_and_its_docs(built):
    docs = (Path(__file__).parents[1] / "docs/tables.md").read_text()
    counts = {"manifest": 8, "cameras": 15, "alignment": 15, "episodes": 6, "clips": 11, "views": 21}
    for name, table in TABLES.items():
        assert built.column(f"SELECT count(*) FROM {name}") == [counts[name]]
        declared = [(column.name, column.type) for column in table.columns]
        assert [(row["column_name"], row["column_type"]) for row in built.rows(f"DESCRIBE {name}")] == declared
        for column in table.columns:
            assert f"| `{column.name}` | {column.type} | {column.unit} | {column.description} |" in docs
    assert all(f"| `{c.name}` | {c.type} | {c.unit} | {c.description} |" in docs for c in INVENTORY.columns)
    assert pq.read_schema(built.home / f"tables/clips/{S0}.parquet").field("gripper_path_m").metadata[b"unit"] == b"m"
    assert built.column(f"SELECT clip_count FROM episodes WHERE episode_uuid = '{EMPTY.uuid}'") == [0]


def test_the_operators_name_is_stored_nowhere_but_in_the_flows_files(built):
    assert b"synthetic operator" in built.flows(PLAIN).read_bytes()
    assert "operator" not in str([built.rows(f"SELECT * FROM {name}") for name in TABLES])
    assert "operator" not in (built.home / f"scans/{S0}.json").read_text()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda clip: rewrite(clip, "gripper_pose", lambda array: None), "gripper_pose is missing"),
        (lambda clip: rewrite(clip[CAMERA], "scene_colors", lambda array: array[:, 1:]), "scene_colors has shape"),
        (lambda clip: rewrite(clip[CAMERA], "scene_flows", np.float32), "scene_flows has type float32"),
        (lambda clip: clip[CAMERA]["scene_flows"].__setitem__((6, 3, 1), np.nan), "scene_flows holds NaN"),
        (lambda clip: clip[CAMERA]["scene_flows"].__setitem__((2, 0, 0), -np.inf), "scene_flows holds NaN"),
        (lambda clip: clip[CAMERA]["initial_rgb"].__setitem__(0, clip[CAMERA]["initial_rgb"][0][:900]), "JPEG"),
        (lambda clip: drop_tracks(clip), "no tracks"),
        (lambda clip: [clip.__delitem__(name) for name in list(clip) if "camera" in name], "no camera"),
    ],
)
def test_a_clip_that_breaks_the_contract_is_unusable_with_a_reason(world, change, reason):
    [broken] = spoil(world, change).rows("SELECT * FROM clips WHERE NOT usable")
    assert broken["clip_id"] == PLAIN.clip_ids[1]
    assert reason in broken["reason"]
    assert set(world.exported()) == set(PLAIN.clip_ids) - {broken["clip_id"]}
    assert list(warnings_of(world, S0)) == ["clips_meet_contract"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [("extrinsic", np.linalg.inv, "from the cameras file"), ("initial_depth", lambda depth: depth + 50, "by 50 mm")],
)
def test_disagreeing_calibration_warns_and_blocks_nothing(world, name, change, cause):
    spoil(world, lambda clip: rewrite(clip[CAMERA], name, change))
    assert cause in warnings_of(world, S0)["calibration_agrees"]
    assert len(world.exported()) == 4


def test_other_storage_layouts_and_byte_strings_give_the_same_export(world, template):
    def repack(spec, path):
        with h5py.File(path, "r+") as file:
            file.attrs.update({k: np.bytes_(v.encode()) for k, v in file.attrs.items() if isinstance(v, str)})
            for group in (file[key][CAMERA] for key in spec.clip_keys):
                group.create_dataset("scene_flows", data=group.pop("scene_flows")[()], compression="gzip", shuffle=True)

    world.republish([[PLAIN, HOSTILE]], repack)
    for name, digest in world.build().outputs().items():
        if name.startswith(("wds", "tables/clips")):
            assert digest == template.outputs()[name]


def test_an_unreadable_flows_file_is_named_and_the_rest_goes_through_and_the_fix_heals(world):
    world.republish([[PLAIN, HOSTILE]], lambda spec, path: spec == PLAIN and path.write_bytes(b"not HDF5"))
    assert "1 clips or episodes break the contract" in world.cli("run", "0").stderr
    assert (world.states(), world.exported()) == ({S0: "done"}, HOSTILE.clip_ids)
    [broken] = world.json("lineage", S0, "--json")["unusable"]
    assert broken["id"] == PLAIN.uuid and "not a readable flows file" in broken["reason"]
    world.republish([[PLAIN]])
    assert world.build().exported() == sorted(PLAIN.clip_ids)


@pytest.mark.parametrize("name", ["joint_positions", f"{CAMERA}/scene_colors", f"{CAMERA}/initial_depth"])
def test_an_unreadable_array_costs_only_its_clip(world, name):
    def garble(clip):
        array = clip.pop(name)[()]
        dataset = clip.create_dataset(name, data=array, chunks=array.shape, compression="gzip")
        dataset.id.write_direct_chunk((0,) * array.ndim, b"not gzip")

    [broken] = spoil(world, garble).rows("SELECT * FROM clips WHERE NOT usable")
    assert broken["clip_id"] == PLAIN.clip_ids[1] and name.split("/")[-1] in broken["reason"]
    assert (world.states(), len(world.exported())) == ({S0: "done"}, 3)


def test_a_file_damaged_on_this_disk_is_not_blamed_on_the_release(world):
    world.cli("plan"), materialize(world.project(), "shard", S0)
    flip_byte(world.flows(PLAIN), 0)
    shutil.rmtree(world.home / "scans/learned")  # So the scan has to read the files.
    with pytest.raises(pw.DamagedError, match="changed after it was restored"):
        world.build(S0)
    assert len(world.build(S0).exported()) == 6


def drop_tracks(clip):
    for name in [name for name in clip[CAMERA] if name.startswith("scene")]:
        rewrite(clip[CAMERA], name, lambda array: array[:, :0])


def test_a_camera_with_no_tracks_leaves_a_home_that_exported_it_with_no_download(world, monkeypatch):
    world.set(keep="training")
    with monkeypatch.context() as earlier:
        earlier.setattr(ClipScan, "contract_problem", property(lambda clip: clip.problem))
        assert len(spoil(world, drop_tracks).exported()) == 4
    home = world.project().home
    home.save_record(S0, "clips", home.receipt(S0, "clips").model_copy(update={"format": 1}))
    (world.home / "receipts/release/home.format.json").unlink()
    world.part(S0).unlink()
    assert world.states() == {S0: "stale"}
    assert world.build().column("SELECT reason FROM clips WHERE NOT usable") == ["camera 20000001: it has no tracks"]
    assert (world.states(), len(world.exported())) == ({S0: "done"}, 3)


def test_run_status_and_subset_say_what_was_left_out_or_not_searched(built):
    for said in (built.cli("run", "1").stderr, built.cli("status").stdout):
        assert "1 clips have no readable trajectory, so are unverified and left out (--allow-unverified true" in said
    said = built.cli("subset", "--where", "true", "--out", "out").stderr
    assert "Searched 2 of 3 shards; 1 blocked." in said and "Taken out: 1 not confirmed by" in said


def test_reading_after_the_episode_was_closed_says_so(built):
    with pw.Dataset().episode(PLAIN.uuid) as episode:
        clip = episode.clips[0]
        camera = clip.cameras["20000001"]
    for read in (
        lambda: clip.joint_positions,
        lambda: camera.initial_rgb,
        lambda: episode.task,
        lambda: episode.clips[1].cameras,
    ):
        with pytest.raises(pw.PointWorldError, match="is closed"):
            read()


def test_unverified_and_tolerated_clips_are_listed_but_not_exported(built):
    built.set(misfit_share=0.25)
    unusable = built.build().rows("SELECT clip_id, verdict FROM clips WHERE NOT usable ORDER BY 1")
    assert [tuple(row.values()) for row in unusable] == [
        (SHIFTED.clip_ids[1], "misfit"),
        (*UNRECORDED.clip_ids, "unverified"),
    ]
    assert len(built.exported()) == len(EXPORTED) + 3
    assert [clip.key for clip in pw.Dataset().episode(SHIFTED.uuid).clips] == ["0:11", "10:21"]
    built.set(allow_unverified="true")
    assert built.build().column("SELECT clip_id FROM clips WHERE NOT usable") == [SHIFTED.clip_ids[1]]


def test_trajectory_folders_saved_on_windows_are_found(world):
    folder = world.trajectory(PLAIN).parent
    folder.rename(folder.with_name(folder.name.replace(":", "$1")))
    assert world.build().exported() == EXPORTED


def test_a_split_file_takes_both_spellings_and_an_include_list(built, tmp_path):
    listed = [PLAIN.clip_ids[0], f"{JITTERY.uuid}_flows-5:16"]
    built.set(split=split_file(tmp_path / "s.json", listed, include_clip_keys=[*listed, *SHORT.clip_ids]))
    labels = {
        row["clip_id"]: row["split"] for row in built.build().rows("SELECT * FROM clips WHERE split <> 'excluded'")
    }
    assert labels == {PLAIN.clip_ids[0]: "test", JITTERY.clip_ids[1]: "test", SHORT.clip_ids[0]: "train"}
    assert built.exported() == sorted(labels)


def test_the_reader(built):
    dataset = pw.Dataset(built.home)
    assert len(dataset.episodes()) == 6
    assert dataset.shard_of(SHIFTED.uuid) == S2
    with dataset.episode(PLAIN.uuid) as episode, h5py.File(built.flows(PLAIN), locking=False) as file:
        assert [clip.key for clip in episode.clips] == ["0:11", "5:16", "10:21", "15:26"]
        assert (episode.lab, episode.success, len(episode.canonical_timestamps)) == ("Alpha", True, 26)
        clip = episode.clips[2]
        camera = clip.cameras["20000001"]
        for reader, group in ((clip, file["10:21"]), (camera, file["10:21"][CAMERA])):
            for name in (name for name in group if not name.startswith(("camera", "initial_rgb"))):
                np.testing.assert_array_equal(getattr(reader, name), group[name][()], strict=True)
        assert (camera.initial_rgb.shape, camera.initial_rgb.dtype) == ((180, 320, 3), np.uint8)
        np.testing.assert_array_equal(dataset.calibration(PLAIN.uuid).extrinsics[camera.serial], camera.extrinsic)
    assert dataset.clip(f"{HOSTILE.uuid}_flows-5:16").episode.task == HOSTILE_TASK
    assert dataset.table("clips").groupby("shard_id").size().to_dict() == {S0: 6, S1: 5}
    with pytest.raises(pw.BlockedError):
        dataset.episode(SHIFTED.uuid)
    with pytest.raises(pw.PointWorldError, match="has no clip 1:12"):
        dataset.clip(f"{PLAIN.uuid}-1:12")


def test_the_reader_reads_an_array_only_when_asked(built):
    with h5py.File(built.flows(PLAIN), "r+") as file:
        del file["0:11"][CAMERA]["scene_flows"]
    camera = pw.Episode(built.flows(PLAIN)).clips[0].cameras["20000001"]
    assert camera.intrinsic.shape == (3, 3)
    with pytest.raises(pw.DamagedError, match="scene_flows"):
        _ = camera.scene_flows


@pytest.mark.slow
def test_the_public_api_and_read_only_commands_import_neither_dagster_nor_torch(built):
    code = """
import json, sys
from pointworld_assets import *
from pointworld_assets.cli.app import app
for arguments in json.loads(sys.argv[1]):
    assert not app(arguments, standalone_mode=False)
assert not {"dagster", "torch"} & set(sys.modules)
"""
    clip = PLAIN.clip_ids[0]
    commands = [["status"], ["plan"], ["query", "FROM clips"], ["lineage", clip], ["verify"], ["snapshot", "list"]]
    result = python(code, json.dumps([*commands, ["preview", clip, "-o", "x.png"]]))
    assert result.returncode == 0, result.stderr


def test_shards_written_with_other_columns_still_read(built):
    first, second = (built.home / f"tables/clips/{shard_id}.parquet" for shard_id in (S0, S1))
    pq.write_table(pq.read_table(first).drop_columns("grasps"), first)
    pq.write_table(pq.read_table(second).append_column("later", [[1] * 5]), second)
    rows = built.rows("SELECT * FROM clips")
    assert [(row["grasps"] is None, row["later"]) for row in rows] == [(True, None)] * 6 + [(False, 1)] * 5
