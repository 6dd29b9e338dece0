"""`wds/`, read as its users read it."""

import hashlib
import io
import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import webdataset
from xxhash import xxh3_64_hexdigest

from pointworld_assets.demo.replica import write_package
from pointworld_assets.tables.splits import EpisodeSplit
from tests.world import (
    EXPORTED,
    HOSTILE,
    JITTERY,
    PLAIN,
    S0,
    SHORT,
    flip_byte,
    folder_samples,
    split_file,
    tar_keys,
    tree,
)


def read_as_the_trainer_does(folder):
    keys = {}
    for split in ("train", "test"):
        tars = [str(tar) for tar in sorted((folder / split).glob(f"*{split}*.tar")) if tar.stat().st_size >= 1 << 20]
        keys[split] = (
            [s["__key__"] for s in webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8")] if tars else []
        )
        stated = sum(
            json.loads(path.read_text())[split]["processed_count"] for path in folder.glob("metadata_rank*.json")
        )
        assert stated == len(keys[split])
    return keys


def test_the_trainer_sees_every_usable_clip_in_its_split(built):
    assert read_as_the_trainer_does(built.home / "wds") == {
        "train": HOSTILE.clip_ids + JITTERY.clip_ids,
        "test": PLAIN.clip_ids + SHORT.clip_ids,
    }


def test_fields_are_numpy_saves_bytes_and_the_stored_jpeg(built):
    sample = folder_samples(built.home / "wds", "test")[0]
    expected = {"__key__": PLAIN.clip_ids[0]}

    def add(name, item):
        if name.endswith("initial_rgb"):
            expected[f"{name.replace('/', '_')}.jpg"] = item[0].tobytes()
        elif isinstance(item, h5py.Dataset) and name not in ("joint_velocities", "joint_torques"):
            np.save(saved := io.BytesIO(), item[()])
            expected[f"{name.replace('/', '_')}.npy"] = saved.getvalue()

    with h5py.File(built.flows(PLAIN)) as file:
        file["0:11"].visititems(add)
    assert sample == expected
    assert len(sample) == 23


def test_tars_roll_over_at_their_limit_and_the_index_locates_every_member(world):
    world.republish([[replace(PLAIN, tracks=1500)]])
    world.set(tar_size="1.6MB")
    tars = sorted((world.build().home / "wds/test").iterdir())
    assert [tar.stat().st_size <= 1_600_000 for tar in tars] == [True, True]
    indexed = []
    for tar in tars:
        content = tar.read_bytes()
        for line in map(json.loads, (world.home / f"wds/index/{tar.name}.jsonl").read_text().splitlines()[1:]):
            indexed.append({"__key__": line["key"]})
            for member in line["members"]:
                indexed[-1][member["field"]] = found = content[member["offset"] :][: member["size"]]
                assert xxh3_64_hexdigest(found) == member["xxh3"]
    assert indexed == folder_samples(world.home / "wds")
    world.set(tar_size="1GB")
    assert len(list((world.build().home / "wds/test").iterdir())) == 1


def test_tars_are_byte_reproducible(world, template):
    assert tree(world.build().home / "wds") == tree(template.home / "wds")


def test_the_episode_split_is_a_fixed_function_of_the_uuid():
    labels = [EpisodeSplit(0.2).label(f"{replace(PLAIN, number=n).uuid}-0:11") for n in range(5000)]
    assert 0.18 < labels.count("test") / 5000 < 0.22
    for spec in (PLAIN, HOSTILE, JITTERY, SHORT):
        in_test_half = hashlib.sha256(spec.uuid.encode()).digest()[0] < 128
        assert {EpisodeSplit(0.5).label(clip) for clip in spec.clip_ids} == {"test" if in_test_half else "train"}


def test_test_clips_that_share_frames_with_train_clips_are_counted(built, tmp_path):
    # Only 15:26 stays train. It overlaps 5:16 and 10:21, but not 0:11.
    built.set(split=split_file(tmp_path / "split.json", PLAIN.clip_ids[:3]))
    assert "3 test clips; 2 test clips share frames" in built.cli("run", "0-1").stderr
    assert (tar_keys(built.home / "wds", "test"), built.exported()) == (PLAIN.clip_ids[:3], EXPORTED)


@pytest.mark.dagster
def test_the_confidence_file_is_optional_and_goes_where_the_evaluation_looks(built):
    assert "confidence/package.tar.zst.part-0000 is missing" in built.cli("run", "--confidence", status=1).stderr
    write_package(built.hub, "droid/confidence", [("droid/confidence/expert_confidence-seed=42.h5", b"scores")])
    built.cli("run", "--confidence")
    target = built.home / "wds/test/expert_confidence-seed=42.h5"
    flip_byte(target), built.cli("verify", status=1), built.cli("run", S0)
    assert target.read_bytes() == b"scores"
