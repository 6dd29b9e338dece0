"""Finds the SQL type of a column that a file gives. What could be read in two ways is refused."""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from pointworld_assets.tables.parquet import MOST_LIST_DEPTH
from pointworld_assets.user_tables.saved_files import as_text
from pointworld_assets.user_tables.written_times import readings
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of

_NOTHING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-"}
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,19})")
_NUMBER = re.compile(r"[+-]?(((0|[1-9][0-9]{0,17})([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,' \u00a0\u202f][0-9]{3})+([.,][0-9]+)?")
_WITH_UNIT = re.compile(r"\W{0,2}[0-9][\d.,e+-]* ?\D{0,4}")
_AS_ASCII = {0x2212: ord("-")} | {0xFEE0 + code: code for code in b"+,-.0123456789"}
"""The minus sign, and numbers typed in full width."""
_NANOSECOND_YEARS = range(1678, 2262)
_PLAIN_TYPES = {bool: "BOOLEAN", date: "DATE", time: "TIME"}


class Typed(NamedTuple):
    type: str
    values: list[Any]


def why_not_numbers(values: list[Any]) -> str | None:
    if any(type(value) in (int, float, bool) for value in values):
        return "it mixes numbers with other values"
    cells = _cells(values)
    return "the file has its numbers as text" if any(cells) and _are_numbers(cells) else None


def decimal_marks(columns: Iterable[list[Any]]) -> set[str]:
    """The marks that a file uses where they cannot be a thousands separator."""
    numeric = (cells for cells in map(_cells, columns) if _are_numbers(cells))
    sure = (cell for cells in numeric for cell in cells if cell and not _GROUPED.fullmatch(cell))
    return {mark for cell in sure for mark in ".," if mark in cell}


def from_text(name: str, values: list[Any], marks: set[str], warn: Callable[[str], None]) -> Typed:
    """For a file whose numbers may be written as text. `marks` are its `decimal_marks`."""
    cells = _cells(values)
    filled = list(filter(None, cells))
    if filled and set(filled) <= {"true", "false"}:
        return Typed("BOOLEAN", [cell == "true" if cell else None for cell in cells])
    if filled and all(map(_WHOLE.fullmatch, filled)) and (whole := _whole([int(c) if c else None for c in cells])):
        return whole
    if _are_numbers(cells):
        _require_unambiguous(name, filled, marks)
        if not marks and (doubtful := next(filter(_GROUPED.fullmatch, filled), None)):
            warn(f"In the column {name}, the point in {doubtful} is read as a decimal point.")
        return Typed("DOUBLE", [float(cell.replace(",", ".")) if cell else None for cell in cells])
    if lists := _lists(values, cells):
        return lists
    if len(times := readings(dict.fromkeys(filled))) == 1:
        return from_values(list(map(times[0].get, cells)))
    if times:
        warn(
            f"The column {name} is text, since its day, month or year may come first in {filled[0]}. Write 2024-12-31."
        )
    words = [cell for cell in filled if not _NUMBER.fullmatch(cell)]  # Digits with a zero in front are among them.
    if sum(bool(_WITH_UNIT.fullmatch(cell)) for cell in filled) >= len(filled) / 2:
        warn(f"The column {name} is text and not numbers, because of {some_of(list(map(repr, dict.fromkeys(words))))}.")
    return Typed(
        "VARCHAR",
        [None if value is None else as_text(value).replace("\u00a0", " ").strip() or None for value in values],
    )


def _lists(values: list[Any], cells: list[str]) -> Typed | None:
    """Lists as JSON spells them, which is also how Python writes lists of numbers."""
    if all(cell.startswith("[") for cell in cells if cell):
        with suppress(ValueError, RecursionError):
            return from_values([json.loads(value) if cell else None for value, cell in zip(values, cells, strict=True)])
    return None


def from_values(values: list[Any], depth: int = 0) -> Typed:
    """For values that have types. Those that SQL would not take together become text."""
    values = [None if type(value) is float and math.isnan(value) else value for value in values]
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list} and depth < MOST_LIST_DEPTH:
        inner = from_values([item for value in values for item in value or ()], depth + 1)
        items = iter(inner.values)
        return Typed(f"{inner.type}[]", [value and list(islice(items, len(value))) for value in values])
    if kinds <= {float}:
        return Typed("DOUBLE", values)
    for kind, name in _PLAIN_TYPES.items():
        if kinds == {kind}:
            return Typed(name, values)
    if all(issubclass(kind, timedelta) for kind in kinds):
        return Typed("INTERVAL", values)
    if all(issubclass(kind, datetime) for kind in kinds):
        return _moments(values)
    if kinds == {int} and (whole := _whole(values)):
        return whole
    if kinds <= {int, float, Decimal} and all(abs(value) < 2**63 for value in values if isinstance(value, int)):
        return Typed("DOUBLE", [None if value is None else float(value) for value in values])
    if kinds == {bytes} and any(as_text(value).encode() != value for value in values if value):
        return Typed("BLOB", values)
    return Typed("VARCHAR", [None if value is None else as_text(value) for value in values])


def _moments(values: list[Any]) -> Typed:
    """In UTC. It raises `OverflowError` for one that is out of range."""
    in_utc = (value and (value.astimezone(UTC) if value.tzinfo else value) for value in values)
    values = [value and value.replace(tzinfo=None) for value in in_utc]
    if not any(getattr(value, "nanosecond", 0) for value in values):
        return Typed("TIMESTAMP", values)
    if any(value.year not in _NANOSECOND_YEARS for value in values if value):
        raise OverflowError("times with nanoseconds must lie in the years 1678 to 2261")
    return Typed("TIMESTAMP_NS", values)


def _whole(values: list[int | None]) -> Typed | None:
    filled = [value for value in values if value is not None]
    if min(filled) >= -(2**63) and max(filled) < 2**63:
        return Typed("BIGINT", values)
    return Typed("UBIGINT", values) if min(filled) >= 0 and max(filled) < 2**64 else None


def _cells(values: list[Any]) -> list[str]:
    """In lower case, and empty where there is no value."""
    cells = (str(value).strip().lower() for value in values)
    cells = (cell if cell.isascii() else cell.translate(_AS_ASCII) for cell in cells)
    return ["" if cell in _NOTHING else cell for cell in cells]


def _are_numbers(cells: list[str]) -> bool:
    return all(_NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell) for cell in cells if cell)


def _require_unambiguous(name: str, cells: list[str], marks: set[str]) -> None:
    decimal = decimal_marks([cells]) or marks or {"."}
    for cell in filter(_GROUPED.fullmatch, cells):
        if not _NUMBER.fullmatch(cell) or decimal != set(cell) & {".", ","}:
            raise UsageError(
                f"The column {name} holds {cell!r}, which may have a thousands separator. "
                "Save its numbers without one, and with a decimal point."
            )
