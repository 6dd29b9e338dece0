"""Rows to Parquet and back, by the declared schemas."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pointworld_assets.tables.schemas import TABLES, Row, Table
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.records import FORMAT

Columns = dict[str, list[Any]]
_BATCH_ROWS = 100_000
_COLUMN_ROWS = 5000
_TYPES = {
    "VARCHAR": pa.string(),
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
}


TYPE = re.compile(rf"({'|'.join(_TYPES)})(\[\]){{0,3}}")


def _type(name: str) -> Any:
    return pa.list_(_type(name.removesuffix("[]"))) if name.endswith("[]") else _TYPES[name]


@cache
def _schema(table: Table) -> Any:
    fields = [
        pa.field(column.name, _type(column.type), metadata={"description": column.description, "unit": column.unit})
        for column in table.columns
    ]
    return pa.schema(fields, metadata={"pointworld_format": str(FORMAT)})


def encode_table(table: str | Table, rows: Iterable[Row]) -> bytes:
    """Equal rows give equal bytes. Only a batch of them is held at a time."""
    sink, schema, rest = (
        pa.BufferOutputStream(),
        _schema(TABLES[table] if isinstance(table, str) else table),
        iter(rows),
    )
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        writer.write_table(pa.Table.from_pylist(list(islice(rest, _BATCH_ROWS)), schema))
        while batch := list(islice(rest, _BATCH_ROWS)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
    return bytes(sink.getvalue())


def read_columns(path: Path, table: Table, key: str = "", among: Collection[str] = ()) -> Iterator[Columns]:
    """The declared columns that the file has, a batch of rows at a time. With `key`, only the rows `among` these."""
    import pyarrow.compute as pc

    stored = pq.ParquetFile(path).read(use_threads=False)
    stored = stored.select([name for name in table.names if name in stored.column_names])
    if key:
        stored = stored.filter(pc.is_in(stored[key], pa.array(list(among), pa.string())))
    return (batch.to_pydict() for batch in stored.to_batches(_COLUMN_ROWS))


def typed_batch(table: Table, columns: Columns) -> Any:
    """From values as JSON has them. A column that is absent is null, and one that is not declared is dropped."""
    count = max(map(len, columns.values()), default=0)
    arrays = [
        pa.array(
            columns.get(field.name, [None] * count), pa.string() if pa.types.is_temporal(field.type) else field.type
        )
        for field in _schema(table)
    ]
    return pa.record_batch(arrays, table.names).cast(_schema(table))


def encode_batches(table: Table, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_batches(batches, _schema(table)), sink, compression="zstd")
    return bytes(sink.getvalue())


def read_rows(path: Path, digest: str | None = None) -> list[Row]:
    """With `digest`, the file is checked against it."""
    try:
        content = path.read_bytes()
        if digest and digest_bytes(content) != digest:
            raise ValueError("it differs from its receipt")
        return list(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pylist())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DamagedError(f"{path} cannot be read ({error}). Run `pointworld-assets verify`, then `run`.") from error
