"""Lists of clip ids or episode uuids, as people save them. They are read a row at a time."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path

from pointworld_assets.droid.ids import CLIP_KEY, PUBLISHED_CLIP_ID, can_be_a_clip, find_id, parse_id, scene_in
from pointworld_assets.user_tables import saved_files
from pointworld_assets.user_tables.saved_files import RESEMBLES_ID, Saved, Warn, as_text, bare_name, clean, id_in
from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import read_user_file

MOST_LIST_BYTES = 200_000_000
MOST_ENTRIES = 5_000_000
_SAMPLE_ROWS = 1000
_KEY_COLUMNS = {"clip", "clipkey", "start", "startframe"}

Cells = list[str]


def read_list(path: Path, warn: Warn = lambda message: None) -> list[str]:
    """The distinct entries in order. Ids are in their published spelling; anything else is kept, to be reported."""
    saved = saved_files.read_saved(read_user_file(path, MOST_LIST_BYTES), path, warn)
    entries: dict[str, None] = {}
    for cell in _id_cells(saved, path):
        entries[cell if PUBLISHED_CLIP_ID.fullmatch(cell) else str(id_in(cell) or clean(cell))] = None
        if len(entries) > MOST_ENTRIES:
            raise UsageError(f"{path} has more than the limit of {MOST_ENTRIES:,} entries. Is it the right file?")
    entries.pop("", None)
    if not any(map(id_in, entries)):
        raise UsageError(
            f"{path} holds no clip id, episode uuid or scene path, "
            "such as AUTOLab+0d4edc83+2023-10-21-19h-03m-59s-5:16."
        )
    return list(entries)


def _id_cells(saved: Saved, path: Path) -> Iterator[str]:
    def text_of(cell: object) -> str:
        # What is listed for an episode may be meant to choose some of its clips.
        if isinstance(cell, list) and saved.header[1:] == [saved_files.LONE_VALUE]:
            raise UsageError(f"{path} has a list for each id, so it is a table. Add it with `table add`.")
        return as_text(cell)

    rows = ([cell if type(cell) is str else text_of(cell) for cell in row] for row in saved.rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    names = list(map(bare_name, saved.header))
    _refuse_clips_in_two_columns(names, sample, path)
    if (column := _named_column(names, sample)) is not None:
        for row in chain(sample, rows):
            yield from _cell_at(row, column)
        return
    # No header that we know: titles come before the first id, and ids may stand anywhere after it.
    for row in dropwhile(lambda row: saved.header and not any(map(RESEMBLES_ID.search, row)), chain(sample, rows)):
        yield from row if len(row) == 1 and PUBLISHED_CLIP_ID.fullmatch(row[0]) else _ids_in(row)


def _ids_in(row: Cells) -> Cells:
    cells = [part for cell in row for part in re.split(r"[,;\t|]", cell)]
    if not any(map(id_in, cells)):
        cells = [word for cell in cells for word in cell.split()]
        if any(CLIP_KEY.fullmatch(word) for word in cells):  # As in `<uuid> 0:11 5:16`, which is reported.
            return [" ".join(row)]
    if any(find_id(clean(cell)) for cell in cells):
        cells = [cell for cell in cells if find_id(clean(cell)) or not scene_in(cell)]
    of_clips = {parsed.episode for parsed in map(id_in, cells) if parsed and parsed.key}
    # An episode beside one of its clips describes the clip, and does not ask for the whole episode.
    return [cell for cell in cells if RESEMBLES_ID.search(cell) and str(id_in(cell)) not in of_clips] or [" ".join(row)]


def _cell_at(row: Cells, column: int) -> Cells:
    """No other column stands in for a blank cell. A row that may have meant a clip is kept, to be reported."""
    if column < len(row) and clean(row[column]):
        return [row[column]]
    return [f"(no id in the row {','.join(row)})"] if any(map(RESEMBLES_ID.search, row)) else []


def _clip_in(cell: str) -> bool:
    return bool((parsed := id_in(cell)) and parsed.key)


def _refuse_clips_in_two_columns(names: list[str], body: list[Cells], path: Path) -> None:
    """Such a row names its episode too, and would ask for all of it."""

    def is_key(cell: str) -> bool:
        return bool((match := CLIP_KEY.fullmatch(clean(cell))) and can_be_a_clip(int(match[1]), int(match[2])))

    cells = [cell for row in body for cell in row]
    has_keys = (len(names) > 1 and not _KEY_COLUMNS.isdisjoint(names)) or any(map(is_key, cells))
    if has_keys and any(map(id_in, cells)) and not any(map(_clip_in, cells)):
        raise UsageError(f"{path} names clips in two columns. Join them into a clip_id column: <uuid>-<start>:<end>.")


def _named_column(names: list[str], body: list[Cells]) -> int | None:
    def holds(column: int, read: Callable[[str], object]) -> bool:
        return any(column < len(row) and read(row[column]) for row in body)

    def may_be_meant(cell: str) -> bool:
        """Beside a column of episodes, another path to an episode only describes it."""
        return bool(parse_id(clean(cell))) or _clip_in(cell)

    for known in (saved_files.CLIP_COLUMNS, saved_files.EPISODE_COLUMNS, saved_files.PATH_COLUMNS):
        columns = [n for n, name in enumerate(names) if name in known and holds(n, id_in)]
        if not columns:
            continue
        others = (n for n in range(len(names)) if n not in columns)
        if known is not saved_files.CLIP_COLUMNS and any(holds(n, may_be_meant) for n in others):
            return None
        # A title such as "clips" over rows of several ids is no header.
        return columns[0] if len(names) > 1 or all(_ids_in(row) == row == row[:1] for row in body) else None
    return None
