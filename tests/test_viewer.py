"""The viewer in headless Chromium. Screenshots are left in the test's temporary folder."""

import io
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.services import accepts, browser, free_port, running
from tests.world import COMMAND, HOSTILE, PLAIN, S1, SHARDS, SHIFTED, SHORT, tar_keys, wait_until

pytestmark = pytest.mark.slow
FULL_SIZE = replace(PLAIN, frames=16, tracks=26_600)
SCENE = {"x": 0, "y": 0, "width": 1000, "height": 950}


@contextmanager
def viewer(*arguments):
    port = free_port()
    with running([*COMMAND, "view", *arguments, "--port", port]) as process:
        wait_until(lambda: process.poll() is not None or accepts(port))
        yield f"http://127.0.0.1:{port}"
        assert process.poll() is None
        process.kill()


def picture(page):
    """The scene, once it has something in it and stands still."""

    def take():
        return np.array(Image.open(io.BytesIO(page.screenshot(clip=SCENE))).convert("RGB"), int)

    return wait_until(lambda: (one := take()).std() > 10 and np.array_equal(one, take()) and [one])[0]


def changed(one, other):
    return int((np.abs(one - other).max(axis=-1) > 30).sum())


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
            scrubber = page.get_by_role("slider")
            expect(scrubber).to_have_attribute("aria-valuenow", re.compile("[1-9]"))
            page.get_by_role("checkbox").first.uncheck()
            scrubber.press("End"), scrubber.press("Home")
            for notice in page.locator(".mantine-Notification-closeButton").all():  # That there is no GPU.
                notice.click()
            first = picture(page)
            scrubber.press("End")
            wait_until(lambda: changed(first, picture(page)) > 1000)
            scrubber.blur()
            page.screenshot(path="viewer.png")
            last = picture(page)
            page.get_by_label("Colour by").first.click()
            page.get_by_role("option", name="motion").click()
            wait_until(lambda: changed(last, picture(page)) > 20_000)
            page.screenshot(path="motion.png")

            other = page.context.browser.new_page()
            other.set_default_timeout(600_000)
            other.goto(url)
            other.get_by_role("checkbox").first.uncheck()
            other.get_by_role("textbox").last.fill("<b>blurred</b>")
            expect(page.get_by_role("textbox").last).to_have_value("<b>blurred</b>")
            press(page, "Reject")
            expect(other.get_by_text("Rejected, with a note.")).to_be_visible()
            other.close()

        with viewer() as url:
            page.goto(url)
            expect(page.get_by_text("Rejected, with a note.")).to_be_visible()
            page.get_by_role("checkbox").first.uncheck()
            press(page, "Next")
            expect(page.get_by_text("Not reviewed.")).to_be_visible()
            press(page, "Next")
            expect(page.get_by_text("<b>bold</b> ![x](")).to_be_visible()

        with viewer(SHIFTED.clip_ids[1]) as url:
            page.goto(url)
            expect(page.get_by_text("BLOCKED", exact=True)).to_be_visible()
            page.get_by_role("checkbox").first.uncheck()
            assert changed(first, picture(page))
            page.screenshot(path="blocked.png")
    assert asked and not [url for url in asked if not re.match(r"(blob:)?(http|ws)://127\.0\.0\.1:|data:", url)]
    world.cli("subset", "--where", "review IS DISTINCT FROM 'reject' AND shard_id LIKE '%0'", "--out", "kept")
    assert sorted(tar_keys("kept")) == sorted(FULL_SIZE.clip_ids[1:] + HOSTILE.clip_ids)


def test_an_episode_is_fetched_only_when_asked_for(world, hub):
    world.cli("plan")
    with browser() as page, viewer(SHORT.uuid) as url:
        page.goto(url)
        expect(page.get_by_text(f"downloading {S1}")).to_be_visible()
        assert not hub.asked_for(S1)
        press(page, "Fetch this episode")
        expect(page.get_by_text(SHORT.clip_ids[0])).to_be_visible()
        expect(page.get_by_text("Nothing to draw")).to_have_count(0)
