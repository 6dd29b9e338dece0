"""Conditions over clips (`--where`) and episodes (`--find`), which may name the columns of other tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb

from pointworld_assets.droid.ids import episode_in
from pointworld_assets.tables.schemas import (
    INVENTORY,
    TABLES,
    Table,
)
from pointworld_assets.tables.sql import Candidates, connect, declared_tables, explained, rows_of, selected_ids
from pointworld_assets.tables.sql_text import is_select, literal, names_in, without_semicolon
from pointworld_assets.tables.table_sets import (
    Tables,
)
from pointworld_assets.tables.user_table import REVIEWS
from pointworld_assets.workspace.errors import UsageError

_CLIPS = TABLES["clips"]


def all_of(conditions: Sequence[str], of_clips: bool) -> str:
    """One condition that holds where all of these do: over `clips`, or else over `inventory`."""
    if len(conditions) == 1:
        return conditions[0]

    def as_condition(sql: str) -> str:
        if not is_select(sql):
            try:
                expression_of(sql)  # A stray bracket must not reach into its neighbour.
            except duckdb.Error as error:
                raise explained(error, sql, TABLES) from None
            return f"({without_semicolon(sql)}\n)"
        listed = "coalesce(to_json(listed)->>'clip_id', to_json(listed)->>'episode_uuid', #1::VARCHAR)"
        source = f"FROM ({without_semicolon(sql)}\n) AS listed"
        if of_clips:
            return f"list_has_any([clip_id, episode_uuid], (SELECT list({listed}) {source}))"
        return f"episode_uuid IN (SELECT regexp_replace({listed}, '-[0-9]+:[0-9]+$', '') {source})"

    return " AND ".join(map(as_condition, conditions))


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


def expression_of(condition: str) -> duckdb.Expression:
    text = without_semicolon(condition)
    # In brackets, a word after the condition is a mistake. Otherwise it would be taken for a name to give it.
    duckdb.SQLExpression(f"({text}\n)")
    return duckdb.SQLExpression(text)


def _column(name: str) -> duckdb.Expression:
    """It may begin with its table's name."""
    return duckdb.ColumnExpression(*name.split("."))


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
