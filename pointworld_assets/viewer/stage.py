"""The 3D half of the page. Viser draws it, and has the controls for how it looks. It reviews nothing.

A connection to viser is shown nothing until our own page, which can read its token, asks for a clip.
"""

import html
import io
import queue
import secrets
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import viser

from pointworld_assets.droid.ids import FRAMES, episode_of
from pointworld_assets.viewer.gallery import ClipView
from pointworld_assets.viewer.scene import COLOURINGS, Scene
from pointworld_assets.workspace.errors import explain
from pointworld_assets.workspace.ports import HOST
from pointworld_assets.workspace.workers import start

_FRAME_SECONDS = 0.2


class Stage:
    """One tab's scene. All its work is done by `serve`, in the order in which it was asked for."""

    def __init__(self, client: viser.ClientHandle) -> None:
        self.token = secrets.token_hex(16)
        self.view = ClipView("")
        self._drawn: ClipView | None = None
        self._framed: str | None = None
        self._scene = Scene(client)
        self._tasks: queue.Queue[Callable[[], object] | None] = queue.Queue()
        # Those typed as Any are set from here, and mypy takes viser's `value` to be read-only.
        self._frame: Any = client.gui.add_slider("Frame", 0, FRAMES - 1, 1, 0)
        self._playing: Any = client.gui.add_checkbox("Play", True)
        self._colouring = client.gui.add_dropdown("Colour by", COLOURINGS)
        self._hide_invalid = client.gui.add_checkbox("Hide invalid", True)
        self._label = client.gui.add_html("")
        self._on_update(self._frame, self._scrub)
        self._on_update(self._colouring, lambda value: self._draw())
        self._on_update(self._hide_invalid, lambda value: self._draw())

    def show(self, view: ClipView) -> None:
        self.view = view
        self._tasks.put(lambda: None if self._drawn is self.view else self._draw())

    def close(self) -> None:
        self._tasks.put(None)

    def serve(self) -> None:
        task: Callable[[], object] | None = self._draw
        while task:
            try:
                task()
            except Exception as error:  # The tab must go on to other clips.
                self._scene.clear()
                self._set_label(f"It cannot be drawn: {explain(error)}")
            try:
                task = self._tasks.get(timeout=_FRAME_SECONDS)
            except queue.Empty:
                task = self._play

    def _on_update(self, control: Any, act: Callable[[Any], None]) -> None:
        async def enqueue(event: Any) -> None:  # Viser calls plain functions from a pool, in no fixed order.
            if event.client:
                self._tasks.put(partial(act, event.target.value))

        control.on_update(enqueue)

    def _draw(self) -> None:
        view = self._drawn = self.view
        self._scene.clear()
        if view.fields:
            self._scene.draw(view.fields, self._colouring.value, self._hide_invalid.value)
            self._scene.show_frame(self._frame.value % FRAMES)
        if view.fields and self._framed != episode_of(view.id):
            self._framed = episode_of(view.id)
            self._scene.frame_view(view.fields)
        self._set_label()

    def _set_label(self, text: str = "") -> None:
        """It arrives after the points, and so tells the page which clip is in the picture."""
        drawn = html.escape(self._drawn.id if self._drawn else "")
        has_points = " data-has-points" if self._drawn and self._drawn.fields and not text else ""
        self._label.content = (
            f'<span data-stage="{self.token}" data-clip="{drawn}"{has_points}>{html.escape(text)}</span>'
        )

    def _play(self) -> None:
        if self._playing.value:
            self._frame.value = (self._frame.value + 1) % FRAMES
            self._scene.show_frame(self._frame.value)

    def _scrub(self, frame: int) -> None:
        self._playing.value, self._frame.value = False, min(max(int(frame), 0), FRAMES - 1)
        self._scene.show_frame(self._frame.value)


class _LocalServer(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Viser would open a tunnel to its own host."""


def start_stages(stages: dict[str, Stage]) -> int:
    """Keeps `stages` by their tokens. Returns viser's port."""
    with redirect_stdout(io.StringIO()):
        server = _LocalServer(HOST, 0, label="Scene", verbose=False)
    server.gui.configure_theme(control_width="small", dark_mode=True, show_logo=False, show_share_button=False)
    server.scene.set_up_direction("+z")
    tokens: dict[int, str] = {}

    @server.on_client_connect
    async def open_stage(client: viser.ClientHandle) -> None:
        stage = Stage(client)
        stages[stage.token], tokens[client.client_id] = stage, stage.token
        start(stage.serve)

    @server.on_client_disconnect
    async def close_stage(client: viser.ClientHandle) -> None:
        if stage := stages.pop(tokens.pop(client.client_id, ""), None):
            stage.close()

    return server.get_port()
