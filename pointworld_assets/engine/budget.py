"""The disk budget: how much a home holds, and has promised to shards under way."""

import os
from collections.abc import Collection

from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import Status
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
    def __init__(self, project: Project, queued: Collection[str] = (), without: str | None = None) -> None:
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

    def claim(self, shard: Shard) -> None:
        needed = bytes_to_add(shard) if self._limit else 0
        if self._limit is None or not needed:
            return
        if self._committed + needed > self._limit:
            raise OverBudgetError(
                f"{shard.id} waits for disk: it needs {format_bytes(needed)}, and "
                f"{format_bytes(self._committed)} of the {format_bytes(self._limit)} disk budget is taken. "
                "Raise DISK_BUDGET, or set KEEP=training."
            )
        self._committed += needed
