"""Draws a subset's limit, which opens shards one by one until it is met."""

from collections.abc import Callable, Iterable, Mapping

from pointworld_assets.datasets.quota import CLIPS_PER_EPISODE, Draw, Offer
from pointworld_assets.datasets.report import describe_balance, failed_shards
from pointworld_assets.datasets.request import Request
from pointworld_assets.datasets.writer import Outcome, Writer
from pointworld_assets.droid.fields import FRAMES
from pointworld_assets.droid.ids import episode_in
from pointworld_assets.fetching.blame import Streak
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.tables.splits import Split, leaking_clips
from pointworld_assets.workspace.errors import PointWorldError, ShardsFailedError, UsageError

Offered = dict[str, str]
"""The clips of one shard that a limit may take, each with its value in the balanced column."""
_USUAL_KEYS = [f"{5 * number}:{5 * number + FRAMES}" for number in range(CLIPS_PER_EPISODE)]


class Limit:
    """One draw. `wanted` are the request's entries, by shard."""

    def __init__(self, writer: Writer, request: Request, wanted: Mapping[str, list[str]]) -> None:
        self._writer, self._request, self._wanted = writer, request, wanted
        offers = {}
        for shard_id, names in wanted.items():
            values = {name: request.value_of(name) for name in names}
            offers[shard_id] = Offer.of(request.quota, values, writer.project.entries[shard_id].packed_bytes)
        earlier = {one: clip_ids for one, clip_ids in writer.project.by_shard(request.earlier).items() if one}
        self._draw = Draw(request.quota, offers, earlier)
        for shard_id in request.excluded_shards:
            self._draw.leave_out(shard_id)
        self.chosen = self._draw.chosen
        """The clips that it takes of each shard that it has opened."""

    def rehearse(self, plan: Plan, known: Callable[[str], Offered | None], split: Split) -> bool:
        """Draw with what is known, such as the test clips of `split`. Returns whether it had to guess at a shard."""
        draw, guessed = self._draw, False
        for shard_id in draw.shards_to_open():
            if (offered := known(shard_id)) is None:
                guessed = True
                labels = {one: split.label(one) for one in _usual_clips(self._wanted[shard_id])}
                leaking = {one for one in leaking_clips(labels) if not self._request.may_overlap(one)}
                offered = {one: self._request.value_of(one) for one in labels if one not in leaking}
            draw.open(shard_id, offered)
            plan.at_once = max(plan.at_once, sum(not draw.is_settled(one) for one in draw.chosen))
        return guessed

    def draw(self, price: Callable[[str], list[Price]], open_shard: Callable[[str], Offered]) -> None:
        """Shards that will give no more are written on the way."""
        writer, draw, unsettled, streak = self._writer, self._draw, list[str](), Streak()

        def end(shard_id: str, outcome: Outcome) -> None:
            writer.outcomes[shard_id] = outcome
            if cause := streak.why_stop(outcome.failure):
                raise ShardsFailedError(cause, failed_shards(writer.outcomes))

        for shard_id in draw.shards_to_open():
            prices = price(shard_id)
            if prices[0].fetch_bytes:  # Fetched episodes must make room for the next download.
                for settled in list(filter(draw.is_settled, unsettled)):
                    unsettled.remove(settled)
                    end(settled, writer.fill(settled))
            try:
                with writer.route.admitting(shard_id, prices, least=0):
                    draw.open(shard_id, open_shard(shard_id))
                unsettled.append(shard_id)
                streak.note_success()
            except UsageError:
                raise
            except (PointWorldError, OSError) as error:
                if not (failure := writer.route.blame(shard_id, error)).is_own:
                    raise
                writer.project.listener.say(f"{shard_id} failed, so others take its place: {failure.message}")
                draw.leave_out(shard_id)
                end(shard_id, writer.fail(shard_id, failure))
        for shard_id in self._wanted.keys() - draw.chosen.keys() - writer.outcomes.keys():
            writer.route.release(shard_id)
        if column := self._request.quota.balance:
            self._request.notes += describe_balance(column, draw.counts)


def _usual_clips(entries: Iterable[str]) -> list[str]:
    """With the usual clips in place of each episode."""
    clip_ids = []
    for entry in entries:
        clip_ids += [f"{entry}-{key}" for key in _USUAL_KEYS] if entry == episode_in(entry) else [entry]
    return clip_ids
