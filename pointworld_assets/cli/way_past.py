"""Gives the command that leaves out the shards which failed: the one that was typed, with `--exclude`."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError
from pointworld_assets.workspace.text import for_shell, repeated_flag, some_of

TYPED = "pointworld_assets.arguments"
"""Where the context keeps the arguments as they were typed."""


@contextmanager
def naming_the_way_past(context: typer.Context) -> Iterator[None]:
    try:
        yield
    except ShardsFailedError as error:
        if not error.shard_ids:
            raise
        typed = context.meta[TYPED]
        options_end = typed.index("--") if "--" in typed else len(typed)
        excluding = repeated_flag("--exclude", error.shard_ids)
        command = for_shell([*typed[:options_end], *excluding, *typed[options_end:]])
        chunks = " Every chunk needs the same --exclude." if context.params.get("chunk", "1/1") != "1/1" else ""
        way_past = f"To go on without {some_of(error.shard_ids)}, run `pointworld-assets {command}`"
        raise PointWorldError(f"{error}{chunks} {way_past}") from error
