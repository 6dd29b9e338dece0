"""No option that is typed twice is dropped: conditions narrow each other, and two different values are refused."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption


def refuse_repeats(command: Any, context: Any, arguments: list[str]) -> None:
    """The parser would keep only the last value of an option that takes one."""
    collecting = copy(command)
    collecting.params = list(map(copy, command.params))
    single = [one for one in collecting.params if isinstance(one, TyperOption) and not (one.multiple or one.is_flag)]
    for option in single:
        option.multiple = True
    values, _, _ = collecting.make_parser(context).parse_args(list(arguments))
    for option in single:
        first, *others = dict.fromkeys(values.get(option.name) or [None])
        if others:
            context.fail(f"{option.opts[0]} takes one value, and was given {first!r} and {others[0]!r}.")


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)


def narrowed(conditions: list[str] | None, of_clips: bool = False) -> str | None:
    """All of an option's conditions as one."""
    if not conditions:
        return None
    from pointworld_assets.tables.conditions import all_of

    return all_of(conditions, of_clips)
