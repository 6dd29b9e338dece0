"""What a subset is asked to hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pointworld_assets.curation.lists import read_list
from pointworld_assets.droid.ids import parse_id
from pointworld_assets.engine.project import Project
from pointworld_assets.engine.status import describe_search
from pointworld_assets.tables.sql import clips_where, is_select, selected_ids
from pointworld_assets.workspace.errors import PointWorldError


@dataclass
class Request:
    entries: list[str]
    """Clip ids and episode uuids in their published spelling, and whatever else was listed."""
    chosen_by: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    """What could not be searched, or was left out on the way."""


def request_list(path: Path) -> Request:
    notes: list[str] = []
    return Request(read_list(path, notes.append), {"list": str(path.absolute())}, notes)


def request_where(project: Project, condition: str) -> Request:
    notes, files = [describe_search(project)], project.home.table_files
    if is_select(condition):
        entries = [str(parse_id(text) or text) for text in selected_ids(files, condition)]
    else:
        rows = clips_where(files, condition, "clip_id", "usable", "split")
        entries = [clip_id for clip_id, usable, split in rows if usable and split != "excluded"]
        if left_out := len(rows) - len(entries):
            notes.append(f"{left_out} more clips meet the condition, but are not usable or are excluded by the split.")
    if not entries:
        raise PointWorldError(f"No usable clip in the catalog meets {condition!r}. {' '.join(notes)}")
    return Request(entries, {"where": condition}, notes)
