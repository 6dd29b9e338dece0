"""A mixture's rows: the clips that it will draw from the catalog, found with no tar read."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from pointworld_assets.clips.clip_source import ClipSource
from pointworld_assets.clips.folder import Folder
from pointworld_assets.clips.stored import StoredShard, clip_sizes
from pointworld_assets.datasets.quota import CLIPS_PER_EPISODE
from pointworld_assets.datasets.supply import Supply
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.engine.project import Project
from pointworld_assets.fetching.prices import Plan, Price
from pointworld_assets.fetching.route import Route
from pointworld_assets.mixtures.drawing import Drawn, Mixture
from pointworld_assets.mixtures.sources import usable_under
from pointworld_assets.mixtures.streams import ClipStream, SampleRef
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.tars import Payload
from pointworld_assets.workspace.errors import BlockedError

_MOST_REHEARSED = 1_000_000
_MOST_SLACK = 64_000_000
_MEMBER_OVERHEAD = 1024
FROM_TARS = "other tars"


class Rehearsal:
    """Without `keeps`, the mixture goes to a pipe."""

    def __init__(self, route: Route, mixture: Mixture, folder: Folder | None, keeps: bool = True) -> None:
        self._route = route
        self._mixture = mixture
        self._is_replay = bool(mixture.spec.expected)
        self._usable: dict[str, set[str]] = {}
        self._keeps = keeps
        clips = [stream for stream in mixture.streams if isinstance(stream, ClipStream)]
        samples = list(islice(mixture.rehearse(), _MOST_REHEARSED)) if clips or keeps else []
        self.is_exact = len(samples) < _MOST_REHEARSED and all(s.count() is not None for s in mixture.streams)
        """If not, its rows are all that it may draw, each once."""
        drawn = samples if self.is_exact else [sample for stream in clips for sample in stream]
        self.rows = _rows(route.project, [sample for sample in drawn if sample.shard_id])
        self._from_tars = sum(sample.size for sample in samples)
        home, entries = route.project.home, route.project.entries
        self.supply = Supply(
            route, self.rows, lambda one, digests: ClipSource(StoredShard(home, entries[one]), digests, folder=folder)
        )
        self.prices = self._prices()
        # If there is room, the fetched episodes stay until the end, so that a failure costs no second download.
        plan = Plan(route.project, "mix", self.prices, route.output, len(self.prices))
        is_short = route.project.settings.disk_budget or (plan.downloads and plan.shortfalls)
        self.supply.releases_early = self.is_exact and bool(is_short or not keeps)

    def samples(self, on_sample: Callable[[str], None], on_disk: bool) -> Iterator[Drawn]:
        """What it writes `on_disk` beyond its price is admitted as it comes, since only reading tells that."""
        room = written = 0
        if self.is_exact:
            room = sum(price.keep_bytes for price in self.prices)
        for drawn in self._mixture.samples(self._read):
            written += sum(payload.size + _MEMBER_OVERHEAD for payload in drawn.sample.payloads)
            if on_disk and written > room:
                more = written - room + min(_MOST_SLACK, written // 16)
                self._route.budget.extend("The mixture", in_output=more)
                room += more
            yield drawn
            on_sample(drawn.sample.key)

    def _read(self, shard_id: str, clip_id: str) -> list[Payload]:
        """A clip that a recipe lists may be of a shard that this home has not judged."""
        if self._is_replay:
            if shard_id not in self._usable:
                uuids = {row["episode_uuid"] for row in self.rows if row["shard_id"] == shard_id}
                self._usable[shard_id] = usable_under(self._mixture.spec, self._route.judge(shard_id, uuids))
            if clip_id not in self._usable[shard_id]:
                raise BlockedError(f"The gate withholds {clip_id}. Run the command again, to mix the other clips.")
        return self.supply.read(shard_id, clip_id)

    def _prices(self) -> list[Price]:
        prices = [price._replace(certain=self.is_exact) for price in self.supply.prices()]
        prices += [Price(FROM_TARS, 0, 0, self._from_tars)] if self._from_tars else []
        return prices if self._keeps else [price._replace(keep_bytes=0) for price in prices]


def _rows(project: Project, samples: list[SampleRef]) -> list[Row]:
    by_shard: dict[str, dict[str, str]] = defaultdict(dict)
    rows = {}
    for sample in samples:
        by_shard[str(sample.shard_id)][sample.key] = sample.split
    for shard_id, labels in by_shard.items():
        shard = StoredShard(project.home, project.manifest.entry(shard_id))
        sizes, usual = clip_sizes(shard, labels), shard.entry.bytes_of(1) // CLIPS_PER_EPISODE
        for clip_id, split in labels.items():
            named = {"clip_id": clip_id, "episode_uuid": episode_of(clip_id), "shard_id": shard_id, "split": split}
            rows[clip_id] = named | {"clip_digest": shard.digests.get(clip_id), "size": sizes.get(clip_id, usual)}
    return [rows[sample.key] for sample in samples]
