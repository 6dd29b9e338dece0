"""What a download learns from the episodes as they pass: the scan, and the measurements of those that are not kept."""

import os
from collections import Counter

from pointworld_assets.clips.stored import SCAN
from pointworld_assets.clips.verdict import off_stride_among
from pointworld_assets.droid.ids import key_of
from pointworld_assets.droid.judging import align, allows_export, trajectory_names
from pointworld_assets.droid.scan import EpisodeFile, EpisodeScan, ShardScan
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import FetchOrder
from pointworld_assets.steps.measurement import LearnedRows, MeasurementStep
from pointworld_assets.steps.shard_scan import in_manifest_order, learned_scan_name
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import (
    DamagedError,
    MeasurementError,
    PointWorldError,
    RecordingError,
    RepeatingError,
)
from pointworld_assets.workspace.files import Staging

_MOST_FAILED_EPISODES = 3
"""A measurement, or the recordings' server, that fails on so many with no success is taken to be broken."""


def measurements_due(shard: Shard) -> list[MeasurementStep]:
    steps = (step for step in shard.project.steps.values() if isinstance(step, MeasurementStep))
    return [step for step in steps if step.code and shard.why_outdated(step.name)]


class Learning:
    """`order` admits the episodes that wait because they could not be measured.

    If its price has room for the whole shard, they all may. Otherwise a failure that repeats ends the download.
    """

    def __init__(self, shard: Shard, order: FetchOrder, measurements: list[MeasurementStep]) -> None:
        self.order = order
        self.lacks_scan = not shard.scanned or bool(shard.own_reason(SCAN))
        self.reads_every_episode = self.lacks_scan or bool(measurements)
        self._shard = shard
        self._scans = {} if self.lacks_scan or not measurements else dict(shard.scanned_episodes)
        self._learned = {step: LearnedRows(rows={}, trajectory_rows={}) for step in measurements}
        self._failures: Counter[str] = Counter()
        self._unfetched_in_a_row = 0
        self._has_given_up = False

    def foresee(self, outline: EpisodeScan) -> list[Row]:
        """What the gate is expected to say. It waits for no server: a recording that is on its way is taken to fit."""
        trajectories = self._shard.project.trajectories
        names = trajectory_names(trajectories, [outline]).values()
        if trajectories.remote and not all(os.path.exists(trajectories.local_path(name)) for name in names):
            return [{"clip_id": clip.id, "verdict": "fits"} for clip in outline.clips]
        return self._judge(outline)

    def note_scan(self, scan: EpisodeScan) -> None:
        self._scans[scan.uuid] = scan

    def measure(self, file: EpisodeFile) -> bool:
        """Returns whether every measurement succeeded."""
        if not self._learned or not self._scans[file.uuid].clips:
            return True
        try:
            return not self._has_given_up and self._measure(self._scans[file.uuid], file)
        except RepeatingError:
            if not self.order.for_run_too:
                raise
            self._has_given_up = True  # The steps meet the failure again, and report it.
            return False

    def stage(self, staging: Staging) -> None:
        shard = self._shard
        if self.lacks_scan:
            scan = ShardScan(episodes=in_manifest_order(shard, self._scans))
            staging.write(learned_scan_name(shard), scan.to_bytes())
        elif self._scans:  # An earlier release's scan lacks the digests by which the staged clips are found.
            shard.add_digests({clip.id: clip.digest for scan in self._scans.values() for clip in scan.clips})
        for step, learned in self._learned.items():
            staging.write(step.learned_name(shard), learned.to_bytes())

    def _measure(self, scan: EpisodeScan, file: EpisodeFile) -> bool:
        """A measurement sees only clips that fit, and may ask for their actions."""
        if not self._fetch_recording(scan):
            return False
        project, rows, failures = self._shard.project, self._judge(scan), self._failures.total()
        sound = {clip.id for clip in scan.clips if not clip.contract_problem}
        usable = [row for row in rows if row["clip_id"] in sound and allows_export(row["verdict"], project.settings)]
        with file.open(hidden=off_stride_among(rows)) as episode:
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
        shard = self._shard
        return align(shard.project.trajectories, shard.id, [scan], shard.settings, shard.verdict.off_stride).rows
