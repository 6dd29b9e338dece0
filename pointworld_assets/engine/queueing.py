"""The order in which a run starts its shards, and which it holds back."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from pointworld_assets.engine.allowance import allowance_refusal
from pointworld_assets.engine.budget import Budget, OverBudgetError
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.workspace.errors import AllowanceError
from pointworld_assets.workspace.text import for_terminal


class Ended(NamedTuple):
    shard_id: str
    error: str | None
    waiting: bool = False


class ShardQueue:
    def __init__(self, project: Project, shard_ids: Iterable[str]) -> None:
        self._project = project
        self._pending = deque(shard_ids)
        self._held: deque[Ended] = deque()
        self._began = datetime.now(UTC)

    def __bool__(self) -> bool:
        return bool(self._pending)

    def next(self, running: Collection[str]) -> str | None:
        """None if no more can start now."""
        while self._pending:
            shard, refusal = Shard(self._project, self._pending[0]), self._refusal()
            try:
                if refusal and shard.needs_download:
                    raise AllowanceError("not started, since the download allowance is used up")
                Budget(self._project, queued=running).claim(shard)
                return self._pending.popleft()
            except (OverBudgetError, AllowanceError) as error:
                if running and isinstance(error, OverBudgetError):  # Their end may make room.
                    return None
                self._held.append(Ended(self._pending.popleft(), str(error), waiting=True))
        return None

    def held_back(self) -> Iterator[Ended]:
        while self._held:
            yield self._held.popleft()

    def ended(self, shard_id: str, error: str | None) -> Ended:
        return Ended(shard_id, error, waiting=bool(error and error == self._refusal()))

    def _refusal(self) -> str | None:
        refusal = allowance_refusal(self._project.home)
        return for_terminal(refusal.message) if refusal and refusal.time >= self._began else None
