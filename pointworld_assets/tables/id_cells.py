"""Ids in the cells of a file that a person saved."""

import re

from pointworld_assets.droid.ids import Id, parse_id

CLIP_COLUMNS = {"clipid", "clipids", "clip", "clips", "clipkey", "clipkeys", "key", "id", "ids"}
EPISODE_COLUMNS = {"episodeuuid", "episodeuuids", "episode", "episodes", "episodeid", "uuid", "uuids"}
RESEMBLES_ID = re.compile(r"\w\+\w+\+|\d\dh-\d\dm")
_PADDING = " \t\"'\u00a0\u200b\ufeff\u201c\u201d\u2018\u2019"


def bare_name(header: str) -> str:
    """As in `CLIP_COLUMNS`."""
    return re.sub(r"[^a-z]", "", header.lower())


def clean(cell: str) -> str:
    return cell.strip().strip(_PADDING)


def id_in(cell: str) -> Id | None:
    return parse_id(clean(cell))
