"""Adds a table from a file: finds its ids, and names its columns."""

import hashlib
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pointworld_assets.droid.ids import PUBLISHED_CLIP_ID, episode_in, episode_of, parse_id
from pointworld_assets.tables.limits import MOST_CELLS, MOST_COLUMNS, MOST_VALUES
from pointworld_assets.tables.parquet import encode_table
from pointworld_assets.tables.sql import query
from pointworld_assets.tables.sql_text import is_keyword
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import (
    TABLES_SCOPE,
    UserTable,
    require_no_clash,
    short_origin,
    store_table,
    user_tables,
)
from pointworld_assets.user_tables.column_types import Typed, decimal_marks, from_text, from_values, why_not_numbers
from pointworld_assets.user_tables.saved_files import (
    CLIP_COLUMNS,
    EPISODE_COLUMNS,
    PATH_COLUMNS,
    Saved,
    as_text,
    bare_name,
    clean,
    id_in,
    read_saved,
)
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.home import Home
from pointworld_assets.workspace.text import read_user_file, some_of

MOST_TABLE_BYTES = 200_000_000
_FRAME = "a frame"
_SAMPLE_ROWS = 1000
_ROW_NUMBERS = re.compile(r"|unnamed_[0-9]+|index_level_[0-9]+")
"""What pandas and R name the column that they add."""


class Added(NamedTuple):
    table: UserTable
    rows: int
    unknown: list[str]
    replaces: bool

    def describe(self) -> list[str]:
        table = self.table
        lines = [f"Added {table.name}: {self.rows} rows by {table.key}, with {describe_columns(table.columns)}."]
        if self.replaces:
            lines.append("That replaces the earlier table of this name.")
        if self.unknown:
            lines.append(f"{len(self.unknown)} ids are unknown, and match no clip: {some_of(self.unknown, 5)}.")
        return lines


def describe_columns(types: dict[str, str]) -> str:
    return ", ".join(f"{name} {kind}" for name, kind in types.items())


class Columns(NamedTuple):
    headers: list[str]
    values: list[list[Any]]
    typed: bool
    types: Sequence[str | None]


def add_table(home: Home, tables: Tables, name: str, given: Any, warn: Callable[[str], None]) -> Added:
    """From a file, or from what pandas makes a frame of. A table of that name that was added before is replaced."""
    if isinstance(given, Path | str):
        path, content = Path(given), read_user_file(Path(given), MOST_TABLE_BYTES)
    else:
        path, content = Path(_FRAME), _as_parquet(given)
    saved = _as_columns(read_saved(content, path, warn), path, warn)
    place = _key_column(saved, path, warn)
    ids = _ids(map(tables.spelled, _texts(saved.values[place])), path, warn)
    try:
        columns = _value_columns(saved, place, ids, path, warn)
    except OverflowError as error:
        raise UsageError(f"{path} has a time that no table can hold: {error}.") from None
    key: Literal["clip_id", "episode_uuid"] = (
        "clip_id" if any(map(PUBLISHED_CLIP_ID.fullmatch, ids)) else "episode_uuid"
    )
    unknown = _unknown(tables, filter(None, ids))
    # A row whose key is no id has no values, and its key may be a path that should not be handed on.
    rows = [
        {key: one, **{name: column.values[n] for name, column in columns.items()}}
        for n, one in enumerate(ids)
        if parse_id(one)
    ]
    if len(unknown) == len(ids) - ids.count(""):
        raise UsageError(f"None of the ids in {path} is in the release: {some_of(unknown)}. Is it the right file?")
    table = UserTable(
        name=name.lower(),
        kind="file",
        key=key,
        columns={name: column.type for name, column in columns.items()},
        version=hashlib.sha256(content).hexdigest(),
        origin=short_origin(home, str(path.absolute())) if isinstance(given, Path | str) else _FRAME,
    )
    with home.lock(TABLES_SCOPE):
        earlier = user_tables(home)
        require_no_clash(table, earlier.values())
        stored = store_table(home, table, encode_table(table.table, rows))
        return Added(stored, len(rows), unknown, table.name in earlier)


def _as_parquet(given: Any) -> bytes:
    import pandas as pd
    import pyarrow as pa

    try:
        frame = pd.concat(map(pd.DataFrame, given)) if _is_in_batches(given) else pd.DataFrame(given)
        # An index that has a name, or holds ids, is a column. Any other only numbers the rows.
        holds_ids = any(isinstance(label, str) and id_in(label) for label in frame.index[:1])
        if holds_ids and not any(frame.index.names) and "clip_id" not in frame:
            frame = frame.rename_axis("clip_id")
        return bytes(frame.rename(columns=str).to_parquet(index=any(frame.index.names)))
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise UsageError(f"That cannot be made into a table: {error}.") from None


def _is_in_batches(given: Any) -> bool:
    """Whether it is a list of dicts of columns, as `score` gives one for each batch, and not a list of rows."""
    first = given[0] if isinstance(given, list) and given else None
    return isinstance(first, dict) and getattr(first.get("clip_id"), "ndim", 0) == 1


def _as_columns(saved: Saved, path: Path, warn: Callable[[str], None]) -> Columns:
    if not (headers := saved.header):
        raise UsageError(f"{path} has no header. It must name its columns, as in the first row clip_id,score")
    if saved.values > MOST_VALUES:
        raise UsageError(f"{path} is over the limit of {MOST_VALUES:,} values, with the items of its lists.")
    values, short = [list[Any]() for _ in headers], []
    for number, row in enumerate(saved.rows, 1):
        if len(headers) > MOST_COLUMNS or max(number, saved.length) * len(headers) > MOST_CELLS:
            raise UsageError(f"{path} is over the limit of {MOST_COLUMNS:,} columns or {MOST_CELLS:,} cells.")
        if any(map(clean, row[len(headers) :])):
            raise UsageError(
                f"{path} has a row with more cells than its header's {len(headers)}: {reprlib.repr(row)}. "
                "A cell that holds the separator, as a decimal comma may, needs quotation marks."
            )
        short += row[:1] if any(headers[len(row) :]) else []
        for column, cell in zip(values, chain(row, repeat("")), strict=False):
            column.append(cell)
    if not values[0]:
        raise UsageError(f"{path} has a header and no rows.")
    if short:
        warn(f"{path}: {len(short)} rows end early, and have no value in the last columns: {some_of(short)}.")
    return Columns(headers, values, saved.typed, saved.types)


def _key_column(saved: Columns, path: Path, warn: Callable[[str], None]) -> int:
    names = [bare_name(header) for header in saved.headers]
    for known in ({"clipid"}, CLIP_COLUMNS, EPISODE_COLUMNS, PATH_COLUMNS, {"", "unnamed", "indexlevel"}):
        for place, name in enumerate(names):
            if name in known and any(map(id_in, _texts(saved.values[place]))):
                return place
    example = "AUTOLab+0d4edc83+2023-10-21-19h-03m-59s-5:16"
    for header, name, values in zip(saved.headers, names, saved.values, strict=True):
        if name in ("clipid", "episodeuuid"):
            raise UsageError(f"In {path}, {header} holds {reprlib.repr(values[0])}, and no id such as {example}.")
    holding = [place for place, values in enumerate(saved.values) if any(map(id_in, _texts(values[:_SAMPLE_ROWS])))]
    if len(holding) == 1:
        warn(f"{path} has no column clip_id or episode_uuid, so the ids are those in {saved.headers[holding[0]]}.")
        return holding[0]
    raise UsageError(
        f"{path} has no column clip_id or episode_uuid with ids such as {example}. "
        f"Its columns are: {some_of(saved.headers, 10) or 'none'}."
    )


def _texts(values: list[Any]) -> Iterator[str]:
    return (clean(as_text(value)) for value in values)


def _ids(spelled: Iterable[str], path: Path, warn: Callable[[str], None]) -> list[str]:
    """In their published spelling. Empty for a row that has none."""
    ids = list(spelled)
    if repeated := [one for one, count in Counter(ids).items() if one and count > 1]:
        raise UsageError(f"{path} repeats {len(repeated)} ids: {some_of(repeated)}. Keep one row for each.")
    if len({bool(parsed.key) for parsed in map(parse_id, ids) if parsed}) > 1:
        raise UsageError(f"{path} mixes clip ids and episode uuids in one column. Make a table of each.")
    if blank := ids.count(""):
        warn(f"{path}: {blank} rows have no id, and were left out.")
    return ids


def _value_columns(
    saved: Columns, key: int, ids: list[str], path: Path, warn: Callable[[str], None]
) -> dict[str, Typed]:
    # A row of totals or of units has no id, and must not make a column text.
    has_id = [bool(parse_id(one)) for one in ids]
    kept = [[value if keep else None for keep, value in zip(has_id, values, strict=True)] for values in saved.values]
    columns, marks = dict[str, Typed](), set() if saved.typed else decimal_marks(kept)
    for place, header in enumerate(saved.headers):
        name = re.sub(r"\W+", "_", unicodedata.normalize("NFC", header).lower()).strip("_")
        if place == key or (name == "episode_uuid" and bare_name(saved.headers[key]) not in EPISODE_COLUMNS):
            continue
        # SQL would take these for values, and `3d_error` for the number 3.
        name = f"_{name}" if name[:1].isdigit() or name in ("true", "false", "null") else name
        column = from_values(kept[place]) if saved.typed else from_text(name, kept[place], marks, warn)
        if saved.types and not _has_values(column.values):
            column = column._replace(type=saved.types[place] or column.type)
        if saved.typed and column.type == "VARCHAR" and (doubt := why_not_numbers(kept[place])):
            warn(f"The column {name} is text, since {doubt}.")
        if is_keyword(name):
            warn(f'The column {name} is named like a word of SQL, so write it in quotation marks: "{name}".')
        if _ROW_NUMBERS.fullmatch(name) and (column.type == "BIGINT" or all(v is None for v in column.values)):
            continue
        if not name or name in columns:
            cause = f"two columns named {name}" if name else f"no name for column {place + 1}"
            raise UsageError(f"{path} has {cause}. Give each column a name of its own.")
        columns[name] = column
    if not columns:
        raise UsageError(f"{path} has only ids, and no column of values. For a list of ids, use `subset LIST`.")
    return columns


def _has_values(values: list[Any]) -> bool:
    return any(_has_values(value) if isinstance(value, list) else value is not None for value in values)


def _unknown(tables: Tables, ids: Iterable[str]) -> list[str]:
    """A clip counts as known until the gate has seen its episode without it."""
    episodes = {uuid for (uuid,) in query(tables, "SELECT episode_uuid FROM manifest")[1]}
    clips = {clip_id for (clip_id,) in query(tables, "SELECT clip_id FROM alignment")[1]}
    judged = set(map(episode_of, clips))

    def is_known(one: str) -> bool:
        uuid = episode_in(one)
        return bool(parse_id(one)) and uuid in episodes and (one == uuid or one in clips or uuid not in judged)

    return [one for one in ids if not is_known(one)]
