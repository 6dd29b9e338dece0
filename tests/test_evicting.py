"""Giving space back: KEEP=tables and `evict`."""

import shutil
from pathlib import Path

import pytest

from pointworld_assets import Dataset
from pointworld_assets.droid.manifest import FLOWS
from pointworld_assets.engine.launching import choose_launches
from pointworld_assets.training.clip_dataset import ClipDataset
from pointworld_assets.workspace.files import tree_size
from pointworld_assets.workspace.text import format_bytes
from tests.processes import killed
from tests.test_finding import parts
from tests.world import EXPORTED, JITTERY, PLAIN, S0, S1, SETTLED, SHORT, folder_samples, tree


def clip_files(world):
    return [path for name in ("*.tar", "*_flows.h5") for path in world.home.rglob(name)]


def tables(world):
    return tree(world.home / "tables")


def loaded(world):
    return sorted(s["__key__"] for split in ("train", "test") for s in ClipDataset(world.home / "wds", split=split))


@pytest.mark.slow
@pytest.mark.dagster
def test_keep_tables_catalogs_everything_and_keeps_no_clip(world, hub, template):
    world.set(keep="tables")
    assert world.json("plan", "--json")["keep_bytes"] == 0
    world.cli("run", "--all", status=1)
    assert world.states() == SETTLED and not clip_files(world)
    assert tables(world) == tree(template.home / "tables")
    hub.requests.clear()
    world.set(split="episode:0.9", misfit_share=0.3)
    world.cli("run", "--all")
    assert not parts(hub) and len(world.rows("SELECT * FROM clips WHERE shard_id = 'shard-000002'")) == 4
    world.cli("verify")


def test_subset_mix_and_preview_fetch_only_the_shards_that_they_need(built, hub):
    Path("mix.yaml").write_text(
        "sources: [{where: lab = 'Alpha' AND split = 'train'}, {where: start_frame = 0 AND shard_id = 'shard-000001'}]"
    )
    commands = {
        "subset": ["subset", "--where", "shard_id = 'shard-000001'", "--out"],
        "mix": ["mix", "mix.yaml", "-o"],
        "p.png": ["preview", SHORT.clip_ids[0], "-o"],
    }
    built.cli("plan")
    for name, command in commands.items():
        built.cli(*command, f"kept-{name}")
    for name in ("kept-subset", "kept-mix"):
        shutil.copytree(name, f"copy-{name}"), shutil.move(name, f"away-{name}")  # So the home finds no clips there.
    built.cli("evict", "--all")
    for name in ("p.png", "mix", "subset"):
        hub.requests.clear()
        built.cli(*commands[name], name)
        assert parts(hub) == [S1] and len(hub.asked_for(S1)) <= 3 and not clip_files(built)
        shutil.move(name, f"away-{name}")
    assert Path("away-p.png").read_bytes() == Path("kept-p.png").read_bytes()
    assert all(
        folder_samples(f"away-{name}") == folder_samples(f"away-kept-{name}") != [] for name in ("mix", "subset")
    )
    hub.requests.clear()
    built.cli(*commands["mix"], "copy-kept-mix")
    assert not parts(hub) and not list(built.home.glob("staging/*"))


@pytest.mark.parametrize("keep", ["all", "training"])
def test_evict_frees_a_shard_and_run_brings_it_back(built, keep):
    built.set(keep=keep)
    built.cli("run", "0-1")
    before, size = built.outputs(), sum(tree_size(built.home / name) for name in ("wds", "droid"))
    said = built.cli("evict", "0").stderr
    freed = size - sum(tree_size(built.home / name) for name in ("wds", "droid"))
    assert format_bytes(freed) in said and format_bytes(built.part(S0).stat().st_size) in said
    assert built.states() == SETTLED | {S0: "evicted"}
    assert loaded(built) == built.exported() == sorted(JITTERY.clip_ids + SHORT.clip_ids)
    assert len(built.rows("SELECT * FROM clips WHERE usable")) == len(EXPORTED)
    assert built.json("status", "--json")["shards"][0]["on_disk"] == ["manifest", "cameras", "alignment", "clips"]
    assert not choose_launches(built.project(), (), 10, retry_failed=True).shards
    assert "Freed 0 B" in built.cli("evict", "0").stderr
    built.cli("verify")
    built.cli("run", "0")
    assert built.outputs() == before and built.states() == SETTLED


def test_evict_never_touches_an_adopted_tree(world, template):
    shutil.copytree(template.home / FLOWS, "tree")
    world.set(restored=Path("tree").absolute())
    before = tree("tree")
    world.build()
    assert "download 0 B" in world.cli("evict", "--all").stderr
    assert tree("tree") == before and not world.exported()
    assert world.build().exported() == EXPORTED and world.states() == SETTLED


def test_evict_retired(built):
    built.spoil_trajectory(PLAIN)
    built.build()
    (own := built.home / "retired" / S0 / "notes.txt").write_text("mine")
    exported = built.exported()
    assert "Freed 0 B" not in built.cli("evict", "--retired").stderr
    assert [path for path in (built.home / "retired").rglob("*") if path.is_file()] == [own]
    assert built.exported() == exported and built.flows(PLAIN).exists()
    built.cli("evict", status=2)


@pytest.mark.slow
def test_evict_killed_at_any_point(built, template):
    before = built.outputs()
    changes = killed(0, "evict", "0")
    after = built.outputs()
    assert changes > 10
    for point in range(1, changes + 1):
        for way_on in ("evict", "run", "another run"):
            shutil.rmtree(built.home)
            if way_on == "evict":
                shutil.copytree(template.home, built.home)
                killed(point, "evict", "0")
                shutil.copytree(built.home, f"killed-{point}")
                built.cli("evict", "0")
                built.project().home.sweep()
                assert built.outputs() == after
            else:
                shutil.copytree(f"killed-{point}", built.home)
                Dataset().run(0 if way_on == "run" else 1)
                assert built.outputs() in ([before] if way_on == "run" else [before, after])
            assert loaded(built) == built.exported()
