"""A loopback server that plays the Hub or the trajectory bucket, with faults on request."""

import gzip
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


class Request(NamedTuple):
    path: str
    headers: dict


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, folder, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.requests = []
        self.faults = {}
        self.honours_range = True
        self.cdn = None
        """Another server, to which parts are redirected with a signature."""
        self.sends_hash = None
        self.delay = 0
        self.rate = None
        """Bytes a second for each connection."""
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def fail(self, needle, *faults):
        """Each request whose path holds `needle` takes the next fault: a status, cut, garble, stall or silence.

        A status may come with headers and a body, as a tuple.
        """
        self.faults[needle] = list(faults)

    def asked_for(self, needle):
        return [request for request in self.requests if needle in request.path]

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        server.requests.append(Request(path, {name.lower(): value for name, value in self.headers.items()}))
        fault = next((faults.pop(0) for needle, faults in server.faults.items() if needle in path and faults), None)
        if isinstance(fault, int):
            return self.reply(fault, b"no", {"Retry-After": "0"})
        if isinstance(fault, tuple):
            return self.reply(*fault)
        server.released.wait(300 if fault == "silence" else server.delay)
        if "/revision/" in path:
            return self.reply(200, json.dumps({"id": "acme/replica", "sha": server.commit}).encode())
        if "/tree/" in path:
            return self.list_files(url)
        file = server.folder / re.sub(rf"^/((datasets/)?[^/]+/[^/]+/(resolve|cached)/{server.commit}/)?", "", path)
        if not file.is_file():
            return self.reply(404, b"no such file")
        if server.cdn and "/resolve/" in path:
            signed = f"{server.cdn.url}/{file.relative_to(server.folder)}?signature=s{len(server.requests)}"
            moved = (302, signed) if ".part-" in path else (307, url.path.replace("/resolve/", "/cached/"))
            return self.reply(moved[0], b"", {"Location": moved[1]})
        size, status, headers = file.stat().st_size, 200, {}
        first, last = 0, size - 1
        if server.honours_range and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last, status = int(asked[1]), min(int(asked[2] or last), last), 206
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
        with file.open("rb") as opened:
            opened.seek(first)
            content = opened.read(max(0, last + 1 - first))
        if server.sends_hash:
            headers["x-goog-hash"] = server.sends_hash(file.read_bytes())
        if fault == "garble":
            content = bytes(byte ^ 0x55 for byte in content)
        if "/cached/" in path:
            content, headers["Content-Encoding"] = gzip.compress(content), "gzip"
        return self.reply(status, content, headers, fault)

    def list_files(self, url):
        files = sorted(path for path in self.server.folder.rglob("*") if path.is_file())
        first = int(parse_qs(url.query).get("from", ["0"])[0])
        page = []
        for file in files[first : first + PAGE]:
            size, name = file.stat().st_size, str(file.relative_to(self.server.folder))
            lfs = {"oid": hashlib.sha256(file.read_bytes()).hexdigest(), "size": size, "pointerSize": 130}
            page.append(
                {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs if ".part-" in name else None}
            )
        more = {"Link": f'<{self.server.url}{url.path}?from={first + PAGE}>; rel="next"'}
        self.reply(200, json.dumps(page).encode(), more if first + PAGE < len(files) else {})

    def reply(self, status, content, headers=None, fault=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        broken = fault in ("cut", "stall")
        self.send(memoryview(content)[: len(content) // 3 if broken else None])
        if fault == "stall":
            self.server.released.wait(300)
        self.close_connection = broken

    def send(self, content):
        began, step = time.monotonic(), 1 << 18
        for start in range(0, len(content), step):
            if self.server.rate:
                time.sleep(max(0, began + min(start + step, len(content)) / self.server.rate - time.monotonic()))
            self.wfile.write(content[start : start + step])
