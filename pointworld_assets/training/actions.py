"""What a tar's action file says of each clip: the commands that the robot was sent, and the instructions."""

import base64
from collections.abc import Collection, Mapping
from enum import Enum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import COMMANDS, FRAMES, encode_field
from pointworld_assets.training.decode import decode_array
from pointworld_assets.training.index import TarIndex
from pointworld_assets.workspace.errors import DamagedError, UsageError
from pointworld_assets.workspace.files import digest_value

NO_ACTIONS = "clips have no actions. For each, {}"
_PREFIX, _MASK = "action_", "has_actions"
_LANGUAGE = ("instructions", "has_instructions")
_WRITE_AGAIN = "Run the command that wrote the folder again, which downloads no shard for that."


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

    @classmethod
    def of(cls, instructions: list[str] | None, rows: list[int], commands: Mapping[str, NDArray[Any]]) -> "ClipActions":
        encoded = {name: b"".join(encode_field(name, array)[1]) for name, array in commands.items()}
        return cls(instructions, rows, {name: base64.b64encode(content).decode() for name, content in encoded.items()})

    @classmethod
    def read(cls, action_file: TarIndex, number: int, key: str) -> "ClipActions":
        entry = action_file.entry(number) if number < len(action_file) else {}
        if entry.get("key") != key:
            raise DamagedError(f"The action file of {action_file.tar} is of other samples. {_WRITE_AGAIN}")
        return cls(*(entry[name] for name in cls._fields))

    @property
    def digest(self) -> str | None:
        """Of the commands, which the clip's own digest leaves out."""
        return digest_value([self.rows, dict(self.commands)])[:16] if self.commands else None

    def completed_by(self, other: "ClipActions") -> "ClipActions":
        instructions = other.instructions if self.instructions is None else self.instructions
        return (other if other.commands and not self.commands else self)._replace(instructions=instructions)

    def command(self, name: str) -> NDArray[Any]:
        return decode_array(np.frombuffer(bytearray(base64.b64decode(self.commands[name])), np.uint8))

    def fields(self, key: str, patterns: Collection[str]) -> dict[str, Any]:
        """For a sample. With the field `has_actions`, a command that the clip lacks is zeros and no error."""
        held = tuple(self.commands)
        names = {name for pattern in patterns if pattern.startswith(_PREFIX) for name in _matching(pattern, held)}
        absent = sorted(names - self.commands.keys())
        if absent and _MASK not in patterns:
            raise UsageError(
                f"{key} has no {_PREFIX}{absent[0]}: {self.why_none or 'its recording lacks that command'}. "
                f"Add the field {_MASK} to get zeros and that mask, or leave such clips out with keys=."
            )
        frames = np.subtract(self.rows, self.rows[0]) if self.rows else []
        fields: dict[str, Any] = {
            _PREFIX + name: np.zeros((FRAMES, *COMMANDS[name])) if name in absent else self.command(name)[frames]
            for name in sorted(names)
        }
        if _MASK in patterns:
            fields[_MASK] = bool(self.commands) and not absent
        if any(name in patterns for name in _LANGUAGE):
            if self.instructions is None:
                raise UsageError(f"{key} was written without DROID's instructions. Set ANNOTATIONS. {_WRITE_AGAIN}")
            fields |= {"instructions": self.instructions, "has_instructions": bool(self.instructions)}
        return fields


@lru_cache(256)
def _matching(pattern: str, held: tuple[str, ...]) -> list[str]:
    known = {*COMMANDS, *held}
    if not (names := [name for name in known if fnmatchcase(_PREFIX + name, pattern)]):
        listed = ", ".join(sorted(_PREFIX + name for name in known))
        raise UsageError(f"There is no field {pattern!r}. The actions are {listed}.")
    return [name for name in names if name in held] or names


def is_action_field(pattern: str) -> bool:
    """Only these reach an action file, so that a pattern such as `*_position*` gives what the tar holds."""
    return pattern.startswith(_PREFIX) or pattern in (_MASK, *_LANGUAGE)


def require_action_file(index: TarIndex) -> TarIndex:
    if (action_file := index.action_file()) is None:
        raise UsageError(f"{index.tar} has no actions or instructions beside it. {_WRITE_AGAIN}")
    return action_file
