"""Where each column of an asset's table comes from. A field of the flows files counts as a column of `shard`."""

from typing import NamedTuple

from pointworld_assets.tables.schemas import PLACE_COLUMNS, TABLES, Table


class Source(NamedTuple):
    asset: str
    column: str


def _of(asset: str, *columns: str) -> list[Source]:
    return [Source(asset, column) for column in columns]


_KEYS = {name: _of("manifest", name) for name in ("episode_uuid", "shard_id")}
_CLIP_KEY = _of("shard", "clip key")
_FIT = _of("shard", "joint_positions", "canonical_timestamps", "scene_path")
_USE = [*_of("alignment", "verdict", "reason"), *_of("shard", "every field")]
_SOURCES = {
    "cameras": {name: _of("release", "cameras files") for name in TABLES["cameras"].names} | _KEYS,
    "alignment": {
        **_KEYS,
        "clip_id": [*_KEYS["episode_uuid"], *_CLIP_KEY],
        **dict.fromkeys(("verdict", "stride", "trajectory_rows", "reason", "idle_frames"), _FIT),
    },
    "clips": {
        **_KEYS,
        **{name: _of("alignment", name) for name in ("clip_id", "verdict", "idle_frames")},
        **{column.name: _of("shard", column.name) for column in PLACE_COLUMNS},
        "lab": _KEYS["episode_uuid"],
        "task": _of("shard", "current_task"),
        "success": _of("shard", "success"),
        "start_frame": _CLIP_KEY,
        "end_frame": _CLIP_KEY,
        "usable": _USE,
        "reason": _USE,
        "split": _of("alignment", "clip_id"),
        "grasps": _of("shard", "gripper_open"),
        "releases": _of("shard", "gripper_open"),
        "gripper_path_m": _of("shard", "gripper_pose"),
    },
    "catalog": {name: _of("clips", name) for name in TABLES["clips"].names},
}
_OF_A_FOLDER = {
    **{name: _of("catalog", name) for name in TABLES["clips"].names},
    **{name: _of("alignment", name) for name in ("stride", "trajectory_rows")},
    **dict.fromkeys(("instructions", "instruction_list"), _of("annotations", "texts")),
    "scene_path": _of("shard", "scene_path"),
    "calibration_agrees": [*_of("cameras", "extrinsic"), *_of("shard", "extrinsic", "scene_flows", "initial_depth")],
    "clip_digest": _of("shard", "every field"),
}
_SOURCES |= dict.fromkeys(("subsets", "mixtures"), _OF_A_FOLDER)


def column_sources(asset: str, table: Table, is_measurement: bool) -> dict[str, list[Source]]:
    """A table that the user added comes from outside, and has none."""
    if is_measurement:  # Its function is given the whole clip.
        return {name: _of("shard", "every field") for name in table.names} | {table.key: _of("clips", table.key)}
    return _SOURCES.get(asset, {})
