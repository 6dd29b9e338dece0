"""What the gate reads from a `trajectory.h5`: the robot's own joints and clock. Also the commands."""

from dataclasses import dataclass

import h5py
import numpy as np
from numpy.typing import NDArray

from pointworld_assets.workspace.errors import DamagedError

# action/robot_state/joint_positions is another reading, up to 0.08 rad away.
JOINTS = "observation/robot_state/joint_positions"
CLOCK = "observation/timestamp/robot_state/read_end"
SKIPPED = "observation/timestamp/skip_action"
"""True for a row whose commands were logged and not sent."""
MOST_ROWS = 1_000_000
_NUMBERS = "fiub"


@dataclass(frozen=True)
class Recording:
    joints: NDArray[np.float32]
    clock: NDArray[np.int64]
    sent: NDArray[np.bool_]
    """Whether each row's commands went to the robot."""


def read_recording(path: str) -> Recording:
    try:
        with h5py.File(path, "r", locking=False) as file:
            joints, clock = file[JOINTS], file[CLOCK]
            if clock.ndim != 1 or joints.shape != (len(clock), 7) or not 0 < len(clock) <= MOST_ROWS:
                raise ValueError(f"its joints have shape {joints.shape} and its clock {clock.shape}")
            return Recording(joints[()].astype(np.float32), clock[()].astype(np.int64), _sent(file, len(clock)))
    except FileNotFoundError:
        raise DamagedError("the trajectory does not exist") from None
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        cause = str(error).replace(path, "trajectory.h5")  # Tables must not depend on where the home is.
        raise DamagedError(f"the trajectory cannot be read: {cause}") from error


def _sent(file: h5py.File, count: int) -> NDArray[np.bool_]:
    """Flags that cannot be matched to the rows vouch for none of them."""
    flags = file.get(SKIPPED)
    if flags is None:
        return np.ones(count, bool)
    if isinstance(flags, h5py.Dataset) and flags.shape == (count,) and flags.dtype.kind in _NUMBERS:
        return np.asarray(flags[()] == 0)
    return np.zeros(count, bool)


class Commands:
    """What the operator commanded, a row for each of the recording's.

    One that has fewer rows, as a `target_*` that begins late does, is left out: nothing says which rows it has.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._recording = read_recording(path)
        try:
            with h5py.File(path, "r", locking=False) as file:
                datasets = {
                    name: data for name, data in file.get("action", {}).items() if isinstance(data, h5py.Dataset)
                }
                self.arrays: dict[str, NDArray[np.float64]] = {
                    name: data[()]
                    for name, data in datasets.items()
                    if data.dtype.kind in _NUMBERS and (data.shape or ())[:1] == self._recording.clock.shape
                }
        except (OSError, KeyError, ValueError, AttributeError, RuntimeError) as error:
            raise DamagedError(f"The commands in {path} cannot be read: {error}") from error

    def of_clip(self, rows: list[int], joints: NDArray[np.float32]) -> dict[str, NDArray[np.float64]]:
        """From a clip's first row to its last, provided that the file is the one that the clip fits."""
        recorded = self._recording.joints
        if rows[-1] >= len(recorded) or not np.allclose(recorded[rows], joints, rtol=0, atol=2e-6):
            raise DamagedError(f"{self._path} is not the recording that the clip was judged by. Run its shard again.")
        return {name: array[rows[0] : rows[-1] + 1] for name, array in self.arrays.items()}

    def sent(self, rows: list[int]) -> NDArray[np.bool_]:
        """For the same rows as `of_clip`."""
        return self._recording.sent[rows[0] : rows[-1] + 1]
