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
from numpy.typing import NDArray

_generator: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)
_is_training: ContextVar[bool | None] = ContextVar("is_training", default=None)


@contextmanager
def drawing_for(seed: int, epoch: int, key: str, training: bool) -> Iterator[np.random.Generator]:
    rng = _seeded(seed, epoch, key)
    outer_generator, outer_mode = _generator.set(rng), _is_training.set(training)
    try:
        yield rng
    finally:
        _generator.reset(outer_generator)
        _is_training.reset(outer_mode)


def generator_for(key: str) -> np.random.Generator:
    """For a transform inside a chain that passes none on. Outside a dataset, it is that of seed 0 and epoch 0."""
    return _generator.get() or _seeded(0, 0, key)


def is_training(otherwise: bool) -> bool:
    """Whether the sample is read for training, as opposed to evaluation. Outside a dataset, that is not known."""
    training = _is_training.get()
    return otherwise if training is None else training


def raw_bits(rng: np.random.Generator, count: int) -> NDArray[np.uint64]:
    """All draws come from these, since NumPy keeps only them the same in every version."""
    return np.asarray(rng.bit_generator.random_raw(count), np.uint64)


def uniform(rng: np.random.Generator, low: float, high: float, count: int) -> NDArray[np.float64]:
    return low + (high - low) * 2.0**-53 * (raw_bits(rng, count) >> np.uint64(11))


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
