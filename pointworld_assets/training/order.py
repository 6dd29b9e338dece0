"""Which sample goes to which rank at which step. All of it follows from a seed, an epoch and a position."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Remainder = Literal["drop", "pad", "uneven"]


def permutation(count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """Sorts by SplitMix64 keys, because NumPy's generators do not promise the same stream in later versions."""
    start = int.from_bytes(hashlib.sha256(f"{seed}:{epoch}".encode()).digest()[:8])
    keys = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(keys ^ (keys >> np.uint64(31)))  # The keys are distinct, so every sort agrees.


class Turn(NamedTuple):
    """One rank's share of one step."""

    samples: list[tuple[int, bool]]
    """Each sample's number, and whether it is padding."""
    epoch: int
    position: int
    """How much of the epoch all ranks have received once the step is taken."""


@dataclass(frozen=True)
class Schedule:
    count: int
    batch_size: int
    rank: int
    world_size: int
    seed: int
    shuffle: bool
    remainder: Remainder

    def steps(self, position: int = 0) -> int:
        whole, rest = divmod(self.count - position, self.batch_size * self.world_size)
        return whole + bool(rest and self.remainder != "drop")

    def turns(self, epoch: int, position: int) -> Iterator[Turn]:
        """The rest of an epoch."""
        order = permutation(self.count, self.seed, epoch) if self.shuffle else np.arange(self.count)
        for _ in range(self.steps(position)):
            size = self.batch_size * self.world_size
            if self.remainder == "uneven":
                size = min(size, self.count - position)
            first, last = (position - (-size * rank // self.world_size) for rank in (self.rank, self.rank + 1))
            position = min(position + size, self.count)
            yield Turn([(int(order[n % self.count]), n >= self.count) for n in range(first, last)], epoch, position)
