"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Shards = Annotated[list[str] | None, typer.Argument(metavar="SHARDS", help="Such as shard-000007, 7 or 0-9.")]
Labs = Annotated[list[str] | None, typer.Option("--lab", help="Shards that hold this lab's episodes. Repeatable.")]
Episodes = Annotated[list[str] | None, typer.Option("--episode", help="The shard that holds this episode. Repeatable.")]
All = Annotated[bool, typer.Option("--all", help="Every shard.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new or empty folder, or one from an earlier try.")]
LayoutOption = Annotated[Literal["wds", "h5"], typer.Option("--format", help="A training folder, or flows files.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="A condition over the clips table.")]
