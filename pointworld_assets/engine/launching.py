"""Decides which shards the sensor and the nightly schedule launch."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pointworld_assets.droid.restoring import find_restored
from pointworld_assets.engine.budget import Budget, OverBudgetError
from pointworld_assets.engine.failures import attempts_at, download_hold, failed_attempt, goal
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
    if unwanted := len(project.manifest.entries) - len(wanted):
        launches.held["not wanted (see `pointworld-assets plan --save`)"] = unwanted
    budget, queued = Budget(project), [Shard(project, shard_id) for shard_id in in_flight]
    refusal, probing = download_hold(project), False
    for shard_id in sorted(wanted):
        shard = Shard(project, shard_id)
        if not shard.todo:
            continue
        reason = "in flight" if shard_id in in_flight else _why_held(Status(shard), retry_failed)
        if not reason and refusal and shard.needs_download:
            # The schedule tries one, and its success lets the others go.
            reason = None if retry_failed and not probing else f"held back: {refusal.message.rstrip('.')}"
            probing = True
        if not reason and len(launches.shards) >= cap:
            reason = "left for a later tick"
        if not reason and spent(launch_key(shard)):
            reason = "cancelled and left to the backfill schedule"
        if not reason:
            try:
                budget.admit(shard, [*queued, *launches.shards])
                launches.shards.append(shard)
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


def _why_held(status: Status, retry_failed: bool) -> str | None:
    settings = status.shard.settings
    if status.state == "running":
        return "in flight"
    if status.shard.evicted and (settings.keep != "tables" or status.shard.needs_download):
        return "evicted (`pointworld-assets run` fetches them again)"
    if status.failure and not _can_go_on(status.shard, status.failure.step):
        attempt = status.failure.attempt
        if attempt.count >= settings.max_attempts:
            return "failed too often (`pointworld-assets run` tries again)"
        if not retry_failed:
            return "failed and left to the backfill schedule"
        if (datetime.now(UTC) - attempt.time).total_seconds() < settings.backoff_seconds * 2 ** (attempt.count - 1):
            return "backing off after a failure"
    if status.shard.needs_download and not parts_complete(status.shard):
        return "waiting for their parts"
    return None


def _can_go_on(shard: Shard, failed: str) -> bool:
    """A measurement that failed holds back no other step."""
    return shard.project.steps[failed].is_measurement and not all(failed_attempt(shard, step) for step in shard.todo)
