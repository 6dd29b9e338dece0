"""Remembers failures: a step's, so that the schedule can back off, and one that every further download would meet."""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pointworld_assets.clips.stored import GATE, RESTORE
from pointworld_assets.droid.manifest import RELEASE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Step
from pointworld_assets.workspace.files import digest_value, stamp
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.records import Record

_NAME = "allowance.refused"


class Attempt(Record):
    """Written before a step's work and removed after it, so that a kill counts as a failure too."""

    goal: str
    count: int
    time: datetime
    error: str | None = None


def attempts_at(shard: Shard) -> dict[str, Attempt]:
    begun = (step for step in shard.project.steps if _name(step) in shard.records)
    found = ((step, Attempt.load_if_sound(shard.home.receipt_path(shard.id, _name(step)))) for step in begun)
    return {step: attempt for step, attempt in found if attempt}


def goal(shard: Shard, step: str) -> str:
    """Failures count against this, so the count starts over when a cause may have been mended."""
    settings, declared = shard.settings, shard.project.steps[step]
    places: list[object] = [stamp(shard.home.root / declared.own.origin)] if declared.is_measurement else []
    if step == RESTORE:
        parts = (stamp(f"{settings.source}/{file.path}") for file in shard.entry.files)
        places = [settings.source, str(settings.restored), *parts]
    elif step == GATE:
        trajectories, judged = shard.project.trajectories, shard.verdict.facts
        names = judged.trajectories if judged and not trajectories.remote else ()
        places = [settings.trajectories, *(stamp(trajectories.local_path(name)) for name in names)]
        places += ["absent"] if trajectories.identity == "folder" and not os.path.isdir(trajectories.address) else []
    return digest_value([shard.inputs(step), places])


def failed_attempt(shard: Shard, step: str) -> Attempt | None:
    attempt = attempts_at(shard).get(step)
    return attempt if attempt and not shard.waiting_for(step) and attempt.goal == goal(shard, step) else None


def begin_attempt(shard: Shard, step: str) -> Attempt:
    failed = failed_attempt(shard, step)
    attempt = Attempt(goal=goal(shard, step), count=failed.count + 1 if failed else 1, time=datetime.now(UTC))
    shard.home.save_record(shard.id, _name(step), attempt)
    return attempt


def fail_attempt(shard: Shard, step: str, attempt: Attempt, error: str) -> None:
    with suppress(OSError):  # The disk may be full; the first error is the one to tell.
        failure = attempt.model_copy(update={"error": error, "time": datetime.now(UTC)})
        shard.home.save_record(shard.id, _name(step), failure)


def take_back_attempt(shard: Shard, step: str, attempt: Attempt) -> None:
    if attempt.count > 1:
        fail_attempt(shard, step, attempt.model_copy(update={"count": attempt.count - 1}), "an earlier attempt failed")
    else:
        forget_attempt(shard.home, shard.id, step)


def forget_attempt(home: Home, shard_id: str, step: str) -> None:
    Path(home.receipt_path(shard_id, _name(step))).unlink(missing_ok=True)


def forget_passed_failures(shard: Shard) -> None:
    """Of steps that are current again by themselves. If one goes stale later, that is a new matter."""
    for step, attempt in attempts_at(shard).items():
        if attempt.error and step in shard.receipts and step not in shard.todo:
            with shard.home.lock_if_free(shard.id) as free:
                if free and attempts_at(shard).get(step) == attempt:
                    forget_attempt(shard.home, shard.id, step)


def was_attempted(shard: Shard, step: str) -> bool:
    return _name(step) in shard.records


def _name(step: str) -> str:
    return f"{step}.attempt"


class DownloadHold(Record):
    message: str
    time: datetime
    measurement: str | None = None
    """The one that fails. Without one, it is the source that refuses."""


def download_hold(project: Project) -> DownloadHold | None:
    hold = DownloadHold.load_if_sound(_path(project.home))
    return hold if hold and (not hold.measurement or hold.measurement in project.steps.assets) else None


def hold_downloads(home: Home, error: Exception, measurement: str | None = None) -> None:
    with home.lock(_NAME):
        DownloadHold(message=str(error), time=datetime.now(UTC), measurement=measurement).save(_path(home))


def lift_hold(home: Home, measurement: str | None = None) -> None:
    """After a download, or this measurement, has succeeded."""
    if (hold := DownloadHold.load_if_sound(_path(home))) and hold.measurement == measurement:
        _path(home).unlink(missing_ok=True)


def is_untried_measurement(home: Home, step: Step[Any]) -> bool:
    """Whether it is a measurement in use whose present version has not succeeded on any shard yet."""
    if not (step.is_measurement and step.asset):
        return False
    receipts = (home.receipt(path.stem, step.name) for path in home.table_files(step.name))
    return not any(receipt and receipt.inputs["code version"] == step.code_version for receipt in receipts)


def _path(home: Home) -> Path:
    return Path(home.receipt_path(RELEASE, _NAME))
