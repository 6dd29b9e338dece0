"""The one writer: from rows to a folder. Subsets, checkouts and mixtures differ in where their rows come from.

It plans, writes each part that is not current, retires the parts that are no longer wanted, and seals the folder.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from pointworld_assets.clips.clip_source import ClipSource, Copies
from pointworld_assets.clips.folder import Layout, PartFacts, clips_in, part_inputs
from pointworld_assets.clips.places import Digests
from pointworld_assets.clips.reading import Reading
from pointworld_assets.clips.staged import ReadyTars
from pointworld_assets.clips.stored import StoredShard
from pointworld_assets.clips.stored_episode import decode_payloads
from pointworld_assets.clips.verdict import Verdict
from pointworld_assets.datasets.chunks import ALL_CHUNKS, Chunk
from pointworld_assets.datasets.description import Description, Report, with_instructions
from pointworld_assets.datasets.destination import Destination, output_folder, peek_at_folder
from pointworld_assets.datasets.folder import OutputFolder
from pointworld_assets.datasets.supply import Supply
from pointworld_assets.datasets.versions import Versions, reading_of_replay
from pointworld_assets.droid.flows import Episode, copy_clips
from pointworld_assets.droid.ids import key_of
from pointworld_assets.droid.manifest import FLOWS_SUFFIX
from pointworld_assets.engine.action_files import Recordings, judged_by, write_action_files
from pointworld_assets.engine.budget import OverBudgetError
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.blame import ShardFailure, Streak
from pointworld_assets.fetching.prices import Plan, Price, shards_at_once
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.fetching.route import Origin, Route
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.actions import ClipActions
from pointworld_assets.training.identity import labelled
from pointworld_assets.training.index import MIXTURE
from pointworld_assets.training.tars import JOINTS_MEMBER, Sample, joints_in, stage_tars
from pointworld_assets.workspace.errors import PointWorldError, UsageError
from pointworld_assets.workspace.files import Staging, digest_value, disk_of
from pointworld_assets.workspace.home import Inputs
from pointworld_assets.workspace.text import Listener, some_of
from pointworld_assets.workspace.workers import R

Actions = tuple[object, Callable[[str], ClipActions]]
"""All that a part's actions depend on, and what looks up a clip's."""


@dataclass
class Part:
    """The rows that go into one set of tars: a shard's, or a whole mixture's."""

    name: str
    rows: list[Row]
    """As in `clips.parquet`, in order, each with its `size`."""
    about: dict[str, Any] = field(default_factory=dict)
    """What the command's report says of it."""
    certain: bool = True
    """False if the gate may yet say otherwise, or only writing it will tell its size."""
    waiting: Collection[str] = ()
    """Clips and episodes whose fetched files stay in the home, since another setting would let them through."""


class Outcome(NamedTuple):
    """How a part ended."""

    facts: PartFacts
    size: int
    skipped: bool = False
    fetched_bytes: int = 0
    seconds: float = 0
    failure: ShardFailure | None = None


class Writer(ABC):
    kind: str
    """Of its folder."""
    command_name: str
    out: OutputFolder
    route: Route
    origin: Origin | None = None
    """Where its shards are downloaded from, if not from the pinned release."""
    reading: Reading | None = None
    """What its recipe has read. A checkout reads nothing that can change."""
    is_replay = False
    """Whether its recipe lists the clips that it once gave, and so chooses nothing."""
    with_misfits = False
    copies_flows = True
    """Whether its flows files are cut from flows files, as opposed to made from the clips' arrays."""

    def __init__(self, project: Project, layout: Layout = "wds", chunk: Chunk = ALL_CHUNKS, workers: int = 1) -> None:
        self.project = project
        self.layout = layout
        self.tar_size = int(project.settings.tar_size)
        self.chunk = chunk
        self.workers = workers
        self.outcomes: dict[str, Outcome] = {}

    # Where the rows come from.

    @abstractmethod
    def part_names(self) -> list[str]:
        """Of the whole dataset."""

    @abstractmethod
    def expect(self, name: str) -> Part | Price:
        """With no download and no change. A price stands for a part whose rows only a download can tell."""

    def choose(self, name: str) -> Part:
        """It may download and judge the part's shard."""
        part = self.expect(name)
        assert isinstance(part, Part)
        return part

    @abstractmethod
    def recipe_file(self, report: Report | None, rows: list[Row]) -> bytes:
        """The folder's `recipe.yaml`. It gets a report and rows once the folder is whole."""

    @abstractmethod
    def identity(self) -> object:
        """The same for the chunks of one dataset."""

    @abstractmethod
    def describe(self, pending: list[str]) -> Description:
        """From `outcomes`. `pending` are the parts that other chunks have still to write."""

    # What most kinds of dataset leave as it is.

    def own_parts(self) -> list[str]:
        """Those that this chunk writes."""
        return self.part_names()

    def command(self) -> list[str]:
        """The arguments that write the folder again, up to its address."""
        return ["subset", self.out.recipe_address, "--out"]

    def prepare(self, place: Destination | None) -> None:
        """Before the folder is touched. It raises if the command cannot work."""
        return

    def make_plan(self) -> Plan:
        return self.add_to_plan(self.new_plan(), self.own_parts())

    def fill_all(self, plan: Plan) -> None:
        """Write the chunk's parts that have no outcome yet. One that fails by its own fault holds up no other."""
        own = self.own_parts()
        names = [name for name in own if name not in self.outcomes]
        prices = {price.shard_id: price for price in plan.prices}
        queue, streak = ShardQueue(self.project, names, plan.downloads), Streak()
        for name, outcome in self.in_workers(queue, plan, lambda name: self.fill(name, prices.get(name))):
            self.outcomes[name] = outcome
            if (cause := streak.why_stop(outcome.failure)) and not queue.cause:
                self.project.listener.say(f"No more downloads start. {cause}")
                queue.stop(cause)
            done = sum(one.size for one in self.outcomes.values())
            self.project.progress("all shards")(done, done * len(own) // len(self.outcomes))
        for held in queue.held_back:
            self.outcomes[held.shard_id] = self.fail(held.shard_id, ShardFailure(f"{held.error}"))

    def copies(self, shard_id: str, digests: Digests) -> Copies:
        shard = StoredShard(self.project.home, self.project.manifest.entry(shard_id))
        return ClipSource(shard, digests, folder=self.out)

    def verdict(self, shard_id: str) -> Verdict | None:
        """As it is now. None if the home does not know the shard."""
        return Shard(self.project, shard_id).current_verdict if shard_id in self.project.entries else None

    def inputs(self, part: Part) -> Inputs:
        inputs = part_inputs(labelled(part.rows), self.layout, self.tar_size)
        if self.layout == "h5" and self.copies_flows:  # A flows file also says what its episode is.
            inputs["episodes"] = digest_value([(row["task"], row["success"]) for row in part.rows])
        return inputs

    def facts(self, part: Part) -> PartFacts:
        """Of a part that is current, or has just been staged."""
        return PartFacts(
            clips={row["clip_id"]: row["split"] for row in part.rows},
            digests={row["clip_id"]: row["clip_digest"] for row in part.rows},
            about=part.about,
            chunk=self.chunk,
            with_misfits=self.with_misfits,
        )

    def table(self, part: Part) -> list[Row]:
        """Its rows of `clips.parquet`, once it is written."""
        return part.rows

    def supply(self, part: Part) -> Supply:
        return Supply(self.route, part.rows, self.copies, self.layout == "h5" and self.copies_flows, self.origin)

    def stage(self, part: Part, supply: Supply, staging: Staging) -> None:
        supply.complete_digests()
        self._require_fitting_joints(part, supply)
        if self.layout == "h5":
            self.stage_flows(part, supply, staging)
        elif part.rows and not self._stage_ready_tars(part, supply, staging):
            samples = (Sample(r["split"], r["clip_id"], supply.read(r["shard_id"], r["clip_id"])) for r in part.rows)
            stage_tars(staging, "", part.name, samples, self.tar_size)

    def _stage_ready_tars(self, part: Part, supply: Supply, staging: Staging) -> bool:
        was_priced_so = bool(self._ready_tars(part, supply))
        supply.fetch(part.name)
        if (ready := self._ready_tars(part, supply)) and ready.stage(staging, ""):
            return True
        if was_priced_so:
            self.route.budget.extend(part.name, in_output=sum(row["size"] for row in part.rows), error=OverBudgetError)
        return False

    def _ready_tars(self, part: Part, supply: Supply) -> ReadyTars | None:
        ready = supply.ready_tars(part.name, self.tar_size) if self.layout == "wds" else None
        return ready if ready and disk_of(ready.folder) == disk_of(self.out.root) else None

    def stage_flows(self, part: Part, supply: Supply, staging: Staging) -> None:
        for (shard_id, uuid), group in groupby(part.rows, lambda row: (row["shard_id"], row["episode_uuid"])):
            rows = list(group)
            path = supply.flows_file(shard_id, clip_ids := [row["clip_id"] for row in rows])
            with Episode(path, uuid=uuid) as episode, staging.path(f"{uuid}{FLOWS_SUFFIX}") as target:
                copy_clips(episode, target, set(map(key_of, clip_ids)), rows[0]["task"], rows[0]["success"])

    @cached_property
    def recordings(self) -> Recordings:
        return Recordings(self.project.trajectories, self.project.tables)

    def instructions(self) -> Mapping[str, list[str]]:
        return self.project.tables.instructions

    def actions(self, part: Part) -> Actions:
        """From the recordings. A clip's joints prove that a recording is the one that it fits."""
        rows = {row["clip_id"]: row for row in part.rows}
        verdicts = {shard_id: self.verdict(shard_id) for shard_id in sorted({row["shard_id"] for row in part.rows})}

        @cache
        def written() -> Copies:
            return Copies(self.facts(part).digests, self.out.live_files(part.name))

        @cache
        def begin_fetching() -> None:
            self.recordings.begin_fetching(part.rows)

        def look_up(clip_id: str) -> ClipActions:
            begin_fetching()
            row, verdict = rows[clip_id], verdicts[rows[clip_id]["shard_id"]]
            if verdict and verdict.shard.digests.get(clip_id) == row["clip_digest"]:
                joints = verdict.shard.scanned_clips[clip_id].joint_array("joint_positions")
            else:
                joints = decode_payloads(written().read(clip_id, [JOINTS_MEMBER]))["joint_positions"]
            return self.recordings.actions_of(row, joints)

        judged = [value for verdict in verdicts.values() if verdict for value in judged_by(verdict)]
        return [*judged, self.recordings.instructions_digest], look_up

    def least_to_keep(self, planned: Price | None) -> int | None:
        """For a part that may prove much smaller than its price. None if it needs all of that."""
        return None

    def write_prices(self, part: Part, supply: Supply) -> list[Price]:
        """By shard, what writing the part downloads and keeps."""
        prices = [price._replace(certain=part.certain) for price in supply.prices()]
        ready = self._ready_tars(part, supply)
        return [price._replace(keep_bytes=ready.bytes_to_add) for price in prices] if ready else prices

    def outcome_of_failure(self, name: str, failure: ShardFailure) -> Outcome:
        return Outcome(self.out.facts(name), self.out.size_of(name), failure=failure)

    # The same for all.

    def plan(self, place: Destination | None) -> Plan:
        """The plan that `write` would announce and carry out."""
        self.prepare(place)
        with peek_at_folder(self.project, place, self.kind) as self.out:
            if place:
                self.out.require_usable()
            self.route = Route(self.project, self.out.root, self.out.disk_path)
            return self._plan_with_leaving()

    def write(self, place: Destination, defined: bool = False) -> Report:
        """`defined` says that a file beside the folder defines it."""
        self.prepare(place)
        out = self.out = output_folder(self.project, place, self.kind, self.chunk)
        self.route = Route(self.project, out.root, out.disk_path)
        request = [self.identity(), self.layout, self.project.settings.shaping]
        with out.claimed(self.command, self.recipe_file, request, self.layout, defined):
            before = {file.path for file in out.all_retired_files()}
            self.route.announce(plan := self.make_plan())
            try:
                self.fill_all(plan)
            finally:
                out.ask_the_gate()
            with out.lock("finish"):
                return self._finish(before, defined)

    def new_plan(self) -> Plan:
        at_once = shards_at_once(self.project, self.workers)
        return Plan(self.project, self.command_name, [], self.out.disk_path, at_once, self.out.uploads)

    def add_to_plan(self, plan: Plan, names: list[str]) -> Plan:
        progress, entries = self.project.progress("planning"), self.project.entries
        sizes = [entries[name].packed_bytes if name in entries else 0 for name in names]
        total = sum(sizes)
        for name, done in zip(names, accumulate(sizes), strict=True):
            self._add_to_plan(plan, name)
            progress(done, total)
        return plan

    def _add_to_plan(self, plan: Plan, name: str) -> None:
        expected = self.expect(name)
        if isinstance(expected, Price):
            plan.prices.append(expected)
            return
        if self.out.is_current(name, self.inputs(expected)):
            plan.prices += self._prices_of_current(expected)
            return
        supply = self.supply(expected)
        plan.prices += self._prices(expected, supply)
        plan.at_once = max(plan.at_once, supply.at_once)
        plan.leaving += len(self.out.facts(name).digests.keys() - {row["clip_id"] for row in expected.rows})

    def _prices(self, part: Part, supply: Supply) -> list[Price]:
        """Of a part that is not current. Its old files go if it holds all their clips again."""
        prices = self.write_prices(part, supply) or self._prices_of_current(part)
        if part.name == MIXTURE or not self.out.facts(part.name).digests.items() <= self.facts(part).digests.items():
            return prices
        [price], old = prices, min(prices[0].keep_bytes, self.out.size_of(part.name))
        return [price._replace(keep_bytes=price.keep_bytes - old, passing_bytes=price.passing_bytes + old)]

    def fill(self, name: str, planned: Price | None = None) -> Outcome:
        """Write one part, unless it is current."""
        try:
            return self._fill(name, planned)
        except UsageError:
            raise
        except (PointWorldError, OSError) as error:
            outcome = self.fail(name, self.route.blame(name, error))
            if name == MIXTURE:  # There is no other part to go on with.
                raise
            return outcome

    def fail(self, name: str, failure: ShardFailure) -> Outcome:
        """A failure removes nothing, unless the gate has refused it."""
        if any(self._refused(self.out.facts(name).digests)):
            self.out.retire_part(name)
        return self.outcome_of_failure(name, failure)

    def in_workers(self, queue: ShardQueue, plan: Plan, work: Callable[[str], R]) -> Iterator[tuple[str, R]]:
        def in_worker(name: str, listener: Listener) -> R:
            self.project.listener = listener
            return work(name)

        workers = min(self.workers, sum(bool(price.fetch_bytes or price.room_bytes) for price in plan.prices))
        return queue.run_all(in_worker, workers if workers > 1 else 0)

    def _fill(self, name: str, planned: Price | None) -> Outcome:
        route, out, began = self.route, self.out, time.monotonic()
        self._release_if_published(name)
        with ExitStack() as room:
            # The room for what is kept is held from the start, so that no download begins in vain.
            prices = self._on_disk_at_once([planned] if planned else [])
            granted = room.enter_context(route.admitting(name, prices, least=self.least_to_keep(planned)))
            part = self.choose(name)
            is_current = out.is_current(name, self.inputs(part))
            if not is_current:
                supply = self.supply(part)
                prices = self._on_disk_at_once(self.write_prices(part, supply) if part.certain else [])
                if not _is_covered(prices, planned, granted):
                    room.close()
                    room.enter_context(route.admitting(name, prices, supply.at_once))
                self._write_part(part, supply)
            else:
                self._require_unrefused(part)
                out.keep_part(name, self.inputs(part), self.facts(part))
            fetched = route.fetched.get(name, 0)
            for shard_id in {name, *(row["shard_id"] for row in part.rows)}:
                route.release(shard_id, but=part.waiting)
            out.prune(name)
            facts, instructions = self.facts(part), self.instructions()
            out.keep_rows(name, [with_instructions(row, instructions) for row in self.table(part)])
            if self.layout == "wds" and facts.clips:
                write_action_files(out, name, self.kind, *self.actions(part))
        seconds = 0 if is_current else time.monotonic() - began
        return Outcome(facts, out.size_of(name), is_current, fetched, seconds)

    def _release_if_published(self, name: str) -> None:
        """After a kill between a part's files and its receipt, its fetched episodes would take the rewrite's room."""
        if (receipt := self.out.part(name)) and receipt.void and self.layout == "wds":
            digests = self.out.facts(name).digests
            if digests and not Copies(digests, self.out.live_files(name, thorough=True)).missing(digests):
                self.route.release(name)

    def _write_part(self, part: Part, supply: Supply) -> None:
        # The gate takes a part's lock while it holds a shard's, so that lock is not held during downloads.
        with self.out.staging(f"{part.name}-next") as staging:
            self.stage(part, supply, staging)
            with self.out.lock(part.name):
                self._require_unrefused(part)  # Writing may have taken hours.
                self.out.publish_part(part.name, staging, self.inputs(part), self.facts(part))

    def _require_unrefused(self, part: Part) -> None:
        digests = self.facts(part).digests
        for verdict, clip_id in self._refused(digests):
            verdict.require_unrefused(clip_id, digests[clip_id])

    def _require_fitting_joints(self, part: Part, supply: Supply) -> None:
        """Of some misfits, only the joints are on record."""
        for shard_id in supply.shard_ids:
            if not self.with_misfits and (verdict := self.verdict(shard_id)) and verdict.known.joints:
                for row in (row for row in part.rows if row["shard_id"] == shard_id):
                    joints = joints_in(supply.peek(shard_id, row["clip_id"], [JOINTS_MEMBER]))
                    verdict.require_unrefused(row["clip_id"], row["clip_digest"], joints)

    def _refused(self, clips: Digests) -> Iterator[tuple[Verdict, str]]:
        """The clips that the folder may not hold, each after the verdict that says so."""
        for shard_id in self.project.shards_of(clips):
            if not self.with_misfits and (verdict := self.verdict(shard_id)):
                yield from ((verdict, clip_id) for clip_id in verdict.refused(clips))

    def _prices_of_current(self, part: Part) -> list[Price]:
        """Judging its shard again may still take recordings."""
        uuids = {row["episode_uuid"] for row in part.rows}
        if part.name not in self.project.entries or part.certain:
            return [] if part.name == MIXTURE else [Price(part.name, len(uuids))]
        return [self.route.price(Shard(self.project, part.name), uuids, downloads=False)]

    def _on_disk_at_once(self, prices: list[Price]) -> list[Price]:
        """A bucket's tars leave the disk, where at most one of each split is open."""
        if not self.out.uploads:
            return prices
        share = min(1, 2 * self.tar_size / max(sum(price.keep_bytes for price in prices), 1))
        return [price._replace(keep_bytes=int(price.keep_bytes * share)) for price in prices]

    def _plan_with_leaving(self) -> Plan:
        plan = self.make_plan()
        plan.leaving += sum(len(self.out.facts(name).digests) for name in self._other_parts())
        if plan.leaving:
            plan.notes.append(f"{plan.leaving} clips would leave {self.out.address}, and be retired.")
        return plan

    def _other_parts(self) -> list[str]:
        """The folder's parts that are no longer wanted.

        A chunk leaves the other chunks' parts in a folder that they share. Elsewhere, it keeps only its own.
        """
        parts, chunk, own = self.out.parts(), self.chunk, set(self.own_parts())
        writers = {Chunk(*self.out.facts(name).chunk) for name in parts if parts[name] and name not in own}
        has_sibling = any(other.of == chunk.of and other != chunk for other in writers)
        is_shared = has_sibling or ALL_CHUNKS in writers or len(writers) > 1
        return sorted(parts.keys() - (set(self.part_names()) if is_shared else own))

    def _finish(self, retired_before: set[Path], defined: bool) -> Report:
        out, failed, all_have_run = self.out, any(one.failure for one in self.outcomes.values()), False
        if not failed:
            for name in self._other_parts():
                out.retire_part(name)
                self.route.release(name)
            out.ask_the_gate()
        if self.chunk.of > 1 and not failed:
            all_have_run = out.finish_chunk([self.identity(), self.layout], self.outcomes)
        else:
            out.refresh()
        pending = self._take_other_chunks_parts()
        description = self.describe(pending)
        if retired := out.count_retired(retired_before):
            description.report["retired"] = retired
            description.report["notes"].append(
                f"Retired {retired} clips that the folder held. They come back with no download, "
                "and `evict --retired` deletes them."
            )
        clip_ids = {clip_id for outcome in self.outcomes.values() for clip_id in outcome.facts.clips}
        # After a failure that changed nothing, the old description still fits a folder that holds other clips.
        if not (failed and out.is_described and any(clips_in(part).keys() - clip_ids for part in out.parts().values())):
            if self.reading and not (failed or pending):
                reading = reading_of_replay(out, self.reading, defined) if self.is_replay else self.reading
                Versions(self.project).store(out, reading, {*self.outcomes, *self.project.shards_of(clip_ids)})
            out.seal(description, clip_ids, whole=not (failed or pending))
        if pending and all_have_run:
            raise PointWorldError(
                f"Every chunk has run, but {out.address} lacks {some_of(pending)}: the catalog or the request changed "
                "between the chunks, so they do not cover one choice. Run them again, with the same arguments."
            )
        return description.report

    def _take_other_chunks_parts(self) -> list[str]:
        """Returns those that are not written yet."""
        pending = []
        for name in (name for name in self.part_names() if name not in self.outcomes):
            part = self.expect(name) if self.out.part(name) else None
            if isinstance(part, Part) and self.out.is_current(name, self.inputs(part)):
                self.outcomes[name] = Outcome(self.facts(part), self.out.size_of(name))
            else:
                pending.append(name)
        self.outcomes = dict(sorted(self.outcomes.items()))
        return pending


def _is_covered(prices: Iterable[Price], planned: Price | None, granted: int) -> bool:
    """Whether the room that was admitted for the plan does for these prices."""
    if not planned:
        return False
    return all(price.keep_bytes <= granted and price.fetch_bytes <= planned.fetch_bytes for price in prices)
