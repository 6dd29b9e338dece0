"""Progress as one line that rewrites itself, which terminals and notebooks show alike."""

import sys
import time

from pointworld_assets.workspace.text import for_terminal, format_bytes

_REFRESH_SECONDS = 0.5


class ProgressLine:
    def __init__(self) -> None:
        self._drawn = time.monotonic()
        self._width = 0

    def __call__(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self._drawn > _REFRESH_SECONDS or (self._width and done >= total):
            self._write(f"{label}: {format_bytes(done)} of {format_bytes(total)}", end="\n" if done >= total else "")

    def say(self, message: str) -> None:
        self._write(for_terminal(message), end="\n")

    def _write(self, text: str, end: str) -> None:
        print(("\r" if self._width else "") + text.ljust(self._width), end=end, file=sys.stderr, flush=True)
        self._drawn, self._width = time.monotonic(), 0 if end else len(text)
