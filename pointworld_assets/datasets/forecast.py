"""Rehearses a limit's draw, with guesses in place of the shards that have not been downloaded.

A guess decides only what is started early and what is kept on disk meanwhile. It never decides which clips are taken.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from itertools import zip_longest
from random import Random
from typing import NamedTuple

from pointworld_assets.datasets.quota import ANY_VALUE, CLIPS_PER_EPISODE, Draw, Offered, Queues
from pointworld_assets.droid.ids import FRAMES, episode_in

MARGIN = 1.5
"""Clips stay on disk if a limit so many times as high is expected to take them."""
_LEAST_SAMPLE = 3
_BOLDEST_GUESS = 1.5
"""Until `_LEAST_SAMPLE` shards are known, an episode is thought to have up to so many times the usual clips."""
_UNEVEN_REHEARSALS = 19
_MOST_GUESSED_CLIPS = 20 * CLIPS_PER_EPISODE

Scale = Callable[[str], float]
"""By shard, how many times the usual clips its episodes are taken to have."""


class Known(NamedTuple):
    offered: Offered
    certain: bool = True
    """False if the gate has yet to judge it again."""


class Candidates(NamedTuple):
    """Of one shard."""

    values: Mapping[str, str]
    """Clip ids and episode uuids, each with its value."""
    episode_bytes: float
    """What its episodes take on average. Larger ones have more clips."""


class Forecast:
    """`look_up` tells what the home knows of a shard. `without_leaks` drops an episode's clips that would leak."""

    def __init__(
        self,
        draw: Draw,
        candidates: Mapping[str, Candidates],
        look_up: Callable[[str], Known | None],
        without_leaks: Callable[[list[str]], list[str]],
    ) -> None:
        self._draw = draw
        self._candidates = candidates
        self._look_up = look_up
        self._without_leaks = without_leaks
        self._guessed_clips = cache(self._guess_clips)
        self._queues: dict[str, Queues | None] = {}
        self._unlearned: dict[str, int] = {}
        self._yields: dict[str, tuple[int, float]] = {}
        """For each known shard, the clips that it gave, and its guess at a scale of 1 for each byte of an episode."""
        self._seen_values: list[str] = []
        self._promised_values: set[str] = set()
        self.certain: set[str] = set()
        self.failed: set[str] = set()

    def known(self, shard_id: str) -> Queues | None:
        if shard_id not in self._queues:
            self._queues[shard_id] = None
            if found := self._look_up(shard_id):
                self.note(shard_id, found)
        return self._queues[shard_id]

    def note(self, shard_id: str, known: Known) -> None:
        self._queues[shard_id] = self._draw.queues_of(known.offered)
        self._unlearned[shard_id] = len(known.offered)
        self._promised_values.update(self._candidates[shard_id].values.values())
        self._seen_values += known.offered.values()
        if known.certain:
            self.certain.add(shard_id)

    def usual_draw(self) -> dict[str, list[str]]:
        """The clips by shard, if every episode has the usual number."""
        return self._chosen(1, lambda shard_id: 1)

    def may_take(self) -> dict[str, list[str]]:
        """The clips by shard that are worth keeping until the draw ends.

        A value that has given no clip where it might have is taken to give none, so that the others fill up.
        """
        yields = self._learn()
        rate = sum(clips for clips, _ in yields) / sum(guess for _, guess in yields) if yields else 0
        barren = self._promised_values - set(self._seen_values) - {ANY_VALUE}
        return self._chosen(MARGIN, partial(self._scale, rate) if rate else lambda shard_id: 1, barren)

    def sure_to_open(self, but: Collection[str]) -> Iterator[str]:
        """The shards that the draw needs even if every unknown one gives as much as the best so far.

        Under a balance it also matters which value runs dry first, so rehearsals with uneven episodes must agree.
        """
        yields = self._learn()
        rate = max((clips / guess for clips, guess in yields), default=0)
        least = _BOLDEST_GUESS if len(yields) < _LEAST_SAMPLE else 0

        def scale(shard_id: str) -> float:
            return max(least, self._scale(rate, shard_id))

        seeds = range(1, 1 + _UNEVEN_REHEARSALS) if self._draw.quota.balance else ()

        @cache
        def uneven(seed: int) -> tuple[Draw, Iterator[str]]:
            draw = self._fork(1)
            return draw, self._rehearse(draw, scale, seed)

        for shard_id in (one for one in self._rehearse(self._fork(1), scale) if one not in but):
            if all(shard_id in draw.chosen or shard_id in rest for draw, rest in map(uneven, seeds)):
                yield shard_id

    def _fork(self, times: float) -> Draw:
        assert self._draw.quota.limit
        return self._draw.fork(round(times * self._draw.quota.limit))

    def _chosen(self, times: float, scale: Scale, barren: Collection[str] = ()) -> dict[str, list[str]]:
        draw = self._fork(times)
        for _ in self._rehearse(draw, scale, barren=barren):
            pass
        return draw.chosen

    def _rehearse(self, draw: Draw, scale: Scale, seed: int = 0, barren: Collection[str] = ()) -> Iterator[str]:
        for shard_id in self.failed:
            draw.leave_out(shard_id)
        for shard_id in draw.shards_to_open():
            if (queues := self.known(shard_id)) is None:
                guessed = self._guess(shard_id, scale(shard_id), seed)
                queues = {value: queue for value, queue in guessed.items() if value not in barren}
            draw.open_queues(shard_id, queues)
            yield shard_id

    def _scale(self, rate: float, shard_id: str) -> float:
        return rate * self._candidates[shard_id].episode_bytes

    def _learn(self) -> list[tuple[int, float]]:
        for shard_id, clips in self._unlearned.items():
            if guess := self._scale(sum(len(queue()) for queue in self._guess(shard_id, 1).values()), shard_id):
                self._yields[shard_id] = clips, guess
        self._unlearned.clear()
        return list(self._yields.values())

    def _guess(self, shard_id: str, scale: float, seed: int = 0) -> Queues:
        """With a seed, an episode has from none to twice the average number of clips."""
        each, entries = min(scale * CLIPS_PER_EPISODE, _MOST_GUESSED_CLIPS), defaultdict(list)
        rng, clips = Random(f"{seed} {shard_id}"), 0.0
        for entry, value in self._candidates[shard_id].values.items():
            if value == ANY_VALUE and self._seen_values:
                value = rng.choice(self._seen_values)
            before, clips = clips, clips + each * (2 * rng.random() if seed else 1)
            entries[value].append((entry, round(clips) - round(before)))
        return {value: partial(self._spread, counts) for value, counts in entries.items()}

    def _spread(self, entries: list[tuple[str, int]]) -> list[str]:
        by_entry = (self._guessed_clips(entry, count) for entry, count in entries)
        return [clip_id for round_of_clips in zip_longest(*by_entry) for clip_id in round_of_clips if clip_id]

    def _guess_clips(self, entry: str, count: int) -> list[str]:
        if entry != episode_in(entry):
            return [entry]
        return self._without_leaks([f"{entry}-{5 * number}:{5 * number + FRAMES}" for number in range(count)])
