"""A subset: chosen clips as a training folder or as flows files, with a report."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.catalog.splits import overlapping_test_clips
from pointworld_assets.catalog.sql import clips_where
from pointworld_assets.catalog.verdicts import lets_through
from pointworld_assets.curation.subset_shard import ShardShare, misfit_found, missing
from pointworld_assets.pipeline.derived import REPORT, SUBSET, subset_globs
from pointworld_assets.pipeline.folders import Layout, claim_folder
from pointworld_assets.pipeline.graph import STEPS
from pointworld_assets.pipeline.project import Project
from pointworld_assets.pipeline.state import ShardState
from pointworld_assets.release.ids import SHARD, Id, parse_id
from pointworld_assets.training.layout import SPLITS
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.records import FORMAT, Record
from pointworld_assets.workspace.store import Inputs, Receipt, Store

CODE_VERSION = 1
FAILED = "shard failed"
MOST_CHUNKS = 100_000
Report = dict[str, Any]


class Chunk(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Chunk":
        """0/N and N/N are one chunk, so that counting from 0 and from 1 both cover everything once."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match or not 0 < int(match[2]) <= MOST_CHUNKS or int(match[1]) > int(match[2]):
            raise UsageError(f"--chunk cannot be {text!r}. Write I/N with I from 1 to N, or from 0 to N-1.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def share(self, sizes: dict[str, int]) -> list[str]:
        """Largest first, each to the chunk that has the fewest bytes so far."""
        loads, own = [0] * min(self.of, len(sizes)), []
        for shard_id in sorted(sizes, key=lambda name: (-sizes[name], name)):
            lightest = loads.index(min(loads))
            loads[lightest] += sizes[shard_id]
            own += [shard_id] if lightest == self.number else []
        return sorted(own)


WHOLE = Chunk()


class _Results(Record):
    """What the runs for one request have found so far. Chunks that share a folder add to it."""

    request: str
    shards: dict[str, Report]
    unknown: list[dict[str, Any]]


def entries_where(project: Project, condition: str) -> list[str]:
    rows = clips_where(project.home.table_files, condition, "clip_id", "usable", "split")
    entries = [clip_id for clip_id, usable, split in rows if usable and split != "excluded"]
    if not entries:
        raise PointWorldError(
            f"No usable clip in the catalog meets {condition!r}. It covers the shards that have been run."
        )
    return entries


def make_subset(
    project: Project,
    entries: list[str],
    folder: Path,
    output: Layout = "wds",
    chunk: Chunk = WHOLE,
    on_shard: Callable[[Report], None] = lambda report: None,
) -> Report:
    wanted, unknown = _group(project, entries)
    project.trajectories.validate()
    project.fetch_split()
    out = claim_folder(project.home, folder, SUBSET)
    for split in SPLITS if output == "wds" else ():
        (out.root / split).mkdir(exist_ok=True)
    own = chunk.share({shard_id: project.manifest.entries[shard_id].packed_bytes for shard_id in wanted})
    request = digest_value([sorted(entries), output, chunk.of])
    results = _Results(request=request, shards={}, unknown=unknown if chunk.number == 0 else [])
    # A report of an earlier request must not outlive the files that it describes.
    out.withdraw(REPORT, REPORT)
    for shard_id in (scope for scope in out.scopes() if re.fullmatch(SHARD, scope) and scope not in own):
        with out.lock(shard_id):
            receipt = out.receipt(shard_id, SUBSET)
            index, count = receipt.facts["chunk"] if receipt else (None, None)
            # It stays only as the work of another of these chunks, which then share the folder.
            if shard_id not in wanted or count != chunk.of or index == chunk.number:
                out.withdraw(shard_id, SUBSET, subset_globs(shard_id))
    for shard_id in own:
        results.shards[shard_id] = _shard(project, shard_id, wanted[shard_id], output, out, chunk)
        on_shard(results.shards[shard_id])
    return _publish_report(project, out, results, output)


def _group(project: Project, entries: list[str]) -> tuple[dict[str, list[Id]], list[dict[str, Any]]]:
    wanted, unknown = defaultdict(list), []
    for entry in entries:
        parsed = parse_id(entry)
        if parsed and parsed.episode in project.manifest.shard_by_episode:
            wanted[project.manifest.shard_by_episode[parsed.episode]].append(parsed)
        else:
            unknown.append(missing(entry, "unknown episode", None if parsed else "it is not a clip id or episode uuid"))
    return wanted, unknown


def _shard(project: Project, shard_id: str, wanted: list[Id], output: Layout, out: Store, chunk: Chunk) -> Report:
    began = time.monotonic()
    report: Report = {"shard_id": shard_id, "skipped": False}
    try:
        with project.home.lock(shard_id), out.staging(shard_id) as staging:
            state = ShardState(project, shard_id, flows_optional=True)
            inputs, receipt = _inputs(state, wanted, output), out.receipt(shard_id, SUBSET)
            if receipt and not out.why_outdated(receipt, inputs) and not _worth_redoing(project, receipt):
                report["skipped"] = True
                if receipt.facts["chunk"] != list(chunk):
                    receipt.facts["chunk"] = list(chunk)
                    out.save_record(shard_id, SUBSET, receipt)
            else:
                facts = ShardShare(state, wanted, output, out).stage(staging) | {"chunk": list(chunk)}
                inputs = _inputs(state, wanted, output)  # Judging may have found a misfit.
                receipt = out.publish(shard_id, SUBSET, staging, inputs, facts, owns=subset_globs(shard_id))
        labels, absent, size = receipt.facts["clips"], receipt.facts["missing"], receipt.size
        report["fetched_bytes"] = 0 if report["skipped"] else receipt.facts["fetched_bytes"]
    except UsageError:
        raise
    except (PointWorldError, OSError) as error:
        out.withdraw(shard_id, SUBSET, subset_globs(shard_id))  # It is outdated, perhaps by a verdict.
        labels, absent, size = {}, [missing(entry, FAILED, explain(error)) for entry in wanted], 0
        report["fetched_bytes"] = 0
    return report | {
        "expected": len(labels) + len(absent),
        "found": len(labels),
        "test_clips": sum(label == "test" for label in labels.values()),
        "test_clips_sharing_frames_with_train": overlapping_test_clips(labels),
        "missing": absent,
        "bytes": size,
        "seconds": round(time.monotonic() - began, 3),
    }


def _inputs(state: ShardState, wanted: list[Id], output: Layout) -> Inputs:
    project, settings, alignment = state.project, state.project.settings, state.receipts.get("alignment")
    verdicts = alignment.facts["verdicts"] if alignment else {}
    doubtful = alignment and (state.blocked or verdicts["misfit"] or verdicts["unverified"])
    return {
        "code version": [CODE_VERSION, *(step.code_version for step in STEPS.values())],
        "list": digest_value(sorted(map(str, wanted))),
        "format": output,
        "manifest entry": state.entry.digest,
        "SPLIT": project.fetch_split().digest(sorted({entry.episode for entry in wanted})),
        "TAR_SIZE": int(settings.tar_size),
        "gate": [project.trajectories.identity, settings.max_stride, settings.misfit_share],
        "ALLOW_UNVERIFIED": lets_through("unverified", settings),
        # A later, clean verdict from the home changes nothing.
        "verdict": alignment.version if alignment and doubtful else None,
        "misfit found": misfit_found(state),
    }


def _worth_redoing(project: Project, receipt: Receipt) -> bool:
    return bool(receipt.facts["garbled"] or project.trajectories.first_replaced(receipt.facts["trajectories"]))


def _publish_report(project: Project, out: Store, results: _Results, output: Layout) -> Report:
    with out.staging(REPORT) as staging:
        earlier = _Results.load_if_sound(out.receipt_path(REPORT, "results.merged"))
        if earlier and earlier.request == results.request:
            results.shards, results.unknown = earlier.shards | results.shards, results.unknown or earlier.unknown
        out.save_record(REPORT, "results.merged", results)
        shards = [results.shards[shard_id] for shard_id in sorted(results.shards)]
        summed = ("found", "test_clips", "test_clips_sharing_frames_with_train", "bytes", "fetched_bytes", "seconds")
        report = {
            "format": FORMAT,
            "revision": project.release.revision,
            "output": output,
            "expected": sum(shard["expected"] for shard in shards) + len(results.unknown),
            **{name: round(sum(shard[name] for shard in shards), 3) for name in summed},
            "missing": results.unknown + [item for shard in shards for item in shard["missing"]],
            "shards": shards,
        }
        for licence in project.release.licences(project.home):
            staging.write(licence.name, licence.read_bytes())
        staging.write("report.json", json.dumps(report, indent=1).encode())
        out.publish(REPORT, REPORT, staging, {"request": results.request}, {})
    return report
