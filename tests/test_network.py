"""The Hub and the trajectory bucket over real HTTP."""

import hashlib
import os
from unittest import mock

import huggingface_hub
import pytest

from pointworld_assets import PointWorldError, UsageError
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.steps.release import pin_release
from pointworld_assets.tables import splits
from pointworld_assets.transfer.network import ATTEMPTS
from pointworld_assets.transfer.sources import RemoteFile
from tests.world import ASSETS, EXPORTED, HOSTILE, JITTERY, PLAIN, S0, S1, SETTLED, split_file, tree

PART = f"{S0}/package"


@pytest.fixture
def mirror(hub):
    """It serves parts itself."""
    hub.cdn = None
    return hub


@pytest.mark.dagster
def test_the_hub_gives_what_the_folder_gives_from_one_commit_with_the_token(world, hub, bucket, template):
    os.environ["HF_TOKEN"] = "hf_synthetic"
    world.cli("run", "--all", status=1)
    assert world.states() == SETTLED
    assert tree(world.home / "wds") == tree(template.home / "wds")
    assert all(f"/{hub.commit}/" in request.path for request in hub.asked_for("/resolve/"))
    assert {request.headers["authorization"] for request in hub.requests} == {"Bearer hf_synthetic"}
    assert not any("authorization" in request.headers for request in bucket.requests)

    hub.requests.clear(), bucket.requests.clear()
    world.cli("run", "--all", status=1)
    assert [request.path for request in hub.requests + bucket.requests] == ["/api/datasets/acme/replica/revision/main"]


@pytest.mark.parametrize("honours_range", [True, False])
def test_cut_connections_and_busy_answers_resume(world, mirror, template, honours_range):
    mirror.honours_range = honours_range
    mirror.fail("/revision/", 503, 429)
    mirror.fail("/tree/", 503)
    mirror.fail("_shards_manifest", "cut")
    mirror.fail(PART, "cut", 429, 503, "cut")
    world.build(S0)
    assert world.flows(PLAIN).read_bytes() == template.flows(PLAIN).read_bytes()
    assert mirror.asked_for(PART)[1].headers["range"] == f"bytes={world.part(S0).stat().st_size // 3}-"


def test_progress_between_cuts_never_uses_up_the_attempts(world, mirror):
    mirror.fail(PART, *["cut"] * (2 * ATTEMPTS))
    assert world.build(S0).states()[S0] == "done"


@pytest.mark.slow
def test_a_silent_server_times_out_and_the_download_resumes(world, mirror):
    world.set(timeout_seconds=1)
    mirror.fail(PART, "stall")
    assert world.build(S0).states()[S0] == "done"


@pytest.mark.one_quick_case
@pytest.mark.parametrize(
    ("faults", "cause"),
    [([404], "does not exist"), ([401], "HF_TOKEN"), (["garble"], "sha256"), ([503] * ATTEMPTS, "HTTP 503")],
)
def test_a_failed_download_publishes_nothing_and_the_next_succeeds(world, mirror, faults, cause):
    mirror.fail(PART, *faults)
    with pytest.raises(PointWorldError, match=cause):
        world.build(S0)
    assert len(mirror.asked_for(PART)) == len(faults)
    assert not [name for name in world.outputs() if name.endswith((".h5", ".partial"))]
    assert world.build(S0).states()[S0] == "done"


def test_a_wrong_camera_package_from_the_hub_fails_its_checksum(world, mirror):
    mirror.fail("cameras/package", "garble")
    assert "sha256" in world.cli("plan", status=1).stderr


def test_an_unreachable_hub_leaves_the_pinned_revision_in_use(world, hub):
    world.cli("plan")
    hub.fail("/revision/", *[503] * ATTEMPTS)
    assert "Going on with the pinned revision" in world.cli("plan").stderr


def test_the_depth_package_is_never_fetched(world, hub):
    depth = world.hub / "droid/depth_320x180/package.tar.zst.part-0000"
    depth.parent.mkdir()
    depth.write_bytes(b"1.23 TB")
    world.build()
    for arguments in (["run", "depth"], ["plan", "droid/depth_320x180"], ["plan", "--source", depth.parent]):
        assert "never fetched: it is 1.23 TB" in world.cli(*arguments, status=2).stderr
    with pytest.raises(UsageError, match="never fetched"):
        world.project().source.stream(
            RemoteFile(path="droid/depth_320x180/package.tar.zst.part-0000", size=7), hub.commit
        )
    assert not hub.asked_for("depth")


@pytest.mark.parametrize("honours_range", [True, False])
def test_trajectories_survive_faults_and_are_cached(world, bucket, honours_range):
    bucket.honours_range = honours_range
    bucket.fail(PLAIN.folder, 503, "cut", 429)
    assert world.build().exported() == EXPORTED
    bucket.requests.clear()
    world.set(max_stride=5)
    world.build(S0)
    assert not bucket.requests


def test_a_server_error_is_no_verdict(world, bucket):
    bucket.fail(PLAIN.folder, *[503] * ATTEMPTS)
    with pytest.raises(PointWorldError, match="HTTP 503"):
        world.build(S0)
    assert world.states()[S0] == "failed"
    assert world.rows("SELECT * FROM alignment") == []


def test_missing_or_garbled_trajectories_are_unverified_until_a_run_gets_them(world, bucket):
    bucket.fail(PLAIN.folder, 404)
    bucket.fail(JITTERY.folder, "garble")
    world.build(S0, S1)
    assert (world.states()[S0], world.states()[S1]) == ("blocked", "blocked")
    unverified = world.column("SELECT clip_id FROM alignment WHERE verdict = 'unverified'")
    assert set(unverified) > {*PLAIN.clip_ids, *JITTERY.clip_ids}
    world.cli("run", "0-1")
    assert world.exported() == EXPORTED


def test_recheck_notices_a_trajectory_replaced_on_the_server(world, bucket):
    world.build(S0).spoil_trajectory(HOSTILE)
    world.cli("run", "0", "--recheck", status=1)
    assert (world.states()[S0], world.exported()) == ("blocked", [])


def test_an_interrupted_recheck_does_not_bring_the_old_verdict_back(world, bucket, monkeypatch):
    world.build(S0).spoil_trajectory(HOSTILE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pointworld_assets.tables.parquet.encode_table", mock.Mock(side_effect=KeyboardInterrupt))
        materialize(world.project(), "alignment", S0, force=True)
    assert world.build(S0).states()[S0] == "blocked"


def test_downloads_outlive_the_hub_clients_own_session(world, hub):
    project = world.project()
    pin_release(project), huggingface_hub.close_session()
    assert materialize(project, "shard", S0).receipt.outputs


def test_the_papers_split_is_downloaded_once_and_checked(world, serve, tmp_path, monkeypatch):
    content = split_file(tmp_path / "paper.json", PLAIN.clip_ids[:1]).read_bytes()
    server = serve(tmp_path)
    monkeypatch.setattr(splits, "PAPER_URL", f"{server.url}/paper.json")
    monkeypatch.setattr(splits, "PAPER_SHA256", hashlib.sha256(content).hexdigest())
    world.set(split="paper")
    world.cli("plan"), world.cli("status")
    assert not server.requests
    server.fail("paper", "garble")
    with pytest.raises(PointWorldError, match=r"pinned checksum.*set SPLIT"):
        world.build()
    assert world.states()[S0] == "missing"
    server.fail("paper", "garble")
    with pytest.raises(PointWorldError, match=r"pinned checksum.*set SPLIT"):  # As from the UI, with no `run` before.
        for asset in ASSETS:
            materialize(world.project(), asset, S0)
    assert world.states()[S0] == "failed"
    world.build().build()
    assert world.column("SELECT clip_id FROM clips WHERE split = 'test'") == PLAIN.clip_ids[:1]
    assert len(server.requests) == 3
