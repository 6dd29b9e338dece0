"""Runs jobs from the command line, recorded in the same history that the UI shows."""

import io
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import redirect_stderr
from typing import Any

import dagster as dg

from pointworld_assets.clips.stored import GATE
from pointworld_assets.engine.project import Graph, Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.queue import RunQueue, ShardOutcome
from pointworld_assets.orchestration.build import definitions_of
from pointworld_assets.orchestration.folder_assets import partition_of
from pointworld_assets.orchestration.instance import fail_dead_runs, history_errors, open_instance
from pointworld_assets.orchestration.mirror import VERSION_TAG
from pointworld_assets.orchestration.mount import ATTENDED_TAG, SHARDS, Mount
from pointworld_assets.running import assets_to_run
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import Listener

_TAGS = {ATTENDED_TAG: "true", "dagster/max_retries": "0"}
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class _ForwardingListener(Listener):
    """The definitions are built once, and each worker then points this at its own listener."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener

    def progress(self, label: str, done: int, total: int) -> None:
        self.listener.progress(label, done, total)

    def say(self, message: str) -> None:
        self.listener.say(message)


class Runner:
    def __init__(self, home: Home, steps: Graph, listener: Listener) -> None:
        self.home = home
        self._forward = _ForwardingListener(listener)
        self._mount = Mount(home.settings, steps, self._forward)
        self._definitions = definitions_of(self._mount)
        self.instance = open_instance(home)
        self.close_killed_runs()

    def close_killed_runs(self) -> None:
        with history_errors(self.home):
            fail_dead_runs(self.instance, self.home)

    def record_release(self, project: Project) -> None:
        """The command has pinned the release without Dagster."""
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
    ) -> PointWorldError | None:
        """Run a job in this process. Returns the first step's error, if one failed."""
        run_id = str(uuid.uuid4())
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
        self, project: Project, shard_ids: list[str], recheck: Collection[str], workers: int
    ) -> Iterator[ShardOutcome]:
        """Each shard is one run in a warm worker process. Yields them as they end."""
        self._definitions.resolve_job_def(SHARDS)  # The workers inherit it.

        def work(shard_id: str, listener: Listener) -> str | None:
            self._forward.listener = listener
            return self._run_shard(project.renewed(), shard_id, shard_id in recheck)

        try:
            yield from RunQueue(project, shard_ids).run(work, workers)
        except BaseException:
            with history_errors(self.home):
                fail_dead_runs(self.instance, self.home, "The run was interrupted.")
            raise

    def _run_shard(self, project: Project, shard_id: str, recheck: bool) -> str | None:
        assets = assets_to_run(Shard(project, shard_id), recheck)
        ops = {GATE: {"config": {"force": True}}} if recheck else None
        # The whole job is built already, and a selection from it would be built again.
        selection = assets if len(assets) < len(project.steps.assets) else None
        error = self.execute(SHARDS, shard_id, selection, ops) if assets else None
        return str(error) if error else None


def _last_line(error: Any) -> str:
    while error and error.cause:
        error = error.cause
    return str(error.message).strip() if error else "it failed"
