"""Plans a mixture's downloads, and fetches each shard when it is first drawn from and frees it after its last clip."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from pointworld_assets.clips.source import ClipSource
from pointworld_assets.curation.mix_streams import ClipStream
from pointworld_assets.curation.mixing import Mixture
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.shard import Shard
from pointworld_assets.fetching.prices import Plan, Price, clip_sizes
from pointworld_assets.fetching.route import Route
from pointworld_assets.training.tars import Payload
from pointworld_assets.workspace.atomic import Meter

_MOST_REHEARSED = 1_000_000
FROM_TARS = "other tars"


class MixtureClips:
    """The clips that a mixture draws from shards that have no tars. Without `keeps`, it is written to a pipe."""

    def __init__(self, route: Route, mixture: Mixture, skip: int, keeps: bool = True) -> None:
        self._route = route
        self._mixture = mixture
        self._skip = skip
        self._keeps = keeps
        self._draws: dict[str, Counter[str]] = {}
        """How often each clip is still to be read, by shard."""
        self._exact = True
        self._sources: dict[str, ClipSource] = {}

    def plan(self) -> Plan:
        from_tars, at_once = self._rehearse()
        prices = [*map(self._price, sorted(self._draws)), *([Price(FROM_TARS, 0, 0, from_tars)] if from_tars else [])]
        prices = prices if self._keeps else [price._replace(keep_bytes=0) for price in prices]
        return Plan(self._route.project, "mix", prices, self._route.folder, at_once)

    @contextmanager
    def writing(self) -> Iterator[Meter]:
        """Around the writing. It gives the meter for the output."""
        route, least = self._route, 0
        if any(isinstance(stream, ClipStream) for stream in self._mixture.streams):
            route.announce(plan := self.plan())
            # Half a mixture is thrown away, so one that cannot fit must cost no download.
            least = plan.keep_bytes if plan.downloads and self._exact else 0
        with route.reserving("The mixture", least) as meter:
            yield meter
            for shard_id in self._draws:
                route.release(shard_id)

    def read(self, shard_id: str, clip_id: str) -> list[Payload]:
        draws = self._draws[shard_id]
        if shard_id not in self._sources:
            self._sources[shard_id] = self._route.source(Shard(self._route.project, shard_id))
            self._route.supply(self._sources[shard_id], draws)
        payloads = self._sources[shard_id].read(clip_id)
        draws[clip_id] -= 1
        if self._exact and not draws.total():
            del self._sources[shard_id]
            self._route.release(shard_id)
        return payloads

    def _rehearse(self) -> tuple[int, int]:
        """Returns the bytes that come from tars, and the most shards that are in use at once."""
        streams, samples = self._mixture.streams, list(islice(self._mixture.rehearse(self._skip), _MOST_REHEARSED))
        self._exact = len(samples) < _MOST_REHEARSED and all(stream.count() is not None for stream in streams)
        clips = (s for s in streams if isinstance(s, ClipStream))
        drawn = samples if self._exact else [sample for stream in clips for sample in stream]
        last, in_use, at_once = {sample.shard_id: number for number, sample in enumerate(drawn)}, set(), 1
        for number, sample in enumerate(drawn):
            if sample.shard_id:
                self._draws.setdefault(sample.shard_id, Counter())[sample.key] += 1
                in_use.add(sample.shard_id)
                at_once = max(at_once, len(in_use))
                if self._exact and last[sample.shard_id] == number:
                    in_use.remove(sample.shard_id)
        return sum(sample.size for sample in samples), at_once

    def _price(self, shard_id: str) -> Price:
        shard, draws = Shard(self._route.project, shard_id), self._draws[shard_id]
        size = sum(size * draws[clip_id] for clip_id, size in clip_sizes(shard, draws).items())
        price = self._route.price(
            shard, set(map(episode_of, draws)), bool(self._route.source(shard).missing(draws)), size
        )
        return price._replace(certain=self._exact)
