"""A subset: chosen clips as a training folder or as flows files, with a report."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from pointworld_assets.clips.bucket_folder import BucketFolder
from pointworld_assets.clips.folders import REPORT, SUBSET, Layout, claim_folder, finish_folder, peek_at_folder
from pointworld_assets.clips.removal import withdraw_from_subset
from pointworld_assets.curation.choice import FAILED, Absences, Missing
from pointworld_assets.curation.description import fetch_instructions, stage_description
from pointworld_assets.curation.request import Request
from pointworld_assets.curation.subset_shard import Filled, SubsetFacts, SubsetShard
from pointworld_assets.curation.subset_work import SubsetWork
from pointworld_assets.droid.ids import SHARD, parse_id
from pointworld_assets.droid.manifest import CONFIDENCE
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.table_versions import versions_read
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.fetching.route import Route
from pointworld_assets.steps.catalog import roll_up
from pointworld_assets.steps.confidence import NOT_THE_PAPERS_SPLIT, restore_confidence
from pointworld_assets.steps.release import package_parts
from pointworld_assets.tables.conditions import describe_gaps
from pointworld_assets.tables.splits import is_paper_split, overlapping_test_clips
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.transfer.buckets import BucketPath
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import FORMAT, Record
from pointworld_assets.workspace.store import Store

MOST_CHUNKS = 100_000
MOST_LISTED_MISSING = 600_000
"""More than the release has clips."""
Report = dict[str, Any]


class Share(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Share":
        """0/N and N/N are one chunk, so that counting from 0 and from 1 both cover everything once."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match or not 0 < int(match[2]) <= MOST_CHUNKS or int(match[1]) > int(match[2]):
            raise UsageError(f"--chunk cannot be {text!r}. Write I/N with I from 1 to N, or from 0 to N-1.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def shards(self, sizes: dict[str, int]) -> list[str]:
        """Largest first, each to the chunk that has the fewest bytes so far."""
        loads, own = [0] * min(self.of, len(sizes)), []
        for shard_id in sorted(sizes, key=lambda name: (-sizes[name], name)):
            lightest = loads.index(min(loads))
            loads[lightest] += sizes[shard_id]
            own += [shard_id] if lightest == self.number else []
        return sorted(own)


WHOLE = Share()


class _Results(Record):
    """What one chunk found. Those of the chunks that share a folder add up to its report."""

    request: str
    shards: dict[str, Report]
    unknown: list[Missing]
    unlisted: dict[str, int] = Field(default_factory=dict)


def make_subset(
    project: Project,
    request: Request,
    folder: Path | BucketPath,
    output: Layout = "wds",
    chunk: Share = WHOLE,
    on_shard: Callable[[Report], None] = lambda report: None,
    defined: bool = False,
    confidence: bool = False,
    workers: int = 1,
) -> Report:
    project.trajectories.validate()
    project.fetch_split()
    out = claim_folder(project.home, folder, SUBSET, defined, chunk.number)
    for split in SPLITS if output == "wds" else ():
        (out.root / split).mkdir(exist_ok=True)
    request.notes += fetch_instructions(project) + _confidence_notes(project, confidence)
    work, unknown = _divide(Route(project, out), request, output, out, chunk, workers)
    plan, wanted = work.plan(confidence), work.shards
    work.route.announce(plan)
    if request.condition and not request.condition.is_local:
        work.decide_condition(plan)
    narrowing = filter(None, [request.condition and request.condition.sql, sorted(request.excluded)])
    digest = digest_value([sorted(request.entries), output, chunk.of, *narrowing])
    results = _Results(request=digest, shards={}, unknown=[])
    if chunk.number == 0:
        results.unknown, results.unlisted = unknown.listed, unknown.unlisted
    # A report of an earlier request must not outlive the files that it describes.
    out.withdraw(REPORT, REPORT)
    out.delete(os.path.relpath(out.receipt_path(REPORT, f"results.{chunk.number}"), out.root))
    _withdraw_unwanted(work, chunk)
    for shard_id, filled, seconds in work.fill(plan):
        results.shards[shard_id] = _shard_report(shard_id, filled, seconds)
        on_shard(results.shards[shard_id])
    if plan.downloads and project.home.writable:
        roll_up(project)
    out.save_record(REPORT, f"results.{chunk.number}", results)
    if isinstance(out, BucketFolder):  # Other workers and chunks have written to it.
        out.refresh()
    with out.lock(REPORT):
        results = _with_other_chunks(out, results, wanted)
        report = _report(project, results, output, request)
        if isinstance(out, BucketFolder) and (pending := len(wanted) - len(results.shards)):
            # No lock reaches across machines there, so only the chunk that ends last writes the report.
            report["notes"].append(f"{out.address} is whole once the other chunks have written their {pending} shards.")
            return report
        _publish_report(project, out, report, results.request, request)
    if confidence:
        restore_confidence(project, out)
    if not any(item["reason"] == FAILED for item in report["missing"]):
        finish_folder(project.home, out, SUBSET)
    return report


def plan_subset(
    project: Project,
    request: Request,
    folder: Path | BucketPath | None,
    output: Layout = "wds",
    chunk: Share = WHOLE,
    confidence: bool = False,
    workers: int = 1,
) -> Plan:
    """The plan that `make_subset` would announce and carry out."""
    with peek_at_folder(folder, SUBSET) as out:
        work, unknown = _divide(Route(project, out), request, output, out, chunk, workers)
        plan = work.plan(confidence)
    plan.output = plan.output if isinstance(folder, Path) else None
    count = len(unknown.listed) + unknown.unlisted.total()
    plan.notes[:0] = [*request.notes, *([f"{count} ids are not in the release."] if count else [])]
    plan.notes += describe_gaps(request.gaps) + _confidence_notes(project, confidence)
    return plan


def _divide(
    route: Route, request: Request, output: Layout, out: Store, chunk: Share, workers: int
) -> tuple[SubsetWork, Absences]:
    """The work by shard, and the ids that belong to none."""
    wanted, unknown = _group(route.project, request.entries)
    room, total = MOST_LISTED_MISSING - len(unknown.listed), sum(map(len, wanted.values()))
    shards = {
        shard_id: SubsetShard(
            route, shard_id, names, request, output, out, (chunk.number, chunk.of), max(1, room * len(names) // total)
        )
        for shard_id, names in sorted(wanted.items())
    }
    own = chunk.shards({shard_id: route.project.manifest.entries[shard_id].packed_bytes for shard_id in wanted})
    return SubsetWork(route, request, out, shards, own, workers), unknown


def _withdraw_unwanted(work: SubsetWork, chunk: Share) -> None:
    out, route = work.out, work.route
    for shard_id in (scope for scope in out.scopes() if re.fullmatch(SHARD, scope) and scope not in work.own):
        with route.project.home.lock(shard_id), out.lock(shard_id):
            receipt = out.receipt(shard_id, SUBSET)
            index, count = receipt.facts_as(SubsetFacts).chunk if receipt else (None, None)
            # It stays only as the work of another of these chunks, which then share the folder.
            if shard_id not in work.shards or count != chunk.of or index == chunk.number:
                withdraw_from_subset(route.home, out, shard_id, work.request.lists)
            if shard_id not in work.shards:
                route.release(shard_id)


def _confidence_notes(project: Project, confidence: bool) -> list[str]:
    if confidence:
        package_parts(project, project.release.facts.files, CONFIDENCE)  # Its absence is told before the downloads.
    return [NOT_THE_PAPERS_SPLIT] if confidence and not is_paper_split(project.home) else []


def _group(project: Project, entries: list[str]) -> tuple[dict[str, list[str]], Absences]:
    """`entries` are in their published spelling."""
    wanted, unknown = defaultdict(list), Absences(MOST_LISTED_MISSING)
    for entry in entries:
        parsed = parse_id(entry)
        if parsed and parsed.episode in project.manifest.shard_by_episode:
            wanted[project.manifest.shard_by_episode[parsed.episode]].append(entry)
        else:
            unknown.add(entry, "unknown episode", None if parsed else "it is not a clip id or episode uuid")
    return wanted, unknown


def _shard_report(shard_id: str, filled: Filled, seconds: float) -> Report:
    labels = filled.facts.clips
    return {
        "shard_id": shard_id,
        "revision": filled.facts.revision,
        "skipped": filled.skipped,
        "fetched_bytes": filled.facts.fetched_bytes,
        "expected": len(labels) + len(filled.facts.missing) + sum(filled.facts.unlisted.values()),
        "found": len(labels),
        "passed_over": filled.facts.passed_over,
        "no_value": filled.facts.no_value,
        "test_clips": sum(label == "test" for label in labels.values()),
        "test_clips_sharing_frames_with_train": overlapping_test_clips(labels),
        "missing": filled.facts.missing,
        "missing_unlisted": filled.facts.unlisted,
        "share_to_pass": filled.facts.share_to_pass,
        "bytes": filled.size,
        "seconds": round(seconds, 3),
    }


def _with_other_chunks(out: Store, own: _Results, wanted: Collection[str]) -> _Results:
    merged = _Results(request=own.request, shards={}, unknown=[])
    # Format 1 began with one record for all, `results.merged`, which the chunks' own overrule.
    paths = sorted((out.receipts / REPORT).glob("results.*.json"), reverse=True)
    for results in (*map(_Results.load_if_sound, paths), own):
        if results and results.request == own.request:
            merged.shards |= {name: shard for name, shard in results.shards.items() if name in wanted}
            merged.unknown, merged.unlisted = results.unknown or merged.unknown, results.unlisted or merged.unlisted
    return merged


def _report(project: Project, results: _Results, output: Layout, request: Request) -> Report:
    shards = [results.shards[shard_id] for shard_id in sorted(results.shards)]
    summed = ("found", "test_clips", "test_clips_sharing_frames_with_train", "bytes", "fetched_bytes", "seconds")
    gaps = sum((Counter(shard.get("no_value")) for shard in shards), Counter(request.gaps))
    notes = [*request.notes, *describe_gaps(gaps)]
    if request.condition and (passed_over := sum(shard.get("passed_over", 0) for shard in shards)):
        notes.append(f"{passed_over} of their clips do not meet {request.condition.sql!r}.")
    if shares := [share for shard in shards if 0 < (share := shard.get("share_to_pass") or 0) < 1]:
        notes.append(
            f"Misfits block {len(shares)} shards. Their chosen clips wait in retired/, and --misfit-share "
            f"{max(shares):g} lets those that fit through with no download."
        )
    return {
        "format": FORMAT,
        "revision": project.release.revision,
        "output": output,
        "chosen_by": request.chosen_by,
        "tables": versions_read(project, request.sql),
        "no_value": gaps,
        "notes": notes,
        "expected": sum(shard["expected"] for shard in shards) + len(results.unknown) + sum(results.unlisted.values()),
        **{name: round(sum(shard[name] for shard in shards), 3) for name in summed},
        "missing": results.unknown + [item for shard in shards for item in shard["missing"]],
        "missing_unlisted": sum(
            (Counter(shard.get("missing_unlisted")) for shard in shards), Counter(results.unlisted)
        ),
        "shards": shards,
    }


def _publish_report(project: Project, out: Store, report: Report, digest: str, request: Request) -> None:
    with out.staging(REPORT) as staging:
        stage_description(project, out, staging, report, request)
        for licence in project.release.licences(project.home):
            staging.write(licence.name, licence.read_bytes())
        staging.write("report.json", to_json(report, indent=1))
        out.publish(REPORT, REPORT, staging, {"request": digest})
