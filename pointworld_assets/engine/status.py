"""A shard's state in one word, and why."""

import shlex
from collections import Counter
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Literal, NamedTuple

from pointworld_assets.clips.known_folders import CHECKOUT, KINDS, Folder, known_folders, packages_in
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.failures import Attempt, attempts_at, failed_attempt
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import EVICTED, Shard

State = Literal["missing", "running", "done", "stale", "blocked", "failed", "evicted"]


class Failure(NamedTuple):
    step: str
    attempt: Attempt


class Status:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.attempts = attempts_at(shard)

    @cached_property
    def failure(self) -> Failure | None:
        """The first of our steps that failed, or else of the user's."""
        steps = sorted(self.shard.todo, key=lambda name: self.shard.project.steps[name].is_measurement)
        tried = ((step, failed_attempt(self.shard, step)) for step in steps if step in self.attempts)
        return next((Failure(step, attempt) for step, attempt in tried if attempt), None)

    @cached_property
    def state(self) -> State:
        shard = self.shard
        if any(not attempt.error for attempt in self.attempts.values()) and shard.home.is_locked(shard.id):
            return "running"
        if shard.held_by_gate and not self.failure:
            return "blocked"
        if shard.verdict.blocked and GATE not in shard.receipts:  # A subset of an earlier release found it.
            return "blocked"
        if self.failure:
            return "failed"
        if not shard.todo:
            return "done"
        if shard.evicted and EXPORT not in shard.receipts and shard.todo.keys() <= {RESTORE, EXPORT}:
            return "evicted"
        made = (step for step in shard.todo if step in shard.receipts)
        return "stale" if any(made) or shard.evicted or EXPORT in shard.receipts else "missing"

    @cached_property
    def notes(self) -> Counter[str]:
        """What its steps left out or warn about."""
        shard = self.shard
        made = (shard.project.steps[name] for name in shard.receipts)
        return sum((Counter(step.notes(shard)) for step in made), Counter())

    @property
    def detail(self) -> str | None:
        shard = self.shard
        if self.state == "failed" and self.failure:
            step, reason = self.failure.step, self.failure.attempt.error or "it was interrupted"
        elif self.state == "stale":
            step, reason = min(shard.todo.items(), key=lambda todo: todo[1] == EVICTED)
        elif self.state == "blocked":
            return f"{shard.verdict.blocked}" + ("" if shard.held_by_gate else ", among those that a subset fetched")
        else:
            return EVICTED if self.state == "evicted" else None
        return f"{shard.project.steps.asset_of(step)}: {reason}"


def shard_state(project: Project, shard_id: str) -> str:
    return Status(Shard(project, shard_id)).state


def survey(project: Project) -> list[Status]:
    return [Status(Shard(project, shard_id)) for shard_id in project.manifest.entries]


def describe_notes(states: Iterable[Status]) -> list[str]:
    return [f"{count} {phrase}." for phrase, count in sum((status.notes for status in states), Counter()).items()]


def describe_search(project: Project) -> str:
    """Which shards a condition over `clips` can see."""
    shard_ids = project.manifest.entries if project.pinned else {}
    unsearched = shard_ids.keys() - {path.stem for path in project.home.table_files("clips")}
    blocked = [shard for shard_id in unsearched if (shard := Shard(project, shard_id)).verdict.blocked]
    stale = sum(GATE in shard.receipts and not shard.held_by_gate for shard in blocked)
    counts = {
        "blocked": len(blocked) - stale,
        "blocked by a verdict that is out of date (`pointworld-assets run` renews it)": stale,
        "not run (`pointworld-assets run` adds them)": len(unsearched) - len(blocked),
    }
    rest = "".join(f"; {count} {cause}" for cause, count in counts.items() if count)
    return f"Searched {len(shard_ids) - len(unsearched)} of {len(shard_ids)} shards{rest}."


def describe_refused(project: Project, shards: Iterable[Shard]) -> list[str]:
    """A sentence for each folder that still holds clips which the gate has refused since it was written."""
    doubtful = doubtful_shards(shards)
    folders = known_folders(project.home, *KINDS) if doubtful else []
    return list(filter(None, (why_refused(folder, doubtful) for folder in folders)))


def doubtful_shards(shards: Iterable[Shard]) -> list[Shard]:
    return [shard for shard in shards if shard.verdict.refuses_some]


def why_refused(folder: Folder, shards: Iterable[Shard]) -> str | None:
    if not (count := len(refused_in(folder, shards))):
        return None
    command = f"`pointworld-assets {shlex.join(folder.command)}`" if folder.command else "its command"
    return f"{folder.address} holds {count} clips that the gate has refused since. To mend it, run {command} again."


def refused_in(folder: Folder, shards: Iterable[Shard]) -> list[str]:
    refused, receipt_of = list[str](), cache(lambda part: folder.receipt(part, folder.kind))
    for shard in shards:
        receipt, uuids = receipt_of(folder.part_of(shard.id)), set(shard.entry.episodes)
        # A checkout stays with its snapshot's package, of which a later one's verdict says nothing.
        if receipt and (folder.kind != CHECKOUT or shard.entry.digest in "".join(packages_in(receipt))):
            refused += shard.verdict.refused(one for one in receipt.facts["clips"] if episode_of(one) in uuids)
    return refused
