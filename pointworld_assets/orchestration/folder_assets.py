"""Subsets and mixtures: their assets, and the sensors that build what files in the home define."""

import json
import math
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import dagster as dg

from pointworld_assets.clips.folder import MIXTURES, SUBSETS, Folder
from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.defined import (
    COMPLETE,
    Definition,
    FolderState,
    read_folder,
    show_mixture,
    show_subset,
    subset_finding,
    survey_definitions,
)
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.step import Finding
from pointworld_assets.orchestration.automation import Tick, skip
from pointworld_assets.orchestration.instance import PARTITION_TAG, unfinished_runs
from pointworld_assets.orchestration.metadata import Metadata, as_metadata, check_result, overall_result
from pointworld_assets.orchestration.mount import SHARDS, Mount, plain_failures
from pointworld_assets.overview import named_folders
from pointworld_assets.transfer.sources import has_settled
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.text import for_terminal, some_of

_RETRY_SECONDS = 3600
_UNFIT_FOR_KEYS = re.compile(r"[,%|\[\]\x00-\x1f\udc80-\udcff]|\.(?=\.\.)")
_READS = {SUBSETS: ["catalog", "shard", "alignment", "clips"], MIXTURES: ["catalog", "clips", SUBSETS]}
_DESCRIPTIONS = {
    SUBSETS: "The clips that a list or a `.sql` file in subsets/ names, as a training folder beside it.",
    MIXTURES: "The weighted mixture that a YAML file in mixtures/ describes, as a training folder beside it.",
}


def partition_of(name: str) -> str:
    """A folder's name or path, with what Dagster's keys cannot hold spelled as in a URL."""
    return _UNFIT_FOR_KEYS.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def folder_metadata(kind: str, store: Store, written: FolderState) -> Metadata:
    shown = show_subset(written.report) if kind == SUBSETS else show_mixture(written.report)
    return {"folder": dg.MetadataValue.path(store.address), **as_metadata(shown)}


def folder_findings(kind: str, written: FolderState) -> list[Finding]:
    return [subset_finding(written.report)] if kind == SUBSETS and written.report else []


def folder_asset(mount: Mount, kind: str) -> dg.AssetsDefinition:
    key, partitions = mount.key(kind), mount.partitions(kind)
    spec = dg.AssetSpec(
        key,
        deps=[
            dg.AssetDep(mount.key(name), partition_mapping=dg.AllPartitionMapping())
            for name in (*_READS[kind], EXPORT, *mount.user_assets)
        ],
        description=_DESCRIPTIONS[kind],
        group_name=mount.name("training"),
        kinds={"webdataset"},
        partitions_def=partitions,
        skippable=True,
    )
    check = dg.AssetCheckSpec(COMPLETE.name, asset=key, description=COMPLETE.description, partitions_def=partitions)

    @dg.multi_asset(
        name=mount.name(kind),
        specs=[spec],
        check_specs=[check] if kind == SUBSETS else [],
        can_subset=True,
        required_resource_keys={mount.name("project")},
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Any]:
        project = mount.project(context)
        with plain_failures(context):
            if not context.selected_asset_keys:
                yield _check_stored(project, context.partition_key if context.has_partition_key else None)
                return
            definition = _definition(project, kind, context.partition_key)
            definition.build()
            written = read_folder(definition.store)
            findings = folder_findings(kind, written) if context.selected_asset_check_keys else []
            checks = [check_result(finding, context.partition_key) for finding in findings]
            if written.problem:
                yield from checks
                raise PointWorldError(f"{kind}/{definition.name} failed: {written.problem}")
        shown = folder_metadata(kind, definition.store, written)
        yield dg.MaterializeResult(
            asset_key=key, data_version=dg.DataVersion(written.version), metadata=shown, check_results=checks
        )

    return build


def folders_by_partition(project: Project, kind: str) -> dict[str, tuple[Folder, Definition | None]]:
    return {partition_of(name): folder for name, folder in named_folders(project, kind).items()}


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
            if wait := "is being built" if key in under_way else _why_wait(definition, last, busy, retry_in):
                notes.append(f"{definition.path.name} {wait}.")
            else:
                launched[key] = _Launch(definition.digest, definition.launch_key, time.time(), again)
                keys.append(key)
        if not keys:
            return skip(" ".join(notes) or f"Nothing in {kind}/ is new or changed.")
        for note in notes:
            context.log.info(for_terminal(note))
        mount.add_partitions(context.instance, kind, keys)
        # Ahead of queued shards: it is small, and somebody is waiting for it.
        tags = {"dagster/priority": "1"}
        requests = [dg.RunRequest(digest_value([key, time.time()]), tags=tags, partition_key=key) for key in keys]
        return dg.SensorResult(requests, cursor=json.dumps(launched))

    tick.__name__ = f"{kind}_sensor"
    tick.__doc__ = f"Builds each file in the home's {kind}/ folder, and again when it or the catalog changes."
    return tick


class _Launch(NamedTuple):
    digest: str | None
    key: str | None
    time: float
    again: bool = False


def _why_wait(definition: Definition, last: _Launch, busy: list[str], retry_in: float) -> str | None:
    if not has_settled(definition.path):
        return "is still being written"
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


def _definition(project: Project, kind: str, key: str) -> Definition:
    store, definition = folders_by_partition(project, kind).get(key, (None, None))
    if not definition:
        advice = (
            f"A command wrote {store.address}: run that again."
            if store
            else " ".join(survey_definitions(project, kind)[1])
        )
        raise PointWorldError(f"No file in {project.home.root / kind} defines {key!r}. {advice}".strip())
    return definition


def _check_stored(project: Project, key: str | None) -> dg.AssetCheckResult:
    """For one subset, or over all."""
    stores = {name: store for name, (store, _) in folders_by_partition(project, SUBSETS).items() if key in (None, name)}
    found = {name: folder_findings(SUBSETS, read_folder(store)) for name, store in stores.items()}
    if key and found.get(key):
        return check_result(found[key][0], key)
    return overall_result(COMPLETE, {name: findings for name, findings in found.items() if findings}, SUBSETS)
