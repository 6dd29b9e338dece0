"""A column's SQL type, from its values. What could be read in two ways is refused."""

import math
import re
from collections.abc import Callable, Iterable
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from pointworld_assets.tables.saved_files import as_text
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import some_of

_NOTHING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-"}
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"[+-]?(((0|[1-9][0-9]{0,17})([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,' \u00a0\u202f][0-9]{3})+([.,][0-9]+)?")
_WITH_UNIT = re.compile(r"\W{0,2}[0-9][\d.,e+-]* ?\D{0,4}")


class Typed(NamedTuple):
    type: str
    values: list[Any]


def decimal_marks(columns: Iterable[list[Any]]) -> set[str]:
    """Those that a file uses where they cannot be a thousands separator."""
    numeric = (cells for cells in map(_cells, columns) if _are_numbers(cells))
    sure = (cell for cells in numeric for cell in cells if cell and not _GROUPED.fullmatch(cell))
    return {mark for cell in sure for mark in ".," if mark in cell}


def from_text(name: str, values: list[Any], marks: set[str], warn: Callable[[str], None]) -> Typed:
    """For a file whose numbers may be written as text. `marks` are its `decimal_marks`."""
    if not all(value is None or isinstance(value, str | int | float) for value in values):
        return from_values(values)
    cells = _cells(values)
    filled = list(filter(None, cells))
    if filled and set(filled) <= {"true", "false"}:
        return Typed("BOOLEAN", [cell == "true" if cell else None for cell in cells])
    if filled and all(map(_WHOLE.fullmatch, filled)):
        return Typed("BIGINT", [int(cell) if cell else None for cell in cells])
    if _are_numbers(cells):
        _require_unambiguous(name, filled, marks)
        if not marks and (doubtful := next(filter(_GROUPED.fullmatch, filled), None)):
            warn(f"In the column {name}, the point in {doubtful} is read as a decimal point.")
        return Typed("DOUBLE", [float(cell.replace(",", ".")) if cell else None for cell in cells])
    words = [cell for cell in filled if not _NUMBER.fullmatch(cell)]  # Digits with a zero in front are among them.
    if sum(bool(_WITH_UNIT.fullmatch(cell)) for cell in filled) >= len(filled) / 2:
        warn(f"The column {name} is text and not numbers, because of {some_of(list(map(repr, dict.fromkeys(words))))}.")
    return Typed(
        "VARCHAR",
        [None if value is None else as_text(value).replace("\u00a0", " ").strip() or None for value in values],
    )


def from_values(values: list[Any]) -> Typed:
    """For values that have types. Those that SQL would not take together become text."""
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        inner = from_values([item for value in values for item in value or ()])
        items = iter(inner.values)
        return Typed(f"{inner.type}[]", [value and list(islice(items, len(value))) for value in values])
    if kinds in ({bool}, {date}):
        return Typed("BOOLEAN" if bool in kinds else "DATE", values)
    small = all(abs(value) < 2**63 for value in values if isinstance(value, int))
    if kinds == {int} and small:
        return Typed("BIGINT", values)
    if kinds <= {int, float, Decimal} and small:
        return Typed("DOUBLE", [None if value is None else float(value) for value in values])
    return Typed("VARCHAR", [None if value is None else as_text(value) for value in values])


def _cells(values: list[Any]) -> list[str]:
    """In lower case, and empty where there is no value."""
    cells = (str(value).strip().lower().replace("\u2212", "-") for value in values)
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
