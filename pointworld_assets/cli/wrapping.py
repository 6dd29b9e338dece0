"""What every command shares: a flag per setting, and errors as one line with an exit status."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from pointworld_assets.cli.output import say
from pointworld_assets.workspace.errors import PointWorldError, explain
from pointworld_assets.workspace.settings import Settings, export_flags

_EPILOG = "Every setting is a flag too, such as --home and --source: `pointworld-assets --help` lists them."


def command(function: Callable[..., None], list_settings: bool = False) -> Callable[..., None]:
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
                    f"--{name.replace('_', '-')}", metavar="VALUE", help=field.description, hidden=not list_settings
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
