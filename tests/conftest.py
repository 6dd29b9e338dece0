import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from pointworld_assets.demo.release import write_annotations
from pointworld_assets.droid.annotations import FILE
from tests.s3 import NO_CLOUD, Proxy, s3_server
from tests.servers import Server
from tests.world import SHARDS, World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_CALLERS = ("POINTWORLD_", "HF_", "DAGSTER_", "AWS_", "GOOGLE_", "FSSPEC_")
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    """No test sees the caller's settings or token, or can reach the real Hub, a cloud or its metadata address."""
    monkeypatch.chdir(tmp_path)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_CALLERS)}
    own = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
    with mock.patch.dict(os.environ, kept | own | NO_CLOUD, clear=True):
        yield


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("template"))
    world.republish()
    with mock.patch.dict(os.environ, NO_CLOUD, clear=True):
        world.activate().build()
    return world


@pytest.fixture
def world(template, tmp_path):
    """The release, with no home yet."""
    shutil.copytree(template.root, tmp_path / "world", ignore=shutil.ignore_patterns("home"))
    return World(tmp_path / "world").activate()


@pytest.fixture
def built(template, world):
    """Shards 0 and 1 done, and shard 2 blocked."""
    shutil.copytree(template.home, world.home)
    return world


@pytest.fixture
def annotated(world):
    """PLAIN and JITTERY are about a drawer."""
    write_annotations(world.root / "annotations", [spec for shard in SHARDS for spec in shard])
    world.set(annotations=world.root / "annotations")
    return world.root / "annotations" / FILE


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda folder: stack.enter_context(Server(folder))


@pytest.fixture
def hub(world, serve):
    server = serve(world.hub)
    os.environ["HF_ENDPOINT"] = server.url
    world.set(source="hf://datasets/acme/replica")
    return server


@pytest.fixture
def bucket(world, serve):
    server = serve(world.raw)
    world.set(trajectories=server.url)
    return server


@pytest.fixture
def replica(tmp_path):
    """A replica of the release with known answers, where one lies beside the checkout."""
    if not (SHARED / "sample").is_dir():
        pytest.skip("no replica beside the checkout")
    world = World(tmp_path).activate()
    world.hub, world.raw = SHARED / "sample/hub", SHARED / "sample/droid_raw"
    world.set(source=world.hub, trajectories=world.raw, split=SHARED / "droid_paper_split_manifest.json")
    return world


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture
def s3(seaweed):
    """A new prefix on a real S3 server, reached through a proxy."""
    with Proxy(seaweed) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        yield proxy
