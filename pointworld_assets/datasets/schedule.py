"""Which work a limit's draw gives to its workers, and when. It does none itself.

The draw takes the shards in its own order, whichever download ends first, so the workers have no say in the choice.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from pointworld_assets.datasets.forecast import Forecast, Known
from pointworld_assets.datasets.quota import Draw, Offered

_WORTH_THINNING = 0.9
"""Thinning copies the clips that stay, so it is done only if less than this share does."""


class Work(Enum):
    open = auto()
    """Download and judge the shard, and tell its offer."""
    thin = auto()
    """Of its clips that wait on disk, keep only the task's."""
    write = auto()
    """Write its part, with the task's clips."""


class Task(NamedTuple):
    work: Work
    shard_id: str
    clip_ids: Collection[str] = ()


class Schedule:
    def __init__(self, draw: Draw, forecast: Forecast) -> None:
        self._draw = draw
        self._forecast = forecast
        self._to_open = draw.shards_to_open()
        self._started: set[str] = set()
        self._unwritten: list[str] = []
        self._unthinned: dict[str, int] = {}
        """The shards whose candidates all wait, and how many those are."""
        self.reached: list[str] = []
        """The shards that the draw has opened or left out, in its own order."""
        self.needed = next(self._to_open, None)
        """The shard that the draw waits for. None once it has ended."""
        self._advance()

    def next_task(self, running: Collection[Task], at_once: int) -> Task | None:
        """Work that gives disk back comes before a download. At most `at_once` shards are being opened."""
        if not self.needed:
            return None
        if task := self._next_to_write(running) or self._next_to_thin():
            return task
        if sum(task.work is Work.open for task in running) >= at_once:
            return None
        if self.needed in self._started and not self._forecast.failed <= set(self.reached):
            return None  # The source may be at fault, which shows once the draw comes to those failures.
        for shard_id in self._forecast.sure_to_open(self._started) if self.needed in self._started else [self.needed]:
            if shard_id not in self._forecast.certain:
                self._started.add(shard_id)
                return Task(Work.open, shard_id)
        return None

    def opened(self, shard_id: str, offered: Offered, waiting: int) -> None:
        """`waiting` is how many of its clips now wait on disk."""
        self._forecast.note(shard_id, Known(offered))
        self._unthinned[shard_id] = waiting
        self._advance()

    def failed(self, shard_id: str) -> None:
        """Others take its place."""
        self._forecast.failed.add(shard_id)
        self._advance()

    def put_back(self, shard_id: str) -> None:
        """It could not be opened yet."""
        self._started.discard(shard_id)

    def _advance(self) -> None:
        forecast = self._forecast
        while shard_id := self.needed:
            if shard_id in forecast.failed:
                self._draw.leave_out(shard_id)
            elif (queues := forecast.known(shard_id)) is not None and shard_id in forecast.certain:
                self._draw.open_queues(shard_id, queues)
                self._unwritten.append(shard_id)
            else:
                return
            self.reached.append(shard_id)
            self.needed = next(self._to_open, None)

    def _next_to_write(self, running: Collection[Task]) -> Task | None:
        busy = {task.shard_id for task in running}
        for shard_id in self._unwritten:
            if shard_id not in busy and self._draw.is_settled(shard_id):
                self._unwritten.remove(shard_id)
                self._unthinned.pop(shard_id, None)
                return Task(Work.write, shard_id, self._draw.chosen[shard_id])
        return None

    def _next_to_thin(self) -> Task | None:
        may_take = self._forecast.may_take() if any(self._unthinned.values()) else {}
        while self._unthinned:
            shard_id, waiting = self._unthinned.popitem()
            if len(kept := may_take.get(shard_id, [])) < _WORTH_THINNING * waiting:
                return Task(Work.thin, shard_id, kept)
        return None
