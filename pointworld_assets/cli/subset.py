"""`subset` and `mix`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pointworld_assets.cli.options import (
    OUT_HELP,
    Confidence,
    DryRun,
    Find,
    FromFolder,
    Json,
    LayoutOption,
    Where,
    Workers,
)
from pointworld_assets.cli.output import discard, print_json, print_plan, say, say_id
from pointworld_assets.cli.way_past import naming_the_way_past
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.text import format_bytes
from pointworld_assets.workspace.workers import DEFAULT_WORKERS


def subset(
    context: typer.Context,
    listed: Annotated[
        Path | None,
        typer.Argument(metavar="[LIST]", readable=False, help="A file of ids, a .sql condition or a .yaml request."),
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
    source_folder: FromFolder = None,
    layout: LayoutOption = "wds",
    chunk: Annotated[str, typer.Option(metavar="I/N", help="Do only one of N disjoint, balanced shares.")] = "1/1",
    confidence: Confidence = False,
    workers: Workers = DEFAULT_WORKERS,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write chosen clips as a training folder, fetching only the shards that they need."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.datasets.choice import FAILED
    from pointworld_assets.datasets.chunks import Chunk
    from pointworld_assets.datasets.narrowing import FolderSubset
    from pointworld_assets.datasets.reader import FolderReader
    from pointworld_assets.datasets.recipe import Arguments, make_request
    from pointworld_assets.datasets.report import describe_missing, summary_lines
    from pointworld_assets.datasets.subset import Subset
    from pointworld_assets.transfer.buckets import place_at

    if not (out or dry_run):
        raise UsageError("Give --out, the folder to write, or --dry-run.")
    share, folder = Chunk.parse(chunk), place_at(out) if out else None
    quota = {"limit": limit, "per_episode": per_episode, "per_shard": per_shard, "balance": balance, "seed": seed}
    if source_folder and listed is None and find is None and where is None:
        where = "true"
    if source_folder and (confidence or share.of > 1):
        raise UsageError("--from goes with neither --confidence nor --chunk.")
    arguments = Arguments.of(listed, find, where, exclude or (), **quota)
    with (
        naming_the_way_past(context),
        project_with_bars(load=arguments.needs_measurements and not source_folder) as project,
    ):
        work = (
            FolderSubset(
                project, FolderReader(place_at(source_folder), project, leaves_out_refused=True), arguments, layout
            )
            if source_folder
            else Subset(project, make_request(project, arguments), layout, share, confidence, workers)
        )
        if dry_run or not folder:
            return print_plan(work.plan(folder), as_json)
        report = work.write(folder)
    if as_json:
        print_json(report)
    unopened = any(item["id"] == episode_in(item["id"]) and item["reason"] == FAILED for item in report["missing"])
    asked = arguments.quota.limit or f"{report['expected']}{' or more' if unopened else ''}"
    say(f"Found {report['found']} of {asked} clips: {format_bytes(report['bytes'])} in {out}.")
    say_id(report.get("id"))
    say(*summary_lines(report), *report["notes"])
    if report["missing"]:
        examples = {(item["reason"], item["detail"]): item for item in reversed(report["missing"])}
        for item in list(examples.values())[:-6:-1]:
            say(f"  {item['id']}: {item['reason']}" + (f" ({item['detail']})" if item["detail"] else ""))
        with naming_the_way_past(context):
            raise ShardsFailedError(describe_missing(report), report["failed_shards"])
    if not report["found"] and share.of == 1:
        raise PointWorldError("No clip is left for the subset.")
    return None


def mix(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="A tarmix YAML file.")],
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .tar file or a folder, also in a bucket, or - for standard output.")
    ] = "-",
    count: Annotated[
        int | None, typer.Option("--count", "-c", min=0, max=10**15, help="Stop after writing so many samples.")
    ] = None,
    skip: Annotated[
        int, typer.Option(min=0, max=10**15, help="Leave out the first so many samples, to go on in a new output.")
    ] = 0,
    shuffle: Annotated[int | None, typer.Option(min=0, max=10**7, help="The output's shuffle buffer size.")] = None,
    seed: Annotated[int | None, typer.Option(help="Instead of the spec's seed.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Name each sample as it is written.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Write a weighted mixture of WebDataset tars or of the catalog's clips."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.mixtures.drawing import Mixture
    from pointworld_assets.mixtures.lone_tar import LoneTar, is_tar
    from pointworld_assets.mixtures.mixture_writer import MixtureWriter, retiring_refused
    from pointworld_assets.transfer.buckets import place_at

    if output.lower().endswith((".tgz", ".tar.gz", ".tar.zst")):
        raise UsageError(f"{output} would not be compressed. Write to - and pipe it to a compressor.")
    if as_json and not dry_run:
        raise UsageError("--json goes with --dry-run.")
    if output == "-" and sys.stdout.isatty() and not dry_run:
        raise UsageError("A tar is not written to a terminal. Pipe it, or name a file with -o.")
    flags = {
        name: value for name, value in {"count": count, "shuffle": shuffle, "seed": seed}.items() if value is not None
    }
    on_sample = say if verbose else lambda key: None
    with project_with_bars() as project:
        place = None if output == "-" else place_at(output)
        folder = place if place and not is_tar(place) else None
        with retiring_refused(project, None if dry_run else folder):
            mixture = Mixture(project, spec_file, **flags)
        writer = (MixtureWriter if folder else LoneTar)(project, mixture, skip, on_sample)
        if dry_run:
            print_plan(writer.plan(place), as_json)
            return
        if place:
            report = writer.write(place)
        else:
            try:
                report = LoneTar(project, mixture, skip, on_sample).write_stream(sys.stdout.buffer.write)
                sys.stdout.flush()
            except BrokenPipeError:  # The reader has what it wants.
                discard(sys.stdout)
                return
    say(f"Samples written: {report['written']}. It stopped because {report['stopped']}.")
    say_id(report.get("id"))
    for source in report["sources"]:
        unread = "the rest" if source["unread"] is None else source["unread"]
        absent = f", {len(source['missing_tars'])} tars missing" if source["missing_tars"] else ""
        say(
            f"  {source['source']}: asked {source['asked']:.1%}, achieved {source['achieved']:.1%} "
            f"({source['written']} written, {unread} left unread{absent})"
        )
    say(*report.get("notes", ()))
