"""Errors whose text is meant for the user: the file, the cause and the way out."""

import errno
import re
from collections.abc import Iterable

from pydantic import ValidationError


class PointWorldError(Exception):
    """Something failed, was blocked or was not found."""

    exit_status = 1

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class UsageError(PointWorldError):
    """A wrong call or setting."""

    exit_status = 2


class BlockedError(PointWorldError):
    """The gate withholds the data."""


class DamagedError(PointWorldError):
    """Bytes differ from what was recorded for them."""


class UnreachableError(PointWorldError):
    """A server kept failing, which says nothing about its files."""


class OfflineError(UnreachableError):
    """No connection to the host could be made."""


class RecordingError(PointWorldError):
    """A recording could not be fetched, and nothing suggests that other shards' recordings cannot."""


class TooLargeError(PointWorldError):
    """A file at a source is past its limit."""


class RepeatingError(PointWorldError):
    """The next shard would fail in the same way, so it is not worth its download."""


class MeasurementError(PointWorldError):
    """A user's measurement failed on a clip."""


class EditedError(MeasurementError):
    """A measurement's file has changed and its version has not, so its column could mix two definitions."""


class AllowanceError(RepeatingError):
    """The account may download no more for now. That is no fault of the shard."""


class ShardsFailedError(PointWorldError):
    """The command could go on without these shards."""

    def __init__(self, message: str, shard_ids: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.shard_ids = sorted(shard_ids)


class NotFoundError(PointWorldError):
    """A source has no such file."""


class ReadOnlyHomeError(PointWorldError):
    """The work would have to change a home that this user may only read."""


class NewerFormatError(PointWorldError):
    """A stored file comes from a later release of this package."""


def without_secrets(text: str) -> str:
    """Less the password and the signature of any address in it."""
    unsigned = re.sub(r"""(https?://[^\s?]+)\?[^\s'"]*[^\s'".,)]""", r"\1?...", text)
    return re.sub(r"://[^\s/]+@", "://", unsigned)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def explain(error: BaseException) -> str:
    """One line that says what went wrong."""
    if isinstance(error, PointWorldError):
        return str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        cause = "unknown key" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        place = ".".join(str(part) for part in first["loc"])
        return f"{place}: {cause}" if place else cause
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        if is_disk_full(error):
            return f"{place}the disk is full. Free some space and run again."
        return f"{place}{error.strerror}"
    return f"{type(error).__name__}: {error}"
