"""The `shard` step: a shard's flows files, restored from its package or adopted where they are."""

import time
from pathlib import Path

from pointworld_assets.clips.removal import retire_flows
from pointworld_assets.clips.retired import retired_origin
from pointworld_assets.clips.stored import (
    EXPORT,
    GATE,
    RESTORE,
    AdoptedFile,
    RestoreFacts,
    note_eviction,
    note_flows,
)
from pointworld_assets.droid.adoption import find_restored
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.source import restore_shard
from pointworld_assets.engine.display import Asset, Shown
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Built, Job, Step
from pointworld_assets.steps.alignment import begin_fetching_trajectories
from pointworld_assets.steps.manifest import show_entry
from pointworld_assets.steps.passing import pass_through
from pointworld_assets.workspace.atomic import boot_id, require_free_space
from pointworld_assets.workspace.digests import digest_file, digest_value
from pointworld_assets.workspace.store import Inputs, Receipt


class RestoreStep(Step[RestoreFacts]):
    name = RESTORE
    facts = RestoreFacts
    asset = Asset("The shard's flows files, restored and checksummed.", "source", "hdf5", after="manifest")

    def inputs(self, shard: Shard) -> Inputs:
        return {"manifest entry": shard.entry.digest}

    def build(self, job: Job) -> Built[RestoreFacts]:
        shard, project, began = job.shard, job.shard.project, time.monotonic()
        release = project.release
        facts = RestoreFacts(source=release.source, revision=release.revision, parts=shard.entry.files, seconds=0)
        earlier = None if job.afresh else _earlier_restore(shard)
        passing = bool(job.order and job.order.episodes is not None)
        if earlier:
            facts, version = earlier.facts_as(RestoreFacts), earlier.version
            job.staging.outputs = earlier.outputs
        elif shard.settings.restored:
            paths = find_restored(shard.settings.restored, shard.entry)
            facts.adopted = {uuid: _adopt(path) for uuid, path in paths.items()}
            version = digest_value({flows_name(uuid): (file.size, file.digest) for uuid, file in facts.adopted.items()})
        else:
            if shard.why_outdated(GATE):
                begin_fetching_trajectories(shard, shard.entry.episodes)
            (pass_through if passing else _restore_whole)(job)
            version = digest_value(job.staging.outputs)
        facts.seconds = facts.seconds or time.monotonic() - began
        # A flows file that this shard no longer lists may have moved to another.
        listed = {name for entry in project.manifest.shards for name in entry.members}
        job.staging.sync()
        retire_flows(shard.home, shard.id, job.staging.outputs, version, listed)
        note_flows(shard.home, shard.id, dropped=bool(earlier) or passing, synced=job.staging.durable)
        if passing and EXPORT not in shard.receipts:
            note_eviction(shard.home, shard.id, True)
        elif not (passing or earlier) and shard.settings.keep != "tables":
            note_eviction(shard.home, shard.id, False)
        return Built(facts, version, spared=listed)

    def show(self, shard: Shard) -> Shown:
        facts = self.facts_of(shard)
        return show_entry(shard.entry) | {
            "origin": "adopted from RESTORED" if facts.adopted else "restored and checksummed",
            "MB per second": round(shard.entry.raw_member_bytes / 1e6 / facts.seconds, 1),
        }

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        adopted = () if receipt.outputs else receipt.facts_as(RestoreFacts).adopted.values()
        return next((f"{file.path} changed or is gone" for file in adopted if not file.unchanged), None)

    def needs_download(self, shard: Shard) -> bool:
        return bool(shard.why_build(self.name)) and not _earlier_restore(shard)


def _restore_whole(job: Job) -> None:
    shard = job.shard
    require_free_space(job.staging.folder, shard.entry.raw_member_bytes, shard.id)
    job.staging.durable = shard.settings.keep == "all" or not boot_id()  # Else they may never need the disk.
    restore_shard(*shard.project.pinned_origin(), shard.entry, job.staging, progress=job.progress("restore"))


def _earlier_restore(shard: Shard) -> Receipt | None:
    """A receipt that serves again with no download, since the shard's clips are on disk in another form."""
    if shard.insists_on_flows or RESTORE not in shard.receipts:
        return None
    if not shard.flows_version:  # The manifest may have gone back to an entry whose clips are in `retired/`.
        origin = retired_origin(shard)
        return origin.restored if origin and origin.restored.outputs else None
    if not shard.evicted or shard.why_outdated(RESTORE):
        return None
    due = (shard.project.steps[name] for name in shard.due)
    readers = (step for step in due if step.reads_clips and shard.why_outdated(step.name))
    return None if any(step.needs_download(shard) for step in readers) else shard.receipts[RESTORE]


def _adopt(path: Path) -> AdoptedFile:
    status = path.stat()
    return AdoptedFile(str(path), status.st_size, status.st_mtime_ns, digest_file(path))
