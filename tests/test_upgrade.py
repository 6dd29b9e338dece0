"""The upgrade of a home can be repeated and killed, and rewrites no tar."""

import random
import shutil
from pathlib import Path

import pytest

from pointworld_assets.workspace.home import Store
from tests.processes import killed
from tests.test_released import opened, unpack
from tests.test_released_7058630 import clip_files
from tests.world import tree

HOMES = [("format-1", "all"), ("format-1", "training"), ("7058630", "home"), ("b98e6eb", "home")]
MARK = "receipts/release/home.format.json"


def stored(world):
    return {
        name: digest for name, digest in tree(world.home).items() if not {"locks", "staging"} & set(name.split("/"))
    }


@pytest.mark.parametrize(("release", "name"), HOMES)
def test_it_happens_once_and_changes_nothing_when_it_is_repeated(release, name):
    unpack(release)
    world, tars = opened(name), clip_files(".")
    world.cli("snapshot", "list")
    upgraded = stored(world)
    assert MARK in upgraded and '"format":2' in (world.home / "receipts/release/release.json").read_text()
    (world.home / MARK).unlink()
    world.cli("snapshot", "list")
    assert (stored(world), clip_files(".")) == (upgraded, tars)
    world.cli("verify")


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), HOMES)
def test_a_kill_at_any_point_is_made_good_by_the_next_command(release, name):
    unpack(release)
    world = opened(name)
    shutil.copytree(world.home, "before")
    changes = killed(0, "snapshot", "list")
    upgraded = stored(world)
    for point in random.Random(0).sample(range(1, changes + 1), min(changes, 25)):
        shutil.rmtree(world.home)
        shutil.copytree("before", world.home)
        killed(point, "snapshot", "list")
        world.cli("snapshot", "list")
        assert {n: digest for n, digest in stored(world).items() if not n.endswith(".partial")} == upgraded, point


def test_a_home_that_may_only_be_read_is_copied_from_as_it_is(monkeypatch):
    unpack("b98e6eb")
    world = opened("home")
    monkeypatch.setattr(Store, "writable", property(lambda store: store.root != world.home))
    before = tree(world.home)
    world.cli("snapshot", "checkout", "v1", "--out", "again")
    world.cli("subset", "--where", "lab = 'Alpha'", "--out", "subset")
    assert tree("again/train") == tree("subset/train") == tree("checkout/train") != {}
    assert tree(world.home) == before


def test_a_misfit_of_an_earlier_release_stays_on_record_by_its_digest():
    unpack("b98e6eb")
    world = opened("home")
    world.cli("status")
    assert '"digests":{"Delta' in Path("home/receipts/shard-000003/misfits.known.json").read_text()


def test_a_table_that_a_kill_left_ahead_of_its_receipt_is_taken_up():
    unpack("b98e6eb")
    world = opened("home")
    shutil.copytree(world.home, "before")
    world.cli("snapshot", "list")
    upgraded = stored(world)
    shutil.copytree(world.home / "tables/alignment", "before/tables/alignment", dirs_exist_ok=True)
    shutil.rmtree(world.home)
    shutil.move("before", world.home)
    world.cli("snapshot", "list")
    assert stored(world) == upgraded
