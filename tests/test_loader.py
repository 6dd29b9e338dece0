import json
import os
import pickle
import shutil
from functools import cache
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pointworld_assets import ClipDataset, ClipLoader, DamagedError, Dataset, UsageError
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.training.loader import permutation
from pointworld_assets.training.tars import Payload, TrainingWriter
from pointworld_assets.workspace.files import Staging
from tests.folders import numbered_folder
from tests.world import PLAIN, flip_byte

pytestmark = pytest.mark.filterwarnings("ignore:.*make no batch")

counts, seeds, workers = st.sampled_from([1, 5, 12, 13, 24, 37]), st.integers(0, 2**64), st.integers(0, 3)
remainders = st.sampled_from(["drop", "pad", "uneven"])
sizes_of_12 = st.sampled_from([1, 2, 3, 4, 6, 12])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda count: numbered_folder(tmp_path_factory.mktemp("numbered"), count))


def ranks(folder, world_size, batch_size, state=None, **options):
    loaders = [
        ClipLoader(folder, split="train", batch_size=batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps(loaders, most=None):
    """Global batches, with padding as -1."""
    batches = zip(*(islice(loader, most) for loader in loaders), strict=True)
    return [[-1 if s.get("__padding__") else int(s["number"][0]) for batch in step for s in batch] for step in batches]


def flat(batches):
    return [number for batch in batches for number in batch]


@given(counts, seeds, sizes_of_12, workers, remainders)
def test_global_batches_do_not_depend_on_ranks_or_workers(folder, count, seed, world_size, workers, remainder):
    alone = ranks(folder(count), 1, 12, seed=seed, remainder=remainder, workers=0)
    many = ranks(folder(count), world_size, 12 // world_size, seed=seed, remainder=remainder, workers=workers)
    for _ in range(2):
        assert steps(many) == steps(alone)


@given(counts, seeds, st.integers(1, 9), st.integers(1, 4), remainders)
def test_an_epoch_has_each_sample_once_and_equal_steps_on_all_ranks(folder, count, seed, world_size, size, remainder):
    loaders = ranks(folder(count), world_size, size, seed=seed, remainder=remainder)
    batches, full = steps(loaders), size * world_size
    real = [number for number in flat(batches) if number >= 0]
    assert {len(loader) for loader in loaders} == {len(batches)}
    assert len(real) == len(set(real)) == (count // full * full if remainder == "drop" else count)
    assert all(len(batch) == full for batch in (batches[:-1] if remainder == "uneven" else batches))


@given(st.sampled_from([12, 13, 24, 37]), seeds, sizes_of_12, sizes_of_12, workers, remainders, st.integers(0, 8))
def test_resuming_on_any_world_size_continues_the_order_across_epochs(
    folder, count, seed, before, after, workers, remainder, stop
):
    options = {"seed": seed, "remainder": remainder, "endless": True, "workers": workers}
    uninterrupted = steps(ranks(folder(count), 1, 12, **options), 9)
    first = ranks(folder(count), before, 12 // before, **options)
    received = steps(first, stop)
    [state] = {json.dumps(loader.state_dict()) for loader in first}
    assert len(state) < 200
    assert (
        received + steps(ranks(folder(count), after, 12 // after, json.loads(state), **options), 9 - stop)
        == uninterrupted
    )


@given(
    counts,
    seeds,
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.data(),
)
def test_resuming_with_another_global_batch_repeats_and_loses_nothing(folder, count, seed, before, after, data):
    first = ranks(folder(count), *before, seed=seed, remainder="uneven")
    received = steps(first, data.draw(st.integers(0, len(first[0]))))
    resumed = ranks(folder(count), *after, first[0].state_dict(), seed=seed, remainder="uneven")
    for loader in resumed:
        loader.set_epoch(0)
    assert flat(received + steps(resumed)) == permutation(count, seed, 0).tolist()
    assert {loader.epoch for loader in resumed} == {1}


def test_each_epoch_has_its_own_full_shuffle_which_never_changes(folder):
    [loader] = ranks(folder(37), 1, 37)
    first, second = flat(steps([loader])), flat(steps([loader]))
    assert sorted(first) == sorted(second) == flat(steps(ranks(folder(37), 1, 37, shuffle=False))) == list(range(37))
    assert first != second
    loader.set_epoch(0)
    assert flat(steps([loader])) == first
    # Saved states depend on this order.
    assert first[:8] == [0, 30, 18, 22, 5, 6, 33, 3]
    assert abs(np.corrcoef(permutation(10_000, 0, 0), np.arange(10_000))[0, 1]) < 0.05


def test_resuming_reads_only_what_it_yields(folder, monkeypatch):
    [loader] = ranks(folder(37), 1, 2, workers=0)
    loader.load_state_dict(loader.state_dict() | {"position": 34})
    read, real = [], StoredSample.read
    monkeypatch.setattr(StoredSample, "read", lambda self, members: read.append(self.key) or real(self, members))
    assert [sample["__key__"] for batch in loader for sample in batch] == read
    assert len(read) == 2


def test_state_is_refused_for_other_data_but_not_for_a_copy(folder, tmp_path):
    state = ranks(folder(12), 1, 2)[0].state_dict() | {"position": 4}
    assert ranks(shutil.copytree(folder(12), tmp_path / "copy"), 1, 2, state)[0].state_dict() == state
    for other, options in ((folder(13), {}), (numbered_folder(tmp_path / "b", 12, 5), {}), (folder(12), {"seed": 1})):
        with pytest.raises(UsageError, match="other data or another order"):
            ranks(other, 1, 2, state, **options)
    with pytest.raises(UsageError, match="not a ClipLoader's state"):
        ranks(folder(12), 1, 2, {"step": 3})


def test_a_damaged_sample_names_its_tar_and_key_and_is_not_counted(tmp_path):
    tar = numbered_folder(tmp_path, 12) / "train/part001-train-00000.tar"
    flip_byte(tar, TarIndex(tar)[1].members[0].offset + 130)
    [loader] = ranks(tmp_path, 1, 2, shuffle=False)
    with pytest.raises(DamagedError, match=r"part001-train-00000\.tar is damaged in k8"):
        list(loader)
    assert loader.state_dict()["position"] == 8
    assert len(list(ranks(tmp_path, 1, 2, fields=["label"])[0])) == 6
    tar.unlink()
    with pytest.raises(DamagedError, match="should have 12 train samples"):
        ranks(tmp_path, 1, 2)


def test_real_clips_decode_with_fields_transform_and_collate(built):
    clip = Dataset().clip(PLAIN.clip_ids[0])
    dataset = pickle.loads(pickle.dumps(ClipDataset(built.home / "wds", split="test")))
    sample, camera = dataset[0], clip.cameras["20000002"]
    assert (len(dataset), len(sample), sample["__key__"]) == (5, 23, clip.id)
    for name in ("scene_flows", "scene_visibility", "initial_rgb"):
        np.testing.assert_array_equal(sample[f"camera_20000002_ext_{name}"], getattr(camera, name), strict=True)
    assert all(value.flags.writeable and value.flags.aligned for name, value in sample.items() if name != "__key__")
    options = {"fields": ["joint_positions", "*_intrinsic"], "transform": sorted, "collate": tuple, "shuffle": False}
    names = ["__key__", "camera_20000001_ext_intrinsic", "camera_20000002_ext_intrinsic", "joint_positions"]
    assert next(iter(ClipLoader(built.home / "wds", split="test", batch_size=2, **options))) == (names, names)
    with pytest.raises(UsageError, match="no field 'joints'"):
        ClipDataset(built.home / "wds", split="test", fields=["joints"])[0]


def test_a_loader_that_would_yield_nothing_warns(folder):
    with pytest.warns(UserWarning, match="5 train samples make no batch of 3 x 2"):
        ranks(folder(5), 2, 3)


def test_no_file_stays_open(folder):
    before = len(os.listdir("/proc/self/fd"))
    dataset = ClipDataset(folder(37), split="train")
    assert [sample["label"] for sample in dataset] == ["text"] * 37
    assert len(os.listdir("/proc/self/fd")) <= before


def test_rank_and_world_size_come_from_torchruns_variables(folder):
    os.environ.update(RANK="2", WORLD_SIZE="3")
    assert steps([ClipLoader(folder(12), split="train", batch_size=2, shuffle=False)]) == [[4, 5], [10, 11]]


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"rank": 1}, {"remainder": "keep"}, {"split": "val"}, {"batch_size": 9, "endless": True}],
)
def test_wrong_arguments_are_refused(folder, options):
    with pytest.raises(UsageError):
        ClipLoader(folder(5), **{"split": "train", "batch_size": 1} | options)


def keys(batches):
    return [sample["__key__"] for batch in batches for sample in batch]


@pytest.mark.parametrize("count", [12, 13])
def test_an_epoch_is_over_once_its_last_batch_is_handed_out(folder, count):
    [taking], [exhausting] = ranks(folder(count), 1, 2), ranks(folder(count), 1, 2)
    for epoch in range(4):
        assert keys(islice(taking, len(taking))) == keys(exhausting) != []
        assert taking.epoch == epoch + 1
    assert keys(ranks(folder(count), 1, 2, taking.state_dict())[0]) == keys(exhausting)


@pytest.mark.parametrize("saved_by_format_1", [False, True])
def test_the_set_epoch_loop_resumes_from_a_state_saved_with_an_epochs_last_batch(folder, saved_by_format_1):
    def loop(loader):
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            yield from ((epoch, keys([batch]), loader.state_dict()) for batch in loader)

    whole = list(loop(ranks(folder(12), 1, 2)[0]))
    state = whole[4][2] | {"position": 12} if saved_by_format_1 else whole[5][2]
    assert list(loop(ranks(folder(12), 1, 2, state)[0])) == whole[6:]


@pytest.mark.parametrize("options", [{}, {"keys": ["k1", "k2", "k3", "k4"]}, {"holdout": 0.1}, {"evaluation": True}])
def test_a_state_has_the_same_keys_at_every_step(folder, options):
    [loader] = ranks(folder(12), 1, 2, **options)
    fresh = loader.state_dict().keys()
    assert all(loader.state_dict().keys() == fresh for _ in range(2) for _ in loader)


def test_an_evaluation_that_was_saved_after_a_pass_gives_a_whole_pass_again(folder):
    [loader] = ranks(folder(12), 1, 2, evaluation=True)
    whole = keys(loader)
    [resumed] = ranks(folder(12), 1, 2, loader.state_dict(), evaluation=True)
    resumed.set_epoch(0)
    assert keys(resumed) == whole


def test_restart_begins_each_pass_at_the_epochs_start_unless_a_state_was_just_loaded(folder):
    for restart, seen in ((False, 8), (True, 12)):
        [loader] = ranks(folder(12), 1, 2, restart=restart)
        list(islice(loader, 2))
        state = loader.state_dict()
        assert len(keys(loader)) == seen
    loader.load_state_dict(state)
    assert len(keys(islice(loader, 3))) == 6
    assert (loader.epoch, len(keys(loader))) == (0, 12)


def test_the_rank_is_settled_when_it_is_first_needed(folder):
    early = ClipLoader(folder(12), split="train", batch_size=2, shuffle=False)
    assert len(early) == 6
    os.environ.update(WORLD_SIZE="2", LOCAL_RANK="1")
    late = ClipLoader(folder(12), split="train", batch_size=2, shuffle=False)
    with pytest.raises(UsageError, match="does not know its own"):
        next(iter(late))
    os.environ.update(RANK="1")
    assert steps([early]) == steps([late]) == [[2, 3], [6, 7], [10, 11]]


def image_folder(folder, field, content):
    with Staging(folder, folder / "staging") as staging:
        with TrainingWriter(staging, "", "part", 0, 10**9) as tars:
            tars.add("train", "k", [Payload(field, [content])])
        staging.publish()
    return ClipDataset(folder, split="train")


@pytest.mark.parametrize("kind", ["png", "tiff", "pgm"])
def test_16_bit_images_keep_their_values(tmp_path, kind):
    Image.fromarray(np.array([[0, 200, 900, 2500]], np.uint16)).save(tmp_path / f"depth.{kind}")
    dataset = image_folder(tmp_path, f"depth.{kind}", (tmp_path / f"depth.{kind}").read_bytes())
    assert dataset[0]["depth"].tolist() == [[0, 200, 900, 2500]]


def test_what_decoding_cannot_keep_is_said(tmp_path):
    with pytest.raises(DamagedError, match="16 bits in each"):
        image_folder(tmp_path / "a", "ppm", b"P6 1 1 65535\n" + bytes(range(6)))[0]
    Image.new("RGBA", (1, 1), (1, 2, 3, 4)).save(tmp_path / "x.png")
    with pytest.warns(UserWarning, match="alpha"):
        image_folder(tmp_path / "b", "png", (tmp_path / "x.png").read_bytes())[0]
