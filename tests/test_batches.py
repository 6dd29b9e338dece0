"""A validation share, chosen keys, and batches of fixed size."""

import itertools
import json
import pickle
import warnings
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from pointworld_assets import ClipDataset, ClipLoader, Dataset, SamplePoints, UsageError, stack
from pointworld_assets.demo.episodes import EpisodeSpec
from pointworld_assets.droid.fields import by_camera, joined_cloud
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.tables.splits import EpisodeSplit
from pointworld_assets.training.index import TarIndex
from pointworld_assets.training.tars import Payload, TrainingWriter
from pointworld_assets.workspace.files import Staging
from tests.folders import numbered_folder
from tests.world import HOSTILE, JITTERY, S0, SHORT, flip_byte


def keys(folder, **options):
    return [sample["__key__"] for sample in ClipDataset(folder, fields=[], **options)]


@pytest.fixture
def episodes(tmp_path):
    """Two clips of each of 200 episodes."""
    with Staging(tmp_path, tmp_path / "staging") as staging:
        with TrainingWriter(staging, "", "part", 0, 10**9) as tars:
            for number in range(200):
                for clip_id in EpisodeSpec("Lab", number, frames=16).clip_ids:
                    tars.add("train", clip_id, [Payload("label.txt", [b"text"])])
        staging.publish()
    return tmp_path


def test_a_holdout_is_whole_episodes_and_only_grows_with_its_share(episodes):
    train, val = (keys(episodes, split=split, holdout=0.2) for split in ("train", "val"))
    assert sorted(train + val) == sorted(keys(episodes, split="train")) and 50 < len(val) < 110
    assert set(map(episode_of, train)).isdisjoint(map(episode_of, val))
    assert set() < set(keys(episodes, split="val", holdout=0.05)) < set(val)
    assert keys(episodes, split="val", holdout=0.2, keys=val[:3] + train[:3]) == val[:3]
    assert not all(map(EpisodeSplit(0.2).tests_all_of, map(episode_of, val)))
    for wrong in ({"split": "val"}, {"split": "train", "holdout": 5}):
        with pytest.raises(UsageError, match="holdout"):
            ClipDataset(episodes, **wrong)


def test_holdout_and_keys_are_part_of_the_state(episodes):
    every = keys(episodes, split="train")
    options = [{}, {"holdout": 1e-9}, {"keys": every}, {"keys": every[:4]}, {"keys": every[4:8]}]
    loaders = [ClipLoader(episodes, split="train", batch_size=1, **one) for one in options]
    for one, other in itertools.permutations(loaders, 2):
        with pytest.raises(UsageError, match=r"holdout|keys"):
            one.load_state_dict(json.loads(json.dumps(other.state_dict())))
    ClipLoader(episodes, split="train", batch_size=1, keys=every[3::-1]).load_state_dict(loaders[3].state_dict())


def test_keys_take_a_querys_result_and_tell_of_those_not_there(built):
    result = Dataset().query("SELECT lab, clip_id FROM clips WHERE usable AND start_frame = 0")
    with pytest.warns(UserWarning, match="2 of the keys are not in train/"):
        assert keys(built.home / "wds", split="train", keys=result) == [HOSTILE.clip_ids[0], JITTERY.clip_ids[0]]
    assert keys(built.home / "wds", split="train", keys=[f"{HOSTILE.uuid}_flows"]) == HOSTILE.clip_ids


def test_points_come_from_all_cameras_valid_ones_first_and_are_padded(built):
    for whole in ClipDataset(built.home / "wds", split="test"):
        views = by_camera(whole).values()
        tracks = {
            view["scene_flows"][:, n].astype(np.float32).tobytes(): (
                view["scene_colors"][:, n].tobytes(),
                (view["scene_visibility"] & view["scene_depth_valid_mask"])[:, n].tobytes(),
            )
            for view in views
            for n in range(view["scene_flows"].shape[1])
        }
        count = sum(view["scene_flows"].shape[1] for view in views)
        at_first = sum(valid[0] for _, valid in tracks.values())
        assert 0 < at_first < count
        assert SamplePoints(at_first)(whole, np.random.default_rng(0))["valid"][0].all()
        drawn = SamplePoints(count + 5)(whole, np.random.default_rng(0))
        flows, colours, valid = drawn["scene_flows"], drawn["scene_colors"], drawn["valid"]
        assert {flows[:, n].tobytes(): (colours[:, n].tobytes(), valid[:, n].tobytes()) for n in range(count)} == tracks
        assert not valid[:, count:].any() and not flows[:, count:].any()


def test_tracks_that_get_hidden_are_drawn_as_often_as_the_others(built):
    whole = ClipDataset(built.home / "wds", split="test")[0]
    valid = joined_cloud(whole).valid
    share = valid[:, valid[0]].all(axis=0).mean()
    drawn = np.hstack([SamplePoints(50)(whole, np.random.default_rng(seed))["valid"] for seed in range(60)])
    assert drawn[0].all() and 0.3 < share < 0.7
    assert drawn.all(axis=0).mean() == pytest.approx(share, abs=0.03)


def test_a_draw_depends_on_the_seed_the_epoch_and_the_key_alone(built):
    def draws(epoch=0, **options):
        options = {"batch_size": 1, "remainder": "uneven", "evaluation": False, "transform": SamplePoints(8)} | options
        loader = ClipLoader(built.home / "wds", split="test", **options)
        loader.set_epoch(epoch)
        return {sample["__key__"]: sample["scene_flows"].tobytes() for batch in loader for sample in batch}

    first = draws()
    assert (
        first
        == draws(batch_size=3, workers=0, shuffle=False)
        == draws(rank=0, world_size=2) | draws(rank=1, world_size=2)
    )
    assert draws(keys=SHORT.clip_ids).items() < first.items()
    assert first.items().isdisjoint(draws(epoch=1).items()) and first.items().isdisjoint(draws(seed=1).items())
    assert draws(transform=lambda sample, rng: SamplePoints(8)(sample, rng)) == first
    own = np.random.default_rng()
    assert ClipDataset(built.home / "wds", split="test", transform=lambda sample, rng=own: rng)[0] is own


def test_a_batch_has_fixed_names_and_shapes_and_other_fields_are_not_read(built):
    [tar] = (built.home / "wds/test").glob(f"{S0}*")
    flip_byte(tar, next(m.offset for m in TarIndex(tar)[0].members if "initial_depth" in m.field) + 200)
    options = {"transform": SamplePoints(64), "fields": ["gripper_pose"], "remainder": "pad", "collate": stack}
    for batch in ClipLoader(built.home / "wds", split="test", batch_size=3, **options):
        assert len(batch.pop("__key__")) == 3
        assert {name: (array.shape, array.dtype.name) for name, array in batch.items()} == {
            "__padding__": ((3,), "bool"),
            "gripper_pose": ((3, 11, 7), "float32"),
            "scene_flows": ((3, 11, 64, 3), "float32"),
            "scene_colors": ((3, 11, 64, 3), "uint8"),
            "scene_normals": ((3, 11, 64, 3), "int8"),
            "valid": ((3, 11, 64), "bool"),
        }
        assert all(array.flags.writeable and array.flags.c_contiguous for array in batch.values())
    for samples in ([{"a": np.zeros(1)}, {"a": np.zeros(2)}], [{"a": 1}, {"b": 1}]):
        with pytest.raises(UsageError, match="SamplePoints"):
            stack(samples)


def test_cameras_are_stacked_without_serials_and_each_point_names_its_track(built):
    whole = {sample["__key__"]: sample for sample in ClipDataset(built.home / "wds", split="test")}
    options = {"transform": SamplePoints(250, cameras=True), "collate": stack, "evaluation": True}
    [batch] = ClipLoader(built.home / "wds", split="test", batch_size=len(whole), **options)
    assert batch["initial_rgb"].shape[1:] == (2, 180, 320, 3) and not [name for name in batch if "_ext_" in name]
    for n, key in enumerate(batch["__key__"]):
        views = list(by_camera(whole[key]).values())
        assert batch["camera_valid"][n].tolist() == [True, key not in SHORT.clip_ids]
        for name in ("initial_rgb", "initial_depth", "intrinsic", "extrinsic"):
            np.testing.assert_array_equal(batch[name][n, : len(views)], [view[name] for view in views])
            assert not batch[name][n, len(views) :].any()
        for point, (camera, track) in enumerate(zip(batch["point_camera"][n], batch["point_track"][n], strict=True)):
            expected = views[camera]["scene_flows"][:, track] if camera >= 0 else 0
            np.testing.assert_array_equal(batch["scene_flows"][n, :, point], expected)
        assert (batch["point_track"][n] == -1).any() == (key in SHORT.clip_ids)


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, sample):
        return reduce(lambda value, transform: transform(value), self.transforms, sample)


def shifted(sample, rng):
    return sample | {"scene_flows": sample["scene_flows"] + rng.random()}


def test_inside_a_chain_it_draws_the_same_points(built):
    def points(transform, epoch, **options):
        dataset = ClipDataset(built.home / "wds", split="test", transform=transform, seed=3, **options)
        dataset.set_epoch(epoch)
        return pickle.loads(pickle.dumps(dataset))[1]["scene_flows"].tobytes()

    chain = Compose(dict, SamplePoints(8), dict)
    assert points(chain, 1, fields=["gripper_pose"]) == points(SamplePoints(8), 1) != points(chain, 2)
    listed = [SamplePoints(8), shifted]
    assert points(listed, 1, fields=[]) == points(listed, 1) != points(chain, 1)
    with pytest.raises(UsageError, match="reads_fields"):
        ClipDataset(built.home / "wds", split="test", fields=[], transform=lambda sample: chain(sample))[0]


@pytest.mark.parametrize(("count", "batch_size", "ranks"), [(10, 4, 1), (9, 4, 2), (13, 2, 3), (3, 1, 2), (1, 4, 2)])
def test_an_evaluation_gives_each_sample_once_with_the_same_draws_at_every_pass(tmp_path, count, batch_size, ranks):
    folder, seen, lengths = numbered_folder(tmp_path, count), [], set()
    for rank in range(ranks):
        options = {
            "rank": rank,
            "world_size": ranks,
            "transform": lambda sample, rng: (sample["__key__"], rng.random()),
        }
        loader = ClipLoader(folder, split="train", batch_size=batch_size, evaluation=True, **options)
        first = list(loader)
        next(iter(loader), None), loader.set_epoch(7)
        assert list(loader) == first and len(first) == len(loader) and all(0 < len(b) <= batch_size for b in first)
        seen += [key for batch in first for key, _ in batch]
        lengths.add(len(loader))
    assert sorted(seen) == sorted(f"k{n}" for n in range(count))
    assert len(lengths) == 1 or count < 2 * ranks


def test_what_a_split_loses_is_warned_of(built):
    wds = built.home / "wds"
    share = next(n / 200 for n in range(1, 200) if keys(wds, split="val", holdout=n / 200))
    [lab] = {key.partition("+")[0] for key in keys(wds, split="val", holdout=share)}
    with pytest.warns(UserWarning, match=f"takes every episode of {lab} out of training"):
        ClipDataset(wds, split="train", holdout=share)
    with warnings.catch_warnings(action="error"):
        ClipLoader(wds, split="train", batch_size=2), ClipLoader(wds, split="test", batch_size=2)


def test_keys_come_from_a_column_or_an_index(built):
    frame = pd.DataFrame({"episode_uuid": HOSTILE.uuid, "clip_id": HOSTILE.clip_ids[:1], "loss": 0.5})
    table, indexed = pa.Table.from_pandas(frame), frame.set_index("clip_id")
    both = frame.set_index(["episode_uuid", "clip_id"])
    for given in (table, table["clip_id"], indexed, indexed["loss"], both, frame.set_index("episode_uuid")["clip_id"]):
        assert keys(built.home / "wds", split="train", keys=given) == HOSTILE.clip_ids[:1]
    with pytest.raises(UsageError, match="no column or index"):
        keys(built.home / "wds", split="train", keys=table.select(["loss"]))
