"""Work in threads that nobody waits for at an interrupt or at exit: they may be stuck on a silent server."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 64
_LOOK_SECONDS = 0.1


def start(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def start_all(jobs: Sequence[Callable[[], T]], threads: int) -> list[Future[T]]:
    """A job whose future is cancelled is not begun."""
    futures: list[Future[T]] = [Future() for _ in jobs]
    waiting = iter(list(zip(jobs, futures, strict=True)))

    def work() -> None:
        for job, future in waiting:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

    for _ in range(min(threads, len(jobs))):
        start(work)
    return futures


def side_by_side(request: Callable[[T], R], items: Iterable[T], threads: int = MOST_THREADS) -> list[R]:
    """The results in order. After a failure, the requests that have not begun are dropped."""
    jobs = [partial(request, item) for item in items]
    if len(jobs) == 1:
        return [jobs[0]()]
    futures = start_all(jobs, threads)
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def read_ahead(blocks: Generator[bytes, None, None], depth: int = 4) -> Generator[bytes, None, None]:
    """Produces the blocks in a thread. An empty one only gives that thread a chance to stop."""
    ready: queue.Queue[bytes | Exception | None] = queue.Queue(depth)
    closed = threading.Event()

    def hand_over(item: bytes | Exception | None) -> None:
        while not closed.is_set():
            with suppress(queue.Full):
                return ready.put(item, timeout=_LOOK_SECONDS)
        return None

    def produce() -> None:
        try:
            with closing(blocks):
                for block in takewhile(lambda _: not closed.is_set(), blocks):
                    if block:
                        hand_over(block)
            hand_over(None)
        except Exception as error:
            hand_over(error)

    start(produce)
    try:
        while True:
            with suppress(queue.Empty):  # A signal that went to another thread is handled between waits.
                if not isinstance(item := ready.get(timeout=_LOOK_SECONDS), bytes):
                    break
                yield item
        if item:
            raise item
    finally:
        closed.set()
