"""The disk budget: how much a home holds, and has promised to shards under way."""

import os
from collections.abc import Collection

from pointworld_assets.pipeline.graph import EXPORT
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.home import DATA_FOLDERS
from pointworld_assets.workspace.text import format_bytes

_COUNTED = (*DATA_FOLDERS, "subsets", "mixtures")


class OverBudgetError(PointWorldError):
    """The work has to wait for room. That is no failure."""


def bytes_to_add(state: ShardState, restoring: bool = False) -> int:
    """The most that finishing the shard adds. Its tars are about as large as its flows files."""
    raw, settings = state.entry.raw_member_bytes, state.project.settings
    restores = not settings.restored and (restoring or "shard" in state.todo)
    exports = EXPORT in state.todo and EXPORT not in state.receipts
    return raw * restores + raw * exports


class Budget:
    def __init__(self, project: Project, queued: Collection[str] = (), without: str | None = None) -> None:
        self._limit = project.settings.disk_budget
        self._committed = 0
        if self._limit is None:
            return
        # Promises before sizes: a shard that publishes in between is counted twice rather than not at all.
        for shard_id in {*project.home.scopes(), *queued} & project.manifest.entries.keys() - {without}:
            if shard_id in queued or not os.path.exists(project.home.receipt_path(shard_id, EXPORT)):
                state = ShardState(project, shard_id)
                restoring = "shard" in state.attempts and state.state == "running"
                if shard_id in queued or restoring or ("shard" not in state.todo and state.state != "failed"):
                    self._committed += bytes_to_add(state)
        self._committed += sum(_tree_size(f"{project.home.root}/{folder}") for folder in _COUNTED)

    def claim(self, state: ShardState, restoring: bool = False) -> None:
        needed = bytes_to_add(state, restoring)
        if self._limit is None or not needed:
            return
        if self._committed + needed > self._limit:
            raise OverBudgetError(
                f"{state.shard_id} waits for disk: it needs {format_bytes(needed)}, and "
                f"{format_bytes(self._committed)} of the {format_bytes(self._limit)} disk budget is taken. "
                "Raise DISK_BUDGET, or set KEEP=training."
            )
        self._committed += needed


def _tree_size(folder: str) -> int:
    total = 0
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                try:
                    total += _tree_size(entry.path) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
                except FileNotFoundError:
                    continue
    except FileNotFoundError:
        pass
    return total
