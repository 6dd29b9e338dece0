"""The `shard` step: a shard's flows files, restored from its package or adopted where they are."""

import time
from pathlib import Path
from typing import Any

from pointworld_assets.clips.removal import drop_flows, retire_flows
from pointworld_assets.clips.retired import retired_origin
from pointworld_assets.clips.stored import (
    EXPORT,
    GATE,
    RESTORE,
    AdoptedFile,
    RestoreFacts,
    flows_were_dropped,
    note_eviction,
    note_flows,
    own_flows,
)
from pointworld_assets.droid.adoption import find_restored
from pointworld_assets.droid.manifest import flows_name
from pointworld_assets.droid.source import restore_shard
from pointworld_assets.engine.shard import EVICTED, Shard
from pointworld_assets.engine.step import Asset, Built, Job, Shown, Step
from pointworld_assets.steps.alignment import begin_fetching_trajectories
from pointworld_assets.steps.manifest import show_entry
from pointworld_assets.steps.passing import pass_through
from pointworld_assets.workspace.atomic import Outputs, boot_id, require_free_space
from pointworld_assets.workspace.digests import digest_file, digest_value, stamp
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.store import Inputs, Receipt


class RestoreStep(Step[RestoreFacts]):
    name = RESTORE
    facts = RestoreFacts
    asset = Asset("The shard's flows files, restored and checksummed.", "source", "hdf5", after="manifest")
    downloads = True
    costs_download = True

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
        facts = shard.facts(self)
        return show_entry(shard.entry) | {
            "origin": "adopted from RESTORED" if facts.adopted else "restored and checksummed",
            "MB per second": round(shard.entry.raw_member_bytes / 1e6 / facts.seconds, 1),
        }

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        adopted = () if receipt.outputs else receipt.facts_as(RestoreFacts).adopted.values()
        return next((f"{file.path} changed or is gone" for file in adopted if not file.unchanged), None)

    def why_rebuild(self, shard: Shard, receipt: Receipt) -> str | None:
        if (
            shard.evicted
            and shard.settings.keep != "tables"
            and not shard.held_by_gate
            and shard.home.why_lost(receipt)
        ):
            return EVICTED
        if shard.settings.keep != "all" or not (lost := shard.home.why_lost(receipt)):
            return None
        if not flows_were_dropped(shard.home, shard.id, receipt):
            return lost
        return "its flows files were dropped, and KEEP is now all" if _insists_on_flows(shard) else None

    def why_unfinished(self, shard: Shard) -> str | None:
        return "its flows files are to be dropped" if _is_spent(shard) else None

    def settle(self, shard: Shard) -> None:
        if _is_spent(shard):
            note_eviction(shard.home, shard.id, True)
            drop_flows(shard)

    def needs_download(self, shard: Shard) -> bool:
        return bool(shard.why_build(self.name)) and not _earlier_restore(shard)

    def bytes_to_add(self, shard: Shard) -> int:
        return 0 if shard.settings.restored else shard.entry.raw_member_bytes

    def places(self, shard: Shard) -> list[Any]:
        source = shard.settings.source
        return [source, str(shard.settings.restored), *(stamp(f"{source}/{file.path}") for file in shard.entry.files)]

    def stored_files(self, home: Home, shard_id: str, receipt: Receipt) -> Outputs:
        if adopted := receipt.facts_as(RestoreFacts).adopted:
            return {file.path: (file.size, file.digest) for file in adopted.values()}
        may_lack = home.settings.keep != "all" or flows_were_dropped(home, shard_id, receipt)
        return {name: file for name, file in receipt.outputs.items() if not may_lack or (home.root / name).exists()}


def _is_spent(shard: Shard) -> bool:
    """Whether KEEP=tables has nothing more to learn from its flows files."""
    if (
        shard.settings.keep != "tables"
        or EXPORT in shard.receipts
        or any(shard.why_outdated(s.name) for s in shard.due)
    ):
        return False
    return not shard.evicted or bool(own_flows(shard.home, shard.receipts[RESTORE]))


def _insists_on_flows(shard: Shard) -> bool:
    """Only when a person says so: the default must not undo what they chose earlier."""
    return shard.settings.keep == "all" and shard.settings.was_given("keep")


def _restore_whole(job: Job) -> None:
    shard = job.shard
    require_free_space(job.staging.folder, shard.entry.raw_member_bytes, shard.id)
    job.staging.durable = shard.settings.keep == "all" or not boot_id()  # Else they may never need the disk.
    restore_shard(*shard.project.pinned_origin(), shard.entry, job.staging, progress=job.progress("restore"))


def _earlier_restore(shard: Shard) -> Receipt | None:
    """A receipt that serves again with no download, since the shard's clips are on disk in another form."""
    if _insists_on_flows(shard) or RESTORE not in shard.receipts:
        return None
    if not shard.flows_version:  # The manifest may have gone back to an entry whose clips are in `retired/`.
        origin = retired_origin(shard)
        return origin.restored if origin and origin.restored.outputs else None
    if not shard.evicted or shard.why_outdated(RESTORE):
        return None
    readers = (step for step in shard.due if step.reads_clips and shard.why_outdated(step.name))
    return None if any(step.needs_download(shard) for step in readers) else shard.receipts[RESTORE]


def _adopt(path: Path) -> AdoptedFile:
    status = path.stat()
    return AdoptedFile(str(path), status.st_size, status.st_mtime_ns, digest_file(path))
