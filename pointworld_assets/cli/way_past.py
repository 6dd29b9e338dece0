"""Gives the command that leaves out the shards which failed: the one that was typed, with `--exclude`."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError
from pointworld_assets.workspace.text import for_shell, some_of

TYPED = "pointworld_assets.arguments"
"""Where the context keeps the arguments as they were typed."""


@contextmanager
def naming_the_way_past(context: typer.Context) -> Iterator[None]:
    try:
        yield
    except ShardsFailedError as error:
        if not error.shard_ids:
            raise
        words = [*context.meta[TYPED], *(word for shard_id in error.shard_ids for word in ("--exclude", shard_id))]
        command = f"`pointworld-assets {for_shell(words)}`"
        raise PointWorldError(f"{error} To go on without {some_of(error.shard_ids)}, run {command}") from error
