"""An episode is read once, in memory, and little is written besides what is kept."""

import errno
import io
import os
import tarfile
from dataclasses import replace

import pytest
import zstandard

from pointworld_assets import Dataset
from pointworld_assets.engine.budget import bytes_to_add
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.shard import Shard
from pointworld_assets.steps import passage
from tests.disk import watch_writes
from tests.test_measurements import measure
from tests.test_restore import publish
from tests.world import ASSETS, PLAIN, S0, S2, SHIFTED, EpisodeSpec, data_files, flip_byte, tar_keys, tree

# A clip has over 1 MiB, so no tar is padded.
LARGE = [EpisodeSpec("Large", number, frames=11, tracks=3000) for number in range(10)]
LARGE[3] = replace(LARGE[3], has_trajectory=False)
EXPORTED = [clip_id for spec in LARGE if spec.has_trajectory for clip_id in spec.clip_ids]


@pytest.fixture
def large(world):
    world.republish([LARGE])
    world.cli("plan")
    return world


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*.tar"))


def fetch_only(world):
    """Leaves the clips waiting for the export."""
    for asset in ASSETS[:-1]:
        materialize(world.project(), asset, S0)
    return sorted(world.home.glob("retired/*/*/*/*.tar"))


@pytest.mark.one_quick_case
@pytest.mark.parametrize("splits", [[], ["--test", "lab = 'Large'"], ["--val", "episode:1", "--test", "none"]])
def test_a_subset_of_one_episode_in_ten_writes_its_bytes_once(large, tmp_path, splits):
    measure(large)
    with watch_writes() as sizes:
        large.cli("subset", "--find", f"episode_uuid = '{LARGE[5].uuid}'", *splits, "--out", "out")
    assert tar_keys("out") == LARGE[5].clip_ids and len(large.rows("FROM opening")) == len(EXPORTED)
    assert size_of(tmp_path / "out") <= sum(sizes) < 1.3 * size_of(tmp_path / "out")
    assert not tree(large.home / "retired")


def test_a_run_writes_each_tar_once_and_the_same_as_from_its_flows_files(large):
    with watch_writes() as sizes:
        large.cli("run", "0", "--keep", "training", "--tar-size", "3MB")
    staged = tree(large.home / "wds")
    assert large.exported() == EXPORTED and sum(sizes) < 1.25 * size_of(large.home / "wds")
    assert not tree(large.home / "retired") and not list(large.home.rglob("*_flows.h5"))
    large.set(home="again", tar_size="3MB"), large.cli("plan")
    materialize(large.project(), "shard", S0), large.cli("evict", "--retired")
    large.cli("run", "0")
    assert tree("again/wds") == staged


def pack_backwards(world, monkeypatch):
    packed = io.BytesIO()
    content = io.BytesIO(zstandard.ZstdDecompressor().stream_reader(world.part(S0).read_bytes()).read())
    with tarfile.open(fileobj=content) as old, tarfile.open(fileobj=packed, mode="w") as new:
        for member in reversed(old.getmembers()):
            new.addfile(member, old.extractfile(member))
    publish(world, zstandard.compress(packed.getvalue()))


def refuse_links(world, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)


def hold_nothing_in_memory(world, monkeypatch):
    monkeypatch.setattr(passage, "MOST_BYTES_IN_MEMORY", 1000)


@pytest.mark.one_quick_case
@pytest.mark.parametrize("hindrance", [pack_backwards, refuse_links, hold_nothing_in_memory])
def test_whatever_keeps_an_episode_from_the_quick_way_changes_no_byte(world, monkeypatch, hindrance):
    def made(name):
        world.set(home=f"{name}-run", keep="training", disk_budget="1GB"), world.build()
        world.set(home=f"{name}-subset"), world.cli("subset", "--find", "true", "--out", name, status=1)
        return tree(f"{name}-run/wds"), data_files(name), tree(f"{name}-run/tables/views")

    world.republish([LARGE[:4]])
    expected = made("plain")
    hindrance(world, monkeypatch)
    assert made("hindered") == expected


def test_a_waiting_tar_that_was_changed_does_not_reach_wds(world, hub):
    world.republish([LARGE[:2]]), world.set(keep="training"), world.cli("plan")
    flip_byte(fetch_only(world)[0])
    assert "is damaged" in world.cli("run", "0", status=1).stderr and not world.exported()
    world.cli("run", "0"), world.cli("verify")
    assert hub.downloads() == [S0, S0] and [Dataset().clip(one).id for one in world.exported()] == EXPORTED[:2]


def test_a_blocked_shards_clips_wait_until_it_passes_or_is_evicted(world, hub):
    world.set(keep="training"), world.build(S2)
    assert not world.exported() and "retired/ holds 4 clips" in world.cli("status").stdout
    world.cli("preview", SHIFTED.clip_ids[1], "-o", "misfit.png")
    world.set(misfit_share=0.5), world.build(S2)
    assert len(world.exported()) == 3 and hub.downloads() == [S2] and not tree(world.home / "retired")
    world.set(home="other", misfit_share=0), world.build(S2), world.cli("evict", S2)
    assert not tree("other/retired")


def test_a_catalog_with_a_proven_measurement_writes_only_its_contact_sheet(world, hub):
    shards = [[replace(LARGE[0], number=12 * shard + n, tracks=100, cameras=1) for n in range(12)] for shard in (0, 1)]
    world.republish(shards), world.set(keep="tables")
    measure(
        world, f'{{"begins": 1 // (clip.episode.uuid != "{shards[1][1].uuid}" or __import__("os").path.exists("ok"))}}'
    )
    world.cli("run", "0")
    assert "ZeroDivisionError" in world.cli("run", "1", status=1).stderr
    waiting = [path.name for path in world.home.glob("retired/*/*/*/*.h5")]
    staged = [key for folder in world.home.glob("retired/*/staged-*") for key in tar_keys(folder)]
    assert (waiting, len(staged)) == ([f"{shards[1][1].uuid}_flows.h5"], 6)
    (world.root.parent / "ok").touch(), world.cli("run", "1")
    assert len(world.rows("FROM opening")) == 24 and len(hub.downloads()) == 2 and not tree(world.home / "retired")
    assert len(list(world.home.glob("scans/*.png"))) == 2


def test_a_damaged_flows_file_does_not_outlast_a_download_that_saves_none(built, template):
    flip_byte(built.flows(PLAIN)), built.cli("verify", status=1)
    built.set(keep="training"), materialize(built.project(), "shard", S0)
    assert not built.flows(PLAIN).exists()
    assert tree(built.build().home / "wds") == tree(template.home / "wds")


@pytest.mark.parametrize("keep", ["training", "all"])
def test_a_run_that_stopped_before_its_export_ends_under_the_budget_that_admitted_it(world, hub, keep):
    world.republish([LARGE[:3]]), world.set(keep=keep), world.cli("plan")
    world.set(disk_budget=int(1.2 * bytes_to_add(Shard(world.project(), S0))))
    assert fetch_only(world)
    world.cli("run", "0")
    assert world.exported() == EXPORTED[:3] and hub.downloads() == [S0]


def test_only_a_withheld_clip_goes_on_waiting_although_it_was_staged_with_others(world, hub, bucket):
    world.republish([LARGE[:5]])
    command = ["subset", "--find", "true", "--out", "out"]
    world.cli(*command, status=1)
    assert [key for folder in world.home.glob("retired/*/*") for key in tar_keys(folder)] == LARGE[3].clip_ids
    world.cli(*command, "--allow-unverified", "true")
    assert len(tar_keys("out")) == 5 and hub.downloads() == [S0] and not tree(world.home / "retired")
