"""Text to and from people: files as they save them, messages, progress, and data made inert for where it is shown."""

import io
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from pointworld_assets.workspace.errors import UsageError, explain

CODE_PAGE = "windows-1252"
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPECIAL_IN_QUOTES = re.compile(r'["$`!]|\\(?![A-Za-z])')
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_UNITS = ("B", "kB", "MB", "GB", "TB")
_REFRESH_SECONDS = 0.5


def read_user_file(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size or limit, limit) + 1)  # A pipe has no size.
    except OSError as error:
        raise UsageError(f"Cannot read {explain(error)}") from error
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {format_bytes(limit)}. Is it the right file?")
    return content


def decode(content: bytes) -> tuple[str, str]:
    """The text and its encoding: by its byte order mark, else UTF-8, else what Windows saves in the West."""
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(content, user_encodings=["utf-8", CODE_PAGE])
    return found.unicode_markup or "", found.original_encoding or "utf-8"


def read_text(path: Path, limit: int) -> str:
    """With plain line endings."""
    text, _ = decode(read_user_file(path, limit))
    return io.StringIO(text, newline=None).read()


def encodable(text: str) -> str:
    """JSON can hold half a surrogate pair, which no table can."""
    return text.encode(errors="replace").decode()


def for_terminal(text: object) -> str:
    """Spell out control characters, so that the text cannot move the cursor or add a line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def for_shell(words: Iterable[str]) -> str:
    """SQL is full of single quotes, so double ones are used wherever a shell gives them no other meaning."""
    return " ".join(f'"{w}"' if "'" in w and not _SPECIAL_IN_QUOTES.search(w) else shlex.quote(w) for w in words)


def repeated_flag(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def for_markdown(text: object) -> str:
    # The word joiner keeps renderers from turning a bare address into a link.
    plain = re.sub(r"(://|www\.|@)", lambda match: f"{match[0][:-1]}\u2060{match[0][-1]}", for_terminal(text))
    return _PUNCTUATION.sub(r"\\\g<0>", plain)


def for_spreadsheet(text: str) -> str:
    """Prefix what a spreadsheet would run as a formula."""
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return ("'" if formula else "") + "\n".join(for_terminal(line) for line in text.split("\n"))


def format_bytes(count: float) -> str:
    for unit in _UNITS:
        if abs(count) < 999.5 or unit == _UNITS[-1]:
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def some_of(names: list[str], most: int = 3, between: str = ", ") -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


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
