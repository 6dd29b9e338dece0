"""Plans a subset, has its shards written side by side, and reports on it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pointworld_assets.clips.known_folders import REPORT, SUBSET, Layout
from pointworld_assets.droid.ids import parse_id
from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import refused_in
from pointworld_assets.fetching.prices import Plan, Price, price_confidence, shards_at_once
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs import Destination, output_folder, peek_at_folder
from pointworld_assets.outputs.description import Description
from pointworld_assets.outputs.folder import ALL_CHUNKS, Chunk, OutputFolder, describe_removed
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.confidence import NOT_THE_PAPERS_SPLIT, restore_confidence
from pointworld_assets.steps.release import package_parts
from pointworld_assets.subsets.choice import FAILED, MissingIds, Request
from pointworld_assets.subsets.condition import Candidates
from pointworld_assets.subsets.part import ShardPart, SubsetFacts, SubsetShard, unwanted_clips
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import is_paper_split, overlapping_test_clips
from pointworld_assets.tables.sql import describe_gaps, versions_read
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.records import FORMAT
from pointworld_assets.workspace.text import Listener, some_of
from pointworld_assets.workspace.workers import R

Measured = dict[str, list[Row]]
_CATALOG_FIRST = "Catalog the shards first, with `run --find ... --keep tables`."
MOST_LISTED_MISSING = 600_000
"""More than the release has clips."""
Report = dict[str, Any]


@dataclass
class SubsetWork:
    route: Route
    request: Request
    out: OutputFolder
    shards: dict[str, SubsetShard]
    own: list[str]
    """The shards of this chunk."""
    workers: int

    def plan(self, confidence: bool) -> Plan:
        project, condition, notes = self.route.project, self.request.condition, []
        waits = bool(condition and not condition.is_local and not self._decide({}))
        prices = [self.shards[shard_id].price() for shard_id in self.own]
        if waits:
            notes.append("The condition compares clips, so all candidates wait on disk until the last is judged.")
        if condition and any(price.fetch_bytes for price in prices):
            notes.append("Episodes that are not judged yet are counted whole, so the condition may keep less.")
        return Plan(
            project,
            "subset",
            [*prices, *([price_confidence(project, self.out)] if confidence else [])],
            None if self.out.uploads else self.out.root,
            len(prices) if waits else shards_at_once(project, self.workers),
            uploads=self.out.uploads or waits,
            notes=notes,
        )

    def decide_condition(self, plan: Plan) -> None:
        """For a condition that compares clips: judge and measure every shard's candidates, then try it on all."""
        if self.request.meeting is None and plan.shortfalls:
            raise PointWorldError(f"{plan.shortfalls[0]} {plan.notes[0]} {_CATALOG_FIRST}")

        def prepare(shard_id: str, price: Price) -> tuple[Measured, int | None, str | None]:
            try:
                with self.route.reserving(shard_id, price.passing_bytes if self.request.meeting is None else 0):
                    return dict(self.shards[shard_id].candidates().measured), self.route.fetched.get(shard_id), None
            except (PointWorldError, OSError) as error:
                return {}, None, explain(error)

        queue, measured, failed = self._queue(plan), {}, False
        for shard_id, (rows, fetched, failure) in self._work_off(queue, plan, prepare):
            measured[shard_id] = rows
            self.route.fetched |= {} if fetched is None else {shard_id: fetched}
            if failure:  # Without this shard the condition cannot be decided.
                queue.stop(f"{shard_id} failed: {failure}")
                failed = True
        if failed or queue.held_back or not self._decide(measured):
            raise PointWorldError(f"{queue.cause} What was fetched waits in retired/, and is not downloaded again.")
        plan.prices = [self.shards[shard_id].price() for shard_id in self.own]

    def fill(self, plan: Plan) -> Iterator[tuple[str, ShardPart]]:
        """Yields each shard as it ends."""

        def fill(shard_id: str, price: Price) -> tuple[ShardPart, Counter[str]]:
            before = self.out.removed.copy()
            filled = self.shards[shard_id].fill(price)
            removed, self.out.removed = self.out.removed - before, before  # This may be another process.
            return filled, removed

        queue = self._queue(plan)
        for shard_id, (filled, removed) in self._work_off(queue, plan, fill):
            self.out.removed += removed
            if filled.stops_downloads:
                queue.stop(filled.stops_downloads)
            yield shard_id, filled
        yield from ((held.shard_id, self.shards[held.shard_id].fail(f"{held.error}")) for held in queue.held_back)

    def _queue(self, plan: Plan) -> ShardQueue:
        return ShardQueue(self.route.project, self.own, plan.downloads)

    def _work_off(self, queue: ShardQueue, plan: Plan, work: Callable[[str, Price], R]) -> Iterator[tuple[str, R]]:
        prices = {price.shard_id: price for price in plan.prices}

        def in_worker(shard_id: str, listener: Listener) -> R:
            self.route.project.listener = listener
            return work(shard_id, prices[shard_id])

        busy = sum(bool(price.fetch_bytes or price.keep_bytes or price.passing_bytes) for price in plan.prices)
        workers = min(self.workers, busy)
        return queue.work_off(in_worker, workers if workers > 1 else 0)

    def _decide(self, measured: dict[str, Measured]) -> bool:
        """Try a condition that is not local, if all that it needs is known."""
        condition, candidates = self.request.condition, []
        assert condition
        for shard_id, shard in self.shards.items():
            judged, rows = self.route.predict(shard_id, shard.episodes), measured.get(shard_id, {})
            if judged and all(step.name in rows for step in condition.unmeasured(judged)):
                candidates.append(Candidates(judged, shard.episodes, rows))
            elif shard_id not in self.own:
                raise UsageError(f"The condition compares clips, so a chunk cannot decide it alone. {_CATALOG_FIRST}")
        if len(candidates) < len(self.shards):
            return False
        self.request.meeting, self.request.gaps = condition.decide(candidates)
        return True


def make_subset(
    project: Project,
    request: Request,
    place: Destination,
    layout: Layout = "wds",
    chunk: Chunk = ALL_CHUNKS,
    on_shard: Callable[[Report], None] = lambda report: None,
    defined: bool = False,
    confidence: bool = False,
    workers: int = 1,
) -> Report:
    project.trajectories.validate()
    project.fetch_split()
    if not request.entries:
        _require_clips_to_retire(project, request, place)
    out = output_folder(project.home, place, SUBSET, chunk)
    out.claim(request.command(layout, out.address), layout, defined)
    request.notes += project.fetch_instructions() + _confidence_notes(project, confidence)
    work, unknown = _divide(project, request, layout, out, chunk, workers)
    work.route.announce(plan := work.plan(confidence))
    if request.condition and not request.condition.is_local:
        work.decide_condition(plan)
    _remove_other_parts(work, chunk)
    done = {}
    for shard_id, done[shard_id] in work.fill(plan):
        on_shard(_shard_report(shard_id, done[shard_id]))
    if plan.downloads and project.home.writable:
        roll_up(project)
    if confidence:
        restore_confidence(project, out)
    with out.lock(REPORT):
        return _finish(work, done, unknown, layout, chunk)


def plan_subset(
    project: Project,
    request: Request,
    place: Destination | None,
    layout: Layout = "wds",
    chunk: Chunk = ALL_CHUNKS,
    confidence: bool = False,
    workers: int = 1,
) -> Plan:
    """The plan that `make_subset` would announce and carry out."""
    if not request.entries:
        _require_clips_to_retire(project, request, place)
    with peek_at_folder(project.home, place, SUBSET) as out:
        work, unknown = _divide(project, request, layout, out, chunk, workers)
        plan = work.plan(confidence)
    plan.notes[:0] = [*request.notes, *([f"{len(unknown)} ids are not in the release."] if len(unknown) else [])]
    plan.notes += describe_gaps(request.gaps) + _confidence_notes(project, confidence)
    return plan


def _require_clips_to_retire(project: Project, request: Request, place: Destination | None) -> None:
    """A request for nothing is taken for a mistake, unless the gate has refused what its folder holds."""
    with peek_at_folder(project.home, place, SUBSET) as out:
        if not refused_in(out, (Shard(project, part) for part in out.parts() if part in project.manifest.entries)):
            raise PointWorldError(request.why_empty)


def _divide(
    project: Project, request: Request, layout: Layout, out: OutputFolder, chunk: Chunk, workers: int
) -> tuple[SubsetWork, MissingIds]:
    """The work by shard, and the ids that belong to none."""
    wanted, unknown, route = defaultdict(list), MissingIds(MOST_LISTED_MISSING), Route(project, out)
    for entry in request.entries:
        parsed = parse_id(entry)
        if parsed and parsed.episode in project.manifest.shard_by_episode:
            wanted[project.manifest.shard_by_episode[parsed.episode]].append(entry)
        else:
            unknown.add(entry, "unknown episode", None if parsed else "it is not a clip id or episode uuid")
    room, total = MOST_LISTED_MISSING - len(unknown.listed), sum(map(len, wanted.values()))
    shards = {
        shard_id: SubsetShard(route, shard_id, names, request, layout, out, chunk, max(1, room * len(names) // total))
        for shard_id, names in sorted(wanted.items())
    }
    own = chunk.shards({shard_id: project.manifest.entries[shard_id].packed_bytes for shard_id in wanted})
    return SubsetWork(route, request, out, shards, own, workers), unknown


def _confidence_notes(project: Project, confidence: bool) -> list[str]:
    if confidence:
        package_parts(project, project.release.facts.files, CONFIDENCE)  # Its absence is told before the downloads.
    return [NOT_THE_PAPERS_SPLIT] if confidence and not is_paper_split(project.home) else []


def _remove_other_parts(work: SubsetWork, chunk: Chunk) -> None:
    """Other chunks' shards stay, unless the folder is one chunk's own and they have gone to another."""
    out, project, parts = work.out, work.route.project, work.out.parts()
    writers = {Chunk(*receipt.facts["chunk"]) for receipt in parts.values() if receipt}
    is_shared = len(writers) != 1 or any(w == ALL_CHUNKS or (w.of == chunk.of and w != chunk) for w in writers)
    for shard_id in parts:
        if shard_id not in work.shards or not (is_shared or shard_id in work.own):
            out.remove_part(shard_id, unwanted_clips(project, work.request, out, shard_id))
        if shard_id not in work.shards:
            work.route.release(shard_id)


def _finish(work: SubsetWork, done: dict[str, ShardPart], unknown: MissingIds, layout: Layout, chunk: Chunk) -> Report:
    """Describe what this chunk has written, and what others have."""
    out, request, project = work.out, work.request, work.route.project
    failed = any(item["reason"] == FAILED for filled in done.values() for item in filled.facts.missing)
    all_have_run = chunk.of > 1 and not failed and out.finish_chunk(digest_value([sorted(request.entries), layout]))
    out.refresh()
    for shard_id, shard in work.shards.items():
        if shard_id not in done and (receipt := shard.finished()):
            done[shard_id] = ShardPart(receipt.facts_as(SubsetFacts), receipt.size)
    pending = sorted(work.shards.keys() - done.keys())
    if chunk.number and (pending or len(done) == len(work.own)):  # One chunk reports them, so that reports add up.
        unknown = MissingIds(0)
    done = dict(sorted(done.items()))
    report = _report(project, request, layout, [_shard_report(*item) for item in done.items()], unknown)
    report |= out.removed
    report["notes"] += describe_removed(out.removed)
    if pending:
        report["notes"].append(f"The subset is whole once the other chunks have written their {len(pending)} shards.")
    counts = {
        "clips": f"{report['found']}, of which {report['test_clips']} are test clips",
        "missing": f"{report['expected'] - report['found']} (report.json lists them)",
    }
    description = Description(
        "A subset of PointWorld-DROID",
        request.described() | {f"table {name}": edition for name, edition in report["tables"].items()} | counts,
        project.provenance(filled.facts.revision or project.release.revision for filled in done.values()),
        project.licences(),
        (row for shard_id, filled in done.items() for row in work.shards[shard_id].rows(filled.facts.clips)),
        project.tables.instructions,
        report,
    )
    out.finish(description, whole=not (failed or pending))
    if pending and all_have_run:
        raise PointWorldError(
            f"Every chunk has run, but {out.address} lacks {some_of(pending)}: the catalog or the request changed "
            "between the chunks, so they do not cover one choice. Run the other chunks again."
        )
    return report


def _shard_report(shard_id: str, filled: ShardPart) -> Report:
    facts, labels = filled.facts, filled.facts.clips
    return {
        "shard_id": shard_id,
        "skipped": filled.skipped,
        "expected": len(labels) + len(facts.missing) + sum(facts.unlisted.values()),
        "found": len(labels),
        "test_clips": sum(label == "test" for label in labels.values()),
        "test_clips_sharing_frames_with_train": overlapping_test_clips(labels),
        "missing": facts.missing,
        "missing_unlisted": facts.unlisted,
        "bytes": filled.size,
        "seconds": round(facts.seconds, 3),
        **facts.model_dump(include={"revision", "fetched_bytes", "passed_over", "no_value", "share_to_pass"}),
    }


def _report(project: Project, request: Request, layout: Layout, shards: list[Report], unknown: MissingIds) -> Report:
    summed = ("found", "test_clips", "test_clips_sharing_frames_with_train", "bytes", "fetched_bytes", "seconds")
    gaps = sum((Counter(shard["no_value"]) for shard in shards), Counter(request.gaps))
    notes = [*request.notes, *describe_gaps(gaps)]
    if request.condition and (passed_over := sum(shard["passed_over"] for shard in shards)):
        notes.append(f"{passed_over} of their clips do not meet {request.condition.sql!r}.")
    if shares := [share for shard in shards if 0 < (share := shard["share_to_pass"] or 0) < 1]:
        notes.append(
            f"Misfits block {len(shares)} shards. Their chosen clips wait in retired/, and --misfit-share "
            f"{max(shares):g} lets those that fit through with no download."
        )
    return {
        "format": FORMAT,
        "revision": project.release.revision,
        "output": layout,
        "chosen_by": request.chosen_by,
        "tables": versions_read(project.tables, request.sql),
        "no_value": gaps,
        "notes": notes,
        "expected": sum(shard["expected"] for shard in shards) + len(unknown),
        **{name: round(sum(shard[name] for shard in shards), 3) for name in summed},
        "missing": unknown.listed + [item for shard in shards for item in shard["missing"]],
        "missing_unlisted": sum((Counter(shard["missing_unlisted"]) for shard in shards), Counter(unknown.unlisted)),
        "shards": shards,
    }
