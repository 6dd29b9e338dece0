"""The workers that carry out a limit's schedule, and what follows when one of them fails."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from pointworld_assets.datasets.forecast import Known
from pointworld_assets.datasets.quota import Offered
from pointworld_assets.datasets.report import failed_shards
from pointworld_assets.datasets.schedule import Schedule, Task, Work
from pointworld_assets.datasets.writer import Outcome, Part, Writer
from pointworld_assets.fetching.blame import ShardFailure, Streak
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.text import Listener
from pointworld_assets.workspace.workers import in_workers


class Shards(NamedTuple):
    """How a subset chooses in one shard."""

    look_up: Callable[[str], Known | None]
    """With no download and no change."""
    open: Callable[[str], Offered]
    part: Callable[[str, Collection[str]], Part]
    """The part that has these of its clips."""
    write: Callable[[str, Collection[str]], Outcome]


class _Errand(NamedTuple):
    task: Task
    fetched_bytes: int | None
    """Of the shard's download, which another worker may have made."""


class _Opened(NamedTuple):
    offered: Offered
    waiting_clips: int
    fetched_bytes: int | None


_Result = _Opened | Outcome | ShardFailure | None


class Crew:
    def __init__(self, writer: Writer, shards: Shards, schedule: Schedule, workers: int) -> None:
        self._writer = writer
        self._shards = shards
        self._schedule = schedule
        self._at_once = workers
        self._queue = ShardQueue(writer.project, (), ())
        self._streak = Streak()
        self._failures: dict[str, ShardFailure] = {}
        self._begun_beside_others: set[str] = set()
        self._counted = 0
        """How many of the shards that the draw has reached are in the streak."""
        self._has_failed = False

    def work(self) -> None:
        """Until the draw ends. Raises if it cannot."""
        writer, workers = self._writer, self._at_once if self._at_once > 1 else 0
        writer.project.disconnect()
        for errand, result in in_workers(self._do, self._next, workers, writer.project.listener):
            self._note(errand.task.shard_id, result)
            self._count_reached()
        for shard_id in filter(self._failures.__contains__, self._schedule.reached):
            writer.outcomes[shard_id] = writer.fail(shard_id, self._failures[shard_id])
        if self._schedule.needed or self._has_failed:
            raise ShardsFailedError(f"{self._queue.cause}", failed_shards(writer.outcomes))

    def _next(self, running: Collection[_Errand]) -> _Errand | None:
        at_once = 1 if self._queue.goes_one_by_one() else self._at_once
        if self._queue.cause or not (task := self._schedule.next_task([one.task for one in running], at_once)):
            return None
        if running:
            self._begun_beside_others |= {task.shard_id, *(one.task.shard_id for one in running)}
        return _Errand(task, self._writer.route.fetched.get(task.shard_id))

    def _note(self, shard_id: str, result: _Result) -> None:
        if isinstance(result, _Opened):
            if result.fetched_bytes is not None:
                self._writer.route.fetched[shard_id] = result.fetched_bytes
            self._schedule.opened(shard_id, result.offered, result.waiting_clips)
        elif isinstance(result, Outcome):
            self._writer.outcomes[shard_id] = result
            if result.failure:
                self._stop_if_it_repeats(result.failure)
        elif result:
            self._note_unopened(shard_id, result)

    def _note_unopened(self, shard_id: str, failure: ShardFailure) -> None:
        if failure.is_own:
            self._writer.project.listener.say(f"{shard_id} failed, so others take its place: {failure.message}")
            self._failures[shard_id] = failure
            self._schedule.failed(shard_id)
        elif shard_id in self._begun_beside_others and not failure.would_repeat:
            # Other shards may have had its room. It is tried again when the draw needs it.
            self._at_once = 1
            self._begun_beside_others.remove(shard_id)
            self._schedule.put_back(shard_id)
        else:
            self._queue.stop(failure.message)

    def _count_reached(self) -> None:
        """In the draw's order, so that it does not matter which download ended first."""
        for shard_id in self._schedule.reached[self._counted :]:
            self._stop_if_it_repeats(self._failures.get(shard_id))
        self._counted = len(self._schedule.reached)

    def _stop_if_it_repeats(self, failure: ShardFailure | None) -> None:
        if cause := self._streak.why_stop(failure):
            self._has_failed = True
            self._queue.stop(cause)

    def _do(self, errand: _Errand, listener: Listener) -> _Result:
        """In a worker, which knows only what was so when it began."""
        route, (work, shard_id, clip_ids) = self._writer.route, errand.task
        self._writer.project.listener = listener
        if errand.fetched_bytes is not None:
            route.fetched[shard_id] = errand.fetched_bytes
        if work is Work.write:
            return self._shards.write(shard_id, clip_ids)
        if work is Work.thin:
            with suppress(PointWorldError, OSError):  # All its clips go on waiting, and later work meets the cause.
                part = self._shards.part(shard_id, clip_ids)
                route.thin(shard_id, part.rows, but=part.waiting)
            return None
        try:
            offered = self._shards.open(shard_id)
        except UsageError:
            raise
        except (PointWorldError, OSError) as error:
            return route.blame(shard_id, error)
        return _Opened(offered, route.waiting_clips(shard_id), route.fetched.get(shard_id))
