"""`subset`, `mix` and `datasets`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pointworld_assets.cli.options import (
    OUT_HELP,
    SPLIT_VARIABLE,
    STANDING_SPLIT,
    Confidence,
    DryRun,
    Find,
    FromFolder,
    Json,
    Where,
    Workers,
)
from pointworld_assets.cli.output import discard, print_json, print_plan, print_table, say, say_id
from pointworld_assets.cli.way_past import naming_the_way_past
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.text import counted, format_bytes
from pointworld_assets.workspace.workers import DEFAULT_WORKERS

if TYPE_CHECKING:
    from pointworld_assets.workspace.home import Home

_SPEC_HELP = "The test clips: a condition, COLUMN:FRACTION, paper or none."
ChooseAgain = Annotated[
    bool,
    typer.Option("--choose-again", help="Try a folder's recipe on today's tables, in place of the clips it lists."),
]


def subset(
    context: typer.Context,
    listed: Annotated[
        Path | None,
        typer.Argument(metavar="[LIST]", readable=False, help="A file of ids, a .sql condition or a .yaml recipe."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help=OUT_HELP)] = None,
    find: Find = None,
    where: Where = None,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(metavar="LIST|SHARD", readable=False, help="Ids, or a shard, to leave out. Repeatable."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop at so many clips, and download no more.")] = None,
    per_episode: Annotated[int | None, typer.Option(min=1, help="The most clips from one episode.")] = None,
    per_shard: Annotated[int | None, typer.Option(min=1, help="The most clips from one shard.")] = None,
    balance: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Share the limit evenly over its values.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Which clips a quota takes. [default: 0]")] = None,
    test: Annotated[str | None, typer.Option(metavar="SPEC", help=f"{_SPEC_HELP} [default: by SPLIT]")] = None,
    val: Annotated[str | None, typer.Option(metavar="SPEC", help="The same for validation clips.")] = None,
    allow_overlap: Annotated[
        bool, typer.Option("--allow-overlap", help="Keep train clips that share frames with a test or val clip.")
    ] = False,
    source_folder: FromFolder = None,
    layout: Annotated[
        Literal["wds", "h5"] | None, typer.Option("--format", help="A training folder, or flows files. [default: wds]")
    ] = None,
    chunk: Annotated[str, typer.Option(metavar="I/N", help="Do only one of N disjoint, balanced shares.")] = "1/1",
    confidence: Confidence = False,
    choose_again: ChooseAgain = False,
    workers: Workers = DEFAULT_WORKERS,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write chosen clips as a training folder, fetching only the shards that they need."""
    from pointworld_assets.cli.bars import Bars
    from pointworld_assets.datasets.choice import FAILED
    from pointworld_assets.datasets.chunks import Chunk
    from pointworld_assets.datasets.recipe import Recipe
    from pointworld_assets.datasets.report import describe_missing
    from pointworld_assets.making import is_mixture_recipe, last_lines, subset_writer, why_not_as_recipe
    from pointworld_assets.transfer.buckets import place_at

    if not (out or dry_run):
        raise UsageError("Give --out, the folder to write, or --dry-run.")
    share, folder = Chunk.parse(chunk), place_at(out) if out else None
    options = {"limit": limit, "per_episode": per_episode, "per_shard": per_shard, "balance": balance, "seed": seed}
    options |= {"test": test, "val": val, "allow_overlap": allow_overlap or None, "confidence": confidence or None}
    options |= {"format": layout, "source": source_folder}
    if listed and is_mixture_recipe(listed):
        if find or where or exclude or share.of > 1 or any(value is not None for value in options.values()):
            raise UsageError(f"{listed} is a mixture's recipe, which takes the options of `mix`.")
        return _mix(listed, out or "-", {}, choose_again, dry_run=dry_run, as_json=as_json)
    recipe = Recipe.of(listed, find, where, exclude or (), choose_again, **options)
    with naming_the_way_past(context), Bars() as bars:
        work = subset_writer(_home_for_one_call(context), bars, recipe, share, workers)
        if dry_run or not folder:
            return print_plan(work.plan(folder), as_json)
        earlier_id = _id_in(folder)
        report = work.write(folder)
    if as_json:
        print_json(report)
    unopened = any(item["id"] == episode_in(item["id"]) and item["reason"] == FAILED for item in report["missing"])
    asked = recipe.limit or f"{report['expected']}{' or more' if unopened else ''}"
    say(f"Found {report['found']} of {asked} clips: {format_bytes(report['bytes'])} in {out}.")
    say_id(report.get("id"))
    if earlier_id and report.get("id") not in (None, earlier_id):
        say(f"It replaces the dataset {earlier_id} there.")
    say(*last_lines(report))
    if report["missing"]:
        examples = {(item["reason"], item["detail"]): item for item in reversed(report["missing"])}
        for item in list(examples.values())[:-6:-1]:
            say(f"  {item['id']}: {item['reason']}" + (f" ({item['detail']})" if item["detail"] else ""))
        with naming_the_way_past(context):
            raise ShardsFailedError(describe_missing(report), report["failed_shards"])
    if not report["found"] and share.of == 1:
        raise PointWorldError("No clip is left for the subset.")
    if difference := why_not_as_recipe(report, listed, str(out)):
        raise PointWorldError(difference)
    return None


def _id_in(folder: object) -> str | None:
    """Of the dataset in a folder on disk."""
    from pointworld_assets.training.opening import REPORT_FILE

    with suppress(OSError, ValueError, AttributeError):
        return json.loads((folder / REPORT_FILE).read_bytes()).get("id") if isinstance(folder, Path) else None
    return None


def _home_for_one_call(context: typer.Context) -> "Home":
    """`--split` is for this subset alone, so the environment gets back the value that labels the catalog."""
    from pointworld_assets.upgrade import open_home

    home = open_home()
    os.environ[SPLIT_VARIABLE] = context.meta[STANDING_SPLIT] or ""
    return home


def mix(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="A tarmix YAML file.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .tar file or a folder, also in a bucket, or - for standard output.")
    ] = "-",
    count: Annotated[
        int | None, typer.Option("--count", "-c", min=0, max=10**15, help="Stop after writing so many samples.")
    ] = None,
    skip: Annotated[
        int | None,
        typer.Option(min=0, max=10**15, help="Leave out the first so many samples, to go on in a new output."),
    ] = None,
    shuffle: Annotated[int | None, typer.Option(min=0, max=10**7, help="The output's shuffle buffer size.")] = None,
    seed: Annotated[int | None, typer.Option(help="Instead of the spec's seed.")] = None,
    choose_again: ChooseAgain = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Name each sample as it is written.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write a weighted mixture of WebDataset tars or of the catalog's clips."""
    if as_json and not dry_run:
        raise UsageError("--json goes with --dry-run.")
    options = {"count": count, "shuffle": shuffle, "seed": seed, "skip": skip}
    flags = {name: value for name, value in options.items() if value is not None}
    _mix(spec_file, output, flags, choose_again, verbose, dry_run, as_json)


def _mix(
    spec_file: Path,
    output: str,
    flags: dict[str, int],
    choose_again: bool,
    verbose: bool = False,
    dry_run: bool = False,
    as_json: bool = False,
) -> None:
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.datasets.audit import audit_lines
    from pointworld_assets.making import why_not_as_recipe
    from pointworld_assets.mixtures.drawing import Mixture
    from pointworld_assets.mixtures.lone_tar import LoneTar, is_tar
    from pointworld_assets.mixtures.mixture_writer import MixtureWriter, retiring_refused
    from pointworld_assets.transfer.buckets import place_at

    if output.lower().endswith((".tgz", ".tar.gz", ".tar.zst")):
        raise UsageError(f"{output} would not be compressed. Write to - and pipe it to a compressor.")
    if output == "-" and sys.stdout.isatty() and not dry_run:
        raise UsageError("A tar is not written to a terminal. Pipe it, or name a file with -o.")
    on_sample = say if verbose else lambda key: None
    with project_with_bars() as project:
        place = None if output == "-" else place_at(output)
        folder = place if place and not is_tar(place) else None
        with retiring_refused(project, None if dry_run else folder):
            mixture = Mixture(project, spec_file, choose_again, **flags)
        writer = (MixtureWriter if folder else LoneTar)(mixture, on_sample)
        if dry_run:
            print_plan(writer.plan(place), as_json)
            return
        if place:
            report = writer.write(place)
        else:
            try:
                report = LoneTar(mixture, on_sample).write_stream(sys.stdout.buffer.write)
                sys.stdout.flush()
            except BrokenPipeError:  # The reader has what it wants.
                discard(sys.stdout)
                return
    if as_json:
        print_json(report)
    say(f"Samples written: {report['written']}. It stopped because {report['stopped']}.")
    say_id(report.get("id"))
    for source in report["sources"]:
        unread = "the rest" if source["unread"] is None else source["unread"]
        absent = f", {len(source['missing_tars'])} tars missing" if source["missing_tars"] else ""
        say(
            f"  {source['source']}: asked {source['asked']:.1%}, achieved {source['achieved']:.1%} "
            f"({source['written']} written, {unread} left unread{absent})"
        )
    say(*audit_lines(report.get("audit")), *report.get("notes", ()))
    if difference := why_not_as_recipe(report, spec_file, output):
        raise PointWorldError(difference)


def datasets(as_json: Json = False) -> None:
    """List the subsets, mixtures and checkouts that this home has written or read, oldest first."""
    from pointworld_assets.holdings import list_datasets
    from pointworld_assets.steps import open_project

    found = list_datasets(open_project())
    if as_json:
        print_json(found)
        return
    if not found:
        say("This home knows of no dataset. `pointworld-assets subset` makes one.")
        return
    cells = (
        [
            one["id"] or "unfinished",
            one["path"],
            one["clips"],
            format_bytes(one["bytes"]),
            one["written"][:10],
            counted(one["last_copies"], "clip") if one["last_copies"] else "none",
            "; ".join(f"{key}: {' '.join(value.split())}" for key, value in one["recipe"].items()),
        ]
        for one in found
    )
    print_table(["id", "path", "clips", "size", "written", "last copy of", "recipe"], cells)
