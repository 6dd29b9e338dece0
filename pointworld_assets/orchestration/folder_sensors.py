"""The sensors that build the subsets and mixtures which files in the home define."""

import json
import math
import time
from typing import NamedTuple

import dagster as dg

from pointworld_assets.datasets.versions import Versions
from pointworld_assets.defined import Definition, survey_definitions
from pointworld_assets.engine.project import Project
from pointworld_assets.orchestration.automation import Tick, skip
from pointworld_assets.orchestration.folder_assets import partition_of
from pointworld_assets.orchestration.instance import PARTITION_TAG, unfinished_runs
from pointworld_assets.orchestration.mount import SHARDS, Mount
from pointworld_assets.transfer.sources import has_settled
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import for_terminal, some_of

_RETRY_SECONDS = 3600


def folder_tick(mount: Mount, kind: str) -> Tick:
    def tick(context: dg.SensorEvaluationContext, project: Project) -> dg.SensorResult:
        runs = unfinished_runs(context.instance, project.home)
        under_way = {run.tags.get(PARTITION_TAG) for run in runs if run.job_name == mount.name(f"build_{kind}")}
        busy = sorted({run.tags.get(PARTITION_TAG, "") for run in runs if run.job_name == mount.name(SHARDS)})
        definitions, notes = survey_definitions(project, kind)
        before, launched, keys = json.loads(context.cursor or "{}"), {}, []
        for definition in definitions:
            key = partition_of(definition.name)
            last = launched[key] = _Launch(*before.get(key, (None, None, 0)))
            if definition.is_built:
                continue
            again, at_once = definition.launch_key == last.key, definition.was_cut_short and not last.again
            retry_in = 0 if at_once else last.time + _RETRY_SECONDS - time.time()
            if key in under_way or definition.is_being_built:
                notes.append(f"{definition.path.name} is being built.")
            elif wait := _why_wait(definition, last, busy, retry_in):
                notes.append(f"{definition.path.name} {wait}.")
            else:
                launched[key] = _Launch(definition.digest, definition.launch_key, time.time(), again)
                keys.append(key)
        if not keys:
            return skip(" ".join(notes) or f"Nothing in {kind}/ is new or changed.")
        for note in notes:
            context.log.info(for_terminal(note))
        # Ahead of queued shards: it is small, and somebody is waiting for it.
        tags = {"dagster/priority": "1"}
        requests = [dg.RunRequest(digest_value([key, time.time()]), tags=tags, partition_key=key) for key in keys]
        new = mount.new_partitions(context.instance, kind, keys)
        return dg.SensorResult(requests, cursor=json.dumps(launched), dynamic_partitions_requests=new)

    tick.__name__ = f"{kind}_sensor"
    tick.__doc__ = f"Builds each file in the home's {kind}/ folder, and again when it or what it reads changes."
    return tick


class _Launch(NamedTuple):
    digest: str | None
    key: str | None
    time: float
    again: bool = False


def _why_wait(definition: Definition, last: _Launch, busy: list[str], retry_in: float) -> str | None:
    if not has_settled(definition.path):
        return "is still being written"
    if outdated := definition.why_values_outdated(Versions(definition.project)):
        return f"waits for current values. {outdated.rstrip('.')}"
    if definition.launch_key == last.key and retry_in > 0:
        return (
            "is not whole: its build failed or was cancelled, or its folder was deleted. It is tried again in "
            f"{math.ceil(retry_in / 60)} minutes, or when the file changes; or materialize it now"
        )
    if busy and definition.digest == last.digest and definition.whole:  # Not once for each shard that lands.
        return f"is built again once {some_of(busy)} have ended"
    if busy and definition.reads_catalog and (lack := definition.missing_input()):
        return f"waits for {some_of(busy)}: {lack.rstrip('.')}"
    return None
