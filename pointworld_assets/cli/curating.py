"""`subset` and `mix`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pointworld_assets.cli.options import OUT_HELP, Confidence, Find, Json, LayoutOption, Where
from pointworld_assets.cli.output import print_json, print_table, say
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.text import format_bytes


def subset(
    listed: Annotated[
        Path | None,
        typer.Argument(metavar="[LIST]", readable=False, help="Clip ids or episode uuids: text, CSV, Parquet or JSON."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help=OUT_HELP)] = None,
    find: Find = None,
    where: Where = None,
    exclude: Annotated[
        list[Path] | None, typer.Option(metavar="LIST", readable=False, help="Ids to leave out. Repeatable.")
    ] = None,
    layout: LayoutOption = "wds",
    chunk: Annotated[str, typer.Option(metavar="I/N", help="Do only one of N disjoint, balanced shares.")] = "1/1",
    confidence: Confidence = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would fetch and keep.")] = False,
    as_json: Json = False,
) -> None:
    """Write chosen clips as a training folder, fetching only the shards that they need."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.curation.request import make_request
    from pointworld_assets.curation.subset import Share, make_subset, price_request
    from pointworld_assets.curation.written import count_reasons
    from pointworld_assets.steps import open_project
    from pointworld_assets.transfer.buckets import place_at

    if not (out or dry_run):
        raise UsageError("Give --out, the folder to write, or --dry-run.")
    share, folder = Share.parse(chunk), place_at(out) if out else None

    def on_shard(shard: dict[str, Any]) -> None:
        say(f"{shard['shard_id']}: {shard['found']} of {shard['expected']}" + (" (done earlier)" * shard["skipped"]))

    with Bars() as bars:
        project = open_project(listener=bars, load=bool(find and where))
        request = make_request(project, listed, find, where, exclude or (), say)
        if dry_run or not folder:
            (print_json if as_json else _print_price)(price_request(project, request, folder, share, confidence))
            return
        report = make_subset(project, request, folder, layout, share, on_shard, confidence=confidence)
    if as_json:
        print_json(report)
    say(f"Found {report['found']} of {report['expected']} clips: {format_bytes(report['bytes'])} in {out}.")
    for note in report["notes"]:
        say(note)
    if report["missing"]:
        for item in report["missing"][:5]:
            say(f"  {item['id']}: {item['reason']}" + (f" ({item['detail']})" if item["detail"] else ""))
        raise PointWorldError(f"Some ids are missing ({count_reasons(report)}). {folder / 'report.json'} lists them.")
    if not report["found"] and share.of == 1:
        raise PointWorldError("No clip is left for the subset.")


def _print_price(price: dict[str, Any]) -> None:
    shards = price["shards"]
    cells = (
        [s["shard_id"], s["episodes"], format_bytes(s["fetch_bytes"]), format_bytes(s["keep_bytes"])] for s in shards
    )
    print_table(["shard_id", "episodes", "fetch", "keep (estimate)"], cells)
    fetch, keep, peak = (format_bytes(price[name]) for name in ("fetch_bytes", "keep_bytes", "peak_bytes"))
    count, verdict = (
        sum(bool(shard["episodes"]) for shard in shards),
        "It fits." if price["fits"] else "It does not fit.",
    )
    print(f"{count} shards: {fetch} to fetch, an estimated {keep} to keep and {peak} at the peak. {verdict}")
    for note in price["notes"]:
        say(note)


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
) -> None:
    """Write a weighted mixture of WebDataset tars or of the catalog's clips."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.curation.mix_spec import read_spec
    from pointworld_assets.curation.mixing import Mixture
    from pointworld_assets.curation.mixture import write_folder, write_stream, write_tar
    from pointworld_assets.steps import open_project
    from pointworld_assets.transfer.buckets import place_at

    if output.lower().endswith((".tgz", ".tar.gz", ".tar.zst")):
        raise UsageError(f"{output} would not be compressed. Write to - and pipe it to a compressor.")
    if output == "-" and sys.stdout.isatty():
        raise UsageError("A tar is not written to a terminal. Pipe it, or name a file with -o.")
    flags = {
        name: value for name, value in {"count": count, "shuffle": shuffle, "seed": seed}.items() if value is not None
    }
    on_sample = say if verbose else lambda key: None
    with Bars() as bars:
        project = open_project(listener=bars)
        mixture = Mixture(project, read_spec(spec_file).model_copy(update=flags), spec_file.absolute().parent)
        if output == "-":
            report = write_stream(mixture, sys.stdout.buffer.write, skip, on_sample)
        elif output.lower().endswith(".tar"):
            report = write_tar(project, mixture, place_at(output), skip, on_sample)
        else:
            report = write_folder(project, mixture, place_at(output), skip, on_sample)
    say(f"Samples written: {report['written']}. It stopped because {report['stopped']}.")
    for source in report["sources"]:
        unread = "the rest" if source["unread"] is None else source["unread"]
        absent = f", {len(source['missing_tars'])} tars missing" if source["missing_tars"] else ""
        say(
            f"  {source['source']}: asked {source['asked']:.1%}, achieved {source['achieved']:.1%} "
            f"({source['written']} written, {unread} left unread{absent})"
        )
    for note in report.get("notes", ()):
        say(note)
