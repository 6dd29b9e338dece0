"""What a condition's own text tells: whether it compares clips, and which episodes may meet it before a download."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import duckdb

from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.tables.conditions import clips_where, expression_of
from pointworld_assets.tables.schemas import INVENTORY, TABLES, Row
from pointworld_assets.tables.sql import as_candidates, query
from pointworld_assets.tables.sql_text import FRAME, Node, is_select, names_in, nodes_of, parsed
from pointworld_assets.tables.table_sets import Tables
from pointworld_assets.tables.user_table import tables_named

_UNSTEADY = {
    "random",
    "uuid",
    "uuidv4",
    "uuidv7",
    "gen_random_uuid",
    "now",
    "today",
    "current_date",
    "current_timestamp",
}
_FROM_THE_ID = {"episode_uuid", "shard_id", "lab"}


def is_steady(sql: str) -> bool:
    """False if it reads chance or the clock."""
    return _UNSTEADY.isdisjoint(names_in(sql))


def is_local(condition: str) -> bool:
    """Whether a clip's own episode decides it, so that it can be tried a shard at a time."""
    if is_select(condition):
        return False
    tree = _parsed(condition)
    subqueries = (node for node in nodes_of(tree) if node.get("class") == "SUBQUERY")
    return not tree["error"] and all(map(_looks_up_own_rows, subqueries))


def may_meet(
    tables: Tables,
    condition: str,
    shard_ids: Mapping[str, str],
    splits: Callable[[], Mapping[str, Collection[str]]] | None = None,
) -> set[str]:
    """Those of some episodes that may have a clip which meets it, by `inventory` and the tables that were added.

    `shard_ids` has the episodes. `splits` gives, for each split, those that may have a clip in it.
    """
    if not is_local(condition) or not is_steady(condition):
        return set(shard_ids)
    hopeful = _at_best(condition, _Known(tables, with_split=bool(splits)))
    if not hopeful:
        return set(shard_ids)
    possible = splits() if splits and "split" in names_in(hopeful) else {"train": shard_ids}
    # One made-up clip of each episode stands for all those that no table of the user's lists.
    clip_ids = {f"{uuid}-0:0" for uuid in shard_ids}
    for own in tables_named(tables.queryable, names_in(hopeful)):
        if own.key == "clip_id" and own.kind != "measurement":
            clip_ids.update(clip_id for (clip_id,) in query(tables, f'SELECT clip_id FROM "{own.name}"')[1])

    def rows() -> Iterator[Row]:
        for clip_id in clip_ids:
            if (uuid := episode_of(clip_id)) in shard_ids:
                row = {"clip_id": clip_id, "episode_uuid": uuid, "shard_id": shard_ids[uuid], "lab": lab_of(uuid)}
                yield from (row | {"split": split} for split, uuids in possible.items() if uuid in uuids)

    with as_candidates([("foreseen", rows())]) as among:
        return {uuid for (uuid,) in clips_where(tables, hopeful, "episode_uuid", among=among)}


class _Known:
    """The tables and columns that have their values before any download."""

    def __init__(self, tables: Tables, with_split: bool) -> None:
        added = [own for own in tables.queryable.values() if own.kind != "measurement"]
        measured = [own for own in tables.queryable.values() if own.kind == "measurement"]
        self.tables = {INVENTORY.name, *(own.name for own in added)}
        # A clip's `success` is its flows file's, which need not agree with that of `inventory`.
        later = {"state", *TABLES["clips"].names, *(name for own in measured for name in own.columns)}
        self.columns = {*INVENTORY.names, *(name for own in added for name in own.columns)} - later
        self.columns |= _FROM_THE_ID | ({"split"} if with_split else set())

    def decides(self, node: Any) -> bool:
        if isinstance(node, list):
            return all(map(self.decides, node))
        if not isinstance(node, dict):
            return True
        if node.get("class") == "COLUMN_REF":
            return node["column_names"][-1].lower() in self.columns
        if node.get("class") == "SUBQUERY":  # It is local, so all but its filter is the key that it is joined by.
            select = node["subquery"]["node"]
            filters = [select.get(name) for name in ("where_clause", "having")]
            return select["from_table"]["table_name"].lower() in self.tables and self.decides(filters)
        return node.get("class") not in ("STAR", "POSITIONAL_REFERENCE") and self.decides(list(node.values()))


def _at_best(condition: str, known: _Known) -> str | None:
    """The condition with each part that is not known taken in its favour. None if no part is known."""
    constants = {value: _where(_parsed(str(value))) for value in (True, False)}
    kept = []

    def relaxed(node: Node, hoped: bool) -> Node:
        if node["type"] in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            return node | {"children": [relaxed(child, hoped) for child in node["children"]]}
        if node["type"] == "OPERATOR_NOT":
            return node | {"children": [relaxed(child, not hoped) for child in node["children"]]}
        if not known.decides(node):
            return constants[hoped]
        kept.append(node)
        return node

    tree = _parsed(condition)
    tree["statements"][0]["node"]["where_clause"] = relaxed(_where(tree), True)
    if not kept:
        return None
    with duckdb.connect() as connection:
        [(text,)] = connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()
    return str(text).removeprefix(FRAME)


def _parsed(condition: str) -> Node:
    return parsed(f"{FRAME}{expression_of(condition)}")


def _where(tree: Node) -> Node:
    return dict(tree["statements"][0]["node"]["where_clause"])


def _looks_up_own_rows(subquery: Node) -> bool:
    """As in `clip_id IN (SELECT clip_id FROM views WHERE ...)`, which may also group by that key."""
    select = subquery["subquery"]["node"]
    if subquery.get("comparison_type") != "COMPARE_EQUAL" or select["type"] != "SELECT_NODE":
        return False
    named = [subquery["child"], *select["select_list"], *select.get("group_expressions", ())]
    keys = {expression.get("column_names", [""])[-1].lower() for expression in named}
    table, ordering = select["from_table"], {modifier["type"] for modifier in select.get("modifiers", ())}
    narrows = select.get("sample") or select.get("qualify") or table.get("sample") or select["cte_map"]["map"]
    plain = table["type"] == "BASE_TABLE" and not narrows and ordering <= {"ORDER_MODIFIER", "DISTINCT_MODIFIER"}
    picks_one = any(modifier.get("distinct_on_targets") for modifier in select.get("modifiers", ()))
    return plain and not picks_one and keys in ({"clip_id"}, {"episode_uuid"})
