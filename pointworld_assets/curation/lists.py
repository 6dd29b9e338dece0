"""Lists of clip ids or episode uuids, as people save them. They are read a row at a time."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, parse_id
from pointworld_assets.tables.id_cells import CLIP_COLUMNS, EPISODE_COLUMNS, RESEMBLES_ID, bare_name, clean, id_in
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.saved_tables import csv_rows, is_json, json_document, refuse_spreadsheet
from pointworld_assets.workspace.text import open_text, read_user_file

MOST_LIST_BYTES = 200_000_000
MOST_ENTRIES = 5_000_000
_SAMPLE_ROWS = 1000

Cells = list[str]
Warn = Callable[[str], None]


def read_list(path: Path, warn: Warn = lambda message: None) -> list[str]:
    """The distinct entries in order. Ids are in their published spelling; anything else is kept, to be reported."""
    content = read_user_file(path, MOST_LIST_BYTES)
    refuse_spreadsheet(content, path)
    cells = (
        _from_rows(_parquet_rows(content, path), path)
        if content.startswith(b"PAR1")
        else _from_text(content, path, warn)
    )
    entries: dict[str, None] = {}
    for cell in cells:
        entries[cell if PUBLISHED_CLIP_ID.fullmatch(cell) else str(id_in(cell) or clean(cell))] = None
        if len(entries) > MOST_ENTRIES:
            raise UsageError(f"{path} has more than the limit of {MOST_ENTRIES:,} entries. Is it the right file?")
    entries.pop("", None)
    if not any(map(parse_id, entries)):
        raise UsageError(
            f"{path} holds no clip id or episode uuid, such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s-5:16."
        )
    return list(entries)


def _from_text(content: bytes, path: Path, warn: Warn) -> Iterator[str]:
    text = open_text(content, path)
    if is_json(text):
        return _from_json(json_document(text, path), path)
    return _from_rows(csv_rows(text, path, RESEMBLES_ID, warn), path)


def _parquet_rows(content: bytes, path: Path) -> Iterator[Cells]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        yield file.schema_arrow.names
        for batch in file.iter_batches(_SAMPLE_ROWS):
            yield from (list(map(_cell, row.values())) for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{path} is not readable Parquet: {error}") from None


def _object_rows(objects: list[dict[str, Any]]) -> Iterator[Cells]:
    names = list(dict.fromkeys(name for item in objects for name in item))
    return chain([names], ([_cell(item.get(name)) for name in names] for item in objects))


def _cell(value: object) -> str:
    content = value if isinstance(value, bytes) else str("" if value is None else value).encode(errors="replace")
    return content.decode(errors="replace")


def _from_json(document: Any, path: Path) -> Iterator[str]:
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


def _from_rows(rows: Iterator[Cells], path: Path) -> Iterator[str]:
    rows = (row for row in rows if any(map(clean, row)))
    before: deque[Cells] = deque(maxlen=_SAMPLE_ROWS)
    sample = []
    for row in rows:
        if any(map(RESEMBLES_ID.search, row)):
            sample = [row, *islice(rows, _SAMPLE_ROWS)]
            break
        before.append(row)
    for above, header in reversed(list(enumerate(before))):
        names = [bare_name(cell) for cell in header]
        if (column := _named_column(names, sample, path)) is not None:
            for row in chain(list(before)[above + 1 :], sample, rows):
                if row != header:
                    yield from _cell_at(row, column)
            return
    # No header that we know: titles come before the first id, and ids may stand anywhere after it.
    for row in chain(sample, rows):
        yield from row if len(row) == 1 and PUBLISHED_CLIP_ID.fullmatch(row[0]) else _ids_in(row)


def _ids_in(row: Cells) -> Cells:
    cells = [part for cell in row for part in re.split(r"[,;\t|]", cell)]
    if not any(map(id_in, cells)):
        cells = [word for cell in cells for word in cell.split()]
    of_clips = {parsed.episode for parsed in map(id_in, cells) if parsed and parsed.key}
    # An episode beside one of its clips describes the clip, and does not ask for the whole episode.
    return [cell for cell in cells if RESEMBLES_ID.search(cell) and clean(cell) not in of_clips] or [" ".join(row)]


def _cell_at(row: Cells, column: int) -> Cells:
    """No other column stands in for a blank cell. A row that may have meant a clip is kept, to be reported."""
    if column < len(row) and clean(row[column]):
        return [row[column]]
    return [f"(no id in the row {','.join(row)})"] if any(map(RESEMBLES_ID.search, row)) else []


def _named_column(names: list[str], body: list[Cells], path: Path) -> int | None:
    def holds_ids(column: int) -> bool:
        return any(column < len(row) and id_in(row[column]) for row in body)

    for known in (CLIP_COLUMNS, EPISODE_COLUMNS):
        columns = [n for n, name in enumerate(names) if name in known and holds_ids(n)]
        if not columns:
            continue
        others = [n for n in range(len(names)) if n not in columns and holds_ids(n)]
        if known is EPISODE_COLUMNS and (others or set(names) & {"clip", "clipkey", "start", "startframe"}):
            if others:
                return None
            raise UsageError(
                f"{path} names clips in two columns. Join them into a clip_id column: <uuid>-<start>:<end>."
            )
        # A title such as "clips" over rows of several ids is no header.
        return columns[0] if len(names) > 1 or all(_ids_in(row) == row == row[:1] for row in body) else None
    return None
