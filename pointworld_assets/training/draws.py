"""The generator that a sample's transforms draw from. It follows from the seed, the epoch and the key."""

import hashlib
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

_generator: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


@contextmanager
def drawing_for(seed: int, epoch: int, key: str) -> Iterator[np.random.Generator]:
    token = _generator.set(rng := _seeded(seed, epoch, key))
    try:
        yield rng
    finally:
        _generator.reset(token)


def generator_for(key: str) -> np.random.Generator:
    """For a transform inside a chain that passes none on. Outside a dataset, it is that of seed 0 and epoch 0."""
    return _generator.get() or _seeded(0, 0, key)


def _seeded(seed: int, epoch: int, key: str) -> np.random.Generator:
    entropy = hashlib.sha256(ascii([seed, epoch, key]).encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(entropy, "big")))


class SharedEpoch:
    """A number that child processes follow, since a DataLoader's persistent workers get their dataset only once."""

    def __init__(self, epoch: int = 0) -> None:
        self._shared: Any = multiprocessing.RawValue("q")
        self.set(epoch)

    def get(self) -> int:
        """A process that has set it keeps its own number, whatever its relatives set."""
        return self._own if self._setter == os.getpid() else int(self._shared.value)

    def set(self, epoch: int) -> None:
        self._shared.value = self._own = epoch
        self._setter = os.getpid()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a process that is being started can be handed the memory. Any other copy is on its own."""
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (SharedEpoch, (self.get(),))
