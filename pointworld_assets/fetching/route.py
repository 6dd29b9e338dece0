"""The one route by which a command other than `run` gets a shard's verdict and clips.

A shard comes whole, so a download takes the ordinary steps on all of it. Only the clips that the command wants are
kept. They wait in `retired/` until the command releases them, so that a failure or a block costs no second download.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.places import ClipFile, FlowsFile
from pointworld_assets.clips.staged import ReadyTars, thin_waiting
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE, SCAN, StoredShard
from pointworld_assets.clips.waiting import fetched_files, waiting_places, waiting_tars
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import ShardEntry
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.budget import Budget
from pointworld_assets.engine.failures import hold_downloads, lift_hold
from pointworld_assets.engine.materialize import materialize, take
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import FetchOrder, Labeller
from pointworld_assets.fetching.blame import ShardFailure, blame
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.steps import load_code
from pointworld_assets.steps.alignment import judge, predict, should_refetch_trajectories
from pointworld_assets.steps.learning import Learning, measurements_due
from pointworld_assets.steps.measurement import require_measurable
from pointworld_assets.steps.passage import Keeping, Labels, pass_shard
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.splits import EpisodeSplit
from pointworld_assets.training.identity import Labelled, labelled
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.errors import AllowanceError, MeasurementError, PointWorldError, ReadOnlyHomeError
from pointworld_assets.workspace.files import digest_value, require_free_space
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import format_bytes

Origin = Callable[[], tuple[Source, str]]
"""Gives a source and a revision."""


class JudgedShard(NamedTuple):
    shard: Shard
    alignment: list[Row]
    refusal: str | None
    """Why none of its clips may be used."""
    certain: bool = True
    """False for a prediction of what the gate will say."""

    def usable(self, uuids: Collection[str], settings: Settings | None = None) -> list[str]:
        """Of these episodes, by default under the home's settings."""
        if self.refusal or not self.alignment:
            return []
        rows = clip_rows(self.shard, uuids, self.alignment, EpisodeSplit(0), settings)
        return [row["clip_id"] for row in rows if row["usable"]]


class Route:
    """`owner` names what the command writes, and marks its waiting files. `output` counts towards the budget."""

    def __init__(self, project: Project, owner: object, output: Path | None = None) -> None:
        self.project = project
        self.output = output
        self.budget = Budget(project, output)
        self._home = project.home
        self._owner = digest_value(str(owner))[:8]
        self._announced: set[str] = set()
        self._admitted: Collection[str] = ()
        self.fetched: dict[str, int] = {}
        """The bytes that this process has downloaded, by shard."""

    # Before the work.

    def predict(self, shard_id: str) -> JudgedShard | None:
        """What `judge` would give, with no download and no change. None if the shard has not been scanned."""
        shard = Shard(self.project, shard_id)
        if self._lacks_scan(shard) or (shard.why_outdated(SCAN) and RESTORE in shard.receipts):
            return None
        if not shard.scanned or self._verdict_stands(shard):
            return _as_recorded(shard)
        # A home that cannot be written fetches no recording, so what is on disk is all that it has.
        rows, facts = predict(shard) if self._home.writable else judge(shard)
        return JudgedShard(shard, rows, facts.blocked if facts.doubts_all else None, certain=not self._home.writable)

    def price_to_judge(self, shard_id: str, uuids: Collection[str], keep_bytes: int) -> Price:
        """The price of a shard that has no scan yet."""
        shard = Shard(self.project, shard_id)
        return self.price(shard, uuids, self._lacks_scan(shard), keep_bytes)

    def price(self, shard: StoredShard, uuids: Collection[str], downloads: bool, keep_bytes: int = 0) -> Price:
        entry, live = shard.entry, self._pinned_shard(shard)
        price = Price(shard.id, len(uuids), 0, keep_bytes, recording_bytes=live.recording_bytes if live else 0)
        if not downloads or (live and self.project.settings.restored):
            return price
        if live and _is_kept_whole(live):
            return price._replace(fetch_bytes=entry.packed_bytes, keep_bytes=keep_bytes + entry.raw_member_bytes)
        # The other episodes pass one at a time, and are gone before anything is kept.
        other = max(0, entry.bytes_of(len(uuids) + 1) - entry.bytes_of(len(uuids)) - keep_bytes)
        return price._replace(fetch_bytes=entry.packed_bytes, passing_bytes=entry.bytes_of(len(uuids)) + other)

    def announce(self, plan: Plan) -> None:
        if not self._home.writable:  # Each shard that it lacks says so.
            return
        if plan.downloads:
            load_code(self.project)  # A mistake in it is told before the download.
            pinned = plan.downloads & self.project.entries.keys()
            require_measurable(self.project, (Shard(self.project, shard_id) for shard_id in pinned))
        plan.announce()
        self._announced = plan.downloads

    @contextmanager
    def admitting(
        self, what: str, prices: Collection[Price], at_once: int = 1, least: int | None = None
    ) -> Iterator[int]:
        """Around all work. It may wait for room, so the caller must hold no lock.

        `at_once` of the shards are on disk together. With `least`, what they keep is only an estimate, of which so
        much will do. It gives what was granted of that.
        """
        passing = sum(sorted(price.passing_bytes for price in prices)[-at_once:])
        keep, recordings = (sum(getattr(price, name) for price in prices) for name in ("keep_bytes", "recording_bytes"))
        self._admitted = {price.shard_id for price in prices if price.fetch_bytes}
        with self.budget.writing(what, passing + recordings, keep, least) as granted:
            yield granted

    # The work.

    def judge(
        self,
        shard_id: str,
        uuids: Collection[str],
        measurements: Collection[str] = (),
        labeller: Labeller | None = None,
    ) -> JudgedShard:
        """A current verdict, and current tables of these measurements.

        A download keeps these episodes: the clips that `labeller` names, or else their flows files.
        """
        if not self._home.writable:
            judged = self.predict(shard_id)
            if not judged or any(map(judged.shard.why_outdated, measurements)):
                raise self._read_only(shard_id)
            return judged
        with self._home.lock(shard_id):
            shard = Shard(self.project, shard_id)
            if self._lacks_scan(shard):
                self._download(shard, uuids, labeller)
            else:
                self._take_steps(shard, downloaded=False)
            for name in measurements:
                shard = Shard(self.project, shard_id)
                if shard.why_outdated(name) and not shard.waiting_for(name):
                    if self.project.steps[name].needs_download(shard):
                        self._download(shard, uuids, labeller)
                    materialize(self.project, name, shard_id, order=FetchOrder((), self._owner))
            return _as_recorded(Shard(self.project, shard_id))

    def supply(
        self, source: ClipSource, labels: Labels, *, as_flows: bool = False, origin: Origin | None = None
    ) -> None:
        """Download the source's shard if it lacks any of these clips, or later if every copy of one proves damaged.

        `labels` has each clip's split, if it will have one. `origin` is for a shard that is not the pinned release's.
        """
        shard = source.shard
        needs_files = as_flows or not all(map(source.digests.get, labels))

        def download(damage: PointWorldError | None = None) -> None:
            if damage:
                self.project.listener.say(str(damage))
            with self._home.lock(shard.id):
                self._download(shard, set(map(episode_of, labels)), None if needs_files else lambda *_: labels, origin)
            source.add(self._downloaded_files(source))

        if shard.id in self.fetched:
            source.add(self._downloaded_files(source))
        if source.missing(labels, as_flows):
            download()
        else:
            source.fetch_again = download

    def release(self, shard_id: str, but: Collection[str] = ()) -> None:
        """Delete the shard's clips that waited for this output, except the clips and episodes in `but`."""
        if self._home.writable and waiting_places(self._home, shard_id, self._owner):
            with self._home.lock(shard_id):
                self.budget.take_back(thin_waiting(self._home, shard_id, self._owner, [], but))
        self.fetched.pop(shard_id, None)

    def thin(self, shard_id: str, rows: list[Row], but: Collection[str] = ()) -> None:
        """As `release`, but the clips of these rows go on waiting."""
        size = sum(row["size"] for row in rows)
        with self.budget.writing(shard_id, size), self._home.lock(shard_id):
            thin_waiting(self._home, shard_id, self._owner, labelled(rows), but)

    def waiting_clips(self, shard_id: str) -> int:
        return sum(len(file.clip_ids()) for file in waiting_places(self._home, shard_id, self._owner))

    def waiting_bytes(self) -> int:
        return sum(file.path.stat().st_size for file in waiting_places(self._home, "*", self._owner))

    def ready_tars(self, shard_id: str, rows: Iterable[Labelled], tar_size: int) -> ReadyTars | None:
        return ReadyTars.find(self._home, shard_id, self._owner, rows, tar_size)

    def blame(self, shard_id: str, error: Exception) -> ShardFailure:
        return blame(error, was_downloaded=shard_id in self.fetched)

    def _read_only(self, shard_id: str) -> ReadOnlyHomeError:
        return ReadOnlyHomeError(
            f"{shard_id} would have to be downloaded or measured, and you may only read {self._home.root}. "
            "That needs a home of your own: name one with --home."
        )

    def _pinned_shard(self, shard: StoredShard) -> Shard | None:
        """None for a snapshot's shard of another release, or in a home that cannot be written."""
        present = self.project.entries.get(shard.id)
        pinned_here = present and present.digest == shard.entry.digest and self._home.writable
        return Shard(self.project, shard.id) if pinned_here else None

    def _verdict_stands(self, shard: Shard) -> bool:
        if not shard.verdict.has_rows:
            return False
        if shard.project.trajectories.disabled:  # Judging with no recordings would only erase what is known.
            return True
        return not shard.own_reason(GATE) and not (self._home.writable and should_refetch_trajectories(shard))

    def _lacks_scan(self, shard: Shard) -> bool:
        steps = shard.project.steps
        if RESTORE not in shard.receipts:  # A block that is on record would make the download useless.
            return not shard.verdict.blocked or bool(shard.settings.misfit_share)
        if shard.why_outdated(RESTORE):
            return bool(steps[RESTORE].needs_download(shard))
        return bool(shard.why_outdated(SCAN)) and steps[SCAN].needs_download(shard)

    def _download(
        self, stored: StoredShard, uuids: Collection[str], labeller: Labeller | None, origin: Origin | None = None
    ) -> None:
        if not self._home.writable:
            raise self._read_only(stored.id)
        load_code(self.project)
        price, shard = self.price(stored, uuids, downloads=True), self._pinned_shard(stored)
        if stored.id not in self._admitted:
            self.budget.expect_download(stored.id, price.room_bytes)
        require_free_space(self._home.root, price.room_bytes, stored.id)
        if price.fetch_bytes and stored.id not in self._announced:
            self.project.listener.say(f"Downloading {stored.id}: {format_bytes(price.fetch_bytes)}.")
        self._announced.discard(stored.id)
        whole = bool(shard and _is_kept_whole(shard))
        order = FetchOrder(uuids, self._owner, labeller, self.budget.spend, self.budget.try_to_extend, whole)
        if not shard or not (whole or shard.settings.restored or shard.why_outdated(SCAN) or measurements_due(shard)):
            self._fetch_only(stored.entry, shard, order, origin or self.project.pinned_origin)
            self.fetched[stored.id] = price.fetch_bytes
            return
        self.project.trajectories.validate()
        materialize(self.project, RESTORE, shard.id, force=True, order=order)
        self.fetched[stored.id] = price.fetch_bytes
        self._take_steps(Shard(self.project, shard.id), downloaded=True)

    def _fetch_only(self, entry: ShardEntry, pinned: Shard | None, order: FetchOrder, origin: Origin) -> None:
        """Download the episodes and take no step, since no scan or measurement is due."""
        progress = self.project.progress(f"{entry.shard_id} fetch")
        learning = Learning(pinned, order, []) if pinned else None
        with self._home.staging(entry.shard_id, RESTORE) as staging:
            try:
                pass_shard(self._home, origin(), entry, staging, Keeping.of(order), progress, learning)
            except AllowanceError as error:
                hold_downloads(self._home, error)
                raise
            staging.publish()
        lift_hold(self._home)

    def _take_steps(self, shard: Shard, downloaded: bool) -> None:
        """All but the export, as far as that takes no download."""
        project, order = self.project, FetchOrder((), self._owner)
        if RESTORE not in shard.receipts:
            return
        if shard.why_outdated(SCAN):
            for asset in (RESTORE, GATE) if shard.why_outdated(RESTORE) else (GATE,):
                materialize(project, asset, shard.id, order=order._replace(for_run_too=True))
        elif not self._verdict_stands(shard):
            take(shard, project.steps[GATE], order=order)
        shard = Shard(project, shard.id)
        for step in (project.steps[name] for name in project.steps.assets if name not in (RESTORE, GATE, EXPORT)):
            if step.name not in shard.due or not shard.why_outdated(step.name) or shard.waiting_for(step.name):
                continue
            if step.is_measurement:
                self._measure(shard, step.name, order, downloaded)
            else:
                materialize(project, step.name, shard.id, order=order)
            shard = Shard(project, shard.id)

    def _measure(self, shard: Shard, name: str, order: FetchOrder, downloaded: bool) -> None:
        """A measurement that fails holds back nothing but a condition that reads it."""
        step = self.project.steps[name]
        if (downloaded or shard.home.holds(step.learned_name(shard))) and not step.needs_download(shard):
            load_code(self.project)
            try:
                materialize(self.project, name, shard.id, order=order)
            except MeasurementError as error:
                self.project.listener.say(f"{error} `run {shard.id}` tries again, with no download.")

    def _downloaded_files(self, source: ClipSource) -> list[ClipFile]:
        """The files of this command's own download. Each clip is checked against its digest as it is read."""
        live = self._pinned_shard(source.shard)
        paths = [
            *fetched_files(self._home, source.shard.id, self._owner),
            *(live.flows_files() if live else {}).values(),
        ]
        return [*waiting_tars(self._home, source.shard.id), *(FlowsFile(path, source.digests) for path in paths)]


def _as_recorded(shard: Shard) -> JudgedShard:
    return JudgedShard(shard, shard.table(GATE) if shard.verdict.has_rows else [], shard.verdict.why_withheld)


def _is_kept_whole(shard: Shard) -> bool:
    """Whether the home keeps this shard, and a run would have to download it as well."""
    return RESTORE in shard.receipts and not shard.evicted and shard.settings.keep != "tables" and shard.needs_download
