"""SQL over the tables, with DuckDB: whole queries, and conditions over clips (`--where`) and episodes (`--find`)."""

import glob
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb

from pointworld_assets.droid.ids import SHARD, episode_in
from pointworld_assets.tables.schemas import (
    ANNOTATIONS,
    INSTRUCTION_SEPARATOR,
    INVENTORY,
    STORED_INVENTORY,
    TABLES,
    Row,
    Table,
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

_LISTING = re.compile(r"\b(show|information_schema|duckdb_\w+)\b")
_TEXT_OR_COMMENT = re.compile(r"'[^']*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_ALL_COLUMNS = re.compile(
    r"(\bselect|\bdistinct|[,.])\s*\*|\bcolumns\s*\(|^\s*(from|summarize|table)\b(?!.*\bselect\b)", re.DOTALL
)
_CLIPS = TABLES["clips"]
Candidates = Mapping[str, Path]
"""By shard, a file with rows of `clips`. A condition that is tried on them sees no other clip in any table."""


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
    return bool(
        tokens and re.match(rb"(select|with|from|values|pivot|unpivot)\b", sql.encode()[tokens[0][0] :], re.IGNORECASE)
    )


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


def all_of(conditions: Sequence[str], of_clips: bool) -> str:
    """One condition that holds where all of these do: over `clips`, or else over `inventory`."""
    if len(conditions) == 1:
        return conditions[0]

    def as_condition(sql: str) -> str:
        if not is_select(sql):
            try:
                expression_of(sql)  # A stray bracket must not reach into its neighbour.
            except duckdb.Error as error:
                raise _explained(error, sql, TABLES) from None
            return f"({_without_semicolon(sql)}\n)"
        listed = "coalesce(to_json(listed)->>'clip_id', to_json(listed)->>'episode_uuid', #1::VARCHAR)"
        source = f"FROM ({_without_semicolon(sql)}\n) AS listed"
        if of_clips:
            return f"list_has_any([clip_id, episode_uuid], (SELECT list({listed}) {source}))"
        return f"episode_uuid IN (SELECT regexp_replace({listed}, '-[0-9]+:[0-9]+$', '') {source})"

    return " AND ".join(map(as_condition, conditions))


def names_in(sql: str) -> set[str]:
    """The SQL's words outside texts and comments, in lower case, with `EVERY_COLUMN` if it selects them all."""
    bare = _TEXT_OR_COMMENT.sub(" ", sql.lower())
    return {*re.findall(r"\w+", bare), *([EVERY_COLUMN] if _ALL_COLUMNS.search(bare) else [])}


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
    words = {*re.findall(r"\w+", sql.lower()), *also}
    # An earlier release stored such names, and SQL would read `3d_error` as the number 3.
    for name in (name for own in tables.own.values() for name in own.columns if re.match(r"\d+[^\W\d]", name)):
        if re.search(rf'(?<![\w"]){re.escape(name)}\b', _TEXT_OR_COMMENT.sub(" ", sql.lower())):
            raise UsageError(f'The column {name} begins with a digit, so it needs quotation marks: "{name}".')
    named = [name for name in declared if name in words or _LISTING.search(sql.lower())]
    if INVENTORY.name in named:
        tables.prepare(names_in(sql) if INVENTORY.name in {*names_in(sql), *also} else ())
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
                    key = declared[name].key
                    view = f"FROM ({view}) WHERE {key} IN (SELECT {key} FROM ({rows_of(_CLIPS, paths[_CLIPS.name])}))"
                connection.execute(f'CREATE VIEW "{name}" AS {view}')
            if confined:
                folders = {f"{path.parent}/" for found in paths.values() for path in found}
                folders |= set(map(glob.escape, folders))
                connection.execute(f"SET allowed_directories = [{', '.join(map(literal, folders))}]")
                connection.execute("SET enable_external_access = false")
            yield connection
        except duckdb.Error as error:
            raise (failures[0] if failures else _explained(error, sql, declared)) from None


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
    return f"{declared} UNION ALL BY NAME SELECT * FROM {stored}"


def is_keyword(name: str) -> bool:
    try:
        duckdb.SQLExpression(name)
    except duckdb.ParserException:
        return bool(name)
    return False


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _select(connection: Connection, sql: str) -> Connection:
    statements = connection.extract_statements(sql)
    if len(statements) == 1 and statements[0].type == duckdb.StatementType.MULTI:
        # DuckDB makes several statements of a PIVOT. As a subquery, it can only read.
        return connection.execute(f"FROM ({_without_semicolon(sql)}\n)")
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


def clips_where(
    tables: Tables, condition: str, *columns: str, as_split: str | None = None, among: Candidates | None = None
) -> list[tuple[Any, ...]]:
    """Columns of the clips that meet a condition.

    With `as_split`, every clip is taken to be in that split.
    """
    named, order = " ".join(columns), ("shard_id", "episode_uuid", "start_frame", "end_frame")
    selected = set(selected_ids(tables, condition, among)) if is_select(condition) else None
    with _widened(tables, _CLIPS, f"{named} {condition if selected is None else ''}", as_split, among) as clips:
        meeting = clips.filter(expression_of(condition)) if selected is None else clips
        chosen = [*map(_column, (*columns, "clip_id", "episode_uuid"))]
        places = [duckdb.ColumnExpression(name).alias(f"by {name}") for name in order]
        rows = meeting.select(*places, *chosen).order(", ".join(f'"by {name}"' for name in order)).fetchall()
    return [row[len(order) : -2] for row in rows if selected is None or not selected.isdisjoint(row[-2:])]


def episodes_where(tables: Tables, condition: str) -> dict[str, list[str]]:
    """The episodes of `inventory` that meet a condition, by shard."""
    found: dict[str, list[str]] = {}
    selected = set(map(episode_in, selected_ids(tables, condition))) if is_select(condition) else None
    with _widened(tables, INVENTORY, condition if selected is None else "") as episodes:
        meeting = episodes.filter(expression_of(condition)) if selected is None else episodes
        for shard_id, uuid in sorted(meeting.select("shard_id", "episode_uuid").fetchall()):
            if selected is None or uuid in selected:
                found.setdefault(shard_id, []).append(uuid)
    return found


def values_by_episode(tables: Tables, column: str) -> dict[str, object] | None:
    """None for a column that has a value for each clip."""
    owner = tables.own.get(column.rpartition(".")[0])
    if column in INVENTORY.names or (_joinable(tables, INVENTORY, column) and not (owner and owner.key == "clip_id")):
        with _widened(tables, INVENTORY, column) as episodes:
            return dict(episodes.select(*map(_column, ("episode_uuid", column))).fetchall())
    if column in _CLIPS.names or _joinable(tables, _CLIPS, column):
        return None
    raise UsageError(f"There is no column {column} in inventory, clips or your own tables. Try lab, date or success.")


def truth_by_clip(tables: Tables, condition: str, among: Candidates) -> dict[str, bool | None]:
    """None where the condition is null."""
    with _widened(tables, _CLIPS, condition, among=among) as clips:
        return dict(clips.select(_column("clip_id"), expression_of(condition).alias("truth")).fetchall())


def is_boolean(tables: Tables, condition: str) -> bool:
    """SQL would also take a number for a condition."""
    with _widened(tables, _CLIPS, condition, among={}) as clips:
        return list(map(str, clips.select(expression_of(condition)).types)) == ["BOOLEAN"]


def count_gaps(
    tables: Tables, sql: str, among: Candidates | None = None, episodes: Collection[str] | None = None
) -> dict[str, int]:
    """For each of the user's tables that the SQL reads, how many usable clips have no value in it.

    With `episodes`, only the clips of those count.
    """
    gaps, words = {}, names_in(sql)
    for own in tables_named(tables.queryable, words):
        filled = "".join(f' AND "{column}" IS NOT NULL' for column in own.columns if column in words)
        with connect(tables, "", [own.name, "clips"], among=among) as connection:
            valued = f'SELECT {own.key} FROM "{own.name}" WHERE true{filled}'
            lacking = f"FROM clips ANTI JOIN ({valued}) USING ({own.key}) WHERE usable"
            counts = connection.sql(f"SELECT episode_uuid, count(*) {lacking} GROUP BY ALL").fetchall()
            gaps[own.name] = sum(count for uuid, count in counts if episodes is None or uuid in episodes)
    return {name: count for name, count in gaps.items() if count}


def describe_gaps(gaps: Mapping[str, int]) -> list[str]:
    return [
        f"{count} usable clips have no value in {name} yet, which SQL takes as null." for name, count in gaps.items()
    ]


def _column(name: str) -> duckdb.Expression:
    """It may begin with its table's name."""
    return duckdb.ColumnExpression(*name.split("."))


def expression_of(condition: str) -> duckdb.Expression:
    return duckdb.SQLExpression(_without_semicolon(condition))


def _without_semicolon(sql: str) -> str:
    last = [place for place, kind in duckdb.tokenize(sql) if kind != duckdb.token_type.comment][-1:]
    return sql.encode()[: last[0]].decode() if last and sql.encode()[last[0] :].startswith(b";") else sql.strip()


def _joinable(tables: Tables, base: Table, condition: str) -> dict[Table, list[str]]:
    """The other tables whose columns the condition names, with those columns. The base table's own come first."""
    unclaimed, found = names_in(condition) - set(base.names), {}
    users = [own.table for name, own in tables.queryable.items() if name != REVIEWS]
    # The user's tables may share a column's name. DuckDB then asks which one is meant.
    for rank in ([INVENTORY], users, [tables.queryable[REVIEWS].table]):
        for table in (table for table in rank if table.key in base.names):
            # A table of an earlier release may have a column that is built in now.
            qualified = {name for name in table.names if f"{table.name}.{name}" in condition.lower()}
            if named := [name for name in table.names if name in unclaimed | qualified and name != table.key]:
                found[table] = named
        unclaimed -= {name for named in found.values() for name in named}
    return found


@contextmanager
def _widened(
    tables: Tables, base: Table, condition: str, as_split: str | None = None, among: Candidates | None = None
) -> Iterator[duckdb.DuckDBPyRelation]:
    """The base table, with the other tables' columns that the condition names."""
    joined = _joinable(tables, base, condition)
    needed = [table.name for table in (*joined, base)]
    try:
        with connect(tables, condition, needed, confined=True, among=among) as connection:
            if as_split:
                stored = rows_of(base, tables.files(base.name))
                connection.execute(
                    f"CREATE OR REPLACE VIEW clips AS SELECT * REPLACE ({literal(as_split)} AS split) FROM ({stored})"
                )
            widened = connection.sql(f"FROM {base.name}").set_alias(base.name)
            for table, names in joined.items():
                columns = connection.view(f'"{table.name}"').select(", ".join(f'"{n}"' for n in (table.key, *names)))
                widened = widened.join(columns.set_alias(table.name), table.key, how="left")
            yield widened
    except UsageError as error:
        raise UsageError(f"{error}{_hint(declared_tables(tables), base, str(error))}") from None


def _hint(declared: Mapping[str, Table], base: Table, message: str) -> str:
    meant = {
        table.name: name
        for table in declared.values()
        for name in table.names
        if table.key == "clip_id" and f'column "{name}" ' in message.lower()
    }
    if base is INVENTORY and meant:
        return f" {min(meant.values())} is known only once an episode is fetched: use it in `subset --where`."
    if name := meant.get("views"):
        return f" {name} has a value per camera. Write: clip_id IN (SELECT clip_id FROM views WHERE {name} ...)"
    return ""


def versions_read(tables: HomeTables, sql: str, with_rows: bool = True) -> dict[str, str]:
    """For `lineage`: the tables that it reads and that can change while the shards do not."""
    words, versions = names_in(sql), {}
    if "instructions" in words and (annotations := current_annotations(tables.home, tables.home)):
        versions[ANNOTATIONS_STEP] = f"revision {annotations.facts_as(AnnotationsFacts).revision}"
    for own in tables_named(tables.queryable, words):
        versions[own.name] = own.edition
        if with_rows and (receipts := tables.receipts_of(own)):
            used = " and ".join(sorted({receipt.inputs["code version"] for receipt in receipts}))
            rows = digest_value([receipt.version for receipt in receipts])
            versions[own.name] = f"{own.model_copy(update={'version': used}).edition}, rows {rows[:16]}"
    return versions
