"""One browser tab: its controls, and the clip that it shows."""

import queue
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import viser

from pointworld_assets.curation.fetched import fetch_episode
from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, episode_in, episode_of
from pointworld_assets.tables.reviews import read_reviews, save_review
from pointworld_assets.tables.schemas import Row
from pointworld_assets.viewer import panel
from pointworld_assets.viewer.scene import COLOURINGS, Scene
from pointworld_assets.viewer.sight import Gallery, Sight
from pointworld_assets.workspace.errors import UsageError, explain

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
        self._sight = Sight("")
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
        sight = self._gallery.look(self._chosen[self._place])
        review = read_reviews(self._home).get(sight.id, {})
        self._sight = sight
        self._heading.content = panel.heading(sight, self._place + 1, len(self._chosen))
        self._show_review(review)
        self._facts.content = panel.facts(sight)
        self._fetch_button.visible = sight.is_absent and not sight.blocked and self._home.writable
        self._draw()
        if sight.fields and self._framed != episode_of(sight.id):
            self._framed = episode_of(sight.id)
            self._scene.frame_view(sight.fields)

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
