"""The `shard` step: a shard's flows files, restored whole, passed through one by one, or adopted where they are."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from pointworld_assets.clips.retired import earlier_package, retire_flows
from pointworld_assets.clips.stored import (
    EXPORT,
    RESTORE,
    SCAN,
    AdoptedFile,
    RestoreFacts,
    note_eviction,
    note_flows,
)
from pointworld_assets.clips.verdict import off_stride_among
from pointworld_assets.clips.waiting import UNMEASURED, fetched_name
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.ids import key_of
from pointworld_assets.droid.judging import align, allows_export, trajectory_names
from pointworld_assets.droid.manifest import PASSED_OVER, ShardEntry, episode_of_file, flows_name
from pointworld_assets.droid.restoring import find_restored, restore_shard
from pointworld_assets.droid.scan import EpisodeScan, ShardScan, scan_episode
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.budget import bytes_to_add
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Asset, FetchOrder, Job, Shown, Step, StepResult
from pointworld_assets.steps.manifest_entry import show_entry
from pointworld_assets.steps.measurement import LearnedRows, MeasurementStep
from pointworld_assets.steps.shard_scan import in_manifest_order, learned_scan_name
from pointworld_assets.tables.schemas import Row
from pointworld_assets.transfer.packages import Progress
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.errors import (
    DamagedError,
    MeasurementError,
    PointWorldError,
    RecordingError,
    RepeatingError,
)
from pointworld_assets.workspace.files import Staging, boot_id, digest_file, digest_value, require_free_space
from pointworld_assets.workspace.home import Inputs, Receipt
from pointworld_assets.workspace.text import some_of

_MOST_FAILED_EPISODES = 3
"""A measurement, or the recordings' server, that fails on so many with no success is taken to be broken."""


class RestoreStep(Step[RestoreFacts]):
    name = RESTORE
    facts = RestoreFacts
    asset = Asset("The shard's flows files, restored and checksummed.", "source", "hdf5", after="manifest")

    def inputs(self, shard: Shard) -> Inputs:
        return {"manifest entry": shard.entry.digest}

    def build(self, job: Job) -> StepResult[RestoreFacts]:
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
            facts.passed_over = shard.entry.passed_over
            version = digest_value({flows_name(uuid): (file.size, file.digest) for uuid, file in facts.adopted.items()})
        else:
            project.trajectories.begin_fetching(shard.id, shard.recordings_to_fetch)
            facts.passed_over = pass_through(job) if passing else _restore_whole(job)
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
        return StepResult(facts, version, kept_outputs=listed)

    def show(self, shard: Shard) -> Shown:
        facts = self.facts_of(shard)
        return show_entry(shard.entry) | {
            "origin": "adopted from RESTORED" if facts.adopted else "restored and checksummed",
            "passed over, since they are of no episode": some_of(facts.passed_over) or "nothing",
            "MB per second": round(shard.entry.raw_member_bytes / 1e6 / facts.seconds, 1),
        }

    def notes(self, shard: Shard) -> dict[str, int]:
        return {PASSED_OVER: len(self.facts_of(shard).passed_over)}

    def why_changed(self, shard: Shard, receipt: Receipt) -> str | None:
        adopted = () if receipt.outputs else receipt.facts_as(RestoreFacts).adopted.values()
        return next((f"{file.path} changed or is gone" for file in adopted if not file.unchanged), None)

    def bytes_to_write(self, shard: Shard) -> int:
        return bytes_to_add(shard)

    def needs_download(self, shard: Shard) -> bool:
        return bool(shard.why_build(self.name)) and not _earlier_restore(shard)


def _restore_whole(job: Job) -> list[str]:
    shard = job.shard
    require_free_space(job.staging.folder, shard.entry.raw_member_bytes, shard.id)
    job.staging.durable = shard.settings.keep == "all" or not boot_id()  # Else they may never need the disk.
    return restore_shard(*shard.project.pinned_origin(), shard.entry, job.staging, progress=job.progress("restore"))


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


def _adopt(path: Path) -> AdoptedFile:
    status = path.stat()
    return AdoptedFile(str(path), status.st_size, status.st_mtime_ns, digest_file(path))


def stage_episodes(
    origin: tuple[Source, str],
    entry: ShardEntry,
    staging: Staging,
    order: FetchOrder,
    progress: Progress,
    study: Callable[[str, Path], bool] | None = None,
) -> list[str]:
    """Stage the ordered episodes for `retired/`, and return the files that are of no episode.

    `study` sees every episode, and says whether it is done with it.
    """
    wanted = order.episodes or ()

    def on_staged(name: str) -> None:
        uuid, digest = episode_of_file(name), staging.outputs[name][1]
        done = not study or study(uuid, staging.staged(name))
        if uuid in wanted or not done:
            order.admit(staging.outputs[name][0])
            staging.rename(
                name, fetched_name(entry.shard_id, order.owner if uuid in wanted else UNMEASURED, digest, uuid)
            )
        else:
            staging.discard(name)

    staging.durable = False  # Each file has its digest in its name, and is checked before a later command uses it.
    episodes = None if study else wanted
    return restore_shard(*origin, entry, staging, episodes=episodes, progress=progress, on_staged=on_staged)


def pass_through(job: Job) -> list[str]:
    """Download the shard for an order, and leave the later steps what they need of the episodes that are dropped."""
    shard, study = job.shard, _PassingEpisodes(job.shard)
    assert job.order
    passed_over = stage_episodes(
        shard.project.pinned_origin(), shard.entry, job.staging, job.order, job.progress("fetch"), study.episode
    )
    with shard.home.staging(shard.id, "what-was-learned") as staging:
        study.stage(staging)
        staging.publish()
    return passed_over


def measurements_due(shard: Shard) -> list[MeasurementStep]:
    steps = (step for step in shard.project.steps.values() if isinstance(step, MeasurementStep))
    return [step for step in steps if step.code and shard.why_outdated(step.name)]


class _PassingEpisodes:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._lacks_scan = bool(shard.why_outdated(SCAN))
        self._scans = {} if self._lacks_scan else shard.scanned_episodes
        self._learned = {step: LearnedRows(rows={}, trajectory_rows={}) for step in measurements_due(shard)}
        self._failures: Counter[str] = Counter()
        self._unfetched_in_a_row = 0

    def episode(self, uuid: str, path: Path) -> bool:
        if self._lacks_scan:
            self._scans[uuid] = scan_episode(path, uuid)
        return not self._learned or not self._scans[uuid].clips or self._measure(self._scans[uuid], path)

    def stage(self, staging: Staging) -> None:
        if self._lacks_scan:
            scan = ShardScan(episodes=in_manifest_order(self._shard, self._scans))
            staging.write(learned_scan_name(self._shard), scan.to_bytes())
        for step, learned in self._learned.items():
            staging.write(step.learned_name(self._shard), learned.to_bytes())

    def _measure(self, scan: EpisodeScan, path: Path) -> bool:
        """Returns whether every measurement succeeded."""
        if not self._fetch_recording(scan):
            return False
        project, rows, failures = self._shard.project, self._judge(scan), self._failures.total()
        sound = {clip.id for clip in scan.clips if not clip.contract_problem}
        usable = [row for row in rows if row["clip_id"] in sound and allows_export(row["verdict"], project.settings)]
        with Episode(path, uuid=scan.uuid, hidden=off_stride_among(rows)) as episode:
            episode.records = HomeRecords(project, project.tables, lambda: rows)
            for step, learned in self._learned.items():
                assert step.code
                try:
                    for clip_id, told in ((row["clip_id"], row["trajectory_rows"]) for row in usable):
                        learned.rows[clip_id] = step.code.row(episode.clip(key_of(clip_id)))
                        learned.trajectory_rows[clip_id] = told
                except (MeasurementError, DamagedError) as error:  # The step meets it again, and reports it.
                    self._failures[step.name] += 1
                    if self._failures[step.name] == _MOST_FAILED_EPISODES and not learned.rows:
                        raise RepeatingError(str(error)) from error
        return self._failures.total() == failures

    def _fetch_recording(self, scan: EpisodeScan) -> bool:
        """Returns whether the server answered for it. If not, the gate asks again, and reports the failure."""
        trajectories = self._shard.project.trajectories
        try:
            trajectories.fetch(self._shard.id, list(trajectory_names(trajectories, [scan]).values()))
        except PointWorldError as error:
            self._unfetched_in_a_row += 1
            if not isinstance(error, RecordingError) or self._unfetched_in_a_row == _MOST_FAILED_EPISODES:
                raise RepeatingError(str(error)) from error
            return False
        self._unfetched_in_a_row = 0
        return True

    def _judge(self, scan: EpisodeScan) -> list[Row]:
        """A measurement sees only clips that fit, and may ask for their actions."""
        shard = self._shard
        return align(shard.project.trajectories, shard.id, [scan], shard.settings, shard.verdict.off_stride).rows
