"""The assets of subsets and mixtures, whose launchpads take a recipe."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import dagster as dg

from pointworld_assets.clips.folder import MIXTURES, SUBSETS
from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.datasets.subset import Subset
from pointworld_assets.datasets.written import (
    COMPLETE,
    FolderState,
    read_folder,
    show_mixture,
    show_subset,
    subset_finding,
)
from pointworld_assets.defined import Definition, survey_definitions
from pointworld_assets.drafts import Draft
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.selection import name_ranges
from pointworld_assets.engine.step import Asset, Finding
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.folder_states import command_to_choose_again, named_folders
from pointworld_assets.mixtures.drawing import Mixture
from pointworld_assets.orchestration.metadata import Metadata, as_metadata, check_result, overall_result
from pointworld_assets.orchestration.mount import Mount, plain_failures
from pointworld_assets.tables.schemas import FOLDER_CLIPS
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.home import Store
from pointworld_assets.workspace.text import counted, for_terminal

_UNFIT_FOR_KEYS = re.compile(r"[,%|\[\]\x00-\x1f\udc80-\udcff]|\.(?=\.\.)")
_READS = {SUBSETS: ["catalog", "shard", "alignment", "clips"], MIXTURES: ["catalog", "clips", SUBSETS]}
_DESCRIPTIONS = {
    SUBSETS: "Chosen clips as a training folder. To make one, open the launchpad, add a partition and give a `recipe`.",
    MIXTURES: "A weighted mixture as a training folder. To make one, open the launchpad, as for a subset.",
}
_CODE: dict[str, Callable[..., object]] = {SUBSETS: Subset.choose, MIXTURES: Mixture.samples}
_EXAMPLES = {
    SUBSETS: "{find: lab = 'IRIS', where: grasps > 0, limit: 2000, test: 'scene_id:0.1'}",
    MIXTURES: "{sources: [{where: success, weight: 3}, {where: NOT success}]}",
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
    declared = Asset(_DESCRIPTIONS[kind], "training", "webdataset", FOLDER_CLIPS)
    options = mount.spec_options(kind, declared, (), _CODE[kind])
    options["deps"] = [
        dg.AssetDep(mount.key(name), partition_mapping=dg.AllPartitionMapping())
        for name in (*_READS[kind], EXPORT, *mount.user_assets)
    ]
    spec = dg.AssetSpec(key, **options, partitions_def=partitions, skippable=True)
    recipe_help = f"As in a file, such as {_EXAMPLES[kind]}. It is saved as {kind}/PARTITION.yaml."
    config = {
        "recipe": dg.Field(dg.Any, "", description=f"{recipe_help} If empty, the file that is there is built."),
        "dry_run": dg.Field(bool, False, description="Only log what it would download and keep."),
    }
    check = dg.AssetCheckSpec(COMPLETE.name, asset=key, description=COMPLETE.description, partitions_def=partitions)

    @dg.multi_asset(
        name=mount.name(kind),
        specs=[spec],
        check_specs=[check] if kind == SUBSETS else [],
        can_subset=True,
        config_schema=config,
        required_resource_keys={mount.name("project")},
    )
    def build(context: dg.AssetExecutionContext) -> Iterator[Any]:
        project = mount.project(context)
        with plain_failures(context):
            if not context.selected_asset_keys:
                yield _check_stored(project, context.partition_key if context.has_partition_key else None)
                return
            if not (definition := _definition_to_build(context, project, kind)):
                return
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


def _definition_to_build(context: dg.AssetExecutionContext, project: Project, kind: str) -> Definition | None:
    """None after a dry run."""
    if not context.has_partition_key:
        raise UsageError(f"Choose a partition of {kind}, or add one. It is the name of the folder.")
    config, key = context.op_execution_context.op_config, context.partition_key
    if not isinstance(config["recipe"], dict | str | None):
        raise UsageError(f"recipe must have keys and values, such as {_EXAMPLES[kind]}.")
    if config["recipe"]:
        name = unquote(key)
        if partition_of(name) != key:
            raise UsageError(
                f"Name the partition {partition_of(key)}, or choose a name without % | [ ] and dots in a row."
            )
        draft = Draft(project, kind, name, config["recipe"])
        # Dagster has read the launchpad as YAML 1.1, where 010 is 8.
        context.log.info(f"The recipe: {for_terminal('; '.join(draft.text.splitlines()))}")
        _log_plan(context, draft.plan())
        definition = None if config["dry_run"] else draft.save()
    else:
        definition = _definition(project, kind, key)
        if config["dry_run"]:
            _log_plan(context, definition.writer().plan(definition.store.root))
    if config["dry_run"]:
        context.log.info("This was a dry run, so nothing was saved or written.")
        return None
    return definition


def _log_plan(context: dg.AssetExecutionContext, plan: Plan) -> None:
    episodes = sum(price.episodes for price in plan.prices)
    lines = [plan.summary, f"It draws on {counted(episodes, 'episode')}."]
    if shard_ids := plan.downloads & plan.project.entries.keys():
        lines.append(f"It would fetch {name_ranges(shard_ids)}.")
    for line in (*lines, *plan.notes, *plan.shortfalls):
        context.log.info(for_terminal(line))


def _definition(project: Project, kind: str, key: str) -> Definition:
    folder = next((one for one in named_folders(project, kind) if partition_of(one.name) == key), None)
    if folder and folder.definition:
        return folder.definition
    advice = " ".join(["Give a `recipe` in the launchpad.", *survey_definitions(project, kind)[1]])
    if folder:
        advice = f"A command wrote it. To choose its clips again, run {command_to_choose_again(folder.store)}."
    raise PointWorldError(f"No file in {project.home.root / kind} defines {key!r}. {advice}")


def _check_stored(project: Project, key: str | None) -> dg.AssetCheckResult:
    """For one subset, or over all."""
    stores = {partition_of(folder.name): folder.store for folder in named_folders(project, SUBSETS)}
    found = {
        name: folder_findings(SUBSETS, read_folder(store)) for name, store in stores.items() if key in (None, name)
    }
    if key and found.get(key):
        return check_result(found[key][0], key)
    return overall_result(COMPLETE, {name: findings for name, findings in found.items() if findings}, SUBSETS)
