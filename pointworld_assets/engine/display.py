"""What a step tells the UI, in terms that know nothing of Dagster."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pointworld_assets.tables.schemas import Table


class Rows(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Iterable[object]]


class Picture(NamedTuple):
    png: bytes


Shown = dict[str, str | int | float | Rows | Picture | None]
"""What the UI shows, by label."""


class Check(NamedTuple):
    name: str
    description: str
    blocking: bool = False


class Finding(NamedTuple):
    check: Check
    passed: bool
    description: str
    shown: Shown


def warning(check: Check, count: int, meaning: str, examples: Iterable[Iterable[object]]) -> Finding:
    shown: Shown = {"count": count, "examples": Rows(["what", "why"], examples)}
    return Finding(check, not count, f"{count} {meaning}" if count else "Passed.", shown)


class Asset(NamedTuple):
    description: str
    group: str
    kind: str
    table: Table | None = None
    """Its schema and first rows are shown."""
    after: str | None = None
    """The asset that it follows in the graph, if it reads no step."""
