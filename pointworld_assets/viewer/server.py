"""Serves the viewer on this machine alone. Each browser tab has its own controls and clip."""

import io
import queue
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, Literal, NoReturn

import viser

from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, episode_in, episode_of
from pointworld_assets.subsets.fetched import fetch_episode
from pointworld_assets.tables.schemas import Row
from pointworld_assets.user_tables.reviews import read_reviews, save_review, start_reviews
from pointworld_assets.viewer import panel
from pointworld_assets.viewer.gallery import ClipView, Gallery
from pointworld_assets.viewer.scene import COLOURINGS, Scene
from pointworld_assets.workspace.errors import UsageError, explain
from pointworld_assets.workspace.ports import HOST, require_free_port
from pointworld_assets.workspace.workers import start

_FRAME_SECONDS = 0.2


class Tab:
    """All its work is done by `serve`, in the order in which it was asked for."""

    def __init__(
        self, client: viser.ClientHandle, gallery: Gallery, chosen: list[str], on_saved: Callable[["Tab", Row], None]
    ) -> None:
        self._gallery = gallery
        self._home = gallery.project.home
        self._chosen = list(chosen)
        self._on_saved = on_saved
        self._place = 0
        self._sight = ClipView("")
        self._framed: str | None = None
        self._scene = Scene(client)
        self._tasks: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._add_controls(client.gui)

    def serve(self) -> None:
        task: Callable[[], object] | None = self._show
        while task:
            try:
                task()
            except Exception as error:  # The tab must go on, and say that a review was not saved.
                self._status.content = panel.problem(explain(error))
            try:
                task = self._tasks.get(timeout=_FRAME_SECONDS)
            except queue.Empty:
                task = self._play

    def close(self) -> None:
        self._tasks.put(None)

    def follow(self, review: Row) -> None:
        """Another tab saved it."""

        def show() -> None:
            if review["clip_id"] == self._sight.id:
                self._show_review(review)

        self._tasks.put(show)

    def _add_controls(self, gui: viser.GuiApi) -> None:
        # Those typed as Any are set from here, and mypy takes viser's `value` to be read-only.
        self._heading = gui.add_html("")
        self._fetch_button = gui.add_button("Fetch this episode", visible=False)
        moves = gui.add_button_group("Clip", ("Previous", "Next"))
        self._frame: Any = gui.add_slider("Frame", 0, FRAMES - 1, 1, 0)
        self._playing: Any = gui.add_checkbox("Play", True)
        self._colouring = gui.add_dropdown("Colour by", COLOURINGS)
        self._hide_invalid = gui.add_checkbox("Hide invalid", True)
        verdicts = gui.add_button_group("Review", ("Keep", "Reject", "Clear"), visible=self._home.writable)
        self._note: Any = gui.add_text("Note", "", disabled=not self._home.writable)
        self._status = gui.add_html("")
        self._facts = gui.add_html("")

        self._when(self._fetch_button.on_click, lambda clip_id, value: self._fetch(clip_id))
        self._when(moves.on_click, lambda clip_id, value: self._move(1 if value == "Next" else -1))
        self._when(self._frame.on_update, lambda clip_id, value: self._scrub(value))
        self._when(self._colouring.on_update, lambda clip_id, value: self._draw())
        self._when(self._hide_invalid.on_update, lambda clip_id, value: self._draw())
        self._when(
            verdicts.on_click,
            lambda clip_id, value: self._save(clip_id, "review", None if value == "Clear" else value.lower()),
        )
        self._when(self._note.on_update, lambda clip_id, value: self._save(clip_id, "note", value))

    def _when(self, register: Callable[[Any], object], act: Callable[[str, Any], None]) -> None:
        """`act` gets the clip that was shown, and the control's value, at the moment that a person used it."""

        async def enqueue(event: Any) -> None:  # Viser calls plain functions from a pool, in no fixed order.
            if event.client:
                self._tasks.put(partial(act, self._sight.id, event.target.value))

        register(enqueue)

    def _move(self, step: int) -> None:
        self._place = (self._place + step) % len(self._chosen)
        self._show()

    def _show(self) -> None:
        entry = self._chosen[self._place]
        if entry == episode_in(entry):
            self._chosen[self._place : self._place + 1] = self._gallery.clips_of(entry) or [entry]
        view = self._gallery.look(self._chosen[self._place])
        review = read_reviews(self._home).get(view.id, {})
        self._sight = view
        self._heading.content = panel.heading(view, self._place + 1, len(self._chosen))
        self._show_review(review)
        self._facts.content = panel.facts(view)
        self._fetch_button.visible = view.is_absent and not view.blocked and self._home.writable
        self._draw()
        if view.fields and self._framed != episode_of(view.id):
            self._framed = episode_of(view.id)
            self._scene.frame_view(view.fields)

    def _show_review(self, review: Row) -> None:
        self._note.value = review.get("note") or ""
        self._status.content = panel.review(review)

    def _draw(self) -> None:
        if self._sight.fields:
            self._scene.draw(self._sight.fields, self._colouring.value, self._hide_invalid.value)
            self._scene.show_frame(self._frame.value)
        else:
            self._scene.clear()

    def _play(self) -> None:
        if self._playing.value:
            self._frame.value = (self._frame.value + 1) % FRAMES
            self._scene.show_frame(self._frame.value)

    def _scrub(self, frame: int) -> None:
        self._playing.value, self._frame.value = False, int(frame)
        self._scene.show_frame(int(frame))

    def _save(self, clip_id: str, column: Literal["review", "note"], value: str | None) -> None:
        if not PUBLISHED_CLIP_ID.fullmatch(clip_id):
            raise UsageError("Only a clip can be reviewed. Fetch the episode first.")
        review = save_review(self._home, clip_id, column, value)
        if clip_id == self._sight.id:
            self._status.content = panel.review(review)
        self._on_saved(self, review)

    def _fetch(self, published_id: str) -> None:
        self._fetch_button.visible, self._status.content = (
            False,
            panel.message("Fetching. The terminal shows how far it is."),
        )
        project = self._gallery.project
        try:
            fetch_episode(project.renewed(), episode_in(published_id))
        finally:
            self._show()


class _LocalServer(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Viser would open a tunnel to its own host."""


def serve_viewer(gallery: Gallery, chosen: list[str], port: int, say: Callable[[str], None]) -> NoReturn:
    require_free_port(port)  # Viser would take the next in silence.
    start_reviews(gallery.project.home)
    with redirect_stdout(io.StringIO()):
        server = _LocalServer(HOST, port, label="pointworld-assets", verbose=False)
    server.gui.configure_theme(
        control_layout="fixed", control_width="large", dark_mode=True, show_logo=False, show_share_button=False
    )
    server.scene.set_up_direction("+z")
    tabs: dict[int, Tab] = {}

    def on_saved(saver: Tab, review: Row) -> None:
        for tab in list(tabs.values()):
            if tab is not saver:
                tab.follow(review)

    @server.on_client_connect
    async def open_tab(client: viser.ClientHandle) -> None:
        tabs[client.client_id] = Tab(client, gallery, chosen, on_saved)
        start(tabs[client.client_id].serve)

    @server.on_client_disconnect
    async def close_tab(client: viser.ClientHandle) -> None:
        if tab := tabs.pop(client.client_id, None):
            tab.close()

    say(f"The viewer has {len(chosen)} to show at http://{HOST}:{port}. Ctrl-C stops it.")
    while True:
        time.sleep(1)
