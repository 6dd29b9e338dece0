"""Runs jobs from the command line, recorded in the same history that the UI shows."""

import io
import multiprocessing
import os
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr
from typing import Any

import dagster as dg

from pointworld_assets.engine.graph import Graph
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.queueing import Ended, ShardQueue
from pointworld_assets.engine.shard import Shard
from pointworld_assets.orchestration.build import definitions_of
from pointworld_assets.orchestration.curated import partition_of
from pointworld_assets.orchestration.head_start import follow_parent
from pointworld_assets.orchestration.instance import history_errors, open_instance
from pointworld_assets.orchestration.liveness import fail_dead_runs
from pointworld_assets.orchestration.mirror import VERSION_TAG
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.orchestration.resources import ATTENDED_TAG
from pointworld_assets.running import assets_to_run
from pointworld_assets.steps import open_project
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.progress import Listener

_TAGS = {ATTENDED_TAG: "true", "dagster/max_retries": "0"}
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_REPORT_SECONDS = 0.1


class _Relay(Listener):
    """Passes reports on to the command's listener: directly, or from a worker process through a queue."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.queue: Any = None
        self._sent = 0.0

    def progress(self, label: str, done: int, total: int) -> None:
        if done >= total or time.monotonic() - self._sent > _REPORT_SECONDS:
            self._sent = time.monotonic()
            self._send("progress", label, done, total)

    def say(self, message: str) -> None:
        self._send("say", message)

    def deliver(self, method: str, *arguments: object) -> None:
        getattr(self.listener, method)(*arguments)

    def _send(self, *report: Any) -> None:
        self.queue.put(report) if self.queue else self.deliver(*report)


class Runner:
    def __init__(self, home: Home, steps: Graph, listener: Listener) -> None:
        self.home = home
        self.steps = steps
        self.relay = _Relay(listener)
        self._mount = Mount(home.settings, steps, self.relay)
        self._definitions = definitions_of(self._mount)
        self.instance = open_instance(home)
        self.close_killed_runs()

    def close_killed_runs(self) -> None:
        with history_errors(self.home):
            fail_dead_runs(self.instance, self.home)

    def record_release(self, project: Project) -> None:
        """It was pinned without Dagster."""
        with history_errors(self.home):
            latest = self.instance.get_latest_data_version_record(dg.AssetKey("release"))
            tags = (latest.asset_materialization.tags or {}) if latest and latest.asset_materialization else {}
            if tags.get(VERSION_TAG) != project.release.receipt.version:
                self.execute("pin_release")  # It may fail: the pinned release serves without the source.
            self._mount.add_partitions(self.instance, SHARDS, project.manifest.entries)

    def rebuild(self, kind: str, name: str) -> None:
        """A subset or mixture that a file in the home defines."""
        self._mount.add_partitions(self.instance, kind, [partition_of(name)])
        self.require(f"build_{kind}", partition_of(name))

    def require(self, job: str, partition: str | None = None) -> None:
        if error := self.execute(job, partition):
            raise error

    def execute(
        self,
        job: str,
        partition: str | None = None,
        assets: list[str] | None = None,
        ops: dict[str, Any] | None = None,
        run_id: str | None = None,
    ) -> PointWorldError | None:
        """Run a job in this process. Returns the first step's error, if one failed."""
        run_id = run_id or str(uuid.uuid4())
        # Dagster prints a complaint for each event that it cannot store, and our one line says it better.
        with self.home.running(run_id), history_errors(self.home), redirect_stderr(io.StringIO()) as printed:
            result = self._definitions.resolve_job_def(job).execute_in_process(
                run_config=_QUIET | {"ops": ops or {}},
                instance=self.instance,
                partition_key=partition,
                asset_selection=[dg.AssetKey(asset) for asset in assets] if assets else None,
                run_id=run_id,
                tags=_TAGS,
                raise_on_error=False,
            )
        sys.stderr.write(printed.getvalue())
        for event in result.get_step_failure_events():
            failure = event.step_failure_data
            if not (ours := failure.user_failure_data) or "wrong setting" not in ours.metadata:
                return PointWorldError(_last_line(failure.error))
            return (UsageError if ours.metadata["wrong setting"].value else PointWorldError)(ours.description)
        return None if result.success else PointWorldError("the run was interrupted")

    def run_shards(
        self, project: Project, shard_ids: list[str], recheck: Collection[str], workers: int, begun: Mapping[str, str]
    ) -> Iterator[Ended]:
        """Each shard is one run in a warm worker process. Yields them as they end.

        `begun` has the run id for each shard whose download was started ahead.
        """
        # Forked workers start with Dagster imported; elsewhere than Linux, fork is unsafe.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        reports = context.SimpleQueue()
        inherited = self if sys.platform == "linux" else None
        self._definitions.resolve_job_def(SHARDS)
        queue, running = ShardQueue(project, shard_ids), dict[Future[str | None], str]()
        size = max(1, min(workers, len(shard_ids)))
        with ProcessPoolExecutor(size, context, _start_worker, (inherited, reports, os.getpid())) as pool:
            try:
                while queue or running:
                    while len(running) < size and (shard_id := queue.next(running.values())):
                        running[pool.submit(_run_shard, shard_id, shard_id in recheck, begun.get(shard_id))] = shard_id
                    yield from queue.held_back()
                    done: Collection[Future[str | None]] = ()
                    while running and not done:
                        done = wait(running, _REPORT_SECONDS, FIRST_COMPLETED).done
                        while not reports.empty():
                            self.relay.deliver(*reports.get())
                        self.relay.listener.refresh()
                    for future in done:
                        error = future.result()
                        yield queue.ended(running.pop(future), error)
            except BrokenProcessPool:
                raise PointWorldError("A worker was killed, perhaps for lack of memory. Run again to go on.") from None
            finally:
                if running:
                    self._end_workers()

    def _end_workers(self) -> None:
        for process in multiprocessing.active_children():
            process.kill()  # Safe at any moment, and the pool would otherwise wait for whole shards.
            process.join()
        with history_errors(self.home):
            fail_dead_runs(self.instance, self.home, "The run was interrupted.")


_worker: Runner


def _start_worker(inherited: Runner | None, reports: Any, parent: int) -> None:
    global _worker
    follow_parent(parent)
    _worker = inherited or Runner(Home.open(), open_project(load=True).steps, Listener())
    _worker.relay.queue = reports


def _run_shard(shard_id: str, recheck: bool, run_id: str | None) -> str | None:
    project = Project(_worker.home, _worker.steps)
    assets = assets_to_run(Shard(project, shard_id), recheck)
    if run_id:
        assets = list(dict.fromkeys([project.download.name, *assets]))
    ops = {project.gate.name: {"config": {"force": True}}} if recheck else None
    # The whole job is built already, and a selection from it would be built again.
    selection = assets if len(assets) < len(project.steps.assets) else None
    error = _worker.execute(SHARDS, shard_id, selection, ops, run_id) if assets else None
    return str(error) if error else None


def _last_line(error: Any) -> str:
    while error and error.cause:
        error = error.cause
    return str(error.message).strip() if error else "it failed"
