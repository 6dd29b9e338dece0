"""A distributed loader that resumes exactly, on any number of ranks. Its order follows from a seed and an epoch."""

import hashlib
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.training.clip_dataset import ClipDataset, Transform
from pointworld_assets.training.statistics import moments_of, pooled
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.records import FORMAT, require_known_format

Remainder = Literal["drop", "pad", "uneven"]
_REMOTE_WORKERS = 16
"""These threads mostly wait for the network."""
_INDEX = "index"
"""A state without this key may be of the same clips in tars whose indexes listed SHA-256."""


def permutation(count: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """Sorts by SplitMix64 keys, because NumPy's generators do not promise the same stream in later versions."""
    start = int.from_bytes(hashlib.sha256(f"{seed}:{epoch}".encode()).digest()[:8], "big")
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
    evaluation: bool = False

    def steps(self, position: int = 0) -> int:
        whole, rest = divmod(self.count - position, self.batch_size * self.world_size)
        return whole + bool(rest and self.remainder != "drop")

    def turns(self, epoch: int, position: int) -> Iterator[Turn]:
        """The rest of an epoch."""
        order = permutation(self.count, self.seed, epoch) if self.shuffle else np.arange(self.count)
        for _ in range(self.steps(position)):
            size = self.batch_size * self.world_size
            if self.remainder == "uneven":
                rest = self.count - position
                size = min(size, rest)
                if self.evaluation and 0 < rest - size < self.world_size <= rest // 2:
                    size = rest - self.world_size  # So that the last step has a sample for every rank.
            first, last = (position - (-size * rank // self.world_size) for rank in (self.rank, self.rank + 1))
            position = min(position + size, self.count)
            yield Turn([(int(order[n % self.count]), n >= self.count) for n in range(first, last)], epoch, position)


class ClipLoader:
    """Batches from `wds/`, a subset or a mixture: lists of samples as `ClipDataset` gives them.

    An iteration goes on from the loader's position to the end of the epoch, which is over once its last batch is
    handed out. With `restart` it begins at the epoch's start instead, unless a state was just loaded.
    `remainder` is for a last global batch that is not full: `drop` it, `pad` it with repeats (every sample then has
    `__padding__`), or leave it `uneven`, so that each sample is seen once and some ranks may get an empty list.
    `workers` threads read ahead and run `transform`; `collate` runs in the caller's thread.

    `evaluation` gives each sample once over all ranks, in order, and makes every pass the same, with the same draws.
    It is the default for `val` and `test`, where `shuffle`, `remainder`, `restart` and `endless` still say otherwise.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        split: str,
        batch_size: int,
        seed: int = 0,
        shuffle: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        workers: int = 2,
        prefetch: int = 2,
        remainder: Remainder | None = None,
        endless: bool = False,
        restart: bool | None = None,
        fields: Iterable[str] | None = None,
        transform: Transform | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        holdout: float = 0,
        keys: Iterable[str] | None = None,
        evaluation: bool | None = None,
    ) -> None:
        self._rank, self._world_size = rank, world_size
        if batch_size < 1 or workers < 0 or prefetch < 0:
            raise UsageError("batch_size must be at least 1, and workers and prefetch at least 0.")
        if remainder not in (None, *get_args(Remainder)):
            raise UsageError(f"remainder must be 'drop', 'pad' or 'uneven', not {remainder!r}.")
        if evaluation and endless:
            raise UsageError("evaluation=True makes one pass at a time, so it does not go with endless=True.")
        if evaluation:
            shuffle, restart, remainder = False, True, "pad" if remainder == "pad" else "uneven"
        if evaluation is None:
            evaluation = split != "train" and not endless
        self._follows_state = evaluation and shuffle is None
        """Whether it takes its order from a state that is loaded, since that may be of a shuffled pass."""
        shuffle = not evaluation if shuffle is None else shuffle
        remainder = remainder or ("uneven" if evaluation else "drop")
        self.dataset = ClipDataset(
            folder, split=split, fields=fields, transform=transform, holdout=holdout, keys=keys, seed=seed
        )
        self._alone = Schedule(len(self.dataset), batch_size, 0, 1, int(seed), bool(shuffle), remainder, evaluation)
        self._split = split
        self._workers = max(workers, _REMOTE_WORKERS) if workers and self.dataset.is_remote else workers
        self._ahead = max(prefetch, -(-self._workers // batch_size))
        self._endless = endless
        self._restart = evaluation if restart is None else restart
        self._collate = collate
        self._checked: Schedule | None = None
        self._epoch = self._position = 0
        self._loaded = False
        self._iteration: object = None
        found_rank, found_size = self._find_rank()
        if found_rank is not None:  # Early errors only: the process group may not exist yet.
            self._check(found_rank, found_size)

    @property
    def rank(self) -> int:
        return self._schedule.rank

    @property
    def world_size(self) -> int:
        return self._schedule.world_size

    def __len__(self) -> int:
        """The batches in a whole epoch. Ranks differ only in an evaluation that has too few samples to go round."""
        schedule = self._schedule
        return sum(bool(turn.samples) for turn in schedule.turns(0, 0)) if schedule.evaluation else schedule.steps()

    @property
    def id(self) -> str | None:
        """The folder's id, as its README gives it."""
        return self.dataset.id

    @property
    def clip_ids(self) -> list[str]:
        """The clips that it reads, over all ranks."""
        return self.dataset.clip_ids

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The present epoch keeps its position, so this is safe after resuming."""
        follows_it = self._loaded and self._position == 0 and epoch == self._epoch - 1
        if follows_it and not self._alone.evaluation:
            self._move(int(epoch), len(self.dataset), loaded=True)  # The state was saved with that epoch's last batch.
        elif epoch != self._epoch:
            self._move(int(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """What the caller has received, not what was read ahead. It is JSON, and equal on all ranks.

        Its keys follow from the loader's arguments alone. `torch.distributed.checkpoint` restores only the keys that a
        new loader has, and refuses a checkpoint that lacks one, so none may be added.
        """
        narrowing = {name: value for name, value in self.dataset.narrowing.items() if value}
        place = {"format": FORMAT, _INDEX: 2, "epoch": self._epoch, "position": self._position}
        return self._identity() | narrowing | self.dataset.origin | place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_known_format(state.get("format"), "The loader's state")
        epoch, position = state.get("epoch"), state.get("position")
        if not isinstance(epoch, int) or not isinstance(position, int) or not state.keys() >= self._identity().keys():
            raise UsageError("This is not a ClipLoader's state. Pass what state_dict() returned.")
        shuffle = bool(state["shuffle"]) if self._follows_state else self._alone.shuffle
        for name, own in (self.dataset.narrowing | self._identity() | {"shuffle": shuffle}).items():
            if state.get(name) != own and not (
                name == "data" and _INDEX not in state and self.dataset.had_fingerprint(state[name])
            ):
                raise UsageError(
                    f"The state is from other data or another order: it has {name} {state.get(name)!r}, and this "
                    f"loader has {own!r}. Use the same content, TAR_SIZE, split, holdout, keys, seed and shuffle."
                )
        if not 0 <= position <= len(self.dataset):
            raise UsageError(f"The state's position {position} is outside the {len(self.dataset)} samples.")
        self._alone = replace(self._alone, shuffle=shuffle)
        self._move(epoch, position, loaded=True)

    def statistics(self, clips: int | None = 1000) -> dict[str, dict[str, NDArray[np.float32]]]:
        """Each numeric field's `mean` and `std`, by column, after the transform. What is masked does not count.

        It reads so many clips, drawn evenly, or all for None. All ranks get the same, and the loader does not move.
        """
        if clips is not None and clips < 1:
            raise UsageError(f"clips must be at least 1, or None for all, not {clips!r}.")
        numbers = permutation(len(self.dataset), self._alone.seed, 0)[:clips].tolist()
        with ThreadPoolExecutor(self._workers or 1) as pool:
            return pooled(pool.map(lambda number: moments_of(self._load(0, number, False)), numbers))

    def __iter__(self) -> Iterator[Any]:
        schedule = self._schedule
        self._move(self._epoch, 0 if self._restart and not self._loaded else self._position)
        self._iteration = iteration = object()
        epoch = self._epoch
        turns: Iterator[Turn] = schedule.turns(epoch, self._position)
        if schedule.evaluation:
            turns = (turn for turn in turns if turn.samples)
        if self._endless:
            turns = chain(turns, chain.from_iterable(schedule.turns(later, 0) for later in count(epoch + 1)))
        for turn, samples in self._read(turns):
            batch = self._collate(samples) if self._collate and samples else samples
            # A trainer may take len(loader) batches and never ask for the end.
            has_ended = not self._endless and not schedule.steps(turn.position)
            self._epoch, self._position = (epoch + 1, 0) if has_ended else (turn.epoch, turn.position)
            yield batch
            if self._iteration is not iteration:
                raise UsageError("The loader was moved or iterated anew. Take a new iterator from it.")
        self._move(epoch + 1, 0)

    def _read(self, turns: Iterator[Turn]) -> Iterator[tuple[Turn, list[Any]]]:
        if not self._workers:
            yield from ((turn, [self._load(turn.epoch, *sample) for sample in turn.samples]) for turn in turns)
            return
        # Threads: reading, checking and decoding release the GIL, and nothing outlives a killed job.
        pool = ThreadPoolExecutor(self._workers)
        pending: deque[tuple[Turn, list[Future[Any]]]] = deque()
        try:
            for turn in chain(turns, [None]):
                if turn:
                    pending.append((turn, [pool.submit(self._load, turn.epoch, *sample) for sample in turn.samples]))
                while len(pending) > (self._ahead if turn else 0):
                    ready, futures = pending.popleft()
                    yield ready, [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _load(self, epoch: int, number: int, padding: bool) -> Any:
        marks = {"__padding__": padding} if self._alone.remainder == "pad" else {}
        evaluation = self._alone.evaluation
        return self.dataset.load_in_epoch(0 if evaluation else epoch, number, marks, evaluation)

    def _identity(self) -> dict[str, Any]:
        schedule = self._alone
        return {
            "samples": schedule.count,
            "seed": schedule.seed,
            "shuffle": schedule.shuffle,
            "data": self.dataset.fingerprint,
        }

    def _move(self, epoch: int, position: int, loaded: bool = False) -> None:
        self._epoch, self._position, self._loaded = epoch, position, loaded
        self._iteration = None

    @property
    def _schedule(self) -> Schedule:
        rank, world_size = self._find_rank()
        if rank is None:
            raise UsageError(
                f"There are {world_size} ranks, and this process does not know its own. Use the loader after the "
                "process group is initialized, or set RANK, or pass rank=."
            )
        if world_size > 1:  # Being alone is never settled: the other ranks may yet be started.
            self._rank, self._world_size = rank, world_size
        return self._check(rank, world_size)

    def _find_rank(self) -> tuple[int | None, int]:
        # If torch.distributed is in use, the caller has imported it.
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            rank, size = distributed.get_rank(), distributed.get_world_size()
        else:
            rank, size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or 1
        size = int(size if self._world_size is None else self._world_size)
        rank = rank if self._rank is None else self._rank
        return (int(rank) if rank is not None else 0 if size <= 1 else None), size

    def _check(self, rank: int, world_size: int) -> Schedule:
        schedule = replace(self._alone, rank=rank, world_size=world_size)
        if not 0 <= rank < world_size:
            raise UsageError(f"rank {rank} is not within world_size {world_size}.")
        if schedule != self._checked and not schedule.steps():
            way_out = "Use a smaller batch, or remainder='pad'" if schedule.count else "Check split, holdout and keys"
            message = (
                f"{schedule.count} {self._split} samples make no batch of {schedule.batch_size} x {world_size}, so the "
                f"loader yields nothing. {way_out}."
            )
            if self._endless:
                raise UsageError(message)
            warnings.warn(message, stacklevel=3)
        self._checked = schedule
        return schedule
