"""Reviewing in headless Chromium, with the scene held back as on a slow line: a verdict is for what was seen."""

import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

from tests.services import browser, delayed, free_port
from tests.shortcuts import save_review
from tests.test_viewer import press, ready, scene_of, viewer
from tests.world import HOSTILE, PLAIN, wait_until

pytestmark = pytest.mark.slow
CLIPS = PLAIN.clip_ids + HOSTILE.clip_ids


@pytest.fixture
def page(built):
    with browser() as page:
        yield page


@pytest.fixture
def reviewing(page):
    page.is_held = threading.Event()
    with viewer("0") as url, delayed(url, 0.02, page.is_held) as slow:
        page.goto(slow), scene_of(page), ready(page, CLIPS[0])
        yield page
        page.is_held.clear()


@contextmanager
def scene_held(page):
    page.is_held.set()
    yield
    page.is_held.clear()


def saved(page, world, column="review"):
    expect(page.get_by_role("status")).not_to_contain_text("Saving")
    return {row["clip_id"]: row[column] for row in world.rows(f"FROM reviews WHERE {column} IS NOT NULL")}


def loading(page, clip_id):
    expect(page.locator("#clip")).to_have_text(clip_id)
    expect(page.get_by_text("Loading the scene")).to_be_visible()


def test_a_verdict_counts_only_for_a_clip_that_is_drawn_and_once(reviewing, built):
    page, keys = reviewing, reviewing.keyboard
    with scene_held(page):
        page.locator("#reject").dblclick(), loading(page, CLIPS[1])
        for key in "rke":
            keys.press(key)
        expect(page.get_by_role("alert")).to_have_text("That did not count, since the clip was not drawn yet.")
        page.locator("#reject").click(force=True)
    ready(page, CLIPS[1])
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)  # The second click of a slow double click.
    assert saved(page, built) == {CLIPS[0]: "reject"}

    press(page, "Reject"), ready(page, CLIPS[2])
    keys.press("Space"), keys.down("Enter"), keys.down("Enter"), keys.up("Enter")
    page.locator("#keep").focus(), keys.down("Enter"), ready(page, CLIPS[3])
    page.locator("#keep").focus(), keys.down("Enter"), keys.up("Enter")
    keys.down("k"), ready(page, CLIPS[4]), keys.down("k"), keys.up("k")
    assert saved(page, built) == dict(zip(CLIPS, ["reject", "reject", "keep", "keep"], strict=False))


def test_the_last_verdict_is_named_and_has_undo_and_its_own_note(reviewing, built):
    page, keys = reviewing, reviewing.keyboard
    with scene_held(page):
        keys.press("r"), loading(page, CLIPS[1])
        keys.press("t"), keys.type("blurred"), keys.press("Enter")
    expect(page.get_by_label("Last verdict", exact=True)).to_contain_text(f"Rejected {CLIPS[0]}")
    ready(page, CLIPS[1]), page.get_by_label("About the last verdict").press_sequentially("!")
    assert list(saved(page, built, "note")) == [CLIPS[0]] and "blurred" in saved(page, built, "note")[CLIPS[0]]
    keys.press("Enter"), page.reload(), ready(page, CLIPS[1]), keys.press("u"), ready(page, CLIPS[0])
    assert saved(page, built) == {} and page.locator("#undo").is_disabled()

    keys.press("k"), ready(page, CLIPS[1]), keys.press("k"), ready(page, CLIPS[2]), saved(page, built)
    save_review(built.project().home, CLIPS[0], "review", "reject")  # Somebody else disagrees.
    keys.press("u"), ready(page, CLIPS[1]), keys.press("u"), ready(page, CLIPS[0])
    assert saved(page, built) == {CLIPS[0]: "reject"}


def test_a_search_by_episode_keeps_its_counts_and_place_and_one_key_rejects_an_episode(page, built):
    search = ["--where", "SELECT episode_uuid FROM inventory WHERE shard_id = 'shard-000000' ORDER BY 1"]
    with viewer(*search) as url:
        page.goto(url), ready(page, CLIPS[0]), page.keyboard.press("k")
        ready(page, CLIPS[1]), page.keyboard.press("e"), ready(page, HOSTILE.clip_ids[0])
        assert saved(page, built) == dict.fromkeys(PLAIN.clip_ids, "reject")
        press(page, "Undo"), ready(page, CLIPS[1])
        assert saved(page, built) == {CLIPS[0]: "keep"}
        page.keyboard.press("e"), ready(page, HOSTILE.clip_ids[0])
        page.keyboard.press("r"), ready(page, HOSTILE.clip_ids[1]), saved(page, built)
    with viewer(*search) as url:
        page.goto(url), ready(page, HOSTILE.clip_ids[1])
        assert page.locator("option").all_inner_texts() == ["all (6)", "unreviewed (1)", "kept (0)", "rejected (5)"]
        page.get_by_label("Show").select_option("rejected"), ready(page, CLIPS[0])
    with viewer("0", port=urlsplit(url).port):
        expect(page.get_by_label("Show")).to_have_value("all")


def test_an_open_menu_keeps_its_keys_and_gives_them_back(reviewing, built):
    page, keys, scene = reviewing, reviewing.keyboard, reviewing.frame_locator("#scene")
    scene.get_by_label("Colour by").first.click()
    expect(scene.get_by_role("option", name="motion")).to_be_visible()
    keys.press("r"), keys.press("Backspace"), scene.get_by_label("Colour by").first.fill("")
    scene.get_by_role("option", name="motion").click()
    expect(scene.get_by_role("option", name="motion")).to_be_hidden()
    keys.press("k"), ready(page, CLIPS[1])

    page.get_by_label("Show").focus(), keys.press("e"), keys.press("Escape"), keys.press("k"), ready(page, CLIPS[2])
    page.get_by_label("Show").select_option("unreviewed"), ready(page, CLIPS[2])
    keys.press("k"), ready(page, CLIPS[3])
    page.get_by_label("Show").focus(), keys.press("ArrowDown"), ready(page, CLIPS[0]), keys.press("r")
    expect(page.get_by_role("alert")).to_have_text("No clip is rejected.")
    assert saved(page, built) == dict.fromkeys(CLIPS[:3], "keep")


def test_two_people_who_type_in_one_note_leave_two_texts(reviewing, built):
    pages = [reviewing, reviewing.context.browser.new_page()]
    pages[1].set_default_timeout(600_000), pages[1].goto(reviewing.url)
    texts = ["the gripper slips off", "the light is too dim!"]
    for page in pages:
        page.get_by_label("Note", exact=True).click()
    for letters in zip(*texts, strict=True):
        for page, letter in zip(pages, letters, strict=True):
            page.keyboard.type(letter), saved(page, built)
    for page in pages:
        page.keyboard.press("Enter")
        wait_until(lambda page=page: sorted(page.locator("#note").input_value().split("\n")) == texts)
    assert sorted(saved(reviewing, built, "note")[CLIPS[0]].split("\n")) == texts


def test_the_port_alone_gives_nothing_and_the_secret_is_its_users(page, built):
    port = free_port()
    change = {"home": str(built.home), "clip": CLIPS[0], "column": "review", "value": "keep"}
    with viewer(port=port) as url:
        secret = urlsplit(url).path.strip("/")
        for prefix in ("", "/", f"/{secret[:-1]}", f"/{secret}0", "/caf%C3%A9"):
            bare = f"http://127.0.0.1:{port}{prefix}"
            assert {page.request.get(f"{bare}/{path}").status for path in ("", "page.js", "scene/")} == {403}
            assert httpx2.post(f"{bare}/answer", json={"changes": [change]}, timeout=600).status_code == 403
        page.goto(url), ready(page, CLIPS[0])
    [file] = built.home.rglob("secret-of-*")
    assert file.read_text() == secret and file.stat().st_mode & 0o077 == 0 and built.rows("FROM reviews") == []
    file.chmod(0o644)
    with viewer(port=port) as other:
        expect(page.get_by_role("alert")).to_contain_text("The viewer has a new address")
        assert other != url and urlsplit(other).path.strip("/") != file.read_text()
