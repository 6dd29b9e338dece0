"""Progress bars on standard error, with bytes, rate and time left."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from pointworld_assets.cli.output import say
from pointworld_assets.engine.project import Project
from pointworld_assets.steps import open_project
from pointworld_assets.workspace.text import Listener

_REFRESH_SECONDS = 0.1
_LOG_SECONDS = 30


@contextmanager
def project_with_bars(load: bool = False) -> Iterator[Project]:
    """Opens the home, and draws the progress of the work on it. `load` runs the user's measurement files."""
    with Bars() as bars:
        yield open_project(listener=bars, load=load)


class Bars(Listener):
    """Drawn by the caller's thread, so that the process can fork. Without a terminal, they are logged now and then."""

    def __init__(self) -> None:
        console = Console(file=sys.stderr)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            DownloadColumn(),
            TransferSpeedColumn(),
            TimeRemainingColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._said: set[str] = set()
        self._drawn = time.monotonic()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def progress(self, label: str, done: int, total: int) -> None:
        if label not in self._tasks:
            self._tasks[label] = self._progress.add_task(label, total=total)
        self._progress.update(self._tasks[label], completed=done)
        if done >= total:
            self.remove(label)
        self.refresh()

    def say(self, message: str) -> None:
        """Several workers may have the same thing to say."""
        if message not in self._said:
            self._said.add(message)
            say(message)

    def remove(self, prefix: str) -> None:
        for label in [label for label in self._tasks if label.startswith(prefix)]:
            self._progress.remove_task(self._tasks.pop(label))

    def refresh(self) -> None:
        logging = self._progress.disable
        if self._tasks and time.monotonic() - self._drawn > (_LOG_SECONDS if logging else _REFRESH_SECONDS):
            self._drawn = time.monotonic()
            if logging:
                with self._progress.console.capture() as drawn:
                    self._progress.console.print(self._progress.make_tasks_table(self._progress.tasks))
                say(*drawn.get().splitlines())
            else:
                self._progress.refresh()
