"""Draws a subset's limit: prices it, and has workers carry out its schedule."""

from collections.abc import Mapping
from dataclasses import replace

from pointworld_assets.datasets.crew import Crew, Shards
from pointworld_assets.datasets.forecast import MARGIN, Candidates, Forecast
from pointworld_assets.datasets.quota import Draw, Offer
from pointworld_assets.datasets.report import describe_balance
from pointworld_assets.datasets.request import Request
from pointworld_assets.datasets.schedule import Schedule
from pointworld_assets.datasets.writer import Writer
from pointworld_assets.fetching.prices import Plan
from pointworld_assets.tables.splits import Split, leaking_clips
from pointworld_assets.workspace.errors import PointWorldError


class Limit:
    """One draw. `wanted` are the request's entries by shard, and `split` has the test clips that are known."""

    def __init__(
        self, writer: Writer, request: Request, wanted: Mapping[str, list[str]], split: Split, shards: Shards
    ) -> None:
        self._writer = writer
        self._request = request
        self._split = split
        self._shards = shards
        self._candidates, offers = {}, {}
        for shard_id, names in wanted.items():
            values, entry = {name: request.value_of(name) for name in names}, writer.project.entries[shard_id]
            offers[shard_id] = Offer.of(request.quota, values, entry.packed_bytes)
            self._candidates[shard_id] = Candidates(values, entry.bytes_of(1) * entry.tar_growth)
        earlier = {one: clip_ids for one, clip_ids in writer.project.by_shard(request.earlier).items() if one}
        self._draw = Draw(request.quota, offers, earlier)
        for shard_id in request.excluded_shards:
            self._draw.leave_out(shard_id)
        self._forecast = Forecast(self._draw, self._candidates, shards.look_up, self._without_leaks)
        self.chosen = self._draw.chosen
        """The clips that it takes of each shard that it has opened."""

    def rehearse(self) -> tuple[dict[str, list[str]], list[str]]:
        """The clips that it is expected to take, by shard, and the shards at which it had to guess."""
        chosen = self._forecast.usual_draw()
        return chosen, [shard_id for shard_id in chosen if self._forecast.known(shard_id) is None]

    def count_what_waits(self, plan: Plan) -> None:
        """A balance takes clips of its first shards until its end, so they wait, with some to spare."""
        if self._request.quota.balance:
            kept = sum(price.keep_bytes for price in plan.prices)
            to_spare = min((MARGIN - 1) * kept, sum(price.passing_bytes for price in plan.prices))
            plan.waiting_bytes = int(to_spare + kept * plan.uploads) - self._writer.route.waiting_bytes()

    def draw(self, plan: Plan) -> None:
        """Shards that will give no more are written on the way."""
        writer, quota = self._writer, self._request.quota
        if quota.balance and plan.worst_case and plan.shortfalls:
            raise PointWorldError(
                f"{plan.shortfalls[0]} A balanced set is written only once it is all drawn, so nothing was downloaded. "
                "Lower --limit, free some space or raise DISK_BUDGET."
            )
        schedule = Schedule(self._draw, self._forecast)
        if schedule.needed:
            most = min(writer.workers, len(self._candidates))
            workers = next((n for n in range(most, 1, -1) if not replace(plan, at_once=n).shortfalls), 1)
            Crew(writer, self._shards, schedule, workers).work()
        for shard_id in self._candidates.keys() - self.chosen.keys() - writer.outcomes.keys():
            writer.route.release(shard_id)
        if quota.balance:
            self._request.notes += describe_balance(quota.balance, self._draw.counts)

    def _without_leaks(self, clip_ids: list[str]) -> list[str]:
        leaking = leaking_clips({one: self._split.label(one) for one in clip_ids})
        return [one for one in clip_ids if one not in leaking or self._request.may_overlap(one)]
