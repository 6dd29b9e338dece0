"""Fetching from Python, with no command line."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

from pointworld_assets import BlockedError, Dataset, PointWorldError, UsageError
from pointworld_assets.droid.flows import Episode
from tests.test_finding import parts
from tests.world import (
    DRAWER,
    JITTERY,
    PLAIN,
    S0,
    S1,
    S2,
    SETTLED,
    SHIFTED,
    UNRECORDED,
    folder_samples,
    python,
    tar_keys,
)


def test_fetching_one_episode_into_a_new_home(world, hub, bucket, annotated):
    dataset = Dataset(world.home)
    assert list(dataset.query(f"SELECT episode_uuid FROM inventory WHERE {DRAWER} ORDER BY 1").episode_uuid) == [
        PLAIN.uuid,
        JITTERY.uuid,
    ]
    with pytest.warns(UserWarning, match="no shard has been run"):
        assert dataset.table("clips").empty
    assert [clip.id for clip in dataset.fetch(JITTERY.uuid).clips] == JITTERY.clip_ids
    assert parts(hub) == [S1]
    clip = dataset.clip(JITTERY.clip_ids[1])
    assert clip.trajectory_rows == [15, 18, 20, *range(24, 46, 3)]
    assert clip.instructions == ["Close the Drawer"]
    with h5py.File(world.trajectory(JITTERY)) as file:
        assert np.array_equal(clip.actions["joint_velocity"], file["action/joint_velocity"][15:46])
    assert Image.open(io.BytesIO(clip._repr_png_())).size[0] == 1280

    dataset.fetch(PLAIN.uuid)
    hub.requests.clear()
    assert dataset.fetch(JITTERY.uuid).clips[0].cameras and not parts(hub)
    with pytest.raises(BlockedError, match="misfit"):
        dataset.fetch(SHIFTED.uuid)
    with pytest.raises(BlockedError, match="unverified"):
        dataset.fetch(UNRECORDED.uuid)
    assert set(dataset.table("clips").shard_id) == {S0, S1}


@pytest.mark.dagster
def test_run_and_subset_give_what_the_commands_give_without_dagster(world, template, annotated):
    code = f"""if True:
        import sys
        from pointworld_assets import Dataset
        dataset = Dataset(keep="training")
        assert dataset.subset(find={DRAWER!r}, dry_run=True)["fetch_bytes"] > 0
        assert dataset.run(all=True) == {SETTLED}
        assert dataset.subset({PLAIN.clip_ids}, exclude={PLAIN.clip_ids[0]!r}, out="out")["found"] == 3
        assert "dagster" not in sys.modules
    """
    result = python(code)
    assert result.returncode == 0 and f"{S2}: blocked" in result.stderr, result.stderr
    assert folder_samples(world.home / "wds") == folder_samples(template.home / "wds")
    assert tar_keys("out") == PLAIN.clip_ids[1:] and not world.flows(PLAIN).exists()


def test_what_a_clip_cannot_know(built):
    with pytest.raises(UsageError, match="through Dataset"):
        _ = Episode(built.flows(PLAIN)).clips[0].trajectory_rows
    with pytest.raises(PointWorldError, match="unverified"):
        _ = Dataset(allow_unverified=True).clip(UNRECORDED.clip_ids[0]).actions
    opened = Dataset().clip(PLAIN.clip_ids[0])
    built.spoil_trajectory(PLAIN)
    with pytest.raises(PointWorldError, match="not the recording"):
        _ = opened.actions
    with pytest.raises(PointWorldError, match="now misfit"):
        Dataset().clip(PLAIN.clip_ids[0])
    with pytest.raises(UsageError, match="no setting"):
        Dataset(sorce="x")
