"""The viewer in headless Chromium. Screenshots are left in the test's temporary folder."""

import io
import json
import random
import re
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from pointworld_assets.demo.episodes import EpisodeSpec
from tests.services import browser, delayed, free_port, running
from tests.world import COMMAND, HOSTILE, PLAIN, S1, SHARDS, SHIFTED, SHORT, tar_keys, wait_until

pytestmark = pytest.mark.slow
FULL_SIZE = replace(PLAIN, frames=16, tracks=26_600)
SCENE = {"x": 0, "y": 0, "width": 780, "height": 950}


@contextmanager
def viewer(*arguments, port=None):
    """Gives the address that it prints."""
    command = [*COMMAND, "view", *arguments, "--port", port or free_port()]
    with tempfile.NamedTemporaryFile("w+") as said, running(command, stderr=said) as process:
        yield wait_until(
            lambda: process.poll() is not None or re.findall(r"http://\S+(?=\n)", Path(said.name).read_text())
        )[0]
        assert process.poll() is None
        process.kill()


def scene_of(page):
    """Once it shows the page's clip, and stands still."""
    scene = page.frame_locator("#scene")
    expect(page.locator("#veil")).to_be_hidden()
    scene.get_by_role("checkbox").first.uncheck()
    return scene


def ready(page, clip_id=None):
    """Waits until a verdict would count."""
    if clip_id:
        expect(page.locator("#clip")).to_have_text(clip_id)
    expect(page.locator("#reject")).to_be_enabled()


def picture(page):
    """The scene, once it has something in it and stands still."""

    def take():
        return np.array(Image.open(io.BytesIO(page.screenshot(clip=SCENE))).convert("RGB"), int)

    return wait_until(lambda: (one := take()).std() > 10 and np.array_equal(one, take()) and [one])[0]


def changed(one, other):
    return int((np.abs(one - other).max(axis=-1) > 30).sum())


def gripper_pixels(picture):
    """Its points are cyan and shaded. Its path is brighter."""
    red, green, blue = np.moveaxis(picture, -1, 0)
    return int(((red < 15) & (blue > 100) & (blue < 215) & (np.abs(green - 0.9 * blue) < 12)).sum())


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_clip_plays_is_rejected_and_stays_out_of_a_subset(world, annotated):
    shutil.rmtree(world.raw)
    world.republish([[FULL_SIZE, HOSTILE], *SHARDS[1:]])
    world.build()
    with browser() as page:
        asked = []
        page.context.on("request", lambda request: asked.append(request.url))
        page.on("websocket", lambda socket: asked.append(socket.url))
        with viewer() as url:
            page.goto(url)
            expect(page.get_by_text(FULL_SIZE.clip_ids[0])).to_be_visible()
            scrubber = page.frame_locator("#scene").get_by_role("slider")
            expect(scrubber).to_have_attribute("aria-valuenow", re.compile("[1-9]"))
            scene = scene_of(page)
            scrubber.press("End"), scrubber.press("Home")
            for notice in scene.locator(".mantine-Notification-closeButton").all():  # That there is no GPU.
                notice.click()
            first = picture(page)
            assert gripper_pixels(first) > 2000
            scene.get_by_role("textbox").first.fill("99"), scene.get_by_role("textbox").first.blur()
            wait_until(lambda: changed(first, picture(page)) > 1000)
            page.screenshot(path="viewer.png")
            last = picture(page)
            scene.get_by_label("Colour by").first.click()
            scene.get_by_role("option", name="motion").click()
            wait_until(lambda: changed(last, picture(page)) > 20_000)
            page.screenshot(path="motion.png")
            assert page.title() == "1 of 13 - pointworld-assets" and str(world.home) in page.inner_text("aside")

            other = page.context.browser.new_page()
            other.set_default_timeout(600_000)
            other.goto(url), scene_of(other)
            other.get_by_label("Note", exact=True).fill("<b>blurred</b>")
            expect(page.get_by_label("Note", exact=True)).to_have_value("<b>blurred</b>")
            ready(page), scrubber.press("r")  # The keys also work while the scene has the focus.
            expect(other.get_by_text("Rejected, with a note.")).to_be_visible()
            expect(page.get_by_text(FULL_SIZE.clip_ids[1])).to_be_visible()
            other.close()

        with viewer() as url:
            page.goto(url), scene_of(page)
            expect(page.get_by_role("heading")).to_contain_text(FULL_SIZE.clip_ids[1])
            expect(page.get_by_text("Not reviewed.")).to_be_visible()
            place = page.locator("#reject").bounding_box()
            press(page, "Next")
            expect(page.get_by_text("<b>bold</b> ![x](")).to_be_visible()
            page.get_by_label("Go to").fill(SHIFTED.clip_ids[1]), page.keyboard.press("Enter")
            expect(page.get_by_text("BLOCKED", exact=True)).to_be_visible()
            scene_of(page)
            assert changed(first, picture(page)) and page.locator("#reject").bounding_box() == place
            page.screenshot(path="blocked.png")
    assert asked and not [url for url in asked if not re.match(r"(blob:)?(http|ws)://127\.0\.0\.1:|data:", url)]
    world.cli("subset", "--where", "review IS DISTINCT FROM 'reject' AND shard_id LIKE '%0'", "--out", "kept")
    assert sorted(tar_keys("kept")) == sorted(FULL_SIZE.clip_ids[1:] + HOSTILE.clip_ids)


def test_an_episode_is_fetched_only_when_asked_for_and_reviews_go_on_meanwhile(world, hub):
    world.cli("run", "0"), hub.downloads()
    both = f"VALUES ('{SHORT.uuid}'), ('{PLAIN.clip_ids[0]}')"
    with browser() as page, viewer("--where", both) as url:
        page.goto(url), scene_of(page)
        expect(page.get_by_text(f"downloading {S1}")).to_be_visible()
        assert not hub.asked_for(S1)
        hub.cdn.delay = 600
        press(page, "Fetch this episode")
        expect(page.get_by_text(f"{S1} fetch: 0 B of")).to_be_visible()
        press(page, "Next"), expect(page.get_by_role("heading")).to_contain_text(PLAIN.clip_ids[0]), press(page, "Keep")
        expect(page.get_by_text("This is the end")).to_be_visible()
        assert world.rows("SELECT clip_id, review FROM reviews") == [{"clip_id": PLAIN.clip_ids[0], "review": "keep"}]
        press(page, "Cancel"), expect(page.get_by_text("The fetch was cancelled.")).to_be_visible()
        assert world.states()[S1] == "missing"
        hub.cdn.delay = 0
        press(page, "Previous"), press(page, "Fetch this episode")
        expect(page.get_by_role("heading")).to_contain_text(SHORT.clip_ids[0])
        expect(page.get_by_text("Nothing to draw")).to_have_count(0)


def test_previous_goes_back_to_a_verdict_that_the_filter_hides(built):
    with browser() as page, viewer() as url:
        page.goto(url)
        expect(page.get_by_role("heading")).to_contain_text(PLAIN.clip_ids[0])
        page.get_by_label("Show").select_option("unreviewed"), press(page, "Reject")
        expect(page.get_by_role("heading")).to_contain_text(PLAIN.clip_ids[1])
        press(page, "Previous")
        expect(page.get_by_role("heading")).to_contain_text(PLAIN.clip_ids[0])
        press(page, "Keep")
        expect(page.get_by_role("heading")).to_contain_text(PLAIN.clip_ids[1])
    assert built.rows("SELECT clip_id, review FROM reviews") == [{"clip_id": PLAIN.clip_ids[0], "review": "keep"}]


def test_the_scene_comes_back_although_the_viewer_stopped_while_it_was_loading(built):
    port = free_port()
    with browser() as page:
        page.route("**/scene/", lambda route: route.abort())
        with viewer(port=port) as url:
            page.goto(url)
            expect(page.get_by_text("Not reviewed.")).to_be_visible()
        expect(page.get_by_text("The viewer does not answer")).to_be_visible()
        expect(page.locator("#veil")).to_be_visible()
        page.unroute("**/scene/")
        with viewer(port=port):
            scene_of(page)


def test_another_site_is_refused_and_a_forwarded_port_is_not(built):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    def status(url, **headers):
        change = {"home": str(built.home), "clip": PLAIN.clip_ids[0], "column": "review", "value": "keep"}
        return httpx2.post(f"{url}answer", json={"changes": [change]}, headers=headers, timeout=600).status_code

    with viewer() as url, delayed(url, 0) as forwarded:
        origin = forwarded.rsplit("/", 2)[0]
        with pytest.raises(InvalidStatus, match="403"):
            connect(url.replace("http", "ws") + "scene/", origin="https://other.example", open_timeout=600)
        assert status(url, Origin="https://other.example") == status(url, Origin="null") == 403
        assert status(url, Origin="http://127.0.0.1:1") == status(url, Host="rebound.example") == 403
        assert built.rows("FROM reviews") == []
        connect(forwarded.replace("http", "ws") + "scene/", origin=origin, open_timeout=600).close()
        assert status(forwarded, Origin=origin) == 200 and built.column("SELECT review FROM reviews") == ["keep"]


# It notes the heading in the very event of each click and keystroke, before the page's own code runs.
WITNESS = """
const heading = () => document.querySelector("h1").innerText.split(/\\s+/).at(-1);
const verdicts = { keep: "keep", reject: "reject", k: "keep", r: "reject" };
const typing = (event) => event.target.matches("textarea, input");
const counts = () => !document.getElementById("reject").disabled;
const note = (column, value) => value && console.log(JSON.stringify([heading(), column, value]));
addEventListener("click", (event) => note("review", verdicts[event.target.id]), true);
addEventListener("keydown", (event) => typing(event) || !counts() || note("review", verdicts[event.key]), true);
addEventListener("input", (event) => event.target.id === "note" && note("note", event.target.value), true);
"""


def test_quick_reviews_over_a_slow_line_land_on_the_clip_that_was_on_screen(world):
    world.republish([[EpisodeSpec("Long" * 15, n, frames=66, tracks=150) for n in range(3)]]), world.build()
    port, rng, expected = free_port(), random.Random(0), {}

    def witness(message):
        if message.text.startswith('["Long'):
            clip_id, column, value = json.loads(message.text)
            expected.setdefault(clip_id, {"clip_id": clip_id, "review": None, "note": None})[column] = value

    def act(name, key):
        press(page, name) if rng.random() < 0.5 else (page.keyboard.press("Escape"), page.keyboard.press(key))

    def review_until(count):
        while len(expected) < count:
            ready(page)
            number = page.inner_text("#number")
            if rng.random() < 0.5:
                (
                    page.get_by_label("Note", exact=True).click(),
                    page.keyboard.type(f"a quick remark, no. {rng.randrange(999)}"),
                )
            if rng.random() < 0.4:
                act("Next", "n")
            act(*rng.choice([("Keep", "k"), ("Reject", "r")]))
            if rng.random() < 0.8:
                expect(page.locator("#number")).not_to_have_text(number)
        ready(page)

    with browser() as page, delayed(f"http://127.0.0.1:{port}", 0.15) as slow:
        page.add_init_script(WITNESS), page.on("console", witness)
        with viewer(port=port) as url:
            page.goto(slow + urlsplit(url).path), scene_of(page), review_until(15)
        expect(page.get_by_text("The viewer does not answer")).to_be_visible()
        page.get_by_label("Note", exact=True).click(), page.keyboard.type(" while it is down")
        expect(page.get_by_text("Not saved yet")).to_be_visible()
        press(page, "Reject"), page.get_by_label("Note", exact=True).click(), (place := page.inner_text("h1"))
        with viewer(port=port):
            expect(page.get_by_role("status")).to_have_text("Rejected, with a note.")
            press(page, "Previous"), expect(page.locator("h1")).not_to_contain_text(place.split()[-1]), scene_of(page)
            press(page, "Next"), expect(page.locator("h1")).to_contain_text(place.split()[-1])
            page.reload(), scene_of(page)
            assert page.inner_text("h1") == place
            review_until(30)
            expect(page.get_by_role("status")).not_to_contain_text("Saving")
    assert {row["clip_id"]: row for row in world.rows("FROM reviews")} == expected
    notes = [row["note"] for row in expected.values() if row["note"]]
    assert len(notes) > 5 and all(re.match(r"a quick remark, no\. \d+| while it is down", note) for note in notes)
