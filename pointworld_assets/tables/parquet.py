"""Rows to Parquet and back, by the declared schemas."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pointworld_assets.tables.schemas import TABLES, Row
from pointworld_assets.workspace.digests import digest_bytes
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.records import FORMAT

_TYPES = {
    "VARCHAR": pa.string(),
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "DOUBLE": pa.float64(),
    "INTEGER[]": pa.list_(pa.int32()),
    "FLOAT[][]": pa.list_(pa.list_(pa.float32())),
}


@cache
def _schema(table: str) -> Any:
    fields = [
        pa.field(column.name, _TYPES[column.type], metadata={"description": column.description, "unit": column.unit})
        for column in TABLES[table].columns
    ]
    return pa.schema(fields, metadata={"pointworld_format": str(FORMAT)})


def encode_table(table: str, rows: Iterable[Row]) -> bytes:
    """Equal rows give equal bytes."""
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(rows), _schema(table)), sink, compression="zstd")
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
