"""What a run does: brings chosen shards up to date, then the catalog, and mends what `verify` found."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Protocol

from pointworld_assets.clips.folders import MIXTURES, SUBSETS
from pointworld_assets.curation.named import Definition, survey_definitions
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.queueing import Ended
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status, survey
from pointworld_assets.snapshots.upkeep import repair_store
from pointworld_assets.steps.alignment import worth_rechecking
from pointworld_assets.steps.catalog import catalog_goal
from pointworld_assets.steps.confidence import confidence_is_damaged
from pointworld_assets.steps.release import keep_release_spare, needs_pinning, pin_release
from pointworld_assets.workspace.errors import DamagedError

# More than a small machine has cores: a worker also waits for the network and the disk.
DEFAULT_WORKERS = 4


class Executor(Protocol):
    """Carries the work out."""

    def close_killed_runs(self) -> None: ...

    def require(self, job: str) -> None: ...

    def rebuild(self, definition: Definition) -> None: ...

    def run_shards(self, shard_ids: list[str], recheck: Collection[str], workers: int) -> Iterator[Ended]: ...


class Ending(NamedTuple):
    status: Status
    state: str
    """The shard's state, or `waiting` if the disk budget or the download allowance held it back."""
    detail: str | None
    was_run: bool


def run(
    project: Project,
    select: Callable[[Project], list[str]],
    executor: Executor,
    *,
    workers: int = DEFAULT_WORKERS,
    recheck: bool = False,
    confidence: bool = False,
    warn: Callable[[str], None],
    on_ending: Callable[[Ending], None],
) -> tuple[list[Ending], list[Status]]:
    """Returns how the chosen shards ended, and the status of all."""
    home, endings = project.home, []

    def end(shard: Shard, ended: Ended | None = None) -> None:
        status = Status(shard)
        if ended and ended.error and (ended.waiting or status.state != "blocked"):
            endings.append(Ending(status, "waiting" if ended.waiting else "failed", ended.error, True))
        else:
            endings.append(Ending(status, status.state, status.detail, ended is not None))
        on_ending(endings[-1])

    project.trajectories.validate()
    home.sweep()
    if not all(home.run_locks().values()):
        executor.close_killed_runs()  # Even those that left no work behind.
    if needs_pinning(project, warn):
        pin_release(project)
    keep_release_spare(project)
    shards = [Shard(project, shard_id) for shard_id in select(project)]
    if shards:
        project.fetch_split()
    again = {shard.id for shard in shards if recheck or worth_rechecking(shard)}
    todo = {shard.id: shard.entry.packed_bytes for shard in shards if shard.todo or shard.id in again}
    for shard in shards:
        shard.mend_receipts()
        if shard.id not in todo:
            end(shard)
    if todo:
        progress, done = project.progress("all shards"), 0
        progress(done, sum(todo.values()))
        for ended in executor.run_shards(list(todo), again, workers):
            done += todo[ended.shard_id]
            progress(done, sum(todo.values()))
            end(Shard(project, ended.shard_id), ended)
    everything = survey(project)
    if catalog_goal(project, everything)[1]:
        executor.require("refresh_catalog")
    if confidence or confidence_is_damaged(home):
        executor.require("restore_confidence")
    _repair_curated(project, executor)
    return endings, everything


def assets_to_run(shard: Shard, recheck: bool) -> list[str]:
    steps, todo = shard.project.steps, shard.assets_todo
    return [
        name for name in steps.assets if name in todo or (recheck and (steps[name].is_gate or steps[name].behind_gate))
    ]


def _repair_curated(project: Project, executor: Executor) -> None:
    for kind in (SUBSETS, MIXTURES):
        for definition in survey_definitions(project, kind)[0]:
            if definition.harm:
                executor.rebuild(definition)
    if harmed := repair_store(project):
        raise DamagedError(f"The home no longer holds what these damaged snapshots lack: {', '.join(harmed)}.")
