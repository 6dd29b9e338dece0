"""Gets the bytes of a table's rows. A shard is downloaded when a clip is first read that no place holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

from pointworld_assets.clips.clip_source import ClipSource, Copies
from pointworld_assets.clips.places import Digests
from pointworld_assets.clips.staged import ReadyTars
from pointworld_assets.clips.stored import tar_bytes
from pointworld_assets.droid.ids import episode_of
from pointworld_assets.fetching.prices import Price
from pointworld_assets.fetching.route import Origin, Route
from pointworld_assets.tables.schemas import Row
from pointworld_assets.training.identity import labelled
from pointworld_assets.training.tars import Payload, digest_payloads


class Supply:
    """`rows` are in the order in which they will be read, and may repeat. `copies` finds a shard's clips."""

    def __init__(
        self,
        route: Route,
        rows: list[Row],
        copies: Callable[[str, Digests], Copies],
        as_flows: bool = False,
        origin: Origin | None = None,
    ) -> None:
        self._route = route
        self._rows = rows
        self._copies = copies
        self._as_flows = as_flows
        self._origin = origin
        self._by_shard: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            self._by_shard[row["shard_id"]].append(row)
        self._reads_left = Counter(row["shard_id"] for row in rows)
        self._sources: dict[str, Copies] = {}
        self._supplied: set[str] = set()
        self.releases_early = False
        """Whether a shard's fetched episodes go after its last row. If they stay, a failure costs no download."""

    @property
    def shard_ids(self) -> list[str]:
        return sorted(self._by_shard)

    @property
    def at_once(self) -> int:
        """How many shards' fetched episodes may be on disk together."""
        if not self.releases_early:
            return max(len(self._by_shard), 1)
        left, in_use, most = self._reads_left.copy(), set(), 1
        for shard_id in (row["shard_id"] for row in self._rows):
            in_use.add(shard_id)
            most = max(most, len(in_use))
            left[shard_id] -= 1
            if not left[shard_id]:
                in_use.remove(shard_id)
        return most

    def prices(self) -> list[Price]:
        """The plan is the rows that no place holds."""
        prices, sizes = list[Price](), [(row["split"], row.get("size") or 0) for row in self._rows]
        padding = tar_bytes(sizes) - sum(size for _, size in sizes)
        for shard_id, rows in sorted(self._by_shard.items()):
            size = sum(row.get("size") or 0 for row in rows) + (0 if prices else padding)
            source = self._source(shard_id)
            uuids = set(map(episode_of, source.digests))
            if isinstance(source, ClipSource):
                downloads = bool(source.missing(source.digests, self._as_flows))
                prices.append(self._route.price(source.shard, uuids, downloads, size))
            else:
                prices.append(Price(shard_id, len(uuids), 0, size))
        return prices

    def read(self, shard_id: str, clip_id: str) -> list[Payload]:
        """The next row."""
        payloads = self._supplied_source(shard_id).read(clip_id)
        self._reads_left[shard_id] -= 1
        if self.releases_early and not self._reads_left[shard_id]:
            self._route.release(shard_id)
            self._supplied.remove(shard_id)
            del self._sources[shard_id]
        return payloads

    def peek(self, shard_id: str, clip_id: str, fields: Collection[str] | None = None) -> list[Payload]:
        """Out of turn."""
        return self._supplied_source(shard_id).read(clip_id, fields)

    def flows_file(self, shard_id: str, clip_ids: list[str]) -> Path:
        return self._supplied_source(shard_id).flows_file(clip_ids)

    def ready_tars(self, shard_id: str, tar_size: int) -> ReadyTars | None:
        """If the rows are all of this shard, and its download has staged them just so."""
        if self.shard_ids != [shard_id]:
            return None
        return self._route.ready_tars(shard_id, labelled(self._rows), tar_size)

    def fetch(self, shard_id: str) -> None:
        """Download it now, if it has rows that no place holds."""
        if shard_id in self._by_shard:
            self._supplied_source(shard_id)

    def complete_digests(self) -> None:
        """Read the rows that have none, which only their own package can give. The home learns them too."""
        for shard_id, rows in self._by_shard.items():
            lacking = [row for row in rows if not row["clip_digest"]]
            if lacking and isinstance(source := self._source(shard_id), ClipSource):
                for row in lacking:
                    row["clip_digest"] = digest_payloads(self.peek(shard_id, row["clip_id"]))
                source.shard.add_digests({row["clip_id"]: row["clip_digest"] for row in lacking})

    def _source(self, shard_id: str) -> Copies:
        if shard_id not in self._sources:
            digests = {row["clip_id"]: row["clip_digest"] for row in self._by_shard[shard_id]}
            self._sources[shard_id] = self._copies(shard_id, digests)
        return self._sources[shard_id]

    def _supplied_source(self, shard_id: str) -> Copies:
        source = self._source(shard_id)
        if shard_id not in self._supplied and isinstance(source, ClipSource):
            labels = {row["clip_id"]: row["split"] for row in self._by_shard[shard_id]}
            self._route.supply(source, labels, as_flows=self._as_flows, origin=self._origin)
        self._supplied.add(shard_id)
        return source
