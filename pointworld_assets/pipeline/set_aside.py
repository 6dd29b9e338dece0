"""Tars that must leave `wds/` through no fault of their clips. They may be the only copy, so they are kept."""

import shutil

from pointworld_assets.pipeline.graph import EXPORT, owned_by
from pointworld_assets.training.index import StoredSample, TarIndex
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.home import WDS, Home

_FOLDER = "retired"


def set_aside(home: Home, shard_id: str) -> None:
    if receipt := home.receipt(shard_id, EXPORT):
        folder = home.root / _FOLDER / shard_id / receipt.inputs["flows files"]
        for path in [path for pattern in owned_by(EXPORT, shard_id) for path in home.root.glob(pattern)]:
            target = folder / path.relative_to(home.root / WDS)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)


def samples_set_aside(home: Home, shard_id: str, flows_version: str) -> dict[str, StoredSample]:
    tars = (home.root / _FOLDER / shard_id / flows_version).glob("*/*.tar")
    try:
        return {sample.key: sample for tar in tars for sample in TarIndex(tar).samples()}
    except DamagedError:
        return {}


def discard_set_aside(home: Home, shard_id: str) -> None:
    shutil.rmtree(home.root / _FOLDER / shard_id, ignore_errors=True)
