"""The `shard` step: a shard's flows files, downloaded and passed through one by one, or adopted where they are."""

import time
from functools import partial
from pathlib import Path

from pointworld_assets.clips.retired import earlier_package, retire_flows
from pointworld_assets.clips.stored import (
    EXPORT,
    RESTORE,
    AdoptedFile,
    RestoreFacts,
    note_eviction,
    note_flows,
    restored_flows,
)
from pointworld_assets.clips.waiting import run_owner
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.manifest import PASSED_OVER, flows_name
from pointworld_assets.droid.restoring import find_restored
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.engine.budget import bytes_to_add
from pointworld_assets.engine.failures import is_untried_measurement
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, FetchOrder, Job, Shown, Step, StepResult
from pointworld_assets.steps.clips import SHEET_CLIPS, evenly
from pointworld_assets.steps.learning import Learning, measurements_due
from pointworld_assets.steps.manifest_entry import show_entry
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.steps.passage import Keeping, Labels, pass_shard
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit, Split
from pointworld_assets.workspace.files import Outputs, digest_file, digest_value, require_free_space
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import some_of


class RestoreStep(Step[RestoreFacts]):
    name = RESTORE
    facts = RestoreFacts
    asset = Asset(
        "The shard's package, fetched and checksummed. KEEP says if its flows files stay.",
        "source",
        "hdf5",
        after="manifest",
    )

    def inputs(self, shard: Shard) -> Inputs:
        return {"manifest entry": shard.entry.digest}

    def build(self, job: Job) -> StepResult[RestoreFacts]:
        shard, project, began = job.shard, job.shard.project, time.monotonic()
        release = project.release
        facts = RestoreFacts(source=release.source, revision=release.revision, parts=shard.entry.files, seconds=0)
        earlier = None if job.afresh else _earlier_restore(shard)
        passing = bool(job.order and not job.order.for_run_too)
        if earlier:
            facts, version = earlier.facts_as(RestoreFacts), earlier.version
            job.staging.outputs = earlier.outputs
        elif shard.settings.restored:
            paths = find_restored(shard.settings.restored, shard.entry)
            facts.adopted = {uuid: _adopt(path) for uuid, path in paths.items()}
            facts.passed_over = shard.entry.passed_over
            version = digest_value({flows_name(uuid): (file.size, file.digest) for uuid, file in facts.adopted.items()})
        else:
            facts.passed_over = _download(job)
            version = digest_value(job.staging.outputs)
        facts.seconds = facts.seconds or time.monotonic() - began
        # A flows file that this shard no longer lists may have moved to another.
        listed = {name for entry in project.manifest.shards for name in entry.members}
        job.staging.sync()
        retire_flows(shard.home, shard.id, job.staging.outputs, version, listed)
        unsaved = passing or shard.settings.keep != "all"
        if unsaved and not earlier:
            _remove_damaged_flows(shard, job.staging.outputs)
        note_flows(shard.home, shard.id, dropped=unsaved or bool(earlier))
        if passing and EXPORT not in shard.receipts:
            note_eviction(shard.home, shard.id, True)
        elif not (passing or earlier) and shard.settings.keep != "tables":
            note_eviction(shard.home, shard.id, False)
        return StepResult(facts, version, kept_outputs=listed)

    def show(self, shard: Shard) -> Shown:
        facts = self.facts_of(shard)
        return show_entry(shard.entry) | {
            "origin": "adopted from RESTORED" if facts.adopted else "fetched and checksummed",
            "passed over, since they are of no episode": some_of(facts.passed_over) or "nothing",
            "MB per second": round(shard.entry.raw_member_bytes / 1e6 / facts.seconds, 1),
        }

    def remark(self, shard: Shard) -> str | None:
        receipt = shard.receipts[self.name]
        if not receipt.outputs or restored_flows(shard.home, receipt):
            return None
        return f"Its flows files were dropped. `pointworld-assets run {shard.id} --keep all` fetches them again."

    def notes(self, shard: Shard) -> dict[str, int]:
        return {PASSED_OVER: len(self.facts_of(shard).passed_over)}

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        adopted = () if receipt.outputs else receipt.facts_as(RestoreFacts).adopted.values()
        return next((f"{file.path} changed or is gone" for file in adopted if not file.unchanged), None)

    def bytes_to_write(self, shard: Shard) -> int:
        return bytes_to_add(shard)

    def needs_download(self, shard: Shard) -> bool:
        return bool(shard.why_build(self.name)) and not _earlier_restore(shard)


def _download(job: Job) -> list[str]:
    """Returns the package's files that are of no episode."""
    shard, project = job.shard, job.shard.project
    project.trajectories.begin_fetching(shard.id, shard.recordings_to_fetch)
    if job.order and not job.order.for_run_too:
        keeping, learning = Keeping.of(job.order), Learning(shard, job.order, measurements_due(shard))
    else:
        require_free_space(job.staging.folder, shard.entry.raw_member_bytes, shard.id)
        keeping, learning = _as_keep_asks(job)
    progress = job.progress("fetch" if job.order else "restore")
    return pass_shard(shard.home, project.pinned_origin(), shard.entry, job.staging, keeping, progress, learning)


def _as_keep_asks(job: Job) -> tuple[Keeping, Learning]:
    shard, in_home, measured = job.shard, job.shard.settings.keep == "all", _measured_in_passing(job.shard)
    if measured is None:
        labeller = partial(_for_export, shard.project.split_on_disk or EpisodeSplit(0), shard.settings)
    else:
        labeller = partial(_for_contact_sheet, shard)
    own = FetchOrder(set(shard.entry.episodes), run_owner(shard.entry), labeller, admit_more=job.admit_more)
    exports_next = shard.project.exports and not job.order and EXPORT in shard.due and bool(shard.why_outdated(EXPORT))
    as_files = job.order if job.order and not job.order.labeller else None
    keeping = Keeping(in_home, own if exports_next or not in_home else None, as_files)
    return keeping, Learning(shard, own._replace(for_run_too=True), measured or [])


def _measured_in_passing(shard: Shard) -> list[MeasurementStep] | None:
    """None if the clips wait for the later steps. A new or edited measurement must be able to fail on those."""
    steps = shard.project.steps
    if steps[EXPORT].is_due(shard):
        return None
    due = [step for step in steps.values() if step.is_measurement and step.is_due(shard)]
    due = [step for step in due if shard.why_outdated(step.name)]
    is_proven = (
        s.code and not is_untried_measurement(shard.home, s) and not s.from_other_code(shard.home) for s in due
    )
    return due if all(is_proven) else None


def _for_export(split: Split, settings: Settings, outline: EpisodeScan, alignment: list[Row]) -> Labels:
    labels = {row["clip_id"]: split.label(row["clip_id"]) for row in alignment}
    passing = {row["clip_id"] for row in alignment if allows_export(row["verdict"], settings)}
    return {one: label if one in passing and label != "excluded" else None for one, label in labels.items()}


def _for_contact_sheet(shard: Shard, outline: EpisodeScan, alignment: list[Row]) -> Labels:
    shown = evenly(shard.entry.episodes)
    return dict.fromkeys(clip.id for clip in outline.clips[: SHEET_CLIPS // len(shown)] if outline.uuid in shown)


def _earlier_restore(shard: Shard) -> Receipt | None:
    """A receipt that serves again with no download, since the shard's clips are on disk in another form."""
    if shard.insists_on_flows or RESTORE not in shard.receipts:
        return None
    if not shard.flows_version:  # The manifest may have gone back to an entry whose clips are in `retired/`.
        origin = earlier_package(shard)
        return origin.restored if origin and origin.restored.outputs else None
    if not shard.evicted or shard.why_outdated(RESTORE):
        return None
    due = (shard.project.steps[name] for name in shard.due)
    readers = (step for step in due if step.reads_clips and shard.why_outdated(step.name))
    return None if any(step.needs_download(shard) for step in readers) else shard.receipts[RESTORE]


def _remove_damaged_flows(shard: Shard, restored: Outputs) -> None:
    """No new file replaces them, and the new receipt would vouch for them."""
    for path in map(Path, restored_flows(shard.home, shard.receipts.get(RESTORE))):
        listed = restored.get(str(path.relative_to(shard.home.root)))
        if listed and digest_file(path) != listed[1]:
            path.unlink()


def _adopt(path: Path) -> AdoptedFile:
    status = path.stat()
    return AdoptedFile(str(path), status.st_size, status.st_mtime_ns, digest_file(path))
