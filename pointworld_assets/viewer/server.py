"""Serves the viewer on one port of this machine: the page, its requests, and viser's scene, which is passed through."""

import hmac
import ipaddress
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from pointworld_assets.viewer.session import Request, Session
from pointworld_assets.viewer.stage import Stage, start_stages
from pointworld_assets.workspace.errors import explain
from pointworld_assets.workspace.ports import HOST, require_free_port
from pointworld_assets.workspace.workers import start

_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_MOST_REQUEST_BYTES = 20_000_000


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(
        self, session: Session, stages: dict[str, Stage], scene_port: int, secret: str, *arguments: Any
    ) -> None:
        self._secret = secret
        self._session, self._stages, self._scene_port = session, stages, scene_port
        with suppress(ConnectionError):  # The page was closed.
            super().__init__(*arguments)

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not _is_own_page(self.headers.get("Host", ""), self.headers.get("Origin")):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the viewer itself, at localhost or an IP address")
            return False
        # It is in the path, since a cookie would go to every port of this machine.
        given, slash, rest = self.path.removeprefix("/").partition("/")
        if not slash or not hmac.compare_digest(given.encode(), self._secret.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the whole address that the viewer printed, up to its last /")
            return False
        self.path = f"/{rest}"
        return True

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if path == "/scene/" or self.headers.get("Upgrade"):
            self._pass_through()
        elif path in _FILES:
            name, kind = _FILES[path]
            self._reply(HTTPStatus.OK, kind, files(__package__).joinpath(name).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != "/answer" or not length.isdecimal() or int(length) > _MOST_REQUEST_BYTES:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        try:
            request = Request.model_validate(json.loads(self.rfile.read(int(length))))
            stage = self._stages.get(request.stage or "")
            answer, view = self._session.answer(request, stage.view.id if stage else None)
            if stage and view:
                stage.show(view)
            answer["has_stage"] = bool(stage)
            status = HTTPStatus.OK
        except Exception as error:  # The page keeps its reviews, says why they are not saved, and tries again.
            status, answer = HTTPStatus.CONFLICT, {"error": explain(error)}
        self._reply(status, "application/json", json.dumps(answer).encode())

    def log_message(self, format: str, *arguments: Any) -> None:
        """The terminal is for the product's own messages."""

    def _reply(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Cache-Control": "no-store",
            "Content-Security-Policy": _POLICY,
        }
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def _pass_through(self) -> None:
        self.close_connection = True
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        with socket.create_connection((HOST, self._scene_port)) as scene:
            scene.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            scene.sendall(f"GET / HTTP/1.1\r\n{headers}\r\n".encode("latin-1"))
            start(_copy, self.connection, scene)
            _copy(scene, self.connection)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while block := source.recv(1 << 16):
            target.sendall(block)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _is_own_page(host: str, origin: str | None) -> bool:
    """A forwarded port may have any number. Any name but localhost could be another site's, pointed at this machine."""
    try:
        if (name := urlsplit(f"//{host}").hostname) != "localhost":
            ipaddress.ip_address(name or "")
        return origin is None or urlsplit(origin).netloc == host
    except ValueError:
        return False


def serve_viewer(session: Session, port: int, secret: str, on_ready: Callable[[str], None]) -> None:
    require_free_port(port)
    stages: dict[str, Stage] = {}
    with ThreadingHTTPServer((HOST, port), partial(_Handler, session, stages, start_stages(stages), secret)) as server:
        on_ready(f"http://{HOST}:{port}/{secret}/")
        server.serve_forever()
