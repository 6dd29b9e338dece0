"""What a folder's recipe read when it chose the clips. The folder is current while none of that has changed."""

from pydantic import Field

from pointworld_assets.clips.folder import REPORT, Folder
from pointworld_assets.workspace.records import Record

_NAME = "recipe.read"


class Reading(Record):
    sql: str = ""
    """All the recipe's text that may name a table."""
    tables: dict[str, str] = Field(default_factory=dict)
    """The edition of each of the user's tables that it names."""
    rows: dict[str, str] = Field(default_factory=dict)
    """If it searched the catalog: which rows those tables had."""
    searched_catalog: bool = False
    by_labels: bool = False
    """Whether it took the home's splits, as a mixture does. A subset's recipe has its own."""
    shards: dict[str, str] = Field(default_factory=dict)
    """The version of each shard that it searched or took clips from."""
    folders: dict[str, str | None] = Field(default_factory=dict)
    """By address, the id of each dataset that it copied from."""


def stored_reading(folder: Folder) -> Reading | None:
    return Reading.load_if_sound(folder.receipt_path(REPORT, _NAME))


def store_reading(folder: Folder, reading: Reading) -> None:
    if reading != stored_reading(folder):
        folder.save_record(REPORT, _NAME, reading)
