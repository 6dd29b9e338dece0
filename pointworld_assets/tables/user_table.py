"""The user's own tables: what measurements gave, what was added from files, and the reviews.

Each has a folder in `tables/`, with a record that declares it. So a query needs none of the user's code.
"""

import keyword
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from pointworld_assets.tables.schemas import INVENTORY, TABLES, Column, Table
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_bytes, write_atomic
from pointworld_assets.workspace.home import Home, table_name
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import some_of

REVIEWS = "reviews"
RECORD = "table.json"
TABLES_SCOPE = "own-tables"
_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
# A table is also an asset, and may be a step.
_RESERVED = """
    release annotations confidence shard scan training_shards catalog subsets mixtures snapshots inventory reviews spare
    shards pin_release refresh_catalog restore_confidence build_subsets build_mixtures want_shards choose
    not_on_disk checks_skipped found_on_disk
    context conf config meta arg_dict dict input_arg_dict output_arg_dict int str float bool input output type
"""


class UserTable(Record):
    name: str
    kind: Literal["measurement", "file", "reviews"]
    key: Literal["clip_id", "episode_uuid"] = "clip_id"
    columns: dict[str, str]
    """The type of each, besides the key."""
    version: str
    """A measurement's version, or the digest of a file."""
    origin: str
    description: str = ""
    rows_digest: str | None = None
    """The digest names the file of a table that is not stored by shard."""

    @property
    def table(self) -> Table:
        key = TABLES["clips"].columns[0] if self.key == "clip_id" else INVENTORY.columns[0]
        columns = (Column(name, kind, f"From {Path(self.origin).name}.") for name, kind in self.columns.items())
        return Table(self.name, self.description or f"From {self.origin}.", (key, *columns))

    @property
    def edition(self) -> str:
        """In words, for `lineage`."""
        word = {"measurement": "version", "file": "sha256", "reviews": "digest"}[self.kind]
        return f"{word} {self.version} of {Path(self.origin).name}"

    def files(self, home: Home) -> list[Path]:
        if self.rows_digest:
            return [home.root / table_name(self.name, self.rows_digest)]
        behind_gate = {path.name for path in home.table_files("clips")}
        return [path for path in home.table_files(self.name) if path.name in behind_gate]


def record_path(home: Home, name: str) -> Path:
    return home.root / "tables" / name / RECORD


def user_tables(home: Home) -> dict[str, UserTable]:
    """The reviews come last, so that a column `note` of the user's is found before theirs."""
    found = filter(None, map(UserTable.load_if_sound, sorted(home.root.glob(f"tables/*/{RECORD}"))))
    return {table.name: table for table in sorted(found, key=lambda table: table.kind == "reviews")}


def tables_named(own: Mapping[str, UserTable], words: Collection[str]) -> list[UserTable]:
    """The tables that SQL with these words reads, by their name or by a column's."""
    named, unclaimed = [], set(words)
    for table in own.values():
        if table.name in words or not unclaimed.isdisjoint(table.columns):
            named.append(table)
        unclaimed -= table.columns.keys()
    return named


def require_no_clash(table: UserTable, others: Iterable[UserTable]) -> None:
    """Conditions name a column without its table, so each name may mean only one thing."""
    name, what = table.name, f"The {'measurement' if table.kind == 'measurement' else 'table'} {table.name!r}"
    if not _NAME.fullmatch(name):
        raise UsageError(f"{what} needs another name: a letter, then up to 62 letters, digits and _, in lower case.")
    if name in TABLES or name in _RESERVED.split() or keyword.iskeyword(name):
        raise UsageError(f"{what} needs another name: that one is taken by pointworld-assets or by Dagster.")
    taken = {column: f"the table {t.name}" for t in (INVENTORY, *TABLES.values()) for column in t.names}
    taken |= dict.fromkeys(TABLES["clips"].names, "the table clips") | {"review": "the viewer's table reviews"}
    for other in (other for other in others if other.kind != "reviews"):
        whose = f"the table {other.name}, from {other.origin} (`table drop {other.name}` removes that)"
        if other.name != name:
            taken |= dict.fromkeys(other.columns, whose)
        elif other.kind != table.kind:
            raise UsageError(f"{what} needs another name: that one is taken by {whose}.")
    if clashes := [column for column in table.columns if column in taken]:
        raise UsageError(
            f"{what} cannot have the column {clashes[0]}, which is in {taken[clashes[0]]}. "
            f"Rename or remove {some_of(clashes, 10)} in {table.origin}."
        )


def short_origin(home: Home, origin: str) -> str:
    """A file in the home goes by its place there, since the home may move."""
    return origin.removeprefix(f"{home.root}/")


def store_table(home: Home, table: UserTable, content: bytes) -> UserTable:
    """Replace a table that is one Parquet file. The caller holds the lock of `TABLES_SCOPE`."""
    earlier = UserTable.load_if_sound(record_path(home, table.name))
    table = table.model_copy(update={"rows_digest": digest_bytes(content)})
    write_atomic(table.files(home)[0], content)
    table.save(record_path(home, table.name))
    # The one before stays, for a query that is under way.
    kept = [*table.files(home), *(earlier.files(home) if earlier else ())]
    for path in stored_versions(home, table.name):
        if path not in kept:
            path.unlink()
    return table


def stored_versions(home: Home, name: str) -> list[Path]:
    return sorted(home.root.glob(table_name(name, "[0-9a-f]" * 32)))
