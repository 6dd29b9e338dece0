"""The command tree."""

import typer

from pointworld_assets.cli import inspecting, planning, running, serving
from pointworld_assets.cli.wrapping import command, with_settings

app = typer.Typer(
    help="PointWorld-DROID as verified, searchable, versioned, training-ready data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(with_settings(lambda: None, hidden=False))

for function in (serving.demo, serving.ui, planning.plan, running.run, inspecting.status, inspecting.query):
    app.command()(command(function))
