"""What the viewer and `preview` show, and the reviews, without a browser."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pointworld_assets import DamagedError, Dataset
from pointworld_assets.droid.ids import clip_order
from pointworld_assets.user_tables.reviews import read_reviews
from pointworld_assets.viewer import panel
from pointworld_assets.viewer.gallery import open_gallery
from pointworld_assets.viewer.session import Request, Session
from pointworld_assets.workspace.text import format_bytes
from tests.shortcuts import save_review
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
    UNRECORDED,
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
        (None, "verdict = 'misfit'", SHIFTED.clip_ids[1:2]),
        ("0", "SELECT clip_id FROM clips WHERE lab = 'Alpha' ORDER BY start_frame DESC", PLAIN.clip_ids[::-1][:4]),
    ]:
        assert open_gallery(built.project(), what, where)[1] == expected
    assert len(open_gallery(built.project(), None, None)[1]) == 15
    said = built.cli("view", "--where", "review = 'reject'", status=1).stderr
    assert "no clip to show" in said and "blocked shards were tried too" in said
    said = built.cli("view", "beta", "--where", "review = 'reject'", status=1).stderr
    assert "no clip to show" in said and "tried too" not in said
    assert "no such clip" in built.cli("view", f"{PLAIN.uuid}-1:2", status=1).stderr
    built.cli("view", "nonsense", status=2)


def test_a_misfit_is_marked_and_can_be_seen_in_the_plot(built):
    misfit, beside, sound = (
        look(built, clip) for clip in (SHIFTED.clip_ids[1], SHIFTED.clip_ids[0], JITTERY.clip_ids[0])
    )
    assert misfit.fields and "BLOCKED" in panel.banners(beside) and not panel.banners(sound)
    assert SHIFTED.clip_ids[1] in panel.banners(beside) and "--misfit-share" in panel.banners(beside)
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


@pytest.mark.slow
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

    save_review(home, SHIFTED.clip_ids[0], "review", "reject")
    assert open_gallery(built.project(), None, "review = 'reject'")[1] == sorted(
        [*EXPORTED[:4], SHIFTED.clip_ids[0]], key=clip_order
    )


@pytest.mark.parametrize("damage", [flip_byte, os.unlink])
@pytest.mark.parametrize("file", ["rows", "record"])
def test_damaged_reviews_are_never_passed_over_and_the_earlier_version_is_offered(built, damage, file):
    home = built.project().home
    for clip_id in EXPORTED[:3]:
        save_review(home, clip_id, "review", "reject")
    rows = built.project().tables.own["reviews"].files(home)[0]
    damage(rows if file == "rows" else rows.with_name("table.json"))
    with pytest.raises(DamagedError):
        save_review(home, EXPORTED[5], "review", "keep")
    for command in (["view"], ["subset", "--where", "review IS NULL", "--out", "out"]):
        assert "table restore reviews" in built.cli(*command, status=1).stderr
    built.cli("table", "restore", "reviews"), built.cli("verify"), built.cli("table", "restore", "reviews", status=2)
    assert list(read_reviews(home)) == EXPORTED[: 2 if file == "rows" else 3]


def test_two_writers_of_one_note_lose_nothing(built):
    home, [clip_id, *_] = built.project().home, EXPORTED
    typed = [("", "go"), ("", "bad"), ("go", "good"), ("go", "good"), ("bad", "bad light"), ("good", "good grasp")]
    for replaces, note in typed:
        save_review(home, clip_id, "note", note, replaces)
    assert read_reviews(home)[clip_id]["note"] == "good grasp\nbad light"
    save_review(home, clip_id, "note", "", "good grasp\nbad light")
    assert read_reviews(home) == {}


def test_changes_that_a_page_sends_again_are_saved_once_and_blank_lines_stay(built):
    session, home = Session(*open_gallery(built.project(), "0", None)), built.project().home
    same = {"home": str(home.root), "clip": EXPORTED[0], "column": "note"}
    changes = [same | {"id": new, "replaces": old, "value": new} for old, new in (("", "a"), ("a", "a\n\nb"))]
    for batch in (changes, changes, [same | {"replaces": "", "value": "other"}]):
        session.answer(Request(changes=batch))
    assert read_reviews(home)[EXPORTED[0]]["note"] == "a\n\nb\nother"


def test_moves_follow_the_filter_and_the_ends_say_so(built):
    def session():
        return Session(*open_gallery(built.project(), "0", None), "0")

    def moved(at, **request):
        answer, _ = session().answer(Request(at=at, **request))
        return answer["clip"], answer["notice"]

    clips = PLAIN.clip_ids + HOSTILE.clip_ids
    for clip_id, review in zip(clips[1:], ("keep", "reject", "keep"), strict=False):
        save_review(built.project().home, clip_id, "review", review)
    assert session().answer(Request())[0]["counts"] == {"all": 6, "unreviewed": 3, "kept": 2, "rejected": 1}
    assert moved(clips[0], step=1, filter="unreviewed") == moved(None) == (clips[4], "")
    assert moved(clips[0], goto="", filter="rejected") == moved(clips[0], goto=" 3") == (clips[2], "")
    assert moved(clips[0], goto=HOSTILE.uuid.replace("Beta", "beta")) == (HOSTILE.clip_ids[0], "")
    assert moved(clips[3], step=1, filter="kept") == (clips[3], "This is the end: no kept clip follows.")
    assert moved(clips[4], step=-1, filter="unreviewed", reviewed=clips[2]) == (clips[2], "")
    assert moved(clips[0], step=1, filter="unreviewed", reviewed=clips[2]) == (clips[4], "")
    assert moved(clips[1], step=-5) == (clips[0], "This is the start: no clip comes before.")
    assert moved(clips[1], goto="7") == (clips[1], "7 is not among these 6 clips.")


def test_fetch_is_offered_only_where_it_can_work(built):
    built.cli("evict", "--all"), built.part(S0).unlink()
    offered = [look(built, spec.clip_ids[0]) for spec in (SHORT, UNRECORDED, BESIDE_SHIFTED, PLAIN)]
    assert [view.can_fetch for view in offered] == [True, False, False, False] and "not in SOURCE" in offered[3].lack
