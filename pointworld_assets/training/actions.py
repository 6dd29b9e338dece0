"""What a tar's action file says of each clip: the robot's commands, the instructions and the clip's columns."""

import base64
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import SENT, count_idle_frames, encode_field
from pointworld_assets.training.decode import decode_array
from pointworld_assets.training.index import TarIndex
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_value

NO_ACTIONS = "clips have no actions. For each, {}"
WRITE_AGAIN = "Run the command that wrote the folder again, which downloads no shard for that."
TEXT_COLUMNS = ("shard_id", "task", "verdict", "scene_id", "building", "robot_serial")
NUMBER_COLUMNS = ("success", "grasps", "releases", "gripper_path_m", "stride", "idle_frames")
"""Those of a clip's columns that its id does not tell. The light install cannot read them from `clips.parquet`."""


class Gap(str, Enum):
    """Why a sample has no commands. Action files hold the value."""

    NO_CLIP = "it is no clip of PointWorld-DROID"
    UNVERIFIED = "it is unverified, so its rows in the recording are not known"
    NO_COMMANDS = "its recording holds no commands"
    OUT_OF_REACH = "its recording or its verdict was out of reach; check TRAJECTORIES, and write the folder again"
    OTHER_COMMANDS = "its recording has other commands than the snapshot's; check TRAJECTORIES, and check it out again"
    NOT_IN_SOURCE = "the folder that it was read from lacks them: it holds flows files, or must be written again"

    def __str__(self) -> str:
        return str(self.value)


class ClipActions(NamedTuple):
    instructions: list[str] | None
    """None if DROID's instructions had not been fetched."""
    rows: list[int] | None = None
    """The recording's row for each frame."""
    commands: Mapping[str, str] = {}
    """Each from the first frame's row to the last frame's, in `.npy` form as base64."""
    why_none: str | None = None
    sent: list[bool] | None = None
    """Whether each of those rows went to the robot. None with commands that an earlier release wrote."""
    columns: Mapping[str, Any] | None = None
    """None if its writer knew only the clip's id."""

    @classmethod
    def of(
        cls, instructions: list[str] | None, rows: list[int], commands: Mapping[str, NDArray[Any]], sent: list[bool]
    ) -> "ClipActions":
        arrays = {name: b"".join(encode_field(name, array)[1]) for name, array in commands.items()}
        encoded = {name: base64.b64encode(content).decode() for name, content in arrays.items()}
        return cls(instructions, rows, encoded, sent=sent)

    @classmethod
    def read(cls, action_file: TarIndex, number: int, key: str) -> "ClipActions":
        entry = action_file.entry(number) if number < len(action_file) else {}
        if entry.get("key") != key:
            raise DamagedError(f"The action file of {action_file.tar} is of other samples. {WRITE_AGAIN}")
        return cls(*map(entry.get, cls._fields))  # type: ignore[arg-type]

    @property
    def digest(self) -> str | None:
        """Of the commands, which the clip's own digest leaves out."""
        return digest_value([self.rows, dict(self.commands)])[:16] if self.commands else None

    def with_columns(self, row: Mapping[str, Any]) -> "ClipActions":
        """From the clip's row in a table. One that was made from the id alone has no verdict."""
        if not row.get("verdict"):
            return self
        columns = {name: row.get(name) for name in (*TEXT_COLUMNS, *NUMBER_COLUMNS)}
        if self.rows and self.sent:  # An earlier release's table lacks this one.
            columns["idle_frames"] = count_idle_frames([one - self.rows[0] for one in self.rows], self.sent)
        return self._replace(columns=columns)

    def completed_by(self, other: "ClipActions") -> "ClipActions":
        instructions = other.instructions if self.instructions is None else self.instructions
        lacks_flags = self.sent is None and other.sent is not None and self.digest == other.digest
        if other.commands and (lacks_flags or not self.commands):
            return other._replace(instructions=instructions, columns=other.columns or self.columns)
        return self._replace(instructions=instructions, columns=self.columns or other.columns)

    def command(self, name: str) -> NDArray[Any]:
        return decode_array(np.frombuffer(bytearray(base64.b64decode(self.commands[name])), np.uint8))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """As `Clip.actions` gives them."""
        flags = {} if self.sent is None else {SENT: np.array(self.sent)}
        return {name: self.command(name) for name in self.commands} | flags


def require_action_file(index: TarIndex) -> TarIndex:
    if (action_file := index.action_file()) is None:
        raise UsageError(f"{index.tar} has no actions, instructions or columns beside it. {WRITE_AGAIN}")
    return action_file
