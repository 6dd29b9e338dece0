"""SQL over the tables, with DuckDB: the connection, whole queries, and which tables a query reads."""

import glob
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from pointworld_assets.droid.ids import SHARD
from pointworld_assets.tables.schemas import (
    ANNOTATIONS,
    IDLE_FRAMES,
    INSTRUCTION_SEPARATOR,
    INVENTORY,
    STORED_INVENTORY,
    TABLES,
    Row,
    Table,
)
from pointworld_assets.tables.sql_text import (
    literal,
    names_in,
    names_in_texts,
    reads_as_number,
    selects_every_column,
    without_semicolon,
)
from pointworld_assets.tables.table_sets import (
    ALL_OF_THEM,
    ANNOTATIONS_STEP,
    EVERY_COLUMN,
    AnnotationsFacts,
    HomeTables,
    Tables,
    current_annotations,
)
from pointworld_assets.tables.user_table import REVIEWS, tables_named
from pointworld_assets.workspace.errors import DamagedError, PointWorldError, UsageError
from pointworld_assets.workspace.files import digest_value

if TYPE_CHECKING:
    import pandas as pd

Connection = duckdb.DuckDBPyConnection

_CLIPS = TABLES["clips"]
Candidates = Mapping[str, Path]
"""By shard, a file with rows of `clips`. A condition that is tried on them sees no other clip in any table."""


def query(tables: Tables, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Column names and rows."""
    with connect(tables, sql) as connection:
        result = _select(connection, sql)
        names, kinds = zip(*((column[0], str(column[1])) for column in result.description), strict=True)
        rows = result.fetchall()
        if "TIMESTAMP_NS" in kinds:  # Python's times end at microseconds, so these are given as text.
            whole = (f"#{n}::VARCHAR" if kind == "TIMESTAMP_NS" else f"#{n}" for n, kind in enumerate(kinds, 1))
            rows = connection.execute(f"SELECT {', '.join(whole)} FROM ({without_semicolon(sql)}\n)").fetchall()
        return list(names), rows


def query_frame(tables: Tables, sql: str) -> "pd.DataFrame":
    with connect(tables, sql) as connection:
        return _select(connection, sql).df()


def selected_ids(tables: Tables, sql: str, among: Candidates | None = None) -> list[str]:
    """The ids that a whole SELECT gives. It may read the tables and nothing else."""
    with connect(tables, sql, confined=True, among=among) as connection:
        result = _select(connection, sql)
        names = [column[0].lower() for column in result.description]
        column = next(
            (name for name in ("clip_id", "episode_uuid") if name in names), names[0] if len(names) == 1 else None
        )
        if not column:
            raise UsageError("The SELECT must give one column of ids, or a column named clip_id or episode_uuid.")
        return list(dict.fromkeys(tables.spelled(str(row[names.index(column)])) for row in result.fetchall()))


def declared_tables(tables: Tables) -> dict[str, Table]:
    return {**TABLES, INVENTORY.name: INVENTORY, **{name: own.table for name, own in tables.queryable.items()}}


def tables_read(tables: Tables, sql: str) -> list[str]:
    """The tables that the SQL names, or that have a column of the user's which it names."""
    words = names_in(sql)
    return [*(name for name in TABLES if name in words), *(own.name for own in tables_named(tables.queryable, words))]


def why_empty(tables: Tables, sql: str) -> str | None:
    """A sentence on the tables that the SQL names and that have no file."""
    empty = [name for name in declared_tables(tables) if name in names_in(sql) - {REVIEWS} and not tables.files(name)]
    return f"There are no rows in {' or '.join(empty)}: {tables.emptiness}." if empty else None


@contextmanager
def connect(
    tables: Tables, sql: str, also: Collection[str] = (), confined: bool = False, among: Candidates | None = None
) -> Iterator[Connection]:
    """With a view for each table that the SQL names, and those in `also`. If `confined`, no other file can be read."""
    declared, failures = declared_tables(tables), list[PointWorldError]()
    words = names_in(sql)
    # An earlier release stored such names, and SQL would read `3d_error` as the number 3.
    for name in (name for own in tables.own.values() for name in own.columns if name[0].isdigit()):
        if reads_as_number(sql, name):
            raise UsageError(f'The column {name} begins with a digit, so it needs quotation marks: "{name}".')
    lists_tables = any(word in ("show", "information_schema") or word.startswith("duckdb_") for word in words)
    mentioned = {*words, *names_in_texts(sql), *also}
    named = [name for name in declared if name in mentioned or lists_tables]
    if INVENTORY.name in {*words, *also}:
        tables.prepare(words | {EVERY_COLUMN} if selects_every_column(sql) else words)
    elif INVENTORY.name in named:
        tables.prepare(())
    paths = {name: tables.files(name) for name in (*named, *([ANNOTATIONS.name] if INVENTORY.name in named else []))}
    if among is not None:
        paths = {name: [p for p in files if p.stem in among or not _is_by_shard(p)] for name, files in paths.items()}
        paths[_CLIPS.name] = list(among.values())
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
                if among is not None and name != _CLIPS.name and any(map(_is_by_shard, paths[name])):
                    view = _only_about(paths[_CLIPS.name], view, declared[name].key)
                elif tables.borrows(name) and not confined:  # A condition may compare with all of an added table.
                    view = _only_about(tables.files(_CLIPS.name), view, declared[name].key)
                connection.execute(f'CREATE VIEW "{name}" AS {view}')
            if confined:
                folders = {f"{path.parent}/" for found in paths.values() for path in found}
                folders |= set(map(glob.escape, folders))
                connection.execute(f"SET allowed_directories = [{', '.join(map(literal, folders))}]")
                connection.execute("SET enable_external_access = false")
            yield connection
        except duckdb.Error as error:
            raise (failures[0] if failures else explained(error, sql, declared)) from None


def _only_about(clips: list[Path], view: str, key: str) -> str:
    return f"FROM ({view}) WHERE {key} IN (SELECT {key} FROM ({rows_of(_CLIPS, clips)}))"


def _is_by_shard(path: Path) -> bool:
    return bool(re.fullmatch(SHARD, path.stem))


@contextmanager
def as_candidates(rows: Iterable[tuple[str, Iterable[Row]]]) -> Iterator[dict[str, Path]]:
    """From each shard's rows of `clips`."""
    from pointworld_assets.tables.parquet import encode_table

    with tempfile.TemporaryDirectory() as scratch:
        files = {}
        for shard_id, clips in rows:
            files[shard_id] = Path(scratch, f"{shard_id}.parquet")
            files[shard_id].write_bytes(encode_table(_CLIPS, clips))
        yield files


def rows_of(table: Table, paths: list[Path]) -> str:
    """Shards written by other releases may have other columns. One that a file lacks is null."""
    columns = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in table.columns)
    declared = f"SELECT {columns} WHERE false"
    if not paths:
        return declared
    listed = ", ".join(literal(glob.escape(str(path))) for path in paths)
    stored = f"read_parquet([{listed}], hive_partitioning = false, union_by_name = true)"
    durations = [column for column in table.columns if column.type.startswith("INTERVAL")]
    if durations:
        converted = (_as_interval(f'"{one.name}"', one.type) + f' AS "{one.name}"' for one in durations)
        stored = f"(SELECT * REPLACE ({', '.join(converted)}) FROM {stored})"
    return f"{declared} UNION ALL BY NAME SELECT * FROM {stored}"


def _as_interval(value: str, kind: str) -> str:
    """Parquet holds a duration as a number of microseconds."""
    if kind.endswith("[]"):
        return f"list_transform({value}, lambda item: {_as_interval('item', kind.removesuffix('[]'))})"
    return f"to_microseconds({value})"


def _select(connection: Connection, sql: str) -> Connection:
    statements = connection.extract_statements(sql)
    if len(statements) == 1 and statements[0].type == duckdb.StatementType.MULTI:
        # DuckDB makes several statements of a PIVOT. As a subquery, it can only read.
        return connection.execute(f"FROM ({without_semicolon(sql)}\n)")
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


def explained(error: duckdb.Error, sql: str, declared: Collection[str]) -> PointWorldError:
    cause = " ".join(str(error).split("\nLINE")[0].split())
    if ".parquet" in cause and ".parquet" not in sql:
        return DamagedError(f"{cause}. Run `pointworld-assets verify`, then `run`.")
    return UsageError(f"The SQL failed: {cause} (tables: {', '.join(declared)})")


def count_gaps(
    tables: Tables, sql: str, among: Candidates | None = None, episodes: Collection[str] | None = None
) -> dict[str, int]:
    """How many usable clips have no value in each of the user's tables that the SQL reads, or in `idle_frames`.

    With `episodes`, only the clips of those count.
    """
    gaps, words = {}, names_in(sql)
    lacking = {}
    for own in tables_named(tables.queryable, words):
        filled = "".join(f' AND "{column}" IS NOT NULL' for column in own.columns if column in words)
        valued = f'SELECT {own.key} FROM "{own.name}" WHERE true{filled}'
        lacking[own.name] = f"FROM clips ANTI JOIN ({valued}) USING ({own.key}) WHERE usable"
    if IDLE_FRAMES.name in words:  # An earlier release's folders and snapshots lack it, as unverified clips do.
        lacking[IDLE_FRAMES.name] = f"FROM clips WHERE usable AND {IDLE_FRAMES.name} IS NULL"
    for name, clips in lacking.items():
        with connect(tables, "", [name, "clips"], among=among) as connection:
            counts = connection.sql(f"SELECT episode_uuid, count(*) {clips} GROUP BY ALL").fetchall()
            gaps[name] = sum(count for uuid, count in counts if episodes is None or uuid in episodes)
    return {name: count for name, count in gaps.items() if count}


def describe_gaps(gaps: Mapping[str, int]) -> list[str]:
    return [
        f"{count} usable clips have no value in {name} yet, which SQL takes as null." for name, count in gaps.items()
    ]


def versions_read(tables: HomeTables, sql: str, with_rows: bool = True) -> dict[str, str]:
    """For `lineage`: the tables that it reads and that can change while the shards do not."""
    words, versions = names_in(sql), {}
    if "instructions" in words and (annotations := current_annotations(tables.home, tables.home)):
        versions[ANNOTATIONS_STEP] = f"revision {annotations.facts_as(AnnotationsFacts).revision}"
    for own in tables_named(tables.queryable, words):
        versions[own.name] = own.edition
        if with_rows and (receipts := tables.receipts_of(own).values()):
            used = " and ".join(sorted({receipt.inputs["code version"] for receipt in receipts}))
            rows = digest_value([receipt.version for receipt in receipts])
            versions[own.name] = f"{own.model_copy(update={'version': used}).edition}, rows {rows[:16]}"
    return versions
