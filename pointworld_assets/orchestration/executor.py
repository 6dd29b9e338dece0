"""Carries out a command's run through Dagster. That takes seconds, so it is imported only if there is work."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from pointworld_assets.defined import Definition
from pointworld_assets.fetching.queue import ShardOutcome
from pointworld_assets.running import Executor
from pointworld_assets.steps.whole_home import HOME_STEPS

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
        self._runner.record_release(self._project)
        return self._runner.run_shards(self._project, shard_ids, recheck, workers)
