"""A download that keeps only some episodes. Each of the others is scanned and measured as it passes, then dropped."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from pointworld_assets.clips.retired import UNMEASURED, fetched_name
from pointworld_assets.clips.stored import SCAN
from pointworld_assets.droid.alignment import align, lets_through, trajectory_names
from pointworld_assets.droid.flows import Episode
from pointworld_assets.droid.ids import key_of
from pointworld_assets.droid.manifest import ShardEntry, episode_of_file
from pointworld_assets.droid.scan import EpisodeScan, ShardScan, scan_episode
from pointworld_assets.droid.source import restore_shard
from pointworld_assets.engine.access import HomeRecords
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import Job, Order
from pointworld_assets.steps.measurement import LearnedRows, MeasurementStep
from pointworld_assets.steps.scan import learned_scan_name
from pointworld_assets.tables.schemas import Row
from pointworld_assets.transfer.packages import Progress
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.atomic import Staging
from pointworld_assets.workspace.errors import DamagedError, MeasurementError, PointWorldError, RepeatingError

_MOST_FAILED_EPISODES = 3
"""A measurement that fails on so many, and has worked on none, is taken to be broken."""


def stage_episodes(
    origin: tuple[Source, str],
    entry: ShardEntry,
    staging: Staging,
    order: Order,
    progress: Progress,
    study: Callable[[str, Path], bool] | None = None,
) -> None:
    """Stage the ordered episodes for `retired/`. `study` sees every episode, and says whether it is done with it."""
    wanted = order.episodes or ()

    def on_staged(name: str) -> None:
        uuid, digest = episode_of_file(name), staging.outputs[name][1]
        done = not study or study(uuid, staging.staged(name))
        if uuid in wanted or not done:
            staging.rename(name, fetched_name(entry, order.owner if uuid in wanted else UNMEASURED, digest, uuid))
        else:
            staging.discard(name)

    staging.durable = False  # Each file has its digest in its name, and is checked before a later command uses it.
    restore_shard(*origin, entry, staging, episodes=None if study else wanted, progress=progress, on_staged=on_staged)


def pass_through(job: Job) -> None:
    """Download the shard for an order, and leave the later steps what they need of the episodes that are dropped."""
    shard, study = job.shard, _Study(job.shard)
    assert job.order
    stage_episodes(
        shard.project.pinned_origin(), shard.entry, job.staging, job.order, job.progress("fetch"), study.episode
    )
    with shard.home.staging(shard.id, "learned") as staging:
        staging.meter = job.order.meter
        study.stage(staging)
        staging.publish()


def measurements_due(shard: Shard) -> list[MeasurementStep]:
    steps = (step for step in shard.project.steps.values() if isinstance(step, MeasurementStep))
    return [step for step in steps if step.code and shard.why_outdated(step.name)]


class _Study:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._lacks_scan = bool(shard.why_outdated(SCAN))
        self._scans = {} if self._lacks_scan else {episode.uuid: episode for episode in shard.scan}
        self._learned = {step: LearnedRows(rows={}, trajectory_rows={}) for step in measurements_due(shard)}
        self._failures: Counter[str] = Counter()

    def episode(self, uuid: str, path: Path) -> bool:
        if self._lacks_scan:
            self._scans[uuid] = scan_episode(path, uuid)
        return not self._learned or not self._scans[uuid].clips or self._measure(self._scans[uuid], path)

    def stage(self, staging: Staging) -> None:
        if self._lacks_scan:
            scan = ShardScan(episodes=[self._scans[uuid] for uuid in self._shard.entry.episodes])
            staging.write(learned_scan_name(self._shard), scan.to_bytes())
        for step, learned in self._learned.items():
            staging.write(step.learned_name(self._shard), learned.to_bytes())

    def _measure(self, scan: EpisodeScan, path: Path) -> bool:
        """Returns whether every measurement succeeded."""
        project, rows, failures = self._shard.project, self._judge(scan), self._failures.total()
        sound = {clip.id for clip in scan.clips if not clip.contract_problem}
        usable = [row for row in rows if row["clip_id"] in sound and lets_through(row["verdict"], project.settings)]
        misfits = [row["clip_id"] for row in rows if row["verdict"] == "misfit"]
        with Episode(path, uuid=scan.uuid, hidden=misfits) as episode:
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

    def _judge(self, scan: EpisodeScan) -> list[Row]:
        """A measurement sees only clips that fit, and may ask for their actions."""
        shard, trajectories = self._shard, self._shard.project.trajectories
        try:
            trajectories.fetch(shard.id, list(trajectory_names(trajectories, [scan]).values()))
        except PointWorldError as error:
            raise RepeatingError(str(error)) from error
        return align(trajectories, shard.id, [scan], shard.settings, shard.verdict.known_misfits).rows
