"""Conditions over clips (`--where`) and over episodes (`--find`). They can read the tables and no other file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from pointworld_assets.tables.instructions import ANNOTATIONS_STEP, AnnotationsFacts, current_annotations
from pointworld_assets.tables.own import tables_named
from pointworld_assets.tables.reading import HomeTables, Tables
from pointworld_assets.tables.schemas import INVENTORY, TABLES, Table
from pointworld_assets.tables.sql import connect, declared_tables, literal, names_in, rows_of
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import UsageError

_CLIPS = TABLES["clips"]


def clips_where(
    tables: Tables, condition: str, *columns: str, as_split: str | None = None, among: list[Path] | None = None
) -> list[tuple[Any, ...]]:
    """Columns of the clips that meet a condition.

    With `as_split`, every clip is taken to be in that split. With `among`, only the clips in those files are tried.
    """
    with _widened(tables, _CLIPS, condition, as_split, among) as clips:
        order = "shard_id, episode_uuid, start_frame, end_frame"
        return clips.filter(_expression(condition)).order(order).select(*columns).fetchall()


def episodes_where(tables: Tables, condition: str) -> dict[str, list[str]]:
    """The episodes of `inventory` that meet a condition, by shard."""
    found: dict[str, list[str]] = {}
    with _widened(tables, INVENTORY, condition) as episodes:
        for shard_id, uuid in sorted(
            episodes.filter(_expression(condition)).select("shard_id", "episode_uuid").fetchall()
        ):
            found.setdefault(shard_id, []).append(uuid)
    return found


def is_local(condition: str) -> bool:
    """Whether a clip's own episode decides it, so that it can be tried a shard at a time."""
    with duckdb.connect() as connection:
        statement = f"SELECT 1 WHERE {_expression(condition)}"
        [(text,)] = connection.execute("SELECT json_serialize_sql(?, skip_null := true)", [statement]).fetchall()
    tree = json.loads(text)
    return not tree["error"] and all(map(_looks_up_own_rows, _subqueries(tree)))


def _subqueries(tree: object) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and tree.get("class") == "SUBQUERY":
        yield tree
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _subqueries(part)


def _looks_up_own_rows(subquery: dict[str, Any]) -> bool:
    """As in `clip_id IN (SELECT clip_id FROM views WHERE ...)`, which may also group by that key."""
    select = subquery["subquery"]["node"]
    if subquery.get("comparison_type") != "COMPARE_EQUAL" or select["type"] != "SELECT_NODE":
        return False
    named = [subquery["child"], *select["select_list"], *select.get("group_expressions", ())]
    keys = {expression.get("column_names", [""])[-1].lower() for expression in named}
    table, ordering = select["from_table"], {modifier["type"] for modifier in select.get("modifiers", ())}
    narrows = select.keys() & {"sample", "qualify"} or "sample" in table or select.get("cte_map", {}).get("map")
    plain = table["type"] == "BASE_TABLE" and not narrows and ordering <= {"ORDER_MODIFIER", "DISTINCT_MODIFIER"}
    picks_one = any(modifier.get("distinct_on_targets") for modifier in select.get("modifiers", ()))
    return plain and not picks_one and keys in ({"clip_id"}, {"episode_uuid"})


def count_gaps(tables: Tables, sql: str, among: list[Path] | None = None) -> dict[str, int]:
    """For each of the user's tables that the SQL reads, how many usable clips have no value in it."""
    gaps, words = {}, names_in(sql)
    for own in tables_named(tables.own, words):
        filled = "".join(f' AND "{column}" IS NOT NULL' for column in own.columns if column in words)
        with connect(tables, "", [own.name, "clips"]) as connection:
            clips = "clips" if among is None else f"({rows_of(_CLIPS, among)})"
            valued = f'SELECT {own.key} FROM "{own.name}" WHERE true{filled}'
            [(gaps[own.name],)] = connection.sql(
                f"SELECT count(*) FROM {clips} ANTI JOIN ({valued}) USING ({own.key}) WHERE usable"
            ).fetchall()
    return {name: count for name, count in gaps.items() if count}


def describe_gaps(gaps: Mapping[str, int]) -> list[str]:
    return [
        f"{count} usable clips have no value in {name} yet, which SQL takes as null." for name, count in gaps.items()
    ]


def _expression(condition: str) -> duckdb.Expression:
    return duckdb.SQLExpression(condition.strip().rstrip(";"))


def _joinable(tables: Tables, base: Table, condition: str) -> dict[Table, list[str]]:
    """The other tables whose columns the condition names, with those columns. The base table's own come first."""
    unclaimed, found = names_in(condition) - set(base.names), {}
    for table in (INVENTORY, *(own.table for own in tables.own.values())):
        if table.key in base.names and (named := [name for name in table.names if name in unclaimed]):
            found[table] = named
            unclaimed -= set(named)
    return found


@contextmanager
def _widened(
    tables: Tables, base: Table, condition: str, as_split: str | None = None, among: list[Path] | None = None
) -> Iterator[duckdb.DuckDBPyRelation]:
    """The base table, with the other tables' columns that the condition names."""
    joined = _joinable(tables, base, condition)
    needed = [table.name for table in (*joined, *([base] if among is None else []))]
    try:
        with connect(tables, condition, needed, confined=True, extra_files=among or ()) as connection:
            if as_split:
                stored = rows_of(base, tables.files(base.name))
                connection.execute(
                    f"CREATE OR REPLACE VIEW clips AS SELECT * REPLACE ({literal(as_split)} AS split) FROM ({stored})"
                )
            rows = base.name if among is None else f"({rows_of(base, among)})"
            columns = "".join(f', "{table.name}"."{name}"' for table, names in joined.items() for name in names)
            joins = "".join(f' LEFT JOIN "{t.name}" ON "{t.name}".{t.key} = _base.{t.key}' for t in joined)
            yield connection.sql(f"SELECT _base.*{columns} FROM {rows} AS _base{joins}").set_alias(base.name)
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
    for own in tables_named(tables.own, words):
        versions[own.name] = own.edition
        if with_rows and (receipts := tables.receipts_of(own)):
            used = " and ".join(sorted({receipt.inputs["code version"] for receipt in receipts}))
            rows = digest_value([receipt.version for receipt in receipts])
            versions[own.name] = f"{own.model_copy(update={'version': used}).edition}, rows {rows[:16]}"
    return versions
