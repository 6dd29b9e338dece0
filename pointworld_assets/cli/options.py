"""Arguments that several commands take."""

from typing import Annotated, Literal

import typer

SPLIT_VARIABLE = "POINTWORLD_SPLIT"
STANDING_SPLIT = "pointworld_assets.split"
"""Where the context keeps that variable as it was before `--split` replaced it."""
Shards = Annotated[list[str] | None, typer.Argument(metavar="SHARDS", help="Such as shard-000007, 7 or 0-9.")]
Labs = Annotated[list[str] | None, typer.Option("--lab", help="Shards that hold this lab's episodes. Repeatable.")]
Episodes = Annotated[list[str] | None, typer.Option("--episode", help="The shard that holds this episode. Repeatable.")]
All = Annotated[bool, typer.Option("--all", help="Every shard.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")]
OUT_HELP = "A new or empty folder, or a dataset's, which is finished or replaced. Also s3://... or gs://..."
LayoutOption = Annotated[Literal["wds", "h5"], typer.Option("--format", help="A training folder, or flows files.")]
Where = Annotated[list[str] | None, typer.Option(metavar="SQL", help="A condition over the clips table. Repeatable.")]
Find = Annotated[
    list[str] | None,
    typer.Option(metavar="SQL", help="A condition over inventory, which chooses episodes. Repeatable."),
]
FromFolder = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="FOLDER", help="Read the clips of a subset, a mixture or a checkout, not the home's."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what it would download and keep.")]
Workers = Annotated[int, typer.Option(min=1, help="How many shards at once.")]
Confidence = Annotated[
    bool, typer.Option("--confidence", help="Also fetch the confidence file, for the paper's metric.")
]
