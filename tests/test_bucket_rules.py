"""What S3 and Google's store do by their own documents, as far as stand-ins go."""

import base64
import hashlib
import json
import os
import re
import ssl
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest

from pointworld_assets import ClipDataset, PointWorldError, defined
from pointworld_assets.transfer import buckets
from pointworld_assets.transfer.buckets import place_at
from pointworld_assets.transfer.remote import ATTEMPTS
from tests.folders import numbered_folder
from tests.s3 import KEY, SECRET
from tests.servers import Handler, Request, Server
from tests.test_automation import Daemon, settle
from tests.world import COMMAND, PLAIN, SETTLED, tree


class GoogleStandIn(Handler):
    """The part of the JSON API that reading and a resumable upload take."""

    def do_GET(self):
        url = urlsplit(self.path)
        name, query, folder = unquote(url.path.partition("/o")[2].lstrip("/")), parse_qs(url.query), self.server.folder
        if "alt" in query:
            self.path = "/" + quote(name)
            return super().do_GET()
        self.server.requests.append(Request(self.path, {}, "GET"))
        if fault := self.take_fault("/storage/"):
            return self.reply(fault, json.dumps({"error": {"code": fault, "message": "Invalid Credentials"}}).encode())
        if name:
            found = (folder / name).is_file()
            return self.reply(200 if found else 404, json.dumps(self.described(name) if found else {}).encode())
        prefix = query.get("prefix", [""])[0]
        names = [
            n
            for path in folder.rglob("*")
            if path.is_file() and (n := str(path.relative_to(folder))).startswith(prefix)
        ]
        below = {
            n: prefix + n.removeprefix(prefix).split("/")[0] + "/"
            for n in names
            if "delimiter" in query and "/" in n.removeprefix(prefix)
        }
        items = [self.described(n) for n in sorted(names) if n not in below]
        return self.reply(
            200,
            json.dumps({"kind": "storage#objects", "items": items, "prefixes": sorted(set(below.values()))}).encode(),
        )

    def do_POST(self):
        body, part = self.rfile.read(int(self.headers["Content-Length"])), self.headers.get("Content-Range")
        if not part:
            return self.reply(200, b"", {"Location": f"{self.server.url}/session/{json.loads(body)['name']}"})
        self.server.requests.append(Request(part, {}, "POST"))
        if fault := self.take_fault(part):
            return self.reply(fault, b"{}")
        with (self.server.folder / self.path.removeprefix("/session/")).open("ab") as file:
            assert part.startswith(f"bytes {file.tell()}-")
            file.write(body)
            size = file.tell()
        done = part.endswith(f"/{size}")
        return self.reply(200, b"{}") if done else self.reply(308, b"", {"Range": f"bytes=0-{size - 1}"})

    def described(self, name):
        content = (self.server.folder / name).read_bytes()
        md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {"kind": "storage#object", "bucket": "b", "name": name, "size": str(len(content)), "md5Hash": md5}


class S3StandIn(Handler):
    """Serves and takes objects. Its caller may not list the bucket, and its token may run out."""

    def refuse(self, status, code):
        return self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    def do_GET(self):
        name = urlsplit(self.path).path.removeprefix("/b")
        if self.headers.get("X-Amz-Security-Token") != self.server.token:
            self.server.on_expiry()
            return self.refuse(400, "ExpiredToken")
        if not (self.server.folder / unquote(name).lstrip("/")).is_file():
            return self.refuse(403, "AccessDenied")
        self.path = name
        return super().do_GET()

    def do_PUT(self):
        self.server.requests.append(Request(self.path, dict(self.headers), "PUT"))
        if "Content-Length" not in self.headers or any("trailer" in name.lower() for name in self.headers):
            self.reply(501, b"<Error><Code>NotImplemented</Code></Error>", fault="cut")
            return None
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if fault := self.take_fault(self.path):
            return self.refuse(fault, "ServiceUnavailable")
        self.server.parts[etag := hashlib.md5(body).hexdigest()] = body
        return self.reply(200, b"", {"ETag": etag})

    def do_POST(self):
        listed = re.findall("<ETag>(.*?)</ETag>", self.rfile.read(int(self.headers["Content-Length"])).decode())
        if listed:
            Path("assembled").write_bytes(b"".join(map(self.server.parts.get, listed)))
        return self.reply(200, b"<Result><UploadId>one</UploadId></Result>")

    def do_DELETE(self):
        self.server.parts.clear()
        return self.reply(204, b"")


@pytest.fixture
def amazon(world):
    with Server(world.root, S3StandIn) as server:
        server.token, server.on_expiry, server.parts = None, lambda: None, {}
        os.environ["AWS_ENDPOINT_URL"] = server.url
        yield server


@pytest.fixture
def google(world):
    with Server(world.root, GoogleStandIn) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        yield server


@pytest.fixture
def three_parts(monkeypatch):
    monkeypatch.setattr(buckets, "PART_BYTES", 1000)
    Path("large.tar").write_bytes(np.random.default_rng(0).bytes(2500))
    return Path("large.tar")


def test_a_source_recordings_and_a_training_folder_at_a_gs_address(world, google, template):
    world.set(source="gs://b/hub", trajectories="gs://b/droid_raw")
    google.fail("trajectory.h5", "garble")
    assert world.build().states() == SETTLED and tree(world.home / "wds") == tree(template.home / "wds")
    np.testing.assert_equal(
        list(ClipDataset("gs://b/home/wds", split="test")), list(ClipDataset(world.home / "wds", split="test"))
    )


def test_a_session_token_that_runs_out_is_read_again_from_the_renewed_profile(world, amazon):
    def renew():
        keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\naws_session_token={amazon.token}"
        Path("renewed").write_text(f"[default]\n{keys}\n"), Path("renewed").rename("credentials")

    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = str(Path("credentials").absolute())
    licence, expected = place_at("s3://b/hub/LICENSE.txt"), (world.hub / "LICENSE.txt").read_bytes()
    amazon.token = "first"
    renew()
    assert licence.read() == expected
    amazon.token = "renewed-in-time"
    renew()
    assert licence.read() == expected
    amazon.token, amazon.on_expiry = "renewed-a-moment-too-late", renew
    assert licence.fetch(1000) == expected
    amazon.token, amazon.on_expiry = "never-renewed", lambda: None
    with pytest.raises(PointWorldError, match="Renew the session token"):
        licence.read()


def test_one_503_repeats_one_part_and_a_failed_upload_is_aborted(amazon, three_parts):
    amazon.fail("partNumber=2", 503)
    place_at("s3://b/large.tar").upload(three_parts)
    assert [len(amazon.asked_for(f"partNumber={number}")) for number in (1, 2, 3)] == [1, 2, 1]
    assert Path("assembled").read_bytes() == three_parts.read_bytes()
    amazon.fail("partNumber=3", *[503] * ATTEMPTS)
    with pytest.raises(PointWorldError, match=f"{ATTEMPTS} attempts"):
        place_at("s3://b/large.tar").upload(three_parts)
    assert amazon.parts == {}


def test_one_503_repeats_one_part_at_google_too(world, google, three_parts):
    google.fail("bytes 1000-", 503)
    place_at("gs://b/large.tar").upload(three_parts)
    assert [request.path.split()[1][:4] for request in google.requests] == ["0-99", "1000", "1000", "2000"]
    assert (world.root / "large.tar").read_bytes() == three_parts.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("status", "requests", "said"), [(503, ATTEMPTS, "Run again later"), (401, 1, "gcloud auth")])
def test_googles_refusals_meet_one_policy_and_give_one_line(world, google, status, requests, said):
    google.fail("/storage/", *[status] * 999)
    Path("mix.yaml").write_text("sources: [{shards: 'gs://b/tars/*.tar'}]")
    result = subprocess.run([*COMMAND, "mix", "mix.yaml", "-o", "out"], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert said in line and len(google.requests) == requests


def test_an_absent_trajectory_without_the_right_to_list_names_that_right(world, amazon):
    world.set(trajectories="s3://b/droid_raw")
    world.trajectory(PLAIN).unlink()
    assert "s3:ListBucket" in world.cli("run", "0", status=1).stderr
    assert world.states()["shard-000000"] == "failed"


def test_an_upload_over_https_has_plain_parts(world, three_parts):
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    )
    subprocess.run([*certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Server(world.root, S3StandIn)
    tls.load_cert_chain("cert", "key")
    server.socket, server.parts = tls.wrap_socket(server.socket, server_side=True), {}
    os.environ.update(AWS_ENDPOINT_URL=server.url.replace("http", "https"), AWS_CA_BUNDLE=str(Path("cert").absolute()))
    with server:
        place_at("s3://b/large.tar").upload(three_parts)
        place_at("s3://b/small.json").write(b"{}")
    assert Path("assembled").read_bytes() == three_parts.read_bytes() and b"{}" in server.parts.values()


def test_a_defined_mixtures_remote_tars_are_asked_for_rarely(world, serve, monkeypatch):
    server = serve(numbered_folder(world.root / "numbered", 5, per_tar=1) / "train")
    shards = f"{server.url}/part00{{0..5}}-train-00000.tar"
    world.cli("plan")
    settle(world.home / "mixtures/far.yaml", json.dumps({"sources": [{"shards": shards, "allow_missing": True}]}))
    daemon = Daemon()
    assert daemon.tick("mixtures_sensor") == ["far"]
    daemon.launch("build_mixtures"), server.requests.clear()
    (server.folder / "part000-train-00000.tar").rename(server.folder / "part005-train-00000.tar")
    assert daemon.tick("mixtures_sensor") == daemon.tick("mixtures_sensor") == server.requests == []
    monkeypatch.setattr(defined, "_REMOTE_SECONDS", 0)
    assert daemon.tick("mixtures_sensor") == ["far"] and len(server.requests) == 6
