"""The user's own tables: what measurements gave, what was added from files, and the reviews.

Each has a folder in `tables/`, with a record that declares it. So a query needs none of the user's code.
"""

import keyword
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pointworld_assets.tables.measurement_code import read_code, stated_version
from pointworld_assets.tables.schemas import INVENTORY, TABLES, Column, Table
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_bytes, digest_file, write_atomic
from pointworld_assets.workspace.home import Home, table_name
from pointworld_assets.workspace.records import Record
from pointworld_assets.workspace.text import some_of

REVIEWS = "reviews"
RECORD = "table.json"
TABLES_SCOPE = "own-tables"
EDITED = (
    "clips have {0} from before its code was edited, so no more are measured. If its results differ, raise its "
    "version; if the stored values stand, run `pointworld-assets table confirm {0}`"
)
TABLE_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
# A table is also an asset, and may be a step.
_RESERVED = """
    release annotations confidence shard scan training_shards catalog subsets mixtures snapshots inventory reviews spare
    shards pin_release refresh_catalog restore_confidence build_subsets build_mixtures want_shards choose
    not_on_disk catalog_nothing_needs_a_person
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


NO_REVIEWS = UserTable(
    name=REVIEWS,
    kind="reviews",
    columns={"review": "VARCHAR", "note": "VARCHAR"},
    version="none",
    origin="the viewer",
    description="A row per clip that was kept, rejected or given a note in the viewer.",
)
"""What SQL reads until the first is saved."""


def sound_versions(home: Home, name: str) -> list[Path]:
    """Newest first."""
    sound = (path for path in stored_versions(home, name) if digest_file(path) == path.stem)
    return sorted(sound, key=lambda path: -path.stat().st_mtime_ns)


def damaged_table(home: Home, name: str) -> DamagedError:
    if name != REVIEWS:
        way_out = "Add it again."
    elif sound_versions(home, name):
        way_out = "`pointworld-assets table restore reviews` goes back to the last sound version."
    else:
        way_out = "No version is sound. Restore it from a backup, or run `pointworld-assets table drop reviews`."
    return DamagedError(f"The table {name} in {record_path(home, name).parent} is damaged. {way_out}")


def record_path(home: Home, name: str) -> Path:
    return home.root / "tables" / name / RECORD


def user_tables(home: Home) -> dict[str, UserTable]:
    """The reviews come last, so that a column `note` of the user's is found before theirs."""
    found = filter(None, map(UserTable.load_if_sound, sorted(home.root.glob(f"tables/*/{RECORD}"))))
    return {table.name: table for table in sorted(found, key=lambda table: table.kind == "reviews")}


def tables_named(own: Mapping[str, UserTable], words: Collection[str]) -> list[UserTable]:
    """The tables that SQL with these words reads, by their name or by a column's."""
    by_name = [table for table in own.values() if table.name in words and table.name != REVIEWS]
    named, unclaimed = [], set(words).difference(*(table.columns for table in by_name))
    for table in own.values():
        if table.name in words or not unclaimed.isdisjoint(table.columns):
            named.append(table)
        unclaimed -= table.columns.keys() & NO_REVIEWS.columns.keys()
    return named


def entry_of(home: Home, own: UserTable) -> str | None:
    """A measurement's entry in MEASUREMENTS, unless it has left that setting."""
    entries = home.settings.measurements if own.kind == "measurement" else ()
    return next((entry for entry in entries if short_origin(home, entry) == own.origin), None)


def as_written(home: Home, own: UserTable) -> UserTable:
    """A measurement with the version that its file has now. No code is run."""
    if entry := entry_of(home, own):
        with suppress(UsageError):  # `status` says why it cannot be read.
            return own.model_copy(update={"version": stated_version(entry, own.name) or own.version})
    return own


def code_digest_now(home: Home, own: UserTable) -> str | None:
    """It reads all the user's modules that a measurement imports, so ask only where an edit matters."""
    if entry := entry_of(home, own):
        with suppress(UsageError):
            return read_code(entry).digest
    return None


def way_to_measure(home: Home, own: UserTable, command: str = "`pointworld-assets run`") -> str:
    if entry_of(home, own):
        return f"Run {command} to measure again."
    return f"Put {own.origin} back in MEASUREMENTS and run {command}, or run `pointworld-assets table drop {own.name}`."


def require_no_clash(table: UserTable, others: Iterable[UserTable]) -> None:
    """The name of a built-in column always means that column. The user's tables may share one, as in `run2.err_m`."""
    name, what = table.name, f"The {'measurement' if table.kind == 'measurement' else 'table'} {table.name!r}"
    if not TABLE_NAME.fullmatch(name):
        raise UsageError(f"{what} needs another name: a letter, then up to 62 letters, digits and _, in lower case.")
    if name in TABLES or name in _RESERVED.split() or keyword.iskeyword(name):
        raise UsageError(f"{what} needs another name: that one is taken by pointworld-assets or by Dagster.")
    taken = {column: f"the table {t.name}" for t in (INVENTORY, *TABLES.values()) for column in t.names}
    taken |= dict.fromkeys(TABLES["clips"].names, "the table clips") | {"review": "the viewer's table reviews"}
    for other in (other for other in others if other.name == name and other.kind != table.kind):
        raise UsageError(f"{what} needs another name: that one is taken by a table from {other.origin}. Or drop that.")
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
