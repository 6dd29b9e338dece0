"""Decides which shards the sensor and the nightly schedule launch."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.droid.restoring import find_restored
from pointworld_assets.engine.budget import Budget, OverBudgetError
from pointworld_assets.engine.failures import attempts_at, download_hold, goal
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import wanted_shards
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.transfer.sources import abilities_of
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value


@dataclass
class Launches:
    shards: list[Shard] = field(default_factory=list)
    from_disk: set[str] = field(default_factory=set)
    """Those among them that are evicted or not wanted, and so may download nothing."""
    held: Counter[str] = field(default_factory=Counter)
    over_budget: str = ""

    @property
    def message(self) -> str:
        held = "".join(f"; {count} {reason}" for reason, count in sorted(self.held.items()))
        return f"{len(self.shards)} shards to launch{held}. {self.over_budget}".strip()


def choose_launches(
    project: Project,
    in_flight: Collection[str],
    cap: int,
    *,
    retry_failed: bool,
    spent: Callable[[str], bool] = lambda key: False,
) -> Launches:
    """`spent` says whether a launch key has had its run, so that such shards do not fill the cap."""
    launches = Launches()
    wanted = wanted_shards(project) & project.manifest.entries.keys()
    budget, queued = Budget(project), [Shard(project, shard_id) for shard_id in in_flight]
    refusal, probing = download_hold(project), False
    for shard_id in sorted(project.manifest.entries):
        shard = Shard(project, shard_id)
        from_disk = shard.stays_evicted or shard_id not in wanted
        steps = shard.todo_without_download if from_disk else list(shard.todo)
        if not steps and shard_id not in wanted:
            launches.held["not wanted (see `pointworld-assets plan --save`)"] += 1
            continue
        if not steps:
            launches.held.update(
                ["evicted (Materialize, or wanting them anew, fetches them again)"] if shard.todo else []
            )
            continue
        downloads = not from_disk and shard.needs_download
        reason = "in flight" if shard_id in in_flight else _why_held(Status(shard), steps, retry_failed)
        if not reason and downloads and not parts_complete(shard):
            reason = "waiting for their parts"
        if not reason and refusal and downloads:
            # The schedule tries one, and its success lets the others go.
            reason = None if retry_failed and not probing else f"held back: {refusal.message.rstrip('.')}"
            probing = True
        if not reason and len(launches.shards) >= cap:
            reason = "left for a later tick"
        if not reason and spent(launch_key(shard)):
            reason = "cancelled and left to the backfill schedule"
        if not reason:
            try:
                if not from_disk or EXPORT in steps:
                    budget.admit(shard, [*queued, *(s for s in launches.shards if s.id not in launches.from_disk)])
                launches.shards.append(shard)
                launches.from_disk.update([shard_id] if from_disk else [])
                continue
            except OverBudgetError as error:
                launches.over_budget = launches.over_budget or str(error)
        launches.held[reason or "waiting for disk"] += 1
    return launches


def launch_key(shard: Shard) -> str:
    """Dagster never reuses a run key, so this differs whenever another run could end otherwise."""
    goals = {step: goal(shard, step) for step in shard.todo if not shard.waiting_for(step)}
    history = [str(r.time) for r in shard.receipts.values()] + [str(a.time) for a in attempts_at(shard).values()]
    return f"{shard.id}:{digest_value([shard.todo, goals, history])[:16]}"


def parts_complete(shard: Shard) -> bool:
    settings = shard.settings
    if settings.restored:
        try:
            find_restored(settings.restored, shard.entry)
        except PointWorldError:
            return False
    elif abilities_of(settings.source).own_copy:
        return all(map(shard.project.source.has_arrived, shard.entry.files))
    return True


def _why_held(status: Status, steps: list[str], retry_failed: bool) -> str | None:
    shard, settings = status.shard, status.shard.settings
    if status.state == "running":
        return "in flight"
    failures = [failure for failure in status.failures if failure.step in steps]
    # A measurement that failed holds back no other step.
    if failures and (not shard.project.steps[failures[0].step].is_measurement or len(failures) == len(steps)):
        attempt = failures[0].attempt
        if attempt.count >= settings.max_attempts:
            return "failed too often (`pointworld-assets run` tries again)"
        if not retry_failed:
            return "failed and left to the backfill schedule"
        if (datetime.now(UTC) - attempt.time).total_seconds() < settings.backoff_seconds * 2 ** (attempt.count - 1):
            return "backing off after a failure"
    return None
