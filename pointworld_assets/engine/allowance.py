"""Remembers that the source refused more downloads, so that no more are launched."""

from datetime import UTC, datetime
from pathlib import Path

from pointworld_assets.droid.pinned import RELEASE
from pointworld_assets.workspace.errors import AllowanceError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record

_NAME = "allowance.refused"


class Refusal(Record):
    message: str
    time: datetime


def allowance_refusal(home: Home) -> Refusal | None:
    return Refusal.load_if_sound(home.receipt_path(RELEASE, _NAME))


def note_refusal(home: Home, error: AllowanceError) -> None:
    with home.lock(_NAME):
        Refusal(message=str(error), time=datetime.now(UTC)).save(Path(home.receipt_path(RELEASE, _NAME)))


def forget_refusal(home: Home) -> None:
    Path(home.receipt_path(RELEASE, _NAME)).unlink(missing_ok=True)
