"""The `table` commands."""

from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import Json
from pointworld_assets.cli.output import print_json, print_table, say
from pointworld_assets.workspace.errors import UsageError

Name = Annotated[str, typer.Argument(metavar="NAME")]


def add(
    name: Name,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", readable=False, help="CSV, Parquet or JSON Lines, with clip_id or episode_uuid."
        ),
    ],
) -> None:
    """Add a table of your own, or replace it. Conditions can then name its columns."""
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.release import pin_unless_pinned
    from pointworld_assets.user_tables.added import add_table

    project = open_project()
    pin_unless_pinned(project, say)
    say(*add_table(project.home, project.tables, name, file, say).describe())


def list_tables(as_json: Json = False) -> None:
    """List your own tables: added ones, measurements and reviews."""
    from pointworld_assets.steps import measurement, open_project
    from pointworld_assets.user_tables.added import describe_columns

    tables = measurement.list_tables(open_project())
    if as_json:
        print_json(tables)
        return
    names = ["name", "kind", "key", "rows", "version", "origin"]
    print_table(
        [*names, "columns"],
        ([*(table[name] for name in names), describe_columns(table["columns"])] for table in tables),
    )


def drop(name: Name) -> None:
    """Delete a table of your own. Subsets and snapshots that used it stay."""
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.measurement import drop_table

    drop_table(open_project(), name.lower())
    say(f"Dropped {name}.")


def confirm(name: Name) -> None:
    """Say that a measurement's stored values stand, although its code was edited. Measuring then goes on."""
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.measurement import confirm_values

    count = confirm_values(open_project(), name.lower())
    say(f"The {count} stored values of {name} stand." if count else f"{name} has no values from before an edit.")


def restore(name: Name) -> None:
    """Go back to the last sound version of damaged reviews."""
    from pointworld_assets.tables.user_table import REVIEWS
    from pointworld_assets.upgrade import open_home
    from pointworld_assets.user_tables.reviews import restore_reviews

    if name.lower() != REVIEWS:
        raise UsageError("Only reviews can be restored. Add any other table again, from its file.")
    say(f"Restored the reviews of {restore_reviews(open_home())} clips.")
