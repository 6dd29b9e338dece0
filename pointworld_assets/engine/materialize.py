"""Takes a shard's step: under its lock, behind the gate, and only if it is not current."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from pointworld_assets.clips.folder import SUBSET, clips_in
from pointworld_assets.clips.known_folders import folders_in_home
from pointworld_assets.clips.marks import mark_folders
from pointworld_assets.clips.removal import drop_flows
from pointworld_assets.clips.retired import prune_retired, retire_export
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE, forget_learned, note_eviction
from pointworld_assets.clips.waiting import UNMEASURED, drop_waiting, run_owner
from pointworld_assets.engine.action_files import add_export_actions
from pointworld_assets.engine.budget import Budget, OverBudgetError
from pointworld_assets.engine.failures import (
    begin_attempt,
    fail_attempt,
    forget_attempt,
    hold_downloads,
    is_untried_measurement,
    lift_hold,
    take_back_attempt,
)
from pointworld_assets.engine.integrity import check_scope
from pointworld_assets.engine.project import Outcome, Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import FetchOrder, Job, Step, StepResult
from pointworld_assets.training.index import MIXTURE, TarIndex, part_tars
from pointworld_assets.workspace.errors import (
    AllowanceError,
    DamagedError,
    EditedError,
    MeasurementError,
    RepeatingError,
    explain,
)
from pointworld_assets.workspace.home import WDS, Home


def materialize(
    project: Project, asset: str, shard_id: str, *, force: bool = False, order: FetchOrder | None = None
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
            shard.back_up(step.name)
            forget_learned(shard.home, shard.id, step.name)
        _tidy(shard, asset)
    return Outcome(shard.receipts[asset], reused)


def take(shard: Shard, step: Step[Any], force: bool = False, order: FetchOrder | None = None) -> Shard:
    """Build and publish a step. The caller holds the shard's lock. Returns the shard as it then is."""
    project, home = shard.project, shard.home
    attempt = begin_attempt(shard, step.name)
    try:
        if step.name != RESTORE and step.needs_download(shard):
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
        is_measuring = isinstance(error, MeasurementError) and keeps_no_clips
        if is_measuring and (isinstance(error, EditedError) or is_untried_measurement(home, step)):
            hold_downloads(home, error, step.name)
        # If a file changed since it was stored, the next run should replace it.
        if isinstance(error, DamagedError) and step.reads and check_scope(project, home, shard.id):
            raise DamagedError(f"{error} The next run replaces what is damaged.") from error
        raise
    if step.name == RESTORE or step.is_measurement:
        lift_hold(home, step.name if step.is_measurement else None)
    return Shard(project, shard.id)


def withdraw(home: Home, shard_id: str, steps: Iterable[Step[Any]]) -> None:
    """Take steps' results out of use, the last step first."""
    with home.lock(shard_id):
        for step in reversed(list(steps)):
            if step.name == EXPORT:
                retire_export(home, shard_id, replaced=False)
            home.withdraw(shard_id, step.name, step.files(shard_id))


def _build(shard: Shard, step: Step[Any], force: bool, order: FetchOrder | None) -> None:
    """Work on an `order` has been admitted to the budget by its command."""
    previous, size = shard.receipts.get(step.name), 0 if order else step.bytes_to_write(shard)
    budget, afresh = Budget(shard.project), force or bool(previous and previous.void)
    with (
        budget.running(shard, size) if size or (step.name == EXPORT and not order) else nullcontext(),
        shard.home.staging(shard.id, step.name) as staging,
    ):
        built = step.build(Job(shard, staging, afresh, order.admit_more if order else budget.try_to_extend, order))
        staging.sync()
        # This comes before the verdict is published, so that no kill leaves a refused clip downstream.
        if built.refused or built.blocks:
            _withdraw_refused(shard, built)
        if step.name == EXPORT:
            retire_export(shard.home, shard.id, replaced=True)
            note_eviction(shard.home, shard.id, False)
        forget_attempt(shard.home, shard.id, step.name)
        options = {"owns": step.files(shard.id), "kept_outputs": built.kept_outputs, "version": built.version}
        shard.project.publish(shard.id, step.name, staging, shard.inputs(step.name), built.facts, **options)
    if step.name == GATE:  # A new verdict may have cleared some clips.
        mark_folders(Shard(shard.project, shard.id).verdict)


def _tidy(shard: Shard, asset: str) -> None:
    """Clear away what KEEP and the asset's new result have made needless."""
    home, steps = shard.home, shard.project.steps
    if asset == EXPORT:
        add_export_actions(shard)
        drop_waiting(home, shard.id, run_owner(shard.entry))
        prune_retired(shard)
        if shard.settings.keep != "all":
            drop_flows(shard)
    if asset == GATE and shard.held_by_gate and shard.has_all_flows:
        drop_waiting(home, shard.id, run_owner(shard.entry))
    if steps[asset].is_measurement and not any(steps[n].is_measurement and shard.why_outdated(n) for n in shard.due):
        drop_waiting(home, shard.id, UNMEASURED)
    if shard.is_ready_to_evict:
        note_eviction(home, shard.id, True)
        drop_waiting(home, shard.id, run_owner(shard.entry))
        drop_flows(shard)
    for name, receipt in shard.receipts.items():
        # Rows about other bytes are wrong, and must not stay while their measurement fails or is not due.
        if steps[name].is_measurement and shard.flows_version not in (None, receipt.inputs["flows files"]):
            withdraw(home, shard.id, [steps[name]])


def _download_again(shard: Shard) -> Shard:
    restored = take(shard, shard.project.steps[RESTORE], force=True)
    shard.back_up(RESTORE)
    if restored.flows_version != shard.flows_version:
        raise DamagedError(f"The flows files of {shard.id} are not those that were checked. Run it again.")
    return restored


def _withdraw_refused(shard: Shard, built: StepResult[Any]) -> None:
    steps = shard.project.steps
    try:
        offered = not built.refused.isdisjoint(_offered_clips(shard))
    except DamagedError:
        offered = True
    retire_refused(shard.home, shard.id, built.refused)
    mark_folders(Shard(shard.project, shard.id).verdict)
    if offered or built.blocks:
        withdraw(shard.home, shard.id, (step for name, step in steps.items() if name in steps.behind_gate))


def retire_refused(home: Home, shard_id: str, refused: set[str]) -> None:
    """Take these clips out of the home's own subsets and mixtures. The sensors build the rest again."""
    for folder in folders_in_home(home, SUBSET, MIXTURE):
        if (part := folder.part_of(shard_id)) in folder.scopes():
            with folder.lock(part):
                receipt = folder.part(part)
                if not receipt or receipt.void or not refused.isdisjoint(clips_in(receipt)):
                    folder.retire_part(part)


def _offered_clips(shard: Shard) -> Iterator[str]:
    """The clips that the tables and tars behind the gate offer for use."""
    for table in filter(shard.has_table, shard.project.steps.behind_gate):
        yield from (row["clip_id"] for row in shard.table(table) if row.get("usable", "clip_id" in row))
    yield from (sample.key for tar in part_tars(shard.home.root / WDS, shard.id) for sample in TarIndex(tar).samples())
