"""`run`."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from pointworld_assets.cli.options import All, Episodes, Labs, Shards
from pointworld_assets.cli.output import say
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.home import Home

if TYPE_CHECKING:
    from pointworld_assets.orchestration.runner import Runner
    from pointworld_assets.pipeline.project import Project
    from pointworld_assets.pipeline.state import ShardState
    from pointworld_assets.release.pinned import Release

# More than a small machine has cores: a worker also waits for the network and the disk.
_DEFAULT_WORKERS = 4
_OVERALL = "all shards"


def run(
    shards: Shards = None,
    lab: Labs = None,
    episode: Episodes = None,
    everything: All = False,
    workers: Annotated[int, typer.Option(min=1, help="How many shards at once.")] = _DEFAULT_WORKERS,
    recheck: Annotated[bool, typer.Option("--recheck", help="Fetch and judge the trajectories again.")] = False,
    confidence: Annotated[bool, typer.Option("--confidence", help="Also restore the confidence file.")] = False,
) -> None:
    """Materialize all that is missing or stale for the chosen shards, up to the catalog."""
    from pointworld_assets.pipeline.selection import parse_ranges, select_shards

    ranges = parse_ranges(shards or ())
    if not (ranges or lab or episode or everything or confidence):
        raise UsageError("Say which shards: ids such as 7 or 0-9, --lab, --episode or --all. `plan` shows their sizes.")

    def select(release: "Release") -> list[str]:
        named = select_shards(release, ranges, lab or (), episode or ())
        return list(release.manifest.entries) if everything else named

    if set(run_selection(Home.open(), select, workers, recheck, confidence).values()) - {"done"}:
        raise typer.Exit(1)


def run_selection(
    home: Home,
    select: "Callable[[Release], list[str]]",
    workers: int = _DEFAULT_WORKERS,
    recheck: bool = False,
    confidence: bool = False,
) -> dict[str, str]:
    """Returns the state that each chosen shard ends in."""
    from pointworld_assets.cli.progress import Bars
    from pointworld_assets.pipeline.pinning import needs_pinning
    from pointworld_assets.pipeline.project import Project
    from pointworld_assets.pipeline.rollup import catalog_goal
    from pointworld_assets.pipeline.state import ShardState, survey

    @cache
    def runner() -> "Runner":
        """Dagster takes seconds to import, which a run with nothing to do is spared."""
        from pointworld_assets.orchestration.runner import Runner

        return Runner(home, bars)

    project = Project(home)
    project.trajectories.validate()
    home.sweep()
    with Bars() as bars:
        if not all(home.run_locks().values()):
            runner()  # It closes killed runs, even those that left no work behind.
        if needs_pinning(project, say):
            runner().require("pin_release")
            project.forget_release()
        states = {shard_id: ShardState(project, shard_id) for shard_id in select(project.release)}
        if states:
            project.fetch_split()
        again = {shard_id for shard_id, state in states.items() if recheck or state.worth_rechecking}
        todo = [shard_id for shard_id, state in states.items() if state.todo or shard_id in again]
        ended = {shard_id: _report(state) for shard_id, state in states.items() if shard_id not in todo}
        for shard_id in ended:
            states[shard_id].remember_stamps()
        if todo:
            runner().prepare(project)
            done, total = 0, sum(states[shard_id].entry.packed_bytes for shard_id in todo)
            bars(_OVERALL, done, total)
            for shard_id, error, waiting in runner().run_shards(project, todo, again, workers, bars.draw):
                bars.remove(shard_id)
                done += states[shard_id].entry.packed_bytes
                bars(_OVERALL, done, total)
                states[shard_id] = ShardState(project, shard_id)
                ended[shard_id] = _report(states[shard_id], error, waiting, quiet=False)
        everything = survey(project)
        if catalog_goal(project, everything)[1]:
            runner().require("refresh_catalog")
        fetched = home.receipt("confidence", "confidence")
        if confidence or (fetched and home.why_outdated(fetched, fetched.inputs)):
            runner().require("restore_confidence")
        _repair_derived(project, runner)
    counts = ", ".join(f"{count} {state}" for state, count in sorted(Counter(ended.values()).items()))
    say(f"Shards: {counts or 'none chosen'}." + ("" if todo or not ended else " Nothing was missing or stale."))
    _report_exports([state for state in everything if "training_shards" in state.receipts])
    return ended


def _repair_derived(project: "Project", runner: "Callable[[], Runner]") -> None:
    """Mend what `verify` found in the home's subsets, mixtures and snapshots."""
    for kind in ("subsets", "mixtures"):
        if (project.home.root / kind).is_dir():
            from pointworld_assets.curation.named import survey_named

            for named in (named for named in survey_named(project, kind) if named.damaged):
                runner().rebuild(kind, named.name)
    if (project.home.root / "snapshots").is_dir():
        from pointworld_assets.snapshots.store import repair_store

        if harmed := repair_store(project):
            raise DamagedError(f"The home no longer holds what these damaged snapshots lack: {', '.join(harmed)}.")


def _report(state: "ShardState", error: str | None = None, waiting: bool = False, quiet: bool = True) -> str:
    ending = "waiting" if waiting else "failed" if error and state.state != "blocked" else state.state
    detail = error if ending in ("waiting", "failed") else state.detail
    if ending != "done" or not quiet:
        say(f"{state.shard_id}: {ending}" + (f": {detail}" if detail else ""))
    for clip_id, _, reason in state.receipts["alignment"].facts["worst"][:3] if ending == "blocked" else ():
        say(f"  {clip_id}: {reason}")
    if ending == "blocked" and not state.receipts["alignment"].facts["verdicts"]["misfit"]:
        say(f"  Is TRAJECTORIES right? It is {state.project.trajectories.address}.")
    if ending == "blocked" and not quiet:
        say("  None of its clips is in the tables, in wds/ or in the home's subsets and mixtures now.")
    return ending


def _report_exports(states: "list[ShardState]") -> None:
    summaries = [state.summary() for state in states]
    if not summaries:
        return
    train, test = (sum(summary["exported"][split] for summary in summaries) for split in ("train", "test"))
    sharing = sum(summary["test_clips_sharing_frames_with_train"] for summary in summaries)
    say(f"In wds/: {train} train and {test} test clips; {sharing} test clips share frames with a train clip.")
    if states[0].project.trajectories.disabled:
        say("Warning: TRAJECTORIES is none, so these clips are unverified.")
