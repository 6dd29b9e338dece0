"""A shard's state in one word, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pointworld_assets.clips.folder import KINDS, Folder, clips_in
from pointworld_assets.clips.known_folders import follow_folder, known_folders, lost_folders
from pointworld_assets.clips.marks import update_mark
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.failures import Attempt, attempts_at, failed_attempt
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.training.index import MIXTURE
from pointworld_assets.training.opening import REFUSED_MARK
from pointworld_assets.upgrade import complete_command
from pointworld_assets.workspace.text import for_shell

State = Literal["missing", "running", "done", "stale", "blocked", "failed", "evicted"]


class AssetState(NamedTuple):
    """Of one asset of a shard, or of a folder. `status --json` prints it, and the UI takes its colour from it."""

    state: Literal["current", "stale", "missing", "evicted", "blocked", "failed", "lost"]
    reason: str = ""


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
        return next(iter(self.failures), None)

    @cached_property
    def failures(self) -> list[Failure]:
        steps = sorted(self.shard.todo, key=lambda name: self.shard.project.steps[name].is_measurement)
        tried = ((step, failed_attempt(self.shard, step)) for step in steps if step in self.attempts)
        return [Failure(step, attempt) for step, attempt in tried if attempt]

    def of_asset(self, asset: str) -> AssetState:
        shard, steps = self.shard, self.shard.project.steps
        blocked = shard.verdict.blocked and asset in (GATE, *steps.behind_gate)
        for step, attempt in self.failures if self.state != "running" else ():
            if steps.asset_of(step) == asset:
                earlier = f" By the last verdict, {shard.verdict.block_notice}." if blocked else ""
                return AssetState("failed", f"{attempt.error or 'It was interrupted.'}{earlier}")
        if absent := shard.why_absent(asset):
            if blocked:
                return AssetState("blocked", absent)
            if shard.is_evicted(asset):
                return AssetState("evicted", absent)
            return AssetState("lost" if asset in shard.receipts else "missing", absent)
        outdated = shard.why_outdated(asset)
        return AssetState("stale", outdated) if outdated else AssetState("current")

    @cached_property
    def state(self) -> State:
        shard = self.shard
        if any(not attempt.error for attempt in self.attempts.values()) and shard.home.is_locked(shard.id):
            return "running"
        if shard.held_by_gate and not self.failure:
            return "blocked"
        if shard.verdict.blocked and GATE not in shard.receipts:  # Only its misfits are on record.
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
            only_evicted = shard.is_evicted(RESTORE) and not shard.why_outdated(RESTORE)
            step, reason = min(shard.todo.items(), key=lambda todo: only_evicted and todo[0] == RESTORE)
        elif self.state == "blocked":
            return f"{shard.verdict.blocked}" + ("" if shard.held_by_gate else ", among those that were judged")
        else:
            return shard.eviction_notice if self.state == "evicted" else None
        return f"{shard.project.steps.asset_of(step)}: {reason}"


def shard_state(project: Project, shard_id: str) -> str:
    return Status(Shard(project, shard_id)).state


def survey(project: Project) -> list[Status]:
    return [Status(Shard(project, shard_id)) for shard_id in project.manifest.entries]


def describe_notes(states: Iterable[Status]) -> list[str]:
    return [f"{count} {phrase}." for phrase, count in sum((status.notes for status in states), Counter()).items()]


def describe_search(project: Project) -> str:
    """Which shards a condition over `clips` can see."""
    shard_ids = project.entries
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
    """A sentence for each folder that holds clips which the gate has refused since it was written, or held them."""
    if not (doubtful := doubtful_shards(shards)):
        return []
    sentences = list(filter(None, (why_refused(folder, doubtful) for folder in known_folders(project.home, *KINDS))))
    for note, folder, held in lost_folders(project.home):
        if count := sum(len(shard.verdict.refused(held)) for shard in doubtful):
            sentences.append(
                f"{folder.address} held {count} clips that the gate has refused since, and is no longer there. "
                f"If it was moved, run `pointworld-assets lineage` on it, which marks it. If not, delete {note}."
            )
    return sentences


def doubtful_shards(shards: Iterable[Shard]) -> list[Shard]:
    return [shard for shard in shards if shard.verdict.refuses_some]


def why_refused(folder: Folder, shards: Iterable[Shard]) -> str | None:
    if not (count := len(refused_in(folder, shards))):
        return None
    command = f"`pointworld-assets {for_shell(folder.command)}`" if folder.command else "its command"
    return f"{folder.address} holds {count} clips that the gate has refused since. To mend it, run {command} again."


def refused_in(folder: Folder, shards: Iterable[Shard]) -> list[str]:
    return [clip_id for shard, held in held_in(folder, shards) for clip_id in shard.verdict.refused(held)]


def held_in(folder: Folder, shards: Iterable[Shard]) -> Iterator[tuple[Shard, dict[str, str | None]]]:
    """Those of the shards that the folder has clips of, with these clips and their digests."""
    clips_of = cache(lambda part: clips_in(folder.part(part)))
    for shard in shards:
        uuids, clips = set(shard.entry.episodes), clips_of(folder.part_of(shard.id))
        if held := {clip_id: digest for clip_id, digest in clips.items() if episode_of(clip_id) in uuids}:
            yield shard, held


def mark_if_refused(project: Project, folder: Folder) -> None:
    """Bring the gate's marks on a folder up to date."""
    parts = folder.parts()
    shard_ids = project.entries.keys() & parts.keys()
    if MIXTURE in parts:
        shard_ids = set(project.shards_of(clips_in(parts[MIXTURE])))
    marked = {path.name.removeprefix(REFUSED_MARK) for path in folder.root.glob(f"{REFUSED_MARK}*")}
    for shard_id in shard_ids | (marked & project.entries.keys()):
        update_mark(folder, Shard(project, shard_id).verdict)


def follow(project: Project, root: Path) -> None:
    """For a folder that a command reads: the home learns where it is, and marks it if need be."""
    if folder := follow_folder(project.home, root):
        with suppress(OSError):  # It may be somebody else's.
            complete_command(project.home, folder)
            mark_if_refused(project, folder)
