"""The one reader for lists and tables as people save them: CSV with titles and totals, JSON or Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple

from pointworld_assets.droid.ids import Id, find_id, scene_in
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import CODE_PAGE, decode, some_of

Warn = Callable[[str], None]

CLIP_COLUMNS = {"clipid", "clipids", "clip", "clips", "clipkey", "clipkeys", "key", "id", "ids"}
EPISODE_COLUMNS = {"episodeuuid", "episodeuuids", "episode", "episodes", "episodeid", "uuid", "uuids"}
PATH_COLUMNS = {"scenepath", "scenepaths", "episodepath", "filepath", "episodemetadatafilepath", "path"}
_ID_COLUMNS = CLIP_COLUMNS | EPISODE_COLUMNS | PATH_COLUMNS
LONE_VALUE = "value"
"""The name of the column of a JSON object that maps each id to one value."""
RESEMBLES_ID = re.compile(r"\w\+\w+\+|\d\dh-\d\dm|(success|failure)[/\\]\d{4}-")
_PADDING = " \t\"'\u00a0\u200b\ufeff\u201c\u201d\u2018\u2019"
COMMENT = re.compile(r"[ \t]*(#|//|```)")
_HEADER = re.compile(r"[ ]*#[ ]*([,;\t|].*\w|(\w+[,;\t|] ?)*(clip_id|episode_uuid)([,;\t|] ?\w+)*\s*$)", re.IGNORECASE)
"""A header may begin with a column of row numbers named #, and NumPy writes its headers as comments."""
_NUMBERED = re.compile(r"[ \t]*#[0-9]")
_TOTAL = re.compile(r"""[ \t]*"?(grand )?total\b""", re.IGNORECASE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_MOST_TITLE_LINES = 1000
_MOST_CELL_LENGTH = 10_000_000


class Saved(NamedTuple):
    header: list[str]
    """Empty if no row stands above the first id."""
    rows: Iterator[list[Any]]
    typed: bool = False
    """If so, a text is a text, whatever it looks like."""
    length: int = 0
    """How many rows it has, if that is known before they are read."""
    values: int = 0
    """The same of its values, with the items of its lists."""
    types: Sequence[str | None] = ()
    """The SQL type that the file states for each column, which a column of nulls cannot show."""


def read_saved(content: bytes, path: Path, warn: Warn) -> Saved:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet or an archive. Save the list as CSV.")
    if content.startswith(b"\x1f\x8b"):
        raise UsageError(f"{path} is compressed. Unpack it first, with gunzip.")
    if content.startswith(b"PAR1"):
        from pointworld_assets.user_tables.saved_parquet import SavedParquet

        file = SavedParquet(content, path)
        return Saved(file.names, file.rows(), typed=True, length=file.length, values=file.values, types=file.types)
    text = _as_stream(content, path, warn)
    opening = next((line.strip() for line in text if line.strip() and not COMMENT.match(line)), "")
    text.seek(0)
    if opening.startswith(("[", "{")):
        try:
            return _from_json(_json_document(text, path), path)
        except (TypeError, ValueError):
            raise UsageError(f"{path} has rows that do not fit its columns.") from None
    return _below_header(row for row in _csv_rows(text, path, warn) if any(map(clean, row)))


def _as_stream(content: bytes, path: Path, warn: Warn) -> IO[str]:
    text, encoding = decode(content)
    if encoding == CODE_PAGE:
        warn(f"{path} is not UTF-8, and was read as Windows-1252. If it has other alphabets, save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")  # A StringIO would take four bytes a letter.


def bare_name(header: str) -> str:
    """As in `CLIP_COLUMNS`."""
    return re.sub(r"[^a-z]", "", header.lower())


def clean(cell: str) -> str:
    return cell.strip().strip(_PADDING)


def id_in(cell: str) -> Id | None:
    """A scene path stands for its episode, until `Spelling` has looked that up."""
    return find_id(text := clean(cell)) or (Id(text) if scene_in(text) else None)


def as_text(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        value = json.dumps(value, default=str, ensure_ascii=False)
    content = value if isinstance(value, bytes) else str("" if value is None else value).encode(errors="replace")
    return content.decode(errors="replace")


def _from_json(document: Any, path: Path) -> Saved:
    items = _items_in(document, path) if isinstance(document, dict) else document
    if not all(isinstance(item, dict) for item in items):
        return Saved([], ([item] for item in items))
    header = list(dict.fromkeys(name for item in items for name in item))
    return Saved(header, ([item.get(name) for name in header] for item in items), typed=True, length=len(items))


def _items_in(document: dict[str, Any], path: Path) -> list[Any]:
    """The records of an object, in any of the layouts that pandas writes."""
    if isinstance(data := document.get("data"), list) and isinstance(names := document.get("columns"), list):
        labels = document.get("index", repeat(None))
        return [
            _labelled(label, dict(zip(map(str, names), row, strict=True)))
            for label, row in zip(labels, data, strict=False)
        ]
    if isinstance(data, list) and isinstance(document.get("schema"), dict):
        _restore_times(data, document["schema"].get("fields", ()))
        return [
            _labelled(dict(record).get("index"), {k: v for k, v in dict(record).items() if k != "index"})
            for record in data
        ]
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    lists_ids = any(RESEMBLES_ID.search(str(value[:_MOST_TITLE_LINES])) for value in lists.values())
    if any(map(id_in, islice(document, _MOST_TITLE_LINES))) and not lists_ids:
        return [_labelled(key, row if isinstance(row, dict) else {LONE_VALUE: row}) for key, row in document.items()]
    if document and all(isinstance(part, dict) for part in document.values()):
        if all(map(str.isdecimal, document)):
            return list(document.values())
        labels = dict.fromkeys(label for column in document.values() for label in column)
        return [_labelled(one, {name: column.get(one) for name, column in document.items()}) for one in labels]
    if "test_clip_keys" in lists:  # A split file names all its clips in the include list, if it has one.
        return lists.get("include_clip_keys", lists["test_clip_keys"])
    if not lists_ids:
        return [document]
    if len(lists) > 1 and len(set(map(len, lists.values()))) == 1 and _ID_COLUMNS.intersection(map(bare_name, lists)):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if len(lists) > 1:
        raise UsageError(f"{path} holds several lists ({', '.join(lists)}). Keep the one that is meant.")
    return next(iter(lists.values()))


def _restore_times(records: list[Any], fields: Iterable[Any]) -> None:
    """pandas' layout with a schema says which texts are times and durations."""
    import pandas as pd

    readers = {"datetime": pd.Timestamp, "duration": pd.Timedelta}
    for field in map(dict, fields):
        name, read = field.get("name"), readers.get(field.get("type", ""))
        for record in records:
            if read and isinstance(dict(record).get(name), str):
                record[name] = read(record[name])


def _labelled(label: object, record: dict[str, Any]) -> dict[str, Any]:
    """An index of ids becomes the first column, unless the record has them too."""
    is_id = isinstance(label, str) and RESEMBLES_ID.search(label) and label not in record.values()
    return {"clip_id": label} | record if is_id else record


def _below_header(rows: Iterator[list[str]]) -> Saved:
    """The header is above the first id: the widest row that names a column of ids, or else the last."""
    above: list[list[str]] = []
    for row in islice(rows, _MOST_TITLE_LINES):
        if any(map(RESEMBLES_ID.search, row)):
            rows = chain([row], rows)
            break
        above.append(row)
    keyed = [n for n, row in enumerate(above) if _ID_COLUMNS.intersection(map(bare_name, row))]
    place = max(keyed, key=lambda n: (len(above[n]), n), default=len(above) - 1)
    header = list(map(clean, above[place])) if above else []
    body = chain(above[place + 1 :], rows)  # Files that were joined repeat the header.
    return Saved(header, (row for row in body if not header or list(map(clean, row[: len(header)])) != header))


def _json_document(text: IO[str], path: Path) -> Any:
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


def _csv_rows(text: IO[str], path: Path, warn: Warn) -> Iterator[list[str]]:
    """The rows, less comments and totals. A line that holds an id is never dropped in silence."""
    delimiter, number, row_start, commented = _delimiter(text), 0, 0, []

    def lines() -> Iterator[str]:
        nonlocal number, row_start
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise UsageError(f"{path} is not text, CSV, JSON or Parquet. Save it as UTF-8.")
            line = _COLOURS.sub("", line) if "\x1b" in line else line
            if row_start:  # Inside a quoted cell, which a line of its own with an id suggests was left open.
                if RESEMBLES_ID.search(line.partition('"')[0]):
                    raise UsageError(
                        f"{path} has a quotation mark that is not closed, in line {row_start}, and hides ids."
                    )
            elif _is_comment(line) and not (
                _NUMBERED.match(line) and RESEMBLES_ID.search(line.partition(delimiter)[2])
            ):
                commented.extend([f"line {number} ({line.strip()[:200]})"] if RESEMBLES_ID.search(line) else [])
                continue
            elif _TOTAL.match(line) and not RESEMBLES_ID.search(line):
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


def _is_comment(line: str) -> bool:
    return bool(COMMENT.match(line)) and not (_HEADER.match(line) and not RESEMBLES_ID.search(line))


def _delimiter(text: IO[str]) -> str:
    """Sniffed from the header, or else the first row: free text further down would only mislead."""
    lines = [
        line for line in islice(iter(text.readline, ""), _MOST_TITLE_LINES) if line.strip() and not _is_comment(line)
    ]
    text.seek(0)
    first = next((number for number, line in enumerate(lines) if RESEMBLES_ID.search(line)), 0)
    header = [line for line in lines[:first] if re.search(r"(?i)clip|episode|uuid|\bids?\b|key", line)][-1:]
    sample = "".join(line[:10_000] for line in header or lines[first : first + 1])
    # Spaces are tried last, and only between the names of a header.
    for delimiters in (",;\t|", " " if header and re.search(r"\S +\S", lines[first]) else ""):
        with suppress(csv.Error):
            return csv.Sniffer().sniff(re.sub(r'"[^"]*"', "x", sample), delimiters).delimiter
    return ","
