"""Builds the rows of `cameras`, `episodes`, `clips` and `views`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from pointworld_assets.droid.calibration import read_calibration
from pointworld_assets.droid.ids import episode_of, lab_of
from pointworld_assets.droid.judging import allows_export
from pointworld_assets.droid.scan import EpisodeScan
from pointworld_assets.tables.schemas import PLACE_COLUMNS, Row
from pointworld_assets.tables.splits import Split
from pointworld_assets.workspace.errors import DamagedError
from pointworld_assets.workspace.settings import Settings
from pointworld_assets.workspace.text import encodable

Problem = tuple[str, str]
"""What is wrong, and why."""

LISTED_PROBLEMS = 20
MOST_EXTRINSIC_ERROR = 1e-4
MOST_DEPTH_ERROR_MM = 10
_NO_VALUE = ("", "none", "n/a", "nan")


def camera_rows(root: Path, shard_id: str, episodes: Iterable[str]) -> tuple[list[Row], list[Problem]]:
    """The rows, and each episode that has no usable cameras file with the cause."""
    rows, problems = [], []
    for episode in episodes:
        try:
            calibration = read_calibration(root, episode)
        except (DamagedError, FileNotFoundError) as error:
            problems.append((episode, str(error) if isinstance(error, DamagedError) else "it has no cameras file"))
            continue
        rows += [
            {
                "episode_uuid": episode,
                "shard_id": shard_id,
                "camera_serial": serial,
                "extrinsic": extrinsic.tolist(),
                "optimization_success": calibration.succeeded,
                "initial_loss": calibration.initial_loss,
                "final_loss": calibration.final_loss,
            }
            for serial, extrinsic in calibration.extrinsics.items()
        ]
    return rows, problems


def gated_rows(
    shard_id: str,
    episodes: list[EpisodeScan],
    alignment: list[Row],
    cameras: list[Row],
    split: Split,
    settings: Settings,
) -> dict[str, list[Row]]:
    judged = {row["clip_id"]: row for row in alignment}
    calibrated = {(row["episode_uuid"], row["camera_serial"]): row["extrinsic"] for row in cameras}
    tables: dict[str, list[Row]] = {"episodes": [], "clips": [], "views": []}
    for episode in episodes:
        shared = {
            "episode_uuid": episode.uuid,
            "shard_id": shard_id,
            "lab": lab_of(episode.uuid),
            "task": episode.task,
            "success": episode.success,
            **place_of(episode.attributes),
        }
        counts = {"clip_count": len(episode.clips), "frame_count": len(episode.timestamps)}
        tables["episodes"].append(shared | counts | {"scene_path": episode.scene_path})
        for clip in episode.clips:
            verdict = judged[clip.id]["verdict"]
            reason = (
                clip.contract_problem if allows_export(verdict, settings) else f"{verdict}: {judged[clip.id]['reason']}"
            )
            tables["clips"].append(
                shared
                | clip.measures
                | {"clip_id": clip.id, "start_frame": clip.start, "end_frame": clip.end, "split": split.label(clip.id)}
                | {"verdict": verdict, "usable": reason is None, "reason": reason}
                | {"idle_frames": judged[clip.id].get("idle_frames")}
            )
            for view in () if clip.contract_problem else clip.views:
                other = calibrated.get((episode.uuid, view.serial))
                error = None if other is None else float(np.abs(np.subtract(other, view.extrinsic)).max())
                named = {"clip_id": clip.id, "shard_id": shard_id, "camera_serial": view.serial}
                tables["views"].append(named | view.measures | {"extrinsic_error": error})
    return tables


def place_of(attributes: Mapping[str, object]) -> Row:
    """The `PLACE_COLUMNS`, from a flows file's attributes."""
    texts = {column.name: str(attributes.get(column.name)).strip() for column in PLACE_COLUMNS}
    return {name: None if text.lower() in _NO_VALUE else encodable(text) for name, text in texts.items()}


def export_labels(clips: list[Row]) -> dict[str, str]:
    """The split of each clip that is to be exported."""
    return {row["clip_id"]: row["split"] for row in clips if row["usable"] and row["split"] != "excluded"}


def calibration_problems(views: list[Row]) -> list[Problem]:
    """Each episode and camera whose calibration disagrees, with the first cause found."""
    problems: dict[str, str] = {}
    for view in views:
        if cause := why_miscalibrated(view):
            problems.setdefault(f"{episode_of(view['clip_id'])} camera {view['camera_serial']}", cause)
    return list(problems.items())


def why_miscalibrated(view: Row) -> str | None:
    difference, depth_error = view["extrinsic_error"], view["depth_error_mm"]
    if difference is None:
        return "the cameras file has no extrinsic for it"
    if not difference <= MOST_EXTRINSIC_ERROR:
        return f"the flows file's extrinsic is {difference:.2g} from the cameras file's"
    if depth_error is None and view["valid_fraction"]:
        return "no frame-0 point projects onto valid depth"
    if (depth_error or 0) > MOST_DEPTH_ERROR_MM:
        return f"frame-0 points miss the depth image by {depth_error:.0f} mm"
    return None
