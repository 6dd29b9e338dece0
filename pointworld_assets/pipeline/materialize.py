"""Takes a shard's step: under its lock, behind the gate, and only if it is not current."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pointworld_assets.pipeline.budget import Budget, OverBudgetError
from pointworld_assets.pipeline.builders import BUILDERS, Job
from pointworld_assets.pipeline.graph import EXPORT, STEPS, owned_by
from pointworld_assets.pipeline.integrity import check_scope
from pointworld_assets.pipeline.project import Outcome, Project
from pointworld_assets.pipeline.set_aside import discard_set_aside
from pointworld_assets.pipeline.state import Attempt, ShardState, attempt_name
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, explain
from pointworld_assets.workspace.store import Receipt


def materialize(project: Project, asset: str, shard_id: str, *, force: bool = False) -> Outcome:
    """Bring one asset of a shard up to date. `force` redoes it even if it is current."""
    project.release.entry(shard_id)  # Dagster accepts any partition key, and this one becomes a path.
    with project.home.lock(shard_id):
        for step in (name for name, step in STEPS.items() if step.asset == asset):
            state = ShardState(project, shard_id, flows_optional=step != "shard")
            state.require_ready(step)
            reused = not state.why_outdated(step) and not (force and step == asset)
            receipt = state.receipts[step] if reused else _take(state, step, force)
            _forget_attempt(project, shard_id, step)
        if asset == EXPORT:
            discard_set_aside(project.home, shard_id)
            for path in state.own_flows() if project.settings.keep == "training" else ():
                os.unlink(path)
    return Outcome(receipt, reused)


def current_receipt(project: Project, asset: str, shard_id: str) -> Receipt:
    state = ShardState(project, shard_id, flows_optional=True)
    state.require_ready(asset)
    if reason := state.why_outdated(asset):
        raise PointWorldError(f"{asset} of {shard_id} is not current ({reason}). Materialize it first.")
    return state.receipts[asset]


def flows_on_disk(project: Project, shard_id: str) -> dict[str, Path]:
    """All the shard's flows files by episode, restored again if they were dropped."""
    state = ShardState(project, shard_id)
    if len(flows := state.flows_files()) == len(state.entry.episodes):
        return flows
    if _take(state, "shard").version != state.receipts["shard"].version:
        raise DamagedError(f"The flows files of {shard_id} are not those that were checked. Run it again.")
    return ShardState(project, shard_id).flows_files()


def _take(state: ShardState, step: str, force: bool = False) -> Receipt:
    project, home, shard_id = state.project, state.project.home, state.shard_id
    failed, previous = state.failed_attempt(step), state.receipts.get(step)
    attempt = Attempt(goal=state.goal(step), count=failed.count + 1 if failed else 1, time=datetime.now(UTC))
    if step == "shard" and project.settings.disk_budget:
        with home.lock("budget"):  # The attempt is the claim that other processes see.
            Budget(project, without=shard_id).claim(state, restoring=True)
            home.save_record(shard_id, attempt_name(step), attempt)
    else:
        home.save_record(shard_id, attempt_name(step), attempt)
    try:
        with home.staging(shard_id, step) as staging:
            job = Job(
                state, staging, force or bool(previous and previous.void), lambda: flows_on_disk(project, shard_id)
            )
            built = BUILDERS[step](job)
            staging.sync()
            _forget_attempt(project, shard_id, step)
            # A flows file that this shard no longer lists may have moved to another.
            spared = {name for entry in project.manifest.shards for name in entry.members} if step == "shard" else ()
            options = {"owns": owned_by(step, shard_id), "spared": spared, "version": built.version}
            return project.publish(shard_id, step, staging, state.inputs(step), built.facts, **options)
    except OverBudgetError:
        _forget_attempt(project, shard_id, step)
        raise
    except Exception as error:
        with suppress(OSError):  # The disk may be full; the first error is the one to tell.
            failure = attempt.model_copy(update={"error": explain(error), "time": datetime.now(UTC)})
            home.save_record(shard_id, attempt_name(step), failure)
        if isinstance(error, DamagedError) and step == EXPORT:
            discard_set_aside(home, shard_id)
        # If a file changed since it was stored, the next run should replace it.
        if isinstance(error, DamagedError) and STEPS[step].reads and check_scope(home, shard_id, flows_optional=True):
            raise DamagedError(f"{error} The next run replaces what is damaged.") from error
        raise


def _forget_attempt(project: Project, shard_id: str, step: str) -> None:
    Path(project.home.receipt_path(shard_id, attempt_name(step))).unlink(missing_ok=True)
