"""Addresses that cannot work, and tars behind HTTP."""

import json
import sys
from pathlib import Path

import pytest

from tests.s3 import SECRET
from tests.world import PLAIN, S0, tree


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
    said = built.cli("subset", "--where", "true", "--out", "s3://bucket/x", status=2).stderr
    assert 'pip install "pointworld-assets[s3]"' in said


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
