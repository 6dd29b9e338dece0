"""A network that is away for a while, a revoked token, and addresses that cannot work."""

import os
from pathlib import Path

import pytest

from pointworld_assets.transfer import ranges, remote
from pointworld_assets.transfer.remote import ATTEMPTS
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.settings import load_settings, require_host
from tests.services import free_port
from tests.test_route import MANY
from tests.world import EXPORTED, JITTERY, PLAIN, S0, S1, tar_keys, tree

PART = f"{S0}/package"
AWAY = ["drop"] * 3 * ATTEMPTS
COMMANDS = [["run", "0-1"], ["subset", "--find", "lab IN ('Alpha', 'Beta')", "--limit", 99, "--out", "world/home/a"]]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_SHORTEST_OUTAGE_PAUSE", 0.01)


def written(world):
    return sorted(tar_keys(world.home / "wds") + tar_keys(world.home / "a"))


@pytest.mark.one_quick_case
@pytest.mark.parametrize("away", [AWAY, [503] * len(AWAY)])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_download_that_has_begun_waits_says_so_and_goes_on_from_its_byte(world, hub, command, away):
    hub.cdn.fail(PART, "cut", *away)
    said = world.cli(*command).stderr
    assert said.count("is away. The download waits for it, up to 15 minutes.") == said.count("answers again") == 1
    assert hub.cdn.asked_for(PART)[-1].headers["range"] == f"bytes={world.part(S0).stat().st_size // 3}-"
    assert (hub.downloads(), written(world)) == ([S0, S1], EXPORTED)


def test_the_ranges_of_a_download_wait_together(world, hub, template, monkeypatch):
    monkeypatch.setattr(ranges, "_LEAST_RANGE_BYTES", 1)
    monkeypatch.setattr(ranges, "_RANGE_BYTES", world.part(S0).stat().st_size // 40)
    hub.cdn.fail(PART, *[None] * 20, *AWAY * 8)
    assert "is away" in world.cli("run", "0").stderr
    assert world.flows(PLAIN).read_bytes() == template.flows(PLAIN).read_bytes() and hub.downloads() == [S0]


@pytest.mark.slow
@pytest.mark.dagster
@pytest.mark.parametrize("command", COMMANDS)
def test_hosts_that_go_away_between_two_shards_are_waited_for(world, hub, bucket, command):
    world.republish([[PLAIN], [JITTERY]])
    hub.fail("/shard-", None, *AWAY), bucket.fail("trajectory", None, *AWAY)
    assert world.cli(*command, "--workers", 1).stderr.count("is away") == 2
    assert written(world) == sorted(PLAIN.clip_ids + JITTERY.clip_ids)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["hub", "bucket"])
def test_a_host_that_answers_503_to_everything_is_away_too(world, hub, bucket, failing):
    world.cli("run", "0")
    {"hub": hub, "bucket": bucket}[failing].fail("/", *[503] * 100)
    assert "is away" in world.cli("subset", "--find", "lab = 'Alpha'", "--out", "out").stderr
    assert sorted(tar_keys("out")) == sorted(PLAIN.clip_ids + JITTERY.clip_ids)


@pytest.mark.slow
def test_the_wait_has_an_end_and_the_next_download_does_not_wait_again(world, hub):
    world.set(outage_seconds=2), world.cli("plan")
    hub.cdn.fail("/shard-", "cut", *["drop"] * 10_000)
    said = world.cli("run", "0-1", status=1).stderr
    assert "still failed after" in said and len(hub.cdn.asked_for(S1)) == ATTEMPTS


def test_a_host_that_never_answered_fails_quickly_and_no_other_shard_is_tried(world, hub):
    world.republish(MANY), world.cli("plan")
    hub.cdn.url = f"http://127.0.0.1:{free_port()}"
    for quota in ([], ["--limit", 30]):
        said = world.cli("subset", "--find", "true", *quota, "--workers", 1, "--out", "out", status=1).stderr
        assert f"after {ATTEMPTS} attempts" in said and "is away" not in said and "--exclude" not in said
        assert len(hub.downloads()) == 1


@pytest.mark.slow
def test_a_download_from_a_bucket_waits_too(world, s3, monkeypatch):
    monkeypatch.setattr("pointworld_assets.transfer.buckets._PIECE_BYTES", 100_000)
    world.set(source=s3.upload(world.hub, "hub"), connections=1), world.cli("plan")
    s3.fail(PART, None, None, *[503] * len(AWAY))
    assert "is away" in world.cli("run", "0-1").stderr and written(world) == EXPORTED


@pytest.mark.parametrize("pinned", [False, True])
def test_a_saved_token_that_was_revoked_is_done_without(world, hub, template, monkeypatch, pinned):
    if pinned:
        world.cli("plan")
    Path("token").write_text("hf_revoked")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(Path("token").absolute()))
    hub.revoked_tokens.add("hf_revoked"), hub.requests.clear()
    said = world.cli("subset", "--find", f"shard_id = '{S0}'", "--out", "out").stderr
    assert "goes on without one" in said and "hf auth logout" in said and "hf_revoked" not in said
    assert tree("out/test").items() <= tree(template.home / "wds/test").items() and tar_keys("out", "test")
    assert "authorization" in hub.requests[0].headers and "authorization" not in hub.requests[-1].headers


def test_a_revoked_token_for_a_repository_that_needs_one_is_named(world, hub):
    os.environ["HF_TOKEN"] = "hf_revoked"
    hub.revoked_tokens.add("hf_revoked"), hub.fail("/revision/", 401)
    said = world.cli("plan", status=1).stderr
    assert "hf auth logout" in said and "terms" not in said


MALFORMED = [
    "http://[::1/x",
    "https://host]/x",
    "https://",
    "http://a b/x",
    "http://a..b/",
    "http://me:secret@host:port/",
]


@pytest.mark.parametrize("address", [*MALFORMED, "https://host:99999/", "HTTP://[nonsense]/", f"http://{'a' * 64}.org"])
@pytest.mark.parametrize("setting", ["source", "trajectories", "annotations"])
def test_a_malformed_address_is_refused_when_it_is_read(setting, address):
    with pytest.raises(UsageError, match=f"{setting.upper()} has a malformed host") as refusal:
        load_settings(**{setting: address})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "address",
    [
        "http://[::1]:80/a[1",
        "https://me:p[ss@host.org./?a=[",
        "http://my_host",
        "https://bücher.example/",
        "proxy:3128",
    ],
)
def test_an_unusual_address_is_not_refused(address):
    assert require_host(address, "It") is None


def test_the_hubs_address_a_proxy_and_a_mixtures_tars_are_read_by_the_same_parser(world, hub, monkeypatch):
    monkeypatch.setattr("httpx2.Client.send", lambda *_, **__: pytest.fail("a request was made"))
    Path("mix.yaml").write_text(f"sources: [{{shards: '{MALFORMED[0]}.tar'}}]")
    assert "malformed host" in world.cli("mix", "mix.yaml", "-o", "mixed", status=2).stderr
    os.environ["HTTPS_PROXY"] = MALFORMED[0]
    assert "HTTPS_PROXY" in world.cli("plan", status=2).stderr
    os.environ["HF_ENDPOINT"] = MALFORMED[0]
    assert "HF_ENDPOINT has a malformed host" in world.cli("plan", status=2).stderr
