"""The disk budget: how much a home holds, and has promised to shards under way."""

import os
from collections.abc import Collection
from pathlib import Path

from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
from pointworld_assets.workspace.atomic import Meter, free_space
from pointworld_assets.workspace.digests import tree_size
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import DATA_FOLDERS
from pointworld_assets.workspace.text import format_bytes

_COUNTED = (*DATA_FOLDERS, "subsets", "mixtures")


class OverBudgetError(PointWorldError):
    """The work has to wait for room. That is no failure."""


def bytes_to_add(shard: Shard) -> int:
    """The most that finishing the shard adds."""
    names = {*shard.todo, *([shard.project.download.name] if shard.needs_download else [])}
    return sum(shard.project.steps[name].bytes_to_add(shard) for name in names)


class Budget:
    """`beside` is an output folder that counts although it may lie outside the home."""

    def __init__(
        self, project: Project, queued: Collection[str] = (), without: str | None = None, beside: Path | None = None
    ) -> None:
        self._limit = project.settings.disk_budget
        self._committed = 0
        if self._limit is None:
            return
        home, download = project.home, project.download.name
        # Promises before sizes: a shard that publishes in between is counted twice rather than not at all.
        for shard_id in {*home.scopes(), *queued} & project.manifest.entries.keys() - {without}:
            if shard_id in queued or not all(os.path.exists(home.receipt_path(shard_id, s)) for s in project.steps):
                status = Status(Shard(project, shard_id))
                restoring = download in status.attempts and status.state == "running"
                restored = download not in status.shard.todo and status.state != "failed"
                if shard_id in queued or restoring or restored:
                    self._committed += bytes_to_add(status.shard)
        self._committed += sum(tree_size(home.root / folder) for folder in _COUNTED)
        if beside and not any(beside.absolute().is_relative_to(home.root / folder) for folder in _COUNTED):
            self._committed += tree_size(beside)

    @property
    def room(self) -> int | None:
        return None if self._limit is None else max(0, self._limit - self._committed)

    def claim(self, shard: Shard) -> None:
        needed = bytes_to_add(shard) if self._limit else 0
        self.require(shard.id, needed)
        self._committed += needed

    def require(self, what: str, needed: int) -> None:
        if self._limit and needed and self._committed + needed > self._limit:
            raise OverBudgetError(
                f"{what} waits for disk: it needs {format_bytes(needed)}, and "
                f"{format_bytes(self._committed)} of the {format_bytes(self._limit)} disk budget is taken. "
                "Raise DISK_BUDGET, `evict` some shards, or set KEEP=training."
            )

    def meter(self, what: str) -> Meter:
        """For work whose size is only estimated."""
        written = 0

        def count(size: int) -> None:
            nonlocal written
            written += size
            self.require(what, written)

        return count


def shortfalls(project: Project, needed: int, folder: Path) -> list[str]:
    """A sentence for the disk and one for the budget, if adding so much to the folder would not fit."""
    rooms = {
        "is free on the disk": free_space(folder),
        "is left of DISK_BUDGET": Budget(project, beside=folder if folder != project.home.root else None).room,
    }
    return [
        f"It does not fit: it needs about {format_bytes(needed)}, and {format_bytes(room)} {what}."
        for what, room in rooms.items()
        if room is not None and needed > room
    ]
