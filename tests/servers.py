"""A loopback server that plays the Hub or the trajectory bucket, with faults on request."""

import gzip
import hashlib
import json
import re
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Request(NamedTuple):
    path: str
    headers: dict
    method: str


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
        self.page = 6
        self.revoked_tokens = set()
        self.honours_range = True
        self.longest_range = 1 << 60
        self.cdn = None
        """A `Cdn`, to which parts are redirected."""
        self.answers_head = True
        self.refused = []
        """Why it refused each request that no fault was set for."""
        self.sends_hash = None
        self.delay = 0
        self.rate = None
        """Bytes a second for each connection."""
        self.released = threading.Event()
        self.gave_up = 0
        """How often a silence ended before the test did."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def fail(self, needle, *faults):
        """Each request whose path holds `needle` takes the next fault: a status, cut, drop, garble, stall or silence.

        A status may come with headers and a body, as a tuple.
        """
        self.faults[needle] = list(faults)

    def keep_silent(self):
        self.gave_up += not self.released.wait(300)

    def asked_for(self, needle):
        return [request for request in self.requests if needle in request.path]

    def downloads(self):
        """The shards that the Hub was asked for since the last call, each as often as it was."""
        asked, self.requests = self.asked_for("flows-fs-optimized/shard-"), []
        return sorted(request.path.split("/")[-2] for request in asked if request.path.endswith("part-0000"))

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.

    def why_refused(self, target, asked_range):
        return None


class Cdn(Server):
    """Serves a signed address for an hour, with its query as it was given.

    An address that was asked for with a `Range` serves only that range.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.grants = {}
        self.clock = time.time
        self.allows = lambda asked_range: True

    def sign(self, name, asked_range):
        # Sorting this query or encoding it anew would change it.
        query = f"Signature={secrets.token_urlsafe()}~_&disposition=inline%3B+filename*%3DUTF-8%27%27a%2fb&Expires=1"
        target = f"/{quote(name)}?{query}"
        self.grants[target] = (asked_range, self.clock() + 3600)
        return self.url + target

    def why_refused(self, target, asked_range):
        if target not in self.grants:
            return "invalid signature"
        bound_range, expiry = self.grants[target]
        if self.clock() > expiry:
            return "expired"
        return None if bound_range in (None, asked_range) and self.allows(asked_range) else "invalid range"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        return self.do_GET() if self.server.answers_head else self.reply(405, b"")

    def take_fault(self, path):
        """Faults that spoil a body wait for a request that gets one."""
        for needle, faults in self.server.faults.items():
            if needle in path and faults and not (self.command == "HEAD" and faults[0] in ("cut", "garble", "stall")):
                return faults.pop(0)
        return None

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, headers = unquote(url.path), {name.lower(): value for name, value in self.headers.items()}
        server.requests.append(Request(path, headers, self.command))
        if cause := server.why_refused(self.path, headers.get("range")):
            server.refused.append(cause)
            return self.reply(403, f"Auth failed: {cause}".encode())
        if headers.get("authorization", "").removeprefix("Bearer ") in server.revoked_tokens:
            return self.reply(401, b"", {"X-Error-Message": "Invalid credentials in Authorization header"})
        fault = self.take_fault(path)
        if fault == "drop":
            self.close_connection = True
            return None
        if isinstance(fault, int):
            return self.reply(fault, b"no", {"Retry-After": "0"})
        if isinstance(fault, tuple):
            return self.reply(*fault)
        server.keep_silent() if fault == "silence" else server.released.wait(server.delay)
        if "/revision/" in path:
            return self.reply(200, json.dumps({"id": "acme/replica", "sha": server.commit}).encode())
        if "/tree/" in path:
            return self.list_files(url)
        file = server.folder / re.sub(rf"^/((datasets/)?[^/]+/[^/]+/(resolve|cached)/{server.commit}/)?", "", path)
        if not file.is_file():
            return self.reply(404, b"no such file")
        if server.cdn and "/resolve/" in path:
            if ".part-" not in path:
                return self.reply(307, b"", {"Location": url.path.replace("/resolve/", "/cached/")})
            signed = server.cdn.sign(str(file.relative_to(server.folder)), headers.get("range"))
            return self.reply(302, b"", {"Location": signed})
        size, status, headers = file.stat().st_size, 200, {}
        first, last = 0, size - 1
        if server.honours_range and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last, status = int(asked[1]), min(int(asked[2] or last), last), 206
            last = min(last, first + server.longest_range - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            if first >= size:
                return self.reply(416, b"", {"Content-Range": f"bytes */{size}"})
        if self.command == "HEAD":
            return self.reply(status, b"", {"Content-Length": size})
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
        files = sorted(self.server.folder.rglob("*"))
        first = int(parse_qs(url.query).get("from", ["0"])[0])
        page = []
        for file in files[first : first + self.server.page]:
            size, name = file.stat().st_size, str(file.relative_to(self.server.folder))
            if file.is_dir():
                page.append({"type": "directory", "path": name, "size": 0, "oid": "0" * 40})
                continue
            lfs = {"oid": hashlib.sha256(file.read_bytes()).hexdigest(), "size": size, "pointerSize": 130}
            page.append(
                {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs if ".part-" in name else None}
            )
        more = {"Link": f'<{self.server.url}{url.path}?from={first + self.server.page}>; rel="next"'}
        self.reply(200, json.dumps(page).encode(), more if first + self.server.page < len(files) else {})

    def reply(self, status, content, headers=None, fault=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        broken = fault in ("cut", "stall")
        if self.command != "HEAD":
            self.send(memoryview(content)[: len(content) // 3 if broken else None])
        if fault == "stall":
            self.server.keep_silent()
        self.close_connection = broken

    def send(self, content):
        began, step = time.monotonic(), 1 << 18
        for start in range(0, len(content), step):
            if self.server.rate:
                time.sleep(max(0, began + min(start + step, len(content)) / self.server.rate - time.monotonic()))
            self.wfile.write(content[start : start + step])
