"""The job that marks shards as wanted."""

import dagster as dg

from pointworld_assets.engine.selection import Selection, change_wanted, name_ranges, wanted_by_default
from pointworld_assets.fetching.prices import Rank, describe_plan, plan_notes, plan_rows
from pointworld_assets.orchestration.mount import Mount, plain_failures
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import for_terminal

_OCTAL_TEN = 0o10
# YAML reads `0` as a number and `[0, 1]` as a list, which dg.Config cannot take in one field.
_CONFIG = {
    "shards": dg.Field(dg.Any, "", description='Such as "12", 0-9, shard-000012, or a list of them.'),
    "labs": dg.Field(dg.Any, "", description="The shards that hold this lab's episodes, or these labs'."),
    "episodes": dg.Field(dg.Any, "", description="The shards that hold this episode, or these."),
    "all": dg.Field(bool, False, description="Every shard."),
    "find": dg.Field(dg.Noneable(str), None, description="A condition over inventory, such as lab = 'TRI'."),
    "rank": dg.Field(str, "id", description=f"The order for `top`: {' or '.join(Rank)}."),
    "top": dg.Field(dg.Noneable(int), None, description="Keep only the first so many shards."),
    "forget": dg.Field(bool, False, description="Mark them no longer wanted. No data is deleted."),
    "dry_run": dg.Field(bool, False, description="Only log what they would cost."),
}


def want_shards_job(mount: Mount) -> dg.JobDefinition:
    @dg.op(name=mount.name("choose"), config_schema=_CONFIG, required_resource_keys={mount.name("project")})
    def choose(context: dg.OpExecutionContext) -> None:
        project, config = mount.project(context), context.op_config
        with plain_failures(context):
            _refuse_doubtful_numbers(config["shards"])
            shards, labs, episodes = (_texts(config[name]) for name in ("shards", "labs", "episodes"))
            selection = Selection(shards, labs, episodes, config["all"], config["find"])
            if config["top"] is not None and config["top"] < 1:
                raise UsageError("top must be 1 or more.")
            if not (selection or config["top"]):
                raise UsageError("Say which shards in the launchpad: shards, labs, episodes, find, top or all.")
            rows = plan_rows(project, selection, config["rank"], config["top"])
            shard_ids, wanted = [row["shard_id"] for row in rows], not config["forget"]
            if config["dry_run"]:
                outcome = "This was a dry run, so nothing has changed."
                if wanted and (dropped := wanted_by_default(project) - set(shard_ids)):
                    outcome += f" The other {len(dropped)} are wanted while no list is saved, and would not be then."
            else:
                outcome = change_wanted(project, shard_ids, wanted)
        for line in (f"Chosen: {name_ranges(shard_ids)}. {describe_plan(rows)} {outcome}", *plan_notes(project, rows)):
            context.log.info(for_terminal(line))

    @dg.job(
        name=mount.name("want_shards"),
        description="Mark shards wanted, so that the daemon restores them, or no longer wanted. As `plan --save`.",
        tags=mount.tags,
        executor_def=dg.in_process_executor,
    )
    def want_shards() -> None:
        choose()

    return want_shards


def _refuse_doubtful_numbers(given: object) -> None:
    """The launchpad reads 000010 as octal, and hands on the 8. Only 0 to 7 are the same either way."""
    for one in given if isinstance(given, list) else [given]:
        if isinstance(one, int) and one >= _OCTAL_TEN:
            raise UsageError(
                f"shards has the number {one}, which is also how YAML reads {one:06o}. "
                f'Put the one that you mean in quotation marks: "{one}" or "{one:06o}".'
            )


def _texts(given: object) -> list[str]:
    return [str(one) for one in (given if isinstance(given, list) else [given]) if one not in ("", None)]
