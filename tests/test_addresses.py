"""Addresses that cannot work, tars behind HTTP, and Google's store as far as a stand-in goes."""

import base64
import hashlib
import json
import os
import sys
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
import pytest

from pointworld_assets import ClipDataset
from tests.s3 import SECRET
from tests.servers import Handler, Server
from tests.world import PLAIN, S0, SETTLED, tree


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["subset", "--where", "true", "--out", "ftp://host/x"], "Give s3://"),
        (["subset", "--where", "true", "--out", f"s3://key:{SECRET}/more@bucket/x"], "cannot hold credentials"),
        (["run", "0", "--source", "azure://bucket"], "s3://, gs://"),
        (["run", "0", "--home", "s3://bucket/home"], "on a filesystem"),
        (["preview", PLAIN.clip_ids[0], "-o", "s3://bucket/x.png"], "on a filesystem"),
    ],
)
def test_a_wrong_address_is_one_line_and_makes_no_folder(built, arguments, said):
    error = built.cli(*arguments, status=2).stderr
    assert said in error and error.count("\n") == 1 and SECRET not in error and not list(Path().glob("*:"))


def test_a_missing_extra_is_named(built, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert '".[s3]"' in built.cli("subset", "--where", "true", "--out", "s3://bucket/x", status=2).stderr


@pytest.mark.parametrize("honours_range", [True, False])
def test_mix_reads_tars_over_http_and_records_no_signature(built, serve, honours_range):
    server = serve(built.home / "wds/train")
    server.honours_range = honours_range
    server.fail(S0, None, "cut", 503)
    names = "shard-00000{0..2}-train-00000.tar"
    for out, shards in (("local", f"{built.home}/wds/train/{names}"), ("web", f"{server.url}/{names}?token={SECRET}")):
        Path("mix.yaml").write_text(json.dumps({"sources": [{"shards": shards, "allow_missing": True}]}))
        said = built.cli("mix", "mix.yaml", "-o", out).stderr
    assert tree("web/train") == tree("local/train") and "1 tars missing" in said
    server.fail(S0, 403)
    said += built.cli("mix", "mix.yaml", "-o", "web", status=1).stderr
    assert SECRET.encode() not in b"".join(
        [said.encode(), *(path.read_bytes() for path in Path("web").rglob("*.json"))]
    )


def test_a_password_in_trajectories_is_sent_and_not_recorded(world, bucket):
    world.set(trajectories=bucket.url.replace("://", f"://me:{SECRET}@"))
    world.cli("subset", "--find", "lab = 'Alpha'", "--out", world.home / "out")
    assert all("authorization" in request.headers for request in bucket.requests)
    assert not [path for path in world.home.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


class GoogleStandIn(Handler):
    """The part of the JSON API that reading takes."""

    def do_GET(self):
        url = urlsplit(self.path)
        name, query, folder = unquote(url.path.partition("/o")[2].lstrip("/")), parse_qs(url.query), self.server.folder
        if "alt" in query:
            self.path = "/" + quote(name)
            return super().do_GET()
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

    def described(self, name):
        content = (self.server.folder / name).read_bytes()
        md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {"kind": "storage#object", "bucket": "b", "name": name, "size": str(len(content)), "md5Hash": md5}


def test_a_source_recordings_and_a_training_folder_at_a_gs_address(world, template):
    with Server(world.root, GoogleStandIn) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.url
        world.set(source="gs://b/hub", trajectories="gs://b/droid_raw")
        server.fail("trajectory.h5", "garble")
        assert world.build().states() == SETTLED and tree(world.home / "wds") == tree(template.home / "wds")
        np.testing.assert_equal(
            list(ClipDataset("gs://b/home/wds", split="test")), list(ClipDataset(world.home / "wds", split="test"))
        )
