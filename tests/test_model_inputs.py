"""PointWorld's inputs, its metric, and the statistics for normalising."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pointworld_assets import (
    ClipDataset,
    ClipLoader,
    Dataset,
    GripperPoints,
    ModelInputs,
    SamplePoints,
    UsageError,
    score,
    stack,
)
from pointworld_assets.droid.fields import joined_cloud, project
from tests.folders import numbered_folder
from tests.test_batches import Compose
from tests.test_gripper import surface
from tests.world import EXPORTED, PLAIN, SHORT

FRAMES = np.arange(11)
STEP = 1 / 128
"""7.8 mm, which float16 holds exactly."""


def clip_of(flows, hidden=()):
    """One camera sees these tracks. A gripper of one point is at (0.5, 0.25, 0.75), and rises by 0.01 t² metres."""
    count = flows.shape[1]
    visible = np.ones((11, count), bool)
    for frame, track in hidden:
        visible[frame, track] = False
    path = np.array([0.5, 0.25, 0.75]) + np.outer(0.01 * FRAMES**2, [0, 0, 1]) - surface(1, [0])[0][0]
    camera = {
        "scene_flows": flows,
        "scene_colors": np.tile(np.array([255, 51, 0], np.uint8), (11, count, 1)),
        "scene_normals": np.tile(np.array([0, 60, -80], np.int8), (11, count, 1)),
        "scene_visibility": visible,
        "scene_depth_valid_mask": np.ones((11, count), bool),
    }
    return {f"camera_1_ext_{name}": array for name, array in camera.items()} | {
        "__key__": f"{PLAIN.clip_ids[0]}~1",
        "gripper_pose": np.hstack([path, np.tile([0, 0, 0, 1], (11, 1))]).astype(np.float32),
        "gripper_positions": np.zeros(11, np.float32),
        "gripper_open": FRAMES[:, None] < 4,
    }


def still(points, dtype=np.float16):
    return np.tile(np.array(points, dtype), (11, 1, 1))


@pytest.fixture(params=[np.float16, np.float32])
def tiny(request):
    """Only the first two tracks are kept. With the gripper's point, their mean is (0.25, 0.25, 0.25)."""
    flows = still([[0.25, 0, 0], [0, 0.5, 0], [0.25 + 1 / 1024, 0, 0], [0, 0, 0], [1, 1, 1]], request.param)
    flows[:, 1, 0] = STEP * FRAMES.clip(0, 4)  # It moves in frames 1 to 4, and is hidden in frame 2.
    flows[5, 3, 1] = -4
    return ModelInputs(3, 1)(clip_of(flows, hidden=[(2, 1), (0, 4)]))


def test_a_tiny_clips_features_are_those_worked_out_by_hand(tiny):
    rise, is_open = 0.5 + 0.01 * FRAMES**2, [1] * 4 + [0] * 7
    looks = [1, 0.2, 0, 0, 0.6, -0.8]
    expected = [
        [0, -0.25, -0.25, *looks, *is_open, *np.sqrt(0.25**2 + 0.25**2 + (rise + 0.25) ** 2)],
        [-0.25, 0.25, -0.25, *looks, *is_open, *np.sqrt(0.5**2 + 0.25**2 + (rise + 0.25) ** 2)],
        [0] * 31,
    ]
    np.testing.assert_allclose(tiny["scene_features"], expected, atol=1e-6)
    assert tiny["scene_flows"][10].round(5).tolist() == [[0, -0.25, -0.25], [-0.21875, 0.25, -0.25], [0, 0, 0]]
    assert np.argwhere(tiny["moved"]).tolist() == [[1, 1], [2, 1], [3, 1], [4, 1]]
    assert np.argwhere(~tiny["valid"][:, :2]).tolist() == [[2, 1]] and not tiny["valid"][:, 2].any()
    speeds = np.array([1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 19]) / 100
    gains = np.array([1, 1.5, 2, 2, 2, 2, 2, 2, 2, 1.5, 1]) / 100
    normal = surface(1, [0])[1][0, 0]
    robot = [
        [0.25, 0, z, 1, 0, 1, *normal, opened, 0, 0, speed, 0, 0, gain]
        for z, opened, speed, gain in zip(rise, is_open, speeds, gains, strict=True)
    ]
    np.testing.assert_allclose(tiny["robot_features"][:, 0], robot, atol=1e-6)
    np.testing.assert_allclose(tiny["to_world"], np.eye(4) + np.outer([0.25, 0.25, 0.25, 0], [0, 0, 0, 1]), atol=1e-6)


def test_a_tiny_clips_scores_are_those_worked_out_by_hand(tiny):
    """If nothing moves, the second point is off by 1, 3 and 4 steps as it moves, and then by 4 in six frames."""
    batch = stack([tiny])
    predicted = batch["scene_flows"][:, :1].repeat(11, axis=1)
    predicted[0, 0] = predicted[0, :, 2] = predicted[0, 2, 1] = np.nan  # None of these counts.
    scores = {name: column.tolist() for name, column in score(batch, predicted).items()}
    assert scores == {
        "clip_id": PLAIN.clip_ids[:1],
        "l2": [pytest.approx(32 * STEP / 19)],
        "l2_moved": [pytest.approx(8 * STEP / 3)],
        "l2_static": [pytest.approx(24 * STEP / 16)],
    }
    del tiny["moved"], tiny["to_world"]
    assert score([tiny], predicted)["l2_moved"].tolist() == scores["l2_moved"]
    predicted[0, 9, 0] = np.nan
    assert score(batch, predicted)["l2"].tolist() == [np.inf]
    with pytest.raises(UsageError, match=r"predicted has \(1, 10, 3, 3\)"):
        score(batch, predicted[:, 1:])
    with pytest.raises(UsageError, match="has no scene_flows"):
        score({"__key__": ["k"]}, predicted)


@pytest.mark.parametrize("augment", [False, True])
def test_a_clip_with_no_valid_point_is_all_padding_and_has_no_score(augment):
    inputs = ModelInputs(4, 2, augment=augment)(clip_of(still([[0, 0, 0]]), hidden=[(0, 0)]))
    assert inputs["scene_features"].shape == (4, 31) and not inputs["valid"].any()
    assert np.isfinite(inputs["robot_features"]).all()
    assert np.isnan(score([inputs], inputs["scene_flows"][None])["l2"]).all()


@given(st.integers(0, 2**32), st.sampled_from([0, 5, -5]))
def test_a_track_is_dropped_if_it_is_ever_over_3_m_from_the_centre(seed, offset):
    flows = (np.random.default_rng(seed).normal(0, 1.2, (11, 300, 3)) + offset).astype(np.float16)
    exact = flows.astype(np.float32)
    centre = np.vstack([exact[0], [0.5, 0.25, 0.75]]).mean(axis=0)
    inside = exact[:, (np.abs(exact - centre) <= 3).all(axis=(0, 2))]
    inputs = ModelInputs(300, 1)(clip_of(flows))
    assert 0 < inputs["valid"][0].sum() == inside.shape[1] < 300
    np.testing.assert_allclose(in_world(inputs, inputs["scene_flows"][:, inputs["valid"][0]]), inside, atol=1e-5)


def test_a_voxel_keeps_its_first_track_in_evaluation_and_any_in_training():
    clip = clip_of(still([[0.25, 0.01, 0.005 + n / 4096] for n in range(4)], np.float32))

    def kept(seed, augment):
        inputs = ModelInputs(4, 1, augment=augment)(clip, np.random.default_rng(seed))
        [point] = in_world(inputs, inputs["scene_flows"][0, inputs["valid"][0]])
        return round((float(point[2]) - 0.005) * 4096)

    assert {kept(seed, False) for seed in range(30)} == {0} and {kept(seed, True) for seed in range(30)} == {0, 1, 2, 3}


def in_world(inputs, points):
    return points @ inputs["to_world"][:3, :3].T + inputs["to_world"][:3, 3]


@pytest.fixture(scope="module")
def clips(template):
    """One with two cameras, and one with one."""
    whole = ClipDataset(template.home / "wds", split="test", keys=[PLAIN.clip_ids[1], SHORT.clip_ids[0]])
    return list(whole)


@settings(max_examples=60)
@given(st.integers(0, 1), st.integers(0, 2**32), st.sampled_from([40, 400]))
def test_augmented_points_project_onto_their_pixels_and_to_world_restores_them(clips, number, seed, n):
    whole, rng = clips[number], np.random.default_rng(seed)
    inputs = ModelInputs(n, 30, cameras=True, augment=True)(whole, rng)
    serials = sorted({name.split("_")[1] for name in whole if name.startswith("camera_")})
    for camera, serial in enumerate(serials):
        own = inputs["point_camera"] == camera
        stored = {name.partition("_ext_")[2]: array for name, array in whole.items() if serial in name}
        tracks, points = inputs["point_track"][own], inputs["scene_flows"][:, own]
        pixels = project(stored["scene_flows"][:, tracks], stored["extrinsic"], stored["intrinsic"])
        seen = project(points, inputs["extrinsic"][camera], inputs["intrinsic"][camera])
        np.testing.assert_allclose(seen, pixels, atol=0.01)
        np.testing.assert_allclose(seen[..., 2], pixels[..., 2], atol=1e-5)
        np.testing.assert_allclose(in_world(inputs, points), stored["scene_flows"][:, tracks], atol=1e-5)
        normals = unit(inputs["scene_features"][own, 6:9] @ inputs["to_world"][:3, :3].T)
        np.testing.assert_allclose(normals, unit(stored["scene_normals"][0, tracks] / 127), atol=1e-5)
        assert (
            inputs["valid"][:, own] == (stored["scene_visibility"] & stored["scene_depth_valid_mask"])[:, tracks]
        ).all()
    robot = GripperPoints(30)(whole)
    np.testing.assert_allclose(in_world(inputs, inputs["robot_flows"]), robot["robot_flows"], atol=1e-5)
    turned = unit(inputs["robot_normals"] @ inputs["to_world"][:3, :3].T)
    np.testing.assert_allclose(turned, robot["robot_normals"], atol=1e-5)

    real = inputs["valid"][0]
    gaps = np.linalg.norm(inputs["scene_flows"][0, real, None, None] - inputs["robot_flows"], axis=-1)
    np.testing.assert_allclose(inputs["scene_features"][real, 20:], gaps.min(axis=-1), atol=1e-5)
    assert (real == (inputs["point_track"] >= 0)).all() and real.sum() >= 20
    for name in ("scene_flows", "valid", "moved"):
        assert not inputs[name][:, ~real].any()
    assert not inputs["scene_features"][~real].any() and not inputs["extrinsic"][len(serials) :].any()
    off = inputs["scene_flows"] + (np.array([0, 0.1, 0]) @ np.linalg.inv(inputs["to_world"][:3, :3]).T)
    assert score([inputs], off[None])["l2"] == pytest.approx([0.1])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_the_grippers_pose_follows_the_scene(seed):
    clip, rng = clip_of(still([[0, 0, 0]])), np.random.default_rng(seed)
    clip["gripper_pose"][:, 3:] = unit(rng.normal(size=(11, 4)))
    inputs = ModelInputs(1, 500, augment=True)(clip, rng)
    posed = GripperPoints(500)({name: inputs[name] for name in GripperPoints.reads_fields})["robot_flows"]
    scale, flange = np.linalg.norm(inputs["to_world"][:3, 0]), inputs["gripper_pose"][:, None, :3]
    given, expected = (posed - flange)[3], (inputs["robot_flows"] - flange)[3] * scale
    assert np.linalg.norm(given[:, None] - expected, axis=-1).min(axis=0).mean() < 0.008
    np.testing.assert_allclose(given.T @ given / 500, expected.T @ expected / 500, atol=5e-5)


def test_augmenting_turns_scales_mirrors_recolours_and_cuts_out_away_from_the_gripper(clips):
    plain, cloud = ModelInputs(400, 30, cameras=True)(clips[0]), joined_cloud(clips[0])
    drawn = [ModelInputs(400, 30, True, True)(clips[0], np.random.default_rng(seed)) for seed in range(100)]
    matrices = np.array([one["to_world"][:3, :3] for one in drawn])
    assert 30 < (np.linalg.det(matrices) < 0).sum() < 70
    assert 0.9 <= 1 / matrices[:, 2, 2].max() < 0.92 and 1.08 < 1 / matrices[:, 2, 2].min() <= 1.1
    assert np.histogram(np.arctan2(matrices[:, 1, 0], matrices[:, 1, 1]), 6, (-np.pi, np.pi))[0].min() > 5
    counts = [one["valid"][0].sum() for one in drawn]
    assert max(counts) == plain["valid"][0].sum() > 1.1 * min(counts) and min(counts) >= max(counts) / 2

    def near_the_gripper(inputs):
        metres = inputs["scene_features"][inputs["valid"][0], 20:] * inputs["to_world"][2, 2]
        return (metres.min(axis=1) < 0.14).sum()

    assert min(map(near_the_gripper, drawn)) >= near_the_gripper(plain) - 1 > 10
    for one in drawn[:5]:
        first = one["point_camera"] == 0
        change = one["scene_features"][first, 3:6] - cloud.colours[0, one["point_track"][first]] / 255
        assert 0.005 < np.abs(change).mean() < 0.15 and one["scene_features"][:, 3:6].min() >= 0


def test_only_training_is_augmented_and_a_draw_follows_from_seed_epoch_and_key(built):
    def draws(split="train", epoch=0, augment=True, chain=lambda one: one, **options):
        options = {
            "batch_size": 1,
            "remainder": "uneven",
            "transform": chain(ModelInputs(50, 8, True, augment)),
        } | options
        loader = ClipLoader(built.home / "wds", split=split, **options)
        loader.set_epoch(epoch)
        batches = (batch for batch, _ in zip(loader, range(len(loader)), strict=False))
        return {sample["__key__"]: pickle.dumps(sample) for batch in batches for sample in batch}

    first = draws()
    assert first == draws(batch_size=3, workers=0, shuffle=False) == draws(chain=lambda one: Compose(one))
    for other in (draws(epoch=1), draws(seed=1), draws(augment=False)):
        assert first.items().isdisjoint(other.items())
    for evaluating in (
        {"split": "test"},
        {"split": "test", "endless": True},
        {"split": "val", "holdout": 0.99},
        {"evaluation": True},
        {"split": "test", "chain": lambda one: Compose(one)},
    ):
        assert draws(**evaluating) == draws(**evaluating, augment=False) != {}
    for sample in ClipDataset(built.home / "wds", split="test", transform=ModelInputs(50, 8, augment=True)):
        assert (sample["to_world"][:3, :3] == np.eye(3)).all()


def test_a_batch_has_fixed_shapes_and_its_scores_become_a_table(built):
    options = {"transform": ModelInputs(400, 20), "fields": ["lab"], "collate": stack, "remainder": "pad"}
    scores = []
    for split in ("train", "test"):
        for batch in ClipLoader(built.home / "wds", split=split, batch_size=3, **options):
            scores.append(score(batch, batch["scene_flows"] + [0.03, 0, 0.04]))
            assert batch.pop("lab") == [key.partition("+")[0] for key in batch.pop("__key__")]
            assert {name: array.shape[1:] for name, array in batch.items() if array.dtype == np.float32} == {
                "scene_flows": (11, 400, 3),
                "scene_features": (400, 31),
                "robot_flows": (11, 20, 3),
                "robot_normals": (11, 20, 3),
                "robot_features": (11, 20, 16),
                "gripper_pose": (11, 7),
                "gripper_positions": (11,),
                "to_world": (4, 4),
            }
            assert batch["valid"].shape == batch["moved"].shape == (3, 11, 400)
    Dataset().add_table("scores", scores)
    assert built.rows("SELECT clip_id, l2 FROM scores ORDER BY clip_id") == [
        {"clip_id": clip_id, "l2": pytest.approx(0.05)} for clip_id in EXPORTED
    ]


@pytest.mark.parametrize("transform", [ModelInputs(400, 20, cameras=True), SamplePoints(400, cameras=True)])
def test_statistics_leave_out_what_is_masked_and_do_not_move_the_loader(built, transform):
    fields = [
        "action_joint_velocity",
        "action_gripper_position",
        "commands_gripper_position",
        "joint_positions",
        "grasps",
    ]
    loader = ClipLoader(built.home / "wds", split="test", batch_size=2, fields=fields, transform=transform)
    whole, batches = stack(list(loader.dataset)), iter(loader)
    next(batches)
    state, found = loader.state_dict(), loader.statistics()
    assert loader.state_dict() == state and len(next(batches)) == 2
    expected = {
        "scene_flows": whole["scene_flows"][whole["valid"]],
        "action_joint_velocity": whole["action_joint_velocity"][whole["action_sent"]],
        "action_gripper_position": whole["action_gripper_position"][whole["action_sent"]],
        "commands_gripper_position": whole["commands_gripper_position"][whole["commands_sent"]],
        "joint_positions": whole["joint_positions"].reshape(-1, 7),
        "initial_rgb": whole["initial_rgb"][whole["camera_valid"]].reshape(-1, 3),
        "initial_depth": whole["initial_depth"][whole["initial_depth"] > 0],
        "grasps": whole["grasps"],
    }
    if "scene_features" in whole:
        expected["scene_features"] = whole["scene_features"][whole["valid"][:, 0]]
        assert found["robot_features"]["std"][3:6].tolist() == [1, 1, 1]  # The robot's colour never varies.
    for name, rows in expected.items():
        mean, std = rows.mean(axis=0, dtype=float), rows.std(axis=0, dtype=float)
        np.testing.assert_allclose(found[name]["mean"], mean.astype(np.float32), 1e-5, 1e-7, strict=True)
        np.testing.assert_allclose(found[name]["std"], np.where(std > 1e-6, std, 1), 1e-5, err_msg=name)
    assert found.keys().isdisjoint(["valid", "point_track", "to_world", "__key__"])


def test_a_field_that_is_all_masked_is_left_as_it_is_by_normalising(built):
    loader = ClipLoader(built.home / "wds", split="test", batch_size=1, keys=SHORT.clip_ids, fields=["action_joint_*"])
    with pytest.warns(UserWarning, match="Every value of action_joint_"):
        found = loader.statistics()["action_joint_position"]
    assert (found["mean"].tolist(), found["std"].tolist()) == ([0] * 7, [1] * 7)


@pytest.mark.parametrize("second", [GripperPoints(8), SamplePoints(8), ModelInputs(8)])
def test_a_transform_that_would_undo_its_work_is_refused(built, second):
    with pytest.raises(UsageError, match=r"cannot follow ModelInputs|Use one of them"):
        ClipDataset(built.home / "wds", split="test", transform=[ModelInputs(8), second])[0]


def test_statistics_of_some_clips_are_the_same_on_every_rank(tmp_path):
    def mean(clips, **options):
        loader = ClipLoader(folder, split="train", batch_size=1, **options)
        return loader.statistics(clips)["number"]["mean"].item()

    folder = numbered_folder(tmp_path, 40)
    assert mean(None) == 19.5 != mean(10) == mean(10, rank=1, world_size=2, workers=0)
    with pytest.raises(UsageError, match="at least 1"):
        mean(0)
    with pytest.raises(UsageError, match="samples that are dicts"):
        mean(1, transform=sorted)
