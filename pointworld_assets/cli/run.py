"""`plan`, `run` and `evict`."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pointworld_assets.cli.options import All, Confidence, DryRun, Episodes, Find, Json, Labs, Shards, Workers
from pointworld_assets.cli.output import print_json, print_plan, print_table, say, show
from pointworld_assets.cli.repeats import narrowed
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import counted, format_bytes, some_of
from pointworld_assets.workspace.workers import DEFAULT_WORKERS

if TYPE_CHECKING:
    from pointworld_assets.engine.project import Project
    from pointworld_assets.engine.selection import Selection
    from pointworld_assets.engine.status import Status
    from pointworld_assets.fetching.prices import Plan
    from pointworld_assets.running import ShardResult


def plan(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    find: Find = None,
    rank: Annotated[
        Literal["id", "test-clips", "matches"],
        typer.Option(help="First the most test clips, or the most matches for the download."),
    ] = "id",
    top: Annotated[int | None, typer.Option(min=1, help="Keep only the first so many shards.")] = None,
    save: Annotated[bool, typer.Option("--save", help="Mark them wanted: the UI's daemon will restore them.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Mark them no longer wanted. No data is deleted.")] = False,
    as_json: Json = False,
) -> None:
    """Show which shards, and how many bytes to fetch and keep. It fetches only the manifest and the cameras."""
    from pointworld_assets.cli.bars import project_with_bars
    from pointworld_assets.engine.selection import Selection, change_wanted
    from pointworld_assets.fetching.prices import describe_plan, plan_notes, plan_rows, plan_totals
    from pointworld_assets.steps.release import pin_if_needed

    selection = Selection(shards, lab, episode, everything, narrowed(find))
    if save and forget:
        raise UsageError("Give --save or --forget, not both.")
    if (save or forget) and not (selection or top):
        raise UsageError("Say which shards: ids such as 7 or 0-9, --lab, --episode, --find, --top or --all.")
    with project_with_bars(load=True) as project:
        pin_if_needed(project, say)
    rows = plan_rows(project, selection, rank, top)
    notes = plan_notes(project, rows)
    if as_json:
        print_json({"revision": project.release.revision, **plan_totals(rows), "shards": rows, "notes": notes})
    else:
        names = ["shard_id", "state", "episodes", *(["matches"] if find else []), "successes", "test_clips"]
        sizes = ("fetch_bytes", "keep_bytes")
        cells = ([*map(row.get, names), *(format_bytes(row[n]) for n in sizes), " ".join(row["labs"])] for row in rows)
        print_table([*names, "fetch", "keep", "labs"], cells)
        show(describe_plan(rows))
    say(*notes)
    if save or forget:
        say(change_wanted(project, [row["shard_id"] for row in rows], wanted=save))


def run(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    find: Find = None,
    workers: Workers = DEFAULT_WORKERS,
    recheck: Annotated[bool, typer.Option("--recheck", help="Fetch and judge the trajectories again.")] = False,
    confidence: Confidence = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Materialize all that is missing or stale for the chosen shards, up to the catalog."""
    from pointworld_assets.engine.selection import Selection

    selection = Selection(shards, lab, episode, everything, narrowed(find))
    if not (selection or confidence):
        raise UsageError("Say which shards: ids such as 7 or 0-9, --lab, --episode, --find or --all. See `plan`.")
    if as_json and not dry_run:
        raise UsageError("--json goes with --dry-run.")
    if dry_run:
        print_plan(_plan(selection, workers, confidence), as_json)
    elif set(run_selection(selection.shard_ids, workers, recheck, confidence).values()) - {"done"}:
        raise typer.Exit(1)


def _plan(selection: "Selection", workers: int, confidence: bool) -> "Plan":
    from pointworld_assets.engine.shard import Shard
    from pointworld_assets.fetching.prices import plan_run
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.release import pin_if_needed

    project = open_project(load=True)
    pin_if_needed(project, say)
    if shard_ids := selection.shard_ids(project):
        project.fetch_split()
    shards = (Shard(project, shard_id) for shard_id in shard_ids)
    return plan_run(project, (shard for shard in shards if shard.todo), workers, confidence)


def run_selection(
    select: "Callable[[Project], list[str]]",
    workers: int = DEFAULT_WORKERS,
    recheck: bool = False,
    confidence: bool = False,
) -> dict[str, str]:
    """Returns the state that each chosen shard ends in."""
    from pointworld_assets import running
    from pointworld_assets.cli.bars import Bars
    from pointworld_assets.orchestration.executor import DagsterExecutor
    from pointworld_assets.steps import open_project

    def on_result(result: "ShardResult") -> None:
        bars.remove(result.status.shard.id)
        _report(result)

    with Bars() as bars:
        project = open_project(listener=bars, load=True)
        executor = DagsterExecutor(project)
        results, everything = running.run(
            project, select, executor, on_result, workers=workers, recheck=recheck, confidence=confidence
        )
    counts = ", ".join(f"{count} {state}" for state, count in sorted(Counter(one.state for one in results).items()))
    idle = results and not any(result.was_run for result in results)
    say(f"Shards: {counts or 'none chosen'}." + (" Nothing was missing or stale." if idle else ""))
    _report_home(project, everything)
    return {result.status.shard.id: result.state for result in results}


def _report(result: "ShardResult") -> None:
    shard = result.status.shard
    if result.state != "done" or result.was_run:
        say(f"{shard.id}: {result.state}" + (f": {result.detail}" if result.detail else ""))
    if result.state != "blocked" or not (facts := shard.verdict.facts):
        return
    for doubt in facts.worst[:3]:
        say(f"  {doubt.clip_id}: {doubt.reason}")
    say(f"  {shard.verdict.way_out}")
    if result.was_run:
        say("  None of its clips is in the tables, in wds/ or in the home's subsets and mixtures now.")


def _report_home(project: "Project", everything: "list[Status]") -> None:
    from pointworld_assets.clips.known_folders import describe_retired
    from pointworld_assets.engine.status import describe_refused
    from pointworld_assets.steps.catalog import summarize

    home = summarize(everything)
    say(*project.tables.notes)
    if home.exported:
        train, test = home.exported["train"], home.exported["test"]
        sharing = f"{home.overlapping} test clips share frames with a train clip"
        say(f"In wds/: {train} train and {test} test clips; {sharing}.")
    if evicted := sum(status.shard.evicted for status in everything):
        say(f"{evicted} shards are kept as tables only.")
    say(*home.notes)
    if home.rows and project.trajectories.disabled:
        say("Warning: TRAJECTORIES is none, so these clips are unverified.")
    say(*describe_retired(project.home))
    say(*describe_refused(project, (status.shard for status in everything)))


def evict(
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="SHARDS|FOLDERS", help="Such as 7 or 0-9, or a dataset's folder.")
    ] = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    find: Find = None,
    retired: Annotated[
        bool,
        typer.Option(
            "--retired", help="Delete only retired clips, in the home and in its folders: all, or the chosen shards'."
        ),
    ] = False,
) -> None:
    """Delete a dataset's folder. Or delete shards' flows files and tars, and keep their tables."""
    from pointworld_assets.engine.evicting import FreedSpace, evict_retired, evict_shards, finish_evictions
    from pointworld_assets.engine.selection import Selection, names_a_folder
    from pointworld_assets.steps import open_project
    from pointworld_assets.steps.catalog import roll_up

    folders = [target for target in targets or () if names_a_folder(target)]
    shards = [target for target in targets or () if target not in folders]
    try:
        selection = Selection(shards, lab, episode, everything, narrowed(find))
    except UsageError as error:
        raise UsageError(f"{error} There is no such folder either.") if shards else error from None
    if folders and (selection or retired):
        raise UsageError("Give folders alone, or shards. --retired takes no folder.")
    if folders:
        _evict_folders(folders)
        return
    if not (selection or retired):
        raise UsageError(
            "Say which shards: ids such as 7 or 0-9, --lab, --episode, --find or --all. Or give a folder or --retired."
        )

    def report(what: str, freed: FreedSpace) -> None:
        cost = f" Fetching them again would download {format_bytes(freed.download)}." if freed.shard_ids else ""
        say(f"Freed {format_bytes(freed.bytes)} from {what} of {len(freed.shard_ids)} shards.{cost}")

    project = open_project()
    shard_ids = selection.shard_ids(project)
    if retired:
        report("the retired clips", evict_retired(project, shard_ids if selection else None))
    else:
        report("the flows files, tars and fetched episodes", evict_shards(project, shard_ids))
    with suppress(OSError):  # The disk may still be full, and the next command does this too.
        finish_evictions(project)
        roll_up(project)


def _evict_folders(folders: list[str]) -> None:
    from pointworld_assets.holdings import evict_dataset
    from pointworld_assets.steps import open_project
    from pointworld_assets.transfer.buckets import place_at

    project = open_project()
    for folder in folders:
        freed, lost, left = evict_dataset(project, place_at(folder))
        say(f"Freed {format_bytes(freed)} from {folder}.")
        if lost.clips:
            cost = f" Fetching them again would download {format_bytes(lost.download)}." if lost.download else ""
            say(f"It held the last copy of {counted(lost.clips, 'clip')}.{cost}")
        if left:
            say(f"Left there, since they are yours or were changed: {some_of(left)}.")
