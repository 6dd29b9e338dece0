"""A limit's draw on rows alone, with downloads that take no time. The tests and the benchmarks share it."""

from dataclasses import dataclass, field

from pointworld_assets.datasets.forecast import Candidates, Forecast, Known
from pointworld_assets.datasets.quota import Draw, Offer
from pointworld_assets.datasets.schedule import Schedule, Work


@dataclass
class Drawn:
    draw: Draw
    downloads: list = field(default_factory=list)
    written: dict = field(default_factory=dict)
    """The clips of each part that was written on the way."""
    waiting: dict = field(default_factory=dict)
    """The clips on disk of each shard that was opened."""
    most_on_disk: int = 0
    """Clips that were written or waited, less those of the shards in flight."""
    seconds: float = 0

    @property
    def wasted(self):
        """The downloads that the draw did not need, and those that it has to repeat."""
        chosen = self.draw.chosen
        repeated = [one for one, held in self.waiting.items() if not set(chosen.get(one, ())) <= held]
        return [one for one in self.downloads if one not in chosen] + repeated


def drawn(shards, quota, workers=1, seconds=lambda shard_id: 1, catalogued=(), failing=(), stop_after=None):
    """`shards` gives each episode of each shard its value, and how many of its clips may be taken."""

    def offered(shard_id):
        return {
            f"{u}-{5 * n}:{5 * n + 11}": value for u, (value, count) in shards[shard_id].items() for n in range(count)
        }

    candidates = {one: Candidates({u: value for u, (value, _) in held.items()}, 1) for one, held in shards.items()}
    draw = Draw(quota, {one: Offer.of(quota, held.values, 1) for one, held in candidates.items()})
    forecast = Forecast(draw, candidates, lambda one: Known(offered(one)) if one in catalogued else None, list)
    schedule, result, running, thinned = Schedule(draw, forecast), Drawn(draw), [], {}
    while len(result.downloads) != stop_after:
        while len(running) < workers and (task := schedule.next_task([task for _, task in running], workers)):
            running.append((result.seconds + (seconds(task.shard_id) if task.work is Work.open else 0), task))
        if not running:
            break
        running.sort(key=lambda ending: ending[0])
        result.seconds, (work, shard_id, clip_ids) = running.pop(0)
        if work is Work.open and shard_id in failing:
            schedule.failed(shard_id)
        elif work is Work.open:
            result.downloads.append(shard_id)
            result.waiting[shard_id] = set(offered(shard_id))
            result.most_on_disk = max(result.most_on_disk, sum(thinned.values()))
            thinned[shard_id] = len(result.waiting[shard_id])
            schedule.opened(shard_id, offered(shard_id), thinned[shard_id])
        else:
            thinned[shard_id] = len(clip_ids)
            if work is Work.write:
                result.written[shard_id] = list(clip_ids)
            elif shard_id in result.waiting:
                result.waiting[shard_id] &= set(clip_ids)
    return result


def real_rows(specs_by_shard, value_of, rng, share=1.0):
    """A `share` of the episodes match. They have 12 clips on average, some none and a few over 40."""
    shards = {}
    for number, specs in enumerate(specs_by_shard):
        matches = [spec for spec in specs if rng.random() < share]
        if matches:
            shards[f"shard-{number:06d}"] = {s.uuid: (value_of(s), int(rng.gammavariate(2, 6.25))) for s in matches}
    return shards
