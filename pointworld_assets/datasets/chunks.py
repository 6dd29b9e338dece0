"""A chunk is one machine's share of a subset's shards."""

import re
from typing import NamedTuple

from pointworld_assets.workspace.errors import UsageError

MOST_CHUNKS = 100_000


class Chunk(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def parse(cls, text: str) -> "Chunk":
        """0/N and N/N are one chunk, so that counting from 0 and from 1 both cover everything once."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
        if not match or not 0 < int(match[2]) <= MOST_CHUNKS or int(match[1]) > int(match[2]):
            raise UsageError(f"--chunk cannot be {text!r}. Write I/N with I from 1 to N, or from 0 to N-1.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number or self.of}/{self.of}"

    def shards(self, sizes: dict[str, int]) -> list[str]:
        """Largest first, each to the chunk that has the fewest bytes so far."""
        loads, own = [0] * min(self.of, len(sizes)), []
        for shard_id in sorted(sizes, key=lambda name: (-sizes[name], name)):
            lightest = loads.index(min(loads))
            loads[lightest] += sizes[shard_id]
            own += [shard_id] if lightest == self.number else []
        return sorted(own)


ALL_CHUNKS = Chunk()
