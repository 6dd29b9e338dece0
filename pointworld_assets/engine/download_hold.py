"""Remembers a failure that every further download would meet, so that no more are started."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pointworld_assets.droid.pinned import RELEASE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.step import Step
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record

_NAME = "allowance.refused"


class Hold(Record):
    message: str
    time: datetime
    measurement: str | None = None
    """The one that fails. Without one, it is the source that refuses."""


def download_hold(project: Project) -> Hold | None:
    hold = Hold.load_if_sound(_path(project.home))
    return hold if hold and (not hold.measurement or hold.measurement in project.steps.assets) else None


def hold_downloads(home: Home, error: Exception, measurement: str | None = None) -> None:
    with home.lock(_NAME):
        Hold(message=str(error), time=datetime.now(UTC), measurement=measurement).save(_path(home))


def lift_hold(home: Home, measurement: str | None = None) -> None:
    """After a download, or this measurement, has succeeded."""
    if (hold := Hold.load_if_sound(_path(home))) and hold.measurement == measurement:
        _path(home).unlink(missing_ok=True)


def is_untried(home: Home, step: Step[Any]) -> bool:
    """Whether it is a measurement in use whose present version has not succeeded on any shard yet."""
    if not (step.is_measurement and step.asset):
        return False
    receipts = (home.receipt(path.stem, step.name) for path in home.table_files(step.name))
    return not any(receipt and receipt.inputs["code version"] == step.code_version for receipt in receipts)


def _path(home: Home) -> Path:
    return Path(home.receipt_path(RELEASE, _NAME))
