"""The table `reviews`: what people said of clips in the viewer."""

from collections import Counter
from collections.abc import Iterable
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
from pointworld_assets.workspace.records import Model

MOST_NOTE_LENGTH = 10_000


def read_reviews(home: Home) -> dict[str, Row]:
    """By clip. Damage is an error: saving over it would lose people's work."""
    if not stored_versions(home, REVIEWS) and not record_path(home, REVIEWS).exists():
        return {}
    with home.lock(TABLES_SCOPE), suppress(DamagedError):
        if own := UserTable.load(record_path(home, REVIEWS)):
            return {row["clip_id"]: row for row in read_rows(own.files(home)[0], own.rows_digest)}
    raise damaged_table(home, REVIEWS)


class Edit(Model):
    clip: str
    column: Literal["review", "note"]
    value: str | None
    replaces: str | None = None
    """The value as its writer last had it. What somebody else has written since then stays."""


def save_reviews(home: Home, edits: Iterable[Edit]) -> None:
    """Changes just those values in the table as it is now, whoever else is writing."""
    with home.lock(TABLES_SCOPE):
        rows = read_reviews(home)
        for edit in edits:
            value = as_text(edit.value or "")
            if len(value) > max(MOST_NOTE_LENGTH, len(edit.replaces or "")):  # Two merged notes may be longer.
                raise UsageError(f"A note can be up to {MOST_NOTE_LENGTH:,} characters long.")
            row = rows.pop(edit.clip, {"clip_id": edit.clip, "review": None, "note": None})
            if edit.column == "note" and edit.replaces is not None:
                value = _merged(row["note"] or "", as_text(edit.replaces), value)
            elif edit.replaces not in (None, row["review"]):
                value = row["review"]
            row[edit.column] = value or None
            if row["review"] or row["note"]:
                rows[edit.clip] = row
        _store(home, rows)


def _merged(stored: str, before: str, after: str) -> str:
    """The stored note, with the lines changed that the writer changed. Sending an edit twice does no harm."""
    if stored == before:
        return after
    lines, old, new = (text.split("\n") if text else [] for text in (stored, before, after))
    removed = list(((Counter(old) - Counter(new)) & Counter(lines)).elements())
    added = list((Counter(new) - Counter(old)).elements())
    if not removed:
        return "\n".join([*lines, *(line for line in added if line not in lines)])
    place = min(map(lines.index, removed))
    for line in removed:
        lines.remove(line)
    return "\n".join([*lines[:place], *added, *lines[place:]])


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
