"""SQL over the tables, with DuckDB."""

import glob
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from pointworld_assets.tables.reading import ALL_OF_THEM, EVERY_COLUMN, Tables
from pointworld_assets.tables.schemas import (
    ANNOTATIONS,
    INSTRUCTION_SEPARATOR,
    INVENTORY,
    STORED_INVENTORY,
    TABLES,
    Table,
)
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError

if TYPE_CHECKING:
    import pandas as pd

Connection = duckdb.DuckDBPyConnection

_LISTING = re.compile(r"\b(show|information_schema|duckdb_\w+)\b")
_TEXT_OR_COMMENT = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_ALL_COLUMNS = re.compile(
    r"(\bselect|\bdistinct|[,.])\s*\*|\bcolumns\s*\(|^\s*(from|summarize|table)\b(?!.*\bselect\b)", re.DOTALL
)


def query(tables: Tables, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Column names and rows."""
    with connect(tables, sql) as connection:
        result = _select(connection, sql)
        return [column[0] for column in result.description], result.fetchall()


def query_frame(tables: Tables, sql: str) -> "pd.DataFrame":
    with connect(tables, sql) as connection:
        return _select(connection, sql).df()


def is_select(sql: str) -> bool:
    """As opposed to a condition."""
    tokens = [token for token in duckdb.tokenize(sql) if token[1] != duckdb.token_type.comment]
    return bool(tokens and re.match(rb"(select|with|from|values)\b", sql.encode()[tokens[0][0] :], re.IGNORECASE))


def selected_ids(tables: Tables, sql: str) -> list[str]:
    """The ids that a whole SELECT gives. It may read the tables and nothing else."""
    with connect(tables, sql, confined=True) as connection:
        result = _select(connection, sql)
        names = [column[0].lower() for column in result.description]
        column = next(
            (name for name in ("clip_id", "episode_uuid") if name in names), names[0] if len(names) == 1 else None
        )
        if not column:
            raise UsageError("The SELECT must give one column of ids, or a column named clip_id or episode_uuid.")
        return list(dict.fromkeys(str(row[names.index(column)]) for row in result.fetchall()))


def names_in(sql: str) -> set[str]:
    """Its words outside texts and comments, in lower case, with `EVERY_COLUMN` if it selects them all."""
    bare = _TEXT_OR_COMMENT.sub(" ", sql.lower())
    return {*re.findall(r"\w+", bare), *([EVERY_COLUMN] if _ALL_COLUMNS.search(bare) else [])}


def declared_tables(tables: Tables) -> dict[str, Table]:
    return {**TABLES, INVENTORY.name: INVENTORY, **{name: own.table for name, own in tables.own.items()}}


def why_empty(tables: Tables, sql: str) -> str | None:
    """A sentence on the tables that the SQL names and that have no file."""
    empty = [name for name in declared_tables(tables) if name in names_in(sql) and not tables.files(name)]
    return f"There are no rows in {' or '.join(empty)}: {tables.emptiness}." if empty else None


@contextmanager
def connect(
    tables: Tables, sql: str, also: Collection[str] = (), confined: bool = False, extra_files: Collection[Path] = ()
) -> Iterator[Connection]:
    """With a view for each table that the SQL names, and those in `also`. If `confined`, no other file can be read."""
    declared, failures = declared_tables(tables), list[PointWorldError]()
    words = {*re.findall(r"\w+", sql.lower()), *also}
    named = [name for name in declared if name in words or _LISTING.search(sql.lower())]
    if INVENTORY.name in named:
        tables.prepare(names_in(sql) if INVENTORY.name in {*names_in(sql), *also} else ())
    paths = {name: tables.files(name) for name in (*named, *([ANNOTATIONS.name] if INVENTORY.name in named else []))}
    # Installing an extension would contact another host.
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""}) as connection:
        try:
            connection.execute("SET enable_progress_bar = false")
            for name in named:
                is_inventory = name == INVENTORY.name
                view = (
                    _inventory(connection, tables, paths, failures)
                    if is_inventory
                    else rows_of(declared[name], paths[name])
                )
                connection.execute(f'CREATE VIEW "{name}" AS {view}')
            if confined:
                folders = {f"{path.parent}/" for found in (*paths.values(), extra_files) for path in found}
                folders |= set(map(glob.escape, folders))
                connection.execute(f"SET allowed_directories = [{', '.join(map(literal, folders))}]")
                connection.execute("SET enable_external_access = false")
            yield connection
        except duckdb.Error as error:
            raise (failures[0] if failures else _explained(error, sql, declared)) from None


def rows_of(table: Table, paths: list[Path]) -> str:
    """Shards written by other releases may have other columns. One that a file lacks is null."""
    columns = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in table.columns)
    declared = f"SELECT {columns} WHERE false"
    if not paths:
        return declared
    listed = ", ".join(literal(glob.escape(str(path))) for path in paths)
    stored = f"read_parquet([{listed}], hive_partitioning = false, union_by_name = true)"
    return f"{declared} UNION ALL BY NAME SELECT * FROM {stored}"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _select(connection: Connection, sql: str) -> Connection:
    statements = connection.extract_statements(sql)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise UsageError("Give one SQL statement that only reads, such as: SELECT * FROM clips LIMIT 5")
    return connection.execute(statements[0])


def _inventory(
    connection: Connection, tables: Tables, paths: dict[str, list[Path]], failures: list[PointWorldError]
) -> str:
    """What changes with runs and settings comes from functions, which DuckDB calls only if a query needs them."""

    def define(name: str, function: Callable[[str], object], result: str) -> None:
        def call(argument: str) -> object:
            try:
                return function(argument)
            except PointWorldError as error:  # DuckDB would bury it in a traceback.
                failures.append(error)
                raise

        types: Any = (["VARCHAR"], result)
        connection.create_function(name, call, *types, null_handling="special")  # type: ignore[call-overload]

    define("state_of", tables.state_of, "VARCHAR")
    define("test_clips_of", tables.test_clips_of, "INTEGER")
    return f"""
        SELECT stored.*, array_to_string(texts, {literal(INSTRUCTION_SEPARATOR)}) AS instructions,
            nullif(test_clips_of(episode_uuid), {ALL_OF_THEM}) AS test_clips,
            test_clips_of(episode_uuid) <> 0 AS has_test_clips, state_of(shard_id) AS state
        FROM ({rows_of(STORED_INVENTORY, paths[INVENTORY.name])}) AS stored
        LEFT JOIN ({rows_of(ANNOTATIONS, paths[ANNOTATIONS.name])}) ON lower(episode_uuid) = uuid
    """


def _explained(error: duckdb.Error, sql: str, declared: Collection[str]) -> PointWorldError:
    cause = " ".join(str(error).split("\nLINE")[0].split())
    if ".parquet" in cause and ".parquet" not in sql:
        return DamagedError(f"{cause}. Run `pointworld-assets verify`, then `run`.")
    return UsageError(f"The SQL failed: {cause} (tables: {', '.join(declared)})")
