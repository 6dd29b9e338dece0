"""Does work in forked processes, which start with all that the command has imported and loaded."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from pointworld_assets.workspace.background import start
from pointworld_assets.workspace.errors import PointWorldError
from pointworld_assets.workspace.progress import Listener

R = TypeVar("R")

# More than a small machine has cores: a worker also waits for the network and the disk.
DEFAULT_WORKERS = 4
CAN_FORK = sys.platform == "linux"
"""Elsewhere, system libraries may crash in a forked process."""
_LOOK_SECONDS = 0.1


def in_workers(
    work: Callable[[str, Listener], R], take: Callable[[Collection[str]], str | None], workers: int, listener: Listener
) -> Iterator[tuple[str, R]]:
    """Yields each task with its result as it ends. With no workers, the caller's own process does the work.

    `take` is told which tasks are running, and gives the next one, or None if none may start now.
    """
    if not workers or not CAN_FORK:
        while task := take(()):
            yield task, work(task, listener)
        return
    context = multiprocessing.get_context("fork")
    reports, running = context.SimpleQueue(), dict[Future[R], str]()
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


def follow_parent(parent: int) -> None:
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


_worker: tuple[Callable[[str, Listener], Any], Listener]


def _start_worker(work: Callable[[str, Listener], Any], reports: Any, parent: int) -> None:
    global _worker
    follow_parent(parent)
    _worker = work, _Relay(reports)


def _do(task: str) -> Any:
    work, listener = _worker
    return work(task, listener)
