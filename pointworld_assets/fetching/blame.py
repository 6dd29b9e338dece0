"""Tells whose fault a shard's failure is, and so whether a command goes on to the next shard."""

import errno
from typing import NamedTuple

from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.workspace.errors import (
    DamagedError,
    MeasurementError,
    NotFoundError,
    OfflineError,
    RecordingError,
    RepeatingError,
    explain,
)

_MOST_IN_A_ROW = 3


class ShardFailure(NamedTuple):
    message: str
    is_own: bool = False
    """Leaving the shard out is a way past it."""
    stops_downloads: str | None = None
    """Why other shards would be downloaded only to fail too."""


class Blame:
    def __init__(self) -> None:
        self._in_a_row = 0

    def note_success(self) -> None:
        self._in_a_row = 0

    def assign(self, error: Exception, was_downloaded: bool) -> ShardFailure:
        message = explain(error)
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        is_about_its_data = isinstance(error, DamagedError | MeasurementError | RecordingError)
        if is_full or isinstance(error, RepeatingError | OfflineError) or (was_downloaded and not is_about_its_data):
            return ShardFailure(message, stops_downloads=message)
        if isinstance(error, OverBudgetError | MeasurementError):
            return ShardFailure(message)
        if isinstance(error, NotFoundError):  # It cost nothing, and people copy only some shards.
            return ShardFailure(message, is_own=True)
        self._in_a_row += 1
        if self._in_a_row < _MOST_IN_A_ROW:
            return ShardFailure(message, is_own=True)
        return ShardFailure(
            message, True, f"{_MOST_IN_A_ROW} shards in a row failed, so the source may be at fault. {message}"
        )
