"""Our model of the gripper."""

import numpy as np
import pytest

from pointworld_assets import ClipDataset, GripperPoints, UsageError
from tests.conftest import SHARED

UNTURNED = [0, 0, 0, 0, 0, 0, 1.0]


def surface(n, angles, pose=UNTURNED):
    sample = {"gripper_pose": np.tile(pose, (len(angles), 1)), "gripper_positions": np.array(angles)}
    placed = GripperPoints(n)(sample)
    return placed["robot_flows"], placed["robot_normals"]


@pytest.mark.one_quick_case
@pytest.mark.parametrize("n", [1000, 4000])
def test_it_lies_within_5_mm_of_nvidias_model_each_way_at_every_angle(n):
    if not (SHARED / "gripper_reference.npz").exists():
        pytest.skip("no reference beside the checkout")
    reference = np.load(SHARED / "gripper_reference.npz")
    for ours, theirs in zip(surface(n, reference["angles"])[0], reference["points"], strict=True):
        distances = np.linalg.norm(ours[:, None] - theirs, axis=-1)
        assert max(distances.min(axis=0).mean(), distances.min(axis=1).mean()) < 0.005


def test_the_fingers_open_along_the_flanges_y_and_close_in_parallel():
    (opened, closed), normals = surface(2000, [0, 0.725])
    is_pad = opened[:, 2] > 0.13
    assert np.abs(opened[is_pad, 1]).min() == pytest.approx(0.0395, abs=1e-4)
    assert np.abs(closed[is_pad, 1]).min() < 0.001 and closed[:, 2].max() == pytest.approx(0.1703, abs=1e-4)
    np.testing.assert_allclose(normals[0, is_pad], normals[1, is_pad], atol=1e-6)
    is_base = opened[:, 2] < 0.04
    np.testing.assert_array_equal(opened[is_base], closed[is_base])
    assert ((opened[is_base] - [0, 0, 0.02]) * normals[0, is_base]).sum(axis=-1).min() > 0
    np.testing.assert_allclose(np.linalg.norm(normals, axis=-1), 1, atol=1e-6)


def test_it_follows_the_flange():
    [[points], [normals]] = surface(50, [0.3])
    quarter_about_x = [np.sqrt(0.5), 0, 0, np.sqrt(0.5)]
    [[placed], [turned]] = surface(50, [0.3], [1, 2, 3, *quarter_about_x])
    np.testing.assert_allclose(placed, points[:, [0, 2, 1]] * [1, -1, 1] + [1, 2, 3], atol=1e-6)
    np.testing.assert_allclose(turned, normals[:, [0, 2, 1]] * [1, -1, 1], atol=1e-6)


@pytest.mark.parametrize("n", [1, 7, 200])
def test_as_a_transform_it_reads_what_it_needs(built, n):
    sample = ClipDataset(built.home / "wds", split="test", transform=GripperPoints(n))[0]
    assert [(sample[name].shape, sample[name].dtype) for name in ("robot_flows", "robot_normals")] == 2 * [
        ((11, n, 3), np.float32)
    ]
    with pytest.raises(UsageError, match="needs the fields gripper_pose"):
        GripperPoints(n)({"__key__": "k"})
    with pytest.raises(UsageError, match="whole number"):
        GripperPoints(n / 2)
