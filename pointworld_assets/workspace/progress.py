"""How work reports its progress, and its messages for the user."""

import sys
import time

from pointworld_assets.workspace.text import for_terminal, format_bytes

_REFRESH_SECONDS = 0.5


class Listener:
    """Hears what the work reports. This base class ignores all of it."""

    def progress(self, label: str, done: int, total: int) -> None:
        """`done` and `total` are bytes."""

    def say(self, message: str) -> None:
        """A message that must not wait for the work's end."""

    def refresh(self) -> None:
        """Called now and then while other processes do the work."""


class ProgressLine(Listener):
    """One line that rewrites itself, which terminals and notebooks show alike."""

    def __init__(self) -> None:
        self._drawn = time.monotonic()
        self._width = 0

    def progress(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._drawn > _REFRESH_SECONDS or (self._width and done >= total):
            self._write(f"{label}: {format_bytes(done)} of {format_bytes(total)}", end="\n" if done >= total else "")

    def say(self, message: str) -> None:
        self._write(for_terminal(message), end="\n")

    def _write(self, text: str, end: str) -> None:
        print(("\r" if self._width else "") + text.ljust(self._width), end=end, file=sys.stderr, flush=True)
        self._drawn, self._width = time.monotonic(), 0 if end else len(text)
