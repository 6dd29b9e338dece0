"""The command tree, and what every command shares: a flag per setting, and errors as one line."""

import inspect
import os
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pointworld_assets.cli import query, run, snapshot, subset, table, ui
from pointworld_assets.cli.options import SPLIT_VARIABLE, STANDING_SPLIT
from pointworld_assets.cli.output import say, show
from pointworld_assets.cli.repeats import StrictCommand, refuse_repeats
from pointworld_assets.cli.way_past import TYPED
from pointworld_assets.workspace.errors import PointWorldError, explain
from pointworld_assets.workspace.settings import Settings, export_flags

_EPILOG = "Every setting is a flag too, such as --home and --source: `pointworld-assets --help` lists them."
_UNATTENDED = (
    "downloads",
    "backfill_cron",
    "backfill_cap",
    "max_attempts",
    "backoff_seconds",
    "sensor_seconds",
    "history",
    "postgres_url",
    "redis_url",
)
"""The daemon's and the cluster's settings. Only the help of `ui` and `worker` lists them."""

_TASKS = {
    "Try it": ("demo",),
    "Search and look": ("query", "view", "preview", "table"),
    "Make a training set": ("subset", "mix", "datasets"),
    "Keep whole shards": ("plan", "run", "status", "evict", "verify"),
    "Hand on and trace": ("snapshot", "lineage"),
    "Run unattended": ("ui", "worker"),
}


class _ByTask(TyperGroup):
    """Its help leads with the commands, and keeps the settings apart."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[TYPED] = list(args)
        ctx.meta[STANDING_SPLIT] = os.environ.get(SPLIT_VARIABLE)
        refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            task: [(name, self.commands[name].get_short_help_str(200)) for name in names]
            for task, names in _TASKS.items()
        }
        for parameter in self.get_params(ctx):
            title = "Settings, which every command takes" if parameter.name in Settings.model_fields else "Options"
            sections.setdefault(title, []).extend(filter(None, [parameter.get_help_record(ctx)]))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def command(function: Callable[..., None], listed: Collection[str] = ()) -> Callable[..., None]:
    @wraps(function)
    def wrapper(**arguments: Any) -> None:
        try:
            export_flags({name: arguments.pop(name) for name in Settings.model_fields})
            function(**arguments)
        except KeyboardInterrupt:
            say("Interrupted. What was finished is kept; run it again to go on.")
            raise typer.Exit(130) from None
        except (PointWorldError, OSError) as error:
            say(f"Error: {explain(error)}")
            raise typer.Exit(getattr(error, "exit_status", 1)) from None

    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                str | None,
                typer.Option(
                    f"--{name.replace('_', '-')}", metavar="VALUE", help=field.description, hidden=name not in listed
                ),
            ],
        )
        for name, field in Settings.model_fields.items()
    ]
    parameters = [*inspect.signature(function).parameters.values(), *flags]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{_EPILOG}"
    return wrapper


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"pointworld-assets {version('pointworld-assets')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app = typer.Typer(
    cls=_ByTask,
    help="PointWorld-DROID as verified, searchable, versioned, training-ready data.",
    epilog="`pointworld-assets ui --help` lists the settings of the daemon and of a cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(command(_options, listed=Settings.model_fields.keys() - _UNATTENDED))

for function in (
    ui.demo,
    run.plan,
    run.run,
    run.evict,
    query.status,
    query.query,
    query.lineage,
    ui.view,
    ui.preview,
    query.verify,
    subset.subset,
    subset.mix,
    subset.datasets,
):
    app.command(cls=StrictCommand)(command(function))
for function in (ui.ui, ui.worker):
    app.command(cls=StrictCommand)(command(function, listed=_UNATTENDED))

snapshots = typer.Typer(help="Named, immutable versions of the dataset.", no_args_is_help=True)
app.add_typer(snapshots, name="snapshot")
snapshots.command("list", cls=StrictCommand)(command(snapshot.list_snapshots))
snapshots.command("show", cls=StrictCommand)(command(snapshot.show_snapshot))
snapshots.command("import", cls=StrictCommand)(command(snapshot.import_file))
for action in (snapshot.create, snapshot.diff, snapshot.checkout, snapshot.export, snapshot.delete):
    snapshots.command(cls=StrictCommand)(command(action))

tables = typer.Typer(help="Your own tables, keyed by clip_id or episode_uuid.", no_args_is_help=True)
app.add_typer(tables, name="table")
tables.command(cls=StrictCommand)(command(table.add))
tables.command("list", cls=StrictCommand)(command(table.list_tables))
tables.command(cls=StrictCommand)(command(table.drop))
tables.command(cls=StrictCommand)(command(table.confirm))
tables.command(cls=StrictCommand)(command(table.restore))
