"""Lists of clip ids or episode uuids, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pointworld_assets.droid.ids import EPISODE, Id, parse_id
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import decode_text, read_user_file

MOST_LIST_BYTES = 200_000_000
_CLIP_COLUMNS = {"clipid", "clipids", "clip", "clips", "clipkey", "clipkeys", "key", "id", "ids"}
_EPISODE_COLUMNS = {"episodeuuid", "episodeuuids", "episode", "episodes", "episodeid", "uuid", "uuids"}
_DELIMITERS = ",;\t|"
_PADDING = " \t\"'\u00a0\u200b\ufeff\u201c\u201d\u2018\u2019"
_RESEMBLES_ID = re.compile(r"\w\+\w+\+|\d\dh-\d\dm")
# Comment lines, markdown fences, a spreadsheet's totals row and a terminal's colours.
_NOISE = re.compile(
    r"""^[ \t]*(#|//|```|"?(grand )?total\b(?!.*\+.*\+)).*$|\x1b\[[0-9;]*[mK]""", re.MULTILINE | re.IGNORECASE
)
_HOLDS_ID = re.compile(EPISODE)

Cells = list[list[str]]


def read_list(path: Path) -> list[str]:
    """The distinct entries in order. Ids are in their published spelling; anything else is kept, to be reported."""
    content = read_user_file(path, MOST_LIST_BYTES)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet or an archive. Save the list as CSV.")
    if content.startswith(b"PAR1"):
        cells = _from_rows(_parquet_rows(content, path), path)
    else:
        text = _NOISE.sub("", decode_text(content))
        if "\0" in text:
            raise UsageError(f"{path} is not text, CSV, JSON or Parquet. Save it as UTF-8.")
        is_json = text.lstrip().startswith(("[", "{"))
        cells = _from_json(text, path) if is_json else _from_rows(_text_rows(text, path), path)
    entries = list(dict.fromkeys(str(_parse(cell) or _clean(cell)) for cell in cells if _clean(cell)))
    if not any(map(parse_id, entries)):
        raise UsageError(
            f"{path} holds no clip id or episode uuid, such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s-5:16."
        )
    return entries


def _clean(cell: str) -> str:
    return cell.strip().strip(_PADDING)


def _parse(cell: str) -> Id | None:
    return parse_id(_clean(cell))


def _text_rows(text: str, path: Path) -> Cells:
    lines = text.split("\n")
    # An id holds no delimiter, so what stands next to the ids tells which one the file uses.
    beside = [line for line in lines if _HOLDS_ID.search(line)][:200]
    votes = {
        delimiter: sum(bool(_parse(cell)) for line in beside for cell in line.split(delimiter))
        for delimiter in _DELIMITERS + " "
    }
    delimiter = max(votes, key=lambda candidate: votes[candidate])
    try:
        reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
        rows = list(reader)
    except csv.Error as error:
        raise UsageError(f"{path} cannot be read as CSV: {error}.") from None
    if any(_HOLDS_ID.search(cell.partition("\n")[2]) for row in rows for cell in row):
        raise UsageError(f"{path} has a quotation mark that is not closed, which hides the ids after it.")
    return rows


def _parquet_rows(content: bytes, path: Path) -> Cells:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return _object_rows(pq.ParquetFile(pa.BufferReader(content)).read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not readable Parquet: {error}") from None


def _object_rows(objects: list[dict[str, Any]]) -> Cells:
    names = list(dict.fromkeys(name for item in objects for name in item))
    return [names, *([_cell(item.get(name)) for name in names] for item in objects)]


def _cell(value: object) -> str:
    return "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _from_json(text: str, path: Path) -> Iterator[str]:
    try:
        try:
            document = json.loads(text)
        except ValueError:  # Perhaps JSON Lines.
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(document, dict):
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        if "test_clip_keys" in lists:  # A split file names all its clips in the include list, if it has one.
            document = lists.get("include_clip_keys", lists["test_clip_keys"])
        elif document and all(isinstance(column, dict) for column in document.values()):  # As pandas writes it.
            labels = dict.fromkeys(label for column in document.values() for label in column)
            document = [{name: column.get(label) for name, column in document.items()} for label in labels]
        elif len(lists) > 1:
            raise UsageError(f"{path} holds several lists ({', '.join(lists)}). Keep the one that is meant.")
        else:
            document = next(iter(lists.values()), [document])
    if all(isinstance(item, dict) for item in document):
        return _from_rows(_object_rows(document), path)
    return map(_cell, document)


def _from_rows(rows: Cells, path: Path) -> Iterator[str]:
    rows = [row for row in rows if any(map(_clean, row))]
    first = next((n for n, row in enumerate(rows) if any(_RESEMBLES_ID.search(cell) for cell in row)), len(rows))
    for above, header in reversed(list(enumerate(rows[:first]))):
        names = [re.sub(r"[^a-z]", "", cell.lower()) for cell in header]
        if (column := _named_column(names, rows[first:], path)) is not None:
            for row in rows[above + 1 :]:
                if row != header:
                    yield from _cell_at(row, column)
            return
    # No header that we know: titles come before the first id, and ids may stand anywhere after it.
    for row in rows[first:]:
        of_clips = {parsed.episode for parsed in map(_parse, row) if parsed and parsed.key}
        # An episode beside one of its clips describes the clip, and does not ask for the whole episode.
        ids = [cell for cell in row if _RESEMBLES_ID.search(cell) and _clean(cell) not in of_clips]
        yield from ids or [" ".join(row)]


def _cell_at(row: list[str], column: int) -> list[str]:
    """No other column stands in for a blank cell. A row that may have meant a clip is kept, to be reported."""
    if column < len(row) and _clean(row[column]):
        return [row[column]]
    return [f"(no id in the row {','.join(row)})"] if any(map(_RESEMBLES_ID.search, row)) else []


def _named_column(names: list[str], body: Cells, path: Path) -> int | None:
    def holds_ids(column: int) -> bool:
        return any(column < len(row) and _parse(row[column]) for row in body)

    for known in (_CLIP_COLUMNS, _EPISODE_COLUMNS):
        columns = [n for n, name in enumerate(names) if name in known and holds_ids(n)]
        if not columns:
            continue
        others = [n for n in range(len(names)) if n not in columns and holds_ids(n)]
        if known is _EPISODE_COLUMNS and (others or set(names) & {"clip", "clipkey", "start", "startframe"}):
            if others:
                return None
            raise UsageError(
                f"{path} names clips in two columns. Join them into a clip_id column: <uuid>-<start>:<end>."
            )
        # A title such as "clips" over rows of several ids is no header.
        return columns[0] if len(names) > 1 or all(len(row) == 1 for row in body) else None
    return None
