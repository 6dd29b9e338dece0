"""Fetches a file's ranges side by side, and hands its bytes on in order."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from pointworld_assets.workspace.workers import start

Read = Callable[[int, int | None, Callable[[bool], None], Callable[[], bool]], Generator[bytes, None, None]]
"""Gives the bytes from a start to an end. It tells its third argument whether the server honours ranges, and asks its
fourth before each request whether they are still wanted."""

_WINDOW_BYTES = 64 << 20
"""The most that is held ahead of the reader."""
_RANGE_BYTES = 8 << 20
_LEAST_RANGE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20
_LOOK_SECONDS = 0.1
_LEAST_PATIENCE_SECONDS = 1
_PATIENCE = 3
"""A range is asked for anew once it has taken this many times as long as is usual."""


@dataclass
class _Range:
    position: int
    end: int | None
    """None for the last, so that a file which is too long shows."""
    blocks: deque[bytes] = field(default_factory=deque)
    held: int = 0
    done: bool = False
    turn: int = 0
    """Only the thread that was started for the present turn may add to it."""
    begun: float = 0


def fetch_ranges(read: Read, size: int, connections: int, first: int = 0) -> Generator[bytes, None, None]:
    """The bytes from `first` on. While it waits it gives empty blocks, so that its reader can stop."""
    length = max(_LEAST_RANGE_BYTES, min(_RANGE_BYTES, _WINDOW_BYTES // connections, -(-size // connections)))
    starts = range(first, size, length) if connections > 1 and size else [first]
    ranges = [_Range(at, None if at == starts[-1] else at + length) for at in starts]
    fetch = _Fetch(read, ranges, connections, _WINDOW_BYTES // length)
    try:
        while (block := fetch.next_block()) is not None:
            yield block
    finally:
        fetch.stop()


class _Fetch:
    def __init__(self, read: Read, ranges: list[_Range], connections: int, most_ahead: int) -> None:
        self._read = read
        self._waiting = deque(ranges)
        self._begun: deque[_Range] = deque()
        self._connections = connections
        self._most_ahead = most_ahead
        self._ranges_work = False
        self._durations: deque[float] = deque(maxlen=32)
        self._error: Exception | None = None
        self._changed = threading.Condition()

    def next_block(self) -> bytes | None:
        with self._changed:
            while self._begun and self._begun[0].done and not self._begun[0].blocks:
                self._begun.popleft()
            self._begin_more()
            if not self._begun:
                return None
            head = self._begun[0]
            if head.held < _BLOCK_BYTES and not head.done:
                if self._error:
                    raise self._error
                self._replace_slow()
                self._changed.wait(_LOOK_SECONDS)
            taken, count = [], 0
            while head.blocks and count < _BLOCK_BYTES:
                taken.append(head.blocks.popleft())
                count += len(taken[-1])
            head.held -= count
            self._changed.notify_all()
        return b"".join(taken)

    def stop(self) -> None:
        with self._changed:
            self._waiting.clear()
            for part in self._begun:
                part.turn += 1
            self._changed.notify_all()

    def _begin_more(self) -> None:
        """One at a time, until an answer shows that the server honours ranges."""
        while self._waiting and not self._error and len(self._begun) < self._most_ahead:
            if sum(not part.done for part in self._begun) >= (self._connections if self._ranges_work else 1):
                return
            self._begun.append(self._waiting.popleft())
            self._start(self._begun[-1])

    def _replace_slow(self) -> None:
        if self._durations:
            usual = max(_LEAST_PATIENCE_SECONDS, _PATIENCE * statistics.median(self._durations))
            for part in self._begun:
                # More patience each time: the server may have asked for a pause.
                if not part.done and time.monotonic() - part.begun > usual * 2 ** (part.turn - 1):
                    self._start(part)

    def _start(self, part: _Range) -> None:
        part.turn += 1
        part.begun = time.monotonic()
        start(self._fill, part, part.turn)

    def _fill(self, part: _Range, turn: int) -> None:
        try:
            blocks = self._read(part.position, part.end, partial(self._answered, part), lambda: part.turn == turn)
            with closing(blocks):
                for block in blocks:
                    if not self._add(part, turn, block):
                        break
        except Exception as error:
            with self._changed:
                self._error = self._error or (error if part.turn == turn else None)
                self._changed.notify_all()
            return
        with self._changed:
            if part.turn == turn:
                part.done = True
                self._durations.append(time.monotonic() - part.begun)
                self._begin_more()
                self._changed.notify_all()

    def _add(self, part: _Range, turn: int, block: bytes) -> bool:
        """Returns whether to read on. Reading a range to its end keeps its connection for the next."""
        with self._changed:
            self._changed.wait_for(lambda: part.turn != turn or part.held <= 2 * _RANGE_BYTES)
            if part.turn != turn:
                return False
            kept = block if part.end is None else block[: part.end - part.position]
            part.blocks.append(kept)
            part.position += len(kept)
            part.held += len(kept)
            if part.held >= _BLOCK_BYTES and part is self._begun[0]:
                self._changed.notify_all()
            return len(kept) == len(block)

    def _answered(self, part: _Range, honours_ranges: bool) -> None:
        with self._changed:
            if honours_ranges:
                self._ranges_work = True
                self._begin_more()
            elif not self._ranges_work:  # This one answer brings the whole file.
                part.end = None
                self._waiting.clear()
