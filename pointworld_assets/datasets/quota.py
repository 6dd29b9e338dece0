"""Quotas: which shards a limited subset opens, and which of their clips it takes.

The clips form one sequence that does not depend on the limit, and a subset is the start of it. So a higher limit keeps
what a lower one chose. Shards are ranked only by what is known before any download, so every home ranks them alike.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from pointworld_assets.droid.ids import episode_in, episode_of
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.yaml_files import Whole

CLIPS_PER_EPISODE = 12
"""The release's average."""
ANY_VALUE = ""
"""The value of every clip when there is no balance, and of clips whose value is not known before their download."""
Offered = Mapping[str, str]
"""The clips of one shard that a limit may take, each with its value in the balanced column."""
Queues = Mapping[str, Callable[[], Sequence[str]]]
"""By value, what gives those clips in the order in which they are taken. It is called once that value's turn comes."""
_MOST_CLIPS = 10**9


class Quota(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    limit: Whole | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    per_episode: Whole | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    per_shard: Whole | None = Field(default=None, ge=1, le=_MOST_CLIPS)
    balance: str | None = Field(default=None, pattern=r"^(\w+\.)?\w+$")
    seed: Whole = 0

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


class _Ranking:
    """What follows from the offers alone. A draw's forks share it."""

    def __init__(self, quota: Quota, offers: Mapping[str, Offer]) -> None:
        self.offers = offers
        self.totals: Counter[str] = Counter()
        self._quota = quota
        self._offering: dict[str, list[str]] = defaultdict(list)
        for shard_id, offer in offers.items():
            self.totals.update(offer.clips)
            for value in offer.clips:
                self._offering[value].append(shard_id)
        self.shards_for = cache(self._shards_for)
        self._value_key = cache(self.shuffle_key)

    def turn(self, value: str, count: int) -> tuple[int, int, str, str]:
        return count, self.totals[value], self._value_key(value), value

    def shuffle_key(self, name: str) -> str:
        return digest_bytes(f"{self._quota.seed}:{name}".encode(errors="replace"))

    def _shards_for(self, value: str) -> list[str]:
        """The best first."""
        if value not in self._offering:
            return self.shards_for(ANY_VALUE) if ANY_VALUE in self._offering else []
        if len(shard_ids := self._offering[value]) == 1:
            return shard_ids
        return sorted(shard_ids, key=lambda one: (-self._worth(one, value), self.shuffle_key(one)))

    def _worth(self, shard_id: str, value: str) -> float:
        """Clips for a byte. Other values count too, as far as they are scarce and would be taken alongside."""
        offer = self.offers[shard_id]
        own = min(offer.clips[value], self._quota.per_shard or _MOST_CLIPS)
        others = (
            min(count, own) * min(1, self.totals[value] / self.totals[other])
            for other, count in sorted(offer.clips.items())
            if other != value
        )
        return (own + sum(others) / 2) / max(offer.packed_bytes, 1)


_ByShard = dict[str, deque[str] | None]


class _Waiting(dict[str, _ByShard]):
    """The clips that may still be taken, by value and by shard. None stands for all that were offered.

    A fork copies a value's clips from its `origin` only when it comes to that value.
    """

    def __init__(self, origin: Mapping[str, _ByShard]) -> None:
        self._origin = origin

    def __missing__(self, value: str) -> _ByShard:
        self[value] = {shard_id: copy(clips) for shard_id, clips in self._origin.get(value, {}).items()}
        return self[value]


class Draw:
    """Takes a clip for each value in turn, the rarest first. It opens a shard only when a value has run dry."""

    def __init__(
        self, quota: Quota, offers: Mapping[str, Offer], earlier: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """`earlier` are clips, by shard, that are taken before all others if they still may be."""
        self.quota = quota
        self._earlier = earlier or {}
        self._ranking = _Ranking(quota, offers)
        self._unopened: dict[str, Iterator[str]] = {}
        self._opened: dict[str, Queues] = {}
        self._waiting = _Waiting({})
        self._of_episode: Counter[str] = Counter()
        self._left_out: set[str] = set()
        self._turns = sorted(self._ranking.turn(value, 0) for value in self._ranking.totals)
        self._in_turn = dict.fromkeys(self._ranking.totals, 0)
        """The count in each value's turn. Any other entry of the heap `_turns` is void."""
        self.chosen: dict[str, list[str]] = {}
        """By each shard that was opened, in order."""
        self.counts = Counter(self._in_turn)
        """How many were taken of each value."""
        self.taken = 0

    def fork(self, limit: int) -> "Draw":
        """A draw that goes on from here by itself, to this limit. It serves until this draw goes on."""
        other = copy(self)
        other.quota, other._unopened = self.quota.model_copy(update={"limit": limit}), {}
        for name in ("_opened", "_of_episode", "_left_out", "_turns", "_in_turn", "counts"):
            setattr(other, name, getattr(self, name).copy())
        other.chosen = {shard_id: clip_ids.copy() for shard_id, clip_ids in self.chosen.items()}
        other._waiting = _Waiting(self._waiting)
        return other

    def shards_to_open(self) -> Iterator[str]:
        """The caller answers each with `open` or `leave_out`, before it asks for the next."""
        yield from sorted((self._earlier.keys() & self._ranking.offers.keys()) - self._left_out - self.chosen.keys())
        while self._turns and self.taken != self.quota.limit:
            count, _, _, value = self._turns[0]
            if self._in_turn.get(value) != count:
                heapq.heappop(self._turns)
            elif self._take(value, leave_room=True):
                self._give_turn(value)
            elif shard_id := self._best_unopened(value):
                yield shard_id
            elif self._take(value, leave_room=False):
                self._give_turn(value)
            else:
                del self._in_turn[value]

    def open(self, shard_id: str, offered: Offered) -> None:
        self.open_queues(shard_id, self.queues_of(offered))

    def queues_of(self, offered: Offered) -> Queues:
        by_value = defaultdict(list)
        for clip_id in self._spread(offered):
            by_value[offered[clip_id]].append(clip_id)
        return {value: clip_ids.copy for value, clip_ids in by_value.items()}

    def open_queues(self, shard_id: str, queues: Queues) -> None:
        self.chosen[shard_id] = []
        self._opened[shard_id] = queues
        if queues and self.quota.balance:
            self._in_turn.pop(ANY_VALUE, None)
        earlier = set(self._earlier.get(shard_id, ()))
        for value, clip_ids in queues.items():
            self._waiting[value][shard_id] = deque(one for one in clip_ids() if one not in earlier) if earlier else None
            for clip_id in (one for one in clip_ids() if one in earlier) if earlier else ():
                self._note_taken(shard_id, clip_id, value)
            self._give_turn(value)

    def leave_out(self, shard_id: str) -> None:
        """Others take its place. Its offer still counts in the ranking, so it does not matter when this is called."""
        self._left_out.add(shard_id)

    def is_settled(self, shard_id: str) -> bool:
        """Whether an opened shard will give no more."""
        full = len(self.chosen[shard_id]) == self.quota.per_shard
        return full or not any(self._queue(value, shard_id) for value in self._opened[shard_id])

    def _give_turn(self, value: str) -> None:
        if self._in_turn.get(value) != self.counts[value]:
            self._in_turn[value] = self.counts[value]
            heapq.heappush(self._turns, self._ranking.turn(value, self.counts[value]))

    def _queue(self, value: str, shard_id: str) -> deque[str]:
        waiting = self._waiting[value].get(shard_id, deque())
        if waiting is None:
            waiting = self._waiting[value][shard_id] = deque(self._opened[shard_id][value]())
        return waiting

    def _take(self, value: str, leave_room: bool) -> bool:
        for shard_id in list(self._waiting[value]):
            waiting = self._queue(value, shard_id)
            while waiting and self._of_episode[episode_of(waiting[0])] == self.quota.per_episode:
                waiting.popleft()
            if not waiting or len(self.chosen[shard_id]) == self.quota.per_shard:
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
        if not self.quota.per_shard:
            return True
        totals = self._ranking.totals
        rarer = (other for other in self._opened[shard_id] if 2 * totals[other] < totals[value])
        needed = sum(len(self._queue(other, shard_id)) for other in rarer)
        return len(self.chosen[shard_id]) + needed < self.quota.per_shard

    def _best_unopened(self, value: str) -> str | None:
        if value not in self._unopened:
            self._unopened[value] = iter(self._ranking.shards_for(value))
        return next(
            (one for one in self._unopened[value] if one not in self.chosen and one not in self._left_out), None
        )

    def _spread(self, clip_ids: Iterable[str]) -> list[str]:
        """In a seeded order that takes one clip of every episode before a second of any."""
        shuffle_key, seen, keys = self._ranking.shuffle_key, Counter[str](), {}
        for clip_id in sorted(clip_ids, key=shuffle_key):
            seen[uuid := episode_of(clip_id)] += 1
            keys[clip_id] = seen[uuid], shuffle_key(uuid)
        return sorted(keys, key=keys.__getitem__)
