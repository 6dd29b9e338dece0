"""Plans a subset, has its shards written side by side, and reports on it."""

from collections import defaultdict
from dataclasses import dataclass

from pointworld_assets.clips.known_folders import REPORT, SUBSET, Layout
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.droid.ids import parse_id
from pointworld_assets.droid.manifest import CONFIDENCE, PASSED_OVER
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.status import refused_at
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs import Destination, output_folder, peek_at_folder
from pointworld_assets.outputs.description import Report
from pointworld_assets.outputs.folder import ALL_CHUNKS, Chunk, OutputFolder
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.confidence import NOT_THE_PAPERS_SPLIT, restore_confidence
from pointworld_assets.steps.release import package_parts
from pointworld_assets.subsets.choice import FAILED, MissingIds
from pointworld_assets.subsets.part import ShardPart, SubsetFacts, SubsetShard, unwanted_clips
from pointworld_assets.subsets.report import build_report, commonest_instructions, describe_subset
from pointworld_assets.subsets.request import Request
from pointworld_assets.subsets.work import SubsetWork
from pointworld_assets.tables.splits import PAPER_TEST_CLIPS, is_paper_split
from pointworld_assets.tables.sql import describe_gaps, versions_read
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.files import digest_value
from pointworld_assets.workspace.text import some_of

MOST_LISTED_MISSING = 600_000
"""More than the release has clips."""


@dataclass
class HomeSubset:
    """A subset of the home's release. Like every writer of an output folder, it has `plan` and `write`."""

    project: Project
    request: Request
    layout: Layout = "wds"
    chunk: Chunk = ALL_CHUNKS
    confidence: bool = False
    workers: int = 1

    def plan(self, place: Destination | None) -> Plan:
        """The plan that `write` would announce and carry out."""
        project, request = self.project, self.request
        self._require_work(place)
        with peek_at_folder(project.home, place, SUBSET) as out:
            work, unknown = self._divide(out)
            plan = work.plan(self.confidence)
        request.notes += project.fetch_instructions()
        plan.matches = commonest_instructions(request, project.tables.instructions)
        plan.notes[:0] = [*request.notes, *([f"{len(unknown)} ids are not in the release."] if len(unknown) else [])]
        plan.notes += describe_gaps(request.gaps) + self._confidence_notes()
        return plan

    def write(self, place: Destination, defined: bool = False) -> Report:
        project, request = self.project, self.request
        project.trajectories.validate()
        project.fetch_split()
        self._require_work(place)
        out = output_folder(project.home, place, SUBSET, self.chunk)
        out.claim(request.command(self.layout, out.address), self.layout, defined)
        request.notes += project.fetch_instructions() + self._confidence_notes()
        work, unknown = self._divide(out)
        chosen_by = versions_read(project.tables, request.sql, with_rows=False)
        work.route.announce(plan := work.plan(self.confidence))  # Before a download, this loads the measurements' code.
        read = (own for name, own in project.tables.own.items() if name in chosen_by)
        if not request.condition and any(map(project.tables.outdated_rows, read)):
            request.notes.append(
                "Warning: a measurement has a new version, and its old values chose these clips. "
                "Run this command again once the new ones are stored."
            )
        downloads, compares = plan.downloads, request.condition and not request.condition.is_local
        if compares:
            work.decide_condition(plan)
        done = work.draw_limit() if request.quota.limit else {}
        if compares or request.quota.limit:
            plan.prices = work.prices(shard_id for shard_id in work.own if shard_id not in done)
        _remove_other_parts(work)
        sizes = {shard_id: project.manifest.entries[shard_id].packed_bytes for shard_id in work.own}
        for shard_id, part in work.fill(plan):
            done[shard_id] = part
            project.progress("all shards")(sum(sizes[one] for one in done), sum(sizes.values()))
        if downloads and project.home.writable:
            roll_up(project)
        if self.confidence:
            restore_confidence(project, out)
        with out.lock(REPORT):
            return _finish(work, done, unknown, self.layout)

    def _require_work(self, place: Destination | None) -> None:
        """A request for nothing is taken for a mistake, unless its folder holds refused clips to retire."""
        if not self.request.entries and not refused_at(self.project, place, SUBSET):
            raise PointWorldError(self.request.why_empty)

    def _divide(self, out: OutputFolder) -> tuple[SubsetWork, MissingIds]:
        """The work by shard, and the ids that belong to none."""
        wanted, unknown, route = defaultdict(list), MissingIds(MOST_LISTED_MISSING), Route(self.project, out)
        for entry in self.request.entries:
            parsed = parse_id(entry)
            if parsed and (shard_id := self.project.shard_ids.get(parsed.episode)):
                wanted[shard_id].append(entry)
            else:
                unknown.add(entry, "unknown episode", None if parsed else "it is not a clip id or episode uuid")
        left_out = {shard_id: wanted.pop(shard_id) for shard_id in self.request.excluded_shards & wanted.keys()}
        room, total = MOST_LISTED_MISSING - len(unknown.listed), sum(map(len, wanted.values()))
        shards = {}
        for shard_id, names in sorted(wanted.items()):
            most_missing = max(1, room * len(names) // total)
            shards[shard_id] = SubsetShard(
                route, shard_id, names, self.request, self.layout, out, self.chunk, most_missing
            )
        return SubsetWork(route, self.request, out, shards, self.chunk, self.workers, left_out), unknown

    def _confidence_notes(self) -> list[str]:
        if not self.confidence:
            return []
        package_parts(self.project, self.project.release.facts.files, CONFIDENCE)  # An absence is told early.
        return [] if is_paper_split(self.project.home) else [NOT_THE_PAPERS_SPLIT]


def _remove_other_parts(work: SubsetWork) -> None:
    """Remove the shards that are no longer chosen. If one chunk alone writes here, also those that others now own."""
    out, project, parts, chunk = work.out, work.route.project, work.out.parts(), work.chunk
    writers = {Chunk(*receipt.facts["chunk"]) for receipt in parts.values() if receipt}
    is_shared = len(writers) != 1 or any(w == ALL_CHUNKS or (w.of == chunk.of and w != chunk) for w in writers)
    own = set(work.own)
    for shard_id in parts:
        if shard_id in work.request.excluded_shards:  # Its package may be lost for good, so its clips are only retired.
            out.remove_part(shard_id)
        elif shard_id not in work.shards or not (is_shared or shard_id in own):
            # A limit did not need this shard. That is the request's doing, unless the gate refuses it in any case.
            unopened = work.request.quota.limit and shard_id not in work.shards and shard_id in project.manifest.entries
            held = out.clips(shard_id) if unopened else set()
            passed_over = held.difference(Shard(project, shard_id).verdict.refused(held)) if held else held
            out.remove_part(shard_id, unwanted_clips(project, work.request, out, shard_id, passed_over))
        if shard_id not in work.shards:
            work.route.release(shard_id)


def _finish(work: SubsetWork, done: dict[str, ShardPart], unknown: MissingIds, layout: Layout) -> Report:
    """Describe what this chunk has written, and what others have."""
    out, request, project, chunk = work.out, work.request, work.route.project, work.chunk
    failed = any(item["reason"] == FAILED for filled in done.values() for item in filled.facts.missing)
    all_have_run = False
    if chunk.of > 1 and not failed:
        choice = [sorted(request.entries), request.wording, layout, *sorted(request.excluded_shards)]
        all_have_run = out.finish_chunk(digest_value(choice))
    else:
        out.refresh()
    for shard_id, shard in work.shards.items():
        if shard_id not in done and (receipt := shard.finished()):
            done[shard_id] = ShardPart(receipt.facts_as(SubsetFacts), receipt.size)
    pending = sorted(work.shards.keys() - done.keys())
    if chunk.number and (pending or len(done) == len(work.own)):  # One chunk reports them, so that reports add up.
        unknown = MissingIds(0)
    done = dict(sorted(done.items()))
    stated = {"revision": project.release.revision, "tables": versions_read(project.tables, request.sql)}
    report = build_report(request, done, unknown, whole=not (failed or pending), output=layout, **stated)
    if is_paper_split(project.home):
        share = f"{report['test_clips']:,} of the paper's {PAPER_TEST_CLIPS:,} test clips"
        is_short = report["test_clips"] < PAPER_TEST_CLIPS
        report["notes"].append(f"It holds {share}" + (", so a score on it is not the paper's." if is_short else "."))
    restored = filter(None, (StoredShard(project.home, project.manifest.entry(one)).restored for one in done))
    if count := sum(len(facts.passed_over) for facts in restored):
        report["notes"].append(f"{count} {PASSED_OVER}.")
    if pending:
        report["notes"].append(f"The subset is whole once the other chunks have written their {len(pending)} shards.")
    description = describe_subset(
        request,
        report,
        project.provenance(part.facts.revision or project.release.revision for part in done.values()),
        project.licences(),
        (row for shard_id, part in done.items() for row in work.shards[shard_id].rows(part.facts.clips)),
        project.tables.instructions,
    )
    out.finish(description, whole=not (failed or pending))
    if pending and all_have_run:
        raise PointWorldError(
            f"Every chunk has run, but {out.address} lacks {some_of(pending)}: the catalog or the request changed "
            "between the chunks, so they do not cover one choice. Run them again, with the same arguments."
        )
    return report
