"""A subset's work over all its shards: the plan, the shards that a limit needs, and the workers."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pointworld_assets.clips.stored import EXPORT
from pointworld_assets.fetching.blame import ShardFailure, Streak
from pointworld_assets.fetching.prices import Plan, Price, price_confidence, shards_at_once
from pointworld_assets.fetching.queue import ShardQueue
from pointworld_assets.fetching.route import Route
from pointworld_assets.outputs.folder import Chunk, OutputFolder
from pointworld_assets.subsets.condition import Candidates
from pointworld_assets.subsets.part import ShardPart, SubsetShard
from pointworld_assets.subsets.quota import CLIPS_PER_EPISODE, Draw, Offer
from pointworld_assets.subsets.report import describe_balance, failed_shards
from pointworld_assets.subsets.request import Request
from pointworld_assets.tables.schemas import Row
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError
from pointworld_assets.workspace.text import Listener
from pointworld_assets.workspace.workers import R

Measured = dict[str, list[Row]]
_CATALOG_FIRST = "Catalog the shards first, with `run --find ... --keep tables`."


@dataclass
class SubsetWork:
    route: Route
    request: Request
    out: OutputFolder
    shards: dict[str, SubsetShard]
    """Once a limit has been drawn, only those that it opened."""
    chunk: Chunk
    workers: int
    left_out: dict[str, list[str]]
    """The request's entries in each shard that it excludes."""

    @property
    def own(self) -> list[str]:
        """The shards of this chunk."""
        return self._share_of(self.shards)

    def _share_of(self, shard_ids: Iterable[str]) -> list[str]:
        """Leaving a shard out moves no other to another chunk."""
        entries = self.route.project.manifest.entries
        share = self.chunk.shards({one: entries[one].packed_bytes for one in (*shard_ids, *self.left_out)})
        return [shard_id for shard_id in share if shard_id not in self.left_out]

    def plan(self, confidence: bool) -> Plan:
        project, condition = self.route.project, self.request.condition
        plan = Plan(project, "subset", [], self.out.disk_path, shards_at_once(project, self.workers), self.out.uploads)
        if condition and not condition.is_local and not self._decide({}):
            plan.notes.append("The condition compares clips, so all candidates wait on disk until the last is judged.")
            plan.at_once, plan.uploads = len(self.shards), True
            plan.prices = self.prices(self.own)
        elif self.request.quota.limit:
            self._plan_limit(plan)
        else:
            plan.prices = self.prices(self.own)
        if condition and plan.downloads and not self.request.quota.limit:
            plan.notes.append("Episodes that are not judged yet are counted whole, so the condition may keep less.")
        plan.prices += [price_confidence(project, self.out)] if confidence else []
        return plan

    def prices(self, shard_ids: Iterable[str]) -> list[Price]:
        return [self.shards[shard_id].price() for shard_id in shard_ids]

    def _new_draw(self) -> Draw:
        request, entries = self.request, self.route.project.manifest.entries
        wanted = {shard_id: shard.wanted for shard_id, shard in self.shards.items()} | self.left_out
        offers = {
            shard_id: Offer.of(
                request.quota, {one: request.value_of(one) for one in names}, entries[shard_id].packed_bytes
            )
            for shard_id, names in sorted(wanted.items())
        }
        draw = Draw(request.quota, offers)
        for shard_id in self.left_out:
            draw.leave_out(shard_id)
        return draw

    def _plan_limit(self, plan: Plan) -> None:
        """Rehearse the draw. An episode that has not been judged is taken to have the usual number of clips."""
        draw, guessed, home = self._new_draw(), False, self.route.project.home
        for shard_id in draw.shards_to_open():
            if (offer := self.shards[shard_id].predicted_offer()) is None:
                guessed, wanted = True, self.shards[shard_id].wanted
                names = ([one] if ":" in one else [f"{one}-{n}:0" for n in range(CLIPS_PER_EPISODE)] for one in wanted)
                offer = {name: self.request.value_of(name) for of_entry in names for name in of_entry}
            draw.open(shard_id, offer)
            plan.at_once = max(plan.at_once, sum(not draw.is_settled(one) for one in draw.chosen))
        if guessed and self.chunk.of > 1:
            raise UsageError(f"A limit is shared by all chunks, so one cannot draw it alone. {_CATALOG_FIRST}")
        for shard_id, clip_ids in draw.chosen.items():
            self.shards[shard_id].drawn = clip_ids
        plan.prices = self.prices(self._share_of(draw.chosen))
        if guessed:
            plan.prices = [price._replace(certain=False) for price in plan.prices]
            plan.worst_case = [one for one in self.shards if not os.path.exists(home.receipt_path(one, EXPORT))]

    def draw_limit(self) -> dict[str, ShardPart]:
        """Open shards one by one until the limit is met. Returns those that were written, or failed, on the way."""
        draw, waiting, done = self._new_draw(), list[str](), dict[str, ShardPart]()
        streak = Streak()

        def end(shard_id: str, part: ShardPart) -> None:
            done[shard_id] = part
            if cause := streak.why_stop(part.failure):
                raise ShardsFailedError(cause, failed_shards(done))

        for shard_id in draw.shards_to_open():
            for settled in list(filter(draw.is_settled, waiting)) if self.route.fetched else ():
                waiting.remove(settled)
                self.shards[settled].drawn = draw.chosen[settled]
                end(settled, self.shards[settled].fill(self.shards[settled].price()))
            try:
                with self.route.reserving(shard_id):
                    draw.open(shard_id, self.shards[shard_id].offer())
                waiting.append(shard_id)
                streak.note_success()
            except UsageError:
                raise
            except (PointWorldError, OSError) as error:
                if not (failure := self.route.blame(shard_id, error)).is_own:
                    raise
                self.route.project.listener.say(f"{shard_id} failed, so others take its place: {failure.message}")
                draw.leave_out(shard_id)
                end(shard_id, self.shards[shard_id].fail(failure))
        for shard_id in self.shards.keys() - draw.chosen.keys() - done.keys():
            self.route.release(shard_id)
        self.shards = {shard_id: self.shards[shard_id] for shard_id in sorted({*draw.chosen, *done})}
        for shard_id, clip_ids in draw.chosen.items():
            self.shards[shard_id].drawn = clip_ids
        if self.request.quota.balance:
            self.request.notes += describe_balance(self.request.quota.balance, draw.counts)
        return done

    def decide_condition(self, plan: Plan) -> None:
        """For a condition that compares clips: judge and measure every shard's candidates, then try it on all."""
        if self.request.matching is None and plan.shortfalls:
            raise PointWorldError(f"{plan.shortfalls[0]} {plan.notes[0]} {_CATALOG_FIRST}")

        def prepare(shard_id: str, price: Price) -> tuple[Measured, int | None, ShardFailure | None]:
            try:
                with self.route.reserving(shard_id, price.passing_bytes if self.request.matching is None else 0):
                    return dict(self.shards[shard_id].candidates().measured), self.route.fetched.get(shard_id), None
            except (PointWorldError, OSError) as error:
                return {}, None, self.route.blame(shard_id, error)

        queue, measured, failures = self._queue(plan), {}, {}
        for shard_id, (rows, fetched, failure) in self._run_all(queue, plan, prepare):
            measured[shard_id] = rows
            self.route.fetched |= {} if fetched is None else {shard_id: fetched}
            if failure:  # Without this shard the condition cannot be decided.
                queue.stop(f"{shard_id} failed: {failure.message}")
                failures[shard_id] = failure
        if failures or queue.held_back or not self._decide(measured):
            cause = queue.cause or "The condition could not be decided."
            raise ShardsFailedError(
                f"{cause} What was fetched waits in retired/, and is not downloaded again.",
                (shard_id for shard_id, failure in failures.items() if failure.is_own),
            )

    def fill(self, plan: Plan) -> Iterator[tuple[str, ShardPart]]:
        """Yields each of the plan's shards as it ends."""

        def fill(shard_id: str, price: Price) -> tuple[ShardPart, Counter[str]]:
            before = self.out.removed.copy()
            filled = self.shards[shard_id].fill(price)
            removed, self.out.removed = self.out.removed - before, before  # This may be another process.
            return filled, removed

        queue, streak = self._queue(plan), Streak()
        for shard_id, (filled, removed) in self._run_all(queue, plan, fill):
            self.out.removed += removed
            if (cause := streak.why_stop(filled.failure)) and not queue.cause:
                self.route.project.listener.say(f"No more downloads start. {cause}")
                queue.stop(cause)
            yield shard_id, filled
        for held in queue.held_back:
            yield held.shard_id, self.shards[held.shard_id].fail(ShardFailure(f"{held.error}"))

    def _queue(self, plan: Plan) -> ShardQueue:
        return ShardQueue(
            self.route.project, [p.shard_id for p in plan.prices if p.shard_id in self.shards], plan.downloads
        )

    def _run_all(self, queue: ShardQueue, plan: Plan, work: Callable[[str, Price], R]) -> Iterator[tuple[str, R]]:
        prices = {price.shard_id: price for price in plan.prices}

        def in_worker(shard_id: str, listener: Listener) -> R:
            self.route.project.listener = listener
            return work(shard_id, prices[shard_id])

        busy = sum(bool(price.fetch_bytes or price.room_bytes) for price in plan.prices)
        workers = min(self.workers, busy)
        return queue.run_all(in_worker, workers if workers > 1 else 0)

    def _decide(self, measured: dict[str, Measured]) -> bool:
        """Try a condition that is not local, if all that it needs is known."""
        condition, candidates, own = self.request.condition, [], set(self.own)
        assert condition
        for shard_id, shard in self.shards.items():
            judged, rows = self.route.predict(shard_id, shard.episodes), measured.get(shard_id, {})
            if judged and all(step.name in rows for step in condition.unmeasured(judged)):
                candidates.append(Candidates(judged, shard.episodes, rows))
            elif shard_id not in own:
                raise UsageError(f"The condition compares clips, so a chunk cannot decide it alone. {_CATALOG_FIRST}")
        if len(candidates) < len(self.shards):
            return False
        self.request.matching, self.request.gaps = condition.decide(candidates)
        return True
