"""Each table's one declaration. It feeds the Parquet writer, SQL, the UI and docs/tables.md."""

from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    name: str
    type: str
    """As DuckDB spells it."""
    description: str
    unit: str = ""

    @property
    def explained(self) -> str:
        return f"{self.description} Unit: {self.unit}." if self.unit else self.description


class Table(NamedTuple):
    name: str
    description: str
    columns: tuple[Column, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def key(self) -> str:
        return self.columns[0].name


_SHARD = Column("shard_id", "VARCHAR", "The shard that holds the episode.")
_EPISODE = Column("episode_uuid", "VARCHAR", "The episode: lab, user id and time, joined by plus signs.")
_CLIP = Column("clip_id", "VARCHAR", "The published id: the episode's uuid, a hyphen and start:end.")
_LAB = Column("lab", "VARCHAR", "The lab that recorded the episode.")
_TASK = Column("task", "VARCHAR", "The operator's free-text task.")
_SUCCESS = Column("success", "BOOLEAN", "Whether the operator marked the episode a success.")
PLACE_COLUMNS = (
    Column("scene_id", "VARCHAR", "DROID's id of the scene, which is one set-up of a robot's workplace."),
    Column("building", "VARCHAR", "The building, as the operator named it."),
    Column("robot_serial", "VARCHAR", "The robot's serial number."),
)
"""Where an episode was recorded, as its flows file says. Each is null if the file does not."""
_SERIAL = Column("camera_serial", "VARCHAR", "The camera's serial number.")
_VERDICT = Column("verdict", "VARCHAR", "The gate's verdict: fits, jitter, dropped_frames, misfit or unverified.")
IDLE_FRAMES = Column(
    "idle_frames", "INTEGER", "How many frames have a command that was never sent. Null without `trajectory_rows`."
)

TABLES = {
    table.name: table
    for table in (
        Table("manifest", "One row per episode of the release, restored or not.", (_SHARD, _EPISODE, _LAB)),
        Table(
            "cameras",
            "One row per episode and calibrated camera.",
            (
                _EPISODE,
                _SHARD,
                _SERIAL,
                Column("extrinsic", "FLOAT[][]", "The 4 x 4 world-to-camera matrix, in OpenCV's axes.", "m"),
                Column("optimization_success", "BOOLEAN", "Whether the episode's calibration converged."),
                Column("initial_loss", "DOUBLE", "The episode's calibration loss before optimization."),
                Column("final_loss", "DOUBLE", "The loss after optimization; the release keeps those under 0.10."),
            ),
        ),
        Table(
            "alignment",
            "One row per clip, of blocked shards too.",
            (
                _CLIP,
                _EPISODE,
                _SHARD,
                _VERDICT,
                Column(
                    "stride", "INTEGER", "The episode's measured stride; null unless the clip fits.", "rows a frame"
                ),
                Column("trajectory_rows", "INTEGER[]", "The trajectory row of each of the 11 frames, or null."),
                Column("reason", "VARCHAR", "What was measured, unless the verdict is fits."),
                IDLE_FRAMES,
            ),
        ),
        Table(
            "episodes",
            "One row per episode of a shard that passed the gate.",
            (
                _EPISODE,
                _SHARD,
                _LAB,
                _TASK,
                _SUCCESS,
                Column("clip_count", "INTEGER", "How many clips the episode has."),
                Column("frame_count", "INTEGER", "The episode's length.", "frames"),
                Column("scene_path", "VARCHAR", "The episode's folder in raw DROID."),
                *PLACE_COLUMNS,
            ),
        ),
        Table(
            "clips",
            "One row per clip of a shard that passed the gate.",
            (
                _CLIP,
                _EPISODE,
                _SHARD,
                _LAB,
                _TASK,
                _SUCCESS,
                Column("start_frame", "INTEGER", "The first canonical frame."),
                Column("end_frame", "INTEGER", "One past the last canonical frame."),
                _VERDICT,
                Column("usable", "BOOLEAN", "Whether it is exported: the gate lets it by and it meets the contract."),
                Column("reason", "VARCHAR", "Why the clip is not usable."),
                Column("split", "VARCHAR", "train or test; excluded if the split file's include list omits it."),
                Column("grasps", "INTEGER", "How often the gripper goes from open to closed."),
                Column("releases", "INTEGER", "How often the gripper goes from closed to open."),
                Column("gripper_path_m", "DOUBLE", "The length of the gripper's path.", "m"),
                *PLACE_COLUMNS,
                IDLE_FRAMES,
            ),
        ),
        Table(
            "views",
            "One row per clip and camera, for clips that meet the contract in a shard that passed the gate.",
            (
                _CLIP,
                _SHARD,
                _SERIAL,
                Column("track_count", "INTEGER", "How many points are tracked."),
                Column("valid_fraction", "DOUBLE", "The share of points, over all frames, visible with valid depth."),
                Column("moving_fraction", "DOUBLE", "Of tracks valid in the first and last frame, those 1 cm apart."),
                Column("depth_error_mm", "DOUBLE", "Median gap between projected frame-0 points and its depth.", "mm"),
                Column(
                    "extrinsic_error", "DOUBLE", "Largest difference from the cameras file's matrix, if it has one."
                ),
            ),
        ),
    )
}
GATED_TABLES = ("episodes", "clips", "views")

STORED_INVENTORY = Table(
    "inventory",
    "One row per episode of the release, fetched or not.",
    (
        _EPISODE,
        _SHARD,
        _LAB,
        Column("date", "DATE", "The day of the recording, from the uuid."),
        _SUCCESS,
        Column("scene_path", "VARCHAR", "The episode's folder in raw DROID."),
        Column("episode_path", "VARCHAR", "lab/outcome/date/folder: its name in DROID's RLDS and LeRobot editions."),
        Column("final_loss", "DOUBLE", "The calibration's loss; lower is better."),
    ),
)
_INSTRUCTIONS = Column("instructions", "VARCHAR", "DROID's language instructions, joined by semicolons, or null.")
INVENTORY = STORED_INVENTORY._replace(
    columns=(
        *STORED_INVENTORY.columns,
        _INSTRUCTIONS,
        Column(
            "test_clips",
            "INTEGER",
            "How many test clips it has. Null if all are test clips and their number is unknown.",
        ),
        Column("has_test_clips", "BOOLEAN", "Whether the split puts any of its clips in the test set."),
        Column("state", "VARCHAR", "Its shard's state, as `status` gives it."),
    )
)
ANNOTATIONS = Table(
    "annotations",
    "One row per episode of DROID that has an instruction.",
    (Column("uuid", "VARCHAR", "In lower case."), Column("texts", "VARCHAR[]", "Its distinct instructions.")),
)
_DIGEST = Column("clip_digest", "VARCHAR", "XXH3 over the clip's bytes, unless an earlier release scanned it.")
FOLDER_CLIPS = Table(
    "clips",
    "One row per clip of an output folder.",
    (
        *TABLES["clips"].columns,
        *(column for column in TABLES["alignment"].columns if column.name in ("stride", "trajectory_rows")),
        *(column for column in TABLES["episodes"].columns if column.name == "scene_path"),
        _INSTRUCTIONS,
        Column("instruction_list", "VARCHAR[]", "The same instructions, one by one."),
        Column("calibration_agrees", "BOOLEAN", "Whether all its cameras pass the check of that name."),
        _DIGEST,
    ),
)
CONTENTS = Table(
    "clip contents",
    "One row per clip that a snapshot's checkout writes. No query reads it.",
    (
        _CLIP,
        Column("split", "VARCHAR", "train, val or test."),
        _DIGEST,
        Column("size", "BIGINT", "About what it takes in a tar.", "bytes"),
        Column("cameras", "VARCHAR[]", "Their serial numbers."),
        Column("actions_digest", "VARCHAR", "XXH3 over its commands, if its recording was at hand."),
        Column("position", "BIGINT", "Its place in a mixture. Without one, clips are in order of their ids."),
    ),
)
INSTRUCTION_SEPARATOR = "; "
