"""The job that sets and unsets wanted shards from the UI."""

import dagster as dg
from pydantic import Field

from pointworld_assets.engine.selection import Selection, save_wanted
from pointworld_assets.fetching.shard_list import Rank, describe_plan, plan_notes, plan_rows
from pointworld_assets.orchestration.mount import Mount
from pointworld_assets.orchestration.resources import plain_failures
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import for_terminal


class WantedConfig(dg.Config):
    shards: str = Field("", description="Such as shard-000007, 7 or 0-9, joined by commas.")
    labs: list[str] = Field([], description="Shards that hold these labs' episodes.")
    episodes: list[str] = Field([], description="The shards that hold these episodes.")
    all: bool = Field(False, description="Every shard.")
    find: str | None = Field(None, description="A condition over inventory, such as instructions ILIKE '%drawer%'.")
    rank: str = Field("id", description=f"The order for `top`: {' or '.join(Rank)}.")
    top: int | None = Field(None, ge=1, description="Keep only the first so many shards.")
    forget: bool = Field(False, description="Mark them no longer wanted. No data is deleted.")


def wanting_job(mount: Mount) -> dg.JobDefinition:
    @dg.op(name=mount.name("choose"), required_resource_keys={mount.name("project")})
    def choose(context: dg.OpExecutionContext, config: WantedConfig) -> None:
        project = mount.project(context)
        with plain_failures(context):
            selection = Selection([config.shards], config.labs, config.episodes, config.all, config.find)
            if not (selection or config.top):
                raise UsageError("Say which shards in the launchpad: shards, labs, episodes, find, top or all.")
            rows = plan_rows(project, selection, config.rank, config.top)
            wanted = save_wanted(project, (row["shard_id"] for row in rows), wanted=not config.forget)
        context.log.info(f"{describe_plan(rows)} {len(wanted)} shards are now wanted.")
        for note in plan_notes(project, rows):
            context.log.info(for_terminal(note))

    @dg.job(
        name=mount.name("want_shards"),
        description="Mark shards wanted, so that the daemon restores them, or no longer wanted. As `plan --save`.",
        tags=mount.tags,
        executor_def=dg.in_process_executor,
    )
    def want_shards() -> None:
        choose()

    return want_shards
