"""The rows of a Parquet file that a user brings, as the Python values that its types stand for."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pointworld_assets.tables.parquet import is_list, sql_type
from pointworld_assets.workspace.errors import UsageError

_BATCH_ROWS = 1000
_DAYS_A_MONTH = 30
"""As DuckDB compares durations."""


class SavedParquet:
    def __init__(self, content: bytes, path: Path) -> None:
        self._path = path
        with self._reading():
            self._file = pq.ParquetFile(pa.BufferReader(content))
            stated = self._file.metadata
            groups = map(stated.row_group, range(stated.num_row_groups))
            self.names: list[str] = self._file.schema_arrow.names
            self.types = list(map(sql_type, self._file.schema_arrow.types))
            self.length: int = stated.num_rows
            self.values: int = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))

    def rows(self) -> Iterator[list[Any]]:
        with self._reading():
            # Arrow gives Parquet's own durations, which DuckDB writes, as bytes.
            paths = [leaf.path for leaf in self._file.schema if leaf.converted_type == "INTERVAL"]
            durations = {path.partition(".list.")[0] for path in paths}
            for batch in self._file.iter_batches(_BATCH_ROWS):
                columns = []
                for name, column in zip(self.names, batch.columns, strict=True):
                    values = _widened(column).to_pylist()
                    columns.append(_as_duration(values) if name in durations else values)
                yield from map(list, zip(*columns, strict=True))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise UsageError(f"{self._path} is not readable Parquet: {error}") from None


def _widened(column: Any) -> Any:
    """By way of text, so that a float32 of 0.1 does not become more than 0.1."""
    item, as_text, as_number = column.type, pa.string(), pa.float64()
    while is_list(item):
        item = item.value_type
        as_text = pa.list_(as_text)
        as_number = pa.list_(as_number)
    return column.cast(as_text).cast(as_number) if item == pa.float32() else column


def _as_duration(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_duration, value))
    if value is None:
        return None
    months, days, milliseconds = struct.unpack("<III", value)
    return timedelta(days=_DAYS_A_MONTH * months + days, milliseconds=milliseconds)
