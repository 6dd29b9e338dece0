"""A subset's work over all its shards: the plan, and the workers that carry it out."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pointworld_assets.curation.condition import Candidates
from pointworld_assets.curation.request import Request
from pointworld_assets.curation.subset_shard import Filled, SubsetShard
from pointworld_assets.fetching.prices import Plan, Price, price_confidence, shards_at_once
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs.folder import OutputFolder
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import PointWorldError, UsageError, explain
from pointworld_assets.workspace.progress import Listener
from pointworld_assets.workspace.workers import R

Measured = dict[str, list[Row]]
_CATALOG_FIRST = "Catalog the shards first, with `run --find ... --keep tables`."


@dataclass
class SubsetWork:
    route: Route
    request: Request
    out: OutputFolder
    shards: dict[str, SubsetShard]
    own: list[str]
    """The shards of this chunk."""
    workers: int

    def plan(self, confidence: bool) -> Plan:
        project, condition, notes = self.route.project, self.request.condition, []
        waits = bool(condition and not condition.is_local and not self._decide({}))
        prices = [self.shards[shard_id].price() for shard_id in self.own]
        if waits:
            notes.append("The condition compares clips, so all candidates wait on disk until the last is judged.")
        if condition and any(price.fetch_bytes for price in prices):
            notes.append("Episodes that are not judged yet are counted whole, so the condition may keep less.")
        return Plan(
            project,
            "subset",
            [*prices, *([price_confidence(project, self.out)] if confidence else [])],
            None if self.out.uploads else self.out.root,
            len(prices) if waits else shards_at_once(project, self.workers),
            uploads=self.out.uploads or waits,
            notes=notes,
        )

    def decide_condition(self, plan: Plan) -> None:
        """For one that is not local: judge and measure every shard's candidates, and then try it on them all."""
        if self.request.meeting is None and plan.shortfalls:
            raise PointWorldError(f"{plan.shortfalls[0]} {plan.notes[0]} {_CATALOG_FIRST}")

        def prepare(shard_id: str, price: Price) -> tuple[Measured, int | None, str | None]:
            try:
                with self.route.reserving(shard_id, price.passing_bytes if self.request.meeting is None else 0):
                    return dict(self.shards[shard_id].candidates().measured), self.route.fetched.get(shard_id), None
            except (PointWorldError, OSError) as error:
                return {}, None, explain(error)

        queue, measured, failed = self._queue(plan), {}, False
        for shard_id, (rows, fetched, failure) in self._work_off(queue, plan, prepare):
            measured[shard_id] = rows
            self.route.fetched |= {} if fetched is None else {shard_id: fetched}
            if failure:  # Without this shard the condition cannot be decided.
                queue.stop(f"{shard_id} failed: {failure}")
                failed = True
        if failed or queue.held_back or not self._decide(measured):
            raise PointWorldError(f"{queue.cause} What was fetched waits in retired/, and is not downloaded again.")
        plan.prices = [self.shards[shard_id].price() for shard_id in self.own]

    def fill(self, plan: Plan) -> Iterator[tuple[str, Filled]]:
        """Yields each shard as it ends."""

        def fill(shard_id: str, price: Price) -> tuple[Filled, Counter[str]]:
            before = self.out.removed.copy()
            filled = self.shards[shard_id].fill(price)
            removed, self.out.removed = self.out.removed - before, before  # This may be another process.
            return filled, removed

        queue = self._queue(plan)
        for shard_id, (filled, removed) in self._work_off(queue, plan, fill):
            self.out.removed += removed
            if filled.stops_downloads:
                queue.stop(filled.stops_downloads)
            yield shard_id, filled
        yield from ((held.shard_id, self.shards[held.shard_id].fail(f"{held.error}")) for held in queue.held_back)

    def _queue(self, plan: Plan) -> ShardQueue:
        return ShardQueue(self.route.project, self.own, plan.downloads)

    def _work_off(self, queue: ShardQueue, plan: Plan, work: Callable[[str, Price], R]) -> Iterator[tuple[str, R]]:
        prices = {price.shard_id: price for price in plan.prices}

        def in_worker(shard_id: str, listener: Listener) -> R:
            self.route.project.listener = listener
            return work(shard_id, prices[shard_id])

        busy = sum(bool(price.fetch_bytes or price.keep_bytes or price.passing_bytes) for price in plan.prices)
        workers = min(self.workers, busy)
        return queue.work_off(in_worker, workers if workers > 1 else 0)

    def _decide(self, measured: dict[str, Measured]) -> bool:
        """Try a condition that is not local, if all that it needs is known."""
        condition, candidates = self.request.condition, []
        assert condition
        for shard_id, shard in self.shards.items():
            judged, rows = self.route.foresee(shard_id, shard.episodes), measured.get(shard_id, {})
            if judged and all(step.name in rows for step in condition.unmeasured(judged)):
                candidates.append(Candidates(judged, shard.episodes, rows))
            elif shard_id not in self.own:
                raise UsageError(f"The condition compares clips, so a chunk cannot decide it alone. {_CATALOG_FIRST}")
        if len(candidates) < len(self.shards):
            return False
        self.request.meeting, self.request.gaps = condition.decide(candidates)
        return True
