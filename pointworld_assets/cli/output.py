"""Data to standard output, messages to standard error. Text from the data stays text in both."""

import csv
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TextIO

from rich.cells import cell_len

from pointworld_assets.user_tables.saved_files import COMMENT
from pointworld_assets.workspace.text import for_spreadsheet, for_terminal, format_bytes

if TYPE_CHECKING:
    from pointworld_assets.fetching.prices import Plan


def say(*messages: str) -> None:
    _write_lines(sys.stderr, messages)


def say_id(dataset_id: str | None) -> None:
    if dataset_id:
        say(f"Its id is {dataset_id}.")


def show(*lines: str) -> None:
    _write_lines(sys.stdout, lines)


def _write_lines(stream: TextIO, lines: Iterable[str]) -> None:
    with _reader_may_leave(stream):
        stream.writelines(f"{for_terminal(line)}\n" for line in lines)


@contextmanager
def _reader_may_leave(stream: TextIO) -> Iterator[None]:
    """The work goes on after a reader such as `head` has what it wants."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that ids can be copied and lines searched."""
    lines = [[for_terminal("" if cell is None else cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = (
        (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)) for line in lines
    )
    show(*("  ".join(cells).rstrip() for cells in padded))


def print_plan(plan: "Plan", as_json: bool = False) -> None:
    if as_json:
        print_json(plan.as_report())
        return
    for name, counts in plan.matches.items():
        if counts:
            print_table(["episodes", f"commonest {name} among the matches"], ([n, text] for text, n in counts))
            show("")
    cells = ([p.shard_id, p.episodes, format_bytes(p.fetch_bytes), format_bytes(p.keep_bytes)] for p in plan.prices)
    print_table(["shard_id", "episodes", "fetch", "keep (estimate)"], cells)
    show(plan.summary)
    say(*plan.notes, *plan.shortfalls)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    plain = csv.writer(sys.stdout, lineterminator="\n")
    quoting = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    with _reader_may_leave(sys.stdout):
        for row in (header, *rows):
            writer = quoting if COMMENT.match(str(row[0])) else plain  # Else it would read back as a comment.
            writer.writerow(for_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row)


def print_json(value: object) -> None:
    with _reader_may_leave(sys.stdout):
        print(json.dumps(_plain(value), indent=1, default=str))


def _plain(value: Any) -> Any:
    """JSON has no NaN, and would get decimals as strings."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
