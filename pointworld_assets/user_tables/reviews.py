"""The table `reviews`: what people said of clips in the viewer."""

from typing import Literal

from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.user_table import REVIEWS, TABLES_SCOPE, UserTable, record_path, store_table
from pointworld_assets.user_tables.saved_files import as_text
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.home import Home

_DECLARED = UserTable(
    name=REVIEWS,
    kind="reviews",
    columns={"review": "VARCHAR", "note": "VARCHAR"},
    version="",
    origin="the viewer",
    description="A row per clip that was kept, rejected or given a note in the viewer.",
)
MOST_NOTE_LENGTH = 10_000


def read_reviews(home: Home) -> dict[str, Row]:
    """By clip. Damage is an error: saving over it would lose people's work."""
    with home.lock(TABLES_SCOPE):
        own = UserTable.load(record_path(home, REVIEWS))
        return {row["clip_id"]: row for row in read_rows(own.files(home)[0], own.rows_digest)} if own else {}


def start_reviews(home: Home) -> None:
    """So that conditions can name its columns from now on."""
    with home.lock(TABLES_SCOPE):
        if home.writable and not read_reviews(home):
            _store(home, {})


def save_review(home: Home, clip_id: str, column: Literal["review", "note"], value: str | None) -> Row:
    """Changes that one value in the table as it is now, whoever else is writing. Returns the clip's row."""
    if value and len(value) > MOST_NOTE_LENGTH:
        raise UsageError(f"A note can be up to {MOST_NOTE_LENGTH:,} characters long.")
    with home.lock(TABLES_SCOPE):
        rows = read_reviews(home)
        row = rows.pop(clip_id, {"clip_id": clip_id, "review": None, "note": None}) | {
            column: as_text(value or "") or None
        }
        _store(home, rows | ({clip_id: row} if row["review"] or row["note"] else {}))
    return row


def _store(home: Home, rows: dict[str, Row]) -> None:
    content = encode_table(_DECLARED.table, (rows[clip_id] for clip_id in sorted(rows)))
    store_table(home, _DECLARED.model_copy(update={"version": digest_bytes(content)}), content)
