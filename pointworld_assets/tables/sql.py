"""SQL over the tables, with DuckDB."""

import glob
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from pointworld_assets.tables.schemas import TABLES
from pointworld_assets.workspace.errors import DamagedError, UsageError

if TYPE_CHECKING:
    import pandas as pd

TableFiles = Callable[[str], list[Path]]
"""A table's Parquet files, by its name: those of a home or of a snapshot."""

_LISTINGS = ("show", "information_schema", "duckdb_")


def query(files: TableFiles, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Column names and rows."""
    with _connect(files, sql) as connection:
        result = _select(connection, sql)
        return [column[0] for column in result.description], result.fetchall()


def query_frame(files: TableFiles, sql: str) -> "pd.DataFrame":
    with _connect(files, sql) as connection:
        return _select(connection, sql).df()


def clips_where(files: TableFiles, condition: str, *columns: str, as_split: str | None = None) -> list[tuple[Any, ...]]:
    """Columns of the clips that meet a condition, which may read the other tables and nothing else.

    With `as_split`, every clip is taken to be in that split.
    """
    with _connect(files, f"clips {condition}", tables_only=True) as connection:
        if as_split:
            relabelled = f"SELECT * REPLACE ({_literal(as_split)} AS split) FROM ({_view('clips', files('clips'))})"
            connection.execute(f"CREATE OR REPLACE VIEW clips AS {relabelled}")
        clips = connection.view("clips").filter(duckdb.SQLExpression(condition.strip().rstrip(";")))
        return clips.order("shard_id, episode_uuid, start_frame, end_frame").select(*columns).fetchall()


def is_select(sql: str) -> bool:
    """As opposed to a condition."""
    tokens = [token for token in duckdb.tokenize(sql) if token[1] != duckdb.token_type.comment]
    return bool(tokens and re.match(rb"(select|with|from|values)\b", sql.encode()[tokens[0][0] :], re.IGNORECASE))


def selected_ids(files: TableFiles, sql: str) -> list[str]:
    """The ids that a whole SELECT gives. It may read the tables and nothing else."""
    with _connect(files, sql, tables_only=True) as connection:
        result = _select(connection, sql)
        names = [column[0].lower() for column in result.description]
        column = next(
            (name for name in ("clip_id", "episode_uuid") if name in names), names[0] if len(names) == 1 else None
        )
        if not column:
            raise UsageError("The SELECT must give one column of ids, or a column named clip_id or episode_uuid.")
        return list(dict.fromkeys(str(row[names.index(column)]) for row in result.fetchall()))


def _select(connection: duckdb.DuckDBPyConnection, sql: str) -> duckdb.DuckDBPyConnection:
    statements = connection.extract_statements(sql)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise UsageError("Give one SQL statement that only reads, such as: SELECT * FROM clips LIMIT 5")
    return connection.execute(statements[0])


@contextmanager
def _connect(files: TableFiles, sql: str, tables_only: bool = False) -> Iterator[duckdb.DuckDBPyConnection]:
    # Installing an extension would contact another host.
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""}) as connection:
        try:
            connection.execute("SET enable_progress_bar = false")
            words = sql.lower()
            listing = any(word in words for word in _LISTINGS)
            paths = {name: files(name) for name in TABLES if listing or name in words}
            for name, found in paths.items():
                connection.execute(f"CREATE VIEW {name} AS {_view(name, found)}")
            if tables_only:
                folders = {f"{path.parent}/" for found in paths.values() for path in found}
                folders |= set(map(glob.escape, folders))
                connection.execute(f"SET allowed_directories = [{', '.join(map(_literal, folders))}]")
                connection.execute("SET enable_external_access = false")
            yield connection
        except duckdb.Error as error:
            cause = " ".join(str(error).split("\nLINE")[0].split())
            if ".parquet" in cause and ".parquet" not in sql:
                raise DamagedError(f"{cause}. Run `pointworld-assets verify`, then `run`.") from None
            raise UsageError(f"The SQL failed: {cause} (tables: {', '.join(TABLES)})") from None


def _view(name: str, paths: list[Path]) -> str:
    """Shards written by other releases may have other columns. One that a file lacks is null."""
    declared = f"SELECT {', '.join(f'NULL::{c.type} AS {c.name}' for c in TABLES[name].columns)} WHERE false"
    if not paths:
        return declared
    listed = ", ".join(_literal(glob.escape(str(path))) for path in paths)
    stored = f"read_parquet([{listed}], hive_partitioning = false, union_by_name = true)"
    return f"{declared} UNION ALL BY NAME SELECT * FROM {stored}"


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
