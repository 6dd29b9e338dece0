"""What the viewer and `preview` show, and the reviews, without a browser."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pointworld_assets import DamagedError, Dataset
from pointworld_assets.user_tables.reviews import save_review, start_reviews
from pointworld_assets.viewer import panel
from pointworld_assets.viewer.gallery import open_gallery
from pointworld_assets.workspace.text import format_bytes
from tests.world import (
    BESIDE_SHIFTED,
    EXPORTED,
    HOSTILE,
    HOSTILE_TASK,
    JITTERY,
    PLAIN,
    S0,
    S1,
    SHIFTED,
    SHORT,
    flip_byte,
    tar_keys,
)


def look(world, what):
    gallery, chosen = open_gallery(world.project(), str(what), None)
    return gallery.look(chosen[0])


def test_what_can_be_chosen(built):
    built.cli("subset", "--where", "lab = 'Beta'", "--out", "beta")
    for what, where, expected in [
        (PLAIN.clip_ids[1], None, PLAIN.clip_ids[1:2]),
        (f"{PLAIN.uuid}_flows", None, PLAIN.clip_ids),
        ("2", None, SHIFTED.clip_ids + BESIDE_SHIFTED.clip_ids),
        ("beta", None, HOSTILE.clip_ids + SHORT.clip_ids),
        ("beta", "success", SHORT.clip_ids),
        (None, "SELECT clip_id FROM alignment WHERE verdict = 'misfit'", SHIFTED.clip_ids[1:2]),
    ]:
        assert open_gallery(built.project(), what, where)[1] == expected
    assert len(open_gallery(built.project(), None, None)[1]) == 15
    assert "blocked shards" in built.cli("view", "--where", "verdict = 'misfit'", status=1).stderr
    assert "no such clip" in built.cli("view", f"{PLAIN.uuid}-1:2", status=1).stderr
    built.cli("view", "nonsense", status=2)


def test_a_misfit_is_marked_and_can_be_seen_in_the_plot(built):
    misfit, beside, sound = (
        look(built, clip) for clip in (SHIFTED.clip_ids[1], SHIFTED.clip_ids[0], JITTERY.clip_ids[0])
    )
    assert misfit.fields and "BLOCKED" in panel.heading(beside, 1, 1) and "BLOCKED" not in panel.heading(sound, 1, 1)
    assert misfit.fit.rows == list(range(10, 32, 2)) and "do not fit" in panel.facts(misfit)
    red = [panel.facts(sight).count('fill="#e5534b"') for sight in (misfit, beside, sound)]
    assert red[0] >= 11 and red[1:] == [0, 0]


def test_the_users_columns_and_instructions_are_shown_as_text(built, annotated):
    Path("mine.csv").write_text(f"episode_uuid,remark\n{HOSTILE.uuid},<img src=x>")
    built.cli("table", "add", "mine", "mine.csv")
    shown = panel.facts(look(built, HOSTILE.uuid))
    assert "&lt;img src=x&gt;" in shown and "&lt;b&gt;bold" in shown and "<b>" not in shown and "\x1b" not in shown
    assert "Open the drawer; Pull it out" in panel.facts(look(built, PLAIN.uuid))


def test_a_clip_that_is_not_on_disk_says_the_cost_and_nothing_is_fetched(world, hub, bucket):
    world.build(S0).cli("evict", S0)
    hub.requests.clear(), bucket.requests.clear()
    for what, shard_id in ((PLAIN.clip_ids[0], S0), (SHORT.uuid, S1), (SHORT.clip_ids[0], S1)):
        sight = look(world, what)
        assert sight.is_absent and f"{shard_id}, {format_bytes(world.part(shard_id).stat().st_size)}" in sight.lack
    assert "not checked yet" in world.cli("preview", SHORT.uuid, "-o", "x.png", status=1).stderr
    assert not hub.requests and not bucket.requests


def test_a_subsets_folder_needs_no_home(built):
    built.cli("subset", "--where", "lab = 'Beta'", "--out", "beta")
    built.set(home="elsewhere")
    sight = look(built, "beta")
    assert sight.fields and sight.row["verdict"] == "fits" and not sight.fit


def test_previews_of_an_episode_and_of_a_clip_that_only_a_subset_holds(world, hub):
    world.cli("subset", "--find", f"episode_uuid = '{PLAIN.uuid}'", "--out", "one")
    hub.requests.clear()
    for name in ("e.png", "e.gif"):
        world.cli("preview", PLAIN.uuid, "-o", name)
    assert Image.open("e.png").size == (960, 2 * 198) and Image.open("e.gif").n_frames == 44
    world.cli("preview", PLAIN.clip_ids[2], "-o", "c.ply")
    header, _, body = Path("c.ply").read_bytes().partition(b"end_header\n")
    vertices = np.frombuffer(body, [("xyz", "<f4", 3), ("normal", "<f4", 3), ("rgb", "u1", 3)])
    cameras = Dataset().clip(PLAIN.clip_ids[2]).cameras.values()
    for name, array in (("xyz", "scene_flows"), ("rgb", "scene_colors")):
        valid = [getattr(c, array)[0, c.scene_visibility[0] & c.scene_depth_valid_mask[0]] for c in cameras]
        assert np.array_equal(vertices[name], np.concatenate(valid))
    assert f"element vertex {len(vertices)}\n".encode() in header and not hub.requests


def test_reviews_from_many_writers_are_all_kept_and_close_the_loop(built):
    home = built.project().home
    start_reviews(home)
    assert built.json("subset", "--where", "review IS DISTINCT FROM 'reject'", "--out", "out", "--json")[
        "found"
    ] == len(EXPORTED)
    changes = [
        (home, clip, *change) for clip in EXPORTED[:4] for change in (("review", "reject"), ("note", HOSTILE_TASK))
    ]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(save_review, changes, chunksize=1)
    assert built.rows("FROM reviews") == [
        {"clip_id": c, "review": "reject", "note": HOSTILE_TASK} for c in EXPORTED[:4]
    ]
    built.cli("subset", "--where", "review IS DISTINCT FROM 'reject'", "--out", "out")
    assert sorted(tar_keys("out")) == EXPORTED[4:] and "table=reviews" in built.cli("lineage", "out").stdout

    flip_byte(built.project().tables.own["reviews"].files(home)[0])
    with pytest.raises(DamagedError):
        save_review(home, EXPORTED[5], "review", "keep")
