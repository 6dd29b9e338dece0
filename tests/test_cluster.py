"""Two Celery workers with Postgres and Redis, all on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from pointworld_assets.engine.selection import wanted_shards
from tests.services import accepts, free_port, running, served
from tests.world import ASSETS, COMMAND, S0, S1, S2, SETTLED, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def postgres():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    assert found[-1], "install PostgreSQL"
    programs, port = Path(found[-1]).parent, free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            shutil.chown(folder, "postgres")
            options["user"] = "postgres"
        subprocess.run([programs / "initdb", "-D", "data", "-U", "dagster", "-A", "trust", "-N"], check=True, **options)
        with running(
            [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""], **options
        ) as server:
            ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_until(lambda: subprocess.run(ready).returncode == 0)
            yield f"postgresql://dagster@127.0.0.1:{port}/postgres"
            server.send_signal(signal.SIGINT)


@pytest.fixture
def redis():
    port = free_port()
    with running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], stdout=subprocess.DEVNULL):
        wait_until(lambda: accepts(port))
        yield f"redis://127.0.0.1:{port}/0"


def holds_open(group, folder):
    """Whether a process of this group has a file open in the folder."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.getpgid(int(process.name)) == group and any(
                os.readlink(descriptor).startswith(str(folder)) for descriptor in (process / "fd").iterdir()
            ):
                return True
        except OSError:
            continue
    return False


@pytest.mark.long
def test_a_backfill_survives_a_worker_killed_mid_shard(world, hub, postgres, redis, template):
    world.set(postgres_url=postgres, redis_url=redis, sensor_seconds=3, timeout_seconds=300)
    hub.cdn.fail(f"{S1}/package", "stall")
    with ExitStack() as stack:
        ui = stack.enter_context(served())
        workers = [stack.enter_context(running([*COMMAND, "worker"])) for _ in range(2)]
        wait_until(ui.partitions)
        backfill = ui.backfill(ASSETS, [S0, S1, S2])
        wait_until(lambda: hub.asked_for(f"{S1}/package"))
        [victim] = [worker for worker in workers if holds_open(worker.pid, world.home / "locks" / S1)]
        os.killpg(victim.pid, signal.SIGKILL)
        wait_until(lambda: world.states() == SETTLED)
        wait_until(lambda: ui.backfill_ended(backfill))
        runs = [run for run in ui.runs() if run["tags"].get("dagster/partition") == S1]
        assert [run["status"] for run in runs] == ["SUCCESS", "FAILURE"]
        assert all("dagster-celery/task_id" in run["tags"] for run in runs)
    outputs = world.outputs()
    del outputs["wanted.json"]
    assert outputs == template.outputs()
    # A download that is launched by hand makes its shard wanted.
    assert wanted_shards(world.project()) == {S0, S1, S2}
    assert not list(world.home.glob("dagster/**/*.db"))


def test_a_worker_without_its_settings_says_what_it_needs(world):
    assert "POSTGRES_URL and REDIS_URL" in world.cli("worker", status=2).stderr
