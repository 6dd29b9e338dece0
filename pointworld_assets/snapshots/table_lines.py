"""A table's rows as lines of a snapshot's file, and back. Writing and reading count them against the same limits."""

import base64
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pointworld_assets.tables.limits import MOST_CELLS, MOST_VALUES
from pointworld_assets.tables.parquet import arrow_type, schema_of
from pointworld_assets.tables.schemas import Table

Columns = dict[str, list[Any]]
"""Values as JSON has them."""
MOST_CELLS_IN_ALL = 10 * MOST_CELLS
_LINE_ROWS = 5000
_LINE_BYTES = 2_000_000
"""Of Arrow's memory. As text, they are a few times as many."""
_WRITTEN_AS = {
    "DATE": "VARCHAR",
    "TIMESTAMP": "VARCHAR",
    "TIMESTAMP_NS": "VARCHAR",
    "TIME": "BIGINT",
    "INTERVAL": "BIGINT",
}


class LimitError(ValueError):
    """A file would hold more than a reader may be asked to hold."""


class Meter:
    """Counts a file's cells, and the values of the one part of a table that is in memory."""

    def __init__(self) -> None:
        self._all_cells = 0
        self._cells = 0
        self._values = 0

    def begin_part(self) -> None:
        self._cells = 0
        self._values = 0

    def count_rows(self, table: Table, rows: int) -> None:
        cells = max(rows, 1) * len(table.columns)
        self._cells += cells
        self._all_cells += cells
        if self._cells > MOST_CELLS:
            raise LimitError(f"the table {table.name} is over the limit of {MOST_CELLS:,} cells")
        if self._all_cells > MOST_CELLS_IN_ALL:
            raise LimitError(f"its tables together are over the limit of {MOST_CELLS_IN_ALL:,} cells")

    def count_values(self, table: Table, batch: Any) -> None:
        self._values += sum(
            len(pc.list_flatten(column, recursive=True) if column.type.num_fields else column)
            for column in batch.columns
        )
        if self._values > MOST_VALUES:
            raise LimitError(f"the table {table.name} is over the limit of {MOST_VALUES:,} values")


def to_lines(path: Path, table: Table, meter: Meter, key: str = "", among: Collection[str] = ()) -> Iterator[Columns]:
    """The declared columns that the file has, some rows at a time. With `key`, only the rows `among` these."""
    stored = pq.ParquetFile(path).read(use_threads=False)
    if key:
        stored = stored.filter(pc.is_in(stored[key], pa.array(list(among), pa.string())))
    kinds = {column.name: column.type for column in table.columns if column.name in stored.column_names}
    rows = min(_LINE_ROWS, _LINE_BYTES * len(stored) // max(stored.nbytes, 1))
    meter.begin_part()
    for batch in stored.select(list(kinds)).to_batches(max(rows, 1)):
        meter.count_rows(table, len(batch))
        meter.count_values(table, batch)
        yield {name: batch[name].cast(_as_written(kind)).to_pylist() for name, kind in kinds.items()}


def from_line(table: Table, columns: Columns, meter: Meter) -> Any:
    """An Arrow batch. A column that is absent is null, and one that is not declared is dropped."""
    count = max(map(len, columns.values()), default=0)
    meter.count_rows(table, count)
    arrays = []
    for column in table.columns:
        if column.name not in columns:
            arrays.append(pa.nulls(count, arrow_type(column.type)))
            continue
        values = _from_base64(columns[column.name]) if column.type.startswith("BLOB") else columns[column.name]
        arrays.append(pa.array(values, _as_written(column.type)))
    batch = pa.record_batch(arrays, table.names).cast(schema_of(table))
    meter.count_values(table, batch)
    return batch


def _as_written(kind: str) -> Any:
    """Dates and times of a date are text. Other times and durations are microseconds."""
    plain = kind.rstrip("[]")
    return arrow_type(_WRITTEN_AS.get(plain, plain) + kind.removeprefix(plain))


def _from_base64(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_from_base64, value))
    return None if value is None else base64.urlsafe_b64decode(value)
