"""What a run does: brings chosen shards up to date, then the catalog, and mends what `verify` found."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.clips.stored import GATE
from pointworld_assets.datasets.versions import Versions
from pointworld_assets.defined import Definition, survey_definitions
from pointworld_assets.engine.action_files import add_export_actions
from pointworld_assets.engine.evicting import finish_evictions
from pointworld_assets.engine.failures import forget_passed_failures
from pointworld_assets.engine.materialize import materialize
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status, survey
from pointworld_assets.fetching.prices import plan_run
from pointworld_assets.fetching.queue import RunQueue, ShardOutcome
from pointworld_assets.snapshots.upkeep import repair_store
from pointworld_assets.steps.alignment import should_refetch_trajectories
from pointworld_assets.steps.catalog import CATALOG, catalog_goal
from pointworld_assets.steps.confidence import (
    CONFIDENCE_STEP,
    NOT_THE_PAPERS_SPLIT,
    confidence_is_damaged,
)
from pointworld_assets.steps.measurement import require_measurable
from pointworld_assets.steps.release import back_up_release, needs_pinning, pin_release
from pointworld_assets.steps.whole_home import HOME_STEPS
from pointworld_assets.tables.splits import is_paper_split, note_labelling_split
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError, explain
from pointworld_assets.workspace.text import for_terminal
from pointworld_assets.workspace.workers import DEFAULT_WORKERS


class Executor:
    """Takes the steps in the caller's thread, so a UI learns of them from the disk.

    The subclass `DagsterExecutor` takes the same steps as Dagster runs.
    """

    def __init__(self, project: Project) -> None:
        self._project = project

    def close_killed_runs(self) -> None:
        """Only Dagster has runs to close."""

    def build(self, home_step: str) -> None:
        HOME_STEPS[home_step].build(self._project)

    def rebuild(self, definition: Definition) -> None:
        definition.build()

    def run_shards(self, shard_ids: list[str], recheck: Collection[str], workers: int) -> Iterator[ShardOutcome]:
        queue = RunQueue(self._project, shard_ids)
        return queue.run(lambda shard_id, _: self._run_shard(shard_id, shard_id in recheck), workers=0)

    def _run_shard(self, shard_id: str, recheck: bool) -> str | None:
        """A step that fails stops those that read it, which refuse by themselves, and no other."""
        project, errors = self._project, []
        for asset in assets_to_run(Shard(project, shard_id), recheck):
            try:
                materialize(project, asset, shard_id, force=recheck and asset == GATE)
            except (PointWorldError, OSError) as error:
                if isinstance(error, UsageError):
                    raise
                errors.append(for_terminal(explain(error)))
        return next(iter(errors), None)


class ShardResult(NamedTuple):
    status: Status
    state: str
    """The shard's state, or `waiting` if it lacked room or downloads had stopped."""
    detail: str | None
    was_run: bool


def run(
    project: Project,
    select: Callable[[Project], list[str]],
    executor: Executor,
    on_result: Callable[[ShardResult], None],
    *,
    workers: int = DEFAULT_WORKERS,
    recheck: bool = False,
    confidence: bool = False,
) -> tuple[list[ShardResult], list[Status]]:
    """Returns how the chosen shards ended, and the status of all."""
    home, warn, results = project.home, project.listener.say, []

    def end(shard: Shard, ended: ShardOutcome | None = None) -> None:
        status = Status(shard)
        if ended and ended.error and (ended.waiting or status.state != "blocked"):
            results.append(ShardResult(status, "waiting" if ended.waiting else "failed", ended.error, True))
        else:
            results.append(ShardResult(status, status.state, status.detail, ended is not None))
        on_result(results[-1])

    project.trajectories.validate()
    home.sweep()
    if not all(home.run_locks().values()):
        executor.close_killed_runs()  # Even those that left no work behind.
    if needs_pinning(project, warn):
        pin_release(project)
    back_up_release(project)
    finish_evictions(project)
    shards = [Shard(project, shard_id) for shard_id in select(project)]
    if shards:
        project.fetch_split()
        note_labelling_split(home)
    again = {shard.id for shard in shards if recheck or should_refetch_trajectories(shard)}
    todo = {shard.id: shard.entry.packed_bytes for shard in shards if shard.todo or shard.id in again}
    for shard in shards:
        shard.mend_receipts()
        forget_passed_failures(shard)
        if shard.id not in todo:
            end(Shard(project, shard.id) if add_export_actions(shard) else shard)
    require_measurable(project, (shard for shard in shards if shard.id in todo))
    plan_run(project, (shard for shard in shards if shard.id in todo), workers, confidence).announce()
    if todo:
        progress, done = project.progress("all shards"), 0
        progress(done, sum(todo.values()))
        for ended in executor.run_shards(list(todo), again, workers):
            done += todo[ended.shard_id]
            progress(done, sum(todo.values()))
            end(Shard(project, ended.shard_id), ended)
        home.sweep()  # A killed worker may still have held its lock at the first sweep.
    everything = survey(project)
    if catalog_goal(project, everything)[1]:
        executor.build(CATALOG)
    if confidence and not is_paper_split(home):
        warn(NOT_THE_PAPERS_SPLIT)
    if confidence or confidence_is_damaged(home):
        executor.build(CONFIDENCE_STEP)
    _rebuild_folders(project, executor)
    if damaged_names := repair_store(project):
        raise DamagedError(f"The home no longer holds what these damaged snapshots lack: {', '.join(damaged_names)}.")
    return results, everything


def assets_to_run(shard: Shard, recheck: bool) -> list[str]:
    steps, todo = shard.project.steps, shard.assets_todo
    gated = {name for name in (GATE, *steps.behind_gate) if steps[name].is_due(shard)}
    return [name for name in steps.assets if name in todo or (recheck and name in gated)]


def _rebuild_folders(project: Project, executor: Executor) -> None:
    """Those that files define, if they are damaged or were chosen by a table that has changed."""
    warn, versions = project.listener.say, Versions(project)
    for kind in (SUBSETS, MIXTURES):
        for definition in survey_definitions(project, kind)[0]:
            if definition.damage:
                executor.rebuild(definition)
            elif (reading := definition.reading).tables and versions.why_changed(reading):
                try:
                    if outdated := definition.why_values_outdated(versions):
                        raise PointWorldError(outdated)
                    executor.rebuild(definition)
                    warn(f"{kind}/{definition.name} was chosen again, since a table that it reads has changed.")
                except PointWorldError as error:
                    warn(f"{kind}/{definition.name} was chosen by an earlier version of a table, and stays: {error}")
