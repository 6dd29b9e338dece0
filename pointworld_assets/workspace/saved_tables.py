"""CSV and JSON as people save them: with titles, comments and totals around the rows."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of

COMMENT = re.compile(r"[ \t]*(#|//|```)")
_NUMBERED = re.compile(r"[ \t]*#[0-9]")
_TOTAL = re.compile(r"""[ \t]*"?(grand )?total\b""", re.IGNORECASE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_MOST_TITLE_LINES = 1000
_MOST_CELL_LENGTH = 10_000_000


def refuse_spreadsheet(content: bytes, path: Path) -> None:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet or an archive. Save the list as CSV.")


def is_json(text: IO[str]) -> bool:
    opening = next((line.strip() for line in text if line.strip() and not COMMENT.match(line)), "")
    text.seek(0)
    return opening.startswith(("[", "{"))


def json_document(text: IO[str], path: Path) -> Any:
    """JSON, or JSON Lines as a list."""
    lines = ["\n" if COMMENT.match(line) else line for line in text]
    number = 0
    try:
        try:
            return json.loads("".join(lines))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        items = []
        for number, line in enumerate(lines, 1):  # noqa: B007 - the error names it
            items += [json.loads(line)] if line.strip() else []
        return items
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON, at line {number or error.lineno}: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def csv_rows(text: IO[str], path: Path, key: re.Pattern[str], warn: Callable[[str], None]) -> Iterator[list[str]]:
    """The rows, less comments and totals. A line that holds a `key` is never dropped in silence."""
    delimiter, number, row_start, commented = _delimiter(text, key), 0, 0, []

    def lines() -> Iterator[str]:
        nonlocal number, row_start
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise UsageError(f"{path} is not text, CSV, JSON or Parquet. Save it as UTF-8.")
            line = _COLOURS.sub("", line) if "\x1b" in line else line
            if row_start:  # Inside a quoted cell, which a line of its own with a key suggests was left open.
                if key.search(line.partition('"')[0]):
                    raise UsageError(
                        f"{path} has a quotation mark that is not closed, in line {row_start}, and hides ids."
                    )
            elif COMMENT.match(line) and not (_NUMBERED.match(line) and key.search(line.partition(delimiter)[2])):
                commented.extend([f"line {number} ({line.strip()[:200]})"] if key.search(line) else [])
                continue
            elif _TOTAL.match(line) and not key.search(line):
                continue
            row_start = row_start or number
            yield line

    csv.field_size_limit(_MOST_CELL_LENGTH)
    try:
        for row in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            row_start = 0
            yield row
    except csv.Error as error:
        raise UsageError(f"{path} cannot be read as CSV, at line {number}: {error}.") from None
    if commented:
        warn(
            f"{path}: {len(commented)} lines hold an id but look commented out, and were left out: "
            f"{some_of(commented)}. To have one read, put its first cell in quotation marks."
        )


def _delimiter(text: IO[str], key: re.Pattern[str]) -> str:
    """Sniffed from the header, or else the first row: free text further down would only mislead."""
    lines = [
        line for line in islice(iter(text.readline, ""), _MOST_TITLE_LINES) if line.strip() and not COMMENT.match(line)
    ]
    text.seek(0)
    first = next((number for number, line in enumerate(lines) if key.search(line)), 0)
    header = [line for line in lines[:first] if re.search(r"(?i)clip|episode|uuid|\bids?\b|key", line)][-1:]
    sample = "".join(line[:10_000] for line in header or lines[first : first + 1])
    # Spaces are tried last, and only between the names of a header.
    for delimiters in (",;\t|", " " if header and re.search(r"\S +\S", lines[first]) else ""):
        with suppress(csv.Error):
            return csv.Sniffer().sniff(re.sub(r'"[^"]*"', "x", sample), delimiters).delimiter
    return ","
