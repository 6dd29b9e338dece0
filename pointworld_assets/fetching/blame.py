"""Tells whose fault a shard's failure is, and so whether a command goes on to the next shard."""

from typing import NamedTuple

from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.workspace.errors import (
    BlockedError,
    DamagedError,
    MeasurementError,
    NotFoundError,
    OfflineError,
    ReadOnlyHomeError,
    RecordingError,
    RepeatingError,
    explain,
    is_disk_full,
)

_MOST_IN_A_ROW = 3


class ShardFailure(NamedTuple):
    message: str
    is_own: bool = False
    """Leaving the shard out is a way past it."""
    would_repeat: bool = False
    """Other shards would be downloaded only to fail in the same way."""
    is_absent: bool = False
    """The package cannot be had. That costs nothing to find out, and people copy only some shards."""


def blame(error: Exception, was_downloaded: bool) -> ShardFailure:
    message = explain(error)
    hits_every_shard = is_disk_full(error) or isinstance(error, RepeatingError | OfflineError)
    is_about_its_data = isinstance(error, DamagedError | MeasurementError | RecordingError | BlockedError)
    if hits_every_shard or (was_downloaded and not is_about_its_data):
        return ShardFailure(message, would_repeat=True)
    if isinstance(error, OverBudgetError | MeasurementError | BlockedError):
        return ShardFailure(message)
    return ShardFailure(message, is_own=True, is_absent=isinstance(error, NotFoundError | ReadOnlyHomeError))


class Streak:
    """Follows a command's shards as they end, whichever worker had them."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def note_success(self) -> None:
        self._in_a_row = 0

    def why_stop(self, failure: ShardFailure | None) -> str | None:
        """Takes each shard's failure, or None for its success. Says why no more downloads should start."""
        if not failure:
            self.note_success()
            return None
        if failure.would_repeat:
            return failure.message
        if failure.is_own and not failure.is_absent:
            self._in_a_row += 1
        if self._in_a_row < _MOST_IN_A_ROW:
            return None
        return f"{_MOST_IN_A_ROW} shards in a row failed, so the source may be at fault. {failure.message}"
