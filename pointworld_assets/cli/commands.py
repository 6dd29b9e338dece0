"""The command tree."""

import typer

from pointworld_assets.cli import (
    auditing,
    curating,
    evicting,
    inspecting,
    planning,
    running,
    serving,
    snapshotting,
    tabling,
    viewing,
)
from pointworld_assets.cli.wrapping import command

app = typer.Typer(
    help="PointWorld-DROID as verified, searchable, versioned, training-ready data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(command(lambda: None, list_settings=True))

for function in (
    serving.demo,
    serving.ui,
    serving.worker,
    planning.plan,
    running.run,
    evicting.evict,
    inspecting.status,
    inspecting.query,
    auditing.lineage,
    viewing.view,
    viewing.preview,
    auditing.verify,
    curating.subset,
    curating.mix,
):
    app.command()(command(function))

snapshot = typer.Typer(help="Named, immutable versions of the dataset.", no_args_is_help=True)
app.add_typer(snapshot, name="snapshot")
snapshot.command("list")(command(snapshotting.list_snapshots))
snapshot.command("show")(command(snapshotting.show_snapshot))
for action in (snapshotting.create, snapshotting.diff, snapshotting.checkout, snapshotting.delete):
    snapshot.command()(command(action))

table = typer.Typer(help="Your own tables, keyed by clip_id or episode_uuid.", no_args_is_help=True)
app.add_typer(table, name="table")
table.command()(command(tabling.add))
table.command("list")(command(tabling.list_tables))
table.command()(command(tabling.drop))
