"""Rows to Parquet and back, by the declared schemas."""

import re
from collections.abc import Iterable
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

_BATCH_ROWS = 100_000
_TYPES = {
    "VARCHAR": pa.string(),
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "TIME": pa.time64("us"),
    "INTERVAL": pa.duration("us"),
    "UBIGINT": pa.uint64(),
    "BLOB": pa.binary(),
}
MOST_LIST_DEPTH = 30

TYPE = re.compile(rf"({'|'.join(_TYPES)})(\[\]){{0,{MOST_LIST_DEPTH}}}")


def arrow_type(name: str) -> Any:
    return pa.list_(arrow_type(name.removesuffix("[]"))) if name.endswith("[]") else _TYPES[name]


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def sql_type(kind: Any) -> str | None:
    """Of an Arrow type that has one of its own here."""
    if is_list(kind):
        return (item := sql_type(kind.value_type)) and f"{item}[]"
    if pa.types.is_large_string(kind):
        return "VARCHAR"
    return next((name for name, known in _TYPES.items() if known == kind), None)


@cache
def schema_of(table: Table) -> Any:
    fields = [
        pa.field(
            column.name, arrow_type(column.type), metadata={"description": column.description, "unit": column.unit}
        )
        for column in table.columns
    ]
    return pa.schema(fields, metadata={"pointworld_format": str(FORMAT)})


def encode_table(table: str | Table, rows: Iterable[Row]) -> bytes:
    """Equal rows give equal bytes. Only a batch of them is held at a time."""
    sink, schema, rest = (
        pa.BufferOutputStream(),
        schema_of(TABLES[table] if isinstance(table, str) else table),
        iter(rows),
    )
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        writer.write_table(pa.Table.from_pylist(list(islice(rest, _BATCH_ROWS)), schema))
        while batch := list(islice(rest, _BATCH_ROWS)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
    return bytes(sink.getvalue())


def encode_batches(table: Table, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_batches(batches, schema_of(table)), sink, compression="zstd")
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
