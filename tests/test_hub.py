"""Several connections, and the Hub's ways: a CDN, an allowance, proxies and silence."""

import base64
import hashlib
import os
import select
import signal
import socket
import socketserver
import subprocess
import threading
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import google_crc32c
import httpx2
import pytest

from pointworld_assets.orchestration.instance import open_instance, unfinished_runs
from pointworld_assets.transfer import network, ranges
from pointworld_assets.transfer.network import ATTEMPTS
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import Home
from tests.processes import Command
from tests.services import free_port
from tests.test_automation import Daemon
from tests.world import COMMAND, PLAIN, S0, S1, S2, SETTLED, tree, wait_until

PART = f"{S0}/package"


@pytest.fixture
def cdn(world, hub, monkeypatch):
    """Shard 0 takes about 40 ranges."""
    monkeypatch.setattr(ranges, "_LEAST_RANGE_BYTES", 1)
    monkeypatch.setattr(ranges, "_RANGE_BYTES", world.part(S0).stat().st_size // 40)
    os.environ["HF_TOKEN"] = "hf_synthetic"
    return hub.cdn


def restored(world, template):
    return world.build(S0).flows(PLAIN).read_bytes() == template.flows(PLAIN).read_bytes()


def test_ranges_share_one_signed_address_and_the_token_stays_with_the_hub(world, hub, cdn, template):
    assert restored(world, template)
    [asked] = hub.asked_for(PART)
    assert (asked.method, asked.headers.get("range"), cdn.refused) == ("HEAD", None, [])
    assert len(cdn.asked_for(PART)) >= 40 and not any("authorization" in request.headers for request in cdn.requests)


def test_the_hub_is_asked_only_about_the_repository(world, hub):
    # The Hub's client sends its telemetry once per process, so only a new process would show it.
    subprocess.run([*COMMAND, "plan"], check=True)
    assert hub.asked_for("/tree/")
    assert [request.path for request in hub.requests if "/acme/replica/" not in request.path] == []
    assert {request.headers["user-agent"] for request in hub.requests} == {"pointworld-assets"}
    assert not any("authorization" in request.headers for request in hub.requests)


def test_the_stand_in_refuses_what_the_real_cdn_does(world, hub):
    part = f"{hub.url}/datasets/acme/replica/resolve/{hub.commit}/{world.part(S0).relative_to(world.hub)}"
    bound, free = (httpx2.head(part, headers=asked).headers["Location"] for asked in ({"Range": "bytes=0-9"}, {}))
    place, _, query = free.partition("?")

    def status(url, asked="bytes=10-19"):
        return httpx2.get(url, headers={"Range": asked}).status_code

    assert (status(bound, "bytes=0-9"), status(free)) == (206, 206)
    assert (status(bound), status(f"{place}?{'&'.join(reversed(query.split('&')))}")) == (403, 403)
    hub.cdn.clock = lambda: time.time() + 3601
    assert status(free) == 403 and hub.cdn.refused == ["invalid range", "invalid signature", "expired"]


@pytest.mark.parametrize("answers_head", [True, False])
def test_a_mirror_that_answers_directly_serves_ranges(world, hub, cdn, template, answers_head):
    hub.cdn, hub.answers_head = None, answers_head
    assert restored(world, template)
    ranged = [request for request in hub.asked_for(PART) if "range" in request.headers]
    assert len(ranged) >= 40 and all("authorization" in request.headers for request in ranged)


def test_addresses_that_expire_on_the_way_are_renewed_and_the_connections_stay(world, hub, cdn, template):
    world.set(connections=2)
    cdn.clock = lambda: 3601 * (len(cdn.asked_for(PART)) // 8)
    assert "one connection" not in world.cli("run", "0").stderr and restored(world, template)
    assert set(cdn.refused) == {"expired"} and len(hub.asked_for(PART)) > 4


@pytest.mark.parametrize("still_served", ["open ranges", "no range"])
def test_when_ranges_keep_being_refused_one_connection_goes_on_from_the_same_byte(
    world, hub, cdn, template, still_served
):
    half = world.part(S0).stat().st_size // 2

    def allows(asked):
        first, last = asked.removeprefix("bytes=").split("-") if asked else (0, "")
        return int(first) < half or (not last and still_served == "open ranges")

    world.set(connections=2)
    cdn.allows = allows
    assert world.cli("run", "0").stderr.count("over one connection") == 1 and restored(world, template)
    # A refused connection's last range may reach the server after the request that takes over.
    ranges = [request.headers.get("range") for request in cdn.asked_for(PART)]
    last = [asked for asked in ranges if asked is None or asked.endswith("-")][-1]
    assert last is None if still_served == "no range" else half * 0.8 < int(last[6:-1]) < half * 1.1
    assert len(hub.asked_for(PART)) <= 7 and not any(
        "range" in request.headers for request in hub.asked_for("/resolve/")
    )


@pytest.mark.slow
@pytest.mark.dagster
def test_workers_whose_ranges_are_all_refused_say_so_once(world, cdn, template):
    cdn.allows = lambda asked: asked is None
    assert world.cli("run", "--all", status=1).stderr.count("over one connection") == 1
    assert tree(world.home / "wds") == tree(template.home / "wds")


def test_ranges_are_in_flight_together_up_to_the_setting(world, cdn):
    world.set(connections=5), world.cli("plan")
    cdn.fail(PART, *["stall"] * 40)
    blocks = world.project().source.stream(world.project().manifest.entry(S0).files[0], "a" * 40)
    wait_until(lambda: next(blocks) is not None and len(cdn.asked_for(PART)) >= 5)
    list(islice(blocks, 3)), blocks.close()
    assert len(cdn.asked_for(PART)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("faults", [["cut"], [None, None, "stall"], [None, "silence"], [None, 503, "cut", None, 429]])
def test_a_cut_or_slow_range_is_asked_for_again_without_waiting_for_the_time_out(world, cdn, template, faults):
    world.set(timeout_seconds=100_000)
    cdn.fail(PART, *faults)
    assert restored(world, template)
    assert not cdn.gave_up and len(cdn.asked_for(PART)) > 41


def test_a_server_that_caps_its_ranges_is_asked_for_the_rest(world, cdn, template):
    cdn.longest_range = ranges._RANGE_BYTES * 2 // 3
    assert restored(world, template)


@pytest.mark.slow
def test_a_pause_that_is_asked_of_one_range_holds_for_the_others(world, cdn, template, monkeypatch):
    pauses = []
    monkeypatch.setattr(network, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pauses.append))
    cdn.fail(PART, None, (429, b"", {"Retry-After": "1"}))
    assert restored(world, template) and pauses.count(1) > 2


def test_a_range_that_is_no_longer_wanted_is_not_tried_again(world, hub):
    hub.fail("README", *[503] * 6)
    address = network.Address(network.Network(world.project().settings, ""), f"{hub.url}/README")
    assert not list(address.read(is_wanted=lambda: not hub.asked_for("README")))
    assert len(hub.asked_for("README")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], ["cut", "cut"]])
def test_a_server_that_ignores_ranges_is_asked_once(world, cdn, template, faults):
    cdn.honours_range = False
    cdn.fail(PART, *faults)
    assert restored(world, template) and len(cdn.asked_for(PART)) == 1 + len(faults)


def test_a_403_from_the_cdn_gets_a_fresh_signature_and_goes_on_from_the_same_byte(world, hub, cdn, template):
    world.set(connections=1)
    cdn.fail(PART, "cut", 403)
    assert restored(world, template) and len(hub.asked_for(PART)) == 2
    _, refused, resumed = (request.headers.get("range") for request in cdn.asked_for(PART))
    assert refused == resumed == f"bytes={world.part(S0).stat().st_size // 3}-"


def test_a_cdn_that_keeps_refusing_is_named_without_its_signature(world, cdn):
    cdn.fail(PART, *[(403, b"<Error>No: /x?signature=s1</Error>")] * 99)
    said = world.cli("run", "0", status=1).stderr
    assert "fresh addresses" in said and "HF_TOKEN" not in said and "signature=" not in said


@pytest.mark.dagster
def test_a_used_up_allowance_stops_launches_and_costs_no_attempts(world, hub):
    refusal = (402, b"", {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "30-day limit reached"})
    world.cli("plan", "--all", "--save")
    hub.fail("/shard-", refusal)
    assert "30-day limit reached" in world.cli("run", "--all", "--workers", "1", status=1).stderr
    assert len(hub.asked_for("/shard-")) == 1
    assert {(s["state"], s["attempts"]) for s in world.json("status", "--json")["shards"]} == {("missing", 0)}
    daemon = Daemon()
    assert daemon.tick("shard_sensor") == [] and "30-day limit reached" in daemon.last.skip_message
    assert daemon.tick("nightly_backfill") == [S0]
    daemon.launch("shards")
    assert daemon.tick("shard_sensor") == [S1, S2]


def test_a_refusal_has_the_servers_explanation_and_advice_for_that_host(world, hub, bucket):
    hub.fail("/revision/", (401, b"", {"X-Error-Message": "Access to dataset acme/replica is restricted."}))
    said = world.cli("plan", status=1).stderr
    assert "is restricted" in said and "accept its terms" in said
    bucket.fail(PLAIN.folder, (403, b"<Error><Details>Anonymous caller lacks access.</Details></Error>"))
    said = world.cli("run", "0", status=1).stderr
    assert "Anonymous caller lacks access" in said and "TRAJECTORIES" in said and "HF_TOKEN" not in said


@pytest.mark.slow
def test_a_listing_that_never_answers_times_out(world, hub):
    world.set(timeout_seconds=0.2)
    hub.fail("/tree/", None, *["silence"] * ATTEMPTS)
    assert "timed out" in world.cli("plan", status=1).stderr


class Socks(socketserver.BaseRequestHandler):
    """SOCKS5 for loopback addresses only."""

    def handle(self):
        client = self.request
        client.recv(16), client.sendall(b"\5\0")
        asked = client.recv(10)
        assert socket.inet_ntoa(asked[4:8]) == "127.0.0.1"
        self.server.connections += 1
        with socket.create_connection(("127.0.0.1", int.from_bytes(asked[8:]))) as target:
            client.sendall(b"\5\0\0\1" + bytes(6))
            while (ready := select.select([client, target], [], [], 5)[0]) and (content := ready[0].recv(1 << 16)):
                (target if ready[0] is client else client).sendall(content)


def test_a_socks_proxy_works_and_one_that_cannot_is_one_line(world, hub):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["ALL_PROXY"] = "gopher://user:secret@127.0.0.1:1"
    [line] = world.cli("plan", status=2).stderr.splitlines()
    assert "ALL_PROXY" in line and "secret" not in line
    os.environ["ALL_PROXY"] = f"socks5://127.0.0.1:{free_port()}"
    [line] = world.cli("plan", status=1).stderr.splitlines()
    assert "ALL_PROXY" in line
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.connections, proxy.daemon_threads = 0, True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        os.environ["ALL_PROXY"] = f"socks5://127.0.0.1:{proxy.server_address[1]}"
        assert world.build(S0).states()[S0] == "done" and proxy.connections
        proxy.shutdown()


@pytest.mark.parametrize("kind", ["md5", "crc32c"])
def test_damage_in_transit_is_retried_and_never_becomes_a_verdict(world, bucket, kind):
    digest = {"md5": lambda c: hashlib.md5(c).digest(), "crc32c": lambda c: google_crc32c.value(c).to_bytes(4)}[kind]
    bucket.sends_hash = lambda content: f"{kind}={base64.b64encode(digest(content)).decode()}"
    bucket.fail(PLAIN.folder, *["garble"] * (ATTEMPTS + 1))
    with pytest.raises(PointWorldError, match="damaged in transit"):
        world.build(S0)
    assert world.rows("FROM alignment") == []
    assert set(world.build(S0).column("SELECT verdict FROM alignment")) == {"fits"}


def test_a_manifest_needs_no_remote_prefix(world):
    world.edit_manifest(lambda manifest: [shard.pop("remote_prefix") for shard in manifest["shards"]])
    assert world.build().states() == SETTLED


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["run", "0"], ["subset", "list.txt", "--out", "out"]])
def test_trajectories_are_asked_for_during_the_download_and_ctrl_c_ends_both_while_servers_are_silent(
    world, hub, bucket, arguments
):
    world.set(timeout_seconds=100_000)
    Path("list.txt").write_text(PLAIN.uuid)
    hub.cdn.fail(PART, "stall"), bucket.fail(PLAIN.folder, "silence")
    with Command(*arguments) as process:
        wait_until(lambda: hub.asked_for(PART) and bucket.asked_for(PLAIN.folder))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130 and not hub.cdn.gave_up + bucket.gave_up
        assert "Traceback" not in process.stderr
    if arguments[0] == "run":
        assert world.json("status", "--json")["shards"][0]["detail"] == "shard: it was interrupted"
        assert unfinished_runs(open_instance(Home.open())) == []
