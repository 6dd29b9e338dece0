"""The order in which a command starts its shards, and which it holds back."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from pointworld_assets.clips.stored import RESTORE
from pointworld_assets.engine.budget import Budget, OverBudgetError, bytes_to_add
from pointworld_assets.engine.failures import download_hold, failed_attempt, is_untried_measurement
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.files import free_space
from pointworld_assets.workspace.text import Listener, for_terminal
from pointworld_assets.workspace.workers import R, in_workers


class ShardOutcome(NamedTuple):
    shard_id: str
    error: str | None
    waiting: bool = False


class ShardQueue:
    """Starts no download after a failure that the download would meet again."""

    def __init__(self, project: Project, shard_ids: Iterable[str], downloads: Collection[str]) -> None:
        self._project = project
        self._pending = deque(shard_ids)
        self._downloads = downloads
        self._began = datetime.now(UTC)
        self._cause: str | None = None
        self.held_back: list[ShardOutcome] = []

    def run_all(self, work: Callable[[str, Listener], R], workers: int) -> Iterator[tuple[str, R]]:
        """Yields each shard with its result as it ends. Those that were never started are then in `held_back`."""
        self._project.disconnect()
        return in_workers(work, self._next, min(workers, len(self._pending)), self._project.listener)

    def stop(self, cause: str) -> None:
        self._cause = self._cause or cause

    @property
    def cause(self) -> str | None:
        """Why downloads have stopped."""
        hold = download_hold(self._project)
        return self._cause or (for_terminal(hold.message) if hold and hold.time >= self._began else None)

    def _next(self, running: Collection[str]) -> str | None:
        while self._pending:
            shard_id = self._pending[0]
            downloads = shard_id in self._downloads
            if downloads and self.cause:
                reason = f"not started, since it would fail as another shard did: {self.cause}"
            elif downloads and running and self.goes_one_by_one():
                return None
            elif not (reason := self._why_no_room(shard_id, running)):
                return self._pending.popleft()
            elif running:  # Their end may make room.
                return None
            self.held_back.append(ShardOutcome(self._pending.popleft(), reason, waiting=True))
        return None

    def goes_one_by_one(self) -> bool:
        """A mistake in a new measurement should cost one download."""
        return any(is_untried_measurement(self._project.home, step) for step in self._project.steps.values())

    def _why_no_room(self, shard_id: str, running: Collection[str]) -> str:
        """Commands that fetch through the route reserve their room themselves."""
        return ""


class RunQueue(ShardQueue):
    """For `run`, whose shards stay in the home."""

    def __init__(self, project: Project, shard_ids: list[str]) -> None:
        super().__init__(project, shard_ids, {one for one in shard_ids if Shard(project, one).needs_download})
        self._budget = Budget(project)

    def run(self, work: Callable[[str, Listener], str | None], workers: int) -> Iterator[ShardOutcome]:
        """`work` returns a shard's error, if it has one."""
        for shard_id, error in self.run_all(work, workers):
            self._budget = Budget(self._project)  # The shard may have given room back.
            yield ShardOutcome(shard_id, error, waiting=bool(error) and self._was_refused(shard_id))
        yield from self.held_back

    def _was_refused(self, shard_id: str) -> bool:
        """Whether the source refuses all downloads, and this shard's has no failure of its own."""
        hold, shard = download_hold(self._project), Shard(self._project, shard_id)
        is_held = hold and not hold.measurement and hold.time >= self._began
        return bool(is_held and shard.needs_download and not failed_attempt(shard, RESTORE))

    def goes_one_by_one(self) -> bool:
        return self._project.settings.keep == "tables" and super().goes_one_by_one()

    def _why_no_room(self, shard_id: str, running: Collection[str]) -> str:
        shard, *others = (Shard(self._project, one) for one in (shard_id, *running))
        # Alone, a shard starts in any case: its steps say what the disk lacks.
        if others and sum(map(bytes_to_add, (shard, *others))) > free_space(self._project.home.root):
            return f"{shard_id} waits for disk."
        try:
            self._budget.admit(shard, others)
        except OverBudgetError as error:
            return str(error)
        return ""
