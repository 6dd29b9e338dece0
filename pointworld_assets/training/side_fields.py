"""A sample's fields that are not in its tar: actions, instructions and the clip's columns."""

import math
import warnings
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import COMMANDS, FRAMES, SENT, rows_by_frame
from pointworld_assets.droid.ids import clip_id_in, clip_order, lab_of
from pointworld_assets.training.actions import NUMBER_COLUMNS, TEXT_COLUMNS, WRITE_AGAIN, ClipActions
from pointworld_assets.workspace.errors import UsageError

ACTION, ALL_COMMANDS, MASK = "action_", "commands_", "has_actions"
"""An action is the command at a frame's own row. The other prefix gives every command until the next frame."""
COMMANDS_PER_FRAME = 6
"""Enough for the widest stride that the gate allows by default, with jitter at both ends."""
_LANGUAGE = ("instructions", "has_instructions")
_FROM_THE_ID = ("clip_id", "episode_uuid", "lab", "start_frame", "end_frame")
COLUMNS = (*_FROM_THE_ID, *TEXT_COLUMNS, *NUMBER_COLUMNS)


def is_side_field(pattern: str) -> bool:
    """Only these leave the tar, so that a pattern such as `*_position*` gives what the tar holds."""
    return pattern.startswith((ACTION, ALL_COMMANDS)) or pattern in (MASK, *_LANGUAGE, *COLUMNS)


def side_fields(key: str, patterns: Collection[str], read: Callable[[], ClipActions]) -> dict[str, Any]:
    """`read` gives the sample's line in the action file. It is not called for what the key tells."""
    from_the_id = [name for name in patterns if name in _FROM_THE_ID]
    fields = _id_columns(key, from_the_id) if from_the_id else {}
    if len(from_the_id) == len(patterns):
        return fields
    line = read()
    fields |= _Actions(key, line, patterns).fields()
    fields |= {name: _column(key, line, name) for name in patterns if name in (*TEXT_COLUMNS, *NUMBER_COLUMNS)}
    if any(name in patterns for name in _LANGUAGE):
        if line.instructions is None:
            raise UsageError(f"{key} was written without DROID's instructions. Set ANNOTATIONS. {WRITE_AGAIN}")
        fields |= {"instructions": line.instructions, "has_instructions": bool(line.instructions)}
    return fields


def _id_columns(key: str, names: list[str]) -> dict[str, Any]:
    if not (clip_id := clip_id_in(key)):
        raise UsageError(f"{key} has no {names[0]}: it is no clip of PointWorld-DROID.")
    uuid, start, end = clip_order(clip_id)
    columns = dict(zip(_FROM_THE_ID, (clip_id, uuid, lab_of(uuid), start, end), strict=True))
    return {name: columns[name] for name in names}


def _column(key: str, line: ClipActions, name: str) -> object:
    if line.columns is None:
        raise UsageError(f"{key} was written without its column {name}. {WRITE_AGAIN} Its home must know the clip.")
    value = line.columns.get(name)
    return math.nan if value is None and name in NUMBER_COLUMNS else value  # So that it still stacks.


class _Actions:
    def __init__(self, key: str, line: ClipActions, patterns: Collection[str]) -> None:
        self._key = key
        self._line = line
        self._patterns = patterns
        self._is_masked = MASK in patterns
        self._rows = np.subtract(line.rows, line.rows[0]) if line.rows and line.commands else np.zeros(FRAMES, int)
        """Of each frame, counted from the first."""
        self._is_complete = bool(line.commands)

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {ACTION + name: self._array(name)[self._rows] for name in self._named(ACTION)}
        if names := self._named(ALL_COMMANDS):
            fields |= {ALL_COMMANDS + name: self._by_frame(self._array(name)) for name in {SENT: None, **names}}
        if self._is_masked:
            fields[MASK] = self._is_complete and self._were_all_sent()
        return fields

    def _named(self, prefix: str) -> dict[str, None]:
        patterns = (pattern for pattern in self._patterns if pattern.startswith(prefix))
        held = tuple(self._line.commands)
        return {name: None for pattern in patterns for name in _matching(prefix, pattern, held, self._is_masked)}

    def _array(self, name: str) -> NDArray[Any]:
        """For all the clip's rows. Under the mask, a command that cannot be had is zeros."""
        if name == SENT:
            return self._sent()
        count = self._rows[-1] + 1
        array = self._line.command(name).astype(np.float64) if name in self._line.commands else None
        if array is not None and array.shape[1:] == COMMANDS.get(name, array.shape[1:]) and np.isfinite(array).all():
            return array
        if not self._is_masked:
            cause = self._line.why_none or "its recording lacks that command, or has it in another shape or with NaN"
            raise UsageError(
                f"{self._key} has no {ACTION}{name}: {cause}. "
                f"Add the field {MASK} to get zeros and that mask, or leave such clips out with keys=."
            )
        self._is_complete = False
        return np.zeros((count, *COMMANDS.get(name, ())))

    def _sent(self) -> NDArray[np.bool_]:
        if self._line.sent is not None:
            return np.array(self._line.sent)
        if self._line.commands:
            if any(one == ACTION + SENT or one.startswith(ALL_COMMANDS) for one in self._patterns):
                raise UsageError(f"{self._key} was written without saying which commands were sent. {WRITE_AGAIN}")
            _warn_of_unknown_flags()
        return np.zeros(self._rows[-1] + 1, bool)

    def _were_all_sent(self) -> bool:
        if self._line.sent is None:
            _warn_of_unknown_flags()
        return all(self._line.sent or ())

    def _by_frame(self, array: NDArray[Any]) -> NDArray[Any]:
        padded = np.zeros((FRAMES, COMMANDS_PER_FRAME, *array.shape[1:]), array.dtype)
        for frame, span in enumerate(rows_by_frame(self._rows.tolist())):
            if len(span) > COMMANDS_PER_FRAME:
                raise UsageError(
                    f"A frame of {self._key} lasts {len(span)} commands, and {ALL_COMMANDS}* holds "
                    f"{COMMANDS_PER_FRAME}. Leave out clips with a stride over 4, or read `Clip.actions`."
                )
            padded[frame, : len(span)] = array[span.start : span.stop]
        return padded


def _warn_of_unknown_flags() -> None:
    warnings.warn(
        f"An earlier release wrote these actions, and did not note which were sent. So {ACTION}{SENT} is false, and "
        f"{MASK} overlooks those that were not. {WRITE_AGAIN}",
        stacklevel=1,
    )


@lru_cache(256)
def _matching(prefix: str, pattern: str, held: tuple[str, ...], is_masked: bool) -> list[str]:
    """Under the mask, a pattern gives every clip the same names. Without it, it gives those that the clip has."""
    known = sorted({*COMMANDS, SENT, *held})
    if not (names := [name for name in known if fnmatchcase(prefix + name, pattern)]):
        listed = ", ".join(prefix + name for name in known)
        raise UsageError(f"There is no field {pattern!r}. The actions are {listed}.")
    if is_masked:
        return [name for name in names if name in (*COMMANDS, SENT)] or names
    if set(names).isdisjoint(held):
        return names
    return [name for name in names if name in (*held, SENT)]
