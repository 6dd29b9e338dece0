"""Lists and drops the user's own tables."""

from contextlib import suppress
from typing import Any

from pointworld_assets.clips.stored import forget_learned
from pointworld_assets.engine.attempts import forget_attempt
from pointworld_assets.engine.materialize import withdraw
from pointworld_assets.engine.project import Project
from pointworld_assets.tables.own import RECORD, TABLES_SCOPE, record_path, stored_versions
from pointworld_assets.tables.sql import query
from pointworld_assets.workspace.errors import PointWorldError, UsageError


def list_tables(project: Project) -> list[dict[str, Any]]:
    return [
        own.model_dump(include={"name", "kind", "key", "columns", "version", "origin"})
        | {"rows": query(project.tables, f'SELECT count(*) FROM "{own.name}"')[1][0][0]}
        for own in project.tables.own.values()
    ]


def drop_table(project: Project, name: str) -> None:
    """Subsets and snapshots that were made with it stay as they are."""
    home, step = project.home, project.steps.get(name)
    if name not in {path.parent.name for path in home.root.glob(f"tables/*/{RECORD}")}:
        raise PointWorldError(f"You have no table named {name!r}. `pointworld-assets table list` lists them.")
    if step and step.asset:
        origin = project.tables.own[name].origin
        raise UsageError(
            f"{name} is a measurement, which the next run would make again. Take {origin} out of MEASUREMENTS first, "
            "or add --measurements none."
        )
    for scope in home.scopes() if step else ():
        if step and scope.startswith("shard-"):
            withdraw(home, scope, [step])
            forget_attempt(home, scope, name)
            forget_learned(home, scope, name)
    with home.lock(TABLES_SCOPE):
        record_path(home, name).unlink()
        for path in stored_versions(home, name):
            path.unlink()
        with suppress(OSError):
            record_path(home, name).parent.rmdir()
