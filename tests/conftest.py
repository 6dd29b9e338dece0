import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from dagster._core.storage.defs_state.base import DefsStateStorage
from hypothesis import HealthCheck, settings

from pointworld_assets.demo.replica import write_annotations
from pointworld_assets.droid.annotations import FILE
from pointworld_assets.orchestration import automation, executor, mirror
from pointworld_assets.running import Executor
from pointworld_assets.transfer import remote
from tests import offline
from tests.s3 import NO_CLOUD, Proxy, s3_server
from tests.servers import Cdn, Server
from tests.shortcuts import take_shortcuts
from tests.world import SHARDS, World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_CALLERS = ("POINTWORLD_", "HF_", "DAGSTER_", "AWS_", "GOOGLE_", "FSSPEC_")
_MEMORY = "/dev/shm"
SHARED = Path(__file__).parents[2] / "shared"


def pytest_configure():
    # A loader's threads may still be reading when its test has ended, so these hold between the tests too.
    os.environ.update(NO_CLOUD)
    offline.refuse_other_hosts()
    if _has_room_in_memory():  # Syncing costs nothing there.
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _MEMORY)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Before the tests are selected and shuffled, and after."""
    seen = set()
    for item in (item for item in items if item.get_closest_marker("one_quick_case")):
        if item.function in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(item.function)
    yield
    # A worker is given two tests at the start, so this gives each long one to another.
    for number, item in enumerate([item for item in items if item.get_closest_marker("long")]):
        items.remove(item)
        items.insert(2 * number, item)


def _has_room_in_memory():
    if not os.access(_MEMORY, os.W_OK):
        return False
    found = os.statvfs(_MEMORY)
    return found.f_bavail * found.f_frsize > 6e9 and not found.f_flag & os.ST_NOEXEC


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    """No test sees the caller's settings or token, or can reach the real Hub, a cloud or its metadata address."""
    monkeypatch.chdir(tmp_path)
    remote.answered.clear()  # Ports are used again.
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_CALLERS)}
    own = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
    with offline.environment(kept | own | NO_CLOUD):
        yield
    refused, offline.refused = offline.refused, []
    assert not refused, "this test, or a thread of an earlier one, tried to leave the machine"


@pytest.fixture(scope="session", autouse=True)
def shortcuts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        own = tmp_path_factory.getbasetemp()
        shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "episodes"
        shared.mkdir(exist_ok=True)
        take_shortcuts(patch, tmp_path_factory.mktemp("shortcuts"), shared)
        yield


@pytest.fixture(autouse=True)
def dagster_apart(request, monkeypatch):
    """`run` goes through Dagster only in tests marked `dagster`, and Dagster leaves no trace for the next test."""
    if not request.node.get_closest_marker("dagster"):
        monkeypatch.setattr(executor, "DagsterExecutor", Executor)
    # On a busy machine, a tick would give up part of the way.
    monkeypatch.setattr(mirror, "_MOST_SECONDS", 3600)
    monkeypatch.setattr(automation, "_LONGEST_WAIT_SECONDS", 3600)
    terminate = signal.getsignal(signal.SIGTERM)
    yield
    # A run gives SIGTERM the handler of SIGINT, which a background job ignores. Forked children would inherit that.
    signal.signal(signal.SIGTERM, terminate)
    # The collector would close it at any moment, and could leave Dagster pointing at an instance that is gone.
    assert DefsStateStorage.get() is None, "an instance or a sensor's context was left open: use `with`"


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("template"))
    world.republish()
    with offline.environment(NO_CLOUD):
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
        yield lambda folder, kind=Server: stack.enter_context(kind(folder))


@pytest.fixture
def hub(world, serve):
    """Its parts come from `hub.cdn`."""
    return as_hub(world, serve)


def as_hub(world, serve):
    server = serve(world.hub)
    server.cdn = serve(world.hub, Cdn)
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
