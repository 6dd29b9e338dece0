"""Quotas: which shards a limited subset opens, and which of their clips it takes.

The clips form one sequence that does not depend on the limit, and a subset is the start of it. So a higher limit keeps
what a lower one chose. Shards are ranked only by what is known before any download, so every home ranks them alike.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.workspace.files import digest_bytes

CLIPS_PER_EPISODE = 12
"""The release's average."""
ANY_VALUE = ""
"""The value of every clip when there is no balance, and of clips whose value is not known before their download."""
_MOST_CLIPS = 10**9


class Quota(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    limit: int | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    per_episode: int | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    per_shard: int | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    balance: str | None = Field(default=None, pattern=r"^(\w+\.)?\w+$")
    seed: int = 0

    @field_validator("balance")
    @classmethod
    def _as_sql_reads_it(cls, column: str | None) -> str | None:
        return column and column.lower()

    @model_validator(mode="after")
    def _balances_a_limit(self) -> Self:
        if self.balance and not self.limit:
            raise ValueError("balance shares out a limit, so give a limit too")
        return self

    @property
    def given(self) -> dict[str, int | str]:
        """Empty if it takes out no clip."""
        return self.model_dump(exclude_none=True) if self.limit or self.per_episode or self.per_shard else {}

    def within_caps(self, clip_ids: Iterable[str]) -> list[str]:
        """For one shard, with no limit."""
        draw = Draw(self, {"shard": Offer(Counter([ANY_VALUE]), 1)})
        for shard_id in draw.shards_to_open():
            draw.open(shard_id, dict.fromkeys(clip_ids, ANY_VALUE))
        return draw.chosen["shard"]


class Offer(NamedTuple):
    """What a shard is expected to give."""

    clips: Counter[str]
    """By their value in the balanced column."""
    packed_bytes: int

    @classmethod
    def of(cls, quota: Quota, entries: Mapping[str, str], packed_bytes: int) -> "Offer":
        """`entries` are clip ids and episode uuids, each with its value."""
        by_episode: Counter[tuple[str, str]] = Counter()
        for entry, value in entries.items():
            by_episode[episode_in(entry), value] += 1 if ":" in entry else CLIPS_PER_EPISODE
        clips: Counter[str] = Counter()
        for (_, value), count in by_episode.items():
            clips[value] += min(count, quota.per_episode or count)
        return cls(clips, packed_bytes)


def as_value(cell: object) -> str | None:
    """None for a cell that is null or empty."""
    return None if cell is None else str(cell) or None


class Draw:
    """Takes a clip for each value in turn, the rarest first. It opens a shard only when a value has run dry."""

    def __init__(
        self, quota: Quota, offers: Mapping[str, Offer], earlier: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """`earlier` are clips, by shard, that are taken before all others if they still may be."""
        self._earlier = earlier or {}
        self._quota = quota
        self._offers = offers
        self._totals: Counter[str] = Counter()
        self._offering: dict[str, list[str]] = defaultdict(list)
        for shard_id, offer in offers.items():
            self._totals.update(offer.clips)
            for value in offer.clips:
                self._offering[value].append(shard_id)
        self._ranked: dict[str, Iterator[str]] = {}
        self._waiting: dict[str, dict[str, deque[str]]] = defaultdict(dict)
        """The clips that may still be taken, by value and by shard."""
        self._values_in: dict[str, set[str]] = {}
        self._of_episode: Counter[str] = Counter()
        self._left_out: set[str] = set()
        self._turns = [self._turn(value, 0) for value in self._totals]
        heapq.heapify(self._turns)
        self.chosen: dict[str, list[str]] = {}
        """By each shard that was opened, in order."""
        self.counts = Counter(dict.fromkeys(self._totals, 0))
        """How many were taken of each value."""
        self.taken = 0

    def shards_to_open(self) -> Iterator[str]:
        """The caller answers each with `open` or `leave_out`, before it asks for the next."""
        yield from sorted((self._earlier.keys() & self._offers.keys()) - self._left_out)
        while self._turns and self.taken != self._quota.limit:
            value = self._turns[0][-1]
            if not self._take(value, leave_room=True):
                if shard_id := self._best_unopened(value):
                    yield shard_id
                    continue
                if not self._take(value, leave_room=False):
                    heapq.heappop(self._turns)
                    continue
            heapq.heapreplace(self._turns, self._turn(value, self.counts[value]))

    def open(self, shard_id: str, values: Mapping[str, str]) -> None:
        """`values` are the shard's clips that may be taken, each with its value."""
        self.chosen[shard_id], self._values_in[shard_id] = [], set(values.values())
        earlier = set(self._earlier.get(shard_id, ()))
        for clip_id in self._spread(values):
            if clip_id in earlier:
                self._note_taken(shard_id, clip_id, values[clip_id])
            else:
                self._waiting[values[clip_id]].setdefault(shard_id, deque()).append(clip_id)
        in_turn = {turn[-1] for turn in self._turns} - ({ANY_VALUE} if values and self._quota.balance else set())
        in_turn |= self._values_in[shard_id]
        self._turns = sorted(self._turn(value, self.counts[value]) for value in in_turn)

    def leave_out(self, shard_id: str) -> None:
        """Others take its place. Its offer still counts in the ranking, so it does not matter when this is called."""
        self._left_out.add(shard_id)

    def is_settled(self, shard_id: str) -> bool:
        """Whether an opened shard will give no more."""
        full = len(self.chosen[shard_id]) == self._quota.per_shard
        return full or not any(self._waiting[value].get(shard_id) for value in self._values_in[shard_id])

    def _turn(self, value: str, count: int) -> tuple[int, int, str, str]:
        return count, self._totals[value], self._shuffle_key(value), value

    def _take(self, value: str, leave_room: bool) -> bool:
        for shard_id, waiting in list(self._waiting[value].items()):
            while waiting and self._of_episode[episode_of(waiting[0])] == self._quota.per_episode:
                waiting.popleft()
            if not waiting or len(self.chosen[shard_id]) == self._quota.per_shard:
                del self._waiting[value][shard_id]
            elif not leave_room or self._has_room(shard_id, value):
                self._note_taken(shard_id, waiting.popleft(), value)
                return True
        return False

    def _note_taken(self, shard_id: str, clip_id: str, value: str) -> None:
        self.chosen[shard_id].append(clip_id)
        self._of_episode[episode_of(clip_id)] += 1
        self.counts[value] += 1
        self.taken += 1

    def _has_room(self, shard_id: str, value: str) -> bool:
        """A common value must not fill a shard's cap that a rarer one needs."""
        if not self._quota.per_shard:
            return True
        rarer = (other for other in self._values_in[shard_id] if 2 * self._totals[other] < self._totals[value])
        needed = sum(len(self._waiting[other].get(shard_id, ())) for other in rarer)
        return len(self.chosen[shard_id]) + needed < self._quota.per_shard

    def _best_unopened(self, value: str) -> str | None:
        value = value if value in self._offering else ANY_VALUE
        if value not in self._ranked:
            ranked = sorted(
                self._offering.get(value, ()), key=lambda one: (-self._worth(one, value), self._shuffle_key(one))
            )
            self._ranked[value] = iter(ranked)
        return next((one for one in self._ranked[value] if one not in self.chosen and one not in self._left_out), None)

    def _worth(self, shard_id: str, value: str) -> float:
        """Clips for a byte. Other values count too, as far as they are scarce and would be taken alongside."""
        offer = self._offers[shard_id]
        own = min(offer.clips[value], self._quota.per_shard or _MOST_CLIPS)
        others = (
            min(count, own) * min(1, self._totals[value] / self._totals[other])
            for other, count in sorted(offer.clips.items())
            if other != value
        )
        return (own + sum(others) / 2) / max(offer.packed_bytes, 1)

    def _spread(self, clip_ids: Iterable[str]) -> list[str]:
        """In a seeded order that takes one clip of every episode before a second of any."""
        seen: Counter[str] = Counter()
        keys = {}
        for clip_id in sorted(clip_ids, key=self._shuffle_key):
            seen[uuid := episode_of(clip_id)] += 1
            keys[clip_id] = seen[uuid], self._shuffle_key(uuid)
        return sorted(keys, key=keys.__getitem__)

    def _shuffle_key(self, name: str) -> str:
        return digest_bytes(f"{self._quota.seed}:{name}".encode(errors="replace"))
