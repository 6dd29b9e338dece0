"""The one route by which a command other than `run` gets a shard's verdict and clips.

A shard comes whole, so a download takes the ordinary steps on all of it. Only the episodes that the command wants are
kept. They wait in `retired/` until the command releases them, so that a failure or a block costs no second download.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.known_folders import Folder, writable_home
from pointworld_assets.clips.places import FlowsFiles
from pointworld_assets.clips.removal import drop_fetched
from pointworld_assets.clips.retired import fetched_files
from pointworld_assets.clips.stored import EXPORT, GATE, RESTORE, SCAN, StoredShard
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.droid.manifest import ShardEntry, episode_of_file
from pointworld_assets.engine.access import clip_rows
from pointworld_assets.engine.budget import Budget, Claim
from pointworld_assets.engine.failures import hold_downloads, lift_hold
from pointworld_assets.engine.materialize import materialize, take
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.engine.step import FetchOrder
from pointworld_assets.fetching.blame import ShardFailure, blame
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.steps import load_code
from pointworld_assets.steps.alignment import predict, should_refetch_trajectories
from pointworld_assets.steps.measurement import MeasurementStep
from pointworld_assets.steps.restore import measurements_due, stage_episodes
from pointworld_assets.tables.schemas import Row
from pointworld_assets.transfer.sources import Source
from pointworld_assets.workspace.errors import (
    AllowanceError,
    MeasurementError,
    PointWorldError,
)
from pointworld_assets.workspace.files import Meter, digest_value, require_free_space
from pointworld_assets.workspace.home import Home, Store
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

    def clips(self, uuids: Collection[str]) -> list[Row]:
        """These episodes' rows, as in the table `clips`."""
        split = self.shard.project.fetch_split()
        return clip_rows(self.shard, uuids, self.alignment, split) if self.alignment else []

    def usable(self, uuids: Collection[str]) -> list[str]:
        return [] if self.refusal else [row["clip_id"] for row in self.clips(uuids) if row["usable"]]


class Route:
    """`output` is what the command writes. Its size counts towards the budget, and it owns the waiting files."""

    def __init__(self, project: Project, output: Store | Path | str) -> None:
        self.project = project
        self._output = output
        path = output.root if isinstance(output, Store) else output
        self.folder = path if isinstance(path, Path) else None
        self.uploads = isinstance(output, Folder) and output.uploads
        self._owner = digest_value(str(path))[:8]
        self._claim: Claim | None = None
        self._announced: set[str] = set()
        self._scratch = ExitStack()
        self.fetched: dict[str, int] = {}
        """The bytes that this process has downloaded, by shard."""

    # Before the work.

    def source(self, shard: StoredShard) -> ClipSource:
        """Where the shard's clips are on disk, or in the command's own folder."""
        return ClipSource(shard, folder=self._output if isinstance(self._output, Folder) else None)

    def predict(self, shard_id: str, uuids: Collection[str]) -> JudgedShard | None:
        """What `judge` would give, with no download and no change. None if the shard has not been scanned."""
        shard = self._shard(shard_id, uuids)
        if self._lacks_scan(shard, uuids) or (shard.why_outdated(SCAN) and RESTORE in shard.receipts):
            return None
        if not shard.scanned or self._verdict_stands(shard):
            return _as_recorded(shard)
        rows, facts = predict(shard)
        return JudgedShard(shard, rows, facts.blocked if facts.doubts_all else None, certain=False)

    def price_to_judge(self, shard_id: str, uuids: Collection[str], keep_bytes: int) -> Price:
        """The price of a shard that has no scan yet."""
        shard = self._shard(shard_id, uuids)
        return self.price(shard, uuids, self._lacks_scan(shard, uuids), keep_bytes)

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
        if plan.downloads:
            load_code(self.project)  # A mistake in it is told before the download.
        plan.announce()
        self._announced = plan.downloads

    @contextmanager
    def reserving(self, what: str, least: int = 0, likely: int = 0) -> Iterator[Meter]:
        """Around all work. It gives the meter for the output. The caller must hold no shard's lock yet."""
        with (
            self._budget.reserve(what, least, likely) as self._claim,
            self.project.trajectories.counted_by(self._claim.in_home),
        ):
            yield self._claim.in_output

    # The work.

    def judge(self, shard_id: str, uuids: Collection[str]) -> JudgedShard:
        """A current verdict. If it takes a download, these episodes are kept."""
        with self.home.lock(shard_id):
            shard = self._shard(shard_id, uuids)
            if self._lacks_scan(shard, uuids):
                self._download(shard, uuids, None)
            elif shard.home.writable:
                self._take_steps(shard, downloaded=False)
            return _as_recorded(Shard(shard.project, shard_id))

    def supply(
        self,
        source: ClipSource,
        clip_ids: Collection[str],
        *,
        as_flows: bool = False,
        also: Collection[str] = (),
        origin: Origin | None = None,
    ) -> None:
        """Download the source's shard if it lacks any of these clips, or later if every copy of one proves damaged.

        The episodes in `also` are then kept too. `origin` is for a shard that is not the pinned release's.
        """
        shard, uuids = source.shard, {*map(episode_of, clip_ids), *also}

        def download(cause: PointWorldError | None = None) -> FlowsFiles:
            if cause:
                self.project.listener.say(str(cause))
            with self.home.lock(shard.id):
                self._download(shard, uuids, origin)
            return self._downloaded_files(shard)

        if shard.id in self.fetched:
            source.add(self._downloaded_files(shard))
        elif source.missing(clip_ids, as_flows):
            source.add(download())
        else:
            source.fetch_again = download

    def release(self, shard_id: str, but: Collection[str] = ()) -> None:
        """Delete the shard's episodes that waited for this output, except those in `but`."""
        if files := [p for p in fetched_files(self.home, shard_id, self._owner) if episode_of_file(p.name) not in but]:
            with self.home.lock(shard_id):
                drop_fetched(files, self._claim.in_home if self._claim else Meter())
        self.fetched.pop(shard_id, None)

    def blame(self, shard_id: str, error: Exception) -> ShardFailure:
        return blame(error, was_downloaded=shard_id in self.fetched)

    @cached_property
    def home(self) -> Home:
        """Where downloads go. For a user who may only read the home, that is in the output or a temporary folder."""
        home = self.project.home
        if home.writable:
            return home
        store = self._output
        if not isinstance(store, Store):
            store = Store(Path(self._scratch.enter_context(tempfile.TemporaryDirectory())))
        return writable_home(home, store)

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self.project, self.folder, self.home)

    def _shard(self, shard_id: str, uuids: Collection[str]) -> Shard:
        """The shard from the home, or from the scratch home if a read-only home has no current verdict."""
        shard = Shard(self.project, shard_id)
        if shard.home.writable or shard.verdict.refusal() or (self._verdict_stands(shard) and _covers(shard, uuids)):
            return shard
        if shard.verdict.off_stride:
            raise PointWorldError(
                f"{shard_id} has clips off the stride, and must be judged again by somebody who may write to the home."
            )
        return Shard(self.project.renewed(self.home), shard_id)

    def _pinned_shard(self, shard: StoredShard) -> Shard | None:
        """None for a snapshot's shard of another release, or in a home that cannot be written."""
        project = shard.project if isinstance(shard, Shard) else self.project
        present = project.entries.get(shard.id)
        pinned_here = present and present.digest == shard.entry.digest and project.home.writable
        return Shard(project, shard.id) if pinned_here else None

    def _verdict_stands(self, shard: Shard) -> bool:
        verdict, gate = shard.verdict, shard.project.steps[GATE]
        if not (verdict.receipt and verdict.has_rows):
            return False
        if shard.project.trajectories.disabled:  # Judging with no recordings would only erase what is known.
            return True
        if shard.home.why_outdated(verdict.receipt, shard.inputs(GATE)) or gate.why_changed(shard, verdict.receipt):
            return False
        return not (shard.home.writable and should_refetch_trajectories(shard))

    def _lacks_scan(self, shard: Shard, uuids: Collection[str]) -> bool:
        steps = shard.project.steps
        if not shard.home.writable:
            return False
        if RESTORE not in shard.receipts:
            return not _partial_verdict_serves(shard, uuids)
        if shard.why_outdated(RESTORE):
            return bool(steps[RESTORE].needs_download(shard))
        return bool(shard.why_outdated(SCAN)) and steps[SCAN].needs_download(shard)

    def _download(self, stored: StoredShard, uuids: Collection[str], origin: Origin | None) -> None:
        assert self._claim, "call `reserving` first"
        load_code(self.project)
        price, shard = self.price(stored, uuids, downloads=True), self._pinned_shard(stored)
        if price.fetch_bytes and stored.id not in self._announced:
            self.project.listener.say(f"Downloading {stored.id}: {format_bytes(price.fetch_bytes)}.")
        self._announced.discard(stored.id)
        self._claim.make_room(price.room_bytes)
        require_free_space(self.home.root, price.room_bytes, stored.id)
        whole = shard and _is_kept_whole(shard)
        order = FetchOrder(None if whole else uuids, self._owner, self._claim.in_home)
        if not shard or not (whole or shard.settings.restored or shard.why_outdated(SCAN) or measurements_due(shard)):
            self._fetch_only(stored.entry, order, origin or self.project.pinned_origin)
            self.fetched[stored.id] = price.fetch_bytes
            return
        shard.project.trajectories.validate()
        materialize(shard.project, RESTORE, shard.id, force=True, order=order)
        self.fetched[stored.id] = price.fetch_bytes
        self._take_steps(Shard(shard.project, shard.id), downloaded=True)

    def _fetch_only(self, entry: ShardEntry, order: FetchOrder, origin: Origin) -> None:
        """Download the episodes and take no step, since no scan or measurement is due."""
        with self.home.staging(entry.shard_id, RESTORE, order.meter) as staging:
            try:
                stage_episodes(origin(), entry, staging, order, self.project.progress(f"{entry.shard_id} fetch"))
            except AllowanceError as error:
                hold_downloads(self.home, error)
                raise
            staging.publish()
        lift_hold(self.home)

    def _take_steps(self, shard: Shard, downloaded: bool) -> None:
        """All but the export, as far as that takes no download."""
        assert self._claim, "call `reserving` first"
        project, order = shard.project, FetchOrder((), self._owner, self._claim.in_home)
        if RESTORE in shard.receipts and shard.why_outdated(SCAN):
            for asset in (RESTORE, GATE) if shard.why_outdated(RESTORE) else (GATE,):
                materialize(project, asset, shard.id, order=order._replace(episodes=None))
        elif shard.scanned and not self._verdict_stands(shard):
            take(shard, project.steps[GATE], order=order)
        if RESTORE not in shard.receipts or project is not self.project:  # These have no tables.
            return
        for step in (project.steps[name] for name in project.steps.assets if name not in (RESTORE, GATE, EXPORT)):
            shard = Shard(project, shard.id)
            if step.name not in shard.due or not shard.why_outdated(step.name) or shard.waiting_for(step.name):
                continue
            if isinstance(step, MeasurementStep):
                self._measure(shard, step.name, order, downloaded)
            else:
                materialize(project, step.name, shard.id, order=order)

    def _measure(self, shard: Shard, name: str, order: FetchOrder, downloaded: bool) -> None:
        """A measurement that fails holds back nothing but a condition that reads it."""
        step = shard.project.steps[name]
        assert isinstance(step, MeasurementStep)
        if (downloaded or shard.home.holds(step.learned_name(shard))) and not step.needs_download(shard):
            load_code(self.project)
            try:
                materialize(self.project, name, shard.id, order=order)
            except MeasurementError as error:
                self.project.listener.say(f"{error} `run {shard.id}` tries again, with no download.")

    def _downloaded_files(self, shard: StoredShard) -> FlowsFiles:
        """The files of this command's own download, which need no second check."""
        waiting = fetched_files(self.home, shard.id, self._owner, shard.entry.digest)
        live = self._pinned_shard(shard)
        return FlowsFiles((live.flows_files() if live else {}) | {episode_of_file(path.name): path for path in waiting})


def _as_recorded(shard: Shard) -> JudgedShard:
    return JudgedShard(shard, shard.table(GATE) if shard.verdict.has_rows else [], shard.verdict.why_withheld)


def _is_kept_whole(shard: Shard) -> bool:
    """Whether the home keeps this shard, and a run would have to download it as well."""
    return RESTORE in shard.receipts and not shard.evicted and shard.settings.keep != "tables" and shard.needs_download


def _covers(shard: Shard, uuids: Collection[str]) -> bool:
    return shard.scanned_episodes.keys() >= set(uuids)


def _partial_verdict_serves(shard: Shard, uuids: Collection[str]) -> bool:
    """Earlier releases judged only the episodes that subsets fetched. An upgrade must cost no download."""
    scanned = shard.scanned and not shard.home.why_unsound(shard.all_receipts[SCAN])
    if (scanned and predict(shard).facts.verdicts["misfit"]) or (not scanned and shard.verdict.found_by_subset):
        return not shard.settings.misfit_share  # A share is of the whole shard, so it takes the whole to tell.
    return scanned and _covers(shard, uuids)
