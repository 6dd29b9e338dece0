"""The home folder and the places in it."""

from pathlib import Path

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.settings import Settings, load_settings
from pointworld_assets.workspace.store import Store

WDS = "wds"
RETIRED = "retired"
UPLOADS = "uploads"
DATA_FOLDERS = ("droid", WDS, "tables", "scans", "trajectories", "snapshots", RETIRED, UPLOADS)
_OWN_FOLDERS = (*DATA_FOLDERS, "release", "receipts", "elsewhere", "staging", "locks", "dagster")


def table_name(table: str, part: str) -> str:
    return f"tables/{table}/{part}.parquet"


class Home(Store):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.home)
        self.settings = settings

    @classmethod
    def open(cls, folder: Path | str | None = None, **flags: object) -> "Home":
        return cls(load_settings(home=folder, **flags))

    def refuse_as_output(self, path: Path) -> None:
        if own := next(
            (name for name in _OWN_FOLDERS if path.resolve().is_relative_to((self.root / name).resolve())), None
        ):
            raise UsageError(f"{path} is in {own}/, which the home manages itself. Write to another place.")

    def table_files(self, table: str) -> list[Path]:
        return sorted(self.root.glob(table_name(table, "[!.]*")), key=str)
