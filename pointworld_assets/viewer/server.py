"""Serves the viewer, on this machine alone."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import NoReturn

import viser

from pointworld_assets.tables.reviews import start_reviews
from pointworld_assets.tables.schemas import Row
from pointworld_assets.viewer.sight import Gallery
from pointworld_assets.viewer.tab import Tab
from pointworld_assets.workspace.background import start
from pointworld_assets.workspace.ports import HOST, require_free_port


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
