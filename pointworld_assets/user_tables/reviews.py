"""The table `reviews`: what people said of clips in the viewer."""

from contextlib import suppress
from typing import Literal

from pointworld_assets.tables.parquet import encode_table, read_rows
from pointworld_assets.tables.schemas import Row
from pointworld_assets.tables.user_table import (
    NO_REVIEWS,
    REVIEWS,
    TABLES_SCOPE,
    UserTable,
    damaged_table,
    record_path,
    sound_versions,
    store_table,
    stored_versions,
)
from pointworld_assets.user_tables.saved_files import as_text
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_bytes
from pointworld_assets.workspace.home import Home

MOST_NOTE_LENGTH = 10_000


def read_reviews(home: Home) -> dict[str, Row]:
    """By clip. Damage is an error: saving over it would lose people's work."""
    if not stored_versions(home, REVIEWS) and not record_path(home, REVIEWS).exists():
        return {}
    with home.lock(TABLES_SCOPE), suppress(DamagedError):
        if own := UserTable.load(record_path(home, REVIEWS)):
            return {row["clip_id"]: row for row in read_rows(own.files(home)[0], own.rows_digest)}
    raise damaged_table(home, REVIEWS)


def save_review(
    home: Home, clip_id: str, column: Literal["review", "note"], value: str | None, replaces: str | None = None
) -> None:
    """Changes that one value in the table as it is now, whoever else is writing.

    `replaces` is the note as its writer last saw it. Lines that somebody else has added since then stay.
    """
    if value and len(value) > max(MOST_NOTE_LENGTH, len(replaces or "")):  # Two merged notes may be longer.
        raise UsageError(f"A note can be up to {MOST_NOTE_LENGTH:,} characters long.")
    with home.lock(TABLES_SCOPE):
        rows, value = read_reviews(home), as_text(value or "")
        row = rows.pop(clip_id, {"clip_id": clip_id, "review": None, "note": None})
        if column == "note" and replaces is not None:
            known = {*as_text(replaces).split("\n"), *value.split("\n"), ""}
            others = [line for line in (row["note"] or "").split("\n") if line not in known]
            value = "\n".join(filter(None, [*others, value]))
        row[column] = value or None
        _store(home, rows | ({clip_id: row} if row["review"] or row["note"] else {}))


def restore_reviews(home: Home) -> int:
    """Go back to the last sound version, and keep the damaged files aside. Returns how many clips it has rows for."""
    with home.lock(TABLES_SCOPE):
        with suppress(DamagedError):
            read_reviews(home)
            raise UsageError("The reviews are not damaged, so there is nothing to restore.")
        if not (sound := sound_versions(home, REVIEWS)):
            raise damaged_table(home, REVIEWS)
        for path in set(stored_versions(home, REVIEWS)).difference(sound):
            path.rename(path.with_suffix(".damaged"))
        _store(home, rows := {row["clip_id"]: row for row in read_rows(sound[0])})
    return len(rows)


def _store(home: Home, rows: dict[str, Row]) -> None:
    content = encode_table(NO_REVIEWS.table, (rows[clip_id] for clip_id in sorted(rows)))
    store_table(home, NO_REVIEWS.model_copy(update={"version": digest_bytes(content)}), content)
