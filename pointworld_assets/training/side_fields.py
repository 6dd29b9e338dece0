"""A sample's fields that are not in its tar: actions, instructions and the clip's columns."""

import math
import warnings
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointworld_assets.droid.fields import COMMANDS, SENT, rows_by_frame
from pointworld_assets.droid.ids import FRAMES, clip_id_in, clip_order, lab_of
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
    if MASK in patterns or any(pattern.startswith((ACTION, ALL_COMMANDS)) for pattern in patterns):
        fields |= _action_fields(key, line, patterns)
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


def _action_fields(key: str, line: ClipActions, patterns: Collection[str]) -> dict[str, Any]:
    """Each kind of command comes with its flags `sent`. Under the mask, one that cannot be had is zeros."""
    names = {prefix: _named(prefix, patterns, line) for prefix in (ACTION, ALL_COMMANDS)}
    rows = np.subtract(line.rows, line.rows[0]) if line.rows and line.commands else np.zeros(FRAMES, int)
    arrays: dict[str, NDArray[Any]] = {}
    is_complete = bool(line.commands)
    for name in sorted((names[ACTION] | names[ALL_COMMANDS]) - {SENT}):
        command = _sound_command(line, name)
        if command is None and MASK not in patterns:
            cause = line.why_none or "its recording lacks that command, or has it in another shape or with NaN"
            raise UsageError(
                f"{key} has no {ACTION if name in names[ACTION] else ALL_COMMANDS}{name}: {cause}. "
                f"Add the field {MASK} to get zeros and that mask, or leave such clips out with keys=."
            )
        is_complete &= command is not None
        arrays[name] = np.zeros((rows[-1] + 1, *COMMANDS.get(name, ()))) if command is None else command
    if line.commands and line.sent is None:
        if names[ALL_COMMANDS] or ACTION + SENT in patterns:
            raise UsageError(f"{key} was written without saying which commands were sent. {WRITE_AGAIN}")
        _warn_of_unknown_flags()
    # The flags serve as a mask, so they vouch neither for made-up zeros nor for the frames that fill up a short clip.
    arrays[SENT] = np.array(line.sent) if line.sent and is_complete else np.zeros(rows[-1] + 1, bool)
    fields: dict[str, Any] = {ACTION + name: arrays[name][rows] for name in sorted(names[ACTION])}
    if names[ACTION]:
        fields[ACTION + SENT] &= np.diff(rows, prepend=-1) > 0
    for name in sorted(names[ALL_COMMANDS]):
        fields[ALL_COMMANDS + name] = _by_frame(key, arrays[name], rows.tolist())
    if MASK in patterns:
        fields[MASK] = is_complete and all(line.sent or ())
    return fields


def _named(prefix: str, patterns: Collection[str], line: ClipActions) -> set[str]:
    own = (pattern for pattern in patterns if pattern.startswith(prefix))
    names = {name for pattern in own for name in _matching(prefix, pattern, tuple(line.commands), MASK in patterns)}
    return names | {SENT} if names else names


def _sound_command(line: ClipActions, name: str) -> NDArray[np.float64] | None:
    """For all the clip's rows. None if the recording lacks it, or has it in another shape or with NaN."""
    if name not in line.commands:
        return None
    array = line.command(name).astype(np.float64, copy=False)
    has_its_shape = name not in COMMANDS or array.shape[1:] == COMMANDS[name]
    return array if has_its_shape and np.isfinite(array).all() else None


def _by_frame(key: str, array: NDArray[Any], rows: list[int]) -> NDArray[Any]:
    padded = np.zeros((FRAMES, COMMANDS_PER_FRAME, *array.shape[1:]), array.dtype)
    for frame, span in enumerate(rows_by_frame(rows)):
        if len(span) > COMMANDS_PER_FRAME:
            raise UsageError(
                f"A frame of {key} lasts {len(span)} commands, and {ALL_COMMANDS}* holds {COMMANDS_PER_FRAME}. "
                "Leave out clips with a stride over 4, or read `Clip.actions`."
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
