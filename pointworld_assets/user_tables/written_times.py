"""Dates, times and durations in a file that has only text."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date, datetime
from itertools import product
from typing import Any

Reading = dict[str, Any]
"""The value of each distinct cell."""
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_CLOCK = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,9})?)?"
_MOMENT = re.compile(rf"{_DATE.pattern}([t ]{_CLOCK} ?(z|utc|[+-][0-9]{{2}}(:?[0-9]{{2}})?)?)?")
_DURATION = re.compile(r"(-?[0-9]+ days?,? \+?|-)?[0-9]+:[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?|-?[0-9]+ days?")
"""As Python, pandas and DuckDB write one."""
# These are what a spreadsheet makes of an ISO date when it saves the file again.
_DAYS = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y")
_SHORT_YEARS = ("%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d-%b-%y", "%y-%b-%d")
_DAYS_IN_WORDS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def readings(cells: Collection[str]) -> list[Reading]:
    """Each different way to read all of these cells, which are in lower case. 01/02/2024 has two."""
    found: list[Reading] = []
    for read in _readers(cells):
        with suppress(ValueError, OverflowError):
            reading = {cell: read(cell) for cell in cells}
            if reading not in found:
                found.append(reading)
    return found


def _readers(cells: Collection[str]) -> list[Callable[[str], Any]]:
    if all(map(_DATE.fullmatch, cells)):
        return [date.fromisoformat]
    if all(map(_MOMENT.fullmatch, cells)):
        return [_moment]
    if all(map(_DURATION.fullmatch, cells)):
        import pandas as pd

        return [pd.Timedelta]
    return [_in_format(day, hour) for day, hour in product((*_DAYS, *_SHORT_YEARS, *_DAYS_IN_WORDS), _HOURS)]


def _moment(cell: str) -> datetime:
    text = re.sub(r" ?(utc|z)$", "Z", cell).upper()
    if not re.search(r"\.[0-9]{7}", text):
        return datetime.fromisoformat(text)
    import pandas as pd  # Python's own times end at microseconds.

    return pd.Timestamp(text)


def _in_format(day: str, hour: str) -> Callable[[str], date]:
    def read(cell: str) -> date:
        moment = datetime.strptime(cell, day + hour)
        return moment if hour else moment.date()

    return read
