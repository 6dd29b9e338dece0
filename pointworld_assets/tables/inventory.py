"""The stored columns of `inventory`: what the manifest and the cameras files say of every episode."""

from contextlib import suppress
from datetime import date
from pathlib import Path

from pointworld_assets.droid.ids import lab_of
from pointworld_assets.tables.schemas import STORED_INVENTORY, Row
from pointworld_assets.workspace.digests import digest_value
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import Home, table_name
from pointworld_assets.workspace.store import Store

_STEP, _RELEASE = "inventory", "release"
_FILE = table_name(_STEP, _RELEASE)
_CODE_VERSION = 1


def inventory_file(home: Home, store: Store) -> Path | None:
    """Made in `store` on first use, from files that the home has. None without a release."""
    release = home.receipt(_RELEASE, _RELEASE)
    if not release:
        return None
    inputs = {
        "release": digest_value([release.version, release.facts, str(release.time)]),
        "code version": _CODE_VERSION,
    }
    if current := next((s for s in (home, store) if not s.why_outdated(s.receipt(_STEP, _STEP), inputs)), None):
        return current.root / _FILE
    from pointworld_assets.droid.pinned import load_release
    from pointworld_assets.tables.parquet import encode_table

    if not (pinned := load_release(home)):
        return None
    with store.staging(_STEP) as staging:
        rows = (
            _row(home, entry.shard_id, uuid) for entry in pinned.manifest.entries.values() for uuid in entry.episodes
        )
        staging.write(_FILE, encode_table(STORED_INVENTORY, rows))
        store.publish(_STEP, _STEP, staging, inputs)
    return store.root / _FILE


def _row(home: Home, shard_id: str, uuid: str) -> Row:
    from pointworld_assets.droid.calibration import cameras_name, read_calibration

    row: Row = {"episode_uuid": uuid, "shard_id": shard_id, "lab": lab_of(uuid)}
    with suppress(ValueError):
        row["date"] = date.fromisoformat(uuid.rpartition("+")[2][:10])
    with suppress(DamagedError, FileNotFoundError):  # The `cameras` step reports these.
        calibration = read_calibration(home.root / cameras_name(uuid))
        row |= {"scene_path": calibration.scene_path or None, "final_loss": calibration.final_loss}
        if len(parts := calibration.scene_path.rstrip("/").split("/")[-4:]) == 4:
            row |= {"episode_path": "/".join(parts), "success": {"success": True, "failure": False}.get(parts[1])}
    return row
