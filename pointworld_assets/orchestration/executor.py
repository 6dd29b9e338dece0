"""Carries out a command's run through Dagster. That takes seconds to import, so one download starts meanwhile."""

import multiprocessing
import os
import uuid
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.defined import Definition
from pointworld_assets.engine.failures import download_hold, failed_attempt, take_back_attempt
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.queue import ShardOutcome
from pointworld_assets.running import Executor
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.workspace.workers import CAN_FORK, follow_parent

if TYPE_CHECKING:
    from pointworld_assets.orchestration.runner import Runner


class DagsterExecutor(Executor):
    @cached_property
    def _runner(self) -> "Runner":
        from pointworld_assets.orchestration.runner import Runner

        return Runner(self._project.home, self._project.steps, self._project.listener)

    def close_killed_runs(self) -> None:
        self._runner.close_killed_runs()

    def build(self, home_step: str) -> None:
        self._runner.record_release(self._project)
        self._runner.require(f"{HOME_STEPS[home_step].job}")

    def rebuild(self, definition: Definition) -> None:
        self._runner.rebuild(definition.kind, definition.name)

    def run_shards(self, shard_ids: list[str], recheck: Collection[str], workers: int) -> Iterator[ShardOutcome]:
        project, begun = self._project, {}
        # The second shard, so that the first one's run shows its download from the start.
        careful = project.settings.disk_budget or (project.settings.keep == "tables" and project.settings.measurements)
        if workers > 1 and len(shard_ids) > 1 and CAN_FORK and not careful:
            shard = Shard(project, shard_ids[1])
            if RESTORE in shard.todo and not download_hold(project):
                begun[shard.id] = start_download(project, shard.id)
        self._runner.record_release(project)
        return self._runner.run_shards(project, shard_ids, recheck, workers, begun)


def start_download(project: Project, shard_id: str) -> str:
    """Returns the id for the shard's run, which finds the work done or under way."""
    run_id = str(uuid.uuid4())
    multiprocessing.get_context("fork").Process(
        target=_download, args=(project, shard_id, run_id, os.getpid()), daemon=True
    ).start()
    return run_id


def _download(project: Project, shard_id: str, run_id: str, parent: int) -> None:
    follow_parent(parent)
    own, step = Project(project.home, project.steps, project.state_of, run_id=run_id), RESTORE
    with own.home.lock(shard_id):
        try:
            materialize(own, step, shard_id)
        except Exception:  # The run meets the same failure, and reports it.
            shard = Shard(own, shard_id)
            if failed := failed_attempt(shard, step):
                take_back_attempt(shard, step, failed)
