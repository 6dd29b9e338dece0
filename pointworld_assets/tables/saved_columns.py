"""The named columns of a CSV, JSON Lines or Parquet file that is keyed by clips or episodes."""

import reprlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pointworld_assets.tables.id_cells import CLIP_COLUMNS, EPISODE_COLUMNS, RESEMBLES_ID, bare_name, clean
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.saved_tables import csv_rows, is_json, json_document, refuse_spreadsheet
from pointworld_assets.workspace.text import open_text, some_of

MOST_COLUMNS = 1000
MOST_CELLS = 30_000_000
_MOST_TITLE_ROWS = 1000


class Columns(NamedTuple):
    headers: list[str]
    values: list[list[Any]]
    typed: bool
    """If so, a text is a text, whatever it looks like."""


def read_columns(content: bytes, path: Path, warn: Callable[[str], None]) -> Columns:
    refuse_spreadsheet(content, path)
    if content.startswith(b"PAR1"):
        return _from_parquet(content, path)
    text = open_text(content, path)
    if is_json(text):
        return _from_json(json_document(text, path), path)
    return _from_csv(csv_rows(text, path, RESEMBLES_ID, warn), path, warn)


def _from_parquet(content: bytes, path: Path) -> Columns:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        _require_small(path, file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
        # By way of text, so that a float32 of 0.1 does not become more than 0.1.
        columns = (c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in table.columns)
        return Columns(table.column_names, [column.to_pylist() for column in columns], typed=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{path} is not readable Parquet: {error}") from None


def _from_json(document: Any, path: Path) -> Columns:
    objects = [document] if isinstance(document, dict) else document
    if not all(isinstance(item, dict) for item in objects):
        raise UsageError(f'{path} must hold an object for each row, such as {{"clip_id": "...", "score": 0.5}}.')
    headers = list(dict.fromkeys(name for item in objects for name in item))
    _require_small(path, len(objects), len(headers))
    return Columns(headers, [[item.get(name) for item in objects] for name in headers], typed=False)


def _from_csv(rows: Iterator[list[str]], path: Path, warn: Callable[[str], None]) -> Columns:
    rows = (row for row in rows if any(map(clean, row)))
    above: list[list[str]] = []
    for row in islice(rows, _MOST_TITLE_ROWS):
        if any(map(RESEMBLES_ID.search, row)):
            rows = chain([row], rows)
            break
        above.append(row)
    keyed = [n for n, row in enumerate(above) if (CLIP_COLUMNS | EPISODE_COLUMNS).intersection(map(bare_name, row))]
    if not above:
        raise UsageError(f"{path} has no header. Its first row must name the columns, as in: clip_id,score")
    place = max(keyed, key=lambda n: (len(above[n]), n), default=len(above) - 1)
    headers, body, short = list(map(clean, above[place])), list[list[str]](), []
    for row in chain(above[place + 1 :], rows):
        if any(map(clean, row[len(headers) :])):
            raise UsageError(
                f"{path} has a row with more cells than its header's {len(headers)}: {reprlib.repr(row)}. "
                "A cell that holds the separator, as a decimal comma may, needs quotation marks."
            )
        if list(map(clean, row[: len(headers)])) != headers:  # Files that were joined repeat it.
            short += row[:1] if any(headers[len(row) :]) else []
            body.append(row + [""] * (len(headers) - len(row)))
            _require_small(path, len(body), len(headers))
    if short:
        warn(f"{path}: {len(short)} rows end early, and have no value in the last columns: {some_of(short)}.")
    return Columns(headers, [[row[n] for row in body] for n in range(len(headers))], typed=False)


def _require_small(path: Path, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise UsageError(f"{path} is over the limit of {MOST_COLUMNS:,} columns or {MOST_CELLS:,} cells.")
