"""The README's commands, and the other ways in, on a replica of the release's shape behind the Hub's stand-in."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import h5py
import pytest

from pointworld_assets import ClipLoader
from pointworld_assets.demo.replica import STRAY_FILE
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.droid.manifest import FLOWS, PASSED_OVER
from tests.conftest import as_hub
from tests.real_shape import DRAWER_INSTRUCTION, GZIPPED_SHARD, LAB_SHARES, SHARDS, real_shards, write_real_shape
from tests.test_manual import BLOCK, CHECKOUT, SHELL
from tests.world import World, data_files, split_file, tar_keys

IN_FULL = (5, GZIPPED_SHARD)


def is_about_a_drawer(spec):
    return any(DRAWER_INSTRUCTION in text for text in spec.instructions)


def small_shards():
    """Only the episodes that the commands take have several clips, and a recording of real size."""

    def small(spec, shard):
        if shard in IN_FULL:
            return spec
        if is_about_a_drawer(spec):  # Four clips must be left beside those that overlap its test clip.
            return replace(spec, frames=41, dropped_at=spec.dropped_at and 38, cameras=1)
        return replace(spec, frames=11, dropped_at=None, recording_bytes=0, cameras=1)

    shards = real_shards(2 * SHARDS, frames=31, tracks=20)
    shards = [[small(spec, number) for spec in shard] for number, shard in enumerate(shards)]
    for number in IN_FULL:
        shards[number][0] = replace(shards[number][0], dropped_at=28)
    return shards


def sound_clips(specs):
    return sorted(one for spec in specs for one in (spec.clip_ids[:-1] if spec.dropped_at else spec.clip_ids))


def loaded(folder):
    batches = (ClipLoader(folder, split=split, batch_size=1, shuffle=False) for split in ("train", "test"))
    return sorted(batch[0]["__key__"] for loader in batches for batch in loader)


def test_the_replica_has_the_shape_that_people_report():
    shards = real_shards()
    labs = Counter(spec.lab for shard in shards for spec in shard)
    assert (len(shards), labs.total()) == (771, 42_935)
    for lab, count in LAB_SHARES.items():
        assert labs[lab] / labs.total() == pytest.approx(count / sum(LAB_SHARES.values()), rel=0.1)
    assert [len({spec.lab for spec in shards[number]}) > 9 for number in (0, 2, 3, 220, 360)] == [0, 0, 0, 1, 1]


@pytest.mark.slow
def test_the_readme_runs_to_a_folder_that_the_loader_reads_and_so_does_every_other_way_in(tmp_path, serve):
    world, shards = World(tmp_path / "world").activate(), small_shards()
    write_real_shape(world.root, shards)
    shutil.copy(world.root / "annotations" / FILE, world.hub)
    hub = as_hub(world, serve)
    hub.page = 1000
    tests = [one for shard in shards for spec in shard for one in spec.clip_ids[:1] if spec.clip_ids[1:]]
    world.set(
        trajectories=serve(world.raw).url,
        annotations=f"hf://acme/replica@{hub.commit}",
        split=split_file(tmp_path / "split.json", tests),
    )

    section = (CHECKOUT / "README.md").read_text().split("## On the real release")[1]
    script = "\n".join(text for _, language, text in BLOCK.findall(section) if language == "sh")
    os.environ.update(PYTHONPATH=str(CHECKOUT), PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    result = subprocess.run(["bash", "-exc", SHELL + script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    drawers = sound_clips(spec for shard in shards for spec in shard if is_about_a_drawer(spec))
    assert len(loaded("drawers")) == 200 and set(loaded("drawers")) < set(drawers)
    varied = loaded("varied")
    assert set(varied) < set(drawers) and set(Counter(map(episode_of, varied)).values()) == {4}
    assert set(map(lab_of, varied)) == set(map(lab_of, drawers)) and hub.cdn.refused == []
    assert loaded(world.home / "wds") == sound_clips(shards[GZIPPED_SHARD])
    with h5py.File(world.flows(shards[GZIPPED_SHARD][0])) as file:
        assert file["0:11/camera_20000001_ext/scene_flows"].compression == "gzip"

    assert f"1 {PASSED_OVER}." in world.cli("run", "5").stderr
    assert loaded(world.home / "wds") == sound_clips(shards[5] + shards[GZIPPED_SHARD])
    assert not (world.home / STRAY_FILE).exists()
    world.cli("verify")
    both = "shard_id IN ('shard-000005', 'shard-000737')"
    world.cli("subset", "--find", both, "--limit", 18, "--allow-overlap", "--out", "two")
    world.cli("snapshot", "create", "v1", "--from", "two"), world.cli("snapshot", "export", "v1", "-o", "v1.gz")

    hub.downloads(), world.set(home=tmp_path / "colleague")
    world.cli("snapshot", "import", "v1.gz")
    assert "the same as the snapshot's" in world.cli("snapshot", "checkout", "v1", "--out", "v1").stderr
    assert data_files("v1") == data_files("two") and loaded("v1") == loaded(world.home / "wds")
    assert hub.downloads() == ["shard-000005", "shard-000737"]

    Path("restored").mkdir()
    for number in IN_FULL:
        subprocess.run(["tar", "-I", "zstd", "-xf", world.part(f"shard-{number:06d}"), "-C", "restored"], check=True)
    assert Path("restored", STRAY_FILE).exists()
    world.set(home=tmp_path / "adopting", restored=tmp_path / "restored" / FLOWS)
    world.cli("run", *IN_FULL), world.cli("verify")
    assert sorted(tar_keys(tmp_path / "adopting/wds")) == loaded("v1") and hub.downloads() == []
