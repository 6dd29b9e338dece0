"""A real S3 server on loopback, and a proxy before it that adds delay and faults."""

import hashlib
import http.client
import json
import os
import shutil
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import s3fs

from tests.offline import environment
from tests.servers import Handler, Server
from tests.services import accepts, free_port, running
from tests.world import wait_until

KEY, SECRET = "MADEUPACCESSKEY", "made-up-secret-0123456789"
NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "NO_GCE_CHECK": "true",
}
"""With these, no bucket client looks for credentials or leaves this machine."""
BUCKET = "data"
_WEED = Path(__file__).parents[1] / ".venv/seaweedfs/bin/weed"


@cache  # Were a forked child to collect it, the parent would lose its connections.
def direct(port):
    """A client of the tests' own."""
    options = {"config_kwargs": {"region_name": "us-east-1", "signature_version": "s3v4"}, "use_listings_cache": False}
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}", **options)


@contextmanager
def s3_server(folder):
    weed = shutil.which("weed") or _WEED
    assert Path(weed).exists(), "install SeaweedFS: `make .venv/seaweedfs`"
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=100", "-volume.preStopSeconds=0"),
        *("-master.volumeSizeLimitMB=1000", *(f"-{name}={port}" for name, port in ports.items())),
    ]

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            if accepts(ports["s3.port"]):
                direct(ports["s3.port"]).makedirs(BUCKET, exist_ok=True)
                direct(ports["s3.port"]).pipe_file(f"{BUCKET}/ready", b"x" * 10_000)
                return True
        return False

    with (folder / "log").open("w") as log, running(command, stdout=log, stderr=log, cwd=folder) as process:
        with environment(os.environ | NO_CLOUD):
            wait_until(is_ready)
        yield ports["s3.port"]
        process.kill()


class Asked(NamedTuple):
    method: str
    path: str
    size: int
    """Of the bodies, both ways."""


class Proxy(Server):
    """`fail` takes a status, cut or garble."""

    def __init__(self, port):
        super().__init__(None, _Forward)
        self.upstream = port
        self.prefix = f"{BUCKET}/{os.urandom(4).hex()}"
        self.on_request = lambda method, path: None
        self.in_flight = set()
        self.most_in_flight = 0
        self.memory = None
        """Given a dict, it answers repeated requests from there."""

    def address(self, name):
        return f"s3://{self.prefix}/{name}"

    @property
    def store(self):
        return direct(self.upstream)

    def upload(self, folder, name):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.store.pipe({f"{self.prefix}/{name}/{path.relative_to(folder)}": path.read_bytes() for path in files})
        return self.address(name)

    def tree(self, name):
        top = f"{self.prefix}/{name}/"
        return {
            path.removeprefix(top): hashlib.sha256(self.store.cat_file(path)).hexdigest()
            for path in self.store.find(top)
        }


class _Forward(Handler):
    connection_up = None

    def forward(self):
        server, path = self.server, unquote(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.on_request(self.command, path)
        fault = next((faults.pop(0) for needle, faults in server.faults.items() if needle in path and faults), None)
        if isinstance(fault, int):
            return self.reply(
                fault, b"" if self.command == "HEAD" else f"<Error><Code>E{fault}</Code></Error>".encode()
            )
        server.in_flight.add(self)
        server.most_in_flight = max(server.most_in_flight, len(server.in_flight))
        time.sleep(server.delay)
        memory, request = {} if server.memory is None else server.memory, (self.command, path, self.headers["Range"])
        if request not in memory:
            self.connection_up = self.connection_up or http.client.HTTPConnection("127.0.0.1", server.upstream)
            self.connection_up.request(self.command, self.path, body, dict(self.headers))
            memory[request] = (answer := self.connection_up.getresponse()), answer.read()
        answer, content = memory[request]
        server.in_flight.discard(self)
        server.requests.append(Asked(self.command, path, len(body) + len(content)))
        if fault == "garble":
            content = content[:-1] + bytes([content[-1] ^ 1])
        headers = {
            name: value for name, value in answer.getheaders() if name not in ("Transfer-Encoding", "Date", "Server")
        }
        return self.reply(answer.status, content, headers, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
