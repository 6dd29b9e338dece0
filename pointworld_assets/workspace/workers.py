"""Work side by side, in threads and in forked processes.

Nobody waits for the threads at an interrupt or at exit, since they may be stuck on a silent server.
"""

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.text import Listener

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 64
_LOOK_SECONDS = 0.1
# More than a small machine has cores: a worker also waits for the network and the disk.
DEFAULT_WORKERS = 4
CAN_FORK = sys.platform == "linux"
"""Elsewhere, system libraries may crash in a forked process."""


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


def in_workers(
    work: Callable[[T, Listener], R], take: Callable[[Collection[T]], T | None], workers: int, listener: Listener
) -> Iterator[tuple[T, R]]:
    """Yields each task with its result as it ends. With no workers, the caller's own process does the work.

    `take` is told which tasks are running, and gives the next one, or None if none may start now.
    """
    if workers > 1 and not CAN_FORK:
        listener.say("Shards are taken one by one: several --workers cannot run on this system, only on Linux.")
    if not workers or not CAN_FORK:
        while task := take(()):
            yield task, work(task, listener)
        return
    context = multiprocessing.get_context("fork")
    reports, running = context.SimpleQueue(), dict[Future[R], T]()
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, context, _start_worker, (work, reports, os.getpid())) as pool:
        try:
            while True:
                while len(running) < workers and (task := take(running.values())):
                    running[pool.submit(_do, task)] = task
                if not running:
                    return
                for future in _wait_for_one(running, reports, listener):
                    result = future.result()
                    yield running.pop(future), result
        except BrokenProcessPool:
            raise PointWorldError("A worker was killed, perhaps for lack of memory. Run again to go on.") from None
        finally:
            for process in set(multiprocessing.active_children()) - others if running else ():
                process.kill()  # That is safe at any moment, and the pool would otherwise wait for whole shards.
                process.join()


def _follow_parent(parent: int) -> None:
    """In a child process: end with the parent, and leave Ctrl-C to it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_LOOK_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start(watch)


def _wait_for_one(futures: Collection[Future[R]], reports: Any, listener: Listener) -> Collection[Future[R]]:
    done: Collection[Future[R]] = ()
    while not done:
        done = wait(futures, _LOOK_SECONDS, FIRST_COMPLETED).done
        while not reports.empty():
            method, *arguments = reports.get()
            getattr(listener, method)(*arguments)
        listener.refresh()
    return done


class _Relay(Listener):
    """Passes a worker's reports on to the command."""

    def __init__(self, reports: Any) -> None:
        self._reports = reports
        self._sent = 0.0

    def progress(self, label: str, done: int, total: int) -> None:
        if done >= total or time.monotonic() - self._sent > _LOOK_SECONDS:
            self._sent = time.monotonic()
            self._reports.put(("progress", label, done, total))

    def say(self, message: str) -> None:
        self._reports.put(("say", message))


_worker: tuple[Callable[[Any, Listener], Any], Listener]


def _start_worker(work: Callable[[Any, Listener], Any], reports: Any, parent: int) -> None:
    global _worker
    _follow_parent(parent)
    _worker = work, _Relay(reports)


def _do(task: object) -> Any:
    work, listener = _worker
    return work(task, listener)
