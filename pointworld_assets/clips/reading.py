"""What a folder's recipe read when it chose the clips. The folder is current while none of that has changed."""

from pydantic import Field

from pointworld_assets.clips.folder import REPORT, Folder
from pointworld_assets.workspace.records import Model, Record

_NAME = "recipe.read"


class Reading(Record):
    sql: str = ""
    """All the recipe's text that may name a table."""
    tables: dict[str, str] = Field(default_factory=dict)
    """The edition of each of the user's tables that it names."""
    episodes: str | None = None
    """If it searched the release: a digest of the episodes in that."""
    searched_catalog: bool = False
    by_labels: bool = False
    """Whether it took the home's splits, as a mixture does. A subset's recipe has its own."""
    shards: dict[str, str] = Field(default_factory=dict)
    """The version of each shard that it searched or took clips from, with that shard's rows of those tables."""
    folders: dict[str, "Source"] = Field(default_factory=dict)
    """By address, the datasets that it copied from."""


class Source(Model):
    id: str | None = None
    reading: Reading | None = None
    """It stands in for the folder once that is gone."""


def stored_reading(folder: Folder) -> Reading | None:
    return Reading.load_if_sound(folder.receipt_path(REPORT, _NAME))


def store_reading(folder: Folder, reading: Reading) -> None:
    if reading != stored_reading(folder):
        folder.save_record(REPORT, _NAME, reading)
