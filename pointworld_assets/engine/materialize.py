"""Takes a shard's step: under its lock, behind the gate, and only if it is not current."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from pointworld_assets.engine.attempts import begin_attempt, fail_attempt, forget_attempt, take_back_attempt
from pointworld_assets.engine.budget import Budget, OverBudgetError
from pointworld_assets.engine.download_hold import hold_downloads, is_untried, lift_hold
from pointworld_assets.engine.integrity import check_scope
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Built, Job, Order, Step
from pointworld_assets.outputs import retire_refused
from pointworld_assets.workspace.errors import AllowanceError, DamagedError, MeasurementError, RepeatingError, explain
from pointworld_assets.workspace.home import Home


def materialize(
    project: Project, asset: str, shard_id: str, *, force: bool = False, order: Order | None = None
) -> Outcome:
    """Bring one asset of a shard up to date. `force` redoes it even if it is current."""
    project.manifest.entry(shard_id)  # Dagster accepts any partition key, and this one becomes a path.
    with project.home.lock(shard_id):
        for step in project.steps.steps_of(asset):
            shard = Shard(project, shard_id)
            shard.require_ready(step.name)
            reused = not shard.why_build(step.name) and not (force and step.name == asset)
            if not reused:
                shard = take(shard, step, force, order)
            forget_attempt(shard.home, shard.id, step.name)
            if step.costs_download:
                project.home.keep_spare(shard_id, step.name)
            step.finish(shard)
        for step in project.steps.values():
            step.settle(shard)
    return Outcome(shard.receipts[asset], reused)


def take(shard: Shard, step: Step[Any], force: bool = False, order: Order | None = None) -> Shard:
    """Build and publish a step. The caller holds the shard's lock. Returns the shard as it then is."""
    project, home = shard.project, shard.home
    with Budget(project).promising(shard) if step.downloads and not order else nullcontext():
        attempt = begin_attempt(shard, step.name)
    try:
        if not step.downloads and step.needs_download(shard):
            shard = _download_again(shard)
        _build(shard, step, force, order)
    except (OverBudgetError, RepeatingError) as error:  # Neither is the shard's fault.
        take_back_attempt(shard, step.name, attempt)
        if isinstance(error, AllowanceError):
            hold_downloads(home, error)
        raise
    except Exception as error:
        fail_attempt(shard, step.name, attempt, explain(error))
        keeps_no_clips = order or shard.settings.keep == "tables"
        if isinstance(error, MeasurementError) and keeps_no_clips and is_untried(home, step):
            hold_downloads(home, error, step.name)
        # If a file changed since it was stored, the next run should replace it.
        if isinstance(error, DamagedError) and step.reads and check_scope(project, home, shard.id):
            raise DamagedError(f"{error} The next run replaces what is damaged.") from error
        raise
    if step.downloads or step.is_own:
        lift_hold(home, step.name if step.is_own else None)
    return Shard(project, shard.id)


def withdraw(home: Home, shard_id: str, steps: Iterable[Step[Any]]) -> None:
    """Take steps' results out of use, the last step first."""
    with home.lock(shard_id):
        for step in reversed(list(steps)):
            step.make_way(home, shard_id, replaced=False)
            home.withdraw(shard_id, step.name, step.files(shard_id))


def _build(shard: Shard, step: Step[Any], force: bool, order: Order | None) -> None:
    previous = shard.all_receipts.get(step.name)
    with shard.home.staging(shard.id, step.name) as staging:
        if order:
            staging.meter = order.meter
        built = step.build(Job(shard, staging, force or bool(previous and previous.void), order))
        staging.sync()
        # This comes before the verdict is published, so that no kill leaves a refused clip downstream.
        if built.refused or built.blocks:
            _withdraw_refused(shard, built)
        step.make_way(shard.home, shard.id, replaced=True)
        forget_attempt(shard.home, shard.id, step.name)
        options = {"owns": step.files(shard.id), "spared": built.spared, "version": built.version}
        shard.project.publish(shard.id, step.name, staging, shard.inputs(step.name), built.facts, **options)


def _download_again(shard: Shard) -> Shard:
    restored = take(shard, shard.project.download, force=True)
    shard.home.keep_spare(shard.id, shard.project.download.name)
    if restored.flows_version != shard.flows_version:
        raise DamagedError(f"The flows files of {shard.id} are not those that were checked. Run it again.")
    return restored


def _withdraw_refused(shard: Shard, built: Built[Any]) -> None:
    gated = [step for step in shard.project.steps.values() if step.behind_gate]
    try:
        offered = any(step.holds_any(shard, built.refused) for step in gated)
    except DamagedError:
        offered = True
    retire_refused(shard.home, shard.id, built.refused)
    if offered or built.blocks:
        withdraw(shard.home, shard.id, gated)
